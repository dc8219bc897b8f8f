"""Timelines, periods and clock times."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_scene

import asctool
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene


def build_windows(file, labels, seconds=5.0, **columns):
    """Return one window per character of `labels`: the class `a` or `b`, or `.` for silence."""
    p_a = [{"a": 0.9, "b": 0.1, ".": None}[label] for label in labels]
    starts = np.arange(len(labels)) * seconds
    key_columns = {"file": [file] * len(labels), "start_s": starts, "end_s": starts + seconds}
    return pa.table(key_columns | {"p_a": p_a, "p_b": [p and 1 - p for p in p_a]} | columns)


def select_tuples(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names)))


@pytest.fixture
def walk_scenes(build_shared_directory):
    """Provide walk.wav, and return its scenes with their durations in seconds."""
    scenes = [("bus", 31), ("park", 24), ("street", 47), ("office", 20), ("bus", 33)]

    def write_recording(directory):
        directory.mkdir()
        signals = [synthesize_scene(scene, seconds, 200 + n) for n, (scene, seconds) in enumerate(scenes)]
        soundfile.write(directory / "walk.wav", np.vstack(signals), SYNTHETIC_SAMPLE_RATE)

    shutil.copy(build_shared_directory("walk", write_recording) / "walk.wav", ".")
    return scenes


def test_timeline_finds_exactly_the_scene_changes(model, walk_scenes):
    result = run_cli("predict", "walk.wav", "-m", model, "--timeline")
    assert [row["label"] for row in result.rows] == [scene for scene, _ in walk_scenes]
    assert [float(row["end_s"]) for row in result.rows] == pytest.approx(np.cumsum([s for _, s in walk_scenes]), abs=2)
    assert (
        run_cli(
            "aggregate", "-", "--timeline", stdin=run_cli("predict", "walk.wav", "-m", model, "--windows").stdout
        ).stdout
        == result.stdout
    )


def test_annotations_read_back_as_labels(model, walk_scenes):
    run_cli("predict", "walk.wav", "-m", model, "--timeline", "-o", "timeline.parquet")
    for output_format, name in ("audacity", "walk.txt"), ("raven", "raven.txt"):
        run_cli("predict", "walk.wav", "-m", model, "--timeline", "--format", output_format, "-o", name)
        assert run_cli("evaluate", "timeline.parquet", "--labels", name, "--json").json["accuracy"] == pytest.approx(1)
    assert Path("walk.txt").read_text().startswith("0.000000\t")
    assert Path("raven.txt").read_text().startswith("Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\t")
    assert "belongs to one file" in run_expecting_error(
        "predict", "walk.wav", write_scene("b.wav"), "-m", model, "--format", "audacity"
    )


def test_timeline_smooths_short_scene_and_keeps_silence():
    table = build_windows("x", "aaaabaaa..bbbb")
    assert select_tuples(asctool.aggregate(table, timeline=True), "start_s", "end_s", "label", "status") == [
        (0, 40, "a", "ok"),
        (40, 50, None, "silent"),
        (50, 70, "b", "ok"),
    ]
    assert asctool.aggregate(table, timeline=True)["confidence"][0].as_py() == pytest.approx(0.8)
    assert len(asctool.aggregate(table, timeline=True, smooth_s=0)) == 5


def test_periods_count_seconds_and_average_energy():
    table = build_windows("x", "aab.b", level_db=[-10, -20, -20, None, -30])
    result = asctool.aggregate(table, every_s=12, calibration_db=100)
    columns = "start_s", "end_s", "seconds_a", "seconds_b", "silent_s", "label"
    assert select_tuples(result, *columns) == [(0, 12, 10, 2, 0, "a"), (12, 24, 0, 7, 5, "b"), (24, 25, 0, 1, 0, "b")]
    assert result["level_db"][0].as_py() == pytest.approx(100 + 10 * np.log10((5 * 0.1 + 7 * 0.01) / 12))


def test_periods_align_with_clock_across_files_of_a_site():
    names = "north/20240501_063000.WAV", "north/20240501_074500.WAV", "south/20240501_070000.WAV"
    table = pa.concat_tables([build_windows(name, "aab", 1200) for name in names])
    result = asctool.aggregate(table, every_s=3600, timezone="Asia/Kolkata")
    assert select_tuples(result, "file", "start_time", "seconds_a", "seconds_b") == [
        ("north", "2024-05-01T06:00:00+05:30", 1800, 0),
        ("north", "2024-05-01T07:00:00+05:30", 1500, 1200),
        ("north", "2024-05-01T08:00:00+05:30", 1500, 1200),
        ("south", "2024-05-01T07:00:00+05:30", 2400, 1200),
    ]


def test_periods_handle_end_of_daylight_saving_time():
    table = build_windows("20241027_000000.wav", "a" * 26, 3600)
    hours = asctool.aggregate(table, every_s=3600, timezone="Europe/Berlin")["start_time"].to_pylist()
    assert (len(hours), hours[2:4]) == (26, ["2024-10-27T02:00:00+02:00", "2024-10-27T02:00:00+01:00"])
    assert asctool.aggregate(table, every_s=86400, timezone="Europe/Berlin")["seconds_a"].to_pylist() == [90000, 3600]


def test_start_times_come_from_metadata_or_names(model):
    with soundfile.SoundFile("audiomoth.WAV", "w", SYNTHETIC_SAMPLE_RATE, 2) as file:
        file.comment = "Recorded at 10:00:00 28/05/2024 (UTC-3:30) by AudioMoth 243B at medium gain."
        file.write(synthesize_scene("park", 2, 1))
    wav = write_scene("bwf.wav").read_bytes()
    bext = b"bext" + struct.pack("<I", 602) + (bytes(320) + b"2018-12-3112:40:06").ljust(602, b"\0")
    Path("bwf.wav").write_bytes(b"RIFF" + struct.pack("<I", len(wav) + 602) + b"WAVE" + bext + wav[12:])
    write_scene("site_20240501_063000.flac")
    write_scene("undated.wav")
    times = [row["start_time"] for row in run_cli("predict", ".", "-m", model).rows]
    assert times == ["2024-05-28T10:00:00.000-03:30", "2018-12-31T12:40:06.000", "2024-05-01T06:30:00.000", ""]
    rows = run_cli("predict", ".", "-m", model, "--timeline", "--timezone", "UTC").rows
    assert [row["end_time"] for row in rows[:2]] == ["2024-05-28T13:30:02.000+00:00", "2018-12-31T12:40:08.000+00:00"]
    assert "is unknown" in run_expecting_error("predict", ".", "-m", model, "--timezone", "Mars/Olympus", exit_code=2)
