"""Merges each file's slices into smoothed scene segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.postprocessing.aggregate.clock import Clock, build_time_columns
from asctool.postprocessing.aggregate.slices import SILENT, SlicedFiles, Slices, TimedRows, compute_labels
from asctool.postprocessing.groups import Groups

_PROBABILITY_FLOOR = 0.05  # added to each probability, so that no single window can force a transition


@dataclass(frozen=True)
class Trellis:
    """The result of the forward pass of the Viterbi algorithm over consecutive slices. Silent slices are skipped."""

    slice_count: int
    non_silent_rows: IntArray
    best_previous: IntArray
    """The best state before each step."""
    is_transition: BoolArray
    """(steps, states): whether the best path to the state comes from `best_previous`."""
    path_scores: FloatArray
    """The score of the best path to each state after the last step."""

    @classmethod
    def from_probabilities(
        cls, probabilities: FloatArray, duration_s: FloatArray, smooth_s: float, initial_scores: FloatArray | float = 0
    ) -> Self:
        """Run the forward pass, starting with `initial_scores`, the `path_scores` of the preceding slices.

        Leaving a scene and returning to it costs as much as `smooth_s` seconds of probability 1 for the other scene.
        """
        rows = np.flatnonzero(compute_labels(probabilities) != SILENT)
        emissions = np.log(probabilities[rows] + _PROBABILITY_FLOOR) * duration_s[rows, None]
        transition_cost = smooth_s / 2 * np.log((1 + _PROBABILITY_FLOOR) / _PROBABILITY_FLOOR)
        path_scores = np.zeros(emissions.shape[1]) + initial_scores
        best_previous = np.empty(len(emissions), int)
        is_transition = np.empty(emissions.shape, bool)
        for step, emission in enumerate(emissions):
            best_previous[step] = path_scores.argmax()
            transition_score = path_scores[best_previous[step]] - transition_cost
            is_transition[step] = path_scores < transition_score
            path_scores = np.maximum(path_scores, transition_score) + emission
        return cls(len(probabilities), rows, best_previous, is_transition, path_scores)

    def backtrack(self, final_state: int | None = None) -> IntArray:
        """Return each slice's state, or `SILENT`, on the best path that ends in `final_state`, or in any state."""
        states = np.full(self.slice_count, SILENT)
        state = self.path_scores.argmax() if final_state is None else final_state
        for step in reversed(range(len(self.non_silent_rows))):
            states[self.non_silent_rows[step]] = state
            state = self.best_previous[step] if self.is_transition[step, state] else state
        return states


def _smooth_states(probabilities: FloatArray, duration_s: FloatArray, smooth_s: float) -> IntArray:
    """Return the Viterbi path through the non-silent slices of one file."""
    states = compute_labels(probabilities)
    if not smooth_s or len(np.unique(states[states != SILENT])) < 2:
        return states
    return Trellis.from_probabilities(probabilities, duration_s, smooth_s).backtrack()


def list_smoothed_probabilities(slices: Slices) -> list[FloatArray]:
    """Return the probabilities, (slices, states), of the two sequences that are smoothed: scenes and familiarity."""
    unfamiliar = slices.carried.arrays["unfamiliar"]
    return [slices.probabilities, np.column_stack([1 - unfamiliar, unfamiliar])]


def merge_segments(slices: Slices, states: IntArray) -> tuple[Slices, IntArray]:
    """Merge adjacent `slices` of a file whose `states`, (slices, sequences), are equal. Also return their states."""
    is_change = np.diff(states, axis=0).any(axis=1) | (np.diff(slices.file_index) != 0)
    starts_segment = np.append(True, is_change | (slices.start_s[1:] > slices.end_s[:-1]))
    return slices.merge(Groups(np.cumsum(starts_segment) - 1, int(starts_segment.sum()))), states[starts_segment]


def build_segment_rows(segments: Slices, states: IntArray, clocks: Sequence[Clock | None]) -> TimedRows:
    """Return the rows for the results of `merge_segments`. `clocks` has each file's clock."""
    times = [
        (clock.format_time(start_s), clock.format_time(end_s)) if (clock := clocks[file_index]) else (None, None)
        for file_index, start_s, end_s in zip(segments.file_index, segments.start_s, segments.end_s)
    ]
    return TimedRows(segments, states[:, 0], build_time_columns(times))


def build_timeline(files: SlicedFiles, smooth_s: float) -> TimedRows:
    """Return one row per segment. A segment also ends at silence, at a gap, and at a lasting change in familiarity."""
    slices = files.slices
    duration_s = slices.duration_s
    offsets = np.searchsorted(slices.file_index, np.arange(len(files.clocks) + 1))

    def smooth_each_file(values: FloatArray) -> IntArray:
        return np.concatenate(
            [_smooth_states(values[start:stop], duration_s[start:stop], smooth_s) for start, stop in pairwise(offsets)]
        )

    states = np.column_stack(list(map(smooth_each_file, list_smoothed_probabilities(slices))))
    return build_segment_rows(*merge_segments(slices, states), files.clocks)
