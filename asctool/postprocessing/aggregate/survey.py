"""Converts the totals of periods to the rows of a survey, with the seconds of each class and the sound levels."""

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import Column, to_nullable_array, to_string_array
from asctool.files.tables.levels import build_level_counts
from asctool.files.tables.schema import DROPPED_CLASS, PERCENTILE_COLUMNS, SECONDS_PREFIX
from asctool.postprocessing.aggregate.clock import build_time_columns
from asctool.postprocessing.aggregate.period_totals import PeriodTotals
from asctool.postprocessing.aggregate.slices import SILENT, UNCERTAIN, Slices, TimedRows, compute_labels
from asctool.postprocessing.aggregate.tag_totals import build_tag_columns
from asctool.postprocessing.probabilities import normalize_rows

_MIN_DOMINANCE_RATIO = 1.5  # of the top class's seconds to the second class's, for the status `ok`


def build_survey(totals: PeriodTotals, classes: list[str]) -> TimedRows:
    """Return one row per period of `totals`, which must be the result of `PeriodTotals.merge`."""
    periods = totals.periods
    sums = totals.sums
    duration_s = sums["seconds"].sum(axis=1)
    merged = Slices(
        file_index=np.arange(len(periods)),
        start_s=totals.start_s.copy(),
        end_s=totals.end_s.copy(),
        probabilities=normalize_rows(sums["probabilities"]),
        power=sums["power"] / duration_s,
        a_power=sums["a_power"] / duration_s,
        carried=totals.carried,
    )
    site_starts_s: dict[str, float] = {}
    for index, period in enumerate(periods):
        if period.clock:  # a site's `start_s` and `end_s` are relative to its first period
            origin_s = site_starts_s.setdefault(period.file, period.start_s)
            merged.start_s[index], merged.end_s[index] = period.start_s - origin_s, period.end_s - origin_s

    seconds = sums["seconds"].round(6)
    class_seconds = seconds[:, :UNCERTAIN]
    labels = np.where(class_seconds.any(axis=1), class_seconds.argmax(axis=1), compute_labels(merged.probabilities))
    columns = {
        "file": to_string_array([period.file for period in periods]),
        "site": to_string_array([period.site for period in periods]),
        "status": _build_period_status(class_seconds, seconds[:, UNCERTAIN], labels),
        **build_time_columns([period.format_times() for period in periods]),
        "recorded_s": duration_s.round(6),
        "silent_s": seconds[:, SILENT],
        "uncertain_s": seconds[:, UNCERTAIN],
        **{SECONDS_PREFIX + name: values for name, values in zip(classes, class_seconds.T) if name != DROPPED_CLASS},
        **build_tag_columns(totals.tag_sums, sums["a_power"]),
        **_build_level_columns(totals),
        "sources": totals.sources.format(np.array([period.start_s for period in periods])),
    }
    return TimedRows(merged, labels, columns)


def _build_period_status(class_seconds: FloatArray, uncertain_s: FloatArray, labels: IntArray) -> Column:
    """Return `ok` where the top class dominates the second class and exceeds `uncertain_s`."""
    ranked = np.sort(np.column_stack([np.zeros(len(labels)), class_seconds]), axis=1)
    is_dominant = (ranked[:, -1] >= _MIN_DOMINANCE_RATIO * ranked[:, -2]) & (ranked[:, -1] > uncertain_s)
    return to_string_array(np.select([labels == SILENT, is_dominant], ["silent", "ok"], "uncertain"))


def _build_level_columns(totals: PeriodTotals) -> dict[str, Column]:
    """Return the percentile columns and `la_counts`. They are null for a period in which any levels are unknown."""
    period_count = len(totals.periods)
    counts = totals.level_counts.merge_groups(np.where(totals.sums["lacks_levels"] == 0, np.arange(period_count), -1))
    return {
        name: to_nullable_array(counts.compute_percentile(percent, period_count))
        for name, percent in PERCENTILE_COLUMNS.items()
    } | {"la_counts": build_level_counts(period_count, counts.group, counts.level, counts.count)}
