"""Building the book, with any freshly run notebooks in place of the committed ones."""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import nbformat
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from notebooks.support.parameters import ROOT
from tools import downloads, notebooks, pages


def build(folder: Path, fresh: Iterable[Path] = ()) -> Path:
    """Build strictly into `folder`, and return the front page."""
    source = folder / "source"
    for stale in (source, folder / "html"):
        shutil.rmtree(stale, ignore_errors=True)
    shutil.copytree(ROOT / "book", source / "book")
    shutil.copy(ROOT / "tools" / "download.js", source / "book" / "static")
    for page in (source / "book").glob("*.md"):
        page.write_text(pages.with_release(page.read_text("utf-8")), "utf-8")
    (source / "notebooks").mkdir()
    paths = {name: ROOT / "notebooks" / f"{name}.ipynb" for name in notebooks.names()}
    paths |= {path.stem: path for path in fresh}
    chapters = {name: nbformat.read(path, 4) for name, path in paths.items()}
    reference = (source / "book" / "api.md").read_text("utf-8")
    (source / "book" / "api.md").write_text(pages.with_chapters(reference, chapters), "utf-8")
    for name, chapter in chapters.items():
        pages.prepare(chapter, pages.entries(reference))
        nbformat.write(chapter, source / "notebooks" / f"{name}.ipynb")
    # The pages offer the wheel and the source archive for download.
    for kind in (WheelBuilder, SdistBuilder):
        list(kind(str(ROOT)).build(directory=str(source / "book"), versions=["standard"]))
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
    site = (source / "_build" / "html").rename(folder / "html")
    for name, chapter in chapters.items():
        download = downloads.as_on_page(chapter, site / "notebooks" / f"{name}.html")
        nbformat.write(download, site / "_sources" / "notebooks" / f"{name}.ipynb")
    return site / "index.html"
