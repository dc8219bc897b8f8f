"""Clock times of rows, and periods that are aligned with the local clock."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray
from asctool.arrow_utils import Column, factorize_column, get_column_or_nulls, to_string_array
from asctool.errors import AsctoolError, UsageError, format_count, format_truncated_list, logger
from asctool.files.audio.filename_times import parse_filename_time

_LOCAL_EPOCH = datetime(1970, 1, 5)  # a Monday, so that weeks start on Mondays
_HOUR_S = 3600
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": _HOUR_S, "d": 24 * _HOUR_S, "w": 7 * 24 * _HOUR_S}
_DURATION_PATTERN = re.compile(
    r"(?P<value>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) *"
    r"(?P<unit>s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?)?"
)
_EDGE_STEP_S = 0.002  # clock times are rounded to 1 ms, so an edge plus this step is inside the next period


def parse_time_zone(name: str | None) -> tzinfo | None:
    """Parse the value of `--timezone`: an IANA name or a UTC offset."""
    if name is None:
        return None
    try:
        return datetime.strptime(name, "%z").tzinfo if name[:1] in "+-" else ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise UsageError(f"--timezone {name!r} is unknown; pass a name like Europe/Helsinki, UTC, or +02:00") from None


@dataclass(frozen=True)
class Clock:
    """Maps the seconds of a file to clock times. Without a `zone`, times count as UTC and are shown without offset."""

    start_timestamp: float
    """The start of the file, in seconds since 1970."""
    zone: tzinfo | None

    @classmethod
    def from_row(
        cls, file: str, start_time: str | None, start_s: float, zone: tzinfo | None, time_pattern: str | None = None
    ) -> Self | None:
        """Create the clock of `file` from one row's `start_time` and `start_s`, or else from its name, if possible.

        A time without an offset is interpreted in `zone`, and a time with an offset is converted to `zone`.
        `time_pattern` also replaces a `start_time` that is only the default reading of the name.
        """
        if not start_time:
            file_start = parse_filename_time(file, time_pattern)
        else:
            file_start = _parse_start_time(file, start_time) - timedelta(seconds=round(start_s, 3))
            if time_pattern:
                default_time, pattern_time = parse_filename_time(file), parse_filename_time(file, time_pattern)
                if file_start.replace(tzinfo=None) == default_time != pattern_time:
                    file_start = pattern_time
        return None if file_start is None else cls.from_datetime(file, file_start, zone)

    @classmethod
    def from_period(cls, site: str, start_time: str, start_s: float, zone: tzinfo | None) -> Self:
        """Create the clock of one period. Unlike in a file, the UTC offset is that of `start_time` itself."""
        clock = cls.from_datetime(site, _parse_start_time(site, start_time), zone)
        return cls(clock.start_timestamp - start_s, clock.zone)

    @classmethod
    def from_datetime(cls, name: str, start: datetime, zone: tzinfo | None) -> Self:
        """Create a clock that starts at `start`. Raise if it is naive, and occurs twice or never in `zone`."""
        if zone and not start.tzinfo:
            start = start.replace(tzinfo=zone)
            _validate_local_time(name, start)
        return cls(start.replace(tzinfo=start.tzinfo or UTC).timestamp(), zone or start.tzinfo)

    def _to_datetime(self, time_s: float) -> datetime:
        return datetime.fromtimestamp(round(self.start_timestamp + time_s, 3), self.zone or UTC)

    def format_time(self, time_s: float, timespec: str = "milliseconds") -> str:
        """Return the ISO 8601 clock time at `time_s` seconds from the start of the file."""
        time = self._to_datetime(time_s)
        return (time if self.zone else time.replace(tzinfo=None)).isoformat(timespec=timespec)

    def find_period(self, time_s: float, every_s: float) -> tuple[float, float]:
        """Return the start and end of the period that contains `time_s`, in seconds from the start of the file."""
        time = self._to_datetime(time_s)
        local_s = (time.replace(tzinfo=None) - _LOCAL_EPOCH).total_seconds()
        edges = [(math.floor(local_s / every_s) + step) * every_s for step in (0, 1)]
        # The hour that repeats when daylight saving time ends is two periods. A day of 23 or 25 hours is one period.
        if every_s <= _HOUR_S:
            start, end = (time.timestamp() + edge - local_s for edge in edges)
        else:
            start, end = (
                (_LOCAL_EPOCH + timedelta(seconds=edge)).replace(tzinfo=time.tzinfo).timestamp() for edge in edges
            )
        return round(start - self.start_timestamp, 3), round(end - self.start_timestamp, 3)


def _parse_start_time(name: str, start_time: str) -> datetime:
    try:
        return datetime.fromisoformat(start_time)
    except ValueError:
        raise AsctoolError(
            f"{name}: its start_time {start_time!r} is not like 2024-05-01T06:30:00; correct it"
        ) from None


def _validate_local_time(name: str, time: datetime) -> None:
    """Raise if a change of the UTC offset of `time`'s zone skips or repeats `time`."""
    later = time.replace(fold=1)
    if time.utcoffset() == later.utcoffset():
        return
    subject = f"{name}: its start time {time:%Y-%m-%d %H:%M:%S}"
    offsets = f"{time:%:z} or {later:%:z}"
    if time.timestamp() > later.timestamp():
        raise AsctoolError(
            f"{subject} does not exist in {time.tzinfo}, so the recorder's clock ignores daylight saving time; "
            f"pass its fixed offset to --timezone: {offsets}"
        )
    raise AsctoolError(
        f"{subject} occurs twice in {time.tzinfo}; if the recorder's clock ignores daylight saving time, pass its "
        f"fixed offset to --timezone ({offsets}), and otherwise append {time:%z} or {later:%z} to the time in the name"
    )


def read_row_zones(rows: pa.Table, timezone: str | None) -> list[tzinfo | None]:
    """Return the zone of each of `rows`: `timezone` if it is set, and otherwise the row's own `timezone`."""
    if timezone:
        return [parse_time_zone(timezone)] * len(rows)
    codes, names = factorize_column(get_column_or_nulls(rows, "timezone"))
    zones = []
    for code, name in enumerate(names.to_pylist()):
        try:
            zones.append(parse_time_zone(name))
        except UsageError:
            file = rows["file"][int(np.argmax(codes == code))]
            raise AsctoolError(f"{file}: its timezone {name!r} is unknown; correct it, or pass --timezone") from None
    return [zones[code] for code in codes.tolist()]


def reject_partly_zoned_site(site: str, clocks: Iterable[Clock | None]) -> None:
    """Raise if only some of the `clocks` of `site` have a zone, because their times cannot be compared."""
    if len({clock.zone is None for clock in clocks if clock}) > 1:
        raise AsctoolError(
            f"the site {site} has start times with and without a time zone; pass the zone of the latter to --timezone"
        )


def parse_period_seconds(duration: float | str) -> float:
    """Parse the value of `--every`: seconds, or a number with a unit, such as `15min`, `1h` or `1d`."""
    if not (match := _DURATION_PATTERN.fullmatch(str(duration).strip().lower())):
        raise UsageError(f"--every {duration!r} is not a duration; pass seconds, or a value like 15min, 1h or 1d")
    return float(match["value"]) * _SECONDS_PER_UNIT[(match["unit"] or "s")[0]]


def compute_period_edges(clock: Clock | None, start_s: float, end_s: float, every_s: float) -> FloatArray:
    """Return the edges of the periods that cover `start_s` to `end_s`. Without a `clock`, periods start at 0 s."""
    if clock is None:
        return np.arange(math.floor(start_s / every_s), math.floor(end_s / every_s) + 2) * every_s
    edges = list(clock.find_period(start_s, every_s))
    while edges[-1] < end_s:
        edges.append(max(clock.find_period(edges[-1] + _EDGE_STEP_S, every_s)[1], edges[-1] + _EDGE_STEP_S))
    return np.array(edges)


def build_time_columns(times: Sequence[tuple[str | None, str | None]]) -> dict[str, Column]:
    """Return the columns `start_time` and `end_time` from each row's pair of clock times."""
    return {
        "start_time": to_string_array([start for start, _ in times]),
        "end_time": to_string_array([end for _, end in times]),
    }


def warn_undated_files(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield `tables`, then log one warning that lists the files without a `start_time`."""
    undated_files: dict[str, None] = {}
    for table in tables:
        undated_files |= dict.fromkeys(
            table["file"].filter(get_column_or_nulls(table, "start_time").is_null()).unique().to_pylist()
        )
        yield table
    if undated_files:
        logger.warning(
            f"No start time was found for {format_count(len(undated_files), 'file')} "
            f"({format_truncated_list(undated_files)}), so times are relative to the start of each file. "
            "For clock times, name the files like 20240501_063000.wav."
        )
