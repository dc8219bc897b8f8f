"""The binaural views of Han, Park and Lee (2017). Both channels have the same gain and the same dB floor."""

import numpy as np

from asctool.arrays import FloatArray
from asctool.features import mel
from asctool.features.views.base import Signals, View


class LeftRightView(View):
    """The view `lr`: the log-mels of the first two channels."""

    channel_names = ("left", "right")
    needs_stereo = True

    def compute(self, signals: Signals) -> FloatArray:
        return mel.compute_logmel(signals.normalize_peak(signals.left_right), signals.frontend)


class MidSideView(View):
    """The view `ms`: the log-mels of the sum and the difference of the first two channels."""

    channel_names = ("mid", "side")
    needs_stereo = True

    def compute(self, signals: Signals) -> FloatArray:
        left, right = signals.left_right
        return mel.compute_logmel(signals.normalize_peak(np.stack([left + right, left - right])), signals.frontend)
