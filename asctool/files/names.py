"""Matching of clip paths and class names between two lists, and parsing of fold names."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import Column, find_indices
from asctool.errors import AsctoolError, format_truncated_list
from asctool.files.sources import ARRAY_EXTENSIONS, AUDIO_EXTENSIONS

CLIP_EXTENSION_PATTERN = rf"\.({'|'.join(AUDIO_EXTENSIONS + ARRAY_EXTENSIONS)})$"


def _normalize_paths(names: Column) -> Column:
    """Convert `names` to NFD with single forward slashes, without `.` components or a leading `/` or `../`."""
    paths = pc.replace_substring(pc.utf8_trim_whitespace(names), "\\", "/")
    if not pc.all(pc.string_is_ascii(paths)).as_py():
        paths = pc.utf8_normalize(paths, "NFD")
    if pc.any(pc.match_substring_regex(paths, r"\./|//")).as_py():
        paths = pc.replace_substring_regex(pc.replace_substring_regex(paths, r"/(\.?/)+", "/"), r"^(\.\.?/)+", "")
    return pc.ascii_ltrim(paths, "/")


def strip_extension(names: Column) -> Column:
    """Remove audio, video and array file extensions from `names`. Other suffixes are kept."""
    return pc.replace_substring_regex(names, f"(?i){CLIP_EXTENSION_PATTERN}", "")


def get_stems(names: Column) -> Column:
    """Return `names` without their directories and extensions."""
    return strip_extension(pc.replace_substring_regex(names, r"(?s)^.*[/\\]", ""))


def _match_suffixes(paths: Column, suffixes: Column) -> tuple[IntArray, IntArray]:
    """Pair each path with the longest of `suffixes` that equals its last components. Return the indices of both."""
    remaining_indices = np.arange(len(paths))
    pairs = []
    while len(remaining_indices):
        suffix_indices = find_indices(paths, suffixes)
        is_matched = suffix_indices >= 0
        pairs.append((remaining_indices[is_matched], suffix_indices[is_matched]))
        components = pc.split_pattern(paths.filter(~is_matched), "/", max_splits=1)
        has_directory = pc.list_value_length(components).to_numpy(zero_copy_only=False) == 2
        remaining_indices = remaining_indices[~is_matched][has_directory]
        paths = pc.list_element(components.filter(has_directory), 1)
    return tuple(np.concatenate(pairs, axis=1))


def _match_paths(left: Column, right: Column) -> tuple[IntArray, IntArray]:
    """Return the left and right indices of all pairs of equal paths, and of suffix matches among the other paths.

    The index of a path with several matches occurs several times.
    """
    left_to_right = find_indices(left, right)
    right_to_left = find_indices(right, left)
    pairs = [
        (np.flatnonzero(left_to_right >= 0), left_to_right[left_to_right >= 0]),
        (right_to_left[right_to_left >= 0], np.flatnonzero(right_to_left >= 0)),
    ]
    unmatched_left = np.flatnonzero(left_to_right < 0)
    unmatched_right = np.flatnonzero(right_to_left < 0)
    if len(unmatched_left) and len(unmatched_right):
        path_indices, suffix_indices = _match_suffixes(left.take(unmatched_left), right.take(unmatched_right))
        pairs.append((unmatched_left[path_indices], unmatched_right[suffix_indices]))
        path_indices, suffix_indices = _match_suffixes(right.take(unmatched_right), left.take(unmatched_left))
        pairs.append((unmatched_left[suffix_indices], unmatched_right[path_indices]))
    left_indices, right_indices = np.concatenate(pairs, axis=1)
    pair_keys = np.sort(left_indices * len(right) + right_indices)
    return np.divmod(pair_keys[np.diff(pair_keys, prepend=-1) > 0], len(right))


def _validate_unique_matches(
    name_indices: IntArray, candidate_indices: IntArray, names: Column, candidates: Column, origin: object
) -> None:
    """Raise an error if the pairs of `name_indices` and `candidate_indices` match one name to several candidates."""
    if len(name_indices) and (counts := np.bincount(name_indices)).max() > 1:
        matched_candidates = candidates.take(candidate_indices[name_indices == counts.argmax()]).to_pylist()
        raise AsctoolError(
            f"{origin}: {names[int(counts.argmax())]} matches several clips "
            f"({format_truncated_list(matched_candidates)}); include enough of each path to make it unique"
        )


def match_names(names: Column, clips: Column, origin: object, by_stem: bool = True) -> IntArray:
    """Return the index in `clips` of each of the `names`, or -1. Both columns must contain distinct values.

    One path must be a whole-component suffix of the other, and the match must be one-to-one. Extensions, slash
    direction, Unicode normalization and letter case are ignored unless they distinguish two files. With `by_stem`,
    unique stems are matched if no path matches. `origin` is the file name for error messages.
    """
    matches = find_indices(names, clips)
    unmatched_names = np.flatnonzero(matches < 0)
    unmatched_clips = np.setdiff1d(np.arange(len(clips)), matches[matches >= 0], assume_unique=True)
    keys = [names.take(unmatched_names), clips.take(unmatched_clips)]
    normalizers: list[Callable[[Column], Column]] = [_normalize_paths, strip_extension, pc.utf8_lower, get_stems]
    for normalize in normalizers:
        if not all(map(len, keys)) or (normalize is get_stems and (not by_stem or (matches >= 0).any())):
            break
        keys = [normalize(column) for column in keys]
        if normalize is get_stems and any(len(pc.unique(column)) < len(column) for column in keys):
            break
        left, right = _match_paths(*keys)
        _validate_unique_matches(unmatched_names[left], unmatched_clips[right], names, clips, origin)
        _validate_unique_matches(unmatched_clips[right], unmatched_names[left], clips, names, origin)
        matches[unmatched_names[left]] = unmatched_clips[right]
        unmatched_names = np.delete(unmatched_names, left)
        unmatched_clips = np.delete(unmatched_clips, right)
        keys = [column.take(np.delete(np.arange(len(column)), indices)) for column, indices in zip(keys, (left, right))]
    return matches


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for `City Center` and `city_center`, and for the NFC and NFD forms of `café`."""
    return re.sub(r"[ _]+", "_", unicodedata.normalize("NFC", name).casefold())


def match_classes(names: list[str], reference_names: list[str]) -> list[str]:
    """Replace each of the `names` with the reference name that has the same normalized form, if exactly one does."""
    spellings: dict[str, list[str]] = {}
    for name in reference_names:
        spellings.setdefault(normalize_class_name(name), []).append(name)
    candidates = [spellings.get(normalize_class_name(name), []) for name in names]
    return [matches[0] if len(matches) == 1 else name for name, matches in zip(names, candidates)]


def parse_fold_number(name: str) -> int | None:
    """Return 3 for `3`, `3.0` or `fold3`, and None if `name` is not a fold number."""
    match = re.fullmatch(r"(?:fold)?[ _-]?(\d{1,9})(?:[.,]0+)?", name.strip(), re.IGNORECASE)
    return int(match[1]) if match else None
