"""Predefined folds, from the file lists in `evaluation_setup/` or from a `fold` column."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import factorize_sorted, list_unique_values, to_bool_array, to_string_array
from asctool.files.names import parse_fold_number
from asctool.files.tables.layout import normalize_column_name
from asctool.files.tables.row_errors import reject_rows

FOLD_FILE_NAME = re.compile(r"fold(\d+)_(train|test|evaluate)\.(txt|csv|tsv)", re.IGNORECASE)
SPLIT_COLUMNS = ("split", "subset")
_TRAINING_SPLITS = {"train", "training", "val", "valid", "validate", "validation", "dev", "development"}
_TEST_SPLITS = {"test", "testing", "eval", "evaluate", "evaluation"}
_SPLITS = _TRAINING_SPLITS | _TEST_SPLITS

FoldFiles = dict[int, dict[str, Path]]
"""The file lists by fold number, and then by `train`, `test` or `evaluate`."""


@dataclass(frozen=True)
class Fold:
    """The indices of one fold's training clips and test clips."""

    train: IntArray
    test: IntArray


def is_split_name(name: str) -> bool:
    """Return whether `name` denotes a split, as `Train`, `test` and `fold3` do."""
    return name.lower() in _SPLITS or bool(re.fullmatch(r"(?i)fold[ _-]?\d{1,9}", name))


def validate_split_values(table: pa.Table, header: str) -> None:
    """Reject unknown values in the `fold` column of `table` if it contains splits. `header` is its original name.

    Any other name defines a fold, which would be trained on the test clips.
    """
    names = list_unique_values(table["fold"])
    if normalize_column_name(header) in SPLIT_COLUMNS or any(name.lower() in _SPLITS for name in names):
        unknown_names = [
            name for name in names if not is_split_name(name) and parse_fold_number(name.removeprefix("-")) is None
        ]
        is_unknown = to_bool_array(pc.is_in(table["fold"], to_string_array(unknown_names)))
        reject_rows(table, is_unknown, "the split is unknown", "use train, validation or test", table["fold"])


def find_fold_files(directory: Path) -> FoldFiles:
    """Return the fold lists in `directory/evaluation_setup`, or in `directory` if it has that name."""
    setup_directory = directory if directory.name == "evaluation_setup" else directory / "evaluation_setup"
    fold_files: FoldFiles = {}
    for path in sorted(setup_directory.glob("*")):
        if match := FOLD_FILE_NAME.fullmatch(path.name):
            fold_files.setdefault(int(match[1]), {})[match[2].lower()] = path
    return fold_files


def parse_fold_column(table: pa.Table, clip_indices: IntArray) -> dict[int, Fold]:
    """Return the folds by number from the `fold` column of `table`. `clip_indices` has the clip of each row.

    A clip with an empty cell is used only for training. The values `train` and `test` define a single fold.
    """
    codes, values = factorize_sorted(pc.utf8_lower(table["fold"]))
    names = values.to_pylist()
    test_names = [name for name in names if name not in (None, "-1") and name not in _TRAINING_SPLITS]
    fold_by_name = {name: number for name in test_names if (number := parse_fold_number(name)) is not None}
    if fold_by_name:
        is_invalid = np.isin(codes, [names.index(name) for name in test_names if name not in fold_by_name])
        reject_rows(table, is_invalid, "the fold is not an integer", "correct it, or leave it empty", table["fold"])
    elif set(test_names) <= _TEST_SPLITS:
        fold_by_name = dict.fromkeys(test_names, 1)
    else:
        fold_by_name = {name: fold_number for fold_number, name in enumerate(test_names, 1)}
    row_folds = np.array([fold_by_name.get(name, -1) for name in names])[codes]
    folds = {}
    for fold_number in sorted(set(fold_by_name.values())):
        is_test = np.bincount(clip_indices[row_folds == fold_number], minlength=clip_indices.max() + 1) > 0
        folds[fold_number] = Fold(np.flatnonzero(~is_test), np.flatnonzero(is_test))
    return folds
