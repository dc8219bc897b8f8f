"""Batches of stretches that span files."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import assert_same_stores, run_cli, write_scene

import asctool
from asctool.execution import executor, file_task, scheduler
from asctool.extraction import tasks
from asctool.features.feature_config import FeatureConfig
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE
from asctool.files.store.index import open_store
from asctool.inference import predictor


@pytest.fixture(autouse=True)
def _send_all_files_to_one_worker(monkeypatch):
    monkeypatch.setattr(scheduler, "_MIN_GROUP_COUNT", 1)


def test_batches_span_files_and_have_a_limited_size(monkeypatch):
    monkeypatch.setattr(file_task, "_FULL_BATCH_SAMPLE_COUNT", 19 * 2 * SYNTHETIC_SAMPLE_RATE)
    for index, seconds in enumerate([1] * 18 + [5] * 5):
        write_scene(f"in/{index:02}.wav", duration_s=seconds)
    batch_durations = []
    monkeypatch.setattr(
        tasks, "measure_stretches", lambda batch, **_: batch_durations.append([item.end_s for item in batch])
    )
    asctool.extract("in", "store", views=["lr"], stretch_s=5, jobs=1)
    assert batch_durations == [[1] * 16, [1, 1, 5, 5, 5, 5], [5]]


def test_invalid_file_does_not_fail_other_files_in_its_batch(monkeypatch):
    for index in range(5):
        write_scene(f"in/{index}.wav", duration_s=3, recording_index=index)
    # The stereo view rejects this file inside the batch, before the truncation at its end is reported.
    samples, sample_rate = soundfile.read("in/2.wav")
    soundfile.write("in/2.wav", samples[:, 0], sample_rate)
    Path("in/2.wav").write_bytes(Path("in/2.wav").read_bytes()[:-5000])
    command = "extract", "in", "--view", "lr", "--stretch", 1
    errors = run_cli(*command, "-o", "batched", exit_code=3).stderr
    assert errors.count("in/2.wav: skipped: is mono") == 1
    assert open_store("batched").files == [f"in/{index}.wav" for index in (0, 1, 3, 4)]
    monkeypatch.setattr(file_task, "_MAX_BATCH_STRETCH_COUNT", 1)
    assert run_cli(*command, "-o", "unbatched", exit_code=3).stderr == errors.replace("batched", "unbatched")
    assert_same_stores("batched", "unbatched")


def test_cancellation_stops_a_batch_after_the_current_stretch(monkeypatch):
    for index in range(5):
        write_scene(f"in/{index}.wav", duration_s=1)
    processed = []
    compute_features = FeatureConfig.compute_features

    def cancel_after_computing(config, stretch, device, **options):
        processed.append(stretch)
        executor._thread_state.cancel_event.set()
        return compute_features(config, stretch, device, **options)

    monkeypatch.setattr(FeatureConfig, "compute_features", cancel_after_computing)
    for command in ["extract", "in", "-o", "store"], ["predict", "in"]:
        processed.clear()
        run_cli(*command, "--jobs", 2, exit_code=130)
        assert len(processed) == 1


def test_held_out_batches_with_different_models_equal_single_stretches(dataset, store, fold_models, monkeypatch):
    def predict_windows(inputs):
        return asctool.predict(inputs, fold_models, held_out=True, windows=True)

    monkeypatch.setattr(predictor, "_MIN_STORED_BATCH_COUNT", 1)
    batched = [predict_windows(dataset), predict_windows(store)]
    monkeypatch.setattr(file_task, "_MAX_BATCH_STRETCH_COUNT", 1)
    monkeypatch.setattr(predictor, "_MIN_STORED_BATCH_COUNT", 1000)
    assert [predict_windows(dataset), predict_windows(store)] == batched


def test_rows_of_unusual_audio_do_not_depend_on_the_batch(model, monkeypatch):
    noise = np.random.default_rng(0).normal(0, 0.1, 22050)
    ramp = np.arange(len(noise))
    signals = [noise, 0 * noise, noise * (ramp > 15000), 20 * noise, np.sin(ramp / 5) / 2, noise + 0.3, noise[:9000]]
    signals += [np.convolve(noise, np.sinc(np.arange(-80, 81) / 3) * np.hanning(161) / 3, "same"), noise[::-1]]
    Path("in").mkdir()
    for index, signal in enumerate(signals):
        soundfile.write(f"in/{index}.wav", signal.clip(-1, 1), 22050)

    def predict_windows():
        return [asctool.predict("in", name, tagger="builtin", windows=True, jobs=1) for name in ("builtin", model)]

    batched = predict_windows()
    monkeypatch.setattr(file_task, "_MAX_BATCH_STRETCH_COUNT", 1)
    assert predict_windows() == batched
