"""Opens the built book (`python3 run.py book`) in headless Chromium, with no network."""

import functools
import http.server
import os
import re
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

# Whatever is wider than its box, or than the article.
OVERFLOWING = """() => {
    document.querySelectorAll("article details").forEach((fold) => (fold.open = true));
    const edge = document.querySelector("article").getBoundingClientRect().right;
    return [...document.querySelectorAll("article :is(pre, table, div.math, mjx-math, img)")]
        .filter((one) => one.scrollWidth > one.clientWidth + 2 && one.clientWidth
            || one.getBoundingClientRect().right > edge + 1)
        .map((one) => `${one.tagName} ${one.id} ${one.textContent.slice(0, 60)}`);
}"""
# At the style's 120 dots an inch, this many pixels keep a label 10 pixels high on a phone.
WIDEST_FIGURE = 690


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
    page = browser.new_page(viewport={"width": 390, "height": 740}, color_scheme="dark")
    yield page
    page.close()


def opened(browser, address, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(address)
    if page.locator("article .math").count():
        page.wait_for_function("window.MathJax?.startup?.promise?.then(() => true)")
    return page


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
    assert not phone.locator("article strong", has_text=re.compile(r"^Solution \d")).count()
    assert phone.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 390
    assert phone.evaluate(OVERFLOWING) == []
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
    for table in soup(page).select("article table"):
        assert table.caption, table.text[:80]
        assert all(header.text.strip() for header in table.select("thead th")), table.caption
    for fold in soup(page).select("article details summary"):
        assert "code cell" not in fold.text


@pytest.mark.parametrize("name", PAGES)
def test_on_a_desktop_nothing_is_cut_off_and_figures_are_narrow(name, browser, site):
    with opened(browser, site + name, 1280) as page:
        assert page.evaluate(OVERFLOWING) == []
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert max(widths, default=0) <= WIDEST_FIGURE
        assert not page.locator("table.stacked").count()


def test_sliders_work_by_keyboard_and_print_as_stills(browser, site):
    with opened(browser, site + "notebooks/theory.html", 1280) as page:
        shown = page.locator(".sliders img:visible")
        for slider in page.locator(".sliders input").all():
            slider.press("ArrowRight")
        assert shown.get_attribute("alt").endswith("σ = 0.5, ε = -1.0.")
        page.emulate_media(media="print")
        assert shown.count() == 3
        assert not page.locator(".sliders input:visible").count()


def test_training_plays_stops_and_plays_on(browser, site):
    with opened(browser, site + "notebooks/figure2.html", 1280) as page:
        page.clock.install(time=0)
        page.clock.pause_at(60)
        button, updates = page.locator(".sliders button"), page.locator(".sliders output")
        for milliseconds, label, shown in [
            (1100, "Stop", "10"),
            (5000, "Play", "10"),  # Stopped.
            (600, "Stop", "20"),
            (5000, "Play", "20"),
            (9000, "Play", "320"),  # It stops by itself at the end,
            (600, "Stop", "0"),  # and then begins again.
        ]:
            button.press("Enter")
            page.clock.run_for(milliseconds)
            assert (button.text_content(), updates.text_content()) == (label, shown)
        assert page.locator(".sliders img:visible").get_attribute("alt").endswith("updates = 0.")


def test_a_solution_is_prose_that_its_fold_hides(phone, site):
    phone.goto(site + "notebooks/problem.html")
    prose = phone.get_by_text("Half the time.")
    assert not prose.is_visible()
    phone.locator("summary", has_text="Solution to exercise 2").click()
    assert prose.is_visible()
    assert prose.evaluate("one => parseFloat(getComputedStyle(one).fontSize)") >= 15


def test_each_verdict_links_to_a_section():
    links = soup(HTML / "book" / "claims.html").select("article tbody td:last-child a")
    assert (
        len(links)
        >= (HTML.parent.parent / "book" / "claims.md").read_text("utf-8").count(".ipynb")
        > 0
    )
    assert [link["href"] for link in links if not urlsplit(link["href"]).fragment] == []


def test_the_reference_and_the_chapters_link_to_each_other():
    entry = soup(HTML / "book" / "api.html").find(id="spenlib.RandomizedSPEN").parent
    assert entry.select("a[href*='_modules/']")
    assert entry.select("a[href$='figure2.html']")
    assert soup(HTML / "notebooks" / "figure2.html").select("a[href$='#spenlib.RandomizedSPEN']")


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
