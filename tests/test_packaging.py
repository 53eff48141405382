"""Installs into new environments, which borrow this one's dependencies to need no network."""

import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import spenlib as sl

ROOT = Path(__file__).parents[1]
BOOK_TOOLS = {
    "jupyter_book",
    "jupytext",
    "papermill",
    "matplotlib",
    "seaborn",
    "nbformat",
    "myst_nb",
    "pydantic",
    "yaml",
    "distributed",
    "notebooks",
    "tools",
    "benchmarks",
}
EXAMPLES = "\n".join(
    re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
)
# The chapters run in full under nbval, so here they run small.
SMALL = {"steps": 3, "rows": 200, "samples": 500, "max_steps": 3}
CHAPTERS = """
import json, pathlib, matplotlib
matplotlib.use("agg")
for path in pathlib.Path.cwd().parent.glob("*.ipynb"):
    cells = [c for c in json.loads(path.read_bytes())["cells"] if c["cell_type"] == "code"]
    names = {"__name__": "__main__"}
    for cell in cells:
        exec(compile("".join(cell["source"]), path.name, "exec"), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            names |= {name: value for name, value in SMALL.items() if name in names}
"""
EVERY_MODULE = """
import importlib, pkgutil, spenlib, torch
for module in pkgutil.walk_packages(spenlib.__path__, "spenlib."):
    importlib.import_module(module.name)
try:
    spenlib.plots.image_rows(torch.zeros(1, 1, 2, 2), ["title"])
    sys.exit("matplotlib was not hidden")
except ImportError as error:
    assert "`plot` extra" in str(error), error
"""
# A module may import from its own part and from lower layers. All else in spenlib/ is layer 0.
LAYERS = [
    {"energies", "structures", "datasets", "training"},
    {"hmc", "direct", "evaluation"},
    {"descent"},
    {"baselines"},
    {"migrations"},
    {"estimators", "plots"},
    {"__init__"},
    {"experiments"},
    {"notebooks"},
    {"tools", "benchmarks"},
]
TABLE_1 = """
import sys, spenlib
from spenlib.experiments import clusters
assert spenlib.__file__.startswith(sys.prefix), spenlib.__file__
for method in ("E2E", "SMLE"):
    for energy in ("GMM", "MLP"):
        assert clusters.tuning_trial(method=method, energy=energy, steps=20)["validation"] < 0.1
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    shutil.copytree(
        ROOT / "spenlib", folder / "spenlib", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_run(source, script, folder, hidden=BOOK_TOOLS):
    paths = sysconfig.get_paths("venv", {"base": str(folder), "platbase": str(folder)})
    venv.create(folder, symlinks=sys.platform != "win32")
    Path(paths["purelib"], "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = str(Path(paths["scripts"], "python"))
    options = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"
    run(python, "-I", "-m", "pip", "install", *options, source, cwd=folder)
    # A None in sys.modules makes an import fail, as if the package were not installed.
    hide = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    run(python, "-I", "-c", hide + script, cwd=folder)


def test_the_wheel_is_lean_imports_whole_and_runs_the_readme(checkout, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=checkout)
    (wheel,) = (checkout / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert "spenlib/py.typed" in archive.namelist()
        assert all(name.startswith("spenlib") for name in archive.namelist())
        (metadata,) = (
            archive.read(n).decode() for n in archive.namelist() if n.endswith("METADATA")
        )
    needs = [Requirement(line) for line in re.findall(r"Requires-Dist: (.*)", metadata)]
    required = {need.name.replace("-", "_") for need in needs if need.marker is None}
    assert "torch" in required
    assert not required & BOOK_TOOLS
    assert "SetRegressor" in EXAMPLES
    install_and_run(str(wheel), EXAMPLES + EVERY_MODULE + TABLE_1, tmp_path / "new env")


def test_chapters_run_as_downloaded_with_the_wheel_and_matplotlib(checkout, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=checkout)
    (wheel,) = (checkout / "dist").iterdir()
    assert wheel.name == f"spenlib-{sl.__version__}-py3-none-any.whl"
    for path in ROOT.glob("notebooks/*.ipynb"):
        if "This chapter runs as downloaded" in path.read_text("utf-8"):
            shutil.copy(path, tmp_path)
    alone = {path.stem for path in tmp_path.glob("*.ipynb")}
    assert alone >= {"getting_started", "figure1", "figure2", "theory", "own_data", "inverse"}
    script = f"SMALL = {SMALL}{CHAPTERS}"
    install_and_run(f"{wheel}[plot]", script, tmp_path / "new env", BOOK_TOOLS - {"matplotlib"})


def archived(folder, destination):
    """Build the source archive of a folder, and return its files."""
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", destination, cwd=folder)
    with tarfile.open(destination / f"spenlib-{sl.__version__}.tar.gz") as archive:
        return {name.partition("/")[2] for name in archive.getnames()}


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git")
def test_the_source_archive_holds_every_tracked_file(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    assert not set(tracked) - archived(ROOT, tmp_path)


def test_the_source_archive_holds_nothing_ignored_or_private(checkout, tmp_path):
    (checkout / ".gitignore").write_text("ignored.py\n")
    before = archived(checkout, tmp_path)
    for name in [
        ".env",
        "notes.md",
        "_runs/book/source/book/api.md",
        "book/results/.token",
        "data/patients.csv",
        "notebooks/.ipynb_checkpoints/theory-checkpoint.ipynb",
        "notebooks/ignored.py",
        "notebooks/patients.csv",
        "notebooks/patients.safetensors",
        "spenlib/__pycache__/oracle.pyc",
    ]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()
    assert archived(checkout, tmp_path) == before


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_install_from_git_trains_table_1(checkout, tmp_path):
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=0"
    run("git", *identity, "commit", "-m", "Test", cwd=checkout)
    install_and_run(f"git+{checkout.as_uri()}", TABLE_1, tmp_path / "new env")


def part_and_layer(module):
    top, *rest = module.split(".")
    part = top
    if top == "spenlib":
        part = rest[0] if rest and list(ROOT.glob(f"spenlib/{rest[0]}*")) else "__init__"
    return part, next((n for n, layer in enumerate(LAYERS, 1) if part in layer), 0)


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    upward = []
    for path in [*ROOT.glob("spenlib/**/*.py"), *ROOT.glob("notebooks/support/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        part, layer = part_and_layer(module)
        for name in imports(path):
            other, height = part_and_layer(name)
            if height and other != part and height >= layer:
                upward.append(f"{module} imports {name}")
    assert not upward


def test_the_papers_method_stays_within_a_few_files():
    x, y = sl.datasets.ConditionalMixture().sample(100)
    model, entered = sl.RandomizedSPEN(sl.HyperEnergy(5, 2), sl.StratifiedStarts(8, 2)), set()
    sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename)))
    try:
        sl.train(model, (x, y), steps=2, progress=False)
    finally:
        sys.setprofile(None)
    assert 5 < sum(path.is_relative_to(Path(sl.__file__).parent) for path in entered) <= 13
