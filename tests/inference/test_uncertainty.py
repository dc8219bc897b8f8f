"""Predictions for out-of-distribution audio, and for signals from faulty recorders."""

import os
import pty
import subprocess
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import soxr
from helpers import EXECUTABLE, ROOT, get_probability_matrix, run_cli, write_rows, write_scene

import asctool
from asctool.features.signal_quality import measure_spectra
from asctool.features.synthetic import SCENES, SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.training.learners.novelty import fit_novelty

PARK = synthesize_scene("park", 4, 100)
TIME = np.arange(4 * SYNTHETIC_SAMPLE_RATE) / SYNTHETIC_SAMPLE_RATE
NOISE = np.random.default_rng(0).normal(size=len(TIME))
TEST_SIGNALS = {
    "white noise": 0.1 * NOISE,
    "low tone": 0.5 * np.sin(2 * np.pi * 53 * TIME),
    "high tone": 0.01 * np.sin(2 * np.pi * 4000 * TIME),
    "modulated tone": 0.3 * np.sin(2 * np.pi * 440 * TIME) * np.hanning(len(TIME)),
    "hum": sum(0.1 / n * np.sin(2 * np.pi * 60 * n * TIME) for n in range(1, 9)) + 0.003 * NOISE,
    "sweep": 0.3 * np.sin(2 * np.pi * 20 * 4 / np.log(500) * 500 ** (TIME / 4)),
}


def predict_rows(samples, model, sample_rate=SYNTHETIC_SAMPLE_RATE, **options):
    return asctool.predict_array(samples, sample_rate, model, **options).to_pylist()


@pytest.mark.parametrize("name", TEST_SIGNALS)
def test_synthetic_signals_are_uncertain(model, name):
    (clip,) = predict_rows(TEST_SIGNALS[name], model)
    assert (clip["status"], clip["unfamiliar"], clip["label"] in SCENES) == ("uncertain", 1, True)
    assert {row["status"] for row in predict_rows(TEST_SIGNALS[name], model, windows=True)} == {"uncertain"}


def test_stationary_signal_is_ok_if_a_class_is_stationary():
    for index in range(8):
        write_scene(f"in/park/{index}.wav", "park", 2, index)
        soundfile.write(
            write_scene(f"in/fan/{index}.wav"),
            np.random.default_rng(index).normal(0, 0.1, 2 * SYNTHETIC_SAMPLE_RATE),
            SYNTHETIC_SAMPLE_RATE,
        )
    asctool.extract("in", "store")
    asctool.train("store", "model", recipe="instant", overrides={"unfamiliar_share": 0})
    assert [(row["label"], row["status"]) for row in predict_rows(0.1 * NOISE, "model")] == [("fan", "ok")]


@pytest.mark.parametrize("recipe", ["instant", "gmm2016"])
def test_only_scenes_outside_training_set_are_uncertain(dataset, store, recipe):
    rows = [line.split("\t") for line in (dataset / "meta.txt").read_text().splitlines()]
    write_rows("labels.txt", [row for row in rows if row[1] in ("beach", "bus", "office")], "\t")
    asctool.train(store, "model", labels="labels.txt", recipe=recipe)
    ok_fraction = {
        scene: np.mean(
            [predict_rows(synthesize_scene(scene, 2, 100 + seed), "model")[0]["status"] == "ok" for seed in range(8)]
        )
        for scene in SCENES
    }
    assert np.mean([ok_fraction["beach"], ok_fraction["bus"], ok_fraction["office"]]) >= 0.8
    assert np.mean([ok_fraction["park"], ok_fraction["street"]]) <= 0.2


def test_dc_offset_changes_neither_level_nor_probabilities(model):
    original, shifted = (
        asctool.predict_array(0.01 * PARK + offset, SYNTHETIC_SAMPLE_RATE, model) for offset in (0, 0.03)
    )
    assert shifted["level_db"][0].as_py() == pytest.approx(10 * np.log10(np.var(0.01 * PARK.mean(axis=1))), abs=0.01)
    np.testing.assert_allclose(get_probability_matrix(shifted), get_probability_matrix(original), atol=1e-3)


def test_format_1_model_does_not_remove_dc_offset():
    format_1_model = ROOT / "tests/format1/model"
    original, shifted = (
        asctool.predict_array(0.01 * PARK + offset, SYNTHETIC_SAMPLE_RATE, format_1_model) for offset in (0, 0.03)
    )
    assert np.abs(get_probability_matrix(shifted) - get_probability_matrix(original)).max() > 1e-6
    assert "unfamiliar" not in original.column_names


@pytest.mark.parametrize(
    ("samples", "subtype"),
    [
        (np.full(len(TIME), -12, np.int16), "PCM_16"),
        (np.random.default_rng(0).integers(-1, 2, (len(TIME), 2)).astype(np.int16) + 900, "PCM_16"),
        (np.random.default_rng(0).integers(0, 2, len(TIME)).astype(np.int16) * 256, "PCM_U8"),
        (np.zeros(len(TIME)), "ALAW"),
    ],
    ids=["constant", "one bit", "one bit of eight", "a-law zeros"],
)
def test_constant_or_one_bit_signal_is_silent(model, samples, subtype):
    soundfile.write("dead.wav", samples, SYNTHETIC_SAMPLE_RATE, subtype)
    assert [(row["status"], row["label"]) for row in run_cli("predict", "dead.wav", "-m", model).rows] == [
        ("silent", "")
    ]


def test_quiet_audio_is_classified_and_constant_tail_is_silent(model):
    assert predict_rows(1e-5 * PARK, model)[0]["label"] == "park"
    constant_tail = np.vstack([PARK[: 3 * SYNTHETIC_SAMPLE_RATE], np.full((SYNTHETIC_SAMPLE_RATE, 2), 0.01)])
    assert [row["label"] for row in predict_rows(constant_tail, model, windows=True)] == ["park", "park", "park", None]


def test_channels_in_opposite_phase_do_not_cancel(model):
    mono = PARK.mean(axis=1)
    mono_table = asctool.predict_array(mono, SYNTHETIC_SAMPLE_RATE, model)
    for gain in 1, 0.8:
        opposite = asctool.predict_array(np.column_stack([mono, -gain * mono]), SYNTHETIC_SAMPLE_RATE, model)
        np.testing.assert_allclose(get_probability_matrix(opposite), get_probability_matrix(mono_table), atol=1e-4)
    assert opposite["level_db"][0].as_py() == pytest.approx(
        mono_table["level_db"][0].as_py() + 20 * np.log10(0.9), abs=0.01
    )


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_bandwidth_estimate_is_unchanged_by_upsampling(rate):
    noise = NOISE.astype(np.float32)
    assert measure_spectra([noise], rate)[0].bandwidth_hz == rate / 2
    assert measure_spectra([soxr.resample(noise, rate, 96000)], 96000)[0].bandwidth_hz == pytest.approx(
        rate / 2, rel=0.05, abs=400
    )


def test_low_bandwidth_audio_is_uncertain_and_reported(model):
    low_bandwidth = soxr.resample(PARK, SYNTHETIC_SAMPLE_RATE, 8000)
    soundfile.write("low.wav", low_bandwidth, 8000)
    soundfile.write("upsampled.wav", soxr.resample(low_bandwidth, 8000, 48000), 48000)
    soundfile.write("wideband.wav", PARK, SYNTHETIC_SAMPLE_RATE)
    result = run_cli("predict", ".", "-m", model)
    assert [row["status"] for row in result.rows] == ["uncertain", "uncertain", "ok"]
    assert "2 files (low.wav, upsampled.wav)" in result.stderr
    asctool.extract(".", "store", like=model)
    assert run_cli("predict", "store", "-m", model).stdout == result.stdout


def test_timelines_and_surveys_preserve_status(model):
    soundfile.write(
        "walk.wav",
        np.concatenate([synthesize_scene("park", 20, 100).mean(axis=1), np.tile(0.1 * NOISE, 5)]),
        SYNTHETIC_SAMPLE_RATE,
    )
    windows = asctool.predict("walk.wav", model, windows=True)
    for options in {"timeline": True}, {"every_s": 20}:
        rows = asctool.aggregate(windows, **options).to_pylist()
        assert [(row["end_s"], row["status"]) for row in rows] == [(20, "ok"), (40, "uncertain")]


def test_min_confidence_is_read_from_rows_unless_overridden():
    columns = {"file": ["a", "b", "c"], "p_x": [0.6, 0.9, 0.9], "p_y": [0.4, 0.1, 0.1]}
    windows = pa.table(columns | {"unfamiliar": [0, 0, 1], "min_confidence": [0.75] * 3})
    for combined in asctool.aggregate(windows), asctool.ensemble([windows, pa.table(columns)]):
        assert combined["status"].to_pylist() == ["uncertain", "ok", "uncertain"]
    low_threshold_table = asctool.aggregate(windows, min_confidence=0.5)
    assert (
        low_threshold_table["status"].to_pylist()
        == asctool.aggregate(low_threshold_table)["status"].to_pylist()
        == ["ok", "ok", "uncertain"]
    )
    labels = write_rows("labels.csv", [["file", "label"], ["a", "y"], ["b", "x"], ["c", "x"]])
    result = asctool.evaluate(low_threshold_table, labels).to_pylist()[0]
    assert (result["accuracy"], result["ok_share"], result["ok_accuracy"]) == (2 / 3, 2 / 3, 0.5)


def test_terminal_table_marks_uncertain_rows(model):
    soundfile.write("noise.wav", 0.1 * NOISE, SYNTHETIC_SAMPLE_RATE)
    master_fd, terminal_fd = pty.openpty()
    subprocess.run([EXECUTABLE, "predict", "noise.wav", "-m", model], stdout=terminal_fd, check=True)
    row = os.read(master_fd, 9999).decode().splitlines()[1]
    assert ("? " in row, "uncertain: unfamiliar" in row) == (True, True)


def test_fit_novelty_memory_is_linear_in_class_count():
    row_count = 800
    class_count = 200
    labels = np.arange(row_count) % class_count
    recordings = np.arange(row_count)
    statistics = np.random.default_rng(0).standard_normal((row_count, 64), np.float32)
    tracemalloc.start()
    fit_novelty(statistics, labels, recordings, [recordings < 400, recordings >= 400], np.ones(row_count, bool), 0.05)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100 * row_count * class_count
