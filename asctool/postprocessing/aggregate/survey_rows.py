"""Builds the rows of a survey from windows, one group of files at a time, or from shorter periods."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, to_bool_array
from asctool.errors import AsctoolError, format_count, format_truncated_list, logger
from asctool.execution.executor import map_in_parallel
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.spill import create_spill_file
from asctool.postprocessing.aggregate.accumulator import select_key_columns
from asctool.postprocessing.aggregate.calibration import reject_mixed_calibration
from asctool.postprocessing.aggregate.file_groups import FileGroup, GroupedWindows
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.period_slices import select_distinct_periods, split_periods
from asctool.postprocessing.aggregate.period_totals import PeriodTotals
from asctool.postprocessing.aggregate.pooled_rows import PooledRows, build_key_columns, list_models, pool_per_model
from asctool.postprocessing.aggregate.pooling import list_pooled_columns
from asctool.postprocessing.aggregate.scene_levels import SceneLevelTotals
from asctool.postprocessing.aggregate.survey import build_survey
from asctool.postprocessing.aggregate.table_tags import list_timed_tags
from asctool.postprocessing.aggregate.tag_totals import TagFractions
from asctool.postprocessing.aggregate.timed_rows import build_timed_columns, slice_windows
from asctool.postprocessing.aggregate.window_tables import WindowTable, list_pooled_classes
from asctool.postprocessing.groups import group_rows


@dataclass(frozen=True)
class _GroupTotals:
    """The contribution of one `FileGroup` to a survey."""

    periods: PeriodTotals
    calibrations: pa.Table
    """The distinct combinations of `file`, `is_calibrated` and `is_uncalibrated`."""
    scene_levels: SceneLevelTotals | None


def build_survey_rows(options: AggregationOptions, source: WindowTable) -> PooledRows:
    """Return one row per period of the windows, segments or clips of `source`."""
    with create_spill_file() as spill_file:
        windows = GroupedWindows(source, list_pooled_columns(source, for_slicing=True), options, spill_file)
        if originals := windows.originals:
            logger.warning(
                f"Omitted {format_count(len(originals), 'file')} ({format_truncated_list(originals)}) with the same "
                "audio and start time as another file."
            )
        return summarize_grouped_windows(options, windows)


def summarize_grouped_windows(
    options: AggregationOptions, windows: GroupedWindows, scene_levels: SceneLevelTotals | None = None
) -> PooledRows:
    """Return one row per period of `windows`, and add their levels to `scene_levels` if it is passed."""
    sum_group = partial(_sum_group, options, windows.files.sites, scene_levels is not None)
    totals = []
    calibration_tables = []
    for group_totals in map_in_parallel(sum_group, windows.iter_groups()):
        totals.append(group_totals.periods)
        calibration_tables.append(group_totals.calibrations)
        if scene_levels is not None and group_totals.scene_levels:
            scene_levels.update(group_totals.scene_levels)
    files, *masks = pa.concat_tables(calibration_tables).columns
    reject_mixed_calibration(windows.source.name, files, *map(to_bool_array, masks))
    return _build_period_columns(options, totals, windows.variants_by_model, list_pooled_classes(windows.source))


def _sum_group(options: AggregationOptions, sites: Column, with_scene_levels: bool, group: FileGroup) -> _GroupTotals:
    """Sum the windows of `group` by period. `sites` has the site of each file of the table."""
    totals = pool_per_model(options, group, is_timed=True, originals=group.originals)
    tags = list_timed_tags(group, totals, options.tags)
    sliced = slice_windows(options, totals, group.variants_by_model)
    keys = sliced.file_keys
    sites = pc.coalesce(options.get_explicit_sites(keys), sites.take(group.find_file_indices(keys["file"])))
    tag_fractions = TagFractions.from_windows(sliced.slices.slices, tags)
    calibrations = pa.table(
        {"file": totals.keys["file"], "is_calibrated": totals.is_calibrated, "is_uncalibrated": totals.is_uncalibrated}
    )
    return _GroupTotals(
        PeriodTotals.from_slices(sliced.slices, sliced.edges, keys, options.key_names, sites, tag_fractions),
        calibrations.take(group_rows(calibrations, calibrations.column_names)[1]),
        SceneLevelTotals.from_slices(sliced.slices, sites) if with_scene_levels else None,
    )


def merge_periods(options: AggregationOptions, source: WindowTable) -> PooledRows:
    """Merge the period rows of `source` into periods of length `every_s`."""
    if options.every_s is None:
        raise AsctoolError(
            f"{source.name}: contains periods, from which no timeline can be built; use `predict --timeline`"
        )
    if options.window_min_confidence is not None:
        raise AsctoolError(
            f"{source.name}: --min-confidence applies to window rows, but the table contains period rows; "
            "pass the output of `predict --windows`"
        )
    classes = list_pooled_classes(source)
    periods, clocks = select_distinct_periods(PeriodTable(source.name, source.read_all()), classes, options.timezone)
    keys = pa.table(select_key_columns(periods.rows))
    if not options.keep_model and len(pc.unique(keys["model"])) > 1:
        raise AsctoolError(f"{source.name}: contains the periods of several models; add --keep model")
    files, edges = split_periods(periods, clocks, classes, options.every_s, options.calibration_db)
    sites = pc.coalesce(options.get_explicit_sites(keys), keys["file"])
    tag_fractions = TagFractions.from_periods(files.slices, periods, options.tags)
    totals = PeriodTotals.from_slices(files, edges, keys, options.key_names, sites, tag_fractions)
    return _build_period_columns(options, [totals], list_models(keys), classes)


def _build_period_columns(
    options: AggregationOptions, batches: list[PeriodTotals], models: Collection[str | None], classes: list[str]
) -> PooledRows:
    totals = PeriodTotals.merge(batches)
    return build_timed_columns(build_survey(totals, classes), build_key_columns(options, totals.keys, models), classes)
