"""The table of misclassified rows that `evaluate --errors` writes."""

import numpy as np
import pyarrow as pa

from asctool.arrow_utils import combine_codes, to_string_array
from asctool.evaluation.pipeline import Evaluation
from asctool.evaluation.trials import NO_LABEL
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN
from asctool.postprocessing.system import NO_FOLD


def select_misclassified_rows(evaluation: Evaluation) -> pa.Table:
    """Return the system's misclassified rows, with the column `true_label` inserted after `label`.

    If the labels are segments, a row occurs once per true class, and `wrong_s` is the duration of the overlap.
    """
    trials = evaluation.trials[~evaluation.trials.correct]
    trials = trials[np.argsort(trials.row, kind="stable")]
    group_ids, first_indices = combine_codes(trials.row, trials.truth) if len(trials) else (trials.row, trials.row)
    errors = trials[first_indices]
    classes = to_string_array(trials.classes)
    rows = evaluation.system.table.take(errors.row)
    columns = {name: rows[name] for name in ("file", "level", "start_s", "end_s") if name in rows.column_names}
    columns["label"] = classes.take(pa.array(errors.predicted, mask=errors.predicted == NO_LABEL))
    columns["true_label"] = classes.take(errors.truth)
    if evaluation.labels.has_segments:
        columns["wrong_s"] = pa.array(np.bincount(group_ids, trials.weight).round(6), pa.float64())
    if evaluation.system.has_folds:
        columns["fold"] = pa.array(errors.fold, mask=errors.fold == NO_FOLD)
    other_columns = {name: rows[name] for name in rows.column_names if name not in (*columns, ROW_NUMBER_COLUMN)}
    return pa.table(columns | other_columns)
