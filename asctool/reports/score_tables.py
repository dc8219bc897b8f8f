"""Evaluation scores as tables of strings, for the terminal and the HTML report."""

from collections.abc import Sequence
from itertools import chain

from asctool.errors import format_count, format_truncated_list
from asctool.evaluation.scores import Caveats, Comparison, Interval, Scores, SubsetScores

TextTable = list[list[str]]
"""The cells of a table, row by row. The first row is the header."""


def _format_number(value: float | None, decimals: int = 3) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else _format_number(p_value)


def _format_interval(interval: Interval | None, sign: str = "") -> str:
    return "" if interval is None else f"{interval[0]:{sign}.3f} to {interval[1]:{sign}.3f}"


def _format_value(value: str | None) -> str:
    return value or "(empty)"


def format_summary_lines(scores: Scores, system_names: Sequence[str]) -> list[str]:
    """Return one line that describes the scored data, and one line per caveat.

    `system_names` contains the display name of the evaluated system, followed by those of the compared systems.
    """
    summary = f"{format_count(scores.clips, 'clip')} from {format_count(scores.recordings, 'recording')}"
    if scores.unit == "seconds":
        summary += f", weighted by duration ({scores.support:.1f} s in total)"
    if scores.coverage < 1:
        summary += f"; coverage {scores.coverage:.2%}"
    if scores.absent_folds:
        summary += f"; without fold {format_truncated_list(scores.absent_folds, 12)}"
    comparisons = scores.comparisons or []
    if common_clip_counts := sorted({comparison.clips for comparison in comparisons} - {scores.clips}):
        summary += f"; clips in common with the compared systems: {format_truncated_list(common_clip_counts)}"
    caveat_lines = _format_caveats(scores.caveats, "The system")
    for comparison, name in zip(comparisons, system_names[1:]):
        caveat_lines += _format_caveats(comparison.caveats, name if len(comparisons) > 1 else "The other system")
    return [f"{line}." for line in (summary, *caveat_lines)]


def _format_caveats(caveats: Caveats, system_name: str) -> list[str]:
    templates = [
        (caveats.seen, "{} had already seen {}, so its scores are biased upwards (--allow-seen)"),
        (caveats.seen_unknown, "{} may have seen {}: `seen` is unknown"),
        (caveats.leaked, "{} was trained on the recordings of {}, so its scores are biased upwards (--allow-leaks)"),
        (caveats.leaked_unknown, "{} may have trained on the recordings of {}: the folds split those recordings"),
    ]
    lines = [template.format(system_name, format_count(count, "clip")) for count, template in templates if count]
    return lines + [f"{system_name} has a caveat from its training: {caveat}" for caveat in caveats.training]


def build_score_tables(scores: Scores, system_names: Sequence[str]) -> dict[str, TextTable]:
    """Build the tables that apply to `scores`, keyed by title. The confusion matrix is not included."""
    tables = {"Scores": _build_overall_table(scores)}
    if scores.comparisons:
        tables["Comparison"] = build_systems_table(scores, system_names)
    if scores.folds:
        tables["Folds"] = _build_subset_table("Fold", scores.unit, [(fold.fold, fold) for fold in scores.folds])
    tables |= build_breakdown_tables(scores, system_names)
    tables["Classes"] = _build_class_table(scores)
    return tables


def build_breakdown_tables(scores: Scores, system_names: Sequence[str]) -> dict[str, TextTable]:
    """Build the tables of `--by`, keyed by title: one for the evaluated system, and one that compares the systems."""
    if not (breakdown := scores.by):
        return {}
    subsets = [(_format_value(group.value), group) for group in breakdown.groups]
    tables = {f"By {breakdown.column}": _build_subset_table(breakdown.column, scores.unit, subsets)}
    if systems_by_value := _build_systems_by_value_table(scores, system_names):
        tables[f"Systems by {breakdown.column}"] = systems_by_value
    return tables


def build_systems_table(scores: Scores, system_names: Sequence[str]) -> TextTable:
    """Build a table with one row for the evaluated system and one per compared system. Empty columns are omitted.

    `Difference` is the evaluated system's accuracy minus that of the row's system.
    """
    comparisons = scores.comparisons or []
    systems: list[Scores | Comparison] = [scores, *comparisons]
    score_columns = [
        ["Accuracy", *(_format_number(system.accuracy) for system in systems)],
        ["95% CI", *(_format_interval(system.intervals.accuracy) for system in systems)],
        ["Macro acc.", *(_format_number(system.macro_accuracy) for system in systems)],
        ["Fold mean", *(_format_number(system.fold_mean_accuracy) for system in systems)],
        ["Macro F1", *(_format_number(system.macro_f1) for system in systems)],
        ["Log loss", *(_format_number(system.log_loss) for system in systems)],
        ["Difference", "", *(f"{comparison.difference:+.3f}" for comparison in comparisons)],
        ["95% CI", "", *(_format_interval(comparison.interval, "+") for comparison in comparisons)],
        ["p", "", *(_format_p_value(comparison.p_value) for comparison in comparisons)],
    ]
    non_empty_columns = [column for column in score_columns if set(column[1:]) - {"", "-"}]
    return list(map(list, zip(["System", *system_names], *non_empty_columns)))


def _build_systems_by_value_table(scores: Scores, system_names: Sequence[str]) -> TextTable | None:
    """Build a table of accuracies, with one row per system and one column per value of the `--by` column.

    Return None if no two systems have a value in common, as with one system or with `--by model`.
    """
    systems: list[Scores | Comparison] = [scores, *(scores.comparisons or [])]
    accuracies = [
        {group.value: group.accuracy for group in system.by.groups} if system.by else {} for system in systems
    ]
    values = list(dict.fromkeys(chain.from_iterable(accuracies)))
    if len(values) == sum(map(len, accuracies)):
        return None
    return [["Accuracy", *map(_format_value, values), "Overall"]] + [
        [name, *(_format_number(accuracy_by_value.get(value)) for value in values), _format_number(system.accuracy)]
        for name, system, accuracy_by_value in zip(system_names, systems, accuracies)
    ]


def build_confusion_table(scores: Scores) -> TextTable:
    """Build the confusion matrix. Its columns are labeled with class numbers instead of names, to save width."""
    return [["Truth \\ prediction", *(str(index + 1) for index in range(len(scores.classes)))]] + [
        [f"{index + 1} {name}", *(f"{count:.0f}" if count else "." for count in row)]
        for index, (name, row) in enumerate(zip(scores.classes, scores.confusion))
    ]


def _build_overall_table(scores: Scores) -> TextTable:
    metrics = [
        ("Accuracy (pooled)", scores.accuracy, scores.intervals.accuracy),
        ("Accuracy (macro average)", scores.macro_accuracy, scores.intervals.macro_accuracy),
        ("Accuracy (mean of folds)", scores.fold_mean_accuracy, scores.intervals.fold_mean_accuracy),
        ("F1 (macro average)", scores.macro_f1, None),
        ("Log loss", scores.log_loss, None),
        ("Calibration error", scores.calibration_error, None),
        ("Fraction with status ok", scores.ok_share, None),
        ("Accuracy with status ok", scores.ok_accuracy, None),
    ]
    return [["Score", "Value", "95% CI"]] + [
        [name, _format_number(value, 4), _format_interval(interval)]
        for name, value, interval in metrics
        if value is not None
    ]


def _build_subset_table(key_name: str, unit: str, subsets: Sequence[tuple[object, SubsetScores]]) -> TextTable:
    """Build a table with one row per `(key, scores)` pair in `subsets`. `key_name` is the first column's header."""
    return [[key_name, "Correct", unit.capitalize(), "Accuracy", "Macro accuracy"]] + [
        [
            str(key),
            f"{subset.correct:.0f}",
            f"{subset.support:.0f}",
            f"{subset.accuracy:.4f}",
            f"{subset.macro_accuracy:.4f}",
        ]
        for key, subset in subsets
    ]


def _build_class_table(scores: Scores) -> TextTable:
    """Build a table with one row per class. If there are several folds, it includes the recall in each fold."""
    folds = scores.folds if scores.folds and len(scores.folds) > 1 else []
    rows = [["Class", scores.unit.capitalize(), "Recall", "Precision", "F1", *(f"Fold {fold.fold}" for fold in folds)]]
    for name, overall in scores.classes.items():
        metrics = overall.recall, overall.precision, overall.f1, *(fold.classes[name].recall for fold in folds)
        rows.append([name, _format_number(overall.support, 0), *map(_format_number, metrics)])
    return rows
