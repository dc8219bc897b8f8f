"""Classification and calibration metrics of trials."""

from typing import Any

import numpy as np

from asctool.arrays import FloatArray
from asctool.evaluation.alignment import Alignment
from asctool.evaluation.intervals import compute_intervals
from asctool.evaluation.scores import ClassScores, FoldScores, ReliabilityBin, Scores, SubsetScores
from asctool.evaluation.trials import NO_LABEL, Trials
from asctool.postprocessing.system import NO_FOLD

_CALIBRATION_BIN_COUNT = 15


def _compute_ratio(numerator: Any, denominator: Any) -> float | None:
    return float(numerator / denominator) if denominator else None


def _round_weight(weight: Any) -> int | float:
    """Return a clip count as an int, and a duration in seconds rounded to 6 decimals."""
    return int(weight) if float(weight).is_integer() else round(float(weight), 6)


def _compute_confusion_matrix(trials: Trials) -> FloatArray:
    """Return the summed weights by true class (rows) and predicted class (columns), plus a column for `NO_LABEL`."""
    class_count = len(trials.classes)
    columns = np.where(trials.predicted == NO_LABEL, class_count, trials.predicted)
    sums = np.bincount(trials.truth * (class_count + 1) + columns, trials.weight, class_count * (class_count + 1))
    return sums.reshape(class_count, class_count + 1).astype(float)


def _compute_class_scores(trials: Trials) -> dict[str, ClassScores]:
    matrix = _compute_confusion_matrix(trials)
    totals = zip(matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0), matrix[:, NO_LABEL])
    return {
        name: ClassScores(
            support=_round_weight(support),
            correct=_round_weight(correct),
            recall=_compute_ratio(correct, support),
            precision=_compute_ratio(correct, predicted),
            f1=_compute_ratio(2 * correct, support + predicted),
            no_label=_round_weight(unlabeled),
        )
        for name, (correct, support, predicted, unlabeled) in zip(trials.classes, totals)
    }


def _compute_reliability_bins(trials: Trials) -> list[ReliabilityBin] | None:
    """Return the non-empty confidence bins, or None if the system has no probabilities."""
    if trials.confidence is None:
        return None
    valid_mask = ~np.isnan(trials.confidence)
    confidence = trials.confidence[valid_mask]
    bin_indices = np.clip(np.ceil(confidence * _CALIBRATION_BIN_COUNT).astype(int) - 1, 0, _CALIBRATION_BIN_COUNT - 1)
    weights = trials.weight[valid_mask]
    sums = (np.bincount(bin_indices, weights * values) for values in (1, confidence, trials.correct[valid_mask]))
    return [
        ReliabilityBin(_round_weight(support), float(confidence_sum / support), float(correct / support))
        for support, confidence_sum, correct in zip(*sums)
        if support
    ]


def compute_subset_scores(trials: Trials) -> SubsetScores:
    """Return the accuracies, the log loss and the class scores of `trials`."""
    classes = _compute_class_scores(trials)
    support = trials.weight.sum()
    correct = trials.weight @ trials.correct
    return SubsetScores(
        support=_round_weight(support),
        correct=_round_weight(correct),
        accuracy=float(correct / support),
        macro_accuracy=float(np.mean([scores.recall for scores in classes.values() if scores.recall is not None])),
        log_loss=None
        if trials.true_probability is None
        else float(-np.log(np.maximum(trials.true_probability, np.finfo(float).eps)) @ trials.weight / support),
        classes=classes,
    )


def compute_scores(alignment: Alignment, has_segments: bool) -> Scores:
    """Return all scores except `by` and `comparisons`. With `has_segments`, the trials are weighted by seconds."""
    trials = alignment.trials
    overall = compute_subset_scores(trials)
    bins = _compute_reliability_bins(trials)
    folds = [
        FoldScores(**vars(compute_subset_scores(trials[trials.fold == fold])), fold=fold)
        for fold in np.unique(trials.fold).tolist()
        if fold != NO_FOLD
    ]
    recording_count = int(np.count_nonzero(np.bincount(trials.recording)))
    return Scores(
        clips=len(np.unique(trials.clip_fold_ids)) if has_segments else len(trials),
        unit="seconds" if has_segments else "clips",
        recordings=recording_count,
        coverage=alignment.coverage,
        absent_folds=alignment.absent_folds,
        **vars(overall),
        fold_mean_accuracy=float(np.mean([fold.accuracy for fold in folds])) if folds else None,
        macro_f1=float(np.mean([scores.f1 for scores in overall.classes.values() if scores.f1 is not None])),
        calibration_error=_compute_ratio(
            sum(bin.support * abs(bin.confidence - bin.accuracy) for bin in bins or []),
            sum(bin.support for bin in bins or []),
        ),
        folds=folds or None,
        confusion=[[_round_weight(cell) for cell in row] for row in _compute_confusion_matrix(trials)[:, :NO_LABEL]],
        reliability=bins,
        caveats=alignment.caveats,
        intervals=compute_intervals(trials, recording_count),
        ok_share=None if trials.is_ok is None else _compute_ratio(trials.weight @ trials.is_ok, trials.weight.sum()),
        ok_accuracy=None
        if trials.is_ok is None
        else _compute_ratio(trials.weight @ (trials.is_ok & trials.correct), trials.weight @ trials.is_ok),
    )
