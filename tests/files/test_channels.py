"""The downmix rule, the channel order and the columns `channel` and `clipped`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import get_probability_matrix, run_cli

import asctool
from asctool.files.audio.decoding import DecodeOptions, build_stretches, read_stretches
from asctool.files.model import find_single_model_file, read_model, write_model
from asctool.files.store.index import open_store
from asctool.pretrained import BUNDLED_MODEL_PATHS

SAMPLE_RATE = 16000
NOISE = np.random.default_rng(0).standard_normal(SAMPLE_RATE).astype(np.float32)
NOISE *= 10 ** (-25 / 20) / NOISE.std()
HISS = np.random.default_rng(1).normal(0, 10 ** (-55 / 20), SAMPLE_RATE).astype(np.float32)
DITHER = np.random.default_rng(2).integers(-1, 2, SAMPLE_RATE).astype(np.float32) / 2**15
SILENCE = np.zeros_like(NOISE)
AMBISONIC_GUID_TAIL = bytes.fromhex("2107d3118644c8c1ca000000")


def write_channels(path, *channels, **options):
    Path(path).parent.mkdir(exist_ok=True)
    soundfile.write(path, np.rint(np.column_stack(channels) * 2**15).astype(np.int16), SAMPLE_RATE, **options)


def get_levels(rows):
    return {Path(row["file"]).name: round(float(row["level_db"]), 1) for row in rows}


def test_level_ignores_empty_and_directional_channels():
    write_channels("in/mono.wav", NOISE)
    write_channels("in/left.wav", NOISE, SILENCE)
    write_channels("in/right.aiff", DITHER, NOISE)
    write_channels("in/two_of_four.wav", SILENCE, NOISE, SILENCE, NOISE)
    write_channels("in/centre.flac", SILENCE, SILENCE, NOISE, SILENCE, SILENCE, SILENCE)
    write_channels("in/ambix.wav", NOISE, HISS, HISS, -NOISE)
    write_channels("in/array.flac", SILENCE, NOISE, HISS, HISS, HISS)
    write_channels("in/fuma.amb", NOISE, -NOISE / 2, SILENCE, SILENCE, format="WAVEX")
    content = Path("in/fuma.amb").read_bytes()
    Path("in/fuma.amb").write_bytes(content[:48] + AMBISONIC_GUID_TAIL + content[60:])
    result = run_cli("predict", "in")
    assert set(get_levels(result.rows).values()) == {-25.0}
    assert {Path(row["file"]).stem: row["channel"] for row in result.rows} == {
        "mono": "",
        "left": "1",
        "right": "2",
        "two_of_four": "",
        "centre": "3",
        "ambix": "1",
        "array": "2",
        "fuma": "1",
    }
    assert "(--channel selects another): 2 files (in/ambix.wav, in/array.flac)." in result.stderr
    assert {read_model(path).settings.feature_config.downmix for path in BUNDLED_MODEL_PATHS.values()} == {"active"}

    run_cli("extract", "in", "--like", "builtin", "-o", "store")
    assert run_cli("predict", "store").rows == result.rows
    for row in result.rows[:3]:
        table = asctool.predict_array(soundfile.read(row["file"])[0], SAMPLE_RATE)
        np.testing.assert_allclose(get_probability_matrix(table), get_probability_matrix([row]), atol=1e-12)


@pytest.mark.parametrize("channels", [[NOISE], [NOISE, HISS], [NOISE, -NOISE], [DITHER, 3 * DITHER[::-1]]])
def test_rules_agree_on_mono_and_on_stereo_with_two_signals(channels):
    (actual,), (expected,) = (
        build_stretches([np.column_stack(channels)], SAMPLE_RATE, DecodeOptions(1, downmix=rule))
        for rule in ("active", "mean")
    )
    np.testing.assert_array_equal(actual.samples, expected.samples)
    assert actual.compute_fingerprint() == expected.compute_fingerprint()


@pytest.mark.parametrize("keep_stereo", [False, True])
def test_downmix_is_independent_of_block_size(keep_stereo):
    """Each channel switches between silence, dither and a signal, at other positions than the blocks and stretches."""
    rng = np.random.default_rng(0)
    gains = rng.choice([0, 1e-5, 0.1], (80, 6), p=[0.6, 0.2, 0.2]).repeat(125, axis=0)
    samples = (gains * rng.uniform(-1, 1, gains.shape)).astype(np.float32)
    options = DecodeOptions(0.2, keep_stereo=keep_stereo)
    expected = list(build_stretches([samples], 1000, options))
    assert len({stretch.channel for stretch in expected}) > 4
    for block_count in 7, 300:
        stretches = build_stretches(np.array_split(samples, block_count), 1000, options)
        for actual, expected_stretch in zip(stretches, expected, strict=True):
            np.testing.assert_array_equal(actual.samples, expected_stretch.samples)
            assert actual.channel == expected_stretch.channel
            if keep_stereo:
                np.testing.assert_array_equal(actual.left_right.T, samples[actual.start_sample : actual.end_sample, :2])


@pytest.mark.parametrize("channel_count", range(3, 9))
def test_vorbis_channel_order_matches_ffmpeg(channel_count):
    tones = 0.2 * np.sin(np.arange(4000)[:, None] * 0.005 * np.arange(1, channel_count + 1))
    soundfile.write("surround.ogg", tones, SAMPLE_RATE)
    with av.open("surround.ogg") as container:
        expected = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])
    for index in range(channel_count):
        (stretch,) = read_stretches("surround.ogg", DecodeOptions(1, channel=index + 1))
        np.testing.assert_allclose(stretch.mono[:3000], expected[index, :3000], atol=1e-4)


def remove_downmix_from_receipts():
    for path in Path().rglob("receipt.json"):
        receipt = json.loads(path.read_text())
        del receipt.get("settings", receipt)["downmix"]
        path.write_text(json.dumps(receipt))


def test_outputs_and_models_without_rule_keep_the_mean(model):
    commands = ["predict", "in", "-m", model, "-o", "table.csv"], ["extract", "in", "-o", "store"]
    write_channels("in/mono.wav", NOISE)
    for command in commands:
        run_cli(*command)
    remove_downmix_from_receipts()
    write_channels("in/left.wav", NOISE, SILENCE)
    for options, expected_db in ([], -31.0), (["--force"], -25.0):
        for command in commands:
            run_cli(*command, *options)
        for rows in run_cli("aggregate", "table.csv").rows, run_cli("predict", "store", "-m", model).rows:
            assert get_levels(rows) == {"mono.wav": -25.0, "left.wav": expected_db}

    trained = read_model(find_single_model_file(model))
    config = replace(trained.settings.feature_config, downmix="mean")
    write_model(Path("legacy.npz"), replace(trained, settings=replace(trained.settings, feature_config=config)))
    assert get_levels(run_cli("predict", "in/left.wav", "-m", "legacy.npz").rows) == {"left.wav": -31.0}
    shutil.rmtree("store")
    run_cli("extract", "in", "--like", "legacy.npz", "-o", "store")
    assert open_store("store").feature_config.downmix == "mean"


def test_clipped_is_fraction_of_scored_samples_at_full_scale(model):
    quiet = np.tile(NOISE * 2**15, 2).astype(np.int16)
    loud = np.concatenate([quiet[:SAMPLE_RATE], np.clip(NOISE * 2**19, -(2**15), 2**15 - 1).astype(np.int16)])
    fraction = np.isin(loud[SAMPLE_RATE:], [-(2**15), 2**15 - 1]).mean()
    Path("in").mkdir()
    for name, other_channel in ("one", 0 * quiet), ("two", quiet):
        soundfile.write(f"in/{name}.wav", np.column_stack([loud, other_channel]), SAMPLE_RATE)
    rows = run_cli("predict", "in", "-m", model, "--windows").rows
    assert [float(row["clipped"]) for row in rows] == pytest.approx([0, fraction, 0, fraction / 2], abs=1e-6)
    run_cli("extract", "in", "--like", model, "-o", "store")
    assert run_cli("predict", "store", "-m", model, "--windows").rows == rows
    (row,) = run_cli("predict", "in/two.wav", "-m", model, "--channel", 2).rows
    assert (row["clipped"], row["channel"]) == ("0", "2")
