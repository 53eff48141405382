"""Building the book, with any freshly run notebooks in place of the committed ones."""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from notebooks.support.parameters import ROOT


def build(folder: Path, fresh: Iterable[Path] = ()) -> Path:
    """Build strictly into `folder`, and return the front page."""
    source = folder / "source"
    for stale in (source, folder / "html"):
        shutil.rmtree(stale, ignore_errors=True)
    shutil.copytree(ROOT / "book", source / "book")
    (source / "notebooks").mkdir()
    for notebook in [*(ROOT / "notebooks").glob("*.ipynb"), *fresh]:
        shutil.copy(notebook, source / "notebooks")
    for name in ("_config.yml", "_toc.yml"):
        shutil.copy(ROOT / name, source)
    builder = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    result = subprocess.run(
        [*builder, "build", str(source), "--all", "-W", "--keep-going", "-q"],
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise ValueError(f"the book did not build:\n{result.stderr}")
    return (source / "_build" / "html").rename(folder / "html") / "index.html"
