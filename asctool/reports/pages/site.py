"""The statistics that a report shows for one site."""

from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import get_column_or_nulls
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.schema import PERCENTILE_COLUMNS
from asctool.postprocessing.aggregate.scene_levels import SceneLevel, SceneLevels
from asctool.postprocessing.sound_levels import LevelCounts, convert_db_to_power, convert_power_to_db
from asctool.reports.canvas import SILENT, UNCERTAIN
from asctool.reports.pages.lden import DayPeriods, NoiseIndicators
from asctool.reports.pages.rows import ReportRows
from asctool.reports.pages.schedule import DAY_S, Schedule
from asctool.reports.pages.site_rows import SiteRows, split_by_site

HOUR_S = 3600


@dataclass(frozen=True)
class Site:
    """The rows and the survey periods of one site."""

    name: str
    all_rows: ReportRows
    rows: SiteRows
    periods: PeriodTable
    levels_by_class: dict[str | None, SceneLevel]
    """The class None is the uncertain time."""

    @property
    def time_range(self) -> tuple[float, float]:
        """The start of the first row and the end of the last one, in seconds since 1970."""
        return float(self.rows.start_timestamps[0]), float(self.rows.end_timestamps.max())

    @cached_property
    def zone(self) -> tzinfo | None:
        """The time zone of the first recording, or None if its time has none."""
        clock = self.all_rows.get_file(int(self.rows.indices[0])).clock
        return clock.zone if clock else None

    @cached_property
    def _period_start_times(self) -> list[datetime]:
        times = map(datetime.fromisoformat, self.periods.rows["start_time"].to_pylist())
        return [time.replace(tzinfo=time.tzinfo or UTC) for time in times]

    @cached_property
    def period_starts(self) -> FloatArray:
        """The start of each period, in seconds since 1970."""
        return np.array([time.timestamp() for time in self._period_start_times])

    @cached_property
    def period_lengths_s(self) -> FloatArray:
        return self.periods.read_numbers("end_s") - self.periods.read_numbers("start_s")

    @cached_property
    def period_s(self) -> float:
        """The median length of a period."""
        return float(np.median(self.period_lengths_s))

    @cached_property
    def local_period_starts(self) -> FloatArray:
        """The start of each period on the local clock, in seconds since 1970."""
        return np.array([time.replace(tzinfo=UTC).timestamp() for time in self._period_start_times])

    @property
    def period_hours(self) -> IntArray:
        """The local hour of the day, from 0 to 23, in which each period starts."""
        return _get_hours(self.local_period_starts)

    def find_utc_offsets(self, timestamps: FloatArray) -> FloatArray:
        """Return the UTC offset, in seconds, of the latest period that starts at or before each of `timestamps`."""
        indices = np.searchsorted(self.period_starts, timestamps, "right") - 1
        return np.asarray((self.local_period_starts - self.period_starts)[indices.clip(0)])

    def format_time(self, timestamp: float) -> str:
        """Format `timestamp`, a time within a period or at its end, as a local date and time."""
        local_s = timestamp + self.find_utc_offsets(np.array([timestamp]))[0]
        return f"{datetime.fromtimestamp(round(local_s, 3), UTC):%Y-%m-%d %H:%M:%S}"

    @cached_property
    def zone_names(self) -> list[str]:
        """The distinct time zones of the files. Without a named zone, these are their UTC offsets."""
        clocks = (self.all_rows.files[index].clock for index in self.rows.file_indices)
        return sorted({str(clock.zone) for clock in clocks if clock and clock.zone})

    @property
    def has_local_time(self) -> bool:
        """False if the times are in UTC without the user having chosen that zone, as with most AudioMoth recorders."""
        is_zone_chosen = get_column_or_nulls(self.periods.rows, "timezone").null_count < len(self.periods.rows)
        return is_zone_chosen or self.zone_names != ["UTC"]

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.infer(
            self.rows.start_timestamps, self.rows.end_timestamps, self.find_utc_offsets(self.rows.start_timestamps)
        )

    @cached_property
    def period_coverage(self) -> FloatArray:
        """The recorded fraction of each period's schedule, apart from the outages of `schedule`.

        A survey does not show the outages within a period. Its periods, except the first and the last, are therefore
        compared with the median of those that start at the same time of day.
        """
        coverage = np.ones(len(self.period_starts))
        if self.all_rows.has_periods:
            fractions = self.periods.recorded_s / self.period_lengths_s
            times_of_day = self.local_period_starts % DAY_S
            for time_of_day in np.unique(times_of_day):
                mask = times_of_day == time_of_day
                coverage[mask] = fractions[mask] / np.quantile(fractions[mask], 0.5, method="higher")
            coverage[[0, -1]] = 1
        return coverage.clip(max=1)

    @cached_property
    def _recorded_fraction(self) -> float:
        """The recorded time per second that `schedule` counts. It is below 1 only for a survey's partial periods."""
        return self.recorded_s / float(self.period_lengths_s.sum()) if self.all_rows.has_periods else 1.0

    @property
    def coverage(self) -> float:
        """The fraction of the scheduled recording time that was recorded."""
        scheduled_s = (self.periods.recorded_s / self.period_coverage).sum()
        return float(self.recorded_s / (scheduled_s + self.schedule.missing_s * self._recorded_fraction))

    @property
    def clipped_fraction(self) -> float:
        """The fraction of samples at full scale in the periods that state it, or NaN if none does."""
        clipped = self.periods.read_numbers("clipped")
        is_known = ~np.isnan(clipped)
        if not is_known.any():
            return np.nan
        return float(np.average(clipped[is_known], weights=self.periods.recorded_s[is_known]))

    @cached_property
    def seconds_by_scene(self) -> dict[str, FloatArray]:
        """Each occurring scene's seconds per period, most frequent first, followed by `UNCERTAIN` and `SILENT`."""
        *class_seconds, uncertain_s, silent_s = self.periods.read_seconds(self.all_rows.classes).T
        scenes = sorted(zip(self.all_rows.classes, class_seconds), key=lambda item: -item[1].sum())
        return {
            name: seconds for name, seconds in [*scenes, (UNCERTAIN, uncertain_s), (SILENT, silent_s)] if seconds.any()
        }

    @property
    def recorded_s(self) -> float:
        return float(self.periods.recorded_s.sum())

    @cached_property
    def dominant_scenes(self) -> list[str]:
        """The dominant scene of each period, or `UNCERTAIN` or `SILENT`."""
        is_uncertain = pc.equal(get_column_or_nulls(self.periods.rows, "status"), "uncertain").fill_null(False)
        return list(pc.if_else(is_uncertain, UNCERTAIN, self.periods.rows["label"].fill_null(SILENT)).to_pylist())

    @cached_property
    def _period_power(self) -> FloatArray:
        is_silent = self.periods.read_numbers("silent_s") >= self.periods.recorded_s
        return convert_db_to_power(self.periods.read_numbers("laeq_db"), is_silent)

    @property
    def has_levels(self) -> bool:
        return not np.isnan(self.periods.read_numbers("laeq_db")).all()

    def compute_noise_indicators(self, day_periods: DayPeriods) -> NoiseIndicators:
        """Compute Lden and its components. The site's periods must be hours."""
        hour_starts = np.arange(self.period_starts[0], self.time_range[1], HOUR_S)
        elapsed_s = np.diff(np.append(hour_starts, np.inf).clip(*self.time_range))
        elapsed_s_by_hour = np.bincount(_get_hours(hour_starts + self.find_utc_offsets(hour_starts)), elapsed_s, 24)
        return day_periods.compute_indicators(
            self.period_hours, self._period_power, self.periods.recorded_s, elapsed_s_by_hour
        )

    @cached_property
    def levels(self) -> dict[str, float]:
        """`laeq_db` and the percentile columns over all periods. A value is NaN if any period lacks its levels."""
        recorded_s = self.periods.recorded_s
        lacks_levels = get_column_or_nulls(self.periods.rows, "la_counts").null_count > 0
        counts = LevelCounts(*self.periods.read_level_counts()).merge_groups(
            np.full(len(recorded_s), -1 if lacks_levels else 0)
        )
        return {
            "laeq_db": float(convert_power_to_db(np.average(self._period_power, weights=recorded_s, keepdims=True))[0]),
            **{name: float(counts.compute_percentile(percent, 1)[0]) for name, percent in PERCENTILE_COLUMNS.items()},
        }

    def find_example_rows(self, scene: str) -> IntArray:
        """Return the indices of the rows of the class `scene` that are neither uncertain nor events, sorted by time."""
        indices = self.rows.indices
        indices = indices[self.all_rows.class_index[indices] == self.all_rows.classes.index(scene)]
        return np.setdiff1d(indices[~self.all_rows.is_uncertain[indices]], self.rows.loudest_indices, True)

    @cached_property
    def scene_levels(self) -> dict[str, SceneLevel]:
        """The levels of each scene that has any, in the order of `seconds_by_scene`."""
        levels = {name or UNCERTAIN: level for name, level in self.levels_by_class.items()}
        return {scene: levels[scene] for scene in self.seconds_by_scene if scene in levels}


def _get_hours(local_times_s: FloatArray) -> IntArray:
    """Return the hour of the day of each of `local_times_s`, in seconds since 1970 on the local clock."""
    return np.asarray(local_times_s // HOUR_S % 24, int)


def group_by_site(rows: ReportRows, periods: pa.Table, scene_levels: SceneLevels) -> list[Site]:
    """Split `rows` and `periods` into sites, sorted by name. Files without a clock belong to no site."""
    sites = []
    for name, site_rows in split_by_site(rows).items():
        site_periods = periods.filter(pc.and_(pc.equal(periods["file"], name), periods["start_time"].is_valid()))
        sites.append(Site(name, rows, site_rows, PeriodTable(name, site_periods), scene_levels.get(name, {})))
    return sites
