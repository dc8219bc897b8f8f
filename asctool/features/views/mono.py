"""The log-mel of the mono downmix."""

from asctool.arrays import FloatArray
from asctool.features.views.base import Signals, View


class MonoView(View):
    """The view `mono`, which is the default."""

    def compute(self, signals: Signals) -> FloatArray:
        return signals.mono_logmel
