"""The table of a survey's sound sources: the duration of each tag, and its fraction of the A-weighted energy."""

import numpy as np

from asctool.arrays import FloatArray
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.tags import TAG_ENERGY_PREFIX, TAG_SECONDS_PREFIX
from asctool.reports.pages.formatting import format_duration, format_fraction
from asctool.reports.pages.page import render_paragraph
from asctool.reports.pages.tables import render_table

_MAX_SOURCE_COUNT = 20


def render_sound_sources(periods: PeriodTable) -> str:
    """Render the totals of the tags that occur in `periods`, longest first, or return "" if there are none."""
    seconds_by_tag = {
        name.removeprefix(TAG_SECONDS_PREFIX): periods.read_numbers(name)
        for name in periods.rows.column_names
        if name.startswith(TAG_SECONDS_PREFIX)
    }
    totals_s = {tag: total_s for tag, seconds in seconds_by_tag.items() if (total_s := float(np.nansum(seconds)))}
    if not totals_s:
        return ""
    tags = sorted(totals_s, key=totals_s.__getitem__, reverse=True)[:_MAX_SOURCE_COUNT]
    energy = periods.recorded_s * 10 ** (periods.read_numbers("laeq_db") / 10)
    rows = [["Source", "Duration", "Fraction of time", "Fraction of energy"]] + [
        [
            tag,
            format_duration(totals_s[tag]),
            format_fraction(_average_known(seconds_by_tag[tag] / periods.recorded_s, periods.recorded_s)),
            format_fraction(_average_known(periods.read_numbers(TAG_ENERGY_PREFIX + tag), energy)),
        ]
        for tag in tags
    ]
    notes = [
        "Sources are a model's predictions. Each counts for the whole duration and A-weighted energy of the windows in "
        "which it is present, including their other sounds, so the fractions can add up to more than 100%."
    ]
    if any(np.isnan(seconds_by_tag[tag]).any() for tag in tags):
        notes.append("Periods that contain untagged audio are excluded.")
    if len(totals_s) > len(tags):
        notes.append(f"The {len(tags)} longest of {len(totals_s)} sources are listed.")
    return render_table(rows) + render_paragraph(" ".join(notes))


def _average_known(values: FloatArray, weights: FloatArray) -> float:
    """Return the weighted mean of the `values` that are known and have a known weight, or NaN if there are none."""
    is_known = ~np.isnan(values) & (weights > 0)
    return float(np.average(values[is_known], weights=weights[is_known])) if is_known.any() else np.nan
