"""Harmonic-percussive source separation (HPSS) of the mono downmix."""

import numpy as np

from asctool.arrays import FloatArray
from asctool.device import resolve_device
from asctool.features import mel
from asctool.features.views.base import Signals, View

_KERNEL_SIZE = 31


class NmfHpssView(View):
    """The view `hpss`: separation by constrained NMF, as in Han, Park and Lee (2017)."""

    channel_names = ("harmonic", "percussive")
    is_heavy = True

    def compute(self, signals: Signals) -> FloatArray:
        from asctool.features.views.nmf import separate_by_nmf  # torch is slow to import

        return mel.compute_logmel(separate_by_nmf(signals.mono[0], signals.device), signals.frontend)

    def prepare(self, device: str) -> None:
        resolve_device(device)


class MedianHpssView(View):
    """The view `hpss-median`: a faster separation by median filtering (Fitzgerald, 2010)."""

    channel_names = ("harmonic", "percussive")

    def compute(self, signals: Signals) -> FloatArray:
        components = separate_by_median(mel.compute_magnitudes(signals.mono[0], signals.frontend))
        return mel.convert_magnitudes_to_logmel(components, signals.frontend)


def separate_by_median(magnitudes: FloatArray) -> list[FloatArray]:
    """Split `magnitudes`, (frames, bins), into harmonic and percussive magnitudes with Wiener masks."""
    from asctool.features.views.median import apply_median_filter  # numba is slow to import

    # The small constant gives each component half of the magnitude where both medians are 0.
    powers = [
        np.square(apply_median_filter(magnitudes, *kernel)) + np.float32(1e-30)
        for kernel in ((_KERNEL_SIZE, 1), (1, _KERNEL_SIZE))
    ]
    gain = magnitudes / (powers[0] + powers[1])
    return [gain * power for power in powers]
