"""Surveys and reports process a table in groups of files, on which their results must not depend."""

import errno
import tempfile
from collections import Counter
from datetime import datetime, timedelta
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import asctool
from asctool.errors import AsctoolError
from asctool.files.tables import raw_reader
from asctool.files.tables.reader import open_tables
from asctool.files.tables.schema import build_prediction_table
from asctool.files.tables.spill import create_spill_file
from asctool.files.tables.writer import write_batches
from asctool.postprocessing.aggregate import file_groups
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.window_tables import SavedWindows
from asctool.reports.pages import review_selection, site_sections

CLASSES = ["bus", "park", "rain"]
WINDOW_S = 100


def build_windows(models=("a@seed0",), variants=("static",), window_count=8):
    """Return the windows of four files at each of two sites. Some are silent, and some span two hours."""
    rng = np.random.default_rng(0)
    rows = []
    for site, file_index, window_index in product(("north", "south"), range(4), range(window_count)):
        file_start = datetime(2024, 5, 6, 22, 55) + timedelta(minutes=25 * file_index)
        start_s = window_index * WINDOW_S * 8 / window_count
        levels_db = rng.normal(-40, 8, 4).round(1)
        values = {
            "file": f"{site}/{file_start:%Y%m%d_%H%M%S}.wav",
            "level": "window",
            "start_s": start_s,
            "end_s": start_s + WINDOW_S * 8 / window_count,
            "pool": "folded",
            "audio_id": f"x{site}{file_index}",
            "min_confidence": 0.5,
            "clipped": rng.random() / 100 if window_index % 3 else None,
            "level_db": rng.normal(-30, 5),
            "laeq_db": 10 * np.log10(np.mean(10 ** (levels_db / 10))),
            "la_levels": " ".join(map(str, levels_db)),
        }
        if rng.random() < 0.1:
            values |= dict.fromkeys(("level_db", "laeq_db", "min_confidence")) | {"la_levels": "-inf -inf -inf -inf"}
        rows += [values | {"model": model, "variant": variant} for model, variant in product(models, variants)]
    table = pa.Table.from_pylist(rows)
    probabilities = rng.dirichlet([0.5] * len(CLASSES), len(table))
    probabilities[np.array(table["level_db"].is_null())] = np.nan
    return build_prediction_table(dict(zip(table.column_names, table.columns)), CLASSES, probabilities)


def write_table(table, name):
    with open(name, "wb") as file:
        write_batches([table], file, Path(name).suffix[1:], {})
    return name


def write_scattered_tables(windows, extension):
    """Write `windows` and a copy of one file to two shuffled tables, which share a third of their rows."""
    copy = windows.filter(pc.equal(windows["audio_id"], "xsouth1"))
    copy = copy.set_column(0, "file", pc.replace_substring(copy["file"], "south/", "backup/"))
    table = pa.concat_tables([windows, copy])
    table = table.take(np.random.default_rng(1).permutation(len(table)))
    third = len(table) // 3
    return [write_table(table[: 2 * third], f"first.{extension}"), write_table(table[third:], "second.parquet")]


def use_small_groups(monkeypatch, row_count=10):
    monkeypatch.setattr(file_groups, "_GROUP_ROW_COUNT", row_count)
    monkeypatch.setattr(raw_reader, "_BATCH_ROW_COUNT", 4 * row_count)
    monkeypatch.setattr(raw_reader, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(review_selection, "_INITIAL_CANDIDATE_COUNT", 2)


@pytest.fixture
def render_report(monkeypatch):
    """A function that returns a report's HTML after its title, with the figures replaced by their data."""

    def describe_site(site, *_):
        levels = {scene: np.round(list(vars(level).values()), 6) for scene, level in site.scene_levels.items()}
        return {"levels": levels, "schedule": site.schedule}

    def render(tables, **options):
        asctool.report(tables, "report.html", excerpts=0, force=True, **options)
        return Path("report.html").read_text().partition("</h1>")[2]

    monkeypatch.setattr(site_sections, "plot_site_figures", describe_site)
    monkeypatch.setattr(site_sections, "render_image", lambda data, _: str(data))
    return render


@pytest.mark.parametrize("extension", ["parquet", "tsv", "jsonl"])
def test_survey_does_not_depend_on_groups_row_order_or_copies(monkeypatch, extension):
    windows = build_windows(["a@seed0", "b@seed0"], ["static", "delta"])
    expected = asctool.aggregate(windows, every_s="1h").to_pylist()
    assert [row["recorded_s"] for row in expected] == [300, 2100, 800] * 2
    use_small_groups(monkeypatch)
    periods = asctool.aggregate(write_scattered_tables(windows, extension), every_s="1h").to_pylist()
    assert periods == [pytest.approx(row, abs=1e-8) for row in expected]


@pytest.mark.parametrize("models", [["a@seed0"], ["a@seed0", "b@seed0"]])
def test_report_does_not_depend_on_groups_row_order_or_copies(monkeypatch, render_report, models):
    windows = build_windows(models)
    if len(models) == 1:  # a duplicate would make the report pool its rows
        tables = [write_table(windows.take(np.arange(len(windows))[::-1]), "reversed.csv")]
    else:
        tables = write_scattered_tables(windows, "csv")
    expected = render_report(windows, review=True)
    assert "64 rows for 8 files" in expected
    use_small_groups(monkeypatch)
    assert render_report(tables, review=True) == expected


def test_summary_adds_up_the_groups(monkeypatch, render_report):
    windows = build_windows()
    windows = windows.set_column(0, "file", windows["audio_id"])
    expected = render_report(windows)
    assert "Classes" in expected
    use_small_groups(monkeypatch)
    assert render_report(windows) == expected


def test_weights_apply_to_groups_that_lack_a_model(monkeypatch):
    windows = build_windows(["a@seed0", "b@seed0"])
    windows = windows.filter(pc.or_(pc.equal(windows["model"], "a@seed0"), pc.starts_with(windows["file"], "south")))
    Path("weights.json").write_text('{"format": 1, "weights": {"a": 0.25, "b": 0.75}}')
    expected = asctool.aggregate(windows, every_s="1h", weights="weights.json").to_pylist()
    use_small_groups(monkeypatch)
    periods = asctool.aggregate(windows, every_s="1h", weights="weights.json").to_pylist()
    assert periods == [pytest.approx(row, abs=1e-8) for row in expected]
    assert {row["model"] for row in periods} == {"ensemble"}


def test_checks_compare_files_of_different_groups(monkeypatch):
    use_small_groups(monkeypatch)
    windows = build_windows(variants=["static", "delta"])
    is_south = pc.starts_with(windows["file"], "south")
    with pytest.raises(AsctoolError, match=r"calibrated levels \(south/.* and uncalibrated levels \(north/"):
        asctool.aggregate(windows.append_column("calibration_db", pc.if_else(is_south, 94.0, None)), every_s="1h")
    with pytest.raises(AsctoolError, match="lacks the variant delta"):
        asctool.aggregate(windows.filter(pc.or_(is_south, pc.equal(windows["variant"], "static"))), every_s="1h")


def test_report_reads_its_table_once(monkeypatch, render_report):
    path = write_table(build_windows(["a@seed0", "b@seed0"]), "windows.parquet")
    calls = []
    iter_blocks = raw_reader.RawTableReader.iter_blocks
    monkeypatch.setattr(raw_reader.RawTableReader, "iter_blocks", lambda *args: calls.append(1) or iter_blocks(*args))
    render_report(path, review=True)
    assert len(calls) == 1


def test_groups_have_whole_files_and_a_bounded_size(monkeypatch):
    use_small_groups(monkeypatch, 16)
    source = SavedWindows(open_tables([write_table(build_windows().sort_by("start_s"), "windows.parquet")]))
    with create_spill_file() as spill_file:
        windows = file_groups.GroupedWindows(source, source.column_names, AggregationOptions(), spill_file)
        groups = [Counter(group.read_all()["audio_id"].to_pylist()) for group in windows.iter_groups()]
    assert groups == [
        {f"x{site}{index}": 8, f"x{site}{index + 1}": 8} for site in ("north", "south") for index in (0, 2)
    ]


def test_full_temporary_directory_is_reported(monkeypatch):
    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pa.ipc, "new_stream", fail_to_write)
    with pytest.raises(AsctoolError, match=f"{tempfile.gettempdir()}: .*No space left on device.*set TMPDIR"):
        asctool.aggregate(build_windows(), every_s="1h")
