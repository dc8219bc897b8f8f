"""The A-weighted level of each scene at each site."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from asctool.arrow_utils import Column, factorize_column
from asctool.postprocessing.aggregate.slices import SILENT, UNCERTAIN, SlicedFiles
from asctool.postprocessing.groups import group_rows
from asctool.postprocessing.sound_levels import LevelCounts, convert_power_to_db

_MAX_LEVEL_DB = 600  # within the range of `LevelCounts`


@dataclass(frozen=True)
class SceneLevel:
    """Statistics of the A-weighted levels of one scene's slices, in dB and weighted by duration."""

    mean_db: float
    """The energy mean."""
    p10_db: float
    """The 10th percentile, rounded to 0.01 dB."""
    p90_db: float
    """The 90th percentile, rounded to 0.01 dB."""


type SceneLevels = dict[str, dict[str | None, SceneLevel]]
"""By site and then by class. The class None is the uncertain time."""


@dataclass(frozen=True)
class _SceneTotal:
    """The A-weighted energy and the duration of slices, and the distribution of their levels."""

    energy: float
    duration_s: float
    level_durations: LevelCounts
    """The microseconds at each level above minus infinity, as the histogram of one group."""

    def __add__(self, other: Self) -> Self:
        level_durations = LevelCounts.sum([self.level_durations, other.level_durations])
        return type(self)(self.energy + other.energy, self.duration_s + other.duration_s, level_durations)

    def compute_level(self) -> SceneLevel:
        histogram = self.level_durations
        limits = np.percentile(histogram.level / 100, (10, 90), weights=histogram.count, method="inverted_cdf")
        return SceneLevel(10 * math.log10(self.energy / self.duration_s), *limits.tolist())


@dataclass(frozen=True)
class SceneLevelTotals:
    """The running totals from which `SceneLevels` are computed. Their size does not depend on the number of slices."""

    _totals: dict[tuple[str, int], _SceneTotal] = field(default_factory=dict)
    """By site, and by class index or `UNCERTAIN`."""

    @classmethod
    def from_slices(cls, files: SlicedFiles, sites: Column) -> Self:
        """Return the totals of the `files` that have a clock and levels. `sites` has each file's site."""
        slices = files.slices
        has_clock = np.array([clock is not None for clock in files.clocks])[slices.file_index]
        rows = np.flatnonzero(has_clock & (files.labels != SILENT) & ~np.isnan(slices.a_power))
        if not len(rows):
            return cls()
        file_site_ids, site_names = factorize_column(sites)
        site_ids = file_site_ids[slices.file_index[rows]]
        labels = files.labels[rows]
        groups, first_rows = group_rows(pa.table({"site": site_ids, "label": labels}), ("site", "label"))
        power = slices.a_power[rows]
        duration_s = slices.duration_s[rows]
        audible = np.flatnonzero(power > 0)
        levels = np.rint(100 * convert_power_to_db(power[audible]).clip(-_MAX_LEVEL_DB, _MAX_LEVEL_DB)).astype(int)
        counts = LevelCounts.sum([LevelCounts(groups.ids[audible], levels, np.rint(1e6 * duration_s[audible]))])
        offsets = np.searchsorted(counts.group, np.arange(groups.count + 1))
        histograms = (
            LevelCounts(np.zeros(stop - start, int), counts.level[start:stop], counts.count[start:stop])
            for start, stop in pairwise(offsets)
        )
        keys = zip(site_names.take(site_ids[first_rows]).to_pylist(), labels[first_rows].tolist())
        totals = map(_SceneTotal, groups.sum(power * duration_s), groups.sum(duration_s), histograms)
        return cls(dict(zip(keys, totals)))

    def update(self, other: Self) -> None:
        """Add the totals of `other`."""
        for key, total in other._totals.items():
            self._totals[key] = self._totals[key] + total if key in self._totals else total

    def compute_levels(self, classes: list[str]) -> SceneLevels:
        """Return the levels. Slices are disjoint, so the means, weighted by seconds, combine to the level of a site."""
        levels: SceneLevels = {}
        for (site, label), total in self._totals.items():
            if total.energy > 0:
                levels.setdefault(site, {})[None if label == UNCERTAIN else classes[label]] = total.compute_level()
        return levels
