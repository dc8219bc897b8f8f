"""The totals of a survey's periods. They can be merged, so that a table is summarized a few files at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import Column
from asctool.errors import AsctoolError
from asctool.postprocessing.aggregate.clock import Clock, reject_partly_zoned_site
from asctool.postprocessing.aggregate.slices import SlicedFiles, SortKeys, make_sort_keys
from asctool.postprocessing.aggregate.sources import Sources
from asctool.postprocessing.aggregate.tag_totals import TagFractions
from asctool.postprocessing.carried_columns import CarriedColumns
from asctool.postprocessing.groups import Groups
from asctool.postprocessing.sound_levels import LevelCounts


@dataclass(frozen=True, slots=True)
class Period:
    """The file or site, and the time range, of one survey row."""

    file: str
    """The site if the files have a clock, and otherwise the file."""
    site: str
    other_keys: tuple[Any, ...]
    """The fold and, with `--keep model`, the model."""
    start_s: float
    """Seconds since 1970 if there is a clock, and otherwise from the start of the file."""
    end_s: float
    clock: Clock | None
    """The clock of a file in the period."""

    @property
    def key(self) -> tuple[Any, ...]:
        """The values that all parts of one period have in common."""
        return self.file, self.site, self.other_keys, self.start_s

    def format_times(self) -> tuple[str | None, str | None]:
        """Return the clock times of the start and the end."""
        if not self.clock:
            return None, None
        clock = Clock(0, self.clock.zone)
        return clock.format_time(self.start_s, "auto"), clock.format_time(self.end_s, "auto")


@dataclass(frozen=True)
class PeriodTotals:
    """Parallel arrays with one row per period. Without `merge`, several batches can each have a part of a period."""

    periods: list[Period]
    file_periods: list[Period]
    """The periods according to each file's clock, which must be consistent within a site."""
    keys: pa.Table
    """The keys of each period's first file."""
    start_s: FloatArray
    """The start of the first slice, in seconds from the start of its file."""
    end_s: FloatArray
    sums: dict[str, FloatArray]
    """The time integrals `probabilities`, `power` and `a_power`, the `seconds` by label, and `lacks_levels`."""
    tag_sums: dict[str, FloatArray]
    """See `TagFractions.sum_groups`."""
    carried: CarriedColumns
    mean_weights: dict[str, FloatArray]
    """The seconds in which each averaged column of `carried` is known."""
    level_counts: LevelCounts
    sources: Sources

    @classmethod
    def from_slices(
        cls,
        files: SlicedFiles,
        edges: SortKeys,
        keys: pa.Table,
        key_names: Sequence[str],
        sites: Column,
        tag_fractions: TagFractions,
    ) -> Self:
        """Sum the slices of `files` between `edges`. `keys` and `sites` have one row per file.

        Files of one site share their periods, unless they differ in a column of `key_names` other than `file`.
        """
        file_periods, file_index, slice_periods = _find_file_periods(files, edges, keys.select(key_names), sites)
        period_groups, first_rows = _group_periods(file_periods)
        groups = Groups(period_groups.ids[slice_periods], period_groups.count)
        slices = files.slices
        duration_s = slices.duration_s
        seconds = np.zeros((groups.count, slices.probabilities.shape[1] + 2))
        np.add.at(seconds, (groups.ids, files.labels), duration_s)
        return cls(
            periods=[file_periods[row] for row in first_rows],
            file_periods=file_periods,
            keys=keys.take(file_index[first_rows]),
            start_s=groups.reduce_min(slices.start_s),
            end_s=groups.reduce_max(slices.end_s),
            sums={
                "seconds": seconds,
                "probabilities": groups.sum(np.nan_to_num(slices.probabilities) * duration_s[:, None]),
                "power": groups.sum(slices.power * duration_s),
                "a_power": groups.sum(slices.a_power * duration_s),
                "lacks_levels": groups.sum(files.lacks_levels.astype(float)),
            },
            tag_sums=tag_fractions.sum_groups(slices, groups),
            carried=slices.carried.reduce(groups, duration_s),
            mean_weights=slices.carried.sum_mean_weights(groups, duration_s),
            level_counts=files.count_levels(groups.ids),
            sources=files.list_sources(groups.ids),
        )

    @classmethod
    def merge(cls, batches: Sequence[Self]) -> Self:
        """Return one row per distinct period of `batches`, sorted by file or site and by time."""
        file_periods = list(chain.from_iterable(batch.file_periods for batch in batches))
        _validate_zones(file_periods)
        periods = list(chain.from_iterable(batch.periods for batch in batches))
        groups, first_rows = _group_periods(periods)
        batch_ids = np.split(groups.ids, list(accumulate(len(batch.periods) for batch in batches)))
        mean_weights = _concatenate_arrays([batch.mean_weights for batch in batches])

        def sum_groups(arrays: dict[str, FloatArray]) -> dict[str, FloatArray]:
            return {name: groups.sum(values) for name, values in arrays.items()}

        carried = CarriedColumns.concatenate([batch.carried for batch in batches])
        return cls(
            periods=[periods[row] for row in first_rows],
            file_periods=file_periods,
            keys=pa.concat_tables(batch.keys for batch in batches).take(first_rows),
            start_s=groups.reduce_min(np.concatenate([batch.start_s for batch in batches])),
            end_s=groups.reduce_max(np.concatenate([batch.end_s for batch in batches])),
            sums=sum_groups(_concatenate_arrays([batch.sums for batch in batches])),
            tag_sums=sum_groups(_concatenate_arrays([batch.tag_sums for batch in batches])),
            carried=carried.reduce_with_weights(groups, mean_weights),
            mean_weights=sum_groups(mean_weights),
            level_counts=LevelCounts.sum(
                [
                    replace(batch.level_counts, group=ids[batch.level_counts.group])
                    for batch, ids in zip(batches, batch_ids)
                ]
            ),
            sources=Sources.concatenate([batch.sources.move_to_rows(ids) for batch, ids in zip(batches, batch_ids)]),
        )


def _concatenate_arrays(batches: list[dict[str, FloatArray]]) -> dict[str, FloatArray]:
    """Concatenate the arrays whose names all `batches` have."""
    names = [name for name in batches[0] if all(name in batch for batch in batches)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}


def _find_file_periods(
    files: SlicedFiles, edges: SortKeys, keys: pa.Table, sites: Column
) -> tuple[list[Period], IntArray, IntArray]:
    """Return the periods of each file, the index of each one's file, and each slice's index into them."""
    key_rows = list(zip(sites.to_pylist(), *(column.to_pylist() for column in keys.columns)))
    midpoints = make_sort_keys(files.slices.file_index, (files.slices.start_s + files.slices.end_s) / 2)
    start_edges, slice_periods = np.unique(np.searchsorted(edges, midpoints, "right") - 1, return_inverse=True)
    file_index = edges.real[start_edges].astype(int)
    periods = []
    for index, *bounds_s in zip(
        file_index.tolist(), edges.imag[start_edges].tolist(), edges.imag[start_edges + 1].tolist()
    ):
        clock = files.clocks[index]
        site, file, *other_keys = key_rows[index]
        start_s, end_s = (round(time_s + (clock.start_timestamp if clock else 0), 3) for time_s in bounds_s)
        periods.append(Period(site if clock else file, site, tuple(other_keys), start_s, end_s, clock))
    return periods, file_index, slice_periods


def _group_periods(periods: list[Period]) -> tuple[Groups, IntArray]:
    """Group `periods` by their key, in order of file or site and time. Also return each group's first index."""
    first_row_by_key: dict[tuple[Any, ...], int] = {}
    first_rows = [first_row_by_key.setdefault(period.key, row) for row, period in enumerate(periods)]
    sorted_rows = sorted(first_row_by_key.values(), key=lambda row: (periods[row].file, periods[row].start_s))
    group_ids = np.zeros(len(periods), int)
    group_ids[sorted_rows] = np.arange(len(sorted_rows))
    return Groups(group_ids[first_rows], len(sorted_rows)), np.array(sorted_rows, int)


def _validate_zones(file_periods: list[Period]) -> None:
    """Raise if the files of a site disagree on its periods."""
    ranges_by_site = defaultdict(list)
    for period in file_periods:
        if period.clock:
            ranges_by_site[period.site].append(((period.start_s, period.end_s), period.clock))
    for site, ranges in ranges_by_site.items():
        reject_partly_zoned_site(site, (clock for _, clock in ranges))
        for (bounds_s, clock), (next_bounds_s, next_clock) in pairwise(sorted(ranges, key=lambda item: item[0])):
            if clock.zone != next_clock.zone and bounds_s != next_bounds_s and next_bounds_s[0] < bounds_s[1]:
                raise AsctoolError(
                    f"the site {site} has start times in {clock.zone} and in {next_clock.zone}, whose periods start at "
                    "different times; pass the zone of the periods to --timezone, such as Europe/Helsinki"
                )
