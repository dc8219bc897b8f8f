"""Place decoded audio at its container's timestamps, by inserting silence where packets are missing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from asctool.arrays import FloatArray

_MAX_JITTER_S = 0.25
# A corrupt timestamp can be years ahead, so the inserted silence is limited relative to the decoded audio.
_BASE_SILENCE_LIMIT_S = 3600
_SILENCE_LIMIT_PER_AUDIO_S = 10
_VALUES_PER_BLOCK = 1 << 20

TimedBlock = tuple[float | None, FloatArray]
"""The timestamp of a block in seconds, if it has one, and its samples, (samples, channels)."""


def iter_silence(sample_count: int, channel_count: int) -> Iterator[FloatArray]:
    """Yield `sample_count` samples of digital silence, in blocks of bounded size."""
    block_length = _VALUES_PER_BLOCK // channel_count
    for remaining_count in range(sample_count, 0, -block_length):
        yield np.zeros((min(remaining_count, block_length), channel_count), np.float32)


@dataclass
class GapFiller:
    """Tracks the position of one audio stream relative to its timestamps."""

    sample_rate: int
    audio_count: int = 0
    """The number of decoded samples so far."""
    silence_count: int = 0
    """The number of inserted samples so far."""
    unfilled_gap: tuple[float, float] | None = None
    """The position and the duration, in seconds, of the first gap that exceeded the limit."""
    _origin_s: float | None = None
    """The timestamp of position 0."""

    @property
    def _position_s(self) -> float:
        return (self.audio_count + self.silence_count) / self.sample_rate

    def measure_jump(self, time_s: float | None, offset: int = 0) -> float:
        """Return by how many seconds `time_s` is later than `offset` samples after the position. Jitter counts as 0."""
        if time_s is None:
            return 0
        origin_s = time_s - self._position_s - offset / self.sample_rate
        if self._origin_s is None:
            self._origin_s = origin_s
        jump_s = origin_s - self._origin_s
        return jump_s if abs(jump_s) > _MAX_JITTER_S else 0

    def fill_gaps(self, frames: Iterable[TimedBlock]) -> Iterator[FloatArray]:
        """Yield the samples of `frames`, with silence for each gap. A backward jump restarts the timestamps."""
        end: list[TimedBlock] = [(None, np.zeros((0, 0), np.float32))]
        for (time_s, frame), (next_time_s, _) in pairwise(chain(frames, end)):
            jump_s = self.measure_jump(time_s)
            # One wrong timestamp is no jump, so most of the offset must persist in the next frame.
            if jump_s and self.measure_jump(next_time_s, len(frame)) / jump_s > 0.5:
                yield from iter_silence(self._apply_jump(jump_s), frame.shape[1])
            self.audio_count += len(frame)
            yield frame

    def _apply_jump(self, jump_s: float) -> int:
        """Advance the position by `jump_s` if it is a gap within the limit. Return the sample count of the silence."""
        sample_count = round(jump_s * self.sample_rate)
        limit = _BASE_SILENCE_LIMIT_S * self.sample_rate + _SILENCE_LIMIT_PER_AUDIO_S * self.audio_count
        if 0 < sample_count <= limit - self.silence_count:
            self.silence_count += sample_count
            return sample_count
        if sample_count > 0:
            self.unfilled_gap = self.unfilled_gap or (self._position_s, jump_s)
        self._origin_s = (self._origin_s or 0) + jump_s
        return 0
