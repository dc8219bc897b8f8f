"""Alignment of a system's rows with the labels. Inputs that would bias the scores upwards are rejected."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import (
    combine_codes,
    factorize_column,
    get_column_or_nulls,
    list_unique_values,
    to_bool_array,
    to_float_array,
)
from asctool.datasets.labels.label_set import Labels
from asctool.errors import AsctoolError, format_count, format_set_difference, format_truncated_list, logger
from asctool.evaluation.durations import clip_labels_to_predictions
from asctool.evaluation.leaks import find_leaked_rows
from asctool.evaluation.scores import Caveats
from asctool.evaluation.trials import NO_LABEL, Trials
from asctool.files.names import match_classes
from asctool.files.tables.schema import Seen, get_probabilities, is_silent, read_seen_column
from asctool.postprocessing.intervals import trim_overlaps
from asctool.postprocessing.probabilities import normalize_rows
from asctool.postprocessing.system import NO_FOLD, System

_MAX_UNCOVERED_S = 0.5  # labelled time per clip that may lack predictions: manual segments can overrun the clip
_MAX_UNKNOWN_LEAK_FRACTION = 0.05  # above the leakage in the official folds of ESC-50 and UrbanSound8K
_PARTIAL_REMEDY = "or pass --partial to score only the matching clips"


@dataclass(frozen=True)
class Alignment:
    """The trials of a system, and how completely they cover the test sets."""

    trials: Trials
    coverage: float
    """The scored fraction of the test clips, or of their labelled time."""
    absent_folds: list[int]
    caveats: Caveats


@dataclass(frozen=True)
class EvaluationOverrides:
    """The values of `--partial`, `--allow-seen` and `--allow-leaks`, each of which disables a check."""

    partial: bool = False
    seen: bool = False
    leaks: bool = False


@dataclass(frozen=True)
class _RowSpanPairs:
    """Parallel arrays with one element for each pair of a prediction row and a labelled span that it covers."""

    row: IntArray
    span: IntArray
    weight: FloatArray
    """1 for a whole clip, or else the duration of the overlap in seconds."""
    start_s: FloatArray


def align_predictions(system: System, labels: Labels, overrides: EvaluationOverrides, by: str | None) -> Alignment:
    """Match the rows of `system` to `labels`, and validate them.

    If `by` is `model` or `variant`, each value of that column is a replica with its own rows for the same clips.
    """
    if system.is_timed and not labels.has_segments:
        raise AsctoolError(
            f"{system.name}: has {format_count(len(system.table), 'row')} for time intervals of "
            f"{system.describe_clips(np.arange(len(system.table)))}, but {labels.origin} labels whole clips; "
            "run `asctool aggregate` on it first"
        )
    rows = np.flatnonzero(_select_test_rows(system, labels, overrides.partial))
    replica_ids = np.zeros_like(system.clip_index)
    if by in ("model", "variant") and by in system.table.column_names:  # the fold models of one seed form one replica
        replica_ids = factorize_column(pc.replace_substring_regex(system.table[by], r"@fold\d+-", "@"))[0]
    _reject_duplicate_rows(system, rows, replica_ids, labels.has_segments)
    caveats = _check_data_leakage(system, labels, rows, overrides)
    if labels.has_segments:
        labels = clip_labels_to_predictions(system, labels, overrides.partial)
        pairs = _find_overlaps(system, rows, replica_ids, labels)
    else:
        pairs = _RowSpanPairs(
            rows, span=system.clip_index[rows], weight=np.ones(len(rows)), start_s=np.zeros(len(rows))
        )
    trials = _build_trials(system, labels, pairs, overrides.partial)
    absent_folds = sorted(set(labels.folds) - set(np.unique(trials.fold).tolist()))
    coverage = _compute_coverage(system, labels, trials, replica_ids, overrides.partial)
    if absent_folds and not overrides.partial:
        raise AsctoolError(
            f"{system.name}: has no rows for fold {format_truncated_list(absent_folds, 12)} of {labels.origin}; "
            "predict all folds, or pass --partial to score only the others"
        )
    return Alignment(trials, coverage, absent_folds, caveats)


def _check_data_leakage(system: System, labels: Labels, rows: IntArray, overrides: EvaluationOverrides) -> Caveats:
    """Reject seen and leaked `rows` unless `overrides` allows them. Return the caveats of those rows."""
    seen = read_seen_column(system.table)[rows]
    leaked = find_leaked_rows(system, labels)[rows]
    if not overrides.seen and (seen == Seen.YES).any():
        raise AsctoolError(
            f"{system.name}: the system has already seen {system.describe_clips(rows[seen == Seen.YES])}, so the "
            "scores would be biased upwards; use `predict --held-out` with models from `train --cv`, "
            "or pass --allow-seen"
        )
    has_leaks = (leaked == Seen.YES).any() or (leaked == Seen.UNKNOWN).mean() > _MAX_UNKNOWN_LEAK_FRACTION
    if has_leaks and not overrides.leaks:
        raise AsctoolError(
            f"{system.name}: the folds split the recordings of {system.describe_clips(rows[leaked != Seen.NO])}, and "
            "the table does not show that these recordings were excluded from training, so the scores would be "
            "biased upwards; train with this grouping and without --keep-leaks, or pass --allow-leaks"
        )

    def count_clips(mask: BoolArray) -> int:
        return int(np.count_nonzero(np.bincount(system.clip_index[rows[mask]])))

    training_caveats = get_column_or_nulls(system.table, "caveats", pa.list_(pa.string()))
    return Caveats(
        seen=count_clips(seen == Seen.YES),
        seen_unknown=count_clips(seen == Seen.UNKNOWN),
        leaked=count_clips(leaked == Seen.YES),
        leaked_unknown=count_clips(leaked == Seen.UNKNOWN),
        training=sorted(list_unique_values(training_caveats.take(rows).flatten())),
    )


def _select_test_rows(system: System, labels: Labels, partial: bool) -> BoolArray:
    """Return a mask of the labelled rows that are in their fold's test set. Reject other rows unless `partial`."""
    is_labeled = system.clip_index >= 0
    if not is_labeled.any():
        raise AsctoolError(
            f"{system.name}: none of its clips ({format_truncated_list(system.table['file'][:2].to_pylist())}) is a "
            f"test clip in {labels.origin} ({format_truncated_list(labels.clips['file'][:2].to_pylist())}); "
            "check that both refer to the same data set"
        )
    if not is_labeled.all() and not partial:
        raise AsctoolError(
            f"{system.name}: {labels.origin} has no label for {system.describe_clips(~is_labeled)}; "
            f"add the labels, {_PARTIAL_REMEDY}"
        )
    if not labels.folds:
        return is_labeled
    is_test = np.zeros(len(is_labeled), bool)
    for fold_number, fold in labels.folds.items():
        is_test |= (system.fold == fold_number) & np.isin(system.clip_index, fold.test, kind="table")
    if (is_unexpected := is_labeled & ~is_test).any() and not (partial and is_test.any()):
        raise AsctoolError(
            f"{system.name}: has {system.describe_clips(is_unexpected)} outside their fold's test set in "
            f"{labels.origin}; predict with models trained on these folds, {_PARTIAL_REMEDY}"
        )
    return is_test


def _reject_duplicate_rows(system: System, rows: IntArray, replica_ids: IntArray, has_segments: bool) -> None:
    keys = [system.clip_index[rows], system.fold[rows] + 1, replica_ids[rows]]
    if has_segments:
        keys.append(factorize_column(get_column_or_nulls(system.table, "start_s"))[0][rows])
    group_ids, first_rows = combine_codes(*keys)
    if len(first_rows) < len(rows):
        columns = [name for name in ("model", "variant") if len(pc.unique(get_column_or_nulls(system.table, name))) > 1]
        remedies = [f"aggregate it, or score each with --by {columns[0]}" if columns else "remove the duplicates"]
        if system.table_count > 1:
            remedies.insert(0, "to compare systems, pass one of them, and each other one with --against")
        duplicate_rows = rows[np.bincount(group_ids)[group_ids] > 1]
        raise AsctoolError(
            f"{system.name}: has duplicate rows for {system.describe_clips(duplicate_rows)}; "
            + "; otherwise, ".join(remedies)
        )


def _find_overlaps(system: System, rows: IntArray, replica_ids: IntArray, labels: Labels) -> _RowSpanPairs:
    """Return every pair of one of the `rows` and a labelled segment that overlap in time."""
    spans = labels.spans
    starts_s = np.nan_to_num(to_float_array(get_column_or_nulls(system.table, "start_s")), nan=0)
    ends_s = np.nan_to_num(to_float_array(get_column_or_nulls(system.table, "end_s")), nan=np.inf)
    group_ids = combine_codes(system.clip_index[rows], system.fold[rows] + 1, replica_ids[rows])[0]
    order = np.lexsort((starts_s[rows], group_ids))
    overlaps = []
    sorted_rows = rows[order]
    sorted_columns = sorted_rows, *trim_overlaps(group_ids[order], starts_s[sorted_rows], ends_s[sorted_rows])
    boundaries = np.flatnonzero(np.diff(group_ids[order])) + 1
    for clip_rows, row_starts_s, row_ends_s in zip(*(np.split(column, boundaries) for column in sorted_columns)):
        for span in range(
            *np.searchsorted(spans.clip, [system.clip_index[clip_rows[0]], system.clip_index[clip_rows[0]] + 1])
        ):
            candidates = slice(
                np.searchsorted(row_ends_s, spans.start_s[span]), np.searchsorted(row_starts_s, spans.end_s[span])
            )
            overlap_starts_s = np.maximum(row_starts_s[candidates], spans.start_s[span])
            durations_s = np.minimum(row_ends_s[candidates], spans.end_s[span]) - overlap_starts_s
            columns = (clip_rows[candidates], np.full(len(durations_s), span), durations_s, overlap_starts_s)
            overlaps.append([column[durations_s > 0] for column in columns])
    pairs = _RowSpanPairs(*(np.concatenate(column) for column in zip(*overlaps)))
    if not len(pairs.row):
        raise AsctoolError(f"{system.name}: does not overlap the segments in {labels.origin}; check their time units")
    return pairs


def _match_class_names(
    system: System, labels: Labels, predicted_names: list[str | None], true_labels: IntArray, partial: bool
) -> tuple[list[str], dict[str, int]]:
    """Return the sorted union of the classes of `labels` and `system`, and the index of each of the system's names.

    `predicted_names` are the distinct values of the system's `label` column. Unless `partial` is set, a tested class
    that the system cannot predict is an error.
    """
    system_names = list(dict.fromkeys([*system.classes, *filter(None, predicted_names)]))
    matched_names = match_classes(system_names, labels.classes)
    tested_classes = {labels.classes[label] for label in np.flatnonzero(np.bincount(true_labels))}
    unknown_classes = set(matched_names) - set(labels.classes)
    missing_classes = tested_classes - set(matched_names)
    if missing_classes and (unknown_classes or system.classes) and not partial:
        raise AsctoolError(
            f"{system.name}: its classes differ from those in {labels.origin} "
            f"({format_set_difference(unknown_classes, missing_classes)}); "
            "use the same class names, or pass --partial to count those clips as incorrect"
        )
    if unknown_predictions := sorted(unknown_classes.intersection(predicted_names)):
        logger.warning(
            f"{system.name}: {labels.origin} has no class {format_truncated_list(unknown_predictions)}; "
            "those rows count as incorrect."
        )
    classes = sorted({*labels.classes, *unknown_classes})
    return classes, {name: classes.index(matched_name) for name, matched_name in zip(system_names, matched_names)}


def _build_trials(system: System, labels: Labels, pairs: _RowSpanPairs, partial: bool) -> Trials:
    table = system.table
    rows = pairs.row
    label_codes, distinct_labels = factorize_column(get_column_or_nulls(table, "label"))
    predicted_names = distinct_labels.to_pylist()
    true_labels = labels.spans.label[pairs.span]
    classes, index_by_name = _match_class_names(system, labels, predicted_names, true_labels, partial)
    truth = np.array([classes.index(name) for name in labels.classes])[true_labels]
    predicted = np.array([index_by_name.get(name, NO_LABEL) for name in predicted_names])[label_codes[rows]]
    true_probability = confidence = None
    if system.classes:
        probabilities = normalize_rows(get_probabilities(table, system.classes))
        class_by_column = np.array([index_by_name[name] for name in system.classes])
        silent_mask = is_silent(probabilities)[rows]
        if not any(predicted_names):
            predicted = np.where(silent_mask, NO_LABEL, class_by_column[probabilities.argmax(axis=1)[rows]])
        column_by_class = np.full(len(classes) + 1, -1)  # the extra element is indexed by NO_LABEL
        column_by_class[class_by_column] = np.arange(len(class_by_column))
        true_probability, confidence = (
            np.where(column_by_class[indices] < 0, 0, probabilities[rows, column_by_class[indices]])
            for indices in (truth, predicted)
        )
        true_probability[silent_mask] = 1 / len(classes)
        confidence[silent_mask | (predicted == NO_LABEL)] = np.nan
    clips = system.clip_index[rows]
    trials = Trials(
        classes=classes,
        truth=truth,
        predicted=predicted,
        weight=pairs.weight,
        fold=system.fold[rows],
        clip=clips,
        recording=factorize_column(labels.clips["recording"])[0][clips],
        row=rows,
        start_s=pairs.start_s,
        true_probability=true_probability,
        confidence=confidence,
        is_ok=to_bool_array(pc.equal(table["status"], "ok"))[rows] if "status" in table.column_names else None,
    )
    # Sort the trials, so that floating-point sums do not depend on the order of the table's rows.
    return trials[np.lexsort((pairs.start_s, trials.fold, clips) if labels.has_segments else (trials.fold, clips))]


def _compute_coverage(system: System, labels: Labels, trials: Trials, replica_ids: IntArray, partial: bool) -> float:
    """Return the scored fraction of the test clips, or of their labelled time. Reject gaps unless `partial`."""
    spans = labels.spans
    clip_count = len(labels.clips)
    expected_weights = np.bincount(spans.clip, spans.end_s - spans.start_s if labels.has_segments else None, clip_count)
    test_sets = {fold: labels.folds[fold].test for fold in np.unique(trials.fold).tolist() if labels.folds}
    incomplete_clips = []
    expected_total = scored_total = 0.0
    for replica_id in np.unique(replica_ids[trials.row]):
        for fold, clips in (test_sets or {NO_FOLD: np.arange(clip_count)}).items():
            mask = (replica_ids[trials.row] == replica_id) & ((trials.fold == fold) | (not test_sets))
            if mask.any():
                expected = expected_weights[clips]
                scored = np.minimum(np.bincount(trials.clip[mask], trials.weight[mask], clip_count)[clips], expected)
                incomplete_clips.append(clips[(expected - scored > _MAX_UNCOVERED_S) | (scored == 0)])
                expected_total += expected.sum()
                scored_total += scored.sum()
    if len(missing_clips := np.concatenate(incomplete_clips)) and not partial:
        qualifier = "part of the labelled time of " if labels.has_segments else ""
        raise AsctoolError(
            f"{system.name}: is missing {qualifier}{format_count(len(missing_clips), 'test clip')} in {labels.origin} "
            f"({labels.format_clip_names(missing_clips)}); predict them, {_PARTIAL_REMEDY}"
        )
    fold_weights = {number: expected_weights[fold.test].sum() for number, fold in labels.folds.items()}
    present_fraction = sum(map(fold_weights.__getitem__, test_sets)) / sum(fold_weights.values()) if test_sets else 1
    return float(present_fraction * scored_total / expected_total)
