"""Aggregates window rows into clips, segments or periods, for both `predict` and `aggregate`."""

from collections.abc import Iterator

import pyarrow as pa

from asctool.files.tables.periods import PeriodTable
from asctool.postprocessing.aggregate.clip_rows import build_clip_rows
from asctool.postprocessing.aggregate.options import AggregationOptions
from asctool.postprocessing.aggregate.pooled_rows import build_pooled_table, pool_per_model
from asctool.postprocessing.aggregate.survey_rows import build_survey_rows, merge_periods
from asctool.postprocessing.aggregate.timed_rows import build_timeline_rows, iter_live_timeline_rows
from asctool.postprocessing.aggregate.window_tables import WindowTable


class Aggregation(AggregationOptions):
    """Selects the kind of aggregation that its options and a table's rows imply."""

    def apply(self, windows: WindowTable) -> pa.Table:
        """Return a table with one row per clip, segment or period. A survey's `la_counts` contains lists, not text."""
        if (self.timeline or self.every_s) and PeriodTable.matches(windows.column_names):
            rows = merge_periods(self, windows)
        elif self.every_s:
            rows = build_survey_rows(self, windows)
        elif len(totals := pool_per_model(self, windows, self.timeline)) and self.timeline:
            rows = build_timeline_rows(self, totals, windows)
        else:
            rows = build_clip_rows(self, totals, windows)
        return build_pooled_table(self, *rows, windows)

    def iter_live_timeline(self, stretches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Yield the segments of one stream as they are completed. Each of `stretches` has one stretch's window rows."""
        return iter_live_timeline_rows(self, stretches)

    def convert_time_zone(self, windows: pa.Table) -> pa.Table:
        """Return `windows` with `start_time` converted to `timezone`."""
        return self.clock_reader.convert_time_zone(windows)
