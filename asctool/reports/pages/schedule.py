"""Infers a recorder's schedule from the times of its recordings, to tell outages from scheduled pauses.

A schedule can have a duty cycle, such as 20 s every hour, and daily recording hours, such as dusk to dawn.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray

DAY_S = 86400
_MINUTES_PER_DAY = 1440
_MIN_PAUSE_S = 2.0  # the times in recorders' file names have a resolution of one second
_RELATIVE_TOLERANCE = 0.05  # of the recordings and pauses of a duty cycle
_MAX_CYCLE_RECORDING_S = 3600 + _MIN_PAUSE_S  # longer recordings are treated as daily hours
_MIN_OUTAGE_FRACTION = 0.75  # of a duty cycle's pause; one missed recording exceeds it, and clock drift does not
_NEIGHBOR_DAY_COUNT = 3  # on each side; few enough to follow a schedule that depends on sunrise
_MIN_VOTE_COUNT = 2
_MIN_EXPLAINED_FRACTION = 0.8  # of the recorded minutes, for daily hours to be accepted
_DAILY_TOLERANCE_S = 600.0


@dataclass(frozen=True)
class DutyCycle:
    """The durations of a recording and of the pause that follows it."""

    recording_s: float
    pause_s: float

    @classmethod
    def infer(cls, starts: FloatArray, ends: FloatArray) -> Self | None:
        """Return the cycle that at least two, and at least half, of the recordings follow, or None."""
        if len(starts) <= _MIN_VOTE_COUNT:
            return None
        cycles_s = np.column_stack([(ends - starts)[:-1], starts[1:] - ends[:-1]])
        # An outage shortens a recording and lengthens a pause.
        cycle = cls(
            float(np.quantile(cycles_s[:, 0], 0.5, method="higher")),
            float(np.quantile(cycles_s[:, 1], 0.5, method="lower")),
        )
        is_regular = np.isclose(cycles_s, [cycle.recording_s, cycle.pause_s], _RELATIVE_TOLERANCE, _MIN_PAUSE_S)
        has_support = is_regular.all(axis=1).sum() >= max(_MIN_VOTE_COUNT, len(cycles_s) / 2)
        return cycle if has_support and cycle.recording_s <= _MAX_CYCLE_RECORDING_S else None


@dataclass(frozen=True)
class _DailyHours:
    """The minutes in which a recorder is scheduled to operate. A day without recordings repeats the previous day."""

    days: IntArray
    """The days with recordings, since 1970."""
    is_scheduled: BoolArray
    """Shape (days, minutes per day)."""

    @classmethod
    def infer(cls, starts: FloatArray, ends: FloatArray) -> Self | None:
        """Let the neighboring days vote on each minute. Return None unless that explains the operating intervals."""
        start_minutes = (starts // 60).astype(int)
        stop_minutes = np.ceil(ends / 60).astype(int)
        active_minutes = np.concatenate(list(map(np.arange, start_minutes, stop_minutes)))
        days = np.unique(active_minutes // _MINUTES_PER_DAY)
        minutes = days[:, None] * _MINUTES_PER_DAY + np.arange(_MINUTES_PER_DAY)
        is_active = np.isin(minutes, active_minutes)
        is_idle = ~is_active & (start_minutes[0] <= minutes) & (minutes < stop_minutes[-1])
        active_votes = _count_neighbor_votes(is_active)
        idle_votes = _count_neighbor_votes(is_idle)
        is_scheduled = (active_votes >= idle_votes) | (idle_votes < _MIN_VOTE_COUNT)
        is_explained = is_scheduled & (active_votes >= _MIN_VOTE_COUNT)
        if is_scheduled.all() or is_explained[is_active].mean() < _MIN_EXPLAINED_FRACTION:
            return None
        return cls(days, is_scheduled)

    def accumulate_seconds(self, times: FloatArray) -> FloatArray:
        """Return the scheduled seconds from the start of the first day until each of `times`."""
        elapsed_s = 60.0 * np.pad(self.is_scheduled.cumsum(axis=1), ((0, 0), (1, 0)))
        totals_before_s = np.append(0, np.cumsum(elapsed_s[:-1, -1] * np.diff(self.days)))
        days, seconds = np.divmod(np.maximum(times, self.days[0] * DAY_S), DAY_S)
        indices = np.searchsorted(self.days, days, "right") - 1
        minutes = (seconds // 60).astype(int)
        return np.asarray(
            totals_before_s[indices]
            + (days - self.days[indices]) * elapsed_s[indices, -1]
            + elapsed_s[indices, minutes]
            + self.is_scheduled[indices, minutes] * (seconds % 60)
        )


def _count_neighbor_votes(votes: BoolArray) -> IntArray:
    """Sum each row of `votes` with its `_NEIGHBOR_DAY_COUNT` neighbors on each side."""
    padded = np.pad(votes, ((_NEIGHBOR_DAY_COUNT, _NEIGHBOR_DAY_COUNT), (0, 0)))
    return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, 2 * _NEIGHBOR_DAY_COUNT + 1, 0).sum(axis=-1))


@dataclass(frozen=True)
class Outage:
    """A time range, in seconds since 1970, in which the schedule has recordings that do not exist."""

    start: float
    end: float
    missing_s: float
    """The duration of those recordings."""


@dataclass(frozen=True)
class Schedule:
    """The inferred schedule of a recorder, and its outages in chronological order."""

    duty_cycle: DutyCycle | None
    has_daily_hours: bool
    outages: list[Outage]

    @classmethod
    def infer(cls, starts: FloatArray, ends: FloatArray, utc_offsets_s: FloatArray) -> Self:
        """Infer the schedule from recorded intervals, which are sorted by `starts` and may overlap.

        Daily hours may follow local time or UTC. The interpretation that leaves less time missing is returned.
        """
        ends = np.maximum.accumulate(ends)
        first_indices = np.flatnonzero(np.append(True, starts[1:] - ends[:-1] >= _MIN_PAUSE_S))
        last_indices = np.append(first_indices[1:], len(starts)) - 1
        bounds = np.column_stack([starts[first_indices], ends[last_indices]])
        local_offsets_s = np.column_stack([utc_offsets_s[first_indices], utc_offsets_s[last_indices]])
        candidates = (cls._infer_in_zone(bounds, offsets_s) for offsets_s in (local_offsets_s, np.zeros_like(bounds)))
        return min(candidates, key=lambda schedule: schedule.missing_s)

    @classmethod
    def _infer_in_zone(cls, bounds: FloatArray, offsets_s: FloatArray) -> Self:
        """Infer the schedule from each recording's start and end in `bounds`, whose UTC offsets are `offsets_s`."""
        starts, ends = bounds.T
        duty_cycle = DutyCycle.infer(starts, ends)
        pause_s = duty_cycle.pause_s if duty_cycle else 0.0
        # A recorder operates during a recording and the scheduled pause after it. Otherwise it is idle.
        idle_s = starts[1:] - ends[:-1] - pause_s
        operating_s = ends - starts + pause_s + np.append(idle_s.clip(max=0), 0)
        recorded_fraction = (ends - starts).sum() / operating_s.sum()
        is_outage = idle_s >= _MIN_PAUSE_S + _MIN_OUTAGE_FRACTION * pause_s

        clock_starts, clock_ends = (bounds + offsets_s + [0, pause_s]).T
        daily_hours = _DailyHours.infer(clock_starts, np.maximum(clock_ends, clock_starts + 1))
        if daily_hours:
            scheduled_s = daily_hours.accumulate_seconds(clock_starts[1:]) - daily_hours.accumulate_seconds(
                clock_ends[:-1]
            )
            tolerance_s = min(_DAILY_TOLERANCE_S, operating_s.sum() / len(daily_hours.days) / 2)
            crosses_daily_pause = scheduled_s < clock_starts[1:] - clock_ends[:-1] - 1
            is_outage &= ~crosses_daily_pause | (scheduled_s >= tolerance_s)
            idle_s = np.where(crosses_daily_pause, scheduled_s, idle_s)
        outages = [
            Outage(float(ends[index]), float(starts[index + 1]), float(idle_s[index] * recorded_fraction))
            for index in np.flatnonzero(is_outage)
        ]
        return cls(duty_cycle, daily_hours is not None, outages)

    @cached_property
    def missing_s(self) -> float:
        """The duration of all scheduled recordings that do not exist."""
        return sum(outage.missing_s for outage in self.outages)
