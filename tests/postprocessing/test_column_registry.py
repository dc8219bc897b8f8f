"""A column that has only a registry entry and a producer is pooled, ensembled, written and read back."""

import io

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows

import asctool
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.tables.columns import COLUMN_SPECS, ColumnSpec, Reducer
from asctool.inference import model_set

NEW_COLUMNS = ["device_id", "input_index", "overload", "event_Dog", "notes"]


@pytest.fixture(autouse=True)
def registered_columns(monkeypatch):
    for spec in (
        ColumnSpec("device_id", pa.string(), Reducer.CONSTANT, 5),
        ColumnSpec("input_index", pa.int64(), Reducer.CONSTANT),
        ColumnSpec("overload", pa.float64(), Reducer.TIME_MEAN, 1000, display_decimals=3),
        ColumnSpec("event_*", pa.float64(), Reducer.NON_SILENT_MEAN, 5),
        ColumnSpec("notes", pa.list_(pa.string()), Reducer.UNION, 5),
    ):
        monkeypatch.setitem(COLUMN_SPECS, spec.name, spec)


def build_windows(file="20240501_060000.wav", **overrides):
    """Return windows of 10, 10, 20 and 10 s. The third is silent."""
    columns = {
        "file": [file] * 4,
        "level": ["window"] * 4,
        "start_s": [0.0, 10, 20, 40],
        "end_s": [10.0, 20, 40, 50],
        "device_id": ["007"] * 4,
        "input_index": [2] * 4,
        "overload": [0.5, 0, 0.25, 1],
        "event_Dog": [0.2, 0.4, None, 0.9],
        "notes": [["wind", "=rain"], ["wind"], None, ["hum"]],
        "p_a": [0.9, 0.9, None, 0.1],
        "p_b": [0.1, 0.1, None, 0.9],
    }
    return pa.table(columns | overrides)


def get_new_values(table):
    return [tuple(row.values()) for row in table.select(NEW_COLUMNS).to_pylist()]


CLIP_VALUES = "007", 2, 0.4, 0.5, ["=rain", "hum", "wind"]
SEGMENT_VALUES = [("007", 2, 0.25, 0.3, ["=rain", "wind"]), ("007", 2, 0.25, None, None), ("007", 2, 1, 0.9, ["hum"])]


def test_predict_pools_column_from_producer(model, monkeypatch):
    build_table = model_set.build_prediction_table

    def build_table_with_overload(columns, *arguments):
        return build_table(columns | {"overload": (columns["start_s"] == 0).astype(float)}, *arguments)

    monkeypatch.setattr(model_set, "build_prediction_table", build_table_with_overload)
    soundfile.write("a.wav", synthesize_scene("park", 20, 1), SYNTHETIC_SAMPLE_RATE)
    windows = asctool.predict("a.wav", model, windows=True)
    durations_s = windows["end_s"].to_numpy() - windows["start_s"].to_numpy()
    assert len(windows) > 1
    (clip,) = run_cli("predict", "a.wav", "-m", model).rows
    assert float(clip["overload"]) == pytest.approx(np.average(windows["overload"], weights=durations_s))


def test_aggregate_reduces_columns_to_clips_segments_and_periods():
    windows = build_windows()
    clips = asctool.aggregate(windows)
    assert get_new_values(clips) == [CLIP_VALUES]
    assert clips.column_names[-7:] == [*NEW_COLUMNS, "p_a", "p_b"]
    assert clips["input_index"].type == pa.int64()
    assert get_new_values(asctool.aggregate([windows[:1], windows[1:3], windows[3:]])) == [CLIP_VALUES]
    assert get_new_values(asctool.aggregate(windows, timeline=True, smooth_s=0)) == SEGMENT_VALUES
    periods = asctool.aggregate(windows, every_s=30)
    assert get_new_values(periods) == [("007", 2, 0.25, 0.3, ["=rain", "wind"]), ("007", 2, 0.625, 0.9, ["hum"])]
    assert get_new_values(asctool.aggregate(periods, every_s=60)) == [CLIP_VALUES]


def test_constant_is_null_in_period_whose_files_disagree():
    windows = [build_windows(), build_windows("20240501_060100.wav", device_id=["008"] * 4)]
    assert asctool.aggregate(windows, every_s="1min")["device_id"].to_pylist() == ["007", "008"]
    assert get_new_values(asctool.aggregate(windows, every_s="1h")) == [(None, *CLIP_VALUES[1:])]


def test_ensemble_reduces_columns_over_members_that_have_them():
    clips = asctool.aggregate(build_windows())
    other_clips = asctool.aggregate(build_windows(input_index=[1] * 4, overload=[0.0] * 4, notes=[["bird"]] * 4))
    result = asctool.ensemble([clips.drop_columns(NEW_COLUMNS), clips, other_clips])
    assert get_new_values(result) == [("007", None, 0.2, 0.5, ["=rain", "bird", "hum", "wind"])]


def test_columns_are_omitted_if_input_lacks_them():
    windows = build_windows().drop_columns(NEW_COLUMNS)
    clips = asctool.aggregate(windows)
    for table in clips, asctool.aggregate(windows, every_s=30), asctool.ensemble([clips, clips]):
        assert not set(NEW_COLUMNS) & set(table.column_names)


@pytest.mark.parametrize("extension", ["parquet", "tsv", "csv", "jsonl"])
def test_columns_round_trip_through_each_format(extension):
    asctool.aggregate(build_windows(), timeline=True, smooth_s=0, output=f"segments.{extension}")
    assert get_new_values(asctool.aggregate(f"segments.{extension}", timeline=True, smooth_s=0)) == SEGMENT_VALUES
    assert run_cli("aggregate", f"segments.{extension}").rows[0]["notes"] == "=rain;hum;wind"


def test_terminal_table_displays_columns_that_have_a_priority():
    asctool.aggregate(build_windows(), format="table", output=(output := io.BytesIO()))
    header, row = (line.split()[-4:] for line in output.getvalue().decode().splitlines())
    assert dict(zip(header, row)) == {
        "device_id": "007",
        "overload": "0.400",
        "event_Dog": "0.5",
        "notes": "=rain;hum;wind",
    }


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("input_index", "1.5", "is not a whole number"), ("event_Dog", "loud", "is not a number")],
)
def test_reader_validates_registered_type(name, value, cause):
    table = write_rows("t.csv", [["file", "label", name], ["a.wav", "bus", value]])
    assert f"t.csv: {name} {cause} in row 2 ({value})" in run_expecting_error("aggregate", table)
