"""The `asctool evaluate` command."""

from typing import Annotated

from asctool.cli.program import options
from asctool.errors import require_choice


def run_evaluate(
    tables: Annotated[
        list[str],
        options.define_argument(
            "TABLE...", "One system's prediction tables, their directory, or - for standard input."
        ),
    ],
    labels: Annotated[list[str], options.LABELS_OPTION],
    as_json: options.Json = False,
    format: Annotated[
        str | None,
        options.define_option(
            "--format", metavar="NAME", help="text, json, markdown or latex. The last two print one row per system."
        ),
    ] = None,
    errors: Annotated[
        str | None,
        options.define_option(
            "--errors", metavar="FILE", help="Also write the misclassified rows with their true labels."
        ),
    ] = None,
    report: Annotated[
        str | None,
        options.define_option(
            "--report", metavar="FILE.html", help="Also write an HTML report, with audio excerpts of errors."
        ),
    ] = None,
    excerpts: options.Excerpts = 20,
    include_speech: options.IncludeSpeech = False,
    against: Annotated[
        list[str] | None,
        options.define_option(
            "--against", metavar="TABLE", help="Compare with another system's table or directory. Repeatable."
        ),
    ] = None,
    name: Annotated[
        list[str] | None,
        options.define_option(
            "--name", metavar="NAME", help="The system's display name. Repeat it to name each --against system."
        ),
    ] = None,
    by: Annotated[
        str | None,
        options.define_option(
            "--by", metavar="COLUMN", help="Also score each system per value of this label or table column."
        ),
    ] = None,
    class_map: options.ClassMap = None,
    partial: options.Partial = False,
    allow_seen: options.AllowSeen = False,
    allow_leaks: options.AllowLeaks = False,
    group_by: options.GroupBy = None,
    label_regex: options.LabelRegex = None,
    label_column: options.LabelColumn = None,
    columns: options.Columns = None,
    force: options.Force = False,
) -> None:
    """Score predictions against labels.

    \b
    Example:
      asctool predict feats/ -m runs/ --held-out | asctool evaluate - --labels data/ --report report.html
    """
    output_format = format or ("json" if as_json else "text")
    require_choice("--format", output_format, ["json"] if as_json else ["text", "json", "markdown", "latex"])
    from asctool.datasets.labels.reader import LabelOptions
    from asctool.evaluation.alignment import EvaluationOverrides
    from asctool.reports.pages.excerpt_options import ExcerptOptions
    from asctool.reports.typesetting import format_scores
    from asctool.stages.evaluate import evaluate_and_report

    label_options = LabelOptions.from_arguments(labels, group_by, label_regex, label_column, columns)
    evaluation = evaluate_and_report(
        tables,
        label_options,
        by,
        against,
        name or (),
        class_map,
        EvaluationOverrides(partial, allow_seen, allow_leaks),
        report,
        ExcerptOptions(excerpts, include_speech),
        errors,
        force,
    )
    print(format_scores(evaluation.scores, evaluation.titles, output_format))
