"""The rule that assigns roles to the columns of a label table.

`--columns`, known headers and the documented headerless forms are read. If another reading is plausible, the table is
rejected, and the error suggests a value for `--columns`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import pairwise
from typing import NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, combine_codes, factorize_column, list_unique_values, to_string_array
from asctool.datasets.labels.column_mapping import IGNORE, ROLES, ColumnMapping
from asctool.datasets.labels.folds import SPLIT_COLUMNS, is_split_name
from asctool.datasets.labels.times import RAVEN_START_COLUMN, contains_times
from asctool.errors import AsctoolError, logger
from asctool.files.names import CLIP_EXTENSION_PATTERN
from asctool.files.tables.cells import parse_numbers
from asctool.files.tables.layout import FILE_COLUMNS, LABEL_COLUMNS, TIME_COLUMN, find_column, normalize_column_name

_ALIASES_BY_ROLE = {
    "label": LABEL_COLUMNS,
    "fold": ("fold", "cv_fold", "fold_id", "kfold", *SPLIT_COLUMNS),
    "present": ("present", "presence"),
}
_RECORDING_COLUMNS = ("recording", "recording_id", "group", "group_id", "src_file", "fsid", "identifier", "source_file")
_ROW_ID_COLUMNS = ("name", "id")  # they identify the clip only if each row is a whole clip
_RAVEN_COLUMN_BY_ROLE = {"start": RAVEN_START_COLUMN, "end": "end_time_s", "duration": "delta_time_s"}
_RAVEN_METADATA = re.compile(r"view|(begin|end)_(file|path)|notes?|comments?|.*date.*")
_TIME_ROLES = ("start", "end", "duration")
_TIME_WORD = re.compile(r"(^|_)(start|onset|begin|end|offset|stop|time|timestamp)(_|$)")
_NUMERIC_METADATA = re.compile(
    r"^p_|(^|_)(id|index|lat|latitude|lon|lng|longitude|rate|samplerate|sr|channels?|bits?|bytes|size|hz|db|year|month"
    r"|week|day|hour|confidence|score)(_|$)"
)
_DATE_PATTERN = r"^\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
_MIN_EPOCH_TIME = 1e9  # larger numbers are Unix timestamps, not times within a file
_SAMPLE_ROW_COUNT = 1000
_MAX_SAMPLE_LENGTH = 32
ABSENT_VALUES = ("not_present", "not present", "absent")


class HeaderKind(Enum):
    """How a table names its columns."""

    RECOGNIZED = auto()
    UNRECOGNIZED = auto()
    MISSING = auto()
    """The columns are named by their 1-based positions."""


def assign_roles(
    origin: str,
    columns: Mapping[str, Column],
    header_kind: HeaderKind,
    mapped_roles: Mapping[str, str],
    needs_labels: bool,
) -> dict[str, str]:
    """Return the header of each role, or raise an error if the table has several plausible readings.

    `columns` contains the text cells by header, and `mapped_roles` the roles from `--columns` by header. `origin` names
    the table in messages. The result has no `file` if the table is a track of the clip with the same name.
    """
    assignment = _RoleAssignment(origin, columns, header_kind, mapped_roles, needs_labels)
    assignment.assign_known_headers()
    if header_kind is not HeaderKind.RECOGNIZED and not mapped_roles and assignment.headers.keys() <= {"file"}:
        assignment.assign_headerless_form()
    assignment.validate()
    return assignment.headers


def describe_columns(columns: Mapping[str, Column]) -> str:
    """Return each header with a sample value, as in `file (a.wav), label (bus)`. Empty columns are omitted."""
    samples = {header: column.drop_null()[:1].to_pylist() for header, column in columns.items()}
    return ", ".join(f"{header} ({_truncate_sample(values[0])})" for header, values in samples.items() if values)


def _truncate_sample(value: str) -> str:
    return value if len(value) <= _MAX_SAMPLE_LENGTH else f"...{value[-_MAX_SAMPLE_LENGTH:]}"


def _count_distinct_rows(*columns: Column) -> int:
    return len(combine_codes(*(factorize_column(column)[0] for column in columns))[1])


def _matches_all(column: Column, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())


def _contains_splits(column: Column) -> bool:
    names = list_unique_values(column)
    return len(names) > 1 and all(map(is_split_name, names))


def _get_time_role(header: str) -> str | None:
    match = TIME_COLUMN.fullmatch(normalize_column_name(header))
    return next(role for role in _TIME_ROLES if match[role]) if match else None


class _RoleAssignment:
    """The state of `assign_roles`."""

    def __init__(
        self,
        origin: str,
        columns: Mapping[str, Column],
        header_kind: HeaderKind,
        mapped_roles: Mapping[str, str],
        needs_labels: bool,
    ) -> None:
        self._origin = origin
        self._columns = columns
        self._header_kind = header_kind
        self._mapped_roles = mapped_roles
        self._needs_labels = needs_labels
        self._samples = {header: column.drop_null()[:_SAMPLE_ROW_COUNT] for header, column in columns.items()}
        self._is_raven = find_column(columns, [RAVEN_START_COLUMN]) is not None
        self._ignored_headers = [header for header, role in mapped_roles.items() if role == IGNORE]
        self.headers = {role: header for header, role in mapped_roles.items() if role != IGNORE}
        """The header of each assigned role."""

    def _list_unused_headers(self) -> list[str]:
        """Return the headers of the non-empty columns that have no role."""
        used_headers = {*self.headers.values(), *self._ignored_headers}
        return [header for header, sample in self._samples.items() if len(sample) and header not in used_headers]

    def _list_clip_name_headers(self) -> list[str]:
        return [
            header
            for header in self._list_unused_headers()
            if pc.any(pc.match_substring_regex(self._samples[header], f"(?i){CLIP_EXTENSION_PATTERN}")).as_py()
        ]

    def _list_text_headers(self) -> list[str]:
        return [header for header in self._list_unused_headers() if not contains_times(self._samples[header])]

    def _assign_first(self, role: str, aliases: Sequence[str]) -> None:
        if role not in self.headers and (header := find_column(self._list_unused_headers(), aliases)):
            self.headers[role] = header

    def assign_known_headers(self) -> None:
        """Assign each remaining role to the column that has one of its known headers."""
        if self._is_raven:
            self._assign_first("file", ("begin_path", "begin_file"))
            for role, name in _RAVEN_COLUMN_BY_ROLE.items():
                self._assign_first(role, [name])
        self._assign_first("file", [name for name in FILE_COLUMNS if name not in _ROW_ID_COLUMNS])
        if len(clip_name_headers := self._list_clip_name_headers()) == 1:
            self.headers.setdefault("file", clip_name_headers[0])
        # In UrbanSound8K, start and end locate the clip in its source recording. They do not define a segment.
        if normalize_column_name(self.headers.get("file", "")) == "slice_file_name":
            self._ignored_headers += filter(_get_time_role, self._list_unused_headers())
        competitors = {role: self._assign_aliased_role(role) for role in _ALIASES_BY_ROLE if role not in self.headers}
        competitors |= self._assign_time_headers()
        if "start" not in self.headers:
            self._assign_first("file", _ROW_ID_COLUMNS)
        self._assign_first("recording", _RECORDING_COLUMNS)
        # Raven's measurements are numeric and its annotation columns have any name, so a sole text column is the label.
        if self._is_raven:
            texts = [
                name for name in self._list_text_headers() if not _RAVEN_METADATA.fullmatch(normalize_column_name(name))
            ]
            if len(texts) == 1:
                self.headers.setdefault("label", texts[0])
        for role, headers in competitors.items():
            if headers and (role != "label" or self._needs_labels):
                self._reject(f"the {role} could be in the column {self.headers[role]} or {headers[0]}")

    def _assign_aliased_role(self, role: str) -> list[str]:
        """Assign `role` by its aliases. Return the other columns with an alias that group the rows differently.

        A class name and a class ID group the rows equally, so that either gives the same model.
        """
        aliases = _ALIASES_BY_ROLE[role]
        self._assign_first(role, aliases)
        headers = [header for header in self._list_unused_headers() if normalize_column_name(header) in aliases]
        if role not in self.headers or not headers:
            return []
        column = self._columns[self.headers[role]]
        competitors = [
            header
            for header in headers
            if not _count_distinct_rows(column)
            == _count_distinct_rows(self._columns[header])
            == _count_distinct_rows(column, self._columns[header])
        ]
        if role == "label" and self._needs_labels and not competitors:
            logger.info(f"{self._origin}: the classes are read from the column {self.headers[role]} (see --columns).")
        return competitors

    def _assign_time_headers(self) -> dict[str, list[str]]:
        """Assign the time roles if the table has segments. Return the competing columns of each role."""
        headers = [name for name in self._list_unused_headers() if not _matches_all(self._samples[name], _DATE_PATTERN)]
        candidates = {
            role: role_headers
            for role in _TIME_ROLES
            if role not in self.headers
            and not (role == "end" and "duration" in self.headers)
            and (role_headers := [header for header in headers if _get_time_role(header) == role])
        }
        roles = {*candidates, *self.headers}.intersection(_TIME_ROLES)
        if roles == candidates.keys() == {"end", "duration"} and "offset" in normalize_column_name(
            candidates["end"][0]
        ):
            candidates["start"] = candidates.pop("end")  # in speech toolkits, `offset` is the start
        elif "start" not in roles or len(roles) < 2:
            return {}
        elif "end" in roles:
            candidates.pop("duration", None)
        self.headers |= {role: role_headers[0] for role, role_headers in candidates.items()}
        return {role: role_headers[1:] for role, role_headers in candidates.items()}

    def assign_headerless_form(self) -> None:
        """Assign the roles by position if the table has one of the documented forms."""
        headers = [header for header, sample in self._samples.items() if len(sample)]
        if len(headers) == 2:
            headers.sort(key=lambda header: header != self.headers.get("file"))
        samples = [self._samples[header] for header in headers]
        # Beyond two columns, an unrecognized header can give them any meaning.
        if len(headers) > 2 and self._header_kind is HeaderKind.UNRECOGNIZED:
            return
        roles: tuple[str, ...]
        match [contains_times(sample) for sample in samples]:
            case [_]:
                roles = ("file",)
            case [False, _] if not _contains_splits(samples[1]):
                roles = ("file", "label")
            case [False, False, False] if self._has_recording_form(*headers[1:]):
                roles = ("file", "label", "recording")
            case [True, True, _]:
                roles = ("start", "end", "label")
            case [False, True, True, _]:
                roles = ("file", "start", "end", "label")
            case _:
                return
        if roles[0] == "start" or self.headers.get("file", headers[0]) == headers[0]:
            self.headers = dict(zip(roles, headers))

    def _has_recording_form(self, label_header: str, recording_header: str) -> bool:
        """Return whether the second column contains numbered IDs that are at least as specific as the first column."""
        labels = self._columns[label_header]
        recordings = self._columns[recording_header]
        recording_count = _count_distinct_rows(recordings)
        is_specific = recording_count > _count_distinct_rows(labels) or recording_count == _count_distinct_rows(
            labels, recordings
        )
        return is_specific and _matches_all(recordings, r"\d") and not any(map(_contains_splits, (labels, recordings)))

    def validate(self) -> None:
        """Reject missing roles, and unused columns that would change the meaning of the labels."""
        is_complete_track = "start" in self.headers and (
            self._is_raven or "start" in self._mapped_roles.values() or not self._list_unused_headers()
        )
        if "file" not in self.headers and not is_complete_track:
            self._reject("no column is recognized as the file")
        if self._needs_labels and "label" not in self.headers:
            self._reject("no column is recognized as the label")
        time_headers = [self.headers[role] for role in _TIME_ROLES if role in self.headers]
        if time_headers and ("start" not in self.headers or len(time_headers) < 2):
            self._reject("a segment needs a start, and an end or a duration")
        for header in time_headers:
            if header not in self._mapped_roles and not contains_times(self._samples[header]):
                self._reject(f"the column {header} does not contain seconds", time_headers)
        if time_headers := self._find_unused_times():
            self._reject(f"{' and '.join(time_headers)} could be times within the file", time_headers)
        for header in self._list_unused_headers():
            values = pc.utf8_lower(pc.unique(self._columns[header]))
            if pc.any(pc.is_in(values, to_string_array(ABSENT_VALUES))).as_py():
                self.headers["present"] = header
                self._reject(f"the column {header} could mark labels as absent", [header])

    def _find_unused_times(self) -> list[str]:
        """Return the unused columns that look like a segment's start, and its end or duration if there is one."""
        if "start" in self.headers:
            return []
        unused_headers = self._list_unused_headers()
        named_headers = {_get_time_role(header): header for header in unused_headers}
        if "start" in named_headers and "end" in named_headers:  # they contain dates
            return [named_headers["start"], named_headers["end"]]
        values = {header: self._parse_times(header) for header in unused_headers if header != "#0"}
        headers = [header for header in values if values[header] is not None]
        for first, second in pairwise(headers):
            is_ordered = (
                pc.all(pc.less_equal(values[first], values[second])).as_py() and values[first] != values[second]
            )
            is_adjacent = unused_headers.index(second) == unused_headers.index(first) + 1
            if _get_time_role(first) != "duration" and (
                is_ordered or (is_adjacent and _get_time_role(second) == "duration")
            ):
                return [first, second]
        return [
            header
            for header in headers
            if (_get_time_role(header) in ("start", "end") or _TIME_WORD.search(normalize_column_name(header)))
            and not _matches_all(self._samples[header], ":")  # alone, it is a time of day
        ][:1]

    def _parse_times(self, header: str) -> Column | None:
        """Return the first values of a column as comparable numbers, or None if they cannot be times within a file."""
        if (name := normalize_column_name(header)) not in LABEL_COLUMNS and not _NUMERIC_METADATA.search(name):
            with suppress(pa.ArrowInvalid):
                values = parse_numbers(pc.replace_substring(self._columns[header][:_SAMPLE_ROW_COUNT], ":", ""))
                if pc.all(pc.and_(pc.greater_equal(values, 0), pc.less(values, _MIN_EPOCH_TIME))).as_py():
                    return values
        return None

    def _reject(self, cause: str, optional_headers: Sequence[str] = ()) -> NoReturn:
        """Raise an error with the columns and a suggested `--columns`, and another that ignores `optional_headers`."""
        self._suggest_missing_roles()
        time_headers = [self.headers[role] for role in _TIME_ROLES if role in self.headers]
        if len(time_headers) == 1:
            remedy = f"map or add a start and an end, or pass --columns {self._format_option(time_headers)}"
        else:
            remedy = f"check this reading, and pass --columns {self._format_option(())}"
            remedy += f" or else --columns {self._format_option(optional_headers)}" if optional_headers else ""
        raise AsctoolError(f"{self._origin}: {cause}; the columns are {describe_columns(self._columns)}; {remedy}")

    def _suggest_missing_roles(self) -> None:
        """Complete `headers` with a likely reading. It is only shown to the user, and is never applied."""
        self._assign_likely("file", self._list_clip_name_headers())
        self._assign_likely("fold", (name for name, sample in self._samples.items() if _contains_splits(sample)))
        self._suggest_times()
        if "file" not in self.headers and normalize_column_name(self.headers.get("recording", "")) == "recording_id":
            self.headers["file"] = self.headers.pop("recording")
        if "start" not in self.headers:
            self._assign_likely("file", self._list_text_headers() + self._list_unused_headers())
        self._assign_likely("label", self._list_text_headers()[::-1] + self._list_unused_headers()[::-1])
        self._assign_likely("file", self._list_text_headers())

    def _suggest_times(self) -> None:
        if not (time_headers := self._find_unused_times()):
            return
        numeric_headers = [name for name in self._list_unused_headers() if self._parse_times(name) is not None]
        if "file" not in self.headers and len(numeric_headers) > 2:  # a track with a value between its times
            self.headers |= {"start": numeric_headers[0], "duration": numeric_headers[-1]}
            return
        self._assign_likely("start", time_headers)
        for header in time_headers[1:]:
            self._assign_likely("duration" if _get_time_role(header) == "duration" else "end", [header])

    def _assign_likely(self, role: str, headers: Iterable[str]) -> None:
        unused_headers = self._list_unused_headers()
        if header := next((header for header in headers if header in unused_headers), None):
            self.headers.setdefault(role, header)

    def _format_option(self, ignored_headers: Sequence[str]) -> ColumnMapping:
        ignored_headers = list(dict.fromkeys([*self._ignored_headers, *ignored_headers]))
        roles = [(role, self.headers[role]) for role in ROLES if role in self.headers]
        pairs = [(role, header) for role, header in roles if header not in ignored_headers]
        pairs += [(IGNORE, header) for header in ignored_headers]
        return ColumnMapping.from_headers(pairs, list(self._columns))
