"""Reference implementations that share no code with the package. The benchmarks also use them."""

import librosa
import numpy as np
import scipy.signal


def compute_logmel(signal, sample_rate=44100):
    """Return the log-mel, (frames, bands), of the `papers` front end."""
    mel = librosa.feature.melspectrogram(y=signal, sr=sample_rate, n_fft=2048, hop_length=1024, pad_mode="reflect")
    return librosa.power_to_db(mel, axes=None).T  # all channels have the same dB floor


def separate_by_nmf(signal):
    """Return the harmonic and percussive signals of Park, Shin and Lee (2017), computed in float64."""
    stft_options = {"n_fft": 4096, "hop_length": 1024, "window": "hamming"}
    spectrum = librosa.stft(signal.astype(float), pad_mode="reflect", **stft_options)
    magnitudes = np.abs(spectrum) + 1e-10
    rng = np.random.default_rng(0)
    bases = np.hstack([rng.random((len(magnitudes), 100)), np.ones((len(magnitudes), 100))])
    activations = rng.random((200, magnitudes.shape[1]))

    def mix_adjacent_rows(rows, weight):
        return np.vstack([weight * rows[:-1] + (1 - weight) * rows[1:], rows[-1:]])

    for iteration in range(100):
        activations *= bases.T @ (magnitudes / (bases @ activations)) / bases.sum(axis=0)[:, None]
        if iteration < 70:
            activations[:100] = mix_adjacent_rows(activations[:100].T, 0.7).T
            activations[100:] = np.maximum(mix_adjacent_rows(activations[100:].T, 1.05).T, 1e-8)
        bases *= (magnitudes / (bases @ activations)) @ activations.T / activations.sum(axis=1)
        if iteration < 70:
            bases[:, :100] = np.maximum(mix_adjacent_rows(bases[:, :100], 1.05), 1e-8)
            bases[:, 100:] = mix_adjacent_rows(bases[:, 100:], 0.95)
    phase = np.exp(1j * np.angle(spectrum))
    components = bases[:, :100] @ activations[:100], bases[:, 100:] @ activations[100:]
    return np.array([librosa.istft(component * phase, length=len(signal), **stft_options) for component in components])


def compute_a_weighted_levels(signal, sample_rate):
    """Return the level in dB of each complete 125 ms. 4x oversampling makes the bilinear transform accurate."""
    poles = -2 * np.pi * np.array([20.6, 20.6, 107.7, 737.9, 12194, 12194])
    gain = (2 * np.pi * 12194) ** 2 * 10 ** (2.0 / 20)
    sections = scipy.signal.zpk2sos(*scipy.signal.bilinear_zpk(np.zeros(4), poles, gain, 4 * sample_rate))
    weighted = scipy.signal.sosfilt(sections, scipy.signal.resample_poly(signal, 4, 1))
    blocks = weighted[: len(weighted) // (sample_rate // 2) * (sample_rate // 2)].reshape(-1, sample_rate // 2)
    return 10 * np.log10(np.mean(blocks**2, axis=1))
