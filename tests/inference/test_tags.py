"""`predict --tagger` and `--tag`: the tag columns of windows and clips."""

import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows
from small_tagger import SAMPLE_RATE, generate_tones, write_tone_tagger
from small_yamnet import build_tflite_file

import asctool
from asctool.files.tables.tags import get_scored_tags
from asctool.inference.runtime import LoadedModel
from asctool.inference.tagging.base import TagScores
from asctool.inference.tagging.loading import load_tagger
from asctool.inference.tagging.model import IS_ENABLED_BY_BUILTIN_TAG

YAMNET_TAGS = ["Speech", "Child speech, kid speaking", "Police car (siren)"]


@pytest.fixture
def tagger():
    return write_tone_tagger(Path("tones.npz"))


@pytest.fixture
def yamnet():
    Path("small.tflite").write_bytes(build_tflite_file())
    with zipfile.ZipFile("small.tflite", "a") as archive:
        archive.writestr("yamnet_label_list.txt", "\n".join(YAMNET_TAGS))
    return "small.tflite"


@pytest.fixture
def clip():
    """31 s with a siren of 1 s, speech from 16 to 24 s, and digital silence from 10 to 15 s."""
    samples = generate_tones(31, ("siren", 6, 7), ("speech", 16, 24))
    samples[10 * SAMPLE_RATE : 15 * SAMPLE_RATE] = 0
    soundfile.write("clip.wav", samples, SAMPLE_RATE, "FLOAT")
    return "clip.wav"


def drop_tag_columns(rows):
    return [{name: cell for name, cell in row.items() if not name.startswith("tag")} for row in rows]


def test_windows_list_the_tags_whose_scores_reach_the_threshold(tagger, clip):
    rows = run_cli("predict", clip, "-m", tagger, "--tagger", tagger, "--windows").rows
    assert [row["tags"] for row in rows] == ["", "siren", "", "speech", "speech", "", ""]
    assert (rows[2]["status"], rows[2]["tag_siren"]) == ("silent", "")
    for row in rows:
        scores = {name: float(row[f"tag_{name}"] or 0) for name in ("birds", "siren", "speech")}
        assert row["tags"] == ";".join(name for name, score in scores.items() if score >= 0.5)


def test_clip_has_the_highest_score_of_its_windows(tagger, clip):
    windows = asctool.predict(clip, tagger, tagger=tagger, windows=True)
    (row,) = asctool.predict(clip, tagger, tagger=tagger).to_pylist()
    assert row["tags"] == ["siren", "speech"]
    for name in "tag_speech", "tag_siren", "tag_birds":
        assert row[name] == max(windows[name].drop_null().to_pylist())


def test_tagger_that_is_the_scene_model_adds_no_pass(tagger, clip, monkeypatch):
    calls = []
    predict = LoadedModel.predict_stretches
    monkeypatch.setattr(LoadedModel, "predict_stretches", lambda *args: calls.extend(args[1]) or predict(*args))
    same_pass = asctool.predict(clip, tagger, tagger=tagger, windows=True, jobs=1)
    assert len(calls) == 5
    other_pass = asctool.predict(clip, tagger, tagger=write_tone_tagger(Path("copy.npz")), windows=True, jobs=1)
    assert len(calls) == 15
    assert same_pass.equals(other_pass)


@pytest.mark.parametrize("window_s", [0.5, 30])
def test_tags_do_not_change_the_scenes_of_another_model(model, clip, window_s):
    tagger = write_tone_tagger(Path("tones.npz"), window_s=window_s)
    rows = run_cli("predict", clip, "-m", model, "--tagger", tagger, "--windows").rows
    assert drop_tag_columns(rows) == run_cli("predict", clip, "-m", model, "--windows").rows
    siren_starts = {round(float(row["start_s"])) for row in rows if "siren" in row["tags"]}
    assert 6 in siren_starts and siren_starts <= {5, 6, 7}


def test_ranges_include_every_window():
    result = TagScores(("a",), np.arange(6.0), np.arange(1.0, 7), np.array([[0.1], [0.9], [0.2], [0.3], [0.4], [0.8]]))
    assert result.pool_ranges(np.array([0, 2.2]), np.array([2.2, 6])).ravel().tolist() == [0.9, 0.8]
    assert result.pool_ranges(result.start_s, result.end_s).tolist() == result.scores.tolist()


@pytest.mark.parametrize("output_format", ["tsv", "csv", "jsonl", "parquet"])
@pytest.mark.parametrize("tags", [("01", "NA", "1e3"), ("=1+1", 'Police car, "siren"', "Vögel")])
def test_predict_equals_aggregate_of_windows(clip, output_format, tags):
    tagger = write_tone_tagger(Path("tones.npz"), tags)
    arguments = "predict", clip, "-m", tagger, "--tagger", tagger
    run_cli(*arguments, "--windows", "-o", f"windows.{output_format}")
    assert run_cli("aggregate", f"windows.{output_format}").rows == run_cli(*arguments).rows
    assert asctool.aggregate(f"windows.{output_format}")["tags"].to_pylist() == [sorted(tags[:2])]


@pytest.mark.parametrize("output_format", ["tsv", "jsonl"])
def test_table_in_which_no_tag_is_present_can_be_aggregated(tagger, output_format):
    soundfile.write("quiet.wav", generate_tones(10), SAMPLE_RATE)
    run_cli("predict", "quiet.wav", "-m", tagger, "--tagger", tagger, "--windows", "-o", f"windows.{output_format}")
    assert asctool.aggregate(f"windows.{output_format}")["tags"].to_pylist() == [None]


def test_tag_selects_score_columns(tagger, clip):
    arguments = "predict", clip, "-m", tagger, "--tagger", tagger
    rows = run_cli(*arguments, "--tag", "birds", "--tag", "Speech").rows
    assert [name for name in rows[0] if name.startswith("tag")] == ["tag_speech", "tag_birds", "tags"]
    assert rows[0]["tags"] == "siren;speech"
    windows = run_cli(*arguments, "--windows").stdout.encode()
    assert run_cli("aggregate", "-", "--tag", "birds", "--tag", "Speech", stdin=windows).rows == rows


def test_array_stream_and_store_give_the_tags_of_the_file(tagger, clip):
    samples = soundfile.read(clip, dtype="float32")[0]
    names = ["start_s", "tag_speech", "tag_siren", "tags"]
    expected = asctool.predict(clip, tagger, tagger=tagger, windows=True).select(names)
    assert asctool.predict_array(samples, SAMPLE_RATE, tagger, tagger=tagger, windows=True).select(names) == expected
    assert load_tagger(tagger).tag_samples(samples, SAMPLE_RATE).list_present_tags() == ["speech", "siren"]
    rows = run_cli("predict", "-", "-m", tagger, "--tagger", tagger, "--windows", stdin=Path(clip).read_bytes()).rows
    assert [row["tags"] for row in rows] == [";".join(tags or []) for tags in expected["tags"].to_pylist()]
    run_cli("extract", clip, "--like", tagger, "-o", "store")
    for store_tagger in tagger, write_tone_tagger(Path("copy.npz")):
        assert asctool.predict("store", tagger, tagger=store_tagger, windows=True)["tags"] == expected["tags"]


def test_resumed_output_retains_tags(tagger, clip):
    soundfile.write("next.wav", generate_tones(5, ("birds", 1, 2)), SAMPLE_RATE)
    options = "-m", tagger, "-o", "clips.parquet"
    run_cli("predict", clip, *options, "--tagger", tagger)
    run_cli("predict", "next.wav", *options, "--tagger", tagger)
    assert pq.read_table("clips.parquet")["tags"].to_pylist() == [["siren", "speech"], ["birds"]]
    assert "tagger" in run_expecting_error("predict", "next.wav", *options)
    assert "tags" in run_expecting_error("predict", "next.wav", *options, "--tagger", tagger, "--tag", "siren")


def test_ensemble_combines_tags(tagger, clip):
    run_cli("predict", clip, "-m", tagger, "--tagger", tagger, "-o", "tagged.csv")
    run_cli("predict", clip, "-m", tagger, "-o", "untagged.csv")
    assert run_cli("ensemble", "untagged.csv", "tagged.csv").rows[0]["tags"] == "siren;speech"


def test_tag_columns_of_another_tool_are_ignored():
    write_rows("other.csv", [["file", "label", "tag_id", "tags"], ["a.wav", "bus", "x17", "to do"]])
    assert "tags" not in run_cli("ensemble", "other.csv", "other.csv").rows[0]


def test_tags_are_not_read_as_the_label():
    write_rows("clips.csv", [["file", "level", "p_bus", "p_park", "tags"], ["a.wav", "clip", 0.2, 0.8, "dog;wind"]])
    (row,) = run_cli("aggregate", "clips.csv", "--method", "vote").rows
    assert (row["label"], row["tags"]) == ("park", "dog;wind")


def test_yamnet_has_score_columns_only_on_request(tagger, yamnet, clip):
    arguments = "predict", clip, "-m", tagger, "--tagger", yamnet
    assert [name for name in run_cli(*arguments).rows[0] if name.startswith("tag")] == ["tags"]
    run_cli(*arguments, "--tag", "child speech kid speaking", "--windows", "-o", "windows.csv")
    (row,) = asctool.aggregate("windows.csv").to_pylist()
    assert row["tags"] == sorted(YAMNET_TAGS)
    assert row["tag_Child speech, kid speaking"] >= 0.5


@pytest.mark.parametrize("duration_s", [0.01, 0.975, 2.5, 5])
def test_yamnet_patches_cover_the_audio_at_any_gain(yamnet, duration_s):
    samples = generate_tones(duration_s, ("siren", 0, 1))
    result = load_tagger(yamnet).tag_samples(samples, SAMPLE_RATE)
    assert (result.start_s[0], result.end_s[-1]) == pytest.approx((0, duration_s))
    assert (result.start_s[1:] <= result.end_s[:-1] + 0.05).all()
    assert load_tagger(yamnet).tag_samples(samples / 64, SAMPLE_RATE).scores == pytest.approx(result.scores)


def test_builtin_tagger_is_the_default_and_omits_disabled_tags(clip):
    enabled_tags = [tag for tag, is_enabled in IS_ENABLED_BY_BUILTIN_TAG.items() if is_enabled]
    assert get_scored_tags(run_cli("predict", clip, "--tagger", "builtin").rows[0]) == enabled_tags
    assert get_scored_tags(run_cli("predict", clip, "--tag", "speech").rows[0]) == ["speech"]
    assert "--tagger yamnet" in run_expecting_error("predict", clip, "--tag", "rail", exit_code=2)


class _Terminal(io.BytesIO):
    def isatty(self):
        return True

    def fileno(self):
        return 1


def test_terminal_shows_the_top_tag_of_other(tagger, clip, monkeypatch):
    monkeypatch.setattr("os.get_terminal_size", lambda _: os.terminal_size((200, 24)))
    asctool.predict(clip, tagger, windows=True, output=(terminal := _Terminal()))
    header, *lines = terminal.getvalue().decode().splitlines()
    assert "tag" not in header
    labels = [line[header.index("label") : header.index("confidence")].strip() for line in lines]
    assert labels == ["park", "other: siren", "", "other: speech", "other: speech", "park", "park"]
    assert "siren" not in run_cli("predict", clip, "-m", tagger, "--windows", "--format", "table").stdout


def test_invalid_taggers_and_tags_get_one_line(tagger, yamnet, clip, model, store):
    def get_error(*options, exit_code=2, path=clip):
        return run_expecting_error("predict", path, "-m", model, "--tagger", *options, exit_code=exit_code)

    assert f"-m {model} --tagger builtin" in get_error(model, exit_code=1)
    assert "builtin, yamnet" in get_error("yamnte")
    assert "use 'speech'" in get_error(tagger, "--tag", "speach")
    assert "choose from 'speech', 'siren', 'birds'" in get_error(tagger, "--tag", "chainsaw")
    assert "use 'Police car (siren)'" in get_error(yamnet, "--tag", "siren")
    assert "contains ';'" in get_error(write_tone_tagger(Path("bad.npz"), ("a;b", "c", "d")), exit_code=1)
    for store_tagger in tagger, yamnet:
        assert f"predict AUDIO --tagger {store_tagger}" in get_error(store_tagger, exit_code=1, path=store)
