"""Both HTML pages on a phone, on paper and in the dark theme."""

import re
import shutil
import subprocess
from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from helpers import run_cli, write_rows, write_scene
from pages import add_hours, open_page, write_recordings

FIND_CLIPPED_CELLS = """() => [...document.querySelectorAll('td:not(:empty)')].filter(cell => {
    const box = cell.getBoundingClientRect();
    return !box.width || box.left < 0 || box.right > innerWidth || cell.scrollWidth > cell.clientWidth;
}).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def page_directory(tmp_path_factory):
    """A directory with site.html and evaluation.html, which have wide tables, long names and audio players."""
    directory = tmp_path_factory.mktemp("pages")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        files = [f"north/{index}.wav" for index in range(48)]
        for file in files:
            write_scene(file, duration_s=0.2)
        rng = np.random.default_rng(0)
        starts = add_hours(datetime(2024, 5, 1), [*range(40), *range(60, 68)])
        table = write_recordings(starts, 5, rng.uniform(-50, -20, 48), clipped=0.031, site="harbour_promenade_" * 3)
        run_cli("report", table, "--review", "--calibration", 94, "--excerpts", 6, "-o", "site.html")

        classes = "bus", "a_class_with_an_unusually_long_name", "park"
        labels = [[file, classes[index % 3], 1 + index // 3, index] for index, file in enumerate(files)]
        write_rows("labels.csv", [["file", "label", "fold", "recording"], *labels])
        for name in "system.csv", "baseline.csv":
            rows = [[file, fold, *rng.dirichlet([1, 1, 1])] for file, _, fold, _ in labels]
            write_rows(name, [["file", "fold", *(f"p_{label}" for label in classes)], *rows])
        options = (
            "--against",
            "baseline.csv",
            "--labels",
            "labels.csv",
            "--include-speech",
            "--report",
            "evaluation.html",
        )
        run_cli("evaluate", "system.csv", *options)
    return directory


@pytest.fixture(params=["site.html", "evaluation.html"])
def loaded_page(page, page_directory, request):
    open_page(page, page_directory / request.param)
    assert page.locator("audio").count() > 0
    return page


def test_every_column_is_visible_at_every_width(loaded_page):
    for width in 390, 500, 700, 900, 1280:
        loaded_page.set_viewport_size({"width": width, "height": 800})
        assert loaded_page.evaluate("document.documentElement.scrollWidth") == width
        assert loaded_page.evaluate(FIND_CLIPPED_CELLS) == []


def test_confusion_matrix_is_legible_on_phone(page):
    classes = [f"residential_area_{index}" for index in range(15)]
    files = [f"{index}.wav" for index in range(150)]
    write_rows("labels.csv", [["file", "label"], *zip(files, classes * 10)])
    table = write_rows("t.csv", [["file", "label"], *zip(files, [*classes * 9, *reversed(classes)])])
    run_cli("evaluate", table, "--labels", "labels.csv", "--report", "page.html")
    page.set_viewport_size({"width": 390, "height": 800})
    open_page(page, "page.html")
    matrix = page.locator("svg[aria-label=confusion]:visible")
    font_sizes = matrix.locator("text").evaluate_all(
        """texts => texts.map(text => parseFloat(getComputedStyle(text).fontSize)
            * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b))"""
    )
    assert len(font_sizes) > 3 * len(classes) and min(font_sizes) > 9
    assert matrix.bounding_box()["x"] + matrix.bounding_box()["width"] <= 390


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext on the PATH")
def test_a4_print_contains_every_column_and_no_controls(loaded_page):
    loaded_page.pdf(path="page.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-raw", "page.pdf", "-"], text=True)
    cell_texts = Counter(loaded_page.locator(":is(th, td):not(.screen-only)").all_text_contents())
    assert len(cell_texts) > 30
    unspaced_text = "".join(text.split())
    assert [cell for cell, count in cell_texts.items() if unspaced_text.count("".join(cell.split())) < count] == []
    assert not re.search("Review|Confirm|Excerpt|excerpt|Audio|0:00 /", text)
    loaded_page.emulate_media(media="print")
    assert loaded_page.locator(":is(audio, button, input, .card):visible").count() == 0


def test_dark_theme_applies_to_text_and_figures_but_not_to_paper(loaded_page):
    def get_brightness(selector, css_property):
        color = loaded_page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{css_property}")
        return np.mean(list(map(int, re.findall(r"\d+", color)[:3]))) / 255

    foregrounds = ("td", "color"), ("svg:visible text", "fill"), ("svg path[style*='stroke: #000000']", "stroke")
    for media, scheme, is_dark in ("screen", "light", False), ("screen", "dark", True), ("print", "dark", False):
        loaded_page.emulate_media(media=media, color_scheme=scheme)
        background = get_brightness("body", "backgroundColor")
        assert (background < 0.5) == is_dark
        assert all(abs(get_brightness(*foreground) - background) > 0.7 for foreground in foregrounds)
