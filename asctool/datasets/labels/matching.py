"""Matching of labelled clips with the clips of a store, a table or a directory, by audio ID, path or name."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, IntArray
from asctool.arrow_utils import Column, find_indices, take_rows, to_bool_array, to_string_array
from asctool.errors import AsctoolError, format_count, format_truncated_list, logger
from asctool.files.audio.audio_id import compute_audio_id
from asctool.files.names import get_stems, match_names
from asctool.files.sources import escape_path, unescape_path

_NAMESAKE_SEARCH_DEPTH = 2


@dataclass(frozen=True)
class ClipList:
    """Parallel string arrays with one element per clip. An unknown audio ID or path is null."""

    names: Column
    audio_ids: Column
    paths: Column
    """Absolute, and escaped with `escape_path`."""

    @classmethod
    def from_columns(cls, names: Column, audio_ids: Column = None, paths: Column = None) -> Self:
        """Return a list of the distinct `names`, with nulls for an omitted column."""
        nulls = pa.nulls(len(names), pa.string())
        return cls(names, nulls if audio_ids is None else audio_ids, nulls if paths is None else paths)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: IntArray) -> ClipList:
        return ClipList(self.names.take(indices), self.audio_ids.take(indices), self.paths.take(indices))

    def get_absolute_paths(self) -> Column:
        """Return each clip's path. Without one, its name is relative to the working directory."""
        is_absolute = pc.match_substring_regex(self.names, r"^(/|[A-Za-z]:)")
        joined_names = pc.binary_join_element_wise(escape_path(os.path.join(os.getcwd(), "")), self.names, "")
        paths = pc.coalesce(self.paths, pc.if_else(is_absolute, self.names, joined_names))
        if os.sep != "/" or pc.any(pc.match_substring(paths, "./")).as_py():
            return to_string_array(list(map(os.path.normpath, paths.to_pylist())))
        return paths

    def is_below(self, directory: str) -> BoolArray:
        """Return a mask of the clips that are in `directory` or in its subdirectories."""
        prefix = escape_path(os.path.join(os.path.abspath(directory), ""))
        return to_bool_array(pc.starts_with(self.get_absolute_paths(), prefix))

    def find_file(self, index: int) -> str | None:
        """Return the path of the clip `index` if it exists. Without a path, its name is tried."""
        path = unescape_path(self.paths[index].as_py() or self.names[index].as_py())
        return os.path.abspath(path) if os.path.isfile(path) else None

    def compute_audio_ids(self, indices: Iterable[int]) -> Self:
        """Return a copy in which the clips `indices` have an audio ID, if their files can be read."""
        audio_ids = self.audio_ids.to_pylist()
        for index in indices:
            if path := self.find_file(index):
                with suppress(OSError):
                    audio_ids[index] = compute_audio_id(path)
        return replace(self, audio_ids=to_string_array(audio_ids))


def locate_clips(names: Column, directory: str) -> Column:
    """Return the absolute path of each of the `names` that exists relative to `directory`, and otherwise null."""
    parents = pc.replace_substring_regex(names, r"[^/]+$", "")
    existing_names: list[str] = []
    paths: list[str] = []
    for parent in pc.unique(parents).to_pylist():  # one listing per directory is faster than one query per file
        with (
            suppress(OSError, ValueError),
            os.scandir(os.path.abspath(os.path.join(directory, unescape_path(parent)))) as entries,
        ):
            files = [entry for entry in entries if entry.is_file()]
            existing_names += (parent + escape_path(file.name) for file in files)
            paths += (escape_path(file.path) for file in files)
    return to_string_array(paths).take(pc.index_in(names, to_string_array(existing_names)))


def match_clips(clips: ClipList, labeled_clips: ClipList, origin: str, by_stem: bool = True) -> IntArray:
    """Return the index in `labeled_clips` of each of the `clips`, or -1. `origin` names the labels in messages.

    Two clips that both have an audio ID match only if it is equal. Others match by path, or else by `match_names`.
    """
    matches = np.full(len(clips), -1)
    has_label_id = to_bool_array(labeled_clips.audio_ids.is_valid())
    if has_label_id.any():
        clips = _complete_audio_ids(clips, labeled_clips.names.filter(has_label_id))
        matches = _match_audio_ids(clips, labeled_clips, origin)
    is_available = ~np.isin(np.arange(len(labeled_clips)), matches, kind="table")
    if (rows := np.flatnonzero(is_available & ~has_label_id)).size:
        _match_locations(matches, np.flatnonzero(matches < 0), clips, rows, labeled_clips, origin, by_stem)
    if (rows := np.flatnonzero(is_available & has_label_id)).size:
        indices = np.flatnonzero((matches < 0) & to_bool_array(clips.audio_ids.is_null()))
        _match_locations(matches, indices, clips, rows, labeled_clips, origin, by_stem=False)
        if count := int((matches[indices] >= 0).sum()):
            logger.warning(f"{origin}: matched {format_count(count, 'clip')} by name, for lack of an audio_id.")
    return matches


def _match_locations(
    matches: IntArray,
    indices: IntArray,
    clips: ClipList,
    rows: IntArray,
    labeled_clips: ClipList,
    origin: str,
    by_stem: bool,
) -> None:
    """Set `matches[indices]` to those `rows` of `labeled_clips` that have an equal path, or else a matching name."""
    if labeled_clips.paths.null_count < len(labeled_clips):
        row_indices = find_indices(clips.get_absolute_paths().take(indices), labeled_clips.paths.take(rows))
        matches[indices] = np.append(rows, -1)[row_indices]
        indices = indices[row_indices < 0]
        rows = np.delete(rows, row_indices[row_indices >= 0])
    by_stem = by_stem and not (matches >= 0).any()
    row_indices = match_names(take_rows(clips.names, indices), take_rows(labeled_clips.names, rows), origin, by_stem)
    matches[indices] = np.append(rows, -1)[row_indices]


def _complete_audio_ids(clips: ClipList, label_names: Column) -> ClipList:
    """Compute the missing audio IDs of the existing `clips` that have the stem of one of the `label_names`."""
    if not clips.audio_ids.null_count:
        return clips
    is_namesake = pc.is_in(pc.utf8_lower(get_stems(clips.names)), pc.utf8_lower(get_stems(label_names)))
    return clips.compute_audio_ids(
        np.flatnonzero(to_bool_array(pc.and_(is_namesake, clips.audio_ids.is_null()))).tolist()
    )


def _match_audio_ids(clips: ClipList, labeled_clips: ClipList, origin: str) -> IntArray:
    """Match clips one-to-one by audio ID. Among identical files, the names decide, and then the order."""
    indices_by_id, rows_by_id = (_group_indices(side.audio_ids) for side in (clips, labeled_clips))
    matches = np.full(len(clips), -1)
    for audio_id in indices_by_id.keys() & rows_by_id.keys():
        indices = indices_by_id[audio_id]
        rows = rows_by_id[audio_id]
        if len(indices) + len(rows) > 2:
            row_indices = match_names(clips.names.take(indices), labeled_clips.names.take(rows), origin, by_stem=False)
            matches[indices] = np.append(rows, -1)[row_indices]
            rows = np.setdiff1d(rows, matches[indices]).tolist()
            indices = [index for index in indices if matches[index] < 0]
        for index, row in zip(indices, rows):
            matches[index] = row
    return matches


def _group_indices(values: Column) -> dict[str, list[int]]:
    indices_by_value = defaultdict(list)
    for index, value in enumerate(values.to_pylist()):
        if value is not None:
            indices_by_value[value].append(index)
    return indices_by_value


def verify_overrides(names: Sequence[str], known_paths: Sequence[set[str]], directory: str, origin: str) -> list[bool]:
    """Return whether each of the `names` in a later label file denotes the clip that it matches by name.

    `known_paths` contains the existing files of each matched clip, and `directory` contains the label file `origin`. A
    name that exists relative to `directory` or to the working directory denotes that file. Any other name is rejected
    if its directories contradict the clip's path, or if it also denotes other audio below those two directories.
    """
    roots = list(dict.fromkeys(map(os.path.abspath, (directory, os.curdir))))
    relative_paths = [os.path.normpath(unescape_path(name).replace("\\", "/")) for name in names]
    directories_by_entry: dict[str, list[str]] | None = None
    results = []
    for name, relative_path, paths in zip(names, relative_paths, known_paths):
        own_path = next(filter(os.path.isfile, (os.path.join(root, relative_path) for root in roots)), None)
        results.append(not (own_path and paths) or _has_equal_file(own_path, paths))
        if own_path or not paths:
            continue
        if directories_by_entry is None:
            directories_by_entry = _index_entries(
                roots, {Path(path).parts[0] for path in relative_paths if Path(path).parts}
            )
        candidates = (
            os.path.join(parent, relative_path)
            for parent in directories_by_entry.get("".join(Path(relative_path).parts[:1]), ())
        )
        name_collisions = [path for path in candidates if os.path.isfile(path) and not _has_equal_file(path, paths)]
        if name_collisions or not any(_has_path_suffix(path, name) for path in paths):
            raise AsctoolError(
                f"{origin}: {name} is ambiguous, because it could be {min(paths)} or "
                f"{format_truncated_list(name_collisions) or 'a file in another directory'}; "
                "write the clip's path relative to the label file, or save the review again to record its audio_id"
            )
    return results


def _has_equal_file(path: str, other_paths: set[str]) -> bool:
    return any(os.path.samefile(path, other) or filecmp.cmp(path, other, shallow=False) for other in other_paths)


def _has_path_suffix(path: str, name: str) -> bool:
    return bool(match_names(to_string_array([name]), to_string_array([escape_path(path)]), name, by_stem=False)[0] == 0)


def _index_entries(roots: Sequence[str], entry_names: set[str]) -> dict[str, list[str]]:
    """Return the directories near `roots` that contain each of the `entry_names`."""
    directories_by_entry = defaultdict(list)
    for root in roots:
        for directory, names in _list_directories(root, _NAMESAKE_SEARCH_DEPTH):
            for name in entry_names.intersection(names):
                directories_by_entry[name].append(directory)
    return directories_by_entry


def _list_directories(directory: str, depth: int) -> Iterator[tuple[str, list[str]]]:
    """Yield `directory` and its visible subdirectories down to `depth`, each with the names of its entries."""
    with suppress(OSError):
        entries = list(os.scandir(directory))
        yield directory, [entry.name for entry in entries]
        for entry in entries:
            if depth and not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                yield from _list_directories(entry.path, depth - 1)
