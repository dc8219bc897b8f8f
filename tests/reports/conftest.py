"""Browsers for the tests of the HTML pages. A test is skipped if its browser is not on the PATH."""

import shutil
from contextlib import chdir, contextmanager

import pytest
from firefox import launch_firefox
from helpers import run_cli, write_scene
from playwright.sync_api import sync_playwright

_VIEWPORT = {"width": 1280, "height": 720}
_OFFLINE_FLAGS = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"


def _find_browser(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on the PATH")


@pytest.fixture(scope="package")
def chromium():
    executable = _find_browser("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_OFFLINE_FLAGS)


@pytest.fixture
def firefox_page(tmp_path_factory):
    with launch_firefox(_find_browser("firefox", "firefox-esr"), tmp_path_factory.mktemp("firefox")) as page:
        yield page


@contextmanager
def _create_page(chromium):
    """Yield a page in a new context, and a list of its script errors, console messages and network requests."""
    with chromium.new_context(viewport=_VIEWPORT) as context:
        page = context.new_page()
        browser_errors = []
        page.on("pageerror", browser_errors.append)
        page.on("console", lambda message: browser_errors.append(message.text))
        page.on("request", lambda request: request.url.startswith("http") and browser_errors.append(request.url))
        yield page, browser_errors


@pytest.fixture(scope="package")
def _shared_page(chromium):
    with _create_page(chromium) as page_and_errors:
        yield page_and_errors


@pytest.fixture
def page(_shared_page):
    """A Chromium page with empty storage. The test fails on any script error, console message or network request."""
    page, browser_errors = _shared_page
    browser_errors.clear()
    yield page
    page.evaluate("location.protocol === 'file:' && localStorage.clear()")
    page.set_viewport_size(_VIEWPORT)
    page.emulate_media(media="null", color_scheme="light")
    assert browser_errors == []


@pytest.fixture
def isolated_page(chromium):
    """A page like `page`, for a test whose changes to it cannot be reverted."""
    with _create_page(chromium) as (page, browser_errors):
        yield page
    assert browser_errors == []


@pytest.fixture
def skip_figure_rendering(monkeypatch):
    """Plot the pages' figures, but skip their layout and conversion to SVG, which take most of a page's time."""
    monkeypatch.setattr("asctool.reports.pages.page.render_figure", lambda *_, **__: b"<svg></svg>")


@pytest.fixture
def survey(build_shared_directory, model):
    """Write cards/ and windows.parquet: two sites with three files and one gap each. `north` has daily directories."""

    def build(directory):
        cards = directory / "cards"
        recordings = ("01", "063000", "park"), ("01", "063004", "street"), ("02", "180000", "park")
        for index, (day, time, scene) in enumerate(recordings):
            write_scene(cards / f"north/202405{day}/202405{day}_{time}.wav", scene, 4, recording_index=index)
            write_scene(cards / f"south/202405{day}_{time}.wav", "bus", 4, recording_index=index)
        with chdir(directory):
            run_cli("predict", "cards", "-m", model, "--windows", "-o", "windows.parquet")

    shutil.copytree(build_shared_directory("survey", build), ".", dirs_exist_ok=True)
