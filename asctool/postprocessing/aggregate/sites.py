"""Infers each file's site (one recorder at one location) from its path and time. docs/surveys.md has the rules."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from asctool.errors import format_count, format_truncated_list, logger
from asctool.files.audio.filename_times import split_at_time
from asctool.postprocessing.aggregate.clock import Clock, reject_partly_zoned_site

_SEPARATORS = "_-.$ "
_YEAR = r"(?:19|20)\d\d"
_MONTH = r"(?:0[1-9]|1[0-2]|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
_DAY = r"(?:0[1-9]|[12]\d|3[01])"
_DATE_PATTERN = re.compile(
    rf"(?<!\d)(?:{_YEAR}[-_. /]?{_MONTH}[-_. /]?{_DAY}(?:[-_T ]?\d\d(?:[-_.:]?\d\d){{1,2}})?"
    rf"|{_DAY}[-_. ]?{_MONTH}[-_. ]?{_YEAR}|{_MONTH}[-_. ]?{_DAY}[-_. ]?{_YEAR}|{_YEAR}[-_./]{_MONTH}"
    r"|(?<![a-z])(?:day|night|week)[-_ ]?\d+)(?!\d)",
    re.IGNORECASE,
)
_SHORT_DATE_FORMATS = "%y%m%d", "%y-%m-%d", "%m-%d", "%m_%d", "%m%d", "%Y%m", "%Y"
_TRAILING_NUMBER_PATTERN = re.compile(r"(.*?)(?:\d+|\d(?:\D?\d){7,13})")
"""Matches a counter, or a date and time of 8 to 14 digits in a scheme that only `--time-pattern` can read."""
_IGNORED_SUFFIX_PATTERN = re.compile(r"(?i:\b[ap]m\b|utc|gmt)|^[ZT](?![A-Za-z])|[^\w]|[\d_]")
_MIN_COUNTER_FILES = 3
_MAX_OVERLAP_S = 60.0  # file names may have a resolution of one minute


@dataclass(frozen=True)
class TimedFile:
    """A file, its clock, and the time range that a table's rows cover."""

    name: str
    clock: Clock | None
    start_s: float
    end_s: float


def infer_sites(files: list[TimedFile], time_pattern: str | None) -> dict[str, str]:
    """Return each file's site: its directory without dates, plus its recorder if the directory has several."""
    files_by_directory: dict[str, list[TimedFile]] = {}
    for file in {file.name: file for file in files}.values():
        files_by_directory.setdefault(_get_undated_directory(file.name, file.clock), []).append(file)
    sites: dict[str, str] = {}
    overlapping_files = []
    for directory, directory_files in files_by_directory.items():
        sites |= {file.name: directory or "." for file in directory_files}
        files_by_recorder = _group_by_recorder([file for file in directory_files if file.clock], time_pattern)
        for recorder, recorder_files in files_by_recorder.items():
            site = "/".join(filter(None, (directory, recorder if len(files_by_recorder) > 1 else ""))) or "."
            reject_partly_zoned_site(site, (file.clock for file in recorder_files))
            tracks = _assign_tracks(recorder_files)
            sites |= {name: f"{site} #{track + 1}" if track else site for name, track in tracks.items()}
            overlapping_files += [name for name, track in tracks.items() if track]
    if overlapping_files:
        logger.warning(
            f"Assigned {format_count(len(overlapping_files), 'file')} ({format_truncated_list(overlapping_files)}) to "
            "a separate recorder because of an overlap in time with other files of the same site. "
            "Define the sites with --site."
        )
    return sites


def get_recorder_key(file_name: str, clock: Clock, time_pattern: str | None) -> tuple[str, str]:
    """Return the parts of a path that identify its recorder: the directory without dates, and the recorder's name."""
    return _get_undated_directory(file_name, clock), _extract_recorder_name(file_name, time_pattern)


def _get_undated_directory(file_name: str, clock: Clock | None) -> str:
    day = datetime.fromtimestamp(clock.start_timestamp, clock.zone or UTC).date() if clock else None
    return _remove_dates(file_name.replace("\\", "/").rpartition("/")[0], day)


@lru_cache(maxsize=1024)
def _remove_dates(directory: str, day: date | None) -> str:
    """Remove dates from the path `directory`.

    A short date could also be a site's number, so it is removed only if it is the file's `day` or the day before.
    """
    days = (day, day - timedelta(1)) if day else ()
    short_dates = {candidate.strftime(date_format) for candidate in days for date_format in _SHORT_DATE_FORMATS}
    components: list[str] = []
    for component in _DATE_PATTERN.sub("\0", directory).split("/"):
        if "\0" in component:
            components += filter(None, [re.sub(rf"[{re.escape(_SEPARATORS)}]*\0", "", component).strip(_SEPARATORS)])
        elif component not in short_dates:
            components.append(component)
    return "/".join(components)


def _group_by_recorder(files: list[TimedFile], time_pattern: str | None) -> dict[str, list[TimedFile]]:
    """Group the `files` of one directory by the recorder name in their file names."""
    recorders = {file.name: _extract_recorder_name(file.name, time_pattern) for file in files}
    files_by_stem: dict[str, list[TimedFile]] = {}
    for file in files:
        files_by_stem.setdefault(re.sub(r"\d+", "", recorders[file.name]), []).append(file)
    files_by_recorder: dict[str, list[TimedFile]] = {}
    for stem, series in files_by_stem.items():
        # A number that is unique to each file is a file counter, unless the files were recorded simultaneously.
        is_counter = (
            len(series) >= _MIN_COUNTER_FILES
            and len({recorders[file.name] for file in series}) == len(series)
            and not any(_assign_tracks(series).values())
        )
        for file in series:
            recorder = stem.strip(_SEPARATORS) if is_counter else recorders[file.name]
            files_by_recorder.setdefault(recorder, []).append(file)
    return files_by_recorder


def _extract_recorder_name(file_name: str, time_pattern: str | None) -> str:
    """Return the text before the time in `file_name` plus the letters after it, or the text before a final number."""
    prefix, time, suffix = split_at_time(file_name.replace("\\", "/"), time_pattern)
    if time is None:
        prefix = match[1] if (match := _TRAILING_NUMBER_PATTERN.fullmatch(prefix)) else ""
    return "_".join(filter(None, (prefix.strip(_SEPARATORS), _IGNORED_SUFFIX_PATTERN.sub("", suffix))))


def _assign_tracks(files: list[TimedFile]) -> dict[str, int]:
    """Assign each file name the lowest track index on which it overlaps no other file (interval partitioning)."""
    intervals = sorted(
        (file.clock.start_timestamp + file.start_s, file.name, file.clock.start_timestamp + file.end_s)
        for file in files
        if file.clock
    )
    tracks = {}
    last_intervals: list[tuple[float, float]] = []  # of each track
    for start, name, end in intervals:
        free_tracks = (
            track
            for track, (last_start, last_end) in enumerate(last_intervals)
            if min(end, last_end) - start <= min(_MAX_OVERLAP_S, (end - start) / 2, (last_end - last_start) / 2)
        )
        track = tracks[name] = next(free_tracks, len(last_intervals))
        last_intervals[track : track + 1] = [(start, end)]
    return tracks
