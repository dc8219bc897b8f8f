"""Sample rate conversion."""

from collections.abc import Sequence

import numpy as np

from asctool.arrays import FloatArray


def resample(signals: FloatArray, source_rate: int, target_rate: int) -> FloatArray:
    """Resample `signals`, (channels, samples). Very short input is zero-padded so that the result is not empty."""
    if source_rate == target_rate:
        return signals
    import soxr

    if signals.shape[1] * target_rate < source_rate:
        signals = np.pad(signals, [(0, 0), (0, source_rate // target_rate)])
    # One call designs the filter once, which takes as long as resampling 0.6 s. Each channel's result is the same.
    return np.ascontiguousarray(soxr.resample(np.ascontiguousarray(signals).T, source_rate, target_rate, "HQ").T)


class BatchResampler:
    """Resamples `signals` of equal length together, when the first of them is requested at a rate."""

    def __init__(self, signals: Sequence[FloatArray], sample_rate: int) -> None:
        self._signals = signals
        self._sample_rate = sample_rate
        self._signals_by_rate: dict[int, Sequence[FloatArray]] = {sample_rate: signals}

    def resample_signal(self, index: int, sample_rate: int) -> FloatArray:
        """Return the signal `index` at `sample_rate`. The result is cached, and must not be modified."""
        if sample_rate not in self._signals_by_rate:
            rows = self._signals[0][None] if len(self._signals) == 1 else np.array(self._signals)
            self._signals_by_rate[sample_rate] = list(resample(rows, self._sample_rate, sample_rate))
        return self._signals_by_rate[sample_rate][index]
