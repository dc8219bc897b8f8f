"""The columns of a survey that contain each tag's seconds, and its fraction of the A-weighted energy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from asctool.arrays import FloatArray
from asctool.arrow_utils import Column, to_nullable_array
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.tags import TAG_ENERGY_PREFIX, TAG_SECONDS_PREFIX
from asctool.postprocessing.aggregate.slices import Slices
from asctool.postprocessing.aggregate.table_tags import compute_presence
from asctool.postprocessing.carried_columns import MEAN_DECIMALS
from asctool.postprocessing.groups import Groups


@dataclass(frozen=True)
class TagFractions:
    """By tag: the fractions of each slice's duration and A-weighted energy that count for it, or NaN if unknown."""

    duration: dict[str, FloatArray]
    energy: dict[str, FloatArray]

    @classmethod
    def from_windows(cls, slices: Slices, tags: Sequence[str]) -> Self:
        """Return the fractions of `slices` of windows, each of which counts entirely or not at all."""
        presence = {tag: compute_presence(slices, tag) for tag in tags}
        return cls(presence, presence)

    @classmethod
    def from_periods(cls, slices: Slices, periods: PeriodTable, tags: Sequence[str]) -> Self:
        """Return the fractions of the `slices` of `periods`. If `tags` is empty, use all tags that have seconds."""
        tags = tags or [
            name.removeprefix(TAG_SECONDS_PREFIX)
            for name in periods.rows.column_names
            if name.startswith(TAG_SECONDS_PREFIX)
        ]
        rows = slices.file_index
        recorded_s = np.bincount(rows, slices.duration_s)[rows]
        return cls(
            {tag: periods.read_numbers(TAG_SECONDS_PREFIX + tag)[rows] / recorded_s for tag in tags},
            {tag: periods.read_numbers(TAG_ENERGY_PREFIX + tag)[rows] for tag in tags},
        )

    def sum_groups(self, slices: Slices, groups: Groups) -> dict[str, FloatArray]:
        """Return the seconds and the A-weighted energy of each tag in each group of `slices`, by column name."""
        duration_s = slices.duration_s
        energy = slices.a_power * duration_s
        return {
            TAG_SECONDS_PREFIX + tag: groups.sum(fractions * duration_s) for tag, fractions in self.duration.items()
        } | {
            TAG_ENERGY_PREFIX + tag: groups.sum(np.where(energy == 0, 0, fractions * energy))
            for tag, fractions in self.energy.items()
        }


def build_tag_columns(tag_sums: Mapping[str, FloatArray], total_energy: FloatArray) -> dict[str, Column]:
    """Return the columns for the results of `sum_groups`. A group without A-weighted energy has no energy fraction."""
    total_energy = np.where(total_energy == 0, np.nan, total_energy)
    return {
        name: to_nullable_array(
            sums.round(6) if name.startswith(TAG_SECONDS_PREFIX) else (sums / total_energy).round(MEAN_DECIMALS)
        )
        for name, sums in tag_sums.items()
    }
