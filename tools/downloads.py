"""The notebooks that the site offers: each chapter's code, between the prose of its built page.

Jupyter shows plain Markdown, and knows none of the book's roles and directives. Sphinx has resolved
them all on the page, so the page's prose is turned back into Markdown.
"""

import base64
import copy
import mimetypes
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from markdownify import MarkdownConverter
from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell


class _Markdown(MarkdownConverter):
    """Writes formulas between dollar signs, captions as paragraphs, and solutions in folds."""

    def convert_span(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"${el.text[2:-2]}$" if "math" in el.get("class", ()) else text

    def convert_div(self, el: Any, text: str, parent_tags: Any) -> str:
        if "math" not in el.get("class", ()):
            return f"\n\n{text.strip()}\n\n"
        formula = "".join(el.find_all(string=True, recursive=False)).strip()[2:-2].strip()
        number = el.select_one(".eqno")
        tag = rf" \tag*{{{number.text}}}" if number else ""
        return f"\n\n$$\n{formula}{tag}\n$$\n\n"

    def convert_caption(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"\n\n{text.strip()}\n\n"

    def convert_p(self, el: Any, text: str, parent_tags: Any) -> str:
        paragraph = super().convert_p(el, text, parent_tags)  # type: ignore[misc]
        fold = r"<details><summary>\1</summary>\n\n\2\n\n</details>"
        return re.sub(r"\*\*(Solution \d+\.)\*\* (.*)", fold, paragraph)

    def escape(self, text: str, parent_tags: Any) -> str:
        text = super().escape(text, parent_tags)  # type: ignore[misc]
        return text.replace("$", r"\$").replace("<", "&lt;")


def _prose(parts: list[Any], page: Path) -> NotebookNode:
    """Make a Markdown cell of some parts of a page, with their pictures attached."""
    soup = BeautifulSoup("".join(map(str, parts)), "html.parser")
    attachments = {}
    for image in soup.select("img"):
        file = page.parent / str(image["src"])
        content = base64.b64encode(file.read_bytes()).decode()
        attachments[file.name] = {mimetypes.guess_type(file)[0]: content}
        image["src"] = f"attachment:{file.name}"
    converter = _Markdown(heading_style="atx", bullets="-", wrap=True, wrap_width=None)
    return new_markdown_cell(converter.convert_soup(soup), attachments=attachments)


def _article(page: Path) -> Any:
    """Return a page's content as one flat run of blocks, less what only a browser needs."""
    article: Any = BeautifulSoup(page.read_bytes(), "html.parser").article
    for part in article.select(".headerlink, .caption-number"):
        part.decompose()
    # In Jupyter, a link that is set as code does not look like a link.
    for part in article.select("section, a[href^='#'], a code"):
        part.unwrap()
    # download.js finds the links into the site by their leading "../".
    for link in article.select("a.internal:not([href^='../'])"):
        link["href"] = f"../{page.parent.name}/{link['href']}"
    return article


def _still(sliders: str) -> str:
    """Keep one frame. Jupyter strips the sliders from a stored output, and would show all."""
    soup: Any = BeautifulSoup(sliders, "html.parser")
    for part in soup.select(".frame:not(.shown), label, button"):
        part.decompose()
    soup.figcaption.append(" Run the chapter to get the sliders.")
    return str(soup)


def _code(cell: NotebookNode) -> NotebookNode:
    """Fold a code cell as the page does, and drop the outputs that only carry glued values."""
    cell = copy.deepcopy(cell)
    cell.outputs = [one for one in cell.outputs if "scrapbook" not in one.get("metadata", {})]
    for data in (output.get("data", {}) for output in cell.outputs):
        if 'class="sliders"' in data.get("text/html", ""):
            data["text/html"] = _still(data["text/html"])
    label = cell.metadata.pop("mystnb", {}).get("code_prompt_show")
    if label:
        # Jupyter shows the first line of a folded cell.
        cell.source = f"# {label}\n{cell.source}"
        whole = "hide-cell" in cell.metadata.tags
        cell.metadata.jupyter = {"source_hidden": True, "outputs_hidden": whole}
    return cell


def _cells(notebook: NotebookNode, page: Path) -> Iterator[NotebookNode]:
    code = (cell for cell in notebook.cells if cell.cell_type == "code")
    blocks = _article(page).find_all(recursive=False)
    for is_code, run in groupby(blocks, lambda block: "cell" in block.get("class", ())):
        if not is_code:
            yield _prose(list(run), page)
            continue
        for block in run:
            yield _code(next(code))
            # A figure that is drawn again would lose a caption that was part of its output.
            if captions := block.select("figcaption:has(.caption-text)"):
                yield _prose(captions, page)


def as_on_page(notebook: NotebookNode, page: Path) -> NotebookNode:
    """Return a notebook that reads in Jupyter as `page`, which was built from it, does."""
    cells = list(_cells(notebook, page))
    for index, cell in enumerate(cells):
        cell.id = f"cell-{index}"
    return NotebookNode(notebook, cells=cells)
