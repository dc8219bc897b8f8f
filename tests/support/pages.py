"""Test helpers that create, open and read the HTML pages."""

import io
import re
from base64 import b64decode
from datetime import timedelta
from pathlib import Path

import soundfile
from helpers import run_cli, write_rows


def open_page(page, path):
    page.goto(Path(path).resolve().as_uri())


def open_report(page, *arguments):
    """Run `report` with `arguments`, and open its output report.html in the browser's `page`."""
    run_cli("report", *arguments, "-o", "report.html", "--force")
    open_page(page, "report.html")


def open_review(page, *arguments):
    """Run `report --review` with `arguments`, and open its output in the browser's `page`."""
    open_report(page, *arguments, "--review")


def write_recordings(starts, duration_s, levels_db=None, labels=None, **constant_columns):
    """Write windows.csv, with one row for a file at each of the datetimes `starts`, and return its path."""
    header = ["file", "level", "start_s", "end_s", "start_time", "laeq_db", "p_bus", "p_park", *constant_columns]
    rows = []
    for index, start in enumerate(starts):
        is_bus = labels is not None and labels[index] == "bus"
        level_db = -40 if levels_db is None else levels_db[index]
        values = 0, duration_s, start.isoformat(), level_db, int(is_bus), int(not is_bus), *constant_columns.values()
        rows.append([f"north/{index}.wav", "window", *values])
    return write_rows("windows.csv", [header, *rows])


def add_hours(start, hours):
    return [start + timedelta(hours=hour) for hour in hours]


def read_table(page, title):
    """Return the body rows of the first table that has a column `title`, as lists of texts."""
    table = page.locator(f"table:has(th:text-is('{title}'))").first
    return table.evaluate(
        "table => [...table.tBodies[0].rows].map(row => [...row.cells].map(cell => cell.textContent))"
    )


def decode_excerpts(path):
    """Return the samples and the sample rate of each excerpt in the HTML file at `path`."""
    payloads = re.findall(r'src="data:audio/mpeg;base64,([^"]*)"', Path(path).read_text())
    return [soundfile.read(io.BytesIO(b64decode(payload))) for payload in payloads]


def read_visible_text(path):
    markup = r"<(script|style|svg).*?</\1>|<[^>]*>"
    return re.sub(r"\s+", " ", re.sub(markup, " ", Path(path).read_text(), flags=re.DOTALL))
