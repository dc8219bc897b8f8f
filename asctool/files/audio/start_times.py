"""Read the start time of a recording. docs/long-recordings.md describes the precedence of its sources."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from asctool.files.audio.filename_times import parse_filename_time, parse_offset_match, parse_time_match
from asctool.files.audio.headers import Header, read_header
from asctool.files.sources import Source

_TIME = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?:\.(?P<fraction>\d+))?"
_OFFSET = r"(?P<sign>[+-])(?P<hours>1[0-4]|0?\d)(?::?(?P<minutes>[0-5]\d))?"
# More permissive than `datetime.fromisoformat`, because some recorders write an offset as -4:00.
_ISO_8601_PATTERN = re.compile(rf"(?P<year>\d{{4}})-(?P<month>\d\d)-(?P<day>\d\d)[T ]{_TIME} ?(?P<zone>Z|{_OFFSET})?")
# The first firmware version used UTC and omitted the time zone.
_AUDIOMOTH_PATTERN = re.compile(
    rf"Recorded at {_TIME} (?P<day>\d\d)/(?P<month>\d\d)/(?P<year>\d{{4}}) "
    rf"(?P<zone>\(UTC(?:{_OFFSET})?\)|by AudioMoth)"
)
_BWF_PATTERN = re.compile(
    r"(?P<year>\d{4}).(?P<month>\d\d).(?P<day>\d\d)(?P<hour>\d\d).(?P<minute>\d\d).(?P<second>\d\d)"
)
_METER_ZONE_PATTERN = re.compile(rf"Time Zone: UTC(?:{_OFFSET})?")
_NAME_RESOLUTION = timedelta(minutes=1)
_MAX_CLOCK_DIFFERENCE = timedelta(minutes=5)  # time zones differ by at least 15 minutes
_MAX_ZONE_DIFFERENCE = timedelta(days=1)


@dataclass(frozen=True)
class StartTime:
    """The start of a recording."""

    time: datetime | None
    """It is naive unless the file specifies a UTC offset."""
    overrides_header: bool = False
    """Whether `time` is that of the file name, which contradicts the header."""


def read_start_time(source: Source, time_pattern: str | None = None) -> datetime | None:
    """Return the `time` of `resolve_start_time`."""
    return resolve_start_time(source, time_pattern).time


def resolve_start_time(source: Source, time_pattern: str | None = None) -> StartTime:
    """Combine the times in the header and the name of `source`. `time_pattern` is for `parse_filename_time`."""
    name_time = parse_filename_time(source.name, time_pattern)
    if source.is_stream:
        return StartTime(name_time)
    header = read_header(source.path)
    local_time, utc_time = _read_container_times(source) if header.has_creation_time else (None, None)
    local_time = local_time or _parse_wav_time(header)
    if timestamp := _parse_iso_time(header.timestamp):
        return StartTime(_copy_time_zone(timestamp, local_time, name_time))
    # Editors copy the remaining fields to every excerpt of a file, or set them to the time of the export.
    if not (header_time := local_time or utc_time) or not name_time:
        return StartTime(header_time or name_time)
    if local_time and not name_time.tzinfo:
        name_time = name_time.replace(tzinfo=local_time.tzinfo)
    if _is_consistent(header_time, name_time, is_local=local_time is not None):
        return StartTime(_copy_time_zone(header_time, name_time))
    return StartTime(name_time, overrides_header=True)


def _is_consistent(header_time: datetime, name_time: datetime, is_local: bool) -> bool:
    """Return whether `name_time` can be `header_time` without its seconds. If not `is_local`, zones can differ too."""
    if not (header_time.tzinfo and name_time.tzinfo):
        header_time = header_time.replace(tzinfo=name_time.tzinfo)
    difference = header_time - name_time
    if is_local or name_time.tzinfo:
        return timedelta(0) <= difference < _NAME_RESOLUTION
    return abs(difference) <= _MAX_ZONE_DIFFERENCE


def _copy_time_zone(time: datetime, *other_times: datetime | None) -> datetime:
    """Return `time`. If it is naive, copy the zone of the first of `other_times` with nearly the same local time."""
    for other_time in filter(None, other_times):
        if time.tzinfo is None and abs(other_time.replace(tzinfo=None) - time) < _MAX_CLOCK_DIFFERENCE:
            time = time.replace(tzinfo=other_time.tzinfo)
    return time


def _parse_wav_time(header: Header) -> datetime | None:
    """Return the time in the AudioMoth comment, or else the BWF time with the zone that a sound level meter states."""
    if time := _parse_zoned_match(_AUDIOMOTH_PATTERN.match(header.audiomoth_comment)):
        return time
    time = _parse_zoned_match(_BWF_PATTERN.fullmatch(header.bwf_origination))
    if time and (zone_match := _METER_ZONE_PATTERN.search(header.bwf_description)):
        return time.replace(tzinfo=parse_offset_match(zone_match))
    return time


def _parse_zoned_match(match: re.Match[str] | None) -> datetime | None:
    """Return the time in `match`, or None if it is missing or invalid. It is naive unless the group `zone` matched."""
    if not match or not (time := parse_time_match(match)):
        return None
    return time.replace(tzinfo=parse_offset_match(match)) if match.groupdict().get("zone") else time


def _parse_iso_time(text: str) -> datetime | None:
    return _parse_zoned_match(_ISO_8601_PATTERN.fullmatch(text.strip()))


@lru_cache(maxsize=256)  # opening a long file reads its whole index
def _read_container_times(source: Source) -> tuple[datetime | None, datetime | None]:
    """Return the start time in the tags of an MP4 or Matroska container: in the recorder's zone, and in UTC."""
    from asctool.files.audio.ffmpeg import read_tags  # PyAV is slow to import

    tags, duration_s = read_tags(source.path)
    local_time = _parse_iso_time(tags.get("com.apple.quicktime.creationdate", ""))
    time = _parse_iso_time(tags.get("creation_time", "").partition(";")[0])  # the tag can occur twice
    if time is None or time.year <= 1970:  # the device's clock was not set
        return local_time, None
    if "com.android.version" in tags:  # Android stores the time at which the recording ended
        time -= timedelta(seconds=round(duration_s))
    return local_time, time.replace(tzinfo=time.tzinfo or UTC)
