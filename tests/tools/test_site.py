"""What a reader takes away from the built book (`python3 run.py book`)."""

import json
import re
import tarfile
from urllib.parse import urljoin

import nbformat
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin

import spenlib
from tests.browser.test_book import HTML, browser, site, soup  # noqa: F401
from tools import notebooks

# What Jupyter knows: CommonMark, tables and formulas.
MARKDOWN = MarkdownIt().enable("table").use(dollarmath_plugin, allow_labels=False)
RELEASE = f"spenlib-{spenlib.__version__}"


def parsed(text):
    return BeautifulSoup(text, "html.parser")


def download_and_page(name):
    """Return a download's prose as Jupyter shows it, and its page's prose and captions."""
    notebook = nbformat.read(HTML / "_sources" / "notebooks" / f"{name}.ipynb", 4)
    prose = [cell.source for cell in notebook.cells if cell.cell_type == "markdown"]
    page = parsed(str(soup(HTML / "notebooks" / f"{name}.html").article))
    for cell in page.select("div.cell"):
        cell.replace_with(*cell.select(".caption-text"), "")
    for part in page.select(".headerlink, .caption-number"):
        part.decompose()
    return parsed("".join(map(MARKDOWN.render, prose))), page


def formulas_and_words(prose):
    formulas = []
    for formula in prose.select(".math"):
        if number := formula.select_one(".eqno"):
            formula.append(rf"\tag*{{{number.extract().text}}}")
        formulas.append(re.sub(r"(?<!\\)\\[\[\]()]|\s", "", formula.extract().text))
    return formulas, "".join(prose.text.split())


def links(prose):
    addresses = [link["href"] for link in prose.select("a[href]") if link["href"][0] != "#"]
    return [urljoin("https://book/notebooks/", address) for address in addresses]


@pytest.mark.parametrize("name", notebooks.names())
def test_a_download_reads_as_its_page(name):
    download, page = download_and_page(name)
    assert links(download) == links(page)
    assert all(link["href"].startswith(("../", "http")) for link in download.select("a"))
    for tag in ("h2", "li", "tr", "pre", "img"):
        assert len(download.select(tag)) == len(page.select(tag)), tag
    assert not re.search(r"\{(doc|ref|eq|glue|cite|py:|download|table|figure)", download.text)
    assert formulas_and_words(download) == formulas_and_words(page)


@pytest.mark.parametrize("name", notebooks.names())
def test_a_download_is_valid_and_keeps_the_code_and_its_outputs(name):
    given = nbformat.read(HTML / "_sources" / "notebooks" / f"{name}.ipynb", 4)
    nbformat.validate(given)
    source = nbformat.read(notebooks.NOTEBOOKS / f"{name}.ipynb", 4)
    code = ([cell for cell in one.cells if cell.cell_type == "code"] for one in (given, source))
    for cell, original in zip(*code, strict=True):
        assert cell.source.endswith(original.source)
        shown = [one for one in original.outputs if "scrapbook" not in one.get("metadata", ())]
        for output, stored in zip(cell.outputs, shown, strict=True):
            if 'class="sliders"' in stored.get("data", {}).get("text/html", ""):
                assert len(parsed(output.data["text/html"]).select("img")) == 1
            else:
                assert output == stored
    for cell in given.cells:
        assert set(re.findall(r"attachment:([\w.-]+)", cell.source)) == set(
            cell.get("attachments", ())
        )


def test_the_button_saves_a_notebook_whose_links_lead_to_the_site(browser, site):  # noqa: F811
    with browser.new_page() as page:
        page.goto(site + "notebooks/getting_started.html")
        page.get_by_label("Download this page").click()
        with page.expect_download() as saved:
            page.get_by_role("link", name=".ipynb").click()
        assert saved.value.suggested_filename == "getting_started.ipynb"
        text = json.dumps(json.loads(saved.value.path().read_bytes()))
    assert "](../" not in text
    assert f"]({site}book/rerun.html#source)" in text
    assert f"./{RELEASE}-py3-none-any.whl[plot]" in text


def test_the_site_carries_the_wheel_and_the_source():
    for name, file in [
        ("notebooks/getting_started.html", f"{RELEASE}-py3-none-any.whl"),
        ("book/rerun.html", f"{RELEASE}.tar.gz"),
    ]:
        path = (HTML / name).parent / soup(HTML / name).select_one("a.download")["href"]
        assert path.name == file
        assert path.exists()
    with tarfile.open(path) as archive:
        assert f"{RELEASE}/run.py" in archive.getnames()


def test_a_page_that_speaks_of_a_clone_leads_to_the_source():
    for path in HTML.glob("[bn]*/*.html"):
        article = soup(path).article
        mentions = re.findall(r"\b[Aa]\s+clone\b", article.text)
        assert len(article.select("a[href$='#source']")) >= len(mentions), path.name
        assert "VERSION" not in article.text
