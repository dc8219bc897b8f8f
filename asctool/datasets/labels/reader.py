"""The label reader of all commands. It reads tables, tracks and directories, with their folds and recordings."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import get_column_or_nulls, to_string_array
from asctool.datasets.labels.column_mapping import ColumnMapping, ColumnsArgument
from asctool.datasets.labels.directories import split_common_directory
from asctool.datasets.labels.discovery import find_other_dataset_directories, list_adjacent_label_files
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.labels.matching import ClipList
from asctool.datasets.labels.merging import RELATIVE_PATH_COLUMN, LabelSource, merge_labels
from asctool.datasets.labels.sources import SourceReader
from asctool.datasets.labels.table import AUDIO_ID_COLUMN, LabelTableReader
from asctool.datasets.recordings import find_recordings
from asctool.errors import UsageError
from asctool.files.sources import PathLike, Source, escape_path, to_path_list, unescape_path

LabelPaths = PathLike | Sequence[PathLike]


@dataclass(frozen=True)
class LabelOptions:
    """The values of `--labels`, `--group-by`, `--label-regex`, `--label-column` and `--columns`."""

    paths: tuple[str, ...] = ()
    group_by: str | None = None
    label_regex: str | None = None
    label_column: str | None = None
    columns: tuple[ColumnMapping, ...] = ()

    @classmethod
    def from_arguments(
        cls,
        labels: LabelPaths | None,
        group_by: str | None = None,
        label_regex: str | None = None,
        label_column: str | None = None,
        columns: ColumnsArgument | None = None,
    ) -> Self:
        """Validate the arguments of a command and return them as options."""
        options = cls(
            tuple(to_path_list(labels or ())), group_by, label_regex, label_column, ColumnMapping.parse(columns)
        )
        if label_regex and options.maps_label:
            raise UsageError("--label-regex and a label column both specify the class; pass only one of them")
        return options

    @property
    def mappings(self) -> tuple[ColumnMapping, ...]:
        """The values of `--columns`, followed by `--label-column` as a mapping."""
        return self.columns + ColumnMapping.parse(self.label_column and {"label": self.label_column})

    @property
    def maps_label(self) -> bool:
        """Whether an option selects the column that contains the class."""
        return any("label" in dict(mapping.assignments) for mapping in self.mappings)

    def to_receipt(self) -> dict[str, object]:
        """Return the value that identifies these options in a receipt."""
        return {
            "paths": self.paths,
            "group_by": self.group_by,
            "label_regex": self.label_regex,
            "label_column": self.label_column,
            **self.columns_to_receipt(),
        }

    def columns_to_receipt(self) -> dict[str, object]:
        """Return the receipt entry of `--columns`, or no entry if it is not set."""
        return {"columns": [mapping.assignments for mapping in self.columns]} if self.columns else {}

    def read(self, input_clips: ClipList | None = None) -> Labels:
        """Read and merge the labels from `paths`. `input_clips` are the clips to be labelled, if they are known."""
        return self.merge(self.read_sources(), input_clips)

    def read_sources(self) -> list[LabelSource]:
        """Read the labels from each of the `paths`. Paths that are named after splits form one source."""
        reader = self._create_source_reader()
        sources = reader.read_paths(self.paths)
        reader.table_reader.validate_mappings_applied()
        return sources

    def merge(self, sources: Sequence[LabelSource], input_clips: ClipList | None) -> Labels:
        """Merge `sources`. If several label the same one of the `input_clips`, the later one overrides the earlier."""
        return self._assign_recordings(
            merge_labels(sources, ClipList.from_columns(to_string_array([])) if input_clips is None else input_clips)
        )

    def merge_for_files(self, sources: Sequence[LabelSource], files: Sequence[Source]) -> tuple[Labels, IntArray]:
        """Merge `sources` for the audio `files`. Return the labels, and each file's index in `Labels.clips`, or -1."""
        clips = ClipList.from_columns(
            to_string_array([file.name for file in files]),
            paths=to_string_array([escape_path(file.path) for file in files]),
        )
        if any(
            get_column_or_nulls(source.labels.clips, AUDIO_ID_COLUMN).null_count < len(source.labels.clips)
            for source in sources
        ):
            clips = clips.compute_audio_ids(range(len(clips)))
        labels = self.merge(sources, clips)
        return labels, labels.find_clips(clips.names, clips.audio_ids, clips.paths)

    def read_for_clips(self, clips: ClipList) -> tuple[Labels, IntArray]:
        """Return the labels of a store's `clips`, and the index in `Labels.clips` of each, or -1.

        Without `paths`, the labels are discovered in the directory from which the clips were extracted.
        """
        if self.paths:
            labels = self.read(clips)
            return labels, labels.find_clips(clips.names, clips.audio_ids, clips.paths)
        # A name can lack the directory that names the class, but the path contains it.
        paths = pc.coalesce(clips.paths, clips.names)
        directory, names = split_common_directory(paths.to_pylist())
        common_name = split_common_directory(clips.names.to_pylist())[0]
        has_several_roots = not common_name  # as after `extract 2023/ 2024/`
        reader = self._create_source_reader()
        rows = None
        if os.path.isabs(directory) and os.access(root := Path(unescape_path(directory)), os.R_OK):
            if directories := find_other_dataset_directories(root, names, common_name):
                options = replace(self, paths=tuple(map(str, directories)))
                return options.read_for_clips(replace(clips, names=paths))
            rows = reader.read_directory(
                root, lambda: [*names, *list_adjacent_label_files(root, names)], has_several_roots
            )
        rows = rows or reader.read_names(directory.rstrip("/") or "the file names", names, has_several_roots)
        labels = self._assign_recordings(reader.build_labels(rows))
        reader.table_reader.validate_mappings_applied()
        if not rows.table.is_from_file:
            return labels, np.arange(len(clips))
        return labels, labels.find_clips(paths, clips.audio_ids, paths)

    def _create_source_reader(self) -> SourceReader:
        table_reader = LabelTableReader(self.mappings, has_several_paths=len(self.paths) > 1)
        return SourceReader(table_reader, self.label_regex, self.group_by, self.maps_label)

    def _assign_recordings(self, labels: Labels) -> Labels:
        """Return `labels` with a complete `recording` column. A clip without a recording ID gets its file name."""
        clips = labels.clips
        names = clips[RELATIVE_PATH_COLUMN if RELATIVE_PATH_COLUMN in clips.column_names else "file"].combine_chunks()
        first_spans = np.flatnonzero(np.diff(labels.spans.clip, prepend=-1))
        clip_classes = to_string_array(labels.classes).take(labels.spans.label[first_spans])
        recordings, grouping = find_recordings(clips, names, clip_classes, self.group_by, labels.grouping)
        clips = clips.select([name for name in clips.column_names if name not in (RELATIVE_PATH_COLUMN, "recording")])
        clips = clips.append_column("recording", pc.coalesce(recordings, clips["file"]))
        return replace(labels, clips=clips, grouping=grouping, has_recording_ids=recordings.null_count < len(clips))
