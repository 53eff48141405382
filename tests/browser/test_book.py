"""Opens the built book (`python3 run.py book`) in headless Chromium, with no network."""

import functools
import http.server
import os
import shutil
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import sync_playwright

import spenlib

HTML = Path(__file__).parents[2] / "_build" / "html"
PAGES = sorted(path.relative_to(HTML).as_posix() for path in HTML.glob("[bn]*/*.html"))
BRIGHTNESS = """([selector, property]) => {
    const colour = getComputedStyle(document.querySelector(selector))[property];
    return colour.match(/[\\d.]+/g).slice(0, 3).reduce((sum, part) => sum + +part, 0) / 3;
}"""


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site():
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Quiet, directory=HTML)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    found = next(
        filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"])), None
    )
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=offline)


@pytest.fixture
def phone(browser):
    page = browser.new_page(viewport={"width": 375, "height": 740}, color_scheme="dark")
    yield page
    page.close()


@functools.cache
def soup(path):
    return BeautifulSoup(path.read_bytes(), "html.parser")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_works_offline_on_a_dark_phone(name, phone, site):
    failed = []
    phone.on("requestfailed", lambda request: failed.append(request.url))
    phone.on("response", lambda response: response.status < 400 or failed.append(response.url))
    phone.goto(site + name)
    formulas = phone.locator("article .math").count()
    if formulas:
        phone.wait_for_function("window.MathJax?.startup?.promise?.then(() => true)")
    assert phone.locator("article .math mjx-container").count() == formulas
    assert not phone.locator("mjx-merror, mjx-mtext[style*='red']").count()
    assert not failed
    assert phone.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 375
    assert phone.evaluate(BRIGHTNESS, ["body", "backgroundColor"]) < 60
    assert phone.evaluate(BRIGHTNESS, ["article p", "color"]) > 180


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve_and_figures_are_described(name):
    page = HTML / name
    for link in soup(page).select("a[href]"):
        address = urlsplit(link["href"])
        if not address.scheme:
            target = (page.parent / unquote(address.path)).resolve() if address.path else page
            assert target.exists(), link
            assert not address.fragment or soup(target).find(id=address.fragment), link
    for image in soup(page).select("article img"):
        assert len(image["alt"].split()) > 4
        assert image.find_parent("figure").figcaption


def test_the_reference_covers_the_public_names():
    described = {term.get("id") for term in soup(HTML / "book" / "api.html").select("dt")}
    assert {f"spenlib.{name}" for name in spenlib.__all__} - described == {"spenlib.datasets"}


def test_search_and_the_phone_menu_work(phone, site):
    phone.goto(site + "search.html?q=leapfrog")
    phone.locator("#search-results a", has_text="Figure 1").first.click()
    phone.locator("button.primary-toggle:visible").first.click()
    phone.get_by_role("link", name="Pedestrian paths").first.click()
    phone.wait_for_url("**/pedestrians.html")
    assert "Pedestrian paths" in phone.title()
