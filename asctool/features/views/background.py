"""Background subtraction (Han, Park and Lee, 2017): the mono log-mel minus its sliding median."""

from dataclasses import dataclass

import numpy as np

from asctool.arrays import FloatArray
from asctool.features.views.base import Signals, View


@dataclass(frozen=True)
class BackgroundView(View):
    """The view `bs:FRAMESxBANDS`. For example, `bs:21x11` subtracts the median over 21 frames and 11 bands."""

    kernel_frames: int
    kernel_bands: int

    is_derived = True

    def compute(self, signals: Signals) -> FloatArray:
        return self.derive_from_logmel(signals.mono_logmel)

    def derive_from_logmel(self, logmel: FloatArray) -> FloatArray:
        from asctool.features.views.median import apply_median_filter  # numba is slow to import

        return np.stack(
            [channel - apply_median_filter(channel, self.kernel_frames, self.kernel_bands) for channel in logmel]
        )
