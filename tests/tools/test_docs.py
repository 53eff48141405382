"""The pages that show the way stay true as the project changes."""

import re

import jupytext
import pandas as pd

import spenlib
from notebooks.support.parameters import ROOT
from tools import notebooks


def text(name):
    return (ROOT / name).read_text("utf-8")


def test_the_contributors_page_names_what_exists():
    page = text("book/contributing.md")
    paths = re.findall(r"(?<!})`((?:[\w.]+/)+[\w.]*|\w+\.(?:py|md|toml))`", page)
    assert len(paths) > 25
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []
    folders = {f"spenlib/{path.parent.name}/" for path in ROOT.glob("spenlib/*/__init__.py")}
    assert folders <= set(paths)
    definitions = re.findall(r"`([\w.]+)`, in `([\w./]+)`", page)
    assert len(definitions) > 7
    for name, path in definitions:
        for part in name.split("."):
            assert re.search(rf"(class|def) {part}\b", text(path)), name


def test_the_readme_and_the_reference_say_alike_where_to_begin():
    def table(name):
        rows = re.search(r"\| You have \|.*\n(\|.*\n)+", text(name))[0]
        return re.sub(r"\{py:obj\}|~spenlib\.| <spenlib\.[\w.]+>|\.\./", "", rows)

    assert table("README.md") == table("book/api.md")


def test_the_readme_links_to_every_chapter_and_to_nothing_missing():
    targets = set(re.findall(r"\]\(([\w./]+)\)", text("README.md")))
    assert [target for target in targets if not (ROOT / target).exists()] == []
    assert {f"notebooks/{name}.ipynb" for name in notebooks.names()} <= targets


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (\d\S*)", text("CHANGELOG.md"), re.M)[1] == spenlib.__version__


def test_getting_started_runs_on_a_readers_table_without_the_made_up_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    monkeypatch.setattr("matplotlib.pyplot.style.use", lambda _: None)
    rooms = pd.DataFrame({"area": range(200), "rent": [900 + row % 2 * 700 for row in range(200)]})
    rooms.to_csv("rooms.csv", index=False)
    edits = {
        "made-up-deliveries.csv": "rooms.csv",
        '["ordered at", "km"], "hours taken"': '["area"], "rent"',
        "SetRegressor(": "SetRegressor(max_steps=3, ",
    }
    names = {}
    for cell in jupytext.read(notebooks.NOTEBOOKS / "getting_started.py").cells:
        if cell.cell_type == "code" and "made_up" not in cell.source:
            for old, new in edits.items():
                cell.source = cell.source.replace(old, new)
            exec(cell.source, names)
    assert spenlib.SetRegressor.load(tmp_path / "rooms.safetensors").n_features_in_ == 1
