"""Log-mels, views, deltas, windows and stretches, compared with reference implementations."""

import hypothesis
import librosa
import numpy as np
import oracles
import pytest
from hypothesis import strategies as st
from scipy import ndimage

from asctool.features import mel
from asctool.features.delta import compute_frequency_delta, compute_mwfd
from asctool.features.frontend import FRONTENDS, Frontend
from asctool.features.stretch import compute_stretch_bounds
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.features.views.base import Signals
from asctool.features.views.hpss import separate_by_median
from asctool.features.views.median import apply_median_filter
from asctool.features.views.nmf import separate_by_nmf
from asctool.features.views.registry import get_view
from asctool.features.windows import compute_window_starts, compute_window_times, take_windows
from asctool.files.audio.decoding import DecodeOptions, build_stretches

PAPERS = FRONTENDS["papers"]
STEREO = synthesize_scene("street", 2, 1).astype(np.float32)
ALL_VIEWS = ("mono", "lr", "ms", "hpss", "hpss-median", "bs:21x11", "bs:43x1")


def compute_view(name, samples, sample_rate=44100):
    """Return the view `name` of `samples`, (samples, channels), with the `papers` front end."""
    (stretch,) = build_stretches([samples.astype(np.float32)], sample_rate, DecodeOptions(30, keep_stereo=True))
    return get_view(name).compute(Signals(stretch, PAPERS))


def test_papers_frontend_matches_librosa():
    mono = STEREO.mean(axis=1)
    np.testing.assert_allclose(
        compute_view("mono", STEREO)[0], oracles.compute_logmel(mono / np.abs(mono).max()), atol=0.01
    )


def test_resampled_logmel_matches_librosa():
    mono = librosa.resample(STEREO.mean(axis=1), orig_sr=SYNTHETIC_SAMPLE_RATE, target_sr=44100)
    np.testing.assert_allclose(
        compute_view("mono", STEREO, SYNTHETIC_SAMPLE_RATE)[0],
        oracles.compute_logmel(mono / np.abs(mono).max()),
        atol=0.01,
    )


@pytest.mark.parametrize(
    "frontend",
    [
        FRONTENDS["gmm2016"],
        FRONTENDS["mlp2017"],
        Frontend(n_fft=1764, hop_length=882, window="hamming", n_mels=60, mel_scale="htk", mel_norm=None, top_db=None),
        Frontend(
            sample_rate=16000, n_fft=512, win_length=401, hop_length=160, n_mels=64, f_min=50, f_max=7000, power=1
        ),
    ],
)
def test_other_frontends_match_librosa(frontend):
    signal = STEREO[:, 0].copy()
    expected = librosa.feature.melspectrogram(
        y=signal,
        sr=frontend.sample_rate,
        pad_mode="reflect",
        fmin=frontend.f_min,
        fmax=frontend.f_max,
        htk=frontend.mel_scale == "htk",
        norm=frontend.mel_norm,
        **{key: getattr(frontend, key) for key in ("n_fft", "win_length", "hop_length", "window", "n_mels", "power")},
    )
    to_db = librosa.power_to_db if frontend.power == 2 else librosa.amplitude_to_db
    expected = np.log(expected) if frontend.log == "natural" else to_db(expected, top_db=frontend.top_db)
    np.testing.assert_allclose(mel.compute_logmel(signal[None], frontend)[0], expected.T, atol=0.01)


@pytest.mark.parametrize("view", ["lr", "ms"])
def test_stereo_views_use_common_gain_and_db_floor(view):
    left, right = STEREO[:, 0], STEREO[:, 1] * 1e-3
    pair = np.array([left, right] if view == "lr" else [left + right, left - right])
    expected = oracles.compute_logmel(pair / np.abs(pair).max()).transpose(2, 0, 1)
    np.testing.assert_allclose(compute_view(view, np.column_stack([left, right])), expected, atol=0.01)


@pytest.mark.parametrize("samples", [np.zeros((9000, 2)), STEREO[:9000, [0, 0]], STEREO[:9000] * [1, 0], STEREO[:3]])
def test_all_views_are_finite_for_degenerate_audio(samples):
    assert all(np.isfinite(compute_view(view, samples)).all() for view in ALL_VIEWS)


@pytest.mark.parametrize("width", [3, 11, 19])
def test_frequency_delta_matches_regression_formula(width):
    features = np.random.default_rng(0).normal(size=(4, 30)).astype(np.float32)
    offsets = range(1, width // 2 + 1)
    expected = [
        [
            sum(offset * (row[min(band + offset, 29)] - row[max(band - offset, 0)]) for offset in offsets)
            / (2 * sum(offset * offset for offset in offsets))
            for band in range(30)
        ]
        for row in features
    ]
    np.testing.assert_allclose(compute_frequency_delta(features, width), expected, atol=1e-5)


def test_mwfd_spread_returns_variants_and_stack_concatenates_channels():
    features = compute_view("mono", STEREO)
    spread = compute_mwfd(features, (3, 11, 19), "spread")
    assert list(spread) == ["static", "delta3", "delta11", "delta19"]
    np.testing.assert_array_equal(
        compute_mwfd(features, (3, 11, 19), "stack")["stack"], np.concatenate(list(spread.values()))
    )


@hypothesis.given(st.integers(12, 70), st.integers(12, 70), st.integers(1, 22), st.integers(1, 12), st.booleans())
def test_median_filter_matches_scipy(rows, columns, height, width, with_ties):
    matrix = np.random.default_rng(rows).normal(0, 3, (rows, columns)).astype(np.float32)
    matrix = matrix.round() if with_ties else matrix
    np.testing.assert_array_equal(
        apply_median_filter(matrix, height, width), ndimage.median_filter(matrix, (height, width))
    )


@pytest.mark.parametrize("frames", [21, 43, 87])
@pytest.mark.parametrize("bands", [1, 11])
def test_background_subtraction_matches_scipy(frames, bands):
    samples = np.tile(STEREO, (2, 1))
    mono = compute_view("mono", samples)[0]
    np.testing.assert_array_equal(
        compute_view(f"bs:{frames}x{bands}", samples)[0], mono - ndimage.median_filter(mono, (frames, bands))
    )


def test_median_hpss_matches_librosa():
    magnitudes = mel.compute_magnitudes(STEREO[:, 0].copy(), PAPERS)
    for actual, expected in zip(separate_by_median(magnitudes), librosa.decompose.hpss(magnitudes.T)):
        np.testing.assert_allclose(actual, expected.T, rtol=1e-4, atol=1e-7)


def test_nmf_matches_reference_and_separates_tone_from_clicks():
    tone = 0.2 * np.sin(2 * np.pi * 880 * np.arange(88200) / 44100)
    clicks = np.zeros(88200)
    clicks[5000::15000] = 20
    signal = (tone + clicks).astype(np.float32)
    actual = separate_by_nmf(signal)
    expected = oracles.separate_by_nmf(signal)
    assert (np.linalg.norm(actual - expected, axis=1) < 0.01 * np.linalg.norm(expected, axis=1)).all()
    similarity = np.corrcoef([*actual, tone, clicks])[:2, 2:]
    assert similarity[0, 0] > 0.9 > 0.3 > similarity[0, 1]
    assert similarity[1, 1] > 0.9 > 0.3 > similarity[1, 0]


@pytest.mark.parametrize(
    ("frames", "starts"), [(1, [0]), (43, [0]), (45, [0]), (46, [0, 3]), (88, [0, 43]), (100, [0, 43, 57])]
)
def test_window_starts_aligns_last_window_to_end(frames, starts):
    assert compute_window_starts(frames, 43).tolist() == starts
    assert compute_window_times(np.array(starts), 43, 43.0, frames / 43)[1][-1] == frames / 43


def test_take_windows_tiles_short_clip():
    assert take_windows(np.arange(3.0).reshape(1, 3, 1), np.array([0]), 7).ravel().tolist() == [0, 1, 2, 0, 1, 2, 0]


@hypothesis.given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(1, 25))
def test_build_stretches_matches_stretch_bounds_for_any_block_sizes(block_sizes, stretch_length):
    samples = np.arange(sum(block_sizes), dtype=np.float32)[None]
    blocks = np.split(samples.T, np.cumsum(block_sizes)[:-1])
    stretches = list(build_stretches(blocks, 1, DecodeOptions(stretch_length)))
    assert [(stretch.start_s, stretch.end_s) for stretch in stretches] == compute_stretch_bounds(
        sum(block_sizes), stretch_length
    )
    np.testing.assert_array_equal(np.hstack([stretch.samples for stretch in stretches]), samples)
