"""The folds of a training. This module must not import torch, because `train --init` uses it."""

import os
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import to_string_array
from asctool.datasets.labels.folds import Fold
from asctool.datasets.labels.table import read_label_table
from asctool.errors import AsctoolError, UsageError, format_count, format_truncated_list, logger
from asctool.files.model import format_model_stem
from asctool.files.names import match_names
from asctool.files.sources import PathLike
from asctool.training.dataset import Dataset

Splits = dict[int | None, Fold]
"""The splits by fold number. Without cross-validation, the only key is None, and its split has no test clips."""


@dataclass(frozen=True)
class PlannedSplit:
    """The clips of the model for one fold and seed."""

    fold: int | None
    seed: int
    training_clips: IntArray
    test_clips: IntArray
    caveats: tuple[str, ...] = field(default=(), kw_only=True)
    """The caveats that are specific to this model. `add_training_provenance` adds those of the data set."""

    @property
    def stem(self) -> str:
        """The name of the model file, without its extension."""
        return format_model_stem(self.fold, self.seed)


def make_splits(dataset: Dataset, cv: bool, fold_count: int | None, fold: int | None, origin: object) -> Splits:
    """Return the splits of all folds, and check that `fold` exists. `fold_count` and `fold` each imply `cv`."""
    if not cv and fold_count is None and fold is None:
        return {None: Fold(np.arange(len(dataset.files)), np.zeros(0, int))}
    splits: Splits = dict(dataset.make_folds(fold_count, origin).items())
    if fold is not None and fold not in splits:
        raise UsageError(f"--fold {fold} does not exist; the folds are {format_truncated_list(splits, 12)}")
    return splits


def apply_train_list(splits: Splits, dataset: Dataset, path: PathLike) -> Splits:
    """Return `splits` with only the training clips that the file `path` lists. The test sets are unchanged."""
    names = pc.unique(read_label_table(os.fspath(path), needs_labels=False).rows["file"])
    clips = match_names(names, to_string_array(dataset.files), path)
    if missing_names := names.filter(clips < 0).to_pylist():
        raise AsctoolError(
            f"{path}: lists {format_count(len(missing_names), 'clip')} without features or without a label "
            f"({format_truncated_list(missing_names)}); extract and label them, or remove them from the list"
        )
    subsets = {fold: Fold(np.intersect1d(split.train, clips), split.test) for fold, split in splits.items()}
    if empty_folds := [fold for fold, split in subsets.items() if not len(split.train)]:
        raise AsctoolError(f"{path}: lists no training clip of fold {empty_folds[0]}; pass a list of training clips")
    logger.info(f"Training on the {format_count(len(clips), 'clip')} in {path}, out of {len(dataset.files)}.")
    return subsets
