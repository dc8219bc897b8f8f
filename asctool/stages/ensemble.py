"""The `ensemble` stage: combines the clip predictions of several systems."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from asctool.arrow_utils import Column
from asctool.datasets.labels.column_mapping import ColumnsArgument
from asctool.datasets.labels.label_set import Labels
from asctool.datasets.labels.reader import LabelOptions, LabelPaths
from asctool.errors import AsctoolError, UsageError, logger, require_choice
from asctool.evaluation.leaks import merge_known_recordings
from asctool.execution.executor import map_in_parallel
from asctool.files.extensions import require_extension
from asctool.files.sources import PathLike
from asctool.files.tables.columns import Reducer, select_columns
from asctool.files.tables.reader import TableLike, to_table_list
from asctool.files.tables.schema import UNCERTAINTY_COLUMNS, Seen, build_prediction_table
from asctool.files.weights import read_weights
from asctool.outputs.cache_key import build_receipt_settings, get_input_locations
from asctool.outputs.locking import OutputFile
from asctool.outputs.table_output import Output, TableOutput
from asctool.postprocessing.aggregate.calibration import validate_equal_calibrations
from asctool.postprocessing.carried_columns import CarriedColumns
from asctool.postprocessing.ensemble.combining import combine_members
from asctool.postprocessing.ensemble.members import Members, align_members
from asctool.postprocessing.ensemble.selection import select_weights
from asctool.postprocessing.system import NO_FOLD, System, read_labeled_system, read_system

_METHODS = ("mean", "product", "vote", "select")
_TABLE_ONLY_SETTINGS = ("format", "top_k", "min_confidence", "in_sample")
_BATCH_SIZE = 1 << 13  # in rows; a batch fits in the CPU cache


def ensemble(
    tables: Sequence[TableLike],
    *,
    method: str | None = None,
    labels: LabelPaths | None = None,
    weights: PathLike | None = None,
    save_weights: PathLike | None = None,
    in_sample: bool = False,
    group_by: str | None = None,
    label_regex: str | None = None,
    label_column: str | None = None,
    columns: ColumnsArgument | None = None,
    top_k: int | None = None,
    min_confidence: float | None = None,
    output: Output = None,
    format: str | None = None,
    prune: bool = False,
    force: bool = False,
) -> pa.Table | None:
    """Combine several systems' predictions for the same clips.

    Args:
        tables: For each member: an Arrow table, a file, or a directory of fold tables.
        method: `mean`, `product`, `vote` or `select`. Defaults to `mean`, or to `vote` if a member has only labels.
        labels: Label files or dataset directories, for `select`. Later ones override earlier ones.
        weights: A file of member weights to apply.
        save_weights: A JSON file in which to save the weights that `select` finds on all folds.
        in_sample: Apply those weights to every row, as the paper did, and mark the labeled rows as `seen`.
        group_by: A label column, or a regular expression whose first group extracts the recording from a clip's name.
        label_regex: A regular expression that extracts the class from a clip's name.
        label_column: The label file's column that contains the class.
        columns: The roles of the label file's columns, as for `--columns`, or as a mapping such as `{"label": 3}`.
        top_k: Write this many classes per row, as `label_2`, `confidence_2` and so on.
        min_confidence: Rows with a lower confidence are `uncertain`. Defaults to the model's threshold.
        output: A path or a binary file to write the table to.
        format: The output format, as for `--format`. Defaults to the format of the path's extension.
        prune: Drop the output's results for files that are no longer in the input.
        force: Replace an output that was written by another command or with other settings.

    Returns:
        One row per clip, or None if there is an `output`.

    Example:
        >>> clips = asctool.predict("feats", "runs", held_out=True)
        >>> combined = asctool.ensemble([clips, clips], method="product")
    """
    require_choice("--method", method or "mean", _METHODS)
    if method == "select" and (labels is None or weights):
        raise UsageError("--method select chooses weights from --labels; pass --labels, and omit --weights")
    if method != "select" and (save_weights or in_sample):
        raise UsageError("--save-weights and --in-sample require --method select")
    if save_weights:
        require_extension("--save-weights", save_weights, "JSON", (".json",))
    sources = to_table_list(tables)
    label_options = LabelOptions.from_arguments(labels, group_by, label_regex, label_column, columns)
    saved_weights = read_weights(weights) if weights else None
    settings = build_receipt_settings(
        "ensemble",
        {
            "tables": get_input_locations(sources),
            "method": method,
            "labels": labels,
            "weights": saved_weights and saved_weights.by_member,
            "in_sample": in_sample,
            "group_by": group_by,
            "label_regex": label_regex,
            "label_column": label_column,
            **label_options.columns_to_receipt(),
            "top_k": top_k,
            "min_confidence": min_confidence,
            "format": format,
        },
    )
    with TableOutput(output, settings, force, prune) as destination, ExitStack() as stack:
        weights_settings = {key: value for key, value in settings.items() if key not in _TABLE_ONLY_SETTINGS}
        weights_file = (
            stack.enter_context(OutputFile(Path(save_weights), weights_settings, force)) if save_weights else None
        )
        systems, label_set = _read_members(sources, label_options)
        method = _resolve_method(method, systems)
        members = align_members(systems)
        validate_equal_calibrations([system.name for system in systems], members.tables)

        selection = None
        if label_set and method == "select":
            selection = select_weights(members, merge_known_recordings(label_set, systems), in_sample)
            logger.info(
                "Weights: " + ", ".join(f"{name} {value:.3f}" for name, value in selection.weights.by_member.items())
            )
            if weights_file:
                with weights_file.write_atomically() as path:
                    path.write_text(selection.weights.to_json() + "\n", encoding="utf-8")
        applied_weights = selection.weights if selection else saved_weights
        member_weights = (
            np.array(applied_weights.get_model_weights(members.names)) if applied_weights else np.ones(len(systems))
        )
        carried = members.reduce_carried_columns(member_weights)
        if saved_weights:
            carried.mark_selection_clips_seen(saved_weights, members.files)
        if selection and in_sample:
            carried.arrays["seen"][selection.labeled_rows] = Seen.YES
        metadata_columns = _build_metadata_columns(members, carried)

        def build_batch(start_row: int) -> pa.Table:
            rows = slice(start_row, start_row + _BATCH_SIZE)
            batch_columns = {name: column[rows] for name, column in metadata_columns.items()}
            if selection:
                return build_prediction_table(batch_columns, members.classes, selection.probabilities[rows])
            probabilities, batch_columns["label"] = combine_members(members, rows, method, member_weights)
            return build_prediction_table(batch_columns, members.classes, probabilities)

        return destination.write(map_in_parallel(build_batch, range(0, len(members.files), _BATCH_SIZE)))


def _read_members(sources: Sequence[TableLike], label_options: LabelOptions) -> tuple[list[System], Labels | None]:
    """Read one system from each source, and the labels if there are any."""
    if not label_options.paths:
        return list(map_in_parallel(lambda source: read_system([source], None), sources)), None
    first_system, labels = read_labeled_system(sources[:1], label_options)
    return [first_system, *map_in_parallel(lambda source: read_system([source], labels), sources[1:])], labels


def _resolve_method(requested_method: str | None, systems: list[System]) -> str:
    """Return `requested_method` or the default. Only `vote` is valid if a system has no probabilities."""
    label_only_names = [system.name for system in systems if not system.classes]
    method = requested_method or ("vote" if label_only_names else "mean")
    if label_only_names and method != "vote":
        raise AsctoolError(
            f"{label_only_names[0]}: has no probabilities, which --method {method} needs; use --method vote"
        )
    return method


def _build_metadata_columns(members: Members, carried: CarriedColumns) -> dict[str, Column]:
    """Return the output columns that are not derived from the probabilities."""
    row_count = len(members.files)
    columns = {name: members.tables[0][name] for name in select_columns(members.tables[0].column_names, Reducer.CUSTOM)}
    columns |= {"file": members.files, "level": pa.repeat("clip", row_count), "model": pa.repeat("ensemble", row_count)}
    if (members.fold != NO_FOLD).any():
        columns["fold"] = pa.array(members.fold, mask=members.fold == NO_FOLD)
    if members.has_column("leaked"):
        columns["recording"], leak_mask = members.merge_recordings()
        carried.arrays["leaked"][leak_mask] = Seen.YES
    for name, column in carried.to_columns().items():
        # The uncertainty columns are written as a pair, and `seen` and `fingerprint` only if they have a value.
        is_in_input = any(map(members.has_column, UNCERTAINTY_COLUMNS if name in UNCERTAINTY_COLUMNS else [name]))
        if column.null_count < row_count or (is_in_input and name not in ("seen", "fingerprint")):
            columns[name] = column
    return columns
