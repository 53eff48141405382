"""What the book adds to its sources: the version, labels on folds, and links."""

import re
from collections.abc import Iterable, Mapping

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell

import spenlib

_ENTRY = re.compile(r"^\.\. auto(?:class|function):: spenlib\.([\w.]+)\n(?:   :.*\n)*", re.M)


def entries(reference: str) -> list[str]:
    """Return the names that the reference describes, such as ``plots.image_rows``."""
    return _ENTRY.findall(reference)


def is_visible(cell: NotebookNode) -> bool:
    """Say whether a reader sees a cell's code without opening a fold."""
    folded = {"hide-cell", "hide-input"} & set(cell.metadata.get("tags", ()))
    return cell.cell_type == "code" and not folded


def used(notebook: NotebookNode, names: Iterable[str]) -> list[str]:
    """Return those of the reference's names that a chapter's visible code calls."""
    code = "\n".join(cell.source for cell in notebook.cells if is_visible(cell))
    called = {name: name if "." in name else f"sl.{name}" for name in names}
    return [name for name, text in called.items() if re.search(rf"\b{re.escape(text)}\b", code)]


def _holds(cell: NotebookNode) -> str:
    """Say what a folded cell holds: its title, or else what it makes."""
    shown = [output.get("data", {}) for output in cell.outputs]
    html = "".join(data.get("text/html", "") for data in shown)
    if "title" in cell.metadata:
        return cell.metadata.title
    if "<figure" in html or any("image/png" in data for data in shown):
        return "The code for this figure"
    if "<table" in html:
        return "The code for this table"
    if re.search(r"claim\(|\.agrees\(", cell.source):
        return "The code for these checks"
    raise ValueError(f"this folded cell needs a title, as in `# %% Set-up`:\n{cell.source}")


def with_release(text: str) -> str:
    """Put the version in the names of the downloads, and link "a clone" to the way to get one."""
    text = text.replace("spenlib-VERSION", f"spenlib-{spenlib.__version__}")
    return re.sub(r"\ba\s+clone\b", "{ref}`a clone <source>`", text)


def prepare(notebook: NotebookNode, names: Iterable[str]) -> None:
    """Label a chapter's folds, and link it to the entries of the reference."""
    # In prose, a bare `fit` is an estimator's method.
    full = {name.rpartition(".")[2]: name for name in names if not name.endswith(".fit")}

    def link(name: str) -> str:
        return f"{{py:obj}}`{name.rpartition('.')[2]} <spenlib.{name}>`"

    def linked(match: re.Match[str]) -> str:
        return link(full[match[1]]) if match[1] in full else match[0]

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = re.sub(r"(?<![`}\w])`(?:sl\.)?(\w+)`(?![`\]])", linked, cell.source)
            cell.source = with_release(cell.source)
        elif not is_visible(cell):
            label = dict.fromkeys(["code_prompt_show", "code_prompt_hide"], _holds(cell))
            cell.metadata["mystnb"] = label | cell.metadata.get("mystnb", {})
    if links := ", ".join(map(link, used(notebook, full.values()))):
        notebook.cells.append(new_markdown_cell(f"**In the reference:** {links}."))


def with_chapters(reference: str, chapters: Mapping[str, NotebookNode]) -> str:
    """Add to each entry of the reference the chapters that show it in use."""

    def extended(match: re.Match[str]) -> str:
        links = [f":doc:`../notebooks/{n}`" for n, one in chapters.items() if used(one, [match[1]])]
        return match[0] + (f"\n   In use: {'; '.join(links)}.\n\n" if links else "")

    return _ENTRY.sub(extended, reference)
