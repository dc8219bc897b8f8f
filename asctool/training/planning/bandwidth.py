"""Selection of the mel bands that all training clips cover, so that a model cannot classify by sample rate."""

import numpy as np

from asctool.arrays import IntArray
from asctool.datasets.confounds import find_confounded_classes, quantize_to_third_octave
from asctool.features.frontend import Frontend
from asctool.features.mel import compute_band_edges_hz
from asctool.training.dataset import Dataset

_PASSBAND_FRACTION = 0.9  # resampling attenuates the spectrum above this fraction of the Nyquist frequency
_MAX_OUTLIER_FRACTION = 0.05
_MIN_CLIP_COUNT_FOR_OUTLIERS = 10
_MIN_BAND_COUNT_RATIO = 1.1  # a clip is an outlier only if excluding it increases the band count by this factor


def select_shared_bands(
    dataset: Dataset, clips: IntArray, frontend: Frontend, max_band_count: int
) -> tuple[int, IntArray]:
    """Return the number of low bands that the training `clips` share, and the narrowband outliers to exclude.

    `max_band_count` is the number of bands that the recipe would use.
    """
    band_counts = _count_usable_bands(dataset, clips, frontend, max_band_count)
    max_outlier_count = (
        max(1, int(_MAX_OUTLIER_FRACTION * len(clips))) if len(clips) >= _MIN_CLIP_COUNT_FOR_OUTLIERS else 0
    )
    is_outlier = _MIN_BAND_COUNT_RATIO * band_counts < np.sort(band_counts)[max_outlier_count]
    labels = dataset.main_labels[clips]
    if (np.bincount(labels, is_outlier) > np.bincount(labels) / 2).any():  # never exclude most of a class
        is_outlier[:] = False
    return int(_count_usable_bands(dataset, clips[~is_outlier], frontend, max_band_count).min()), clips[is_outlier]


def _count_usable_bands(dataset: Dataset, clips: IntArray, frontend: Frontend, max_band_count: int) -> IntArray:
    """Return for each of the `clips` the number of low bands that its sample rate and codec do not affect."""
    sample_rates = dataset.formats.sample_rate[clips]
    if np.isnan(sample_rates).all():
        return np.full(len(clips), max_band_count)
    bandwidths_hz = dataset.formats.bandwidth_hz[clips]
    limits_hz = _PASSBAND_FRACTION * np.fmin(sample_rates, frontend.sample_rate) / 2
    has_cutoff = bandwidths_hz < limits_hz
    if np.nanmin(sample_rates) == np.nanmax(sample_rates) >= frontend.sample_rate:
        limits_hz[:] = np.inf
    # A spectral cutoff comes from a codec or from upsampling. It matters only if all clips have one, or if it predicts
    # a class.
    categories = [
        quantize_to_third_octave(bandwidth_hz) if is_cut_off else 0
        for bandwidth_hz, is_cut_off in zip(bandwidths_hz.tolist(), has_cutoff)
    ]
    if has_cutoff.all() or find_confounded_classes(categories, dataset.main_labels[clips], dataset.recordings[clips]):
        limits_hz = np.where(has_cutoff, _PASSBAND_FRACTION * bandwidths_hz, limits_hz)
    return np.clip(np.searchsorted(compute_band_edges_hz(frontend)[2:], limits_hz, side="right"), 1, max_band_count)
