"""A-weighted levels, compared with the table of IEC 61672 and with a reference SciPy filter."""

from pathlib import Path

import hypothesis
import numpy as np
import oracles
import pyarrow as pa
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_scene
from hypothesis import strategies as st

import asctool
from asctool.features.a_weighting import SILENCE_LEVEL
from asctool.files.tables.levels import (
    LISTED_BY_PREVIOUS_WINDOW,
    NO_LEVEL,
    build_level_lists,
    format_level_columns,
    parse_level_lists,
)

# The standard's A-weighting at 1000 * 10 ** (n / 10) Hz, from 20 Hz to 16 kHz.
IEC_61672_DB = {-17: -50.5, -15: -39.4, -12: -26.2, -9: -16.1, -6: -8.6, -3: -3.2, 0: 0.0}
IEC_61672_DB |= {3: 1.2, 6: 1.0, 9: -1.1, 10: -2.5, 11: -4.3, 12: -6.6}
LEVEL_COLUMNS = "laeq_db", "la10_db", "la90_db", "lamax_db"


def synthesize_modulated_noise(seconds, rate, seed=0):
    """Return noise whose level varies by 40 dB, plus a 30 Hz tone."""
    rng = np.random.default_rng(seed)
    count = round(seconds * rate)
    gains = 10 ** np.interp(np.arange(count), np.linspace(0, count, 40), rng.uniform(-3, -1, 40))
    return rng.normal(size=count) * gains + 0.05 * np.sin(2 * np.pi * 30 * np.arange(count) / rate)


def get_level_matrix(table):
    return np.array([table[name].to_numpy() for name in LEVEL_COLUMNS]).T


@pytest.mark.parametrize("rate", [44100, 48000])
def test_tone_levels_match_iec_61672(rate, model):
    for step, expected in IEC_61672_DB.items():
        tone = 0.5 * np.cos(2 * np.pi * 1000 * 10 ** (step / 10) * np.arange(5 * rate) / rate)
        row = asctool.predict_array(tone, rate, model).to_pylist()[0]
        assert row["laeq_db"] - row["level_db"] == pytest.approx(expected, abs=0.2), step


@pytest.mark.parametrize(("rate", "seconds"), [(48000, 10), (16000, 7), (96000, 23.5)])
def test_clip_and_period_levels_match_reference_filter(rate, seconds):
    soundfile.write("a.wav", signal := synthesize_modulated_noise(seconds, rate), rate, "FLOAT")
    block_levels = oracles.compute_a_weighted_levels(signal, rate)
    expected = 10 * np.log10(np.mean(10 ** (block_levels / 10))), *np.percentile(block_levels, (90, 10, 100))
    windows = run_cli("predict", "a.wav", "--windows").stdout
    (period,) = run_cli("aggregate", "-", "--every", "1h", "--calibration", 94, stdin=windows).rows
    assert [float(period[name]) - 94 for name in LEVEL_COLUMNS] == pytest.approx(expected, abs=0.3)
    for flags in [], ["--timeline", "--smooth", 1e6]:  # an overlapping last window counts once
        (row,) = run_cli("predict", "a.wav", *flags).rows
        assert float(row["laeq_db"]) == pytest.approx(float(period["laeq_db"]) - 94, abs=0.01)


def test_transient_energy_is_assigned_to_its_period():
    signal = np.random.default_rng(0).normal(0, 1e-3, 5 * 16000)
    signal[16000:17000] *= 300
    soundfile.write("20240501_065957.wav", signal, 16000, "FLOAT")
    before, after = get_level_matrix(
        asctool.aggregate(asctool.predict("20240501_065957.wav", windows=True), every_s="1h")
    )
    assert before[0] > -30 and before[3] > -20
    assert after[0] < -55 and after[3] < -55


def test_levels_are_counted_once_across_models(store, fold_models, model):
    single_model, multiple_models = (
        asctool.aggregate(asctool.predict(store, models, windows=True), every_s=60) for models in (model, fold_models)
    )
    assert single_model["la_counts"] == multiple_models["la_counts"]
    np.testing.assert_allclose(get_level_matrix(single_model), get_level_matrix(multiple_models))


def test_store_and_audio_have_equal_levels(dataset, store, model):
    from_store, from_audio = (asctool.predict(path, model, windows=True) for path in (store, dataset))
    assert from_store.select(["laeq_db", "la_levels"]) == from_audio.select(["laeq_db", "la_levels"])


def build_level_windows(levels_db, start_time):
    """Return a table of 5 s windows for `levels_db` of shape (windows, 40)."""
    starts = 5.0 * np.arange(len(levels_db))
    columns = {
        "file": [f"north/{start_time:%Y%m%d_%H%M%S}.wav"] * len(starts),
        "start_s": starts,
        "end_s": starts + 5,
        "laeq_db": 10 * np.log10(np.mean(10 ** (levels_db / 10), axis=1)),
        "la_levels": [" ".join(f"{level:.1f}" for level in row) for row in levels_db],
        "p_a": np.linspace(0, 1, len(starts)),
        "p_b": np.linspace(1, 0, len(starts)),
    }
    return pa.table(columns)


@hypothesis.given(st.datetimes(), st.integers(0, 99), st.sampled_from([0, 93.57]))
def test_merged_periods_have_same_levels_as_periods_from_windows(start_time, seed, calibration):
    levels_db = np.random.default_rng(seed).normal(-50, 12, (50, 40))
    windows = build_level_windows(levels_db, start_time.replace(year=2024))
    direct = asctool.aggregate(windows, every_s="2min", calibration_db=calibration)
    stepwise = asctool.aggregate(asctool.aggregate(windows, every_s=12, calibration_db=calibration), every_s="2min")
    np.testing.assert_allclose(get_level_matrix(stepwise), get_level_matrix(direct), atol=1e-9)
    assert stepwise["la_counts"] == direct["la_counts"]
    overall_levels = get_level_matrix(asctool.aggregate(direct, every_s="1000w"))[0] - calibration
    assert overall_levels[0] == pytest.approx(10 * np.log10(np.mean(10 ** (levels_db / 10))))
    assert overall_levels[1:] == pytest.approx(np.percentile(levels_db.round(1), (90, 10, 100)), abs=0.006)


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "parquet"])
def test_levels_round_trip_through_each_format(extension, model):
    soundfile.write(
        "20240501_065958.wav", np.append(synthesize_modulated_noise(3.3, 8000), np.zeros(9000)), 8000, "FLOAT"
    )
    expected = asctool.aggregate(asctool.predict("20240501_065958.wav", model, windows=True), every_s="1d")
    run_cli("predict", "20240501_065958.wav", "-m", model, "--windows", "-o", f"windows.{extension}")
    run_cli("aggregate", f"windows.{extension}", "--every", "1h", "-o", f"hours.{extension}")
    day = asctool.aggregate(f"hours.{extension}", every_s="1d")
    np.testing.assert_allclose(get_level_matrix(day), get_level_matrix(expected))
    assert day["la90_db"].to_pylist() == [None]  # a quarter of it is digital silence


def test_missing_levels_are_null_and_malformed_levels_are_rejected(model):
    run_cli(
        "predict",
        write_scene("20240501_060000.wav"),
        write_scene("20240501_060100.wav"),
        "-m",
        model,
        "--windows",
        "-o",
        "w.tsv",
    )
    windows = asctool.predict(sorted(Path().glob("*.wav")), model, windows=True)
    windows_without_levels = windows[:2].drop_columns(["laeq_db", "la_levels"])
    assert np.isnan(get_level_matrix(asctool.aggregate([windows_without_levels, windows[2:]], every_s="1h"))).all()
    assert "la10_db" not in asctool.aggregate(windows_without_levels, every_s="1h").column_names
    Path("damaged.tsv").write_text(Path("w.tsv").read_text().replace(" -", " loud", 1))
    assert "damaged.tsv: column la_levels is malformed" in run_expecting_error(
        "aggregate", "damaged.tsv", "--every", "1h"
    )


def test_level_lists_equal_their_parsed_text():
    levels = [[-4005, -4006, 5, SILENCE_LEVEL], [NO_LEVEL] * 4, [LISTED_BY_PREVIOUS_WINDOW, 4, NO_LEVEL, NO_LEVEL]]
    lists = build_level_lists(np.array(levels, np.int16))
    text = format_level_columns(pa.table({"la_levels": lists}))["la_levels"]
    assert text.to_pylist() == ["-40 -40.1 0.1 -inf", None, "nan 0"]
    assert parse_level_lists(text) == lists


def test_python_api_returns_levels_as_text(model):
    windows = asctool.predict(clip := write_scene("a.wav"), model, windows=True)
    assert windows["la_levels"].type == asctool.aggregate(windows, every_s=60)["la_counts"].type == pa.string()
    assert asctool.predict_array(*soundfile.read(clip), model, windows=True)["la_levels"] == windows["la_levels"]
