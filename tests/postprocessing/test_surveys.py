"""Site inference, period durations and uncertainty in surveys."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import run_cli, run_expecting_error

import asctool


def build_windows(names, p_a=(0.9,), seconds=600.0, **columns):
    starts = seconds * np.arange(len(p_a))
    rows = {"start_s": starts, "end_s": starts + seconds, "p_a": p_a, "p_b": 1 - np.array(p_a)} | columns
    return pa.concat_tables([pa.table({"file": [name] * len(p_a)} | rows) for name in names])


def get_recorded_seconds(names, **options):
    survey = asctool.aggregate(build_windows(names), every_s="100w", **options)
    return dict(zip(survey["site"].to_pylist(), survey["recorded_s"].to_pylist()))


@pytest.mark.parametrize(
    "directories",
    [
        ("n/20240501", "n/20240502"),
        ("n/2024-05-01", "n/2024-05-02"),
        ("n/2024/05/01", "n/2024/05/02"),
        ("n/01-05-2024", "n/02-05-2024"),
        ("n/240501", "n/240502"),
        ("n/Day 1", "n/Day 2"),
        ("n_20240501", "n_20240502"),
        ("20240501/n", "20240502/n"),
        ("n\\20240501", "n\\20240502"),
    ],
)
def test_daily_directories_belong_to_one_site(directories):
    assert get_recorded_seconds(
        [f"{directory}/2024050{day}_063000.WAV" for day, directory in enumerate(directories, 1)]
    ) == {"n": 1200}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["c/SM4A_20240501_060000.wav", "c/SM4B_20240501_061000.wav"], {"c/SM4A": 600, "c/SM4B": 600}),
        (["c/AM01_20240501_060000.wav", "c/AM02_20240501_061000.wav"], {"c/AM01": 600, "c/AM02": 600}),
        (["c/1234.240501060000.wav", "c/5678.240501060000.wav"], {"c/1234": 600, "c/5678": 600}),
        (["c/20240501_060000_north.wav", "c/20240501_061000_south.wav"], {"c/north": 600, "c/south": 600}),
        (["c/20240501_060000.WAV", "c/20240501_060005.WAV"], {"c": 600, "c #2": 600}),
        ([f"c/M{n}_20240501_060000.wav" for n in range(3)], {"c/M0": 600, "c/M1": 600, "c/M2": 600}),
        ([f"c/take{n}_20240501_06{n}000.wav" for n in range(3)], {"c": 1800}),
        (["c/20240501_060000_-12.34+130.12.wav", "c/20240501_061000_-12.35+130.12.wav"], {"c": 1200}),
        (["c/20240501_060000.WAV", "c/20240501_060959T.WAV"], {"c": 1200}),
        (["101/20240501_060000.WAV", "102/20240501_061000.WAV"], {"101": 600, "102": 600}),
    ],
)
def test_each_recorder_is_inferred_as_one_site(names, expected):
    assert get_recorded_seconds(names) == expected


def test_site_pattern_overrides_inferred_sites():
    names = "card1/N_20240501_060000.wav", "card2/N_20240502_060000.wav", "card2/S_20240501_060000.wav"
    assert get_recorded_seconds(names, site="^(.)_") == {"N": 1200, "S": 600}
    asctool.aggregate(build_windows(names), site=r"card(\d)/", output="clips.csv")
    assert [row["site"] for row in run_cli("aggregate", "clips.csv", "--every", "100w").rows] == ["1", "2"]
    assert asctool.aggregate(build_windows(names), timeline=True, site="^(.)_")["site"].to_pylist() == ["N", "N", "S"]
    assert "finds nothing in card1/N_" in run_expecting_error("aggregate", "clips.csv", "--site", "^S", exit_code=2)


@pytest.mark.parametrize(
    ("duration", "seconds"), [("15min", 900), ("1h", 3600), ("1d", 86400), ("0.5 H", 1800), ("90", 90)]
)
def test_every_accepts_duration_units(duration, seconds):
    windows = build_windows(["20240501_063000.wav"], [0.9] * 9)
    assert asctool.aggregate(windows, every_s=duration) == asctool.aggregate(windows, every_s=seconds)


def test_every_rejects_months():
    Path("t.csv").write_text("file,start_s,end_s,label\na.wav,0,5,x\n")
    assert "like 15min, 1h or 1d" in run_expecting_error("aggregate", "t.csv", "--every", "1month", exit_code=2)


@pytest.mark.parametrize(
    ("p_a", "expected"),
    [
        ([0.9, 0.9, 0.9, 0.1, 0.6], ("a", "ok", 3, 1, 1)),
        ([0.9, 0.9, 0.1, 0.1, 0.6], ("a", "uncertain", 2, 2, 1)),
        ([0.1, 0.6, 0.6, 0.6, 0.6], ("b", "uncertain", 0, 1, 4)),
        ([0.4, 0.4], ("b", "uncertain", 0, 0, 2)),
    ],
)
def test_period_counts_uncertain_time_and_is_ok_only_with_dominant_class(p_a, expected):
    def summarize_survey(windows, **options):
        seconds = asctool.aggregate(windows, every_s=2, **options)
        rows = [asctool.aggregate(windows, every_s=60, **options), asctool.aggregate(seconds, every_s=60)]
        names = "label", "status", "seconds_a", "seconds_b", "uncertain_s"
        return {tuple(row[name][0].as_py() for name in names) for row in rows}

    windows = build_windows(["x"], p_a, 1.0)
    statuses = ["ok" if max(p, 1 - p) > 0.75 else "uncertain" for p in p_a]
    assert summarize_survey(windows.append_column("min_confidence", [[0.75] * len(p_a)])) == {expected}
    assert summarize_survey(windows.append_column("status", [statuses])) == {expected}
    assert summarize_survey(windows, min_confidence=0.75) == {expected}


def test_survey_resaved_by_spreadsheet_can_be_merged():
    windows = build_windows(["20240501_063000.wav"], [0.9] * 5, laeq_db=[-40.0] * 5, la_levels=["-40 -40"] * 5)
    asctool.aggregate(windows, every_s="1h", output="hours.csv")
    header, rows = Path("hours.csv").read_text().replace(",", "\t").split("\n", 1)
    Path("saved.tsv").write_text(f"{header.upper()}\n{rows}")
    names = ["seconds_a", "laeq_db", "la10_db", "la_counts"]
    assert asctool.aggregate("saved.tsv", every_s="1d").select(names).to_pylist() == [
        {"seconds_a": 3000, "laeq_db": pytest.approx(-40), "la10_db": -40, "la_counts": "-40:10"}
    ]
