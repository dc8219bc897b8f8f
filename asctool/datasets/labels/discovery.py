"""Discovery of the label files and clips in a data set's directory."""

import os
import posixpath
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, to_string_array
from asctool.datasets.labels.folds import FOLD_FILE_NAME, find_fold_files, is_split_name
from asctool.datasets.labels.table import get_track_stem
from asctool.errors import AsctoolError, SkipCallback, format_truncated_list, logger
from asctool.files.names import get_stems
from asctool.files.run_metadata import METADATA_DIRECTORY
from asctool.files.sources import ARRAY_EXTENSIONS, AUDIO_EXTENSIONS, Source, escape_path, find_sources, unescape_path
from asctool.files.tables.cells import clean_text_cells
from asctool.files.tables.layout import LABEL_COLUMNS, find_column, normalize_column_name
from asctool.files.tables.raw_reader import RawTableReader
from asctool.files.tables.schema import PROBABILITY_PREFIX
from asctool.files.tables.workbook import WORKBOOK_EXTENSIONS

_TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".parquet", ".jsonl", *WORKBOOK_EXTENSIONS)
_STANDARD_TABLE_STEMS = ("meta", "labels", "metadata", "annotations", "esc50", "urbansound8k")
_LABEL_FILE_EXTENSIONS = (*_TABLE_EXTENSIONS, ".json", ".numbers", ".textgrid", ".eaf")
_NON_LABEL_FILE_NAME = re.compile(r"readme|licen[sc]e|notice|credits|copying|eula|config|frontend", re.IGNORECASE)
_PREDICTION_COLUMNS = {"prediction", "predicted", "predicted_label", "predicted_class", "pred", "y_pred"}
_SCORE_COLUMN = re.compile(r"(^|_)(confidence|conf|score|similarity|probability|prob)(_|$)")
_ROW_LEVELS = {"clip", "window", "segment", "period"}


def is_prediction_table(reader: RawTableReader) -> bool:
    """Return whether the columns of the table are those of a classifier's output."""
    return _has_score_column(reader) or _has_prediction_columns(reader)


def _has_score_column(reader: RawTableReader) -> bool:
    head = reader.read_head() if reader.has_header else None
    headers = reader.unrecognized_header if head is None else head.column_names
    return any(_SCORE_COLUMN.search(normalize_column_name(header)) for header in headers)


def _has_prediction_columns(reader: RawTableReader) -> bool:
    if not reader.has_header or (head := reader.read_head()) is None:
        return False
    names = {normalize_column_name(header) for header in head.column_names}

    def get_distinct_values(*aliases: str) -> set[str]:
        header = find_column(head.column_names, aliases)
        if header is None or pa.types.is_nested(head[header].type):
            return set()
        return set(map(normalize_column_name, pc.unique(clean_text_cells(head[header])).drop_null().to_pylist()))

    classes = get_distinct_values(*LABEL_COLUMNS) - set(LABEL_COLUMNS)
    return (
        sum(name.startswith(PROBABILITY_PREFIX) for name in names) > 1
        or bool(get_distinct_values("level") & _ROW_LEVELS)
        or bool(names & _PREDICTION_COLUMNS and not classes)
        or bool(classes and classes <= names)  # DCASE submissions have one column per class
    )


def _exclude_prediction_tables(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` without prediction tables, which would score 100% against themselves."""
    prediction_paths = []
    for path in paths:
        has_predictions = has_scores = False
        with suppress(AsctoolError):  # the label reader reports the error later
            reader = RawTableReader(path, quiet=True)
            has_predictions = (path.parent / METADATA_DIRECTORY / path.name).exists() or _has_prediction_columns(reader)
            has_scores = _has_score_column(reader)
        if has_scores and not has_predictions and _has_standard_name(path):
            raise AsctoolError(
                f"{path}: has a confidence or score column, so it could contain labels or predictions; "
                "pass it to --labels, or move it out of the data set"
            )
        if has_predictions or has_scores:
            prediction_paths.append(path)
    if prediction_paths:
        logger.warning(
            "Prediction tables are not read as labels unless they are passed to --labels: "
            f"{format_truncated_list(prediction_paths)}."
        )
    return [path for path in paths if path not in prediction_paths]


def _can_be_label_table(path: Path) -> bool:
    return not _NON_LABEL_FILE_NAME.match(path.name) and not FOLD_FILE_NAME.fullmatch(path.name)


def warn_unused_tables(paths: Sequence[Path]) -> None:
    """Warn that `paths` are not read as labels. Documentation, configuration and fold lists are not reported."""
    if unused_paths := list(filter(_can_be_label_table, paths)):
        logger.warning(f"Not read as labels: {format_truncated_list(unused_paths)}. To use one, pass it to --labels.")


def list_tables(directory: Path) -> list[Path]:
    """Return the table files directly in `directory` and in its subdirectories `meta` and `metadata`."""
    parents = [directory, *(directory / name for name in ("meta", "metadata") if (directory / name).is_dir())]
    return [
        path
        for parent in parents
        for path in sorted(path for path in parent.iterdir() if path.name.lower().endswith(_TABLE_EXTENSIONS))
        if path.is_file() and not path.name.startswith((".", "~"))
    ]


def _has_standard_name(path: Path) -> bool:
    return path.stem.lower() in _STANDARD_TABLE_STEMS


def list_standard_tables(directory: Path) -> list[Path]:
    """Return the tables of `directory` that have a standard name, such as `labels.csv`."""
    return list(filter(_has_standard_name, list_tables(directory)))


def get_split_name(path: Path) -> str | None:
    """Return `train` for the directory `train` and the tables `train.csv`, `train_labels.csv` and `train/meta.csv`."""
    words = [
        word for word in re.split(r"[-_. ]+", path.stem.lower()) if word not in (*_STANDARD_TABLE_STEMS, "set", "split")
    ]
    name = " ".join(words) or path.absolute().parent.name
    return name if is_split_name(name) else None


def find_label_tables(directory: Path) -> list[Path]:
    """Return the table with a standard name, or else a table per split, or else the only table that is not `.txt`."""
    tables = list_tables(directory)
    other_tables = [path for path in tables if not _has_standard_name(path)]
    if candidates := _exclude_prediction_tables(list(filter(_has_standard_name, tables))):
        warn_unused_tables(other_tables)
    elif split_tables := _find_split_tables(directory, other_tables):
        warn_unused_tables([path for path in other_tables if path not in split_tables])
        return split_tables
    elif candidates := _exclude_prediction_tables(
        [path for path in other_tables if path.suffix.lower() != ".txt" and _can_be_label_table(path)]
    ):
        warn_unused_tables([path for path in tables if path.suffix.lower() == ".txt"])
    _reject_several_tables(directory, candidates)
    return candidates


def _find_split_tables(directory: Path, tables: Sequence[Path]) -> list[Path]:
    """Return the `tables` that are named after splits, or else the standard tables in the splits' directories."""
    split_directories = [path for path in sorted(directory.iterdir()) if is_split_name(path.name) and path.is_dir()]
    paths = [path for path in tables if get_split_name(path) and path.suffix.lower() != ".txt"]
    if len(paths) < 2:
        paths = [path for parent in split_directories for path in list_standard_tables(parent) if path.parent == parent]
        paths = paths if len(split_directories) > 1 else []
    paths = _exclude_prediction_tables(paths)
    for split in dict.fromkeys(map(get_split_name, paths)):
        _reject_several_tables(directory, [path for path in paths if get_split_name(path) == split])
    return paths


def _reject_several_tables(directory: Path, paths: Sequence[Path]) -> None:
    if len(paths) > 1:
        names = format_truncated_list(path.relative_to(directory) for path in paths)
        raise AsctoolError(f"{directory}: contains several label files ({names}); pass one of them to --labels")


def find_other_dataset_directories(root: Path, clips: Sequence[str], common_name: str) -> list[Path]:
    """Return the directories of a store's data sets, or nothing if that is `root`, the common directory of its clips.

    `clips` are relative to `root`, and `common_name` is the common directory of their names in the store. The data sets
    are subdirectories after `extract A/ B/`, and the parent after `extract data/` if all clips are in `data/audio/`.
    """
    stems = get_stems(to_string_array(clips))

    def has_labels(directory: Path, list_candidates: Callable[[Path], list[Path]] = list_tables) -> bool:
        with suppress(OSError):
            return bool(find_fold_files(directory)) or any(
                _labels_clips(path, stems) for path in list_candidates(directory)
            )
        return False

    if list_standard_tables(root):
        return []
    if not common_name and all("/" in clip for clip in clips):
        subdirectories = [root / unescape_path(name) for name in sorted({clip.partition("/")[0] for clip in clips})]
        are_splits = all(is_split_name(directory.name) for directory in subdirectories)
        if not are_splits and any(has_labels(directory, list_standard_tables) for directory in subdirectories):
            return subdirectories
    is_parent_named = not os.path.isabs(common_name) and root.parent.name in Path(common_name).parts[:-1]
    is_parent_dataset = is_parent_named or root.name.lower() == "audio"
    if not has_labels(root.parent, list_tables if is_parent_dataset else list_standard_tables) or has_labels(root):
        return []
    if is_parent_dataset:
        return [root.parent]
    raise AsctoolError(
        f"{root.parent}: contains a label file for the clips in {root}; "
        f"pass --labels {shlex.quote(str(root.parent))} to use it, or else --labels {shlex.quote(str(root))}"
    )


def _labels_clips(path: Path, stems: Column) -> bool:
    """Return whether the table at `path` can be discovered as labels, and refers to a clip with one of the `stems`."""
    if _has_standard_name(path) or (path.suffix.lower() != ".txt" and _can_be_label_table(path)):
        with suppress(AsctoolError):
            reader = RawTableReader(path, quiet=True)
            if (head := reader.read_head()) is not None and not _has_prediction_columns(reader):
                columns = [clean_text_cells(column) for column in head.columns if pa.types.is_string(column.type)]
                return any(pc.any(pc.is_in(get_stems(column), stems)).as_py() for column in columns)
    return False


def find_dataset_files(
    directory: Path, on_skip: SkipCallback, extra_suffixes: Sequence[str] = (), log_ignored: bool = False
) -> list[Source]:
    """Return the clips and the files with `extra_suffixes` below `directory`, except those of stores and models."""

    @cache
    def is_output_directory(parent: Path) -> bool:
        return parent != directory.absolute() and any(
            (parent / name).exists() for name in ("index.parquet", "manifest.json")
        )

    extensions = (*AUDIO_EXTENSIONS, *ARRAY_EXTENSIONS, *(suffix[1:] for suffix in extra_suffixes))
    return [
        source
        for source in find_sources([str(directory)], extensions, on_skip, directory, log_ignored)
        if source.name.lower().endswith(AUDIO_EXTENSIONS) or not is_output_directory(Path(source.path).parent)
    ]


def list_dataset_files(directory: Path) -> list[str]:
    """Return the relative paths of the clips below `directory`, and of the files that could contain labels."""
    return [source.name for source in find_dataset_files(directory, logger.debug, _LABEL_FILE_EXTENSIONS)]


def list_adjacent_label_files(directory: Path, clips: Sequence[str]) -> list[str]:
    """Return the files beside the `clips` that could contain labels. All paths are relative to `directory`."""
    names: list[str] = []
    for parent in sorted({"", *map(posixpath.dirname, clips)}):
        with suppress(OSError):
            names += (
                posixpath.join(parent, escape_path(name))
                for name in sorted(os.listdir(directory / parent))
                if name.lower().endswith(_LABEL_FILE_EXTENSIONS) and not name.startswith(".")
            )
    return names


def find_clips_and_tracks(
    directory: Path, names: Sequence[str], include_tracks: bool
) -> tuple[list[str], dict[Path, str | None]]:
    """Classify the files `names` of a `directory` without a label table. Warn about unused files that look like labels.

    Return the relative paths of the clips, and a mapping from each Audacity track or Raven table to the clip with the
    same name in the same directory, if there is one. The mapping is empty unless `include_tracks` is set.
    """
    clips = [name for name in names if not name.lower().endswith(_LABEL_FILE_EXTENSIONS)]
    tables = [directory / name for name in names if name.lower().endswith(_LABEL_FILE_EXTENSIONS)]
    clip_by_stem = {stem: clip for clip in clips for stem in (clip, clip.rpartition(".")[0])}

    def find_clip(table: Path) -> str | None:
        stem = get_track_stem(table.name) or table.name
        return clip_by_stem.get(table.relative_to(directory).with_name(stem).as_posix())

    def is_track(table: Path) -> bool:
        with suppress(AsctoolError):  # for example, an empty file
            return RawTableReader(table, quiet=True).is_annotation or find_clip(table) is not None
        return False

    tracks = [table for table in tables if include_tracks and table.suffix.lower() == ".txt" and is_track(table)]
    examined_tables = {*tracks, *(table for table in list_tables(directory) if table.suffix.lower() != ".txt")}
    warn_unused_tables([table for table in tables if table not in examined_tables])
    # Passing a directory without clips selects all its tracks explicitly, even if they are corrected timelines.
    return clips, {track: find_clip(track) for track in (_exclude_prediction_tables(tracks) if clips else tracks)}
