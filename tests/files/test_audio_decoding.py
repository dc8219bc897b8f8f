"""Audio discovery and decoding: formats, corrupt files, unusual file names and long files."""

import csv
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
from helpers import EXECUTABLE, get_probability_matrix, run_cli, run_expecting_error, run_process, write_scene
from media import encode_media

from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.audio.decoding import DecodeOptions, read_stretches

BUS = synthesize_scene("bus", 4, 100)


def patch_file(path, offset, content):
    """Overwrite the bytes of `path` at `offset` with `content`."""
    original = Path(path).read_bytes()
    Path(path).write_bytes(original[:offset] + content + original[offset + len(content) :])


def index_rows_by_name(result):
    return {Path(row["file"]).name: row for row in result.rows}


def test_predict_decodes_all_formats_sample_rates_and_channel_counts(model):
    Path("in").mkdir()
    for subtype in "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE":
        soundfile.write(f"in/{subtype}.wav", BUS, SYNTHETIC_SAMPLE_RATE, subtype)
    for name, file_format in (
        ("ex.wav", "WAVEX"),
        ("rf.wav", "RF64"),
        ("UP.WAV", "WAV"),
        ("a.FLAC", "FLAC"),
        ("a.aiff", "AIFF"),
    ):
        soundfile.write(f"in/{name}", BUS, SYNTHETIC_SAMPLE_RATE, format=file_format)
    soundfile.write("in/a.ogg", BUS, SYNTHETIC_SAMPLE_RATE)
    soundfile.write("in/a.mp3", BUS, SYNTHETIC_SAMPLE_RATE)
    shutil.copy("in/a.mp3", "in/misnamed.wav")
    soundfile.write("in/a.opus", soxr.resample(BUS, SYNTHETIC_SAMPLE_RATE, 48000), 48000, "OPUS", format="OGG")
    encode_media("in/a.m4a", "aac")
    for rate in 8000, 384_000:
        soundfile.write(f"in/{rate}.wav", soxr.resample(BUS, SYNTHETIC_SAMPLE_RATE, rate), rate)
    for channels in 1, 16:
        soundfile.write(
            f"in/{channels}ch.wav", np.tile(BUS.mean(axis=1, keepdims=True), channels), SYNTHETIC_SAMPLE_RATE
        )
    rows = index_rows_by_name(run_cli("predict", "in", "-m", model))
    assert rows.keys() == set(os.listdir("in"))
    assert all(float(row["end_s"]) == pytest.approx(4, abs=0.05) and row["label"] for row in rows.values())
    assert (rows["PCM_16.wav"]["status"], rows["8000.wav"]["status"]) == ("ok", "uncertain")
    lossless = [rows[name] for name in ("PCM_16.wav", "ex.wav", "rf.wav", "a.FLAC", "a.aiff", "1ch.wav", "16ch.wav")]
    assert {row["label"] for row in lossless} == {"bus"}


def test_discovery_finds_files_with_audio_and_reports_other_files(model):
    Path("in").mkdir()
    videos = {"a.mp4": "aac", "a.MOV": "pcm_s16le", "a.avi": "libmp3lame", "a.ts": "mp2", "a.wmv": "mp2"}
    for name, codec in videos.items():
        encode_media(f"in/{name}", codec, 1, video_codec="mpeg2video")
    encode_media("in/a.webm", "libopus", 1)
    encode_media("in/a.tta", "tta", 1)
    encode_media("in/voice", "aac", 1, container="mp4")
    audio_names = set(os.listdir("in"))
    encode_media("in/timelapse.mp4", None, 1, video_codec="mpeg2video")
    Path("in/list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n")
    Path("in/list.ffconcat").write_text("ffconcat version 1.0\nfile a.ts\n")
    Path("in/log.sud").write_bytes(np.random.default_rng(0).bytes(100_000))
    warning = "Not read as audio: 4 files (1 .ffconcat, 1 .m3u8, 1 .mp4, 1 .sud).\n"
    result = run_cli("predict", "in", "-m", model)
    assert (index_rows_by_name(result).keys(), result.stderr) == (audio_names, warning)
    assert all(float(row["end_s"]) == pytest.approx(1, abs=0.1) and row["label"] for row in result.rows)
    info = run_cli("info", "in", "--json")
    assert (info.json["clips"], info.stderr.count(warning)) == (len(audio_names), 1)
    assert [run_cli("info", f"in/{name}", "--json").json["clips"] for name in ("a.mp4", "voice")] == [1, 1]

    Path("in/cut.mp4").write_bytes(Path("in/a.mp4").read_bytes()[:2000])
    Path("in/list.ffconcat").rename("in/list.mkv")
    stderr = run_cli("predict", "in", "-m", model, exit_code=3).stderr
    assert "in/cut.mp4: skipped: is not audio, or its header is corrupt" in stderr
    assert "in/list.mkv: skipped: is not audio" in stderr


def test_concatenated_mp3_files_are_decoded_completely(model):
    encode_media("a.mp3", "libmp3lame", 2)
    encode_media("b.mp3", "libmp3lame", 1, sample_rate=22050)
    concatenated = Path("a.mp3").read_bytes() + Path("b.mp3").read_bytes() + Path("a.mp3").read_bytes()
    Path("it's a,b.mp3").write_bytes(concatenated)
    assert float(run_cli("predict", "it's a,b.mp3", "-m", model).rows[0]["end_s"]) == pytest.approx(5, abs=0.05)
    Path("cut.mp3").write_bytes(concatenated[:-6000])
    assert "cut.mp3: is truncated" in run_cli("predict", "cut.mp3", "-m", model, exit_code=3).stderr


def test_files_with_missing_or_wrong_length_are_decoded_completely(model):
    Path("in").mkdir()
    encode_media("in/variable.mp3", "libmp3lame", options={"write_xing": "0"})
    for name, size in ("zero", 0), ("huge", 0xFFFFFFFF), ("big", 0x7FFFFFFF), ("stale", 8000):
        soundfile.write(f"in/{name}.wav", BUS, SYNTHETIC_SAMPLE_RATE)
        patch_file(f"in/{name}.wav", 4, struct.pack("<I", size))
        patch_file(f"in/{name}.wav", 40, struct.pack("<I", size))
    soundfile.write("in/unknown.flac", BUS, SYNTHETIC_SAMPLE_RATE)
    patch_file("in/unknown.flac", 22, bytes(4))
    rows = run_cli("predict", "in", "-m", model).rows
    assert [float(row["end_s"]) for row in rows] == pytest.approx([4] * 6, abs=0.08)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_chained_ogg_file_is_decoded_completely(model, subtype):
    for name in "a.ogg", "b.ogg":
        soundfile.write(name, soxr.resample(BUS, SYNTHETIC_SAMPLE_RATE, 48000), 48000, subtype)
    Path("radio.ogg").write_bytes(Path("a.ogg").read_bytes() + Path("b.ogg").read_bytes())
    assert float(run_cli("predict", "radio.ogg", "-m", model).rows[0]["end_s"]) == pytest.approx(8, abs=0.05)


def test_ffmpeg_matches_libsndfile_for_path_with_special_characters():
    soundfile.write("a.ogg", soxr.resample(BUS, SYNTHETIC_SAMPLE_RATE, 48000), 48000, "OPUS")
    expected = soundfile.read("a.ogg")[0].mean(axis=1)
    name = Path("a.ogg").rename(os.fsdecode(b" it's a:b,c;[d]=e\\f\n\xff\xc3\xa9.opus")).absolute()
    (stretch,) = read_stretches(str(name), DecodeOptions(30))
    np.testing.assert_allclose(stretch.mix, expected, atol=2e-3)


def test_non_utf8_tag_does_not_change_prediction(model):
    encode_media("a.m4a", "aac")
    content = Path("a.m4a").read_bytes()
    assert b"Lavf" in content
    Path("b.m4a").write_bytes(content.replace(b"Lavf", b"caf\xe9"))
    clean, tagged = run_cli("predict", "a.m4a", "b.m4a", "-m", model).rows
    assert tagged | {"file": "a.m4a", "audio_id": clean["audio_id"]} == clean


def test_corrupt_mp3_frames_are_skipped_with_warning(model):
    encode_media("corrupt.mp3", "libmp3lame", options={"write_xing": "0"})
    patch_file("corrupt.mp3", 9000, np.random.default_rng(0).bytes(3000))
    result = run_cli("predict", "corrupt.mp3", "-m", model, exit_code=3)
    assert "corrupt.mp3: is truncated or corrupt" in result.stderr
    assert 3.5 < float(result.rows[0]["end_s"]) < 4.1


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg", "mp3", "aiff"])
def test_truncated_file_is_partially_scored_with_warning(model, extension):
    path = write_scene(f"cut.{extension}", "beach", duration_s=8)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = run_cli("predict", path, "-m", model, exit_code=3)
    assert f"cut.{extension}: is truncated" in result.stderr
    assert 2.5 < float(result.rows[0]["end_s"]) < 4.5
    assert run_cli("predict", path, "-m", model, "--skip-ok").stdout == result.stdout


def test_truncated_video_is_reported(model):
    encode_media("cut.mkv", "libopus", 8, video_codec="mpeg2video")
    os.truncate("cut.mkv", os.path.getsize("cut.mkv") // 2)
    assert "cut.mkv: is truncated" in run_cli("predict", "cut.mkv", "-m", model, exit_code=3).stderr


def test_predict_scores_very_short_clips_and_remainders(model):
    Path("in").mkdir()
    for sample_count in 1, 44, 6615, 44103:
        soundfile.write(f"in/{sample_count}.wav", BUS[1000 : 1000 + sample_count], SYNTHETIC_SAMPLE_RATE)
    rows = index_rows_by_name(run_cli("predict", "in", "-m", model, "--windows"))
    assert {
        name: (round(float(row["end_s"]) * SYNTHETIC_SAMPLE_RATE), bool(row["label"])) for name, row in rows.items()
    } == {f"{sample_count}.wav": (sample_count, True) for sample_count in (1, 44, 6615, 44103)}


def test_silent_windows_are_excluded_from_pooling(model):
    soundfile.write("silent.wav", np.zeros(3 * SYNTHETIC_SAMPLE_RATE), SYNTHETIC_SAMPLE_RATE)
    soundfile.write(
        "half.wav",
        np.vstack([BUS[: 2 * SYNTHETIC_SAMPLE_RATE], np.zeros((6 * SYNTHETIC_SAMPLE_RATE, 2))]),
        SYNTHETIC_SAMPLE_RATE,
    )
    soundfile.write("alone.wav", BUS[: 2 * SYNTHETIC_SAMPLE_RATE], SYNTHETIC_SAMPLE_RATE)
    rows = index_rows_by_name(run_cli("predict", ".", "-m", model))
    assert (rows["silent.wav"]["status"], rows["silent.wav"]["label"], rows["silent.wav"]["p_bus"]) == (
        "silent",
        "",
        "",
    )
    np.testing.assert_array_equal(
        get_probability_matrix([rows["half.wav"]]), get_probability_matrix([rows["alone.wav"]])
    )
    statuses = [row["status"] for row in run_cli("predict", "half.wav", "-m", model, "--windows").rows]
    assert statuses == ["ok"] * 2 + ["silent"] * 6
    assert run_cli("predict", "silent.wav", "-m", model, "--format", "dcase2017").stdout == "silent.wav\tbeach\n"


@pytest.mark.parametrize("command", ["predict", "extract"])
def test_invalid_files_are_reported_and_valid_files_are_processed(model, command):
    write_scene("in/good.wav")
    Path("in/empty.wav").touch()
    Path("in/header.wav").write_bytes(Path("in/good.wav").read_bytes()[:44])
    Path("in/text.mp3").write_text("not audio\n" * 50)
    Path("in/dangling.wav").symlink_to("missing.wav")
    soundfile.write("in/nan.wav", np.vstack([BUS, [[np.nan, 0]]]), SYNTHETIC_SAMPLE_RATE, "FLOAT")
    soundfile.write("in/wide.wav", np.ones((10, 65)), SYNTHETIC_SAMPLE_RATE)
    soundfile.write("in/fast.wav", np.ones(10), 1_000_000)
    write_scene("in/locked.wav").chmod(0)
    # Root can read any file unless these capabilities are dropped.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    flags = ["-m", model, "-o", "out.parquet"] if command == "predict" else ["-o", "out"]
    stderr = run_process([*prefix, EXECUTABLE, command, "in", *flags], 3).stderr
    expected_causes = {
        "empty.wav": "is empty",
        "header.wav": "contains no samples",
        "text.mp3": "is not audio",
        "dangling.wav": "No such file",
        "nan.wav": "has NaN",
        "wide.wav": "has 65 channels",
        "fast.wav": "has a sample rate of 1000000 Hz",
        "locked.wav": "Permission denied",
    }
    assert [name for name, cause in expected_causes.items() if f"in/{name}: skipped: {cause}" not in stderr] == []
    assert pq.read_table("out.parquet" if command == "predict" else "out/index.parquet")["file"].to_pylist() == [
        "in/good.wav"
    ]


def test_discovery_ignores_hidden_files_and_symlink_cycles(model):
    write_scene("in/deep/a.wav")
    write_scene("outside/b.wav")
    for name in "._a.wav", ".DS_Store", "notes.txt", "photo.JPG":
        Path("in", name).write_bytes(b"\0\5\26\7")
    Path("in/deep/loop").symlink_to("..")
    Path("in/up").symlink_to("..")
    Path("in/alias").symlink_to("deep")
    result = run_cli("predict", "in", "-m", model)
    assert ([row["file"] for row in result.rows], result.stderr) == (
        ["in/deep/a.wav"],
        "Not read as audio: 2 files (1 .jpg, 1 .txt).\n",
    )


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "parquet"])
def test_file_names_with_special_characters_round_trip_through_tables(model, extension):
    names = sorted(["a b.wav", " edge.wav", "café.wav", "公園.wav", "tab\t.wav", "line\n.wav", 'q"u,o.wav', '"x".wav'])
    names = sorted([*names, "=1+1.wav", "-x.wav", "'=y.wav", "one/same.wav", "two/same.wav"])
    for name in names:
        write_scene(Path("in", name), duration_s=0.2)
    run_cli("predict", "in", "-m", model, "--relative-to", "in", "--windows", "-o", f"out.{extension}")
    assert [row["file"] for row in run_cli("aggregate", f"out.{extension}").rows] == names
    if extension == "csv":
        with open("out.csv", newline="", encoding="utf-8") as file:
            assert not [row for row in csv.reader(file) if row[0][0] in "=+-@"]


def test_non_utf8_file_name_is_escaped_in_table(model):
    os.rename(write_scene("in/a.flac"), b"in/caf\xe9.flac")
    assert run_cli("predict", "in", "-m", model, "-o", "out.tsv").stderr == ""
    assert "in/caf\\xe9.flac" in Path("out.tsv").read_text()


def test_stages_run_in_directory_with_non_utf8_name():
    root = Path(os.fsdecode(b"r\xe9s"))
    for scene in "bus", "park":
        for recording in range(2):
            write_scene(f"top/data/{scene}/{recording}.wav", scene, 0.5, recording)
    Path("top").rename(root)
    run_cli("extract", root / "data", "-o", root / "store")
    run_cli("augment", root / "store", "--speed", 0.9, "-o", root / "more")
    run_cli("train", root / "more", "--recipe", "instant", "-o", root / "model")
    run_cli(
        "predict", root / "store", "-m", root / "model", "--relative-to", root, "--windows", "-o", root / "w.parquet"
    )
    run_cli("aggregate", root / "w.parquet", "-o", root / "clips.csv")
    assert "data/bus/0.wav" in (root / "clips.csv").read_text()
    run_cli("evaluate", root / "clips.csv", "--labels", root / "data", "--allow-seen", "--report", root / "report.html")


def test_predict_rejects_missing_inputs_and_missing_model(model):
    Path("notes").mkdir()
    assert "notes: no .wav" in run_expecting_error("predict", "notes", "-m", model)
    assert "nowhere: no such file" in run_expecting_error("predict", "nowhere", "-m", model)
    assert "no input was specified" in run_expecting_error("predict", "-m", model, exit_code=2)
    assert "no such model" in run_expecting_error("predict", write_scene("a.wav"), "-m", "absent")


def test_channel_option_selects_one_channel(model):
    soundfile.write(
        "two.wav", np.column_stack([BUS[:, 0], synthesize_scene("park", 4, 100)[:, 0]]), SYNTHETIC_SAMPLE_RATE
    )
    assert [
        run_cli("predict", "two.wav", "-m", model, "--channel", channel).rows[0]["label"] for channel in (1, 2)
    ] == [
        "bus",
        "park",
    ]
    assert "has no channel 3" in run_cli("predict", "two.wav", "-m", model, "--channel", 3, exit_code=1).stderr


@pytest.mark.parametrize("extension", ["wav", "flac", "aiff", "au"])
def test_clip_has_same_probabilities_when_embedded_in_long_file(model, extension):
    """The long file is read in chunks, by seeking or, for `au`, sequentially. Its initial peak has a local effect."""
    clip = (BUS[: 2 * SYNTHETIC_SAMPLE_RATE] * 1000).astype(np.int16)
    long_audio = np.tile(clip, (130, 1))
    long_audio[100] = 32000
    soundfile.write("clip.wav", clip, SYNTHETIC_SAMPLE_RATE)
    soundfile.write(f"long.{extension}", np.vstack([long_audio, clip[:7]]), SYNTHETIC_SAMPLE_RATE)
    expected = get_probability_matrix(run_cli("predict", "clip.wav", "-m", model, "--windows").rows)
    result = run_cli("predict", f"long.{extension}", "-m", model, "--windows", "--jobs", 3)
    np.testing.assert_array_equal(get_probability_matrix(result.rows)[2:-2], np.tile(expected, (128, 1)))
    assert [float(row["start_s"]) for row in result.rows[::2]] == list(range(0, 260, 2))
    assert float(result.rows[-1]["end_s"]) == 260 + 7 / SYNTHETIC_SAMPLE_RATE
    assert run_cli("predict", f"long.{extension}", "-m", model, "--windows", "--jobs", 1).stdout == result.stdout
