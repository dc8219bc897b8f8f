"""Surveys count each time range of each audio file once, however their inputs overlap."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
from helpers import run_cli, run_expecting_error, write_scene
from hypothesis import strategies as st

import asctool

ZONE = "Europe/Helsinki"
WINDOW_S = 300
BLOCKS_PER_WINDOW = 4
OFFSET_CHANGES = datetime(2024, 3, 31, 1, tzinfo=UTC), datetime(2024, 10, 27, 1, tzinfo=UTC)
MAY_MORNING = datetime(2024, 5, 1, 6, tzinfo=UTC)


def build_file(start, seed, window_count=2, directory="north", is_silent=False):
    """Return the window rows of a file. Silent files of equal length have the same `audio_id`."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(window_count):
        levels_db = rng.normal(-50, 10, BLOCKS_PER_WINDOW).round(1)
        p_a = rng.random()
        values = {"p_a": p_a, "p_b": 1 - p_a, "level_db": rng.normal(-40, 5), "min_confidence": 0.6}
        values["laeq_db"] = 10 * np.log10(np.mean(10 ** (levels_db / 10)))
        rows.append(
            {
                "file": f"{directory}/{start:%Y%m%d_%H%M%S}Z.wav",
                "level": "window",
                "start_s": float(index * WINDOW_S),
                "end_s": float((index + 1) * WINDOW_S),
                "start_time": (start + timedelta(seconds=index * WINDOW_S)).isoformat(),
                "audio_id": f"x{window_count:08x}"
                if is_silent
                else f"x{rng.bit_generator.seed_seq.generate_state(1)[0]:08x}",
                "la_levels": " ".join(["-inf"] * BLOCKS_PER_WINDOW if is_silent else map(str, levels_db)),
            }
            | (dict.fromkeys(values) if is_silent else values)
        )
    return rows


def move_file(rows, directory):
    return [row | {"file": f"{directory}/{Path(row['file']).name}"} for row in rows]


def to_table(*files):
    return pa.Table.from_pylist([row for rows in files for row in rows])


def get_recorded_seconds(tables, **options):
    survey = asctool.aggregate(tables, every_s="100w", **options)
    return dict(zip(survey["file"].to_pylist(), survey["recorded_s"].to_pylist()))


def compute_expected_days(files, calibration_db):
    """Return the seconds and levels of each local day, by a direct pass over the windows of `files`."""
    rows_by_day = defaultdict(list)
    for row in (row for rows in files for row in rows):
        rows_by_day[f"{datetime.fromisoformat(row['start_time']).astimezone(ZoneInfo(ZONE)):%Y-%m-%d}"].append(row)
    days = {}
    for day, rows in rows_by_day.items():
        p_a = np.array([row["p_a"] for row in rows], float)
        levels_db = np.array([row["la_levels"].split() for row in rows], float) + calibration_db
        with np.errstate(divide="ignore", invalid="ignore"):
            statistics = [10 * np.log10(np.mean(10 ** (levels_db / 10))), np.percentile(levels_db, 90), levels_db.max()]
        masks = p_a >= 0.6, p_a <= 0.4, abs(p_a - 0.5) < 0.1, np.isnan(p_a)
        days[day] = [*(WINDOW_S * mask.sum() for mask in masks), *np.where(np.isinf(statistics), np.nan, statistics)]
    return days


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(0, 10**6))
def test_split_overlapping_and_moved_surveys_equal_one_pass_over_the_windows(seed):
    rng = np.random.default_rng(seed)
    files = []
    for change in OFFSET_CHANGES:
        for anchor in change - timedelta(hours=5), change + timedelta(hours=19):  # before each local midnight
            start = anchor
            while start < anchor + timedelta(hours=7):
                files.append(
                    build_file(start, (seed, len(files)), int(rng.integers(1, 16)), is_silent=rng.random() < 0.2)
                )
                start += timedelta(seconds=WINDOW_S * (len(files[-1]) + int(rng.choice([0, 0, 1, 7]))))
    calibration_db = float(rng.choice([0, 93.57]))

    def assert_equals_one_pass(tables, **options):
        days = asctool.aggregate(tables, every_s="1d", **options).to_pylist()
        expected = compute_expected_days(files, calibration_db)
        assert [(day["file"], day["start_time"][:10]) for day in days] == [("north", day) for day in expected]
        names = "seconds_a", "seconds_b", "uncertain_s", "silent_s", "laeq_db", "la10_db", "lamax_db"
        actual = np.array([[day[name] for name in names] for day in days], float)
        expected = np.array(list(expected.values()))
        np.testing.assert_allclose(actual[:, :5], expected[:, :5], atol=1e-6)
        np.testing.assert_allclose(actual[:, 5:], expected[:, 5:], atol=0.006)

    # Each table shares up to three files with the previous one, and has some files under a second name.
    cuts = [0, *np.sort(rng.choice(range(1, len(files)), 3, replace=False)), len(files)]
    tables = []
    for start, stop in pairwise(cuts):
        subset = files[max(0, start - rng.integers(4)) : stop]
        copies = [move_file(rows, f"north/{rows[0]['start_time'][:10]}") for rows in subset if rng.random() < 0.3]
        tables.append(
            to_table(
                *(subset if rng.random() < 0.5 else [move_file(rows, "north/2024-01") for rows in subset]), *copies
            )
        )
    options = {"timezone": ZONE, "calibration_db": calibration_db}
    assert_equals_one_pass(tables, **options)

    # The tables overlap by whole files, so two periods of one window are either identical or disjoint.
    paths = [f"{index}.{rng.choice(['csv', 'tsv', 'jsonl', 'parquet'])}" for index in rng.permutation(len(tables))]
    for table, path in zip(tables, paths):
        asctool.aggregate(table, every_s=WINDOW_S, output=path, force=True, **options)
    assert_equals_one_pass(sorted(paths))
    hours = asctool.aggregate(paths, every_s="1h", calibration_db=calibration_db)
    days = asctool.aggregate(hours, every_s="1d")
    partial_hours = asctool.aggregate(tables[rng.integers(len(tables))], every_s=rng.choice(["15min", "1h"]), **options)
    assert_equals_one_pass([partial_hours, hours, paths[0]], calibration_db=calibration_db)
    assert_equals_one_pass([hours, days, partial_hours])


def test_shared_and_moved_files_are_counted_once(model):
    for hour in 6, 7, 8:
        write_scene(f"north/20240501_0{hour}0000.wav", recording_index=hour)
    for name, hours in ("early", "67"), ("late", "78"):
        paths = sorted(Path().glob(f"north/*_0[{hours}]0000.wav"))
        run_cli("predict", *paths, "-m", model, "--windows", "-o", f"{name}.csv")
        run_cli("aggregate", f"{name}.csv", "--every", "1h", "-o", f"{name}-hours.csv")
    assert get_recorded_seconds(["early-hours.csv", "late-hours.csv"]) == {"north": 6}
    assert get_recorded_seconds(["early.csv", "late.csv"]) == {"north": 6}
    assert len(asctool.aggregate(["early.csv", "late.csv"])) == 3
    Path("north").rename("south")
    run_cli("predict", "south", "-m", model, "--windows", "-o", "moved.csv")
    result = run_cli("aggregate", "early.csv", "moved.csv", "--every", "1d")
    assert [(row["file"], row["recorded_s"]) for row in result.rows] == [("south", "6")]
    assert "Omitted 2 files (north/20240501_060000.wav" in result.stderr
    run_cli("aggregate", "moved.csv", "--every", "1h", "-o", "moved-hours.csv")
    assert get_recorded_seconds(["early-hours.csv", "moved-hours.csv"]) == {"south": 6}


def test_identical_silent_files_count_at_other_times_and_sites():
    files = [
        build_file(MAY_MORNING + timedelta(minutes=minutes), 0, directory=site, is_silent=True)
        for site in ("north", "south")
        for minutes in (0, 10)
    ]
    audible = build_file(MAY_MORNING + timedelta(hours=2), 1)
    windows = to_table(*files, move_file(files[0], "north/20240501"), audible)
    hours = asctool.aggregate(windows, every_s="1h")
    for tables in windows, windows.drop_columns("audio_id"), hours, [hours, hours]:
        assert get_recorded_seconds(tables) == {"north": 1800, "south": 1200}


def test_periods_that_share_an_hour_are_summed_unless_they_share_part_of_their_audio():
    files = [build_file(MAY_MORNING + timedelta(minutes=10 * index), index) for index in range(3)]
    for name, subset in {"01": files[:2], "12": files[1:], "2": files[2:], "012": files}.items():
        asctool.aggregate(to_table(*subset), every_s="1h", output=f"{name}.csv")
    assert get_recorded_seconds(["01.csv", "2.csv"]) == {"north": 1800}
    assert get_recorded_seconds(["01.csv", "12.csv", "012.csv"]) == {"north": 1800}
    assert "(north at 2024-05-01T06:00:00+00:00) share a part of their audio" in run_expecting_error(
        "aggregate", "01.csv", "12.csv", "--every", "1d"
    )
    asctool.aggregate(to_table(*files), every_s="1h", min_confidence=0.99, output="strict.csv")
    assert "different results for the same audio" in run_expecting_error(
        "aggregate", "012.csv", "strict.csv", "--every", "1d"
    )
    Path("damaged.csv").write_text(Path("01.csv").read_text().replace("@", ""))
    assert "sources is malformed in row 2" in run_expecting_error("aggregate", "damaged.csv", "--every", "1d")


def test_tables_without_audio_ids_are_counted_once_or_rejected():
    files = [build_file(MAY_MORNING + timedelta(minutes=minutes), minutes) for minutes in (0, 60, 70, 120)]
    old_windows = to_table(*files).drop_columns("audio_id")
    moved = to_table(*(move_file(rows, "north/20240501") for rows in files))
    for other in moved, moved.drop_columns("audio_id"), to_table(*files):
        assert get_recorded_seconds([old_windows, other]) == {"north": 2400}

    def build_hours(rows, *dropped_columns):
        return asctool.aggregate(old_windows[rows], every_s="1h").drop_columns(list(dropped_columns))

    assert get_recorded_seconds([build_hours(slice(4)), build_hours(slice(4, 8))]) == {"north": 2400}
    assert get_recorded_seconds([build_hours(slice(6), "sources"), build_hours(slice(2, 8), "sources")]) == {
        "north": 2400
    }
    for tables in (
        [build_hours(slice(4), "sources"), build_hours(slice(4, 8), "sources")],
        [build_hours(slice(4)), asctool.aggregate(moved, every_s="1h")],
    ):
        with pytest.raises(asctool.AsctoolError, match="do not record whether they share audio"):
            get_recorded_seconds(tables)


def test_sources_of_many_files_fit_into_a_spreadsheet_cell():
    files = [build_file(MAY_MORNING + timedelta(minutes=5 * index), index, 1) for index in range(1500)]
    survey = asctool.aggregate(to_table(*files), every_s="100w")
    (cell,) = survey["sources"].to_pylist()
    assert len(cell) < 32767
    assert get_recorded_seconds([survey, survey, asctool.aggregate(to_table(files[0]), every_s="1h")]) == {
        "north": 1500 * WINDOW_S
    }
    with pytest.raises(asctool.AsctoolError, match="do not record whether they share audio"):
        get_recorded_seconds([survey, asctool.aggregate(to_table(files[-1]), every_s="1h")])


def test_repeated_row_with_audio_id_is_preferred():
    windows = to_table(build_file(MAY_MORNING, 0))
    survey = asctool.aggregate([windows.drop_columns("audio_id"), windows], every_s="1h")
    assert survey["sources"].to_pylist() == [f"{windows['audio_id'][0]}@0-600"]


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_partition_without_rows_is_skipped(model, extension):
    for shard in "1/2", "2/2":
        run_cli("predict", write_scene("a.wav"), "-m", model, "--shard", shard, "--format", extension, "-o", "parts")
    assert [row["file"] for row in run_cli("aggregate", "parts").rows] == ["a.wav"]
