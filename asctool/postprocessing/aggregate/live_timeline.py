"""Builds the timeline of a stream incrementally, with a bounded delay and in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import FloatArray, IntArray
from asctool.postprocessing.aggregate.slices import Slices
from asctool.postprocessing.aggregate.timeline import Trellis, list_smoothed_probabilities, merge_segments

_MAX_LAG_PER_SMOOTH = 6
"""A slice is decided at the latest when this many times `smooth_s` seconds have followed its start."""
_TIME_TOLERANCE_S = 1e-6  # the times of slices are rounded to this precision

type Segments = tuple[Slices, IntArray]
"""The results of `merge_segments`."""


class SegmentDecoder(Protocol):
    """Merges the slices of a stream into segments."""

    def append(self, slices: Slices) -> None:
        """Add `slices`, which no later stretch changes."""

    def decode(self, lookahead: Slices) -> Iterator[Segments]:
        """Yield the segments that are now complete, if any. `lookahead` follows the appended slices."""

    def finish(self, last_slices: Slices | None) -> Iterator[Segments]:
        """Yield all remaining segments. `last_slices` follows the appended slices, or is None for an empty stream."""


def iter_live_segments(
    stretches: Iterable[pa.Table], slice_windows: Callable[[pa.Table], Slices], decoder: SegmentDecoder
) -> Iterator[Segments]:
    """Yield the segments that each of `stretches` completes, and then the others, even after `KeyboardInterrupt`.

    Each of `stretches` contains the window rows of one stretch. `slice_windows` converts such rows to slices.
    """
    previous_windows = latest_slices = None
    try:
        for windows in stretches:
            # The final stretch of a stream can overlap the previous one, so the latest slices are provisional.
            if latest_slices and pc.min(windows["start_s"]).as_py() < latest_slices.end_s[-1] - _TIME_TOLERANCE_S:
                windows = pa.concat_tables([previous_windows, windows])
            elif latest_slices:
                decoder.append(latest_slices)
            previous_windows = windows
            latest_slices = slice_windows(windows)
            yield from decoder.decode(latest_slices)
    except KeyboardInterrupt:
        yield from decoder.finish(latest_slices)
        raise
    yield from decoder.finish(latest_slices)


class FixedLagDecoder:
    """Viterbi decoding that decides a slice when all best paths agree on it, or else after the maximum lag."""

    def __init__(self, smooth_s: float) -> None:
        self._smooth_s = smooth_s
        self._undecided: list[Slices] = []
        self._initial_scores: list[FloatArray | float] = [0, 0]
        """The path scores of each smoothed sequence after the last decided slice."""
        self._open_segment: Segments | None = None
        """The decided slices that may belong to the same segment as the next one, merged into one row."""

    def append(self, slices: Slices) -> None:
        """Add `slices` to the undecided ones."""
        self._undecided.append(slices)

    def decode(self, lookahead: Slices) -> Iterator[Segments]:
        """Yield the segments that are now complete, if any. `lookahead` follows the undecided slices."""
        slices = Slices.concatenate([*self._undecided, lookahead])
        trellises = self._build_trellises(slices)
        states = np.column_stack([trellis.backtrack() for trellis in trellises])
        is_ambiguous = np.zeros(len(slices), bool)
        for trellis, best_path in zip(trellises, states.T):
            for final_state in range(len(trellis.path_scores)):
                is_ambiguous |= trellis.backtrack(final_state) != best_path
        is_ambiguous &= slices.end_s[-1] - slices.start_s < _MAX_LAG_PER_SMOOTH * self._smooth_s
        undecided_count = len(slices) - len(lookahead)
        is_ambiguous[undecided_count:] = True
        if decided_count := int(is_ambiguous.argmax()):
            decided = slices[:decided_count]
            segments, states = self._merge_with_open_segment(decided, states[:decided_count])
            self._initial_scores = [trellis.path_scores for trellis in self._build_trellises(decided)]
            self._undecided = [slices[decided_count:undecided_count]]
            self._open_segment = segments[-1:], states[-1:]
            if len(segments) > 1:
                yield segments[:-1], states[:-1]

    def finish(self, last_slices: Slices | None) -> Iterator[Segments]:
        """Yield all remaining segments. `last_slices` follows the undecided slices, or is None for an empty stream."""
        if last_slices:
            slices = Slices.concatenate([*self._undecided, last_slices])
            states = np.column_stack([trellis.backtrack() for trellis in self._build_trellises(slices)])
            yield self._merge_with_open_segment(slices, states)

    def _build_trellises(self, slices: Slices) -> list[Trellis]:
        return [
            Trellis.from_probabilities(probabilities, slices.duration_s, self._smooth_s, initial_scores)
            for probabilities, initial_scores in zip(list_smoothed_probabilities(slices), self._initial_scores)
        ]

    def _merge_with_open_segment(self, slices: Slices, states: IntArray) -> Segments:
        if self._open_segment:
            slices = Slices.concatenate([self._open_segment[0], slices])
            states = np.vstack([self._open_segment[1], states])
        return merge_segments(slices, states)
