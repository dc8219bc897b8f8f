"""Start times and other metadata of recorders, and AudioMoth triggered recordings."""

import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_scene
from media import encode_media

from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.audio.filename_times import parse_filename_time
from asctool.files.audio.triggered import expand_triggered_recording

START_TIME = "2024-05-01T06:30:00"
NAMES_BY_TIME = {
    START_TIME: [
        "site/SM4_0+1_20240501_063000.wav",
        "SM3_20240501$063000.wav",
        "2024-05-01 06.30.00.m4a",
        "2024_05_01_06h30m00s.flac",
        "2024-05-01-birdnet-06:30:00.wav",
        "20240501063000.3gp",
        "20240501_0630.wav",
        "1234.240501063000.wav",
        "240501-063000_Tr1.WAV",
        "20111399_20240501_063000.wav",
        # These suffixes are not UTC offsets.
        "20240501_063000_-12.3456+130.1234.wav",
        "20240501_063000-12.30+130.45.wav",
        "20240501_063000+1030.5-07500.2.wav",
        "20240501_063000_-0430+15300.wav",
        "20240501_063000+12-075.wav",
        "20240501_063000-01.wav",
        "20240501_063000-0000.wav",
        "20240501_063000-0417.wav",
        "20240501_063000-073000.wav",
        "20240501_0630-0700.wav",
        "20240501_063000+12dB.wav",
        "20240501_063000Zoo.wav",
        "20240501_063000.6631E1E8.WAV",
    ],
    f"{START_TIME}+00:00": ["20240501T063000+0000_REC.wav", "20240501_063000Z.wav", "20240501_063000_UTC.wav"],
    f"{START_TIME}-04:00": ["20240501_063000_-0400.wav", "2024-05-01T06:30:00-04:00.wav", "20240501_063000_UTC-4.wav"],
    f"{START_TIME}+05:30": ["20240501T063000+0530_-12.3456+130.1234.wav", "2024-05-01T06_30_00+05_30.wav"],
    f"{START_TIME}+10:00": ["20240501T063000+10.wav", "20240501T063000+1000.3gp"],
    f"{START_TIME}.250000+00:00": ["20240501T063000.250Z.wav", "20240501T063000.250000000Z.wav"],
    f"{START_TIME}.123000+10:00": ["S20240501T063000123+1000_E20240501T063001123+1000.wav"],
    "2024-05-01T18:30:00": [
        "2024-05-01 06.30.00 PM.m4a",
        "2024-05-01 06.30.00PM.wav",
        "2024-05-01 06.30.00 p.m..wav",
        "2024-05-01_06-30-00_PM.wav",
        "2024-05-01 6.30.00\u202fpm.wav",
        "WhatsApp Audio 2024-05-01 at 18.30.00.opus",
        "WhatsApp Audio 2024-05-01 at 6.30.00 PM.opus",
    ],
    "2024-05-01T00:30:00": ["2024-05-01_12-30-00_AM.wav"],
    "2024-05-01T12:30:00": ["20240501_123000_AM01.wav", "20240501_123000_Amazon.wav", "2024-05-01 12.30.00 PM.wav"],
    "2018-05-25T08:20:34+00:00": ["5B07C752.WAV"],
    None: [
        "20240501_063000/a.wav",
        "20240501.wav",
        "20240231_063000.wav",
        "20240501_0001.wav",
        "20240501_1230.5678N.wav",
        "240501_0007.mp3",
        "240501_0100.wav",
        "240501_0159.wav",
        "site_150524_063000.wav",
        "153.240501063000.wav",
        "60000001.WAV",
        "DEADBEEF.WAV",
        "5b07c752.wav",
        "1-100032-A-0.wav",
    ],
}


def test_parse_filename_time_accepts_only_unambiguous_timestamps():
    actual = {name: parse_filename_time(name) for names in NAMES_BY_TIME.values() for name in names}
    expected = {name: time for time, names in NAMES_BY_TIME.items() for name in names}
    assert {name: time and time.isoformat() for name, time in actual.items()} == expected


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("%d%m%y_%H%M%S", "card/site7_010524_063000_L.wav", START_TIME),
        ("%d%m%y_%H%M%S", "150524_063000.wav", "2024-05-15T06:30:00"),
        ("%d%m%y_%H%M%S", "20240501_063000.wav", START_TIME),
        ("%y%m%d_%H%M", "240501_0630.mp3", START_TIME),
        ("%y%m%d_%H%M", "240501_0099.mp3", None),
        ("%Y-%m-%d/%H%M", "north/2024-05-01/0630.wav", START_TIME),
        ("%b %d, %Y (%I.%M %p)", "Memo may 1, 2024 (6.30 am).m4a", START_TIME),
        ("%Y%j-%H%M%z", "2024122-0630+0200.wav", f"{START_TIME}+02:00"),
        ("%s", "node3_1714545000.flac", f"{START_TIME}+00:00"),
    ],
)
def test_time_pattern_takes_precedence_over_built_in_schemes(pattern, name, expected):
    time = parse_filename_time(name, pattern)
    assert (time and time.isoformat()) == expected


def test_time_pattern_applies_to_predict_and_extract(model):
    write_scene("in/site_010524_063000.wav", duration_s=0.2)
    options = "--time-pattern", "%d%m%y_%H%M%S"
    run_cli("extract", "in", *options, "-o", "store")
    for inputs in ["in", *options], ["store"]:
        assert run_cli("predict", *inputs, "-m", model).rows[0]["start_time"] == f"{START_TIME}.000"
    assert "time_pattern" in run_expecting_error("extract", "in", "-o", "store")
    for pattern, cause in ("%H%M", "lacks the year"), ("%Y%m%d%H%m", "repeats"), ("%Y%m%d%", "unsupported"):
        assert cause in run_expecting_error("predict", "in", "--time-pattern", pattern, exit_code=2)


def write_wav(name, comment="", guano=None, bwf=None, samples=None, subtype="PCM_16", description="", wamd=None):
    with soundfile.SoundFile(name, "w", SYNTHETIC_SAMPLE_RATE, 1, subtype) as file:
        if comment:
            file.comment = comment
        file.write(synthesize_scene("park", 0.2, 1)[:, 0] if samples is None else samples)
    body = Path(name).read_bytes()[8:]
    chunks = {
        b"bext": bwf and (description.ljust(320, "\0") + bwf).encode(),
        b"guan": guano and f"GUANO|Version: 1.0\n{guano}".encode(),
        b"wamd": wamd and b"".join(struct.pack("<HI", key, len(value)) + value for key, value in wamd.items()),
    }
    for chunk_id, content in chunks.items():
        if content:
            body += chunk_id + struct.pack("<I", 700) + content.ljust(700, b"\0")
    Path(name).write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)


def predict_start_times(model, *options):
    return {row["file"]: row["start_time"] for row in run_cli("predict", ".", "-m", model, *options).rows}


def test_wav_metadata_takes_precedence_over_file_name(model):
    audiomoth_comment = "Recorded at 01:00:00 02/01/2020 (UTC) by AudioMoth 243B."
    write_wav(
        "20000101_000000.wav", audiomoth_comment, "WA|Timestamp: 2001-01-01T00:00:00\nTimestamp:2024-05-01T06:30:00Z"
    )
    write_wav("float.wav", guano="Timestamp:  2024-05-01 06:30:00.250-4:00\r\nMake: x", subtype="FLOAT")
    write_wav("local.wav", guano="Timestamp: 2024-05-01T06:30:00")
    write_wav("broken.wav", audiomoth_comment, "Timestamp: soon", "2018-12-3112:40:06")
    write_wav("early.wav", "Recorded at 06:30:00 01/05/2024 by AudioMoth 243B")
    write_wav("precise.wav", "Recorded at 06:30:00.125 01/05/2024 (UTC+5:45) by AudioMoth 243B")
    write_wav("20240501T063000+1000.wav", bwf="2024-05-0106:30:01")
    assert predict_start_times(model) == {
        "20000101_000000.wav": f"{START_TIME}.000+00:00",
        "float.wav": f"{START_TIME}.250-04:00",
        "local.wav": f"{START_TIME}.000",
        "broken.wav": "2020-01-02T01:00:00.000+00:00",
        "early.wav": f"{START_TIME}.000+00:00",
        "precise.wav": f"{START_TIME}.125+05:45",
        "20240501T063000+1000.wav": "2024-05-01T06:30:01.000+10:00",
    }
    helsinki_times = predict_start_times(model, "--timezone", "Europe/Helsinki")
    assert helsinki_times["early.wav"] == "2024-05-01T09:30:00.000+03:00"
    assert helsinki_times["local.wav"] == f"{START_TIME}.000+03:00"


def test_file_name_overrides_header_that_editors_copy(model):
    for start in "060000", "060030", "070000":
        write_wav(f"20240501_{start}.wav", "Recorded at 06:00:00.5 01/05/2024 (UTC+2) by AudioMoth 243B")
    write_wav("edited_20240501_063000.wav", bwf="2024-06-1214:05:10")
    write_wav("epoch_20240501_063000.wav", bwf="1970-01-0100:00:00")
    write_wav("minutes_20240501_0630.wav", bwf="2024-05-0106:30:45")
    write_wav("wamd_20240501_063000.wav", wamd={1: b"SM4", 5: b"2024-05-01 06:30:00+10:00"})
    result = run_cli("predict", ".", "-m", model)
    assert [row["start_time"].removeprefix("2024-05-01T") for row in result.rows] == [
        "06:00:00.500+02:00",
        "06:00:30.000+02:00",
        "07:00:00.000+02:00",
        "06:30:00.000",
        "06:30:00.000",
        "06:30:45.000",
        "06:30:00.000+10:00",
    ]
    assert "because the header states another: 4 files (20240501_060030.wav, " in result.stderr


def test_meter_header_provides_calibration_and_zone(model):
    tone = np.sqrt(2) * np.sin(2 * np.pi * 1000 * np.arange(SYNTHETIC_SAMPLE_RATE // 2) / SYNTHETIC_SAMPLE_RATE)
    for full_scale_db in 110, 130:
        description = f"0dBFS = {full_scale_db}.0 dBSPL\r\nTime Zone: UTC+02:00 (Europe/Berlin, DST)"
        samples = tone * 10 ** ((94 - full_scale_db) / 20)
        write_wav(f"{full_scale_db}.wav", bwf="2024-05-0108:30:00", samples=samples, description=description)
    run_cli("extract", "110.wav", "130.wav", "-o", "store")
    for inputs in ["110.wav", "130.wav"], ["store"]:
        windows = run_cli("predict", *inputs, "-m", model, "--windows").stdout
        rows = run_cli("aggregate", "-", "--calibration", 130, "--timezone", "UTC", stdin=windows).rows
        assert [float(row[key]) for row in rows for key in ("level_db", "laeq_db")] == pytest.approx([94] * 4, abs=0.1)
        assert [float(row["calibration_db"]) for row in rows] == [110, 130]
        assert {row["start_time"] for row in rows} == {f"{START_TIME}.000+00:00"}


def test_time_expanded_recording_has_its_real_rate_and_duration(model):
    samples = synthesize_scene("park", 2, 1)[:, 0]
    write_wav("guano.wav", guano="TE: 10", samples=samples)
    write_wav("wamd.wav", wamd={15: struct.pack("<H", 10)}, samples=samples)
    soundfile.write("real.wav", samples, 10 * SYNTHETIC_SAMPLE_RATE)
    rows = run_cli("predict", ".", "-m", model).rows
    assert [row["end_s"] for row in rows] == ["0.2"] * 3
    assert len({(row["laeq_db"], row["p_park"]) for row in rows}) == 1


def test_start_time_is_read_from_container_tags(model):
    creation_tags = {"creation_time": f"{START_TIME}Z"}
    apple_key = "com.apple.quicktime.creationdate"
    muxer_options = {"movflags": "use_metadata_tags"}
    encode_media("memo.m4a", "aac", 0.2, tags=creation_tags)
    encode_media("call.webm", "libopus", 0.2, tags=creation_tags)
    encode_media("apple.mov", "aac", 0.2, muxer_options, tags=creation_tags | {apple_key: "2024-04-01T08:00:00+0200"})
    encode_media("android.mp4", "aac", 2, muxer_options, tags=creation_tags | {"com.android.version": "14"})
    encode_media("20240501_093000.m4a", "aac", 0.2, tags=creation_tags)
    encode_media("20230101_120000.m4a", "aac", 0.2, tags=creation_tags)
    encode_media("undated.m4a", "aac", 0.2)
    assert predict_start_times(model) == {
        "memo.m4a": f"{START_TIME}.000+00:00",
        "call.webm": f"{START_TIME}.000+00:00",
        "apple.mov": "2024-04-01T08:00:00.000+02:00",
        "android.mp4": "2024-05-01T06:29:58.000+00:00",
        "20240501_093000.m4a": f"{START_TIME}.000+00:00",
        "20230101_120000.m4a": "2023-01-01T12:00:00.000",  # the creation time is that of a later conversion
        "undated.m4a": "",
    }


def test_missing_start_time_is_reported_only_with_time_options(model):
    write_scene("in/20240501_063000.wav", duration_s=0.2)
    write_scene("in/take.wav", duration_s=0.2)
    warning = "No start time was found for 1 file (in/take.wav)"
    windows = run_cli("predict", "in", "-m", model, "--windows")
    assert windows.stderr == run_cli("aggregate", "-", stdin=windows.stdout).stderr == ""
    assert run_cli("aggregate", "-", "--every", 3600, stdin=windows.stdout).stderr.count(warning) == 1
    for inputs in ["in"], ["in/take.wav", "--windows"]:
        assert run_cli("predict", *inputs, "-m", model, "--timezone", "UTC").stderr.count(warning) == 1


def build_triggered_samples(signal, sector_count):
    """Return the stored and the expanded samples of `signal`, `sector_count` silent sectors, and `signal` again."""
    marker = np.zeros(256, np.int16)
    marker[:32] = [1 if sector_count >> bit & 1 else -1 for bit in range(32)]
    return np.concatenate([signal, marker, signal]), np.concatenate(
        [signal, np.zeros(256 * sector_count, np.int16), signal]
    )


def test_triggered_recording_has_same_predictions_as_expanded_file(model):
    stored, expanded = build_triggered_samples((synthesize_scene("park", 1, 1)[:, 0] * 9000).astype(np.int16), 1250)
    comment = "Recorded at 06:30:00 01/05/2024 (UTC) by AudioMoth 243B."
    write_wav("T.WAV", f"{comment} Amplitude threshold was 1%.", samples=stored)
    write_wav("whole.WAV", comment, samples=expanded)
    rows, expected = (run_cli("predict", name, "-m", model, "--windows").rows for name in ("T.WAV", "whole.WAV"))
    assert [row | {"file": "whole.WAV", "audio_id": expected[0]["audio_id"]} for row in rows] == expected


@pytest.mark.parametrize("block_size", [7, 256, 400, 10_000])
def test_triggered_expansion_is_independent_of_block_size(block_size):
    stored, expanded = build_triggered_samples(np.tile(np.int16([1, -1, 0, 5, 1, -1]), 50), 5)
    samples = np.tile(stored, 2)[:, None] * np.float32(2**-15)
    restored = expand_triggered_recording(
        samples[start : start + block_size] for start in range(0, len(samples), block_size)
    )
    np.testing.assert_array_equal(np.concatenate(list(restored))[:, 0] * 2**15, np.tile(expanded, 2))
