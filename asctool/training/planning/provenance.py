"""The record of a model's training data, which lets `predict` and `evaluate` detect data leakage."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asctool.datasets.splits import find_leaking_clips
from asctool.evaluation.leaks import join_recording_names
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.fingerprint_index import FingerprintIndex, merge_index_words
from asctool.files.model import Model, SeenBy
from asctool.files.store.index import Store
from asctool.files.store.shards import IndexEntry, has_acoustic_fingerprints, has_second_fingerprints
from asctool.inference.seen import can_compare_fingerprints, has_complete_fingerprints
from asctool.training.dataset import Dataset
from asctool.training.planning.splits import PlannedSplit


def add_training_provenance(
    model: Model, plan: PlannedSplit, dataset: Dataset, store: Store, teachers: Sequence[Model]
) -> Model:
    """Return `model` with the fingerprints of its training audio, its test clips and recordings, and its caveats.

    Mixed-in noise and the training audio of `teachers` count as training audio.
    """
    fingerprints = [
        dataset.get_fingerprints(plan.training_clips),
        np.array(store.mixed_in.fingerprints, np.int64),
        *(teacher.seen for teacher in teachers if teacher.seen is not None),
    ]
    names = _get_recording_names(dataset)
    leaked_clips = plan.test_clips[find_leaking_clips(plan.test_clips, plan.training_clips, dataset.recordings)]
    return replace(
        model,
        settings=replace(
            model.settings, seen_by=_determine_seen_by(dataset.get_entries(plan.training_clips), store, teachers)
        ),
        seen=np.unique(np.concatenate(fingerprints)),
        seen_acoustic=_collect_acoustic_words(plan, dataset, store, teachers),
        caveats=_list_caveats(plan, dataset, store, teachers),
        held_out=tuple(dataset.files[clip] for clip in plan.test_clips),
        held_out_recordings=tuple(names[recording] for recording in dataset.recordings[plan.test_clips].tolist()),
        leaked_recordings=tuple(names[recording] for recording in np.unique(dataset.recordings[leaked_clips]).tolist()),
    )


def _get_recording_names(dataset: Dataset) -> dict[int, str]:
    """Return the name of each recording ID. The names of recordings that were merged for shared audio are joined."""
    name_sets: dict[int, set[str]] = {}
    for recording, name in zip(dataset.recordings.tolist(), dataset.recording_names):
        name_sets.setdefault(recording, set()).add(name)
    return {recording: join_recording_names(names) for recording, names in name_sets.items()}


def _determine_seen_by(entries: list[IndexEntry], store: Store, teachers: Sequence[Model]) -> SeenBy:
    """Return the best method that recognizes all training audio, or `part` if the fingerprints are incomplete.

    A student inherits its teachers' fingerprints, so its method cannot be better than theirs.
    """
    if not all(has_complete_fingerprints(teacher, store.origin) for teacher in teachers):
        return "part"
    teacher_methods = {teacher.settings.seen_by for teacher in teachers}
    if has_second_fingerprints(entries) and teacher_methods <= {"second", "acoustic"}:
        return "acoustic" if has_acoustic_fingerprints(entries) and teacher_methods <= {"acoustic"} else "second"
    comparable = (can_compare_fingerprints(teacher, store.origin, store.feature_config, False) for teacher in teachers)
    return "stretch" if all(comparable) else "part"


def _collect_acoustic_words(
    plan: PlannedSplit, dataset: Dataset, store: Store, teachers: Sequence[Model]
) -> AcousticFingerprint | None:
    """Return the words of an index of all training audio that has an acoustic fingerprint, or None if none has."""
    arrays = [
        words
        for words in (store.mixed_in.acoustic_words, *(model.seen_acoustic for model in teachers))
        if words is not None
    ]
    if fingerprints := dataset.get_acoustic_fingerprints(plan.training_clips):
        arrays.append(FingerprintIndex.from_fingerprints(fingerprints).words)
    return merge_index_words(arrays) if arrays else None


def _list_caveats(plan: PlannedSplit, dataset: Dataset, store: Store, teachers: Sequence[Model]) -> tuple[str, ...]:
    """Return the findings that a reader of the model's scores must know, including those of its `teachers`."""
    caveats = [*plan.caveats, *(f"{confound}, so the scores may be biased upwards" for confound in dataset.confounds)]
    if find_leaking_clips(plan.training_clips, plan.test_clips, dataset.recordings).any():
        caveats.append("Training clips that share a recording with test clips were kept (--keep-leaks)")
    if store.origin == "audio" and not has_acoustic_fingerprints(dataset.entries):
        caveats.append("The store was not checked for re-encoded or trimmed copies")
    return tuple(dict.fromkeys([*caveats, *(caveat for teacher in teachers for caveat in teacher.caveats)]))
