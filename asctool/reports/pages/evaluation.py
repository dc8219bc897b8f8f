"""The HTML report of `evaluate --report`: one page with embedded figures and audio, and no scripts."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from asctool.evaluation.pipeline import Evaluation
from asctool.evaluation.trials import NO_LABEL, Trials
from asctool.reports.canvas import apply_figure_style
from asctool.reports.pages.excerpt_options import ExcerptOptions
from asctool.reports.pages.excerpt_set import ExcerptSet
from asctool.reports.pages.excerpts import MAX_EXCERPT_S, AudioLocator, ExcerptRequest, read_row_tags
from asctool.reports.pages.page import (
    hide_in_print,
    render_by_screen_width,
    render_columns,
    render_image,
    render_page,
    render_paragraph,
    render_section,
)
from asctool.reports.pages.tables import render_table
from asctool.reports.score_tables import build_score_tables, format_summary_lines
from asctool.reports.scores import list_available_figures, plot_compact_confusion_matrix, plot_figure

_MIN_MISCLASSIFICATION_COUNT = 20
_CANDIDATES_PER_EXCERPT = 3
_FIGURE_NAME_BY_TABLE_TITLE = {"Scores": "reliability", "Folds": "folds", "Classes": "classes"}


def _build_excerpt_request(evaluation: Evaluation, errors: Trials, index: int) -> ExcerptRequest:
    """Request the start of the trial `index` of `errors`. Its audio may be beside the table or beside the labels."""
    origin = Path(evaluation.labels.origin)
    label_directory = origin if origin.is_dir() else origin.parent
    search_directories = label_directory, label_directory / "audio", label_directory.parent / "audio"
    labeled_file = evaluation.labels.clips["file"][int(errors.clip[index])].as_py().replace("\\", "/")
    locator = AudioLocator((), ["", os.path.dirname(evaluation.system.name)], None)
    table = evaluation.system.table
    row = int(errors.row[index])
    source = locator.build_source(table, row, (str(directory / labeled_file) for directory in search_directories))
    start_s = errors.start_s[index]
    return ExcerptRequest(source, start_s, start_s + MAX_EXCERPT_S, read_row_tags(table, row))


def _render_misclassifications(evaluation: Evaluation, errors: Trials, excerpts: ExcerptSet) -> str:
    """Render a table of the most confident `errors`, and add their audio to `excerpts`.

    A row whose excerpt is withheld remains in the table, which then continues with the next most confident error.
    """
    if not len(errors):
        return render_paragraph("There are no misclassifications.")
    confidence = np.full(len(errors), np.nan) if errors.confidence is None else errors.confidence
    ranking = np.argsort(-np.nan_to_num(confidence), kind="stable")
    max_count = excerpts.options.max_count
    cut_indices = excerpts.cut_examples([iter(ranking[: _CANDIDATES_PER_EXCERPT * max_count].tolist())] * max_count)
    indices = ranking[: max(len(cut_indices), _MIN_MISCLASSIFICATION_COUNT)].tolist()
    rows = [["Clip", "True", "Predicted", "Confidence"]]
    for index in indices:
        file = evaluation.system.table["file"][int(errors.row[index])].as_py()
        rows.append(
            [
                f"{file} at {errors.start_s[index]:.0f} s" if evaluation.labels.has_segments else file,
                errors.classes[errors.truth[index]],
                "(no label)" if errors.predicted[index] == NO_LABEL else errors.classes[errors.predicted[index]],
                "-" if np.isnan(confidence[index]) else f"{confidence[index]:.3f}",
            ]
        )
    note = render_paragraph(f"Each excerpt is up to {MAX_EXCERPT_S:.0f} s long, in mono and peak-normalized.")
    table = render_table(rows, players=list(map(excerpts.render_player, indices)))
    return table + (hide_in_print(note) if any(excerpts.by_row.values()) else "")


def render_evaluation(evaluation: Evaluation, excerpt_options: ExcerptOptions) -> str:
    """Render `evaluation` as a self-contained HTML document."""
    scores = evaluation.scores
    with apply_figure_style():
        images = {name: render_image(plot_figure(scores, name), name) for name in list_available_figures(scores)}
        compact_matrix = render_image(plot_compact_confusion_matrix(scores), "confusion")
    sections = []
    for title, rows in build_score_tables(scores, evaluation.titles).items():
        if title == "Classes":
            sections.append(
                render_section("Confusion matrix", render_by_screen_width(images["confusion"], compact_matrix))
            )
        image = images.get(_FIGURE_NAME_BY_TABLE_TITLE.get(title, ""), "")
        table = render_table(rows)
        # The class table has a column for each fold, so it requires the full width.
        sections.append(render_section(title, table + image if title == "Classes" else render_columns(table, image)))
    title = "Most confident misclassifications" if evaluation.system.classes else "Examples of misclassifications"
    errors = evaluation.trials[~evaluation.trials.correct]
    excerpts = ExcerptSet(excerpt_options, partial(_build_excerpt_request, evaluation, errors))
    sections.append(render_section(title, _render_misclassifications(evaluation, errors, excerpts)))
    summary_lines = [
        *format_summary_lines(scores, evaluation.titles),
        f"Labels: {evaluation.labels.origin}. Confidence intervals (CI) are bootstrapped over whole recordings.",
    ]
    return render_page(
        f"Evaluation of {evaluation.system.name}", " ".join(summary_lines), [excerpts.announce_contents(), *sections]
    )
