"""Waveform augmentation, and the `augment` stage."""

from pathlib import Path

import librosa
import numpy as np
import pytest
import soundfile
import torch
from helpers import assert_same_stores, load_store_features, run_cli, run_expecting_error, write_scene
from scipy import signal
from torchaudio import functional

import asctool
from asctool.features import waveform
from asctool.features.delta import compute_frequency_delta
from asctool.files.model import read_model
from asctool.files.store.index import open_store
from asctool.files.store.shards import ShardReader

TONE = np.sin(2 * np.pi * 1000 * np.arange(32000) / 16000).astype(np.float32)[None]


def measure_pitch_hz(samples):
    return np.abs(np.fft.rfft(samples[0])).argmax() * 16000 / samples.shape[1]


def test_speed_change_alters_duration_and_pitch_shift_preserves_it():
    faster = waveform.apply_speed_change(TONE, 1.25)
    higher = waveform.shift_pitch(TONE, 2)
    assert (faster.shape[1], measure_pitch_hz(faster)) == (25600, 1250)
    assert (higher.shape[1], measure_pitch_hz(higher)) == (32000, pytest.approx(1000 * 2 ** (2 / 12), abs=2))


@pytest.mark.parametrize("rate", [0.5, 0.89, 1.3])
def test_time_stretch_matches_librosa(rate):
    noise = np.random.default_rng(0).normal(size=(2, 30_000))
    noise[:, 10_000:20_000] = 0
    spectra = librosa.stft(noise) + 0  # Adding 0 removes negative zeros, whose angle is pi.
    actual = waveform.apply_time_stretch(spectra.astype(np.complex64).mT, rate)
    assert actual.dtype == np.complex64
    padded_spectra = np.pad(spectra, [(0, 0), (0, 0), (0, 1)])  # Otherwise, librosa extrapolates the last frame.
    expected = librosa.phase_vocoder(padded_spectra, t_out=np.arange(0, spectra.shape[-1], rate))
    np.testing.assert_allclose(actual.mT, expected, atol=2e-3)


@pytest.mark.parametrize("length", [1, 700, 20_000])
@pytest.mark.parametrize("semitones", [-12, 12])
def test_pitch_shift_matches_torchaudio(length, semitones):
    noise = np.random.default_rng(0).normal(size=(3, length)).astype(np.float32)
    noise[:, :1025] *= length < 1025  # torchaudio pads by reflection, and asctool with zeros.
    noise[:, -1025:] *= length < 1025
    actual = waveform.shift_pitch(noise, semitones)
    assert actual.shape == noise.shape
    assert np.isfinite(actual).all()
    if length > 2048:
        expected = functional.pitch_shift(torch.from_numpy(noise).double(), 16000, semitones, n_fft=2048)
        np.testing.assert_allclose(actual[:, :-20], expected[:, :-20], atol=2e-3)  # asctool resamples one extra sample.


def test_add_noise_produces_requested_snr():
    rng = np.random.default_rng(0)
    added_noise = waveform.add_noise(TONE, rng.normal(size=5000).astype(np.float32), 12, rng) - TONE
    assert 10 * np.log10(np.mean(TONE**2) / np.mean(added_noise**2)) == pytest.approx(12, abs=0.01)


def test_convolve_preserves_alignment_and_level():
    response = np.array([0, 0.1, 1, 0.5, -0.2], np.float32)
    expected = signal.convolve(TONE[0], response)[2:-2]
    np.testing.assert_allclose(waveform.convolve(TONE, response)[0], expected * TONE.std() / expected.std(), atol=1e-3)


@pytest.mark.parametrize("layout", ["spread", "stack"])
def test_augment_writes_mwfd_variants(store, layout):
    run_cli("augment", store, "--mwfd", "3,11", "--layout", layout, "-o", "mwfd")
    (name, *_), static = next(iter(load_store_features(store).items()))
    actual = np.concatenate([value for key, value in load_store_features("mwfd").items() if key[0] == name])
    np.testing.assert_allclose(
        actual,
        np.concatenate([static, compute_frequency_delta(static, 3), compute_frequency_delta(static, 11)]),
        atol=1e-4,
    )
    assert "already has MWFD" in run_expecting_error("augment", "mwfd", "--mwfd", 5, "-o", "twice")


def test_augmented_copies_are_deterministic_and_used_only_for_training(dataset, store, monkeypatch):
    write_scene("noise/a.wav", "beach")
    write_scene("noise/b.wav", "street", duration_s=0.5)
    Path("rooms").mkdir()
    soundfile.write(
        "rooms/hall.wav", np.random.default_rng(0).normal(size=900) * np.exp(-np.arange(900) / 99) / 9, 8000
    )
    run_cli(
        "augment",
        store,
        "--speed",
        "0.9",
        "--pitch",
        "-2",
        "--noise",
        "noise",
        "--snr",
        "5",
        "--ir",
        "rooms",
        "--mwfd",
        3,
        "-o",
        "a",
    )
    options = {"speed": [0.9], "pitch": [-2], "noise": "noise", "snr_db": [5], "ir": "rooms", "mwfd": [3]}
    asctool.augment(store, "b", jobs=1, **options)
    assert_same_stores("a", "b")
    assert len({entry.variant for entry in open_store("a").entries}) == 10

    read_entries = set()
    original = ShardReader.read_features
    monkeypatch.setattr("asctool.training.window_tensors._RESIDENT_BYTES", 0)
    monkeypatch.setattr(
        ShardReader,
        "read_features",
        lambda self, entry, *arguments: read_entries.add(entry) or original(self, entry, *arguments),
    )
    asctool.train("a", "model", labels=dataset, fold=1, recipe="instant")
    assert "random:ir/delta3" in {entry.variant for entry in read_entries}
    assert not {entry.file for entry in read_entries} & set(read_model("model/fold1-seed0.npz").held_out)
    assert set(asctool.predict("a", "model", windows=True)["variant"].to_pylist()) == {"static", "delta3"}


def test_augment_reports_clip_whose_audio_changed():
    write_scene("in/a.wav")
    write_scene("in/b.wav", "bus")
    asctool.extract("in", "store")
    write_scene("in/a.wav", "office")
    warnings = []
    assert len(asctool.augment("store", "out", speed=[1.1], on_skip=warnings.append)) == 3
    assert warnings == ["in/a.wav: has no augmented copies: its audio has changed; run `asctool extract` again"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "nothing to add"),
        (["--mwfd", "3,12"], "must be odd"),
        (["--mwfd", "a"], "not a list"),
        (["--speed", "9"], "--speed accepts values from 0.5 to 2, not 9"),
    ],
)
def test_augment_rejects_invalid_options(store, flags, cause):
    assert cause in run_expecting_error("augment", store, *flags, "-o", "out", exit_code=2)
