"""Tags in timelines and surveys, and the format `vtt`."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows
from small_tagger import SAMPLE_RATE, generate_tones, write_tone_tagger

import asctool
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.postprocessing.aggregate.window_tables import WindowsInMemory

CLIP = "site_20240601_120000.wav"


@pytest.fixture
def predict_command():
    """The arguments that tag `CLIP`: 62 s with speech in three parts, a siren of 1 s, and silence from 40 to 50 s."""
    samples = generate_tones(62, ("speech", 1, 9), ("speech", 16, 19), ("speech", 56, 62), ("siren", 7, 8))
    samples[40 * SAMPLE_RATE : 50 * SAMPLE_RATE] = 0
    soundfile.write(CLIP, samples, SAMPLE_RATE)
    tagger = write_tone_tagger(Path("tones.npz"))
    return "predict", "-m", tagger, "--tagger", tagger


def list_segments(rows):
    return [(row["label"], float(row["start_s"]), float(row["end_s"])) for row in rows]


def test_timeline_has_the_segments_of_each_tag(predict_command):
    options = "--timeline", "--tag", "speech", "--tag", "siren"
    rows = run_cli(*predict_command, CLIP, *options).rows
    assert list_segments(rows) == [("speech", 0, 20), ("siren", 5, 10), ("speech", 55, 62)]
    assert all(row["confidence"] == row[f"tag_{row['label']}"] for row in rows)
    assert rows[1]["start_time"].startswith("2024-06-01T12:00:05")
    assert not any(name.startswith("p_") for name in rows[0])
    windows = run_cli(*predict_command, CLIP, "--windows").stdout.encode()
    assert run_cli("aggregate", "-", *options, stdin=windows).rows == rows
    unsmoothed = run_cli("aggregate", "-", "--timeline", "--tag", "speech", "--smooth", 0, stdin=windows).rows
    assert list_segments(unsmoothed) == [("speech", 0, 10), ("speech", 15, 20), ("speech", 55, 62)]
    stream_rows = run_cli(*predict_command, "-", *options, stdin=Path(CLIP).read_bytes()).rows
    assert sorted(list_segments(stream_rows)) == sorted(list_segments(rows))


@pytest.mark.parametrize("smooth_s", [0, 5, 12])
def test_live_segments_equal_those_of_the_whole_table(smooth_s):
    scores = np.random.default_rng(smooth_s).random(30) ** 1.5
    columns = {"file": ["a"] * 30, "level": ["window"] * 30, "p_bus": [0.4] * 30, "p_car": [0.6] * 30}
    starts_s = 5.0 * np.arange(30)
    windows = pa.table(columns | {"start_s": starts_s, "end_s": starts_s + 5, "level_db": -scores, "tag_dog": scores})
    aggregation = Aggregation(timeline=True, smooth_s=smooth_s, tags=("dog",))
    expected = aggregation.apply(WindowsInMemory(windows))
    batches = list(aggregation.iter_live_timeline(windows[index : index + 1] for index in range(30)))
    assert len(batches) > 1
    for name in "start_s", "end_s", "confidence", "level_db":
        assert pa.concat_tables(batches)[name].to_pylist() == pytest.approx(expected[name].to_pylist())


@pytest.mark.parametrize("output_format", ["table", "tsv", "csv", "jsonl", "parquet", "audacity", "raven", "vtt"])
def test_tag_timeline_in_every_format(predict_command, output_format):
    for tag in "siren", "birds":
        run_cli(*predict_command, CLIP, "--timeline", "--tag", tag, "--format", output_format, "-o", f"{tag}.out")
    assert b"siren" in Path("siren.out").read_bytes()
    assert b"12:00:0" not in Path("birds.out").read_bytes()


def test_terminal_table_of_a_tag_timeline_omits_redundant_columns(predict_command):
    header = run_cli(*predict_command, CLIP, "--timeline", "--tag", "siren", "--format", "table").stdout.split("\n")[0]
    assert "end_s" in header and "tag" not in header and "status" not in header


def test_stream_without_the_tag_gives_a_header(predict_command):
    result = run_cli(*predict_command, "-", "--timeline", "--tag", "birds", stdin=Path(CLIP).read_bytes())
    assert result.stdout.startswith("file\t") and not result.rows


def test_raven_times_continue_after_the_whole_file(predict_command):
    soundfile.write("z.wav", generate_tones(10, ("siren", 6, 7)), SAMPLE_RATE)
    rows = run_cli(*predict_command, CLIP, "z.wav", "--timeline", "--tag", "siren", "--format", "raven").rows
    assert [float(row["Begin Time (s)"]) for row in rows] == [5, 67]


def test_vtt_has_one_escaped_cue_per_row():
    rows = [[0, 3599.9996, "a<b> --> c&d", 0], [3600, 3601, "", ""], [3601, 36061.25, "x\ny", 1]]
    write_rows("rows.csv", [["file", "start_s", "end_s", "label", "unfamiliar"], *(["a.wav", *row] for row in rows)])
    run_cli("aggregate", "rows.csv", "--timeline", "--smooth", 0, "-o", "scenes.vtt")
    assert Path("scenes.vtt").read_text().split("\n\n") == [
        "WEBVTT",
        "00:00:00.000 --> 01:00:00.000\na&lt;b&gt; --&gt; c&amp;d",
        "01:00:01.000 --> 10:01:01.250\nx y?\n",
    ]


def test_survey_has_the_seconds_and_the_energy_of_each_tag(predict_command):
    run_cli(*predict_command, CLIP, "--windows", "-o", "windows.parquet")
    survey = asctool.aggregate("windows.parquet", every_s=30)
    assert survey["tagseconds_speech"].to_pylist() == [15, 5, 2]
    assert survey["tagseconds_siren"].to_pylist() == [5, 0, 0]
    assert survey["tags"].to_pylist() == [["siren", "speech"], ["speech"], ["speech"]]
    # The A-weighting is -3.2 dB at 500 Hz and 0.9 dB at 1500 Hz. The siren's window has 4 s of the 11 s of speech.
    speech_power, siren_power = 10**-0.32, 10**0.09
    expected = (4 * speech_power + siren_power) / (11 * speech_power + siren_power)
    assert survey["tagenergy_siren"].to_pylist() == pytest.approx([expected, 0, 0], abs=0.01)


@pytest.mark.parametrize("output_format", ["csv", "parquet"])
def test_longer_periods_from_shorter_ones_equal_those_from_windows(predict_command, output_format):
    run_cli(*predict_command, CLIP, "--windows", "-o", "windows.parquet")
    run_cli("aggregate", "windows.parquet", "--every", 4, "-o", f"short.{output_format}")
    expected = asctool.aggregate("windows.parquet", every_s=20)
    actual = asctool.aggregate(f"short.{output_format}", every_s=20)
    assert actual.column_names == expected.column_names
    assert actual["tags"] == expected["tags"]
    for name in (name for name in expected.column_names if name.startswith("tag") and name != "tags"):
        assert actual[name].to_pylist() == pytest.approx(expected[name].to_pylist(), abs=1e-6)


def test_period_with_untagged_audio_has_no_tag_totals(predict_command):
    soundfile.write(next_clip := "site_20240601_120110.wav", generate_tones(10), SAMPLE_RATE)
    run_cli(*predict_command, CLIP, "--windows", "-o", "tagged.tsv")
    run_cli(*predict_command[:3], next_clip, "--windows", "-o", "untagged.tsv")
    survey = asctool.aggregate(["tagged.tsv", "untagged.tsv"], every_s=60)
    assert survey["tagseconds_speech"].to_pylist() == [20, None]


def test_tag_without_a_score_column_is_read_from_the_lists(predict_command):
    run_cli(*predict_command, CLIP, "--windows", "--tag", "birds", "-o", "windows.tsv")
    assert list_segments(run_cli("aggregate", "windows.tsv", "--timeline", "--tag", "Siren").rows) == [("siren", 5, 10)]
    assert asctool.aggregate("windows.tsv", every_s="1h", tags="siren")["tagseconds_siren"].to_pylist() == [5]
    assert "use 'siren'" in run_expecting_error("aggregate", "windows.tsv", "--tag", "sirne", exit_code=2)


def test_tables_that_do_not_locate_tags_name_the_command(predict_command):
    run_cli(*predict_command, CLIP, "--timeline", "-o", "scenes.tsv")
    assert "predict --windows" in run_expecting_error("aggregate", "scenes.tsv", "--timeline", "--tag", "siren")
    assert "tagseconds_siren" not in asctool.aggregate("scenes.tsv", every_s="1h").column_names
    run_cli(*predict_command[:3], CLIP, "--windows", "-o", "untagged.tsv")
    assert "--tagger builtin" in run_expecting_error("aggregate", "untagged.tsv", "--timeline", "--tag", "siren")
