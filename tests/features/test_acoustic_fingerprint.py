"""The acoustic fingerprint matches copies, matches nothing else, and does not reveal the audio."""

import io

import numpy as np
import pytest
import soundfile
import soxr

from asctool.features.acoustic_fingerprint import (
    EMPTY_WORD,
    compute_acoustic_fingerprint,
    compute_acoustic_fingerprints,
)
from asctool.features.fingerprint_index import (
    MIN_MATCH_DURATION_S,
    FingerprintIndex,
    find_matching_pairs,
    merge_index_words,
)
from asctool.features.synthetic import SCENES, SYNTHETIC_SAMPLE_RATE, synthesize_scene

TIMES_S = np.arange(5 * SYNTHETIC_SAMPLE_RATE) / SYNTHETIC_SAMPLE_RATE


def compute_fingerprint(samples, sample_rate=SYNTHETIC_SAMPLE_RATE):
    return compute_acoustic_fingerprint(np.asarray(samples, np.float32), sample_rate)


def transcode(samples, sample_rate, file_format, subtype):
    file = io.BytesIO()
    soundfile.write(file, samples, sample_rate, format=file_format, subtype=subtype)
    file.seek(0)
    return soundfile.read(file)[0]


def generate_noise(seed, duration_s=5):
    return np.random.default_rng(seed).normal(size=round(duration_s * SYNTHETIC_SAMPLE_RATE)) / 10


def compute_bit_error_rate(fingerprint, other):
    return np.bitwise_count(fingerprint ^ other)[(fingerprint != EMPTY_WORD) & (other != EMPTY_WORD)].mean() / 32


@pytest.fixture(scope="module")
def recordings():
    return [synthesize_scene(scene, 8, index).mean(axis=1) for index, scene in enumerate([*SCENES] * 2)]


@pytest.mark.parametrize(
    ("sample_rate", "file_format", "subtype"),
    [(16000, "MP3", "MPEG_LAYER_III"), (48000, "OGG", "OPUS"), (8000, "WAV", "ULAW")],
)
def test_encoded_cut_matches_only_its_original(recordings, sample_rate, file_format, subtype):
    index = FingerprintIndex.from_fingerprints(list(map(compute_fingerprint, recordings)))
    rng = np.random.default_rng(0)
    queries = []
    for samples in recordings[:5]:
        cut = samples[rng.integers(3 * SYNTHETIC_SAMPLE_RATE) :][: len(TIMES_S)] * rng.uniform(0.2, 1.2)
        cut = transcode(soxr.resample(cut, SYNTHETIC_SAMPLE_RATE, sample_rate), sample_rate, file_format, subtype)
        queries.append(compute_fingerprint(cut, sample_rate))
    assert index.find_matches(queries).tolist() == [[position, position] for position in range(5)]


def test_overlapping_cuts_match_but_consecutive_cuts_do_not():
    samples = generate_noise(0, 13)
    cuts = [samples[round(start_s * SYNTHETIC_SAMPLE_RATE) :][: len(TIMES_S)] for start_s in (0, 2.917, 7.917)]
    assert find_matching_pairs(list(map(compute_fingerprint, cuts))).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("harmonic_count", [0, 1, 3, 30])
@pytest.mark.parametrize("frequency_hz", [16.7, 50, 59.97, 60, 120, 311])
def test_silence_tones_and_hum_never_match(frequency_hz, harmonic_count):
    orders = np.arange(1, harmonic_count + 1)[:, None]
    hum = (np.sin(2 * np.pi * frequency_hz * orders * TIMES_S + orders**2) / orders).sum(axis=0) / 10
    quantized = np.round(hum * 2**15) / 2**15
    signals = [hum, hum, quantized, quantized, *(hum + generate_noise(seed) / 10 ** (seed % 3) for seed in range(6))]
    assert not len(find_matching_pairs(list(map(compute_fingerprint, signals))))


@pytest.mark.parametrize("sample_rate", [1000, 8000, 44100, 192000])
def test_short_signals_have_empty_fingerprints(sample_rate):
    for sample_count in 0, 1, 200, sample_rate // 3:
        assert not len(compute_fingerprint(np.ones(sample_count), sample_rate))


def test_identical_clip_of_minimum_duration_matches():
    fingerprints = [compute_fingerprint(generate_noise(seed, MIN_MATCH_DURATION_S)) for seed in range(100)]
    assert FingerprintIndex.from_fingerprints(fingerprints).contains(fingerprints).mean() >= 0.9


def test_fingerprint_does_not_depend_on_batch():
    signals = [(generate_noise(seed, 1) * 30**seed).astype(np.float32) for seed in range(6)]
    actual = compute_acoustic_fingerprints(signals, 22050)
    assert list(map(list, actual)) == [list(compute_fingerprint(signal, 22050)) for signal in signals]


def test_merged_index_contains_each_reference_once():
    first, second, third = (compute_fingerprint(generate_noise(seed)) for seed in range(3))
    words = [FingerprintIndex.from_fingerprints(references).words for references in ([first], [second, first])]
    merged_words = merge_index_words(words)
    assert len(merged_words) == len(words[1])
    assert FingerprintIndex(merged_words).contains([first, second, third]).tolist() == [True, True, False]
    assert not len(find_matching_pairs([]))


def test_index_stores_250_bits_per_second():
    words = FingerprintIndex.from_fingerprints([compute_fingerprint(generate_noise(0, 60))]).words
    assert 245 < 8 * words.nbytes / 60 <= 250


def test_fingerprint_reveals_neither_level_nor_spectral_envelope_nor_high_frequencies():
    samples = generate_noise(0)
    fingerprint = compute_fingerprint(samples)
    assert np.array_equal(compute_fingerprint(-samples / 64), fingerprint)

    spectrum = np.fft.rfft(samples)
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / SYNTHETIC_SAMPLE_RATE)
    tilted = np.fft.irfft(spectrum * 10 ** -np.minimum(frequencies_hz / 1000, 2))  # by 20 dB up to 1 kHz
    replaced = np.fft.irfft(np.where(frequencies_hz < 1050, spectrum, np.fft.rfft(generate_noise(1))))
    assert abs(np.corrcoef(replaced, samples)[0, 1]) < 0.15
    assert compute_bit_error_rate(compute_fingerprint(tilted), fingerprint) < 0.03
    assert compute_bit_error_rate(compute_fingerprint(replaced), fingerprint) < 0.01
