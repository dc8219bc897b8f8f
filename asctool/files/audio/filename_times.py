"""Parse the timestamp in a file name. Ambiguous digit sequences are ignored."""

import re
from datetime import UTC, datetime, timedelta, timezone

from asctool.files.audio.time_patterns import find_pattern_time

_EXTENSION_PATTERN = re.compile(r"\.\d?[A-Za-z][A-Za-z\d]{0,3}$")

_DATE = r"(?<!\d)(?P<year>(?:19|20)\d\d)[-_.]?(?P<month>0[1-9]|1[0-2])[-_.]?(?P<day>[0-3]\d)"
_SHORT_DATE = r"(?P<year>[1-3]\d)(?P<month>\d\d)(?P<day>\d\d)"
_FRACTION = r"(?:[.,](?P<fraction>\d{1,9})(?![A-Ya-z]))?"
_MERIDIEM = r"(?i:[\s_-]?(?P<meridiem>[AP])\.?M(?![A-Z\d])\.?)"
_TIME_WITH_SECONDS = rf"(?P<hour>\d\d)[-_.:h]?(?P<minute>\d\d)[-_.:m]?(?P<second>\d\d){_FRACTION}(?!\d)"
_TIME_WITH_MILLISECONDS = r"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?P<fraction>\d{3})(?!\d)"
_TIME_AFTER_AT = r" at (?P<hour>\d\d?)[-.:](?P<minute>\d\d)[-.:](?P<second>\d\d)(?!\d)"  # WhatsApp and macOS
_TIME_BEFORE_MERIDIEM = rf"(?P<hour>\d)[-_.:](?P<minute>\d\d)[-_.:](?P<second>\d\d)(?={_MERIDIEM})"
# Excludes 00NN, which dictaphones use to number a day's files, and digits before a decimal point, as in coordinates.
_TIME_WITHOUT_SECONDS = r"(?!00\d\d)(?P<hour>\d\d)[-:h]?(?P<minute>\d\d)(?![.,]?\d)"
_TIMESTAMP_PATTERNS = [
    re.compile(rf"{_DATE}(?:[_T$ -]|-birdnet-)?{_TIME_WITH_SECONDS}"),
    re.compile(rf"{_DATE}[_T]{_TIME_WITH_MILLISECONDS}"),
    re.compile(rf"{_DATE}{_TIME_AFTER_AT}"),
    re.compile(rf"{_DATE}[_T -]{_TIME_BEFORE_MERIDIEM}"),
    re.compile(rf"{_DATE}[_T -]{_TIME_WITHOUT_SECONDS}"),
    re.compile(rf"\d{{4}}\.{_SHORT_DATE}{_TIME_WITH_SECONDS}"),  # SoundTrap, after the serial number
    # A two-digit year must start the name, as recorders write it. Elsewhere, the date may be manual and day-first.
    # Seconds are required, because dictaphones write either the time or a counter as four digits.
    re.compile(rf"^{_SHORT_DATE}[_-](?=\d{{6}}){_TIME_WITH_SECONDS}"),
]
_MERIDIEM_PATTERN = re.compile(_MERIDIEM)

_HOURS, _MINUTES = r"(?P<hours>0\d|1[0-4])", r"(?P<minutes>00|30|45)"
_NOT_COORDINATE = r"(?![\dA-Za-z°]|[.,]\d|[+-]\d{3}(?:\d\d)?(?!\d))"  # excludes -27.28 and ISO 6709's -0430+15300
_OFFSET_PATTERNS = [
    re.compile(rf"[_ ]?(?:UTC|GMT)(?P<sign>[+-])(?P<hours>1[0-4]|0?\d)(?:[:_-]?{_MINUTES})?(?![.,]?\d)"),
    re.compile(rf"[_ ]?(?!-00)(?P<sign>[+-]){_HOURS}:?{_MINUTES}{_NOT_COORDINATE}"),
    re.compile(rf"(?P<sign>\+){_HOURS}(?:[_-]{_MINUTES})?{_NOT_COORDINATE}"),  # -01 is usually a take number
]
_UTC_PATTERN = re.compile(r"(?:Z|[_ -]?(?:UTC|GMT))(?![A-Za-z])")

# Early AudioMoths wrote the Unix time in hexadecimal (2016 to 2029 match). It is ambiguous without a letter.
_HEXADECIMAL_PATTERN = re.compile(r"(?=\d*[A-F])((?:5[89A-F]|6[\dA-F])[\dA-F]{6})T?\.(?:WAV|wav)")


def parse_filename_time(name: str, time_pattern: str | None = None) -> datetime | None:
    """Return the time in a name such as `20240501_063000.WAV`, or None. It is naive unless `name` has a UTC offset.

    `time_pattern` has passed `validate_time_pattern`. If it matches, it takes precedence over the built-in schemes.
    """
    return split_at_time(name, time_pattern)[1]


def split_at_time(name: str, time_pattern: str | None = None) -> tuple[str, datetime | None, str]:
    """Split the stem of `name` into (prefix, time, suffix). Without a timestamp, return (stem, None, "").

    Each `/` in `time_pattern` extends the search to one more parent directory.
    """
    base_name = name.rpartition("/")[2]
    if time_pattern:
        text = "/".join(name.split("/")[-1 - time_pattern.count("/") :])
        if pattern_match := find_pattern_time(text, time_pattern):
            pattern_time, start, stop = pattern_match
            return text[:start], pattern_time, _EXTENSION_PATTERN.sub("", text)[stop:]
    if match := _HEXADECIMAL_PATTERN.fullmatch(base_name):
        return "", datetime.fromtimestamp(int(match[1], 16), UTC), ""
    stem = _EXTENSION_PATTERN.sub("", base_name)
    for pattern in _TIMESTAMP_PATTERNS:
        for match in pattern.finditer(stem):
            if time := parse_time_match(match):
                time, suffix = _apply_meridiem(time, stem[match.end() :])
                time = _apply_offset(time, suffix, has_seconds="second" in pattern.groupindex)
                return stem[: match.start("year")], time, suffix
    return stem, None, ""


def parse_time_match(match: re.Match[str]) -> datetime | None:
    """Return the naive time in the groups `year` to `second` and `fraction` of `match`, or None if it is invalid."""
    groups = match.groupdict()
    year = int(groups["year"]) + (2000 if len(groups["year"]) == 2 else 0)
    month, day, hour, minute, second = (
        int(groups.get(key) or 0) for key in ("month", "day", "hour", "minute", "second")
    )
    microsecond = int((groups.get("fraction") or "").ljust(6, "0")[:6])
    try:
        return datetime(year, month, day, hour, minute, second, microsecond) if 1900 < year < 2200 else None
    except ValueError:
        return None


def parse_offset_match(match: re.Match[str]) -> timezone:
    """Return the UTC offset in the groups `sign`, `hours` and `minutes` of `match`, or UTC if they are empty."""
    offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
    return timezone(-offset if match["sign"] == "-" else offset)


def _apply_meridiem(time: datetime, suffix: str) -> tuple[datetime, str]:
    """Apply the AM/PM marker at the start of `suffix` to `time`. Return the time, and `suffix` without the marker."""
    if not (match := _MERIDIEM_PATTERN.match(suffix)):
        return time, suffix
    if time.hour <= 12:
        time = time.replace(hour=time.hour % 12 + (12 if match["meridiem"] in "Pp" else 0))
    return time, suffix[match.end() :]


def _apply_offset(time: datetime, suffix: str, has_seconds: bool) -> datetime:
    """Apply the UTC offset at the start of `suffix` to `time`."""
    if not has_seconds and re.match(r"-\d", suffix):  # 0630-0700 is a time range, not an offset
        return time
    for pattern in _OFFSET_PATTERNS:
        if match := pattern.match(suffix):
            return time.replace(tzinfo=parse_offset_match(match))
    return time.replace(tzinfo=UTC) if _UTC_PATTERN.match(suffix) else time
