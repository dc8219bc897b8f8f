"""Pooling of A-weighted sound levels, such that the energies and histograms of intervals add up exactly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import Column
from asctool.features.a_weighting import SILENCE_LEVEL, ALevels, convert_levels_to_power
from asctool.files.tables.levels import LISTED_BY_PREVIOUS_WINDOW

_LEVELS_PER_BATCH = 1 << 18
_LEVEL_BITS = 17
_LEVEL_OFFSET = 1 << (_LEVEL_BITS - 1)  # makes the level in a packed key non-negative


def convert_db_to_power(level_db: FloatArray, silent_mask: BoolArray) -> FloatArray:
    """Convert `level_db` to power. The result is 0 where `silent_mask` is true, and NaN for other unknown levels."""
    return np.where(silent_mask, 0, np.exp(level_db * (np.log(10) / 10)))


def convert_power_to_db(power: FloatArray) -> FloatArray:
    """Convert `power` to dB. A power of 0 becomes NaN."""
    return 10 * np.log10(np.where(power > 0, power, np.nan))


@dataclass(frozen=True)
class WindowSpans:
    """Time spans within windows, as parallel arrays. `start` and `stop` are fractions of the window's duration."""

    window_index: IntArray
    start: FloatArray
    stop: FloatArray

    def take(self, indices: IntArray) -> Self:
        """Return the spans with these indices."""
        return type(self)(self.window_index[indices], self.start[indices], self.stop[indices])

    def _iter_levels(self, level_lists: Column) -> Iterator[tuple[IntArray, ALevels]]:
        """Yield batches of span indices, each with the levels of those spans' windows, of shape (spans, blocks)."""
        lengths = pc.list_value_length(level_lists).fill_null(0).to_numpy()[self.window_index]
        for length in np.unique(lengths[lengths > 0]).tolist():
            indices = np.flatnonzero(lengths == length)
            batch_size = _LEVELS_PER_BATCH // length + 1
            for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
                yield batch, level_lists.take(self.window_index[batch]).flatten().to_numpy().reshape(-1, length)

    def compute_energy(
        self, power: FloatArray, level_lists: Column, overlap_mask: BoolArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each span's energy and the duration that it was measured over, in units of its window's duration.

        The arguments have one row per window. A window in `overlap_mask` overlaps the previous one, and only the time
        after the overlap counts.
        """
        duration = self.stop - self.start
        energy = power[self.window_index] * duration
        needs_levels = np.flatnonzero((duration < 1) | overlap_mask[self.window_index] | np.isnan(energy))
        for batch, levels in self.take(needs_levels)._iter_levels(level_lists):
            spans = self.take(indices := needs_levels[batch])
            edges = np.linspace(0, 1, levels.shape[1] + 1)
            coverage = np.minimum(spans.stop[:, None], edges[1:]) - np.maximum(spans.start[:, None], edges[:-1])
            coverage = np.where(levels == LISTED_BY_PREVIOUS_WINDOW, 0, coverage.clip(0))
            block_power = np.where(levels == LISTED_BY_PREVIOUS_WINDOW, 0, convert_levels_to_power(levels))
            # The block levels are rounded, so they only distribute the window's exact energy over time.
            exact_power = power[spans.window_index]
            rounded_power = block_power.mean(axis=1)
            can_scale = ~overlap_mask[spans.window_index] & (exact_power > 0) & (rounded_power > 0)
            scale = np.divide(exact_power, rounded_power, out=np.ones(len(indices)), where=can_scale)
            energy[indices] = scale * (block_power * coverage).sum(axis=1)
            duration[indices] = coverage.sum(axis=1)
        return energy, duration

    def count_levels(self, level_lists: Column, group_ids: IntArray) -> LevelCounts:
        """Count the levels of the blocks whose midpoints are in the spans. `group_ids` has each span's group."""
        histograms = []
        for batch, levels in self._iter_levels(level_lists):
            midpoints = (np.arange(levels.shape[1]) + 0.5) / levels.shape[1]
            is_inside = (self.start[batch, None] <= midpoints) & (midpoints < self.stop[batch, None])
            is_inside &= levels != LISTED_BY_PREVIOUS_WINDOW
            histograms.append(np.unique(_pack_keys(group_ids[batch, None], levels)[is_inside], return_counts=True))
        return LevelCounts.from_histograms(histograms)


def _pack_keys(group_ids: IntArray, levels: IntArray) -> IntArray:
    """Pack each group and level into one integer that sorts by group and then by level."""
    return (group_ids.astype(np.int64) << _LEVEL_BITS) + _LEVEL_OFFSET + levels


@dataclass(frozen=True)
class LevelCounts:
    """A histogram of 125 ms levels for each group, as parallel arrays sorted by group and level."""

    group: IntArray
    level: IntArray
    """In hundredths of a dB."""
    count: IntArray

    @classmethod
    def from_histograms(cls, histograms: Sequence[tuple[IntArray, IntArray]]) -> Self:
        """Sum `histograms`, each of which is an array of packed keys and an array of counts."""
        empty = np.zeros(0, np.int64)
        keys, counts = map(np.concatenate, zip((empty, empty), *histograms))
        keys, key_indices = np.unique(keys, return_inverse=True)
        group, level = np.divmod(keys, 1 << _LEVEL_BITS)
        return cls(group, level - _LEVEL_OFFSET, np.bincount(key_indices, counts).astype(np.int64))

    @classmethod
    def sum(cls, batches: Sequence[Self]) -> Self:
        """Sum the histograms that `batches` have for each group. Their arrays need not be sorted."""
        return cls.from_histograms([(_pack_keys(batch.group, batch.level), batch.count) for batch in batches])

    def merge_groups(self, new_group_ids: IntArray) -> Self:
        """Sum the histograms into new groups. `new_group_ids` maps each group to its new one, or to -1 to drop it."""
        group_ids = new_group_ids[self.group]
        return self.from_histograms([(_pack_keys(group_ids, self.level)[group_ids >= 0], self.count[group_ids >= 0])])

    def apply_gain(self, gains_db: FloatArray) -> Self:
        """Add each group's gain in `gains_db` to all its levels except silence."""
        shifted = self.level + np.rint(100 * gains_db).astype(np.int64)[self.group]
        return replace(self, level=np.where(self.level == SILENCE_LEVEL, SILENCE_LEVEL, shifted))

    def compute_percentile(self, percent: float, group_count: int) -> FloatArray:
        """Return each group's percentile in dB, as `numpy.percentile` would. It is NaN for no levels or silence."""
        totals = np.bincount(self.group, self.count, group_count)
        ranks = ((totals - 1) * percent / 100)[totals > 0]
        group_offsets = (np.cumsum(totals) - totals)[totals > 0]
        cumulative_counts = np.cumsum(self.count)
        levels_db = np.where(self.level == SILENCE_LEVEL, np.nan, self.level / 100)
        lower, upper = (
            levels_db[np.searchsorted(cumulative_counts, group_offsets + rank, "right")]
            for rank in (np.floor(ranks), np.ceil(ranks))
        )
        result = np.full(group_count, np.nan)
        result[totals > 0] = (lower + (upper - lower) * (ranks % 1)).round(2)
        return result
