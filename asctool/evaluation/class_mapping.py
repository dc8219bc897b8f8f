"""Applies a class map to the predictions and the labels of an evaluation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asctool.arrays import IntArray
from asctool.arrow_utils import list_unique_values
from asctool.datasets.labels.folds import Fold
from asctool.datasets.labels.label_set import Labels
from asctool.errors import AsctoolError, format_count, format_truncated_list, logger
from asctool.files.class_map import ClassMap
from asctool.files.tables.schema import DROPPED_CLASS, append_dropped_class, get_classes
from asctool.postprocessing.class_mapping import map_table
from asctool.postprocessing.system import System


def map_systems_and_labels(
    systems: Sequence[System], labels: Labels, class_map: ClassMap
) -> tuple[list[System], Labels]:
    """Return `systems` and `labels` with mapped classes, and without the clips and segments whose label is dropped."""
    classes = [name for system in systems for name in _list_classes(system)]
    class_map.validate_classes(classes, f"{systems[0].name} or {labels.origin}", labels.classes)
    labels, new_clip_indices = _map_labels(labels, class_map)
    return [_map_system(system, class_map, new_clip_indices) for system in systems], labels


def _list_classes(system: System) -> list[str]:
    return append_dropped_class(system.classes or list_unique_values(system.table["label"]), system.table.column_names)


def _map_labels(labels: Labels, class_map: ClassMap) -> tuple[Labels, IntArray]:
    """Return the mapped labels, and each clip's new index, which is -1 if all of its labels are dropped."""
    names = class_map.map_names(labels.classes)
    classes = sorted(set(names) - {DROPPED_CLASS})
    span_labels = np.array([-1 if name == DROPPED_CLASS else classes.index(name) for name in names])[labels.spans.label]
    span_indices = np.flatnonzero(span_labels >= 0)
    if not len(span_indices):
        raise AsctoolError(f"{labels.origin}: --class-map drops every label; retain at least one of its classes")
    if omitted_count := len(span_labels) - len(span_indices):
        dropped_classes = [name for name, new_name in zip(labels.classes, names) if new_name == DROPPED_CLASS]
        logger.warning(
            f"Omitted {format_count(omitted_count, 'segment' if labels.has_segments else 'clip')} with a label that "
            f"--class-map drops ({format_truncated_list(dropped_classes)})."
        )
    is_retained = np.ones(len(labels.clips), bool)
    is_retained[labels.spans.clip] = False
    is_retained[labels.spans.clip[span_indices]] = True
    new_clip_indices = np.where(is_retained, np.cumsum(is_retained) - 1, -1)
    folds = {
        number: Fold(*(new_clip_indices[clips[is_retained[clips]]] for clips in (fold.train, fold.test)))
        for number, fold in labels.folds.items()
        if is_retained[fold.test].any()
    }
    mapped_labels = replace(
        labels,
        clips=labels.clips.filter(is_retained),
        classes=classes,
        spans=replace(labels.spans, clip=new_clip_indices[labels.spans.clip], label=span_labels)[span_indices],
        span_rows=labels.span_rows.take(span_indices),
        folds=folds,
        matched_names=None if labels.matched_names is None else labels.matched_names.filter(is_retained),
    )
    return mapped_labels, new_clip_indices


def _map_system(system: System, class_map: ClassMap, new_clip_indices: IntArray) -> System:
    """Map the rows of `system`, and omit those of the clips whose index in `new_clip_indices` is -1."""
    class_map.validate_retained_classes(_list_classes(system), system.name)
    clip_index = np.append(new_clip_indices, -1)[system.clip_index]
    is_retained = (clip_index >= 0) | (system.clip_index < 0)
    table = map_table(system.table, class_map, _list_classes(system)).filter(is_retained)
    return replace(
        system,
        table=table,
        classes=get_classes(table),
        fold=system.fold[is_retained],
        clip_index=clip_index[is_retained],
    )
