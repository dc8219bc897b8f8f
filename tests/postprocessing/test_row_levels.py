"""Pooling of segments and periods, as determined by the `level` column."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import get_probability_matrix, run_cli, run_expecting_error, write_rows

import asctool

SEGMENTS = [
    ["file", "level", "start_s", "end_s", "label", "p_bus", "p_park"],
    ["a.wav", "segment", 0, 20, "park", 0, 1],
    ["a.wav", "segment", 20, 320, "bus", 1, 0],
    ["a.wav", "segment", 320, 340, "park", 0, 1],
]


@pytest.mark.parametrize("columns", [slice(None), slice(5), [0, 2, 3, 4]], ids=["all columns", "labels", "no level"])
def test_segments_are_weighted_by_duration(columns):
    (row,) = run_cli("aggregate", write_rows("t.csv", np.array(SEGMENTS)[:, columns].tolist())).rows
    assert (row["label"], float(row["confidence"])) == ("bus", pytest.approx(300 / 340))


def test_product_of_segments_and_missing_start_are_rejected():
    assert "which product cannot pool" in run_expecting_error(
        "aggregate", write_rows("t.csv", SEGMENTS), "--method", "product"
    )
    for level in "segment", "window":
        rows = [*SEGMENTS[:2], ["a.wav", level, "", 30, "bus", 1, 0]]
        assert "the start is empty in row 3" in run_expecting_error("aggregate", write_rows("t.csv", rows))


@pytest.mark.parametrize("name", ["north/20240501_223000.WAV", "undated.wav"])
def test_days_from_hours_equal_days_from_windows(name):
    rng = np.random.default_rng(0)
    starts = np.arange(0, 30 * 3600, 700.0)
    p_a = np.where(rng.random(len(starts)) < 0.2, np.nan, rng.random(len(starts)))
    values = {"p_a": p_a, "p_b": 1 - p_a, "level_db": -30 * p_a, "unfamiliar": p_a.round()}
    columns = {"file": [name] * len(starts), "start_s": starts, "end_s": starts + 700}
    windows = pa.table(columns | {key: pa.array(column, from_pandas=True) for key, column in values.items()})
    asctool.aggregate(windows, every_s=3600, output="hours.csv")
    direct = asctool.aggregate(windows, every_s=86400)
    summed = asctool.aggregate("hours.csv", every_s=86400)
    assert summed.column_names == direct.column_names
    for actual_row, expected_row in zip(summed.to_pylist(), direct.to_pylist(), strict=True):
        assert actual_row == {
            key: pytest.approx(value) if type(value) is float else value for key, value in expected_row.items()
        }
    np.testing.assert_allclose(
        get_probability_matrix(asctool.aggregate("hours.csv")), get_probability_matrix(asctool.aggregate(windows))
    )
    assert "does not fit into one of 1800 s" in run_expecting_error("aggregate", "hours.csv", "--every", 1800)
    assert "hours.csv: contains periods, from which no timeline can be built" in run_expecting_error(
        "aggregate", "hours.csv", "--timeline"
    )


def test_time_columns_in_seconds_are_read_and_others_rejected():
    rows = [row[:1] + row[2:5] for row in SEGMENTS[1:]]
    (row,) = run_cli("aggregate", write_rows("t.csv", [["file", "Onset (s)", "stop_seconds", "label"], *rows])).rows
    assert (row["label"], row["end_s"]) == ("bus", "340")
    for times, unsupported in (["start_ms", "end_ms"], "start_ms, end_ms"), (["start", "duration"], "duration"):
        assert f"t.csv: the time columns ({unsupported}) are not supported" in run_expecting_error(
            "aggregate", write_rows("t.csv", [["file", *times, "label"], *rows])
        )
