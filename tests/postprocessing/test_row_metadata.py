"""The calibration, time zone, channel and clipping that rows record, and that later stages read."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows

import asctool
from asctool.files.tables.spill import create_spill_file
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.postprocessing.aggregate.file_groups import GroupedWindows
from asctool.postprocessing.aggregate.scene_levels import SceneLevelTotals
from asctool.postprocessing.aggregate.survey_rows import summarize_grouped_windows
from asctool.postprocessing.aggregate.window_tables import WindowsInMemory

LEVEL_NAMES = "level_db", "laeq_db", "la10_db", "la90_db", "lamax_db"


def build_windows(*names, level_db=-30.0, seconds=600.0, **columns):
    """Return one window for each of the file `names`."""
    row = {"level": "window", "start_s": 0.0, "end_s": seconds, "p_a": 0.9, "p_b": 0.1}
    row |= {"level_db": level_db, "laeq_db": level_db, "la_levels": f"{level_db} {level_db}"}
    return pa.Table.from_pylist([{"file": name} | row | columns for name in names])


def get_levels(survey):
    (row,) = survey.to_pylist()
    return [row[name] for name in LEVEL_NAMES]


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "parquet"])
def test_repeating_or_omitting_calibration_changes_nothing(extension):
    path = f"hours.{extension}"
    asctool.aggregate(build_windows("n/20240501_060000.wav"), every_s="1h", calibration_db=94, output=path)
    for calibration_db in 0, 94:
        day = asctool.aggregate(path, every_s="1d", calibration_db=calibration_db)
        assert get_levels(day) == pytest.approx([64] * 5)
        assert day["calibration_db"].to_pylist() == [94]
        assert asctool.aggregate(path, calibration_db=calibration_db)["laeq_db"][0].as_py() == pytest.approx(64)
    assert "--calibration 100 is not applied" in run_cli("aggregate", path, "--calibration", 100).stderr


def test_each_file_keeps_its_own_calibration_and_the_option_fills_in_the_rest():
    tables = [
        build_windows("n/20240501_060000.wav", level_db=94.0, calibration_db=130.0),
        build_windows("n/20240501_070000.wav", level_db=94.0, calibration_db=110.0),
        build_windows("n/20240501_080000.wav", level_db=-26.0),
    ]
    assert get_levels(asctool.aggregate(tables, every_s="1d", calibration_db=120)) == pytest.approx([94] * 5)
    assert asctool.aggregate(tables)["calibration_db"].to_pylist() == [130, 110, None]
    with pytest.raises(asctool.AsctoolError, match=r"uncalibrated levels \(n/20240501_080000.wav\)"):
        asctool.aggregate(tables, every_s="1h")


def test_calibrated_and_uncalibrated_tables_cannot_be_combined():
    first, second = build_windows("n/20240501_060000.wav"), build_windows("n/20240501_070000.wav")
    asctool.aggregate(first, every_s="1h", calibration_db=94, output="calibrated.csv")
    asctool.aggregate(second, every_s="1h", output="uncalibrated.csv")
    command = "aggregate", "calibrated.csv", "uncalibrated.csv", "--every", "1d"
    assert "pass --calibration for the latter" in run_expecting_error(*command)
    assert float(run_cli(*command, "--calibration", 94).rows[0]["laeq_db"]) == pytest.approx(64)
    for calibration_db in 0, 94, 100:
        asctool.aggregate(first, calibration_db=calibration_db, output=f"{calibration_db}.csv")
    for other in "0.csv", "100.csv":
        assert f"{other}: has another calibration than 94.csv" in run_expecting_error("ensemble", "94.csv", other)
    assert run_cli("ensemble", "94.csv", "94.csv").rows[0]["calibration_db"] == "94"


def test_calibration_of_release_0_2_is_not_added_again():
    hours = asctool.aggregate(build_windows("n/20240501_060000.wav"), every_s="1h", calibration_db=94)
    old = hours.drop_columns(["calibration_db", "sources"])
    metadata = {"asctool": json.dumps({"format": 1, "settings": {"calibration_db": 94.0}})}
    pq.write_table(old.replace_schema_metadata(metadata), "old.parquet")
    write_rows("old.csv", [old.column_names, *(row.values() for row in old.to_pylist())])
    assert asctool.aggregate("old.parquet", every_s="1d")["calibration_db"].to_pylist() == [94]
    uncalibrated = asctool.aggregate(build_windows("n/20240501_070000.wav"), every_s="1h")
    for path in "old.parquet", "old.csv":
        for calibration_db in 0, 94:
            day = asctool.aggregate(path, every_s="1d", calibration_db=calibration_db)
            assert get_levels(asctool.aggregate(day, every_s="1w", calibration_db=94)) == pytest.approx([64] * 5)
        with pytest.raises(asctool.AsctoolError, match="and uncalibrated levels"):
            asctool.aggregate([path, uncalibrated], every_s="1d")


def test_named_zone_survives_csv():
    windows = build_windows("n/20241026_210000Z.wav", seconds=25 * 3600.0)
    asctool.aggregate(windows, every_s="1h", timezone="Europe/Helsinki", output="hours.csv")
    (day,) = run_cli("aggregate", "hours.csv", "--every", "1d").rows
    assert (day["recorded_s"], day["end_time"]) == ("90000", "2024-10-28T00:00:00+02:00")
    Path("offsets.csv").write_text(Path("hours.csv").read_text().replace("Europe/Helsinki", ""))
    assert "pass the zone of the periods to --timezone" in run_expecting_error(
        "aggregate", "offsets.csv", "--every", "1d"
    )
    Path("unknown.csv").write_text(Path("hours.csv").read_text().replace("Europe/Helsinki", "Mars"))
    assert "its timezone 'Mars' is unknown" in run_expecting_error("aggregate", "unknown.csv", "--every", "1d")


def test_zone_applies_to_each_period_of_a_survey_without_zone():
    hours = asctool.aggregate(build_windows("n/20240101_120000.wav", "n/20240701_120000.wav"), every_s="1h")
    assert asctool.aggregate(hours, every_s="1h", timezone="Europe/Helsinki")["start_time"].to_pylist() == [
        "2024-01-01T12:00:00+02:00",
        "2024-07-01T12:00:00+03:00",
    ]


@pytest.mark.parametrize("site", [None, "^(n)/"])
@pytest.mark.parametrize("zoned_time", ["120000+0300", "090000+0300"])
def test_site_with_and_without_zone_needs_timezone(site, zoned_time):
    windows = build_windows("n/20240501_060000.wav", f"n/20240501_{zoned_time}.wav")
    with pytest.raises(asctool.AsctoolError, match=r"site n has start times with and without a time zone.*--timezone"):
        asctool.aggregate(windows, every_s="1d", site=site)
    assert asctool.aggregate(windows, every_s="1d", site=site, timezone="+03:00")["recorded_s"].to_pylist() == [1200]


@pytest.mark.parametrize(("date", "cause"), [("20240331", "does not exist"), ("20241027", "occurs twice")])
def test_skipped_or_repeated_local_time_needs_a_fixed_offset(date, cause):
    windows = build_windows(*(f"card/SM4_{date}_0{hour}0000.wav" for hour in (2, 3, 4)), seconds=3600.0)
    with pytest.raises(asctool.AsctoolError, match=rf"03:00:00 {cause} in Europe/Helsinki.*fixed offset.*\+02:00"):
        asctool.aggregate(windows, every_s="1h", timezone="Europe/Helsinki")
    hours = asctool.aggregate(windows, every_s="1h", timezone="+02:00")
    assert (hours["file"].to_pylist(), hours["start_s"].to_pylist()) == (["card"] * 3, [0, 3600, 7200])


def test_offsets_in_names_distinguish_the_repeated_hour():
    times = "020000", "030000+0300", "030000+0200", "040000"
    windows = build_windows(*(f"card/20241027_{time}.wav" for time in times), seconds=3600.0)
    hours = asctool.aggregate(windows, every_s="1h", timezone="Europe/Helsinki")
    assert hours["start_s"].to_pylist() == [0, 3600, 7200, 10800]


def test_time_pattern_dates_files_and_leaves_them_in_one_site():
    windows = build_windows("n/A 01.05.2024 06-00.wav", "n/A 02.05.2024 07-00.wav")
    write_rows("t.csv", [windows.column_names, *(row.values() for row in windows.to_pylist())])
    run_cli("aggregate", "t.csv", "--time-pattern", "%d.%m.%Y %H-%M", "-o", "clips.csv")
    for arguments in ["t.csv", "--time-pattern", "%d.%m.%Y %H-%M"], ["clips.csv"]:
        rows = run_cli("aggregate", *arguments, "--every", "1h").rows
        assert [(row["file"], row["start_time"]) for row in rows] == [
            ("n", "2024-05-01T06:00:00"),
            ("n", "2024-05-02T07:00:00"),
        ]
    assert "lacks the year" in run_expecting_error("aggregate", "t.csv", "--time-pattern", "%H", exit_code=2)


@pytest.mark.parametrize(
    ("start_time", "expected"), [("2012-05-24T06:00:00", "2024-05-12T06"), ("2020-01-01T00:00:00", "2020-01-01T00")]
)
def test_time_pattern_replaces_a_misread_name_but_not_a_header_time(start_time, expected):
    windows = build_windows("120524_060000.wav", start_time=start_time)
    assert asctool.aggregate(windows, time_pattern="%d%m%y_%H%M%S")["start_time"][0].as_py().startswith(expected)


def test_channel_and_clipped_fraction_reach_surveys_and_raven_tables():
    tables = [
        build_windows("n/20240501_060000.wav", seconds=100.0, channel=2, clipped=0.4),
        build_windows("n/20240501_070000.wav", seconds=300.0, channel=2, clipped=0.0),
    ]
    asctool.aggregate(tables, every_s="1h", output="hours.csv")
    (day,) = run_cli("aggregate", "hours.csv", "--every", "1d").rows
    assert (day["channel"], day["clipped"]) == ("2", "0.1")
    asctool.aggregate([*tables, build_windows("mix.wav")], output="clips.csv")
    rows = run_cli("aggregate", "clips.csv", "--timeline", "--format", "raven").rows
    assert [row["Channel"] for row in rows] == ["1", "2", "2"]


def test_other_tools_channel_column_is_ignored():
    path = write_rows("t.csv", [["file", "label", "channel", "clipped"], ["a.wav", "bus", "left", "true"]])
    (row,) = run_cli("aggregate", path).rows
    assert row["label"] == "bus" and not {"channel", "clipped"} & row.keys()


def test_raven_table_of_several_files_reads_back_with_times_in_each_file():
    segments = [["a.wav", 0, 10, "bus"], ["a.wav", 10, 30, "park"], ["b.wav", 0, 5, "park"], ["b.wav", 5, 20, "bus"]]
    path = write_rows("t.csv", [["file", "start_s", "end_s", "label"], *segments])
    options = "--timeline", "--smooth", 0
    run_cli("aggregate", path, *options, "--format", "raven", "-o", "raven.txt")
    rows = run_cli("aggregate", "raven.txt", *options).rows
    assert [[row["file"], float(row["start_s"]), float(row["end_s"]), row["label"]] for row in rows] == segments
    scores = run_cli("evaluate", "raven.txt", "--labels", "raven.txt", "--json").json
    assert (scores["accuracy"], scores["coverage"]) == (1, 1)


def test_scene_levels_combine_to_the_site_level_despite_an_overlapping_last_window():
    signal = np.random.default_rng(0).normal(0, 0.003, round(12.3 * 16000))
    signal[7 * 16000 : 10 * 16000] *= 30
    soundfile.write("20240501_060000.wav", signal, 16000, "FLOAT")
    windows = asctool.predict("20240501_060000.wav", windows=True)
    assert windows["start_s"][-1].as_py() < windows["end_s"][-2].as_py()
    aggregation = Aggregation(every_s=3600, calibration_db=94)
    (period,) = aggregation.apply(WindowsInMemory(windows)).to_pylist()
    source = WindowsInMemory(windows)
    totals = SceneLevelTotals()
    with create_spill_file() as spill_file:
        grouped_windows = GroupedWindows(source, source.column_names, aggregation, spill_file)
        summarize_grouped_windows(aggregation, grouped_windows, totals)
    levels = totals.compute_levels(source.classes)["."]
    energy = sum(
        period[f"seconds_{scene}" if scene else "uncertain_s"] * 10 ** (level.mean_db / 10)
        for scene, level in levels.items()
    )
    assert 10 * np.log10(energy / 12.3) == pytest.approx(period["laeq_db"])
