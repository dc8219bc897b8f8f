"""The content of the HTML report of `report`, without a browser."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows, write_scene
from pages import decode_excerpts, read_visible_text

import asctool
from asctool.datasets.labels.reader import LabelOptions


def test_site_sections_show_coverage_gaps_levels_and_figures(survey):
    run_cli("report", "windows.parquet", "--calibration", 100, "-o", "report.html")
    week = asctool.aggregate("windows.parquet", every_s="1w", calibration_db=100).to_pylist()[0]
    levels = " ".join(f"{week[name]:.1f}" for name in ("laeq_db", "la10_db", "la90_db", "lamax_db"))
    assert f"cards/north 2024-05-01 06:30 2024-05-02 18:00 12 s &lt;0.01% 1 {levels}" in read_visible_text(
        "report.html"
    )
    assert "2024-05-01 06:30:08 2024-05-02 18:00:00 35.5 h" in read_visible_text("report.html")
    titles = re.findall(r'<svg role="img" aria-label="([^"]*)"', Path("report.html").read_text())
    assert titles == 2 * [
        *("Scenes by hour of the day", "Dominant scene of each hour", "Levels over time"),
        *("Levels by scene", "Coverage of the schedule"),
    ]


def test_legend_includes_uncertain_hour_without_uncertain_windows():
    header = ["file", "level", "start_s", "end_s", "start_time", "p_bus", "p_park"]
    rows = [
        ["a.wav", "window", 0, 5, "2024-05-01T06:00:00", 1, 0],
        ["a.wav", "window", 5, 10, "2024-05-01T06:00:05", 0, 1],
    ]
    (hour,) = run_cli("aggregate", write_rows("windows.csv", [header, *rows]), "--every", "1h").rows
    assert (hour["status"], hour["uncertain_s"]) == ("uncertain", "0")
    run_cli("report", "windows.csv", "--excerpts", 0, "-o", "report.html")
    assert "bus park (uncertain) Blank: not recorded" in read_visible_text("report.html")


@pytest.mark.parametrize("flags", [[], ["--timeline"], ["--every", "15min"], ["--every", "1d"], ["--keep", "model"]])
def test_report_accepts_clips_segments_and_periods(survey, fold_models, flags):
    windows = run_cli("predict", "cards/north", "-m", fold_models, "--windows").stdout
    table = run_cli("aggregate", "-", *flags, stdin=windows).stdout
    run_cli("report", "-", "--review", "--excerpts", 3, "-o", "report.html", stdin=table)
    assert " 12 s " in read_visible_text("report.html")
    assert len(decode_excerpts("report.html")) == (0 if "--every" in flags else 3)


def test_report_accepts_label_only_and_all_silent_tables():
    table = write_rows("t.csv", [["file", "label"], ["a.wav", "x"], ["b.wav", "y"]])
    run_cli("report", table, "--review", "-o", "labels.html")
    assert Path("labels.html").read_text().count('class="card"') == 2
    soundfile.write("20240501_063000.wav", np.zeros(8000), 8000)
    asctool.report(asctool.predict("20240501_063000.wav"), "silence.html", review=True)
    assert "nothing to review, as every row is silent" in read_visible_text("silence.html")


def test_table_without_clock_times_gets_summary_without_audio():
    write_scene("a.wav", duration_s=12)
    rows = [
        *(["a.wav", 0, 5, "bus", "ok"], ["a.wav", 5, 10, "park", "ok"], ["a.wav", 7, 12, "park", "ok"]),
        *(["b.wav", 0, 5, "bus", "uncertain"], ["b.wav", 5, 8, "", "silent"]),
    ]
    table = write_rows("t.csv", [["file", "start_s", "end_s", "label", "status"], *rows])
    assert "Pass --review" in run_cli("report", table, "-o", "report.html").stderr
    assert "park 7 s 35% bus 5 s 25% (uncertain) 5 s 25% (silent) 3 s 15%" in read_visible_text("report.html")
    assert not re.search("data:(audio|image)|<script", Path("report.html").read_text())
    rows = [
        ["file", "level", "label", "tags"],
        ["a", "clip", "x", "<b>;dog"],
        ["b", "clip", "y", ""],
        ["c", "clip", "y", "dog"],
    ]
    run_cli("report", write_rows("t.csv", rows), "-o", "report.html")
    assert "Class Rows Fraction y 2 67% x 1 33%" in read_visible_text("report.html")
    assert "Tag Rows Fraction dog 2 67% <b> 1 33%" in html.unescape(read_visible_text("report.html"))


def test_review_lists_least_certain_rows_then_every_class(survey, fold_models):
    windows = asctool.predict("cards", fold_models, windows=True)
    asctool.report(windows, "several.html", review=True, excerpts=0)
    assert Path("several.html").read_text().count('class="card"') == len(windows) // 4
    confidences = np.linspace(0.99, 0.4, 500).round(3)
    rows = [[f"{index}.wav", "rare" if index == 0 else "common", value] for index, value in enumerate(confidences)]
    table = write_rows("t.csv", [["file", "label", "confidence"], *rows])
    run_cli("report", table, "--review", "--excerpts", 10, "-o", "r.html")
    names = re.findall(r"<p>(\d+)\.wav</p>", Path("r.html").read_text())
    assert (names[:5], len(names), names[-1]) == (["499", "498", "497", "496", "495"], 10, "0")


@pytest.mark.parametrize("extension", ["wav", "mp3"])
def test_excerpt_contains_audio_of_its_row(extension):
    frequencies_hz = np.repeat([400, 800, 1200, 1600], 15 * 16000)
    soundfile.write(
        f"tones.{extension}", 0.1 * np.sin(2 * np.pi * frequencies_hz * np.arange(len(frequencies_hz)) / 16000), 16000
    )
    rows = [
        [f"tones.{extension}", start, end, "x", confidence] for start, end, confidence in ((16, 21, 0.1), (45, 60, 0.9))
    ]
    table = write_rows("t.csv", [["file", "start_s", "end_s", "label", "confidence"], *rows])
    run_cli("report", table, "--review", "-o", "r.html")
    durations_and_frequencies = [
        (len(samples) / sample_rate, np.abs(np.fft.rfft(samples)).argmax() * sample_rate / len(samples))
        for samples, sample_rate in decode_excerpts("r.html")
    ]
    np.testing.assert_allclose(durations_and_frequencies, [(5, 800), (10, 1600)], rtol=0.03)


@pytest.mark.usefixtures("skip_figure_rendering")
def test_zero_excerpts_omits_audio_and_spectrograms(survey):
    run_cli("report", "windows.parquet", "--review", "--excerpts", 0, "-o", "report.html")
    assert not re.search("data:(audio|image/jpeg)", Path("report.html").read_text())
    assert "--excerpts must be from 0 to 2000, not 9999" in run_expecting_error(
        "report", "windows.parquet", "--excerpts", 9999, "-o", "r.html", exit_code=2
    )


@pytest.mark.usefixtures("skip_figure_rendering")
def test_missing_audio_is_reported_and_found_with_audio_option(survey):
    Path("cards/north").rename("elsewhere")
    Path("cards/south/20240501_063000.wav").write_text("no longer audio")
    result = run_cli("report", "windows.parquet", "--review", "-o", "report.html")
    assert "No excerpts from 4 files whose scored audio cannot be found or read (cards/north/" in read_visible_text(
        "report.html"
    )
    assert "--audio DIR" in result.stderr
    run_cli("report", "windows.parquet", "--review", "--audio", "elsewhere", "-o", "report.html")
    assert "No excerpts from 1 file " in read_visible_text("report.html")


def test_report_does_not_overwrite_unrelated_files(survey):
    Path("mine.html").write_text("mine")
    assert "--force" in run_expecting_error("report", "windows.parquet", "-o", "mine.html")
    assert ".html" in run_expecting_error("report", "windows.parquet", "-o", "windows.parquet", exit_code=2)


def test_reviewed_segments_override_labels_only_within_their_intervals():
    write_rows("first.csv", [["file", "start_s", "end_s", "label"], ["a.wav", 0, 20, "x"], ["a.wav", 30, 35, "y"]])
    rows = [["a.wav", 5, 10, "z", "changed"], ["a.wav", 30, 35, "x", "changed"], ["b.wav", 0, 5, "y", "confirmed"]]
    write_rows("second.csv", [["file", "start_s", "end_s", "label", "review"], *rows])
    labels = LabelOptions.from_arguments(["first.csv", "second.csv"]).read()
    spans = zip(
        labels.spans.clip, labels.spans.start_s, labels.spans.end_s, np.array(labels.classes)[labels.spans.label]
    )
    assert list(spans) == [(0, 0, 5, "x"), (0, 5, 10, "z"), (0, 10, 20, "x"), (0, 30, 35, "x"), (1, 0, 5, "y")]


def test_train_reports_segment_shorter_than_embedding_stretch():
    run_cli("extract", write_scene("a.wav", duration_s=6), "--embedding", "builtin", "--stretch", 2, "-o", "feats")
    rows = [["a.wav", 0, 2, "x"], ["a.wav", 3, 4, "x"], ["a.wav", 4, 6, "y"]]
    labels_path = write_rows("l.csv", [["file", "start", "end", "label"], *rows])
    result = run_cli("train", "feats", "--labels", labels_path, "-o", "m")
    assert re.search(r"l.csv: a segment is too short for the store in row 3.*--stretch", result.stderr)


@pytest.mark.usefixtures("skip_figure_rendering")
def test_separately_aggregated_surveys_of_one_site_are_merged(survey, model):
    for day in "20240501", "20240502":
        windows = asctool.predict(f"cards/north/{day}", model, windows=True)
        asctool.aggregate(windows, every_s="1h", output=f"{day}.csv")
    days = run_cli("aggregate", "20240501.csv", "20240502.csv", "--every", "1d").rows
    assert [(row["site"], row["start_s"], row["recorded_s"]) for row in days] == [
        ("cards/north", "0", "8"),
        ("cards/north", "86400", "4"),
    ]
    run_cli("report", "20240502.csv", "20240501.csv", "-o", "report.html")
    assert "cards/north 2024-05-01 06:00 2024-05-02 19:00 12 s" in read_visible_text("report.html")
    (day,) = run_cli("aggregate", "20240501.csv", "20240501.csv", "--every", "1d").rows
    assert day["recorded_s"] == "8"


@pytest.mark.parametrize("flags", [[], ["--every", "1d"]])
@pytest.mark.usefixtures("skip_figure_rendering")
def test_report_reads_calibration_and_time_zone_from_table(survey, model, flags):
    run_cli("predict", "cards/north", "-m", model, "--windows", "-o", "north.csv")
    options = "--calibration", 94, "--timezone", "Europe/Helsinki"
    run_cli("aggregate", "north.csv", *flags, *options, "-o", "calibrated.csv")
    run_cli("report", "calibrated.csv", "--excerpts", 0, "-o", "plain.html")
    run_cli("report", "calibrated.csv", *options, "--excerpts", 0, "-o", "repeated.html")
    text = read_visible_text("plain.html")
    assert text == read_visible_text("repeated.html")
    assert all(part in text for part in ("calibrated by +94 dB", "in Europe/Helsinki.", "Levels are in dB(A), "))
    week = asctool.aggregate("north.csv", every_s="1w", calibration_db=94).to_pylist()[0]
    assert f" {week['laeq_db']:.1f} " in text


@pytest.mark.usefixtures("skip_figure_rendering")
def test_report_rejects_mixed_calibrations_and_counts_moved_files_once(survey, model):
    shutil.copytree("cards/north/20240501", "cards/north", dirs_exist_ok=True)
    run_cli("predict", "cards/north", "-m", model, "-o", "north.csv")
    run_cli("report", "north.csv", "--excerpts", 0, "-o", "report.html")
    assert "cards/north 2024-05-01 06:30 2024-05-02 18:00 12 s" in read_visible_text("report.html")
    asctool.aggregate(asctool.predict("cards/south", model, windows=True), calibration_db=94, output="south.csv")
    assert "pass --calibration" in run_expecting_error("report", "north.csv", "south.csv", "-o", "mixed.html")


@pytest.mark.usefixtures("skip_figure_rendering")
def test_scene_levels_combine_to_site_level_despite_overlapping_last_window():
    rng = np.random.default_rng(0)
    for minute in range(4):
        samples = rng.normal(0, 0.01, 196_800)  # 12.3 s, so that the last window overlaps the previous one
        samples[160_000:] *= 20
        soundfile.write(f"010524-06{minute}0.wav", samples, 16000)
    windows = asctool.predict(".", windows=True)
    asctool.report(windows, "report.html", time_pattern="%d%m%y-%H%M", excerpts=0)
    text = read_visible_text("report.html")
    site_level_db = float(re.search(r"2024-05-01 06:00 2024-05-01 06:30 49 s 100% 0 (\S+)", text)[1])
    scenes = np.array(re.findall(r"\d+ s ([\d.]+)% (-[\d.]+)", text.partition("Fraction LAeq")[2]), float)
    combined_db = 10 * np.log10(np.average(10 ** (scenes[:, 1] / 10), weights=scenes[:, 0]))
    assert combined_db == pytest.approx(site_level_db, abs=0.1)
