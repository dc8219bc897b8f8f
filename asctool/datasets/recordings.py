"""Grouping of clips by the recording from which they were cut."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, factorize_column, get_column_or_nulls, to_bool_array, to_string_array
from asctool.errors import UsageError
from asctool.files.names import get_stems, normalize_class_name
from asctool.files.tables.layout import normalize_column_name

_DATASET_PATTERNS = {
    "TUT": r"^(?P<recording>[a-z]\d{3})_\d{1,4}_\d{1,4}$",
    "TAU": r"^[a-z_]+-(?P<recording>[a-z]+-\d+)-\d+(?:-\d+)?-[a-z]\d*$",
    "ESC": r"^\d-(?P<recording>\d+)-[A-Z]+(?:-\d+)?$",
    "UrbanSound8K": r"^(?P<recording>\d+)-\d-\d+-\d+$",
}
_SERIES_PATTERNS = (
    r"(?i)^(?P<series>.*?[^-_ .])(?:[-_ .]+(?:(?:part|seg|segment|chunk|clip|slice)[-_ ]?)?\d{1,5}| \(\d{1,5}\))$",
    r"^(?P<series>.+)_[\d.]{1,9}[-_][\d.]{1,9}$",  # ends with a start and an end time
)
_NUMBER_SUFFIX_PATTERN = r"[-_ .(][A-Za-z]*\d[^/\\]*$"  # a fast prefilter for the patterns above
_CHANNEL_PATTERN = (
    r"(?i)(?P<prefix>(?:^|[-_ ./\\])(?:ch|chan|channel|mic)[-_ ]?|_tr)(?P<channel>\d{1,2})(?P<suffix>$|[-_ .])"
)
_DATE = r"(?:^|\D)(?:19|20)?\d\d[-_.]?(?:0[1-9]|1[0-2])[-_.]?(?:[0-2]\d|3[01])"
_TIMESTAMP_PATTERN = rf"{_DATE}[-_ T.]+[0-2]\d[-_.]?[0-5]\d(?:[-_.]?[0-5]\d)?$|(?:19|20)\d\d[-_.]\d\d[-_.]\d\d$"
_NUMBERED_NAME = re.compile(r"(?!class|label|scene|cat)[^\W\d_]{2,}[-_ ]?\d+", re.IGNORECASE)


def find_group_column(group_by: str | None, table: pa.Table) -> str | None:
    """Return the column of `table` that `group_by` names, or None if `group_by` is a pattern or None."""
    name = normalize_column_name(group_by) if group_by and re.fullmatch(r"[\w -]+", group_by) else None
    return name if name in table.column_names else None


def find_recordings(
    clips: pa.Table, names: Column, labels: Column, group_by: str | None, column_description: str
) -> tuple[Column, str]:
    """Return each clip's recording ID (null if unknown), and a description of the source of the IDs.

    `names` contains the clips' paths relative to their data set's directory, and `labels` their class names.
    `column_description` describes the source of the `recording` column of `clips`.
    """
    if group_column := find_group_column(group_by, clips):
        return clips[group_column], f"the column {group_by}"
    if group_by:
        return extract_pattern(names, group_by, "--group-by"), f"the pattern {group_by}"
    recordings = get_column_or_nulls(clips, "recording")
    descriptions = [column_description] if recordings.null_count < len(clips) else []
    if recordings.null_count and pc.any(pc.match_substring_regex(names, _CHANNEL_PATTERN)).as_py():
        arrays = _find_channel_groups(pc.if_else(recordings.is_null(), names, None), labels)
        if arrays.null_count < len(arrays):
            recordings = pc.coalesce(recordings, arrays)
            example = pc.min(names.filter(arrays.is_valid())).as_py()
            descriptions.append(f"the channel numbers in the file names, such as {example} (see --group-by)")
    if recordings.null_count and pc.any(pc.match_substring_regex(names, _NUMBER_SUFFIX_PATTERN)).as_py():
        stems = get_stems(names)
        for dataset_name, pattern in _DATASET_PATTERNS.items():
            unassigned_stems = pc.if_else(recordings.is_null(), stems, None)
            if pc.any(pc.match_substring_regex(unassigned_stems, pattern)).as_py():
                recordings = pc.coalesce(recordings, pc.struct_field(pc.extract_regex(unassigned_stems, pattern), 0))
                descriptions.append(f"{dataset_name}'s file names")
        series = _find_series(pc.if_else(recordings.is_null(), stems, None), labels)
        if series.null_count < len(series):
            recordings = pc.coalesce(recordings, series)
            example = pc.min(stems.filter(series.is_valid())).as_py()
            descriptions.append(f"the numbered series in the file names, such as {example} (see --group-by)")
    return recordings, " and ".join(descriptions) or "file, because no recording IDs were found (see --group-by)"


def _find_channel_groups(names: Column, labels: Column) -> Column:
    """Return a common ID for the files of a directory whose names differ only in a channel number, or else null.

    If the files are also numbered parts, such as `walk1_000_ch1`, the ID covers their whole series.
    """
    stems = get_stems(names)
    channels = pc.struct_field(pc.extract_regex(stems, _CHANNEL_PATTERN), "channel")
    stems = pc.if_else(channels.is_valid(), stems, None)
    parts = pc.replace_substring_regex(stems, r"(?i)(.)[-_ .](?:ch|chan|channel|mic|tr)[-_ ]?\d{1,2}$", r"\1")
    group_stems = pc.replace_substring_regex(pc.coalesce(_find_series(parts, labels), parts), _CHANNEL_PATTERN, r"\1\3")
    groups = pc.binary_join_element_wise(pc.replace_substring_regex(names, r"[^/\\]*$", ""), group_stems, "")
    rows = pa.table({"group": groups, "label": labels, "channel": channels}).drop_null()
    counts = rows.group_by(["group", "label"]).aggregate([("channel", "count_distinct")])
    array_groups = counts["group"].filter(pc.greater(counts["channel_count_distinct"], 1))
    return pc.if_else(pc.is_in(groups, array_groups), groups, None)


def _find_series(stems: Column, labels: Column) -> Column:
    """Return the prefix of each stem that belongs to a numbered series, such as `walk1` for `walk1_000`, or null."""
    stems = pc.if_else(pc.match_substring_regex(stems, _TIMESTAMP_PATTERN), None, stems)
    series = pa.nulls(len(stems), pa.string())
    for pattern in _SERIES_PATTERNS:
        prefixes = pc.struct_field(pc.extract_regex(pc.if_else(series.is_null(), stems, None), pattern), 0)
        rows = pa.table({"prefix": prefixes, "label": labels}).drop_null()
        groups = rows.group_by(["prefix", "label"]).aggregate([([], "count_all")]).to_pylist()
        clip_counts = {(group["prefix"], group["label"]): group["count_all"] for group in groups}
        is_recording = pc.is_in(prefixes, to_string_array(_select_recording_prefixes(clip_counts)))
        series = pc.coalesce(series, pc.if_else(is_recording, prefixes, None))
    if (is_in_series := to_bool_array(series.is_valid())).any():
        stem_codes, label_codes = (factorize_column(column)[0][is_in_series] for column in (stems, labels))
        # A clip has only one class. If a stem occurs in two classes, each class must number its recordings separately.
        if len(np.unique(stem_codes * (label_codes.max() + 1) + label_codes)) > len(np.unique(stem_codes)):
            return pc.binary_join_element_wise(labels, series, "/")
    return series


def _select_recording_prefixes(clip_counts: dict[tuple[str, str], int]) -> list[str]:
    """Return the prefixes that identify a recording. `clip_counts` is keyed by prefix and class name.

    Any numbered files share a prefix (`bus_001`, `clip_001`), so a prefix counts only if there are similar prefixes.
    """
    clip_counts = {
        (prefix, label): count
        for (prefix, label), count in clip_counts.items()
        if normalize_class_name(prefix) != normalize_class_name(label)
    }
    prefix_sizes: Counter[str] = Counter()
    for (prefix, _), count in clip_counts.items():
        prefix_sizes[prefix] += count
    if max(prefix_sizes.values(), default=0) < 2:
        return []
    templates = {prefix: re.sub(r"\d+", "#", prefix) for prefix in prefix_sizes}
    template_counts = Counter(templates.values())
    class_template_counts = Counter((label, templates[prefix]) for prefix, label in clip_counts)
    class_series_counts = Counter(label for prefix, label in clip_counts if prefix_sizes[prefix] > 1)

    def has_similar_prefixes(prefix: str, label: str) -> bool:
        is_numbered = bool(_NUMBERED_NAME.fullmatch(prefix)) and template_counts[templates[prefix]] > 1
        return is_numbered or class_template_counts[label, templates[prefix]] > 1 or class_series_counts[label] > 1

    return [prefix for prefix, label in clip_counts if prefix_sizes[prefix] > 1 and has_similar_prefixes(prefix, label)]


def extract_pattern(names: Column, pattern: str, option: str) -> Column:
    """Return the first capture group of `pattern`, or the whole match if it has none, for each path in `names`.

    The file name is searched first, and then the whole path. `option` is the option's name for error messages.
    """
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{option} {pattern!r} is not a regular expression: {error}") from None
    values = []
    for name in names.to_pylist():
        path = name.replace("\\", "/")
        match = regex.search(path.rpartition("/")[2]) or regex.search(path)
        if not match or not (value := match[min(1, regex.groups)]):
            raise UsageError(f"{option} {pattern!r} finds nothing in {name}; pass a pattern that matches every name")
        values.append(value)
    return to_string_array(values)
