"""The `evaluate` stage: score a system's predictions against labels."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from asctool.datasets.labels.column_mapping import ColumnsArgument
from asctool.datasets.labels.reader import LabelOptions, LabelPaths
from asctool.evaluation.alignment import EvaluationOverrides
from asctool.evaluation.pipeline import Evaluation, evaluate_system
from asctool.files.class_map import ClassMapArgument, read_class_map
from asctool.files.extensions import require_html_extension
from asctool.files.sources import PathLike
from asctool.files.tables.reader import TableLike, to_table_list
from asctool.reports.pages.excerpt_options import ExcerptOptions

type Tables = TableLike | Sequence[TableLike]


def evaluate(
    tables: Tables,
    labels: LabelPaths,
    *,
    by: str | None = None,
    against: Tables | None = None,
    names: Sequence[str] = (),
    class_map: ClassMapArgument = None,
    partial: bool = False,
    allow_seen: bool = False,
    allow_leaks: bool = False,
    group_by: str | None = None,
    label_regex: str | None = None,
    label_column: str | None = None,
    columns: ColumnsArgument | None = None,
    report: PathLike | None = None,
    excerpts: int = 20,
    include_speech: bool = False,
    errors: PathLike | None = None,
    force: bool = False,
) -> pa.Table:
    """Score one system's predictions against labels.

    Args:
        tables: The system's prediction tables: Arrow tables, files or a directory.
        labels: Label files or data set directories. Later ones override earlier ones.
        by: A column of the labels or of the predictions. Each system is also scored per value of it.
        against: Other systems to compare with. Each is a table, a directory, or consecutive tables of its folds.
        names: The names of the system and of each `against` system in the report. The default is their file names.
        class_map: A file or a mapping that merges, renames or drops classes, `coarse`, or a list of these.
            It applies to the predictions and the labels. Clips whose label is dropped are not scored.
        partial: Score the matching clips even if others are missing or have no label.
        allow_seen: Score clips that were used to train the system.
        allow_leaks: Score clips that share a recording with the system's training clips.
        group_by: A label column, or a pattern whose first group extracts the recording from a clip's name.
        label_regex: A pattern that extracts the class from a clip's name.
        label_column: The column of the label file that contains the class.
        columns: The roles of the label file's columns, as for `--columns`, or as a mapping such as `{"label": 3}`.
        report: The path of an HTML report to write.
        excerpts: The maximum number of audio excerpts of misclassifications in `report`. 0 omits all audio.
        include_speech: Do not withhold the excerpts in which the built-in tagger finds speech.
        errors: The path of a table to write, with the misclassified rows and their true labels.
        force: Overwrite `report` and `errors` even if they were not written by an identical call.

    Returns:
        A table with one row, and one column per key of `evaluate --json`.

    Example:
        >>> clips = asctool.predict("feats", "runs", held_out=True)
        >>> scores = asctool.evaluate(clips, "data").to_pylist()[0]
    """
    label_options = LabelOptions.from_arguments(labels, group_by, label_regex, label_column, columns)
    evaluation = evaluate_and_report(
        tables,
        label_options,
        by,
        against,
        names,
        class_map,
        EvaluationOverrides(partial, allow_seen, allow_leaks),
        report,
        ExcerptOptions(excerpts, include_speech),
        errors,
        force,
    )
    return pa.Table.from_pylist([asdict(evaluation.scores)])


def evaluate_and_report(
    tables: Tables,
    label_options: LabelOptions,
    by: str | None,
    against: Tables | None,
    names: Sequence[str],
    class_map: ClassMapArgument,
    overrides: EvaluationOverrides,
    report: PathLike | None,
    excerpt_options: ExcerptOptions,
    errors: PathLike | None,
    force: bool,
) -> Evaluation:
    """Run `evaluate` and return the whole `Evaluation`, which the command line needs for its output."""
    if report:
        require_html_extension("--report", report)
    mapping = read_class_map(class_map)
    system_tables = to_table_list(tables)
    baseline_tables = [] if against is None else to_table_list(against)
    if not report and not errors:
        return evaluate_system(system_tables, label_options, overrides, by, baseline_tables, names, mapping)
    from asctool.evaluation.misclassifications import select_misclassified_rows
    from asctool.files.tables.writer import choose_format, write_batches
    from asctool.outputs.cache_key import build_receipt_settings, get_input_locations
    from asctool.outputs.locking import OutputFile

    settings = build_receipt_settings(
        "evaluate",
        {
            "tables": get_input_locations(system_tables),
            "label_options": label_options.to_receipt(),
            "by": by,
            "against": get_input_locations(baseline_tables),
            "allowed": {"partial": overrides.partial, "seen": overrides.seen, "leaks": overrides.leaks},
            **({"class_map": mapping.to_receipt()} if mapping else {}),
        },
    )
    errors_format = choose_format(None, Path(errors), option="--errors") if errors else ""
    with ExitStack() as stack:
        report_file, errors_file = (
            stack.enter_context(OutputFile(Path(path), settings, force)) if path else None for path in (report, errors)
        )
        evaluation = evaluate_system(system_tables, label_options, overrides, by, baseline_tables, names, mapping)
        if report_file:
            from asctool.reports.pages.evaluation import render_evaluation  # matplotlib is slow to import

            page = render_evaluation(evaluation, excerpt_options)
            with report_file.write_atomically() as path:
                path.write_text(page, encoding="utf-8", errors="backslashreplace")
        if errors_file:
            with errors_file.write_atomically() as path, path.open("ab" if errors_file.is_stream else "wb") as file:
                write_batches([select_misclassified_rows(evaluation)], file, errors_format, settings)
    return evaluation
