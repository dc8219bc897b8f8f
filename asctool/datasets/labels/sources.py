"""Reading of one path of `--labels`: a table, a table per split, fold lists, tracks or class directories."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import (
    Column,
    combine_codes,
    factorize_column,
    factorize_sorted,
    get_column_or_nulls,
    take_rows,
    to_bool_array,
    to_string_array,
)
from asctool.datasets.labels.class_names import merge_unicode_variants, validate_class_spelling
from asctool.datasets.labels.directories import (
    SPLIT_USAGE,
    infer_directory_classes,
    infer_directory_splits,
)
from asctool.datasets.labels.discovery import (
    find_clips_and_tracks,
    find_label_tables,
    get_split_name,
    list_dataset_files,
)
from asctool.datasets.labels.folds import (
    FOLD_FILE_NAME,
    Fold,
    FoldFiles,
    find_fold_files,
    is_split_name,
    parse_fold_column,
)
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.labels.matching import locate_clips
from asctool.datasets.labels.merging import LabelSource
from asctool.datasets.labels.spans import build_spans
from asctool.datasets.labels.table import AUDIO_ID_COLUMN, LabelTable, LabelTableReader, set_column
from asctool.datasets.recordings import extract_pattern, find_group_column
from asctool.errors import AsctoolError, format_count, format_truncated_list, logger
from asctool.files.sources import STDIN, PathLike
from asctool.files.tables.row_errors import ORIGIN_COLUMN, ROW_NUMBER_COLUMN, build_origin_column, reject_rows


@dataclass(frozen=True)
class SourceRows:
    """The label rows of one path, before they are converted to clips and spans."""

    origin: str
    table: LabelTable
    fold_files: FoldFiles | None = None


@dataclass(frozen=True)
class SourceReader:
    """Reads the label files and directories of one command. See `LabelOptions` for the options."""

    table_reader: LabelTableReader
    label_regex: str | None
    group_by: str | None
    maps_label: bool

    def read_paths(self, paths: Sequence[str]) -> list[LabelSource]:
        """Read each of the `paths`. Those that are named after splits form one source."""
        split_paths = [Path(path) for path in paths if get_split_name(Path(path))]
        if len(set(map(get_split_name, split_paths))) < 2:
            split_paths = []
        sources = []
        for path in paths:
            if Path(path) not in split_paths:
                sources.append(LabelSource(self.build_labels(self._read_path(path)), str(_get_directory(Path(path)))))
            elif Path(path) == split_paths[0]:
                directory = os.path.commonpath(
                    [os.path.abspath(_get_directory(split_path)) for split_path in split_paths]
                )
                sources.append(
                    LabelSource(self.build_labels(self._read_splits(split_paths, Path(directory))), directory)
                )
        return sources

    def _read_path(self, path: str) -> SourceRows:
        if Path(path).is_dir():
            return self.read_directory(Path(path), partial(list_dataset_files, Path(path)))
        match = FOLD_FILE_NAME.fullmatch(Path(path).name)
        # A test list contains only file names. Their labels are in the label table of its data set.
        if (
            match
            and match[2].lower() == "test"
            and (meta := self._read_label_tables(Path(path).absolute().parent.parent))
        ):
            rows = meta.table.rows
            is_listed = pc.is_in(rows["file"], self.table_reader.read(path, needs_labels=False).rows["file"])
            return replace(meta, table=replace(meta.table, rows=rows.filter(is_listed)))
        return SourceRows("standard input" if path == STDIN else path, self._read_table(path))

    def _read_label_tables(self, directory: Path) -> SourceRows | None:
        """Read the label table of `directory`, or its table for each split. Return None if it has neither."""
        if not (paths := find_label_tables(directory)):
            return None
        logger.info(f"Labels are read from {format_truncated_list(paths, 6)}.")
        if len(paths) > 1 or (
            get_split_name(paths[0]) and is_split_name(paths[0].parent.name) and paths[0].parent != directory
        ):
            return self._read_splits(paths, directory)
        return SourceRows(str(paths[0]), self._read_table(paths[0]))

    def _read_splits(self, paths: Sequence[Path], directory: Path) -> SourceRows:
        """Read `paths` as one table, in which each path's name is the split of its rows unless they have a fold.

        A clip in a split's directory is named relative to `directory`, because each split can have a `001.wav`.
        """
        tables = []
        for path in paths:
            table = self._read_path(str(path)).table
            split = get_split_name(path) or ""
            files = table.rows["file"]
            for clip_directory in _get_directory(path), _get_directory(path) / split:
                if (prefix := Path(os.path.relpath(clip_directory, directory)).as_posix()) != ".":
                    is_inside = locate_clips(table.rows["file"], str(clip_directory)).is_valid()
                    is_relative = pc.invert(pc.match_substring_regex(table.rows["file"], r"^(/|[A-Za-z]:)"))
                    files = pc.if_else(
                        pc.and_(is_inside, is_relative),
                        pc.binary_join_element_wise(prefix, table.rows["file"], "/"),
                        files,
                    )
            folds = table.rows["fold"] if "fold" in table.rows.column_names else pa.repeat(split, len(files))
            tables.append(replace(table, rows=set_column(set_column(table.rows, "file", files), "fold", folds)))
        origin = ", ".join(map(str, paths))
        logger.info(f"The names of {origin} define the split. {SPLIT_USAGE}")
        return SourceRows(origin, _concatenate_tables(tables, origin))

    def read_directory(
        self, directory: Path, list_files: Callable[[], list[str]], has_several_roots: bool = False
    ) -> SourceRows:
        """Read the first source that exists: label tables, fold lists, tracks, or the clips' paths.

        `list_files` returns the relative paths of the clips and of the files that could be tracks.
        """
        fold_files = find_fold_files(directory)
        if rows := self._read_label_tables(directory):
            return replace(rows, fold_files=fold_files)
        origin = str(directory)
        if fold_files:
            paths = [files[split] for files in fold_files.values() for split in ("train", "evaluate") if split in files]
            if not paths:
                raise AsctoolError(f"{directory}: its fold lists contain no labels; add the data set's meta file")
            logger.info(f"Labels are read from the fold lists in {paths[0].parent}.")
            return SourceRows(origin, _concatenate_tables(list(map(self._read_table, paths)), origin), fold_files)
        clips, tracks = find_clips_and_tracks(directory, list_files(), include_tracks=self.label_regex is None)
        if tracks:
            logger.info(f"Labels are read from {format_count(len(tracks), 'track')} ({format_truncated_list(tracks)}).")
            table = _concatenate_tables(
                [_assign_clip(self._read_table(path), clip) for path, clip in tracks.items()], origin
            )
            return SourceRows(origin, replace(table, rows=_add_directory_splits(table.rows)))
        if not clips:
            raise AsctoolError(f"{directory}: contains neither labels nor clips; check the path")
        return self.read_names(origin, clips, has_several_roots)

    def _read_table(self, path: PathLike) -> LabelTable:
        return self.table_reader.read(os.fspath(path), needs_labels=self.label_regex is None)

    def read_names(self, origin: str, names: list[str], has_several_roots: bool) -> SourceRows:
        """Derive one row from each of the `names`, whose class is given by `--label-regex` or by its directory.

        With `has_several_roots`, the outermost directories can be separate data sets that contain the same classes.
        """
        columns = {
            "file": to_string_array(names),
            ROW_NUMBER_COLUMN: np.arange(len(names)),
            ORIGIN_COLUMN: build_origin_column(origin, len(names)),
        }
        if not self.label_regex:
            columns["label"] = to_string_array(infer_directory_classes(names, origin, has_several_roots))
        return SourceRows(origin, LabelTable(_add_directory_splits(pa.table(columns)), is_from_file=False))

    def build_labels(self, source: SourceRows) -> Labels:
        """Convert the rows of `source` to clips, spans and folds."""
        origin = source.origin
        table = source.table
        rows = table.rows
        if not len(rows):
            raise AsctoolError(f"{origin}: labels no clip or time interval; fill in the labels, or correct the times")
        if self.label_regex:
            rows = set_column(rows, "label", extract_pattern(rows["file"], self.label_regex, "--label-regex"))
        rows = set_column(rows, "label", merge_unicode_variants(rows["label"]))
        class_indices, classes = factorize_sorted(rows["label"])
        validate_class_spelling(classes.to_pylist(), origin, rows if table.is_from_file else None)
        clip_keys = pc.replace_substring(rows["file"], "\\", "/"), get_column_or_nulls(rows, AUDIO_ID_COLUMN)
        clip_indices, first_rows = combine_codes(*(factorize_column(keys)[0] for keys in clip_keys))
        per_row_columns = (ROW_NUMBER_COLUMN, ORIGIN_COLUMN, "start_s", "end_s", "fold")
        clips = take_rows(rows.select([name for name in rows.column_names if name not in per_row_columns]), first_rows)
        if len(clips) < len(rows) and (group_column := find_group_column(self.group_by or "recording", rows)):
            clips = set_column(clips, group_column, _get_clip_recordings(rows, group_column, clip_indices))
        spans, row_indices = build_spans(rows, clip_indices, class_indices)
        labels = Labels(
            origin,
            clips,
            classes.to_pylist(),
            spans,
            span_rows=take_rows(rows.select([ROW_NUMBER_COLUMN, ORIGIN_COLUMN]), row_indices),
            grouping=table.recording_source,
        )
        if source.fold_files:
            compare_labels = not (self.label_regex or self.maps_label or labels.has_segments)
            folds = {
                fold: _read_fold(self.table_reader, labels, files, compare_labels)
                for fold, files in sorted(source.fold_files.items())
            }
            return replace(labels, folds=folds)
        return replace(labels, folds=parse_fold_column(rows, clip_indices)) if "fold" in rows.column_names else labels


def _add_directory_splits(rows: pa.Table) -> pa.Table:
    splits = None if "fold" in rows.column_names else infer_directory_splits(rows["file"].to_pylist())
    return set_column(rows, "fold", to_string_array(splits)) if splits else rows


def _get_directory(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _concatenate_tables(tables: list[LabelTable], origin: str) -> LabelTable:
    if len({"start_s" in table.rows.column_names for table in tables}) > 1:
        raise AsctoolError(f"{origin}: only some of the label files have segments; add a start and an end to all")
    rows = pa.concat_tables([table.rows for table in tables], promote_options="default")
    return LabelTable(rows, max(table.recording_source for table in tables))


def _assign_clip(table: LabelTable, clip: str | None) -> LabelTable:
    """Set a track's `file` column to `clip`, the clip in the same directory, unless the track refers to other clips.

    The track's own value is unreliable: the name can recur in other directories, and the files can have been moved.
    """
    stems = {Path(name.replace("\\", "/")).stem for name in pc.unique(table.rows["file"]).to_pylist()}
    if clip is None or not (table.is_track or stems == {Path(clip).stem}):
        return table
    return replace(table, rows=set_column(table.rows, "file", pa.repeat(clip, len(table.rows))))


def _get_clip_recordings(rows: pa.Table, column_name: str, clip_indices: IntArray) -> Column:
    """Return each clip's value of `column_name`, from any of its `rows` that has one. Reject conflicting values."""
    values = get_column_or_nulls(rows, column_name)
    codes = factorize_column(values)[0]
    is_filled = to_bool_array(values.is_valid())
    selected_rows = np.zeros(clip_indices.max() + 1, int)
    selected_rows[clip_indices] = np.arange(len(rows))
    selected_rows[clip_indices[is_filled]] = np.flatnonzero(is_filled)
    if len(conflicts := np.flatnonzero(is_filled & (codes != codes[selected_rows[clip_indices]]))):
        mask = np.isin(np.arange(len(rows)), [conflicts[0], selected_rows[clip_indices[conflicts[0]]]])
        reject_rows(
            rows,
            mask,
            f"{rows['file'][int(conflicts[0])]} has two recordings",
            "use the same recording in all its rows",
            values,
        )
    return values.take(selected_rows)


def _read_fold(table_reader: LabelTableReader, labels: Labels, files: dict[str, Path], compare_labels: bool) -> Fold:
    """Read one fold from its lists. With `compare_labels`, the labels in the lists must equal those in `labels`."""

    def read_clip_indices(path: Path) -> IntArray:
        rows = table_reader.read(str(path), needs_labels=False).rows
        codes, names = factorize_column(rows["file"])
        clip_indices = labels.find_clips(names)[codes]
        reject_rows(rows, clip_indices < 0, f"a clip is not in {labels.origin}", "add it to that file", rows["file"])
        if compare_labels and "label" in rows.column_names:
            differs = to_bool_array(pc.not_equal(rows["label"], labels.clips["label"].take(clip_indices)))
            reject_rows(
                rows,
                differs,
                f"the label differs from that in {labels.origin}",
                "use the same label in both files",
                rows["file"],
            )
        return np.unique(clip_indices)

    if not (test_file := files.get("evaluate") or files.get("test")):
        raise AsctoolError(f"{files['train']}: has no corresponding test list; add the fold's `_evaluate` file")
    test = read_clip_indices(test_file)
    train = read_clip_indices(files["train"]) if "train" in files else np.setdiff1d(np.arange(len(labels.clips)), test)
    return Fold(train, test)
