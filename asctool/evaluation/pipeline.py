"""The evaluation pipeline: read predictions and labels, align them, and compute scores and comparisons."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from asctool.arrow_utils import factorize_sorted
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.labels.reader import LabelOptions
from asctool.errors import AsctoolError, UsageError, format_count, format_truncated_list
from asctool.evaluation.alignment import EvaluationOverrides, align_predictions
from asctool.evaluation.class_mapping import map_systems_and_labels
from asctool.evaluation.intervals import compare_paired_accuracy
from asctool.evaluation.leaks import merge_known_recordings
from asctool.evaluation.metrics import compute_scores, compute_subset_scores
from asctool.evaluation.scores import Breakdown, Comparison, GroupScores, Scores
from asctool.evaluation.trials import Trials
from asctool.files.class_map import ClassMap
from asctool.files.tables.layout import find_column, normalize_column_name
from asctool.files.tables.reader import TableLike
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN
from asctool.files.tables.schema import PROBABILITY_PREFIX
from asctool.postprocessing.system import System, read_labeled_system, read_systems


@dataclass(frozen=True)
class Evaluation:
    """The scores of a system, and the data from which they were computed."""

    system: System
    labels: Labels
    trials: Trials
    scores: Scores
    titles: Sequence[str]
    """The display names of the system and then of each `--against` system."""


def evaluate_system(
    tables: Sequence[TableLike],
    label_options: LabelOptions,
    overrides: EvaluationOverrides,
    by: str | None = None,
    against: Sequence[TableLike] = (),
    names: Sequence[str] = (),
    class_map: ClassMap | None = None,
) -> Evaluation:
    """Score the system in `tables` against the labels. See `asctool.evaluate` for the arguments."""
    system, labels = read_labeled_system(tables, label_options)
    baselines = read_systems(against, labels)
    systems = [system, *baselines]
    if names and len(names) != len(systems):
        raise UsageError(
            f"--name was passed {format_count(len(names), 'time')} for {format_count(len(systems), 'system')}; "
            "pass it once for the evaluated system and once for each --against system"
        )
    labels = merge_known_recordings(labels, systems)
    if class_map:
        (system, *baselines), labels = map_systems_and_labels(systems, labels, class_map)
    alignment = align_predictions(system, labels, overrides, by and normalize_column_name(by))
    breakdown = _compute_breakdown(by, alignment.trials, system, labels) if by else None
    if by and not breakdown:
        raise _build_missing_column_error(by, system, labels)
    scores = replace(
        compute_scores(alignment, labels.has_segments),
        by=breakdown,
        comparisons=[_compare_systems(alignment.trials, baseline, labels, overrides, by) for baseline in baselines]
        or None,
    )
    return Evaluation(
        system, labels, alignment.trials, scores, names or _format_titles([system.name for system in systems])
    )


def _format_titles(names: list[str]) -> list[str]:
    """Strip the directories and file extensions from the systems' `names`, provided that they remain distinct."""
    short_names = [
        path.stem if os.path.isfile(path) else path.name if os.path.isdir(path) else str(path)
        for path in map(Path, names)
    ]
    return short_names if all(short_names) and len(set(short_names)) == len(names) else names


def _compare_systems(
    trials: Trials, baseline: System, labels: Labels, overrides: EvaluationOverrides, by: str | None
) -> Comparison:
    """Compare `trials` with `baseline` on their common clips, even if the two tested a clip in different folds.

    If `by` is `model`, the accuracy of each system is the mean over its models.
    """
    alignment = align_predictions(baseline, labels, overrides, by and normalize_column_name(by))
    unpaired_clips = np.setxor1d(trials.clip, alignment.trials.clip)
    trials, baseline_trials = (side[~np.isin(side.clip, unpaired_clips)] for side in (trials, alignment.trials))
    if not len(trials):
        raise UsageError(
            f"--against {baseline.name}: the two systems have no clips in common; pass predictions for the same clips"
        )
    if len(unpaired_clips) and not overrides.partial:
        raise AsctoolError(
            f"{baseline.name}: only one of the two systems has {format_count(len(unpaired_clips), 'clip')} "
            f"({labels.format_clip_names(unpaired_clips)}); predict the same clips with both, "
            "or pass --partial to compare them on their common clips"
        )
    scores = compute_scores(replace(alignment, trials=baseline_trials), labels.has_segments)
    difference, interval, p_value = compare_paired_accuracy(trials, baseline_trials)
    return Comparison(
        name=baseline.name,
        clips=len(np.unique(trials.clip_fold_ids)),
        accuracy=scores.accuracy,
        difference=difference,
        interval=interval,
        p_value=p_value,
        caveats=scores.caveats,
        macro_accuracy=scores.macro_accuracy,
        fold_mean_accuracy=scores.fold_mean_accuracy,
        macro_f1=scores.macro_f1,
        log_loss=scores.log_loss,
        intervals=scores.intervals,
        by=_compute_breakdown(by, baseline_trials, baseline, labels) if by else None,
    )


def _build_missing_column_error(by: str, system: System, labels: Labels) -> UsageError:
    headers = [
        name for name in system.table.column_names if not name.startswith((PROBABILITY_PREFIX, ROW_NUMBER_COLUMN))
    ]
    choices = format_truncated_list(dict.fromkeys([*labels.clips.column_names, *headers]), 20)
    return UsageError(f"--by {by}: neither {labels.origin} nor {system.name} has that column; choose from {choices}")


def _compute_breakdown(by: str, trials: Trials, system: System, labels: Labels) -> Breakdown | None:
    """Score `trials` for each value of the column `by` of `labels`, or else of `system`, if either has it."""
    if normalize_column_name(by) == "fold":
        column = pa.array(trials.fold, mask=trials.fold < 0)
    elif header := find_column(labels.clips.column_names, [normalize_column_name(by)]):
        column = labels.clips[header].take(trials.clip)
    elif header := find_column(system.table.column_names, [normalize_column_name(by)]):
        column = system.table[header].take(trials.row)
    else:
        return None
    codes, values = factorize_sorted(column)
    order = np.argsort(codes, kind="stable")
    group_indices = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
    return Breakdown(
        by,
        [
            GroupScores(**vars(compute_subset_scores(trials[indices])), value=value)
            for value, indices in zip(values.cast(pa.string()).to_pylist(), group_indices)
        ],
    )
