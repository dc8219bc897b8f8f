"""Knowledge distillation: selects the teachers of each student, and computes their soft targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray, IntArray
from asctool.datasets.splits import find_leaking_clips
from asctool.errors import AsctoolError, UsageError, format_count, format_truncated_list, logger
from asctool.execution.executor import Executor
from asctool.files.model import Model, ModelSettings, is_model
from asctool.files.store.index import Store
from asctool.files.store.shards import IndexEntry, ShardReader, has_second_fingerprints
from asctool.files.tables.reader import TableLike
from asctool.files.tables.schema import Seen
from asctool.inference.model_set import ModelSet
from asctool.inference.runtime import ModelHandle
from asctool.inference.seen import can_compare_fingerprints, find_seen_copies
from asctool.postprocessing.probabilities import normalize_rows
from asctool.pretrained import PretrainedNetwork, compute_sha256
from asctool.training.dataset import Dataset
from asctool.training.planning.plan import PlannedModel
from asctool.training.recipe import Recipe
from asctool.training.teacher_tables import (
    Stretches,
    TableTeacher,
    read_table_teachers,
    require_same_classes,
    soften_probabilities,
)


@dataclass(frozen=True)
class _FoldTeachers:
    """The teachers that one fold can use without data leakage."""

    handles: list[ModelHandle]
    models: list[Model]
    tables: list[TableTeacher]


class Teachers:
    """The models and prediction tables of `--teacher`, and the subset that each fold can use without data leakage."""

    def __init__(
        self,
        sources: Sequence[TableLike],
        store: Store,
        dataset: Dataset,
        students: list[PlannedModel],
        executor: Executor,
    ) -> None:
        self._store = store
        self._dataset = dataset
        self._executor = executor
        self._stretch_entries = store.group_by_stretch()
        index_by_file = {file: index for index, file in enumerate(store.files)}
        self._file_index_by_clip = np.array([index_by_file[file] for file in dataset.files])
        self._stretches = Stretches(
            file_index=np.array([index_by_file[entries[0].file] for entries in self._stretch_entries]),
            start_s=np.array([entries[0].start_s for entries in self._stretch_entries], float),
            end_s=np.array([entries[0].end_s for entries in self._stretch_entries], float),
        )
        index_by_key = {(entry.file, entry.start_s): index for index, (entry, *_) in enumerate(self._stretch_entries)}
        self._stretch_index_by_entry = np.array([index_by_key[entry.file, entry.start_s] for entry in dataset.entries])

        model_paths = [source for source in sources if _is_model_source(source)]
        self._model_names = format_truncated_list(model_paths)
        self._model_set = ModelSet.load(model_paths) if model_paths else None
        if self._model_set:
            self._model_set.validate_store_compatibility(store)
            require_same_classes(self._model_names, self._model_set.classes, dataset.classes)
        self._tables = [
            teacher
            for source in sources
            if not _is_model_source(source)
            for teacher in read_table_teachers(source, store, self._stretches, dataset.classes)
        ]
        self._reject_clip_rows_for_mixed_clips()
        student_by_fold = {student.fold: student for student in students}
        self._teachers_by_fold = {fold: self._select_teachers(student) for fold, student in student_by_fold.items()}
        used_tables = [table for teachers in self._teachers_by_fold.values() for table in teachers.tables]
        for name in sorted({table.name for table in self._tables} - {table.name for table in used_tables}):
            logger.warning(f"{name}: is not distilled, because its model may have been trained on test clips.")
        if used_tables:
            self._warn_about_missing_targets(students, used_tables)

    @property
    def digests(self) -> list[str]:
        """The digests that identify the teachers in a receipt."""
        model_digests = self._model_set.digests if self._model_set else []
        return model_digests + [table.compute_digest() for table in self._tables]

    def _describe_clips(self, clips: IntArray) -> str:
        names = format_truncated_list(self._dataset.files[clip] for clip in clips)
        return f"{format_count(len(clips), 'clip')} ({names})"

    def _reject_clip_rows_for_mixed_clips(self) -> None:
        """Raise AsctoolError if a table has one row for a clip whose segments have different labels."""
        spans = self._dataset.spans
        mixed_clips = np.unique(spans.clip[spans.label != self._dataset.main_labels[spans.clip]])
        for table in self._tables:
            clips = mixed_clips[np.isin(self._file_index_by_clip[mixed_clips], table.file_indices)]
            if len(clips) and not table.is_timed:
                raise AsctoolError(
                    f"{table.name}: has one row per clip, but the labels have several classes within "
                    f"{self._describe_clips(clips)}; pass window rows, as from `predict --windows`"
                )

    def _select_teachers(self, student: PlannedModel) -> _FoldTeachers:
        """Return the teachers that are known not to have been trained on the test recordings of `student`.

        Those recordings comprise the test clips, and the clips that were excluded from training because they leak.
        """
        excluded_clips = np.setdiff1d(np.arange(len(self._dataset.files)), student.training_clips)
        test_clips = excluded_clips[find_leaking_clips(excluded_clips, student.test_clips, self._dataset.recordings)]
        test_files = self._file_index_by_clip[test_clips]
        tables = [table for table in self._tables if np.isin(test_files, table.list_files(Seen.NO)).all()]
        pairs = list(zip(self._model_set.handles, self._model_set.models)) if self._model_set else []
        if student.fold is not None:
            pairs = [(handle, model) for handle, model in pairs if self._is_unseen(test_clips, model)]
        if not pairs and not tables:
            raise AsctoolError(self._describe_leak(student, test_clips))
        if tables:
            self._validate_coverage(student, tables)
        return _FoldTeachers([handle for handle, _ in pairs], [model for _, model in pairs], tables)

    def _is_unseen(self, clips: IntArray, model: Model) -> bool:
        """Return whether the fingerprints of `model` prove that it was not trained on `clips` or on copies of them."""
        has_seconds = has_second_fingerprints(self._dataset.entries)
        return (
            model.seen is not None
            and can_compare_fingerprints(model, self._store.origin, self._store.feature_config, has_seconds)
            and not np.isin(self._dataset.get_fingerprints(clips), model.seen).any()
            and not find_seen_copies(model, self._dataset.get_acoustic_fingerprints(clips)).any()
        )

    def _describe_leak(self, student: PlannedModel, test_clips: IntArray) -> str:
        """Return the error message for a `student` whose teachers may all have been trained on `test_clips`."""
        if self._model_set:
            return (
                f"{self._model_names}: its {format_count(len(self._model_set.models), 'model')} may have been trained "
                f"on test clips of fold {student.fold}; train the teacher with --cv, on the same folds and a store "
                "extracted --like this one"
            )
        test_files = self._file_index_by_clip[test_clips]
        table = max(self._tables, key=lambda table: np.isin(test_files, table.list_files(Seen.NO)).sum())
        if (is_seen := np.isin(test_files, table.list_files(Seen.YES))).any():
            return (
                f"{table.name}: its model was trained on {self._describe_clips(test_clips[is_seen])} of the test "
                f"recordings of fold {student.fold}; train the teacher on the same folds, and write each model's rows "
                "separately, as `predict --windows` does"
            )
        unknown_clips = test_clips[~np.isin(test_files, table.list_files(Seen.NO))]
        return (
            f"{table.name}: its model may have been trained on {self._describe_clips(unknown_clips)} of the test "
            f"recordings of fold {student.fold}; if it was not, they need rows in which the column `seen` is false"
        )

    def _validate_coverage(self, student: PlannedModel, tables: list[TableTeacher]) -> None:
        """Raise AsctoolError unless `tables` together have rows for all training clips of `student`."""
        training_files = self._file_index_by_clip[student.training_clips]
        is_missing = ~np.isin(training_files, np.concatenate([table.file_indices for table in tables]))
        if not is_missing.any():
            return
        names = format_truncated_list(dict.fromkeys(table.name for table in tables))
        clips = self._describe_clips(student.training_clips[is_missing])
        if np.isin(training_files[is_missing], np.concatenate([table.file_indices for table in self._tables])).all():
            raise AsctoolError(
                f"{names}: the rows for {clips} come from models that may have been trained on test clips of fold "
                f"{student.fold}; predict all clips with each fold's model, as `predict --windows` does without "
                "--held-out"
            )
        raise AsctoolError(f"{names}: has no rows for {clips}; predict all training clips, or pass --train-list")

    def _warn_about_missing_targets(self, students: list[PlannedModel], tables: list[TableTeacher]) -> None:
        """Warn about labeled, non-silent stretches of training clips for which `tables` have no probabilities."""
        spans = self._dataset.spans
        is_training = np.isin(spans.clip, np.concatenate([student.training_clips for student in students]))
        is_silent = np.array([entry.fingerprint == 0 for entry in self._dataset.entries])[spans.entry]
        covered_stretches = np.concatenate([table.stretch_indices for table in tables])
        is_missing = is_training & ~is_silent & ~np.isin(self._stretch_index_by_entry[spans.entry], covered_stretches)
        if is_missing.any():
            logger.warning(
                f"The teacher tables have no probabilities for some or all stretches of "
                f"{self._describe_clips(np.unique(spans.clip[is_missing]))}, so those are not distilled from them."
            )

    def list_provenance(self, student: PlannedModel) -> list[Model]:
        """Return the models that teach `student`. A table is represented by a model without a graph."""
        teachers = self._teachers_by_fold[student.fold]
        return teachers.models + [self._build_table_provenance(table) for table in teachers.tables]

    def _build_table_provenance(self, table: TableTeacher) -> Model:
        """Return the caveats of `table`, and the fingerprints of its `seen` clips, marked as incomplete."""
        indices = np.flatnonzero(np.isin(self._stretches.file_index, table.list_files(Seen.YES)))
        fingerprints = [value for index in indices for value in self._stretch_entries[index][0].fingerprints]
        settings = ModelSettings(tuple(self._dataset.classes), window_s=1, origin=self._store.origin, seen_by="part")
        return Model(settings, graph=b"", seen=np.unique(np.array(fingerprints, np.int64)), caveats=table.caveats)

    def list_networks(self, student: PlannedModel) -> list[PretrainedNetwork]:
        """Return the hash of each teacher of `student`."""
        teachers = self._teachers_by_fold[student.fold]
        digests = [compute_sha256(Path(handle.path)) for handle in teachers.handles]
        digests += [table.compute_digest() for table in teachers.tables]
        return [PretrainedNetwork("teacher", digest) for digest in digests]

    def compute_soft_targets(self, student: PlannedModel) -> FloatArray:
        """Return the mean of the teachers' soft targets for `student`, as (dataset entries, classes of the student).

        A row is NaN if its stretch is not in a training clip, has more than one label, or has no teacher's prediction.
        """
        teachers = self._teachers_by_fold[student.fold]
        is_training = np.isin(self._stretches.file_index, self._file_index_by_clip[student.training_clips])
        sums = np.zeros((len(is_training), len(self._dataset.classes)))
        counts = np.zeros(len(is_training))
        if teachers.handles:
            indices = np.flatnonzero(is_training)
            compute_target = partial(_compute_soft_target, self._store.shards, teachers.handles)
            sums[indices] = list(
                self._executor.map(compute_target, [self._stretch_entries[index] for index in indices])
            )
            sums *= len(teachers.handles)
            counts[indices] = len(teachers.handles)
        for table in teachers.tables:
            sums[table.stretch_indices] += table.targets
            counts[table.stretch_indices] += 1
        means = sums / np.where(is_training & (counts > 0), counts, np.nan)[:, None]
        targets = means[self._stretch_index_by_entry].astype(np.float32)
        targets[np.bincount(self._dataset.spans.entry, minlength=len(targets)) > 1] = np.nan
        return normalize_rows(targets[:, student.classes])


def _is_model_source(source: TableLike) -> bool:
    """Return whether `source` refers to models. Any other source is read as a prediction table."""
    return not isinstance(source, pa.Table) and (is_model(source) or any(Path(source).glob("*.npz")))


def _compute_soft_target(shards: ShardReader, handles: list[ModelHandle], entries: list[IndexEntry]) -> FloatArray:
    """Return the temperature-scaled probabilities of one stretch, averaged over windows, variants and models."""
    arrays = shards.read_stretch(entries).arrays
    targets = []
    for model in (handle.load() for handle in handles):
        for index, variant in enumerate(model.settings.feature_config.variants):
            probabilities = model.predict_windows(arrays[model.settings.view, variant], index).probabilities
            targets.append(soften_probabilities(probabilities).mean(axis=0)[np.argsort(model.settings.classes)])
    return np.asarray(np.mean(targets, axis=0))


def require_distillable_member(recipe: Recipe) -> None:
    """Raise UsageError if `recipe` has only linear discriminants and Gaussian mixtures, which ignore soft targets."""
    if all(member.network == "gmm" or (member.is_statistical and not member.hidden) for member in recipe.members):
        raise UsageError(
            f"--teacher: the recipe {recipe.name} has no network or perceptron to train on a teacher's targets; "
            "use a recipe such as tiny, or add --set hidden=16 to a statistics recipe"
        )
