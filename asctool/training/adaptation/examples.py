"""Runs the base model on the labeled windows of a store."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.device import open_session
from asctool.execution.executor import Executor, create_progress_bar
from asctool.features.windows import compute_mean_power, compute_window_starts, compute_window_times, take_windows
from asctool.files.model import Model
from asctool.files.store.shards import ShardReader
from asctool.postprocessing.probabilities import compute_softmax
from asctool.training.adaptation.base_model import EMBEDDING_OUTPUT
from asctool.training.dataset import Dataset

MIN_NORM = 1e-6
"""The lower bound of the norm by which an embedding is divided."""
_WINDOWS_PER_EXCERPT = 6
_MAX_GAP_S = 1.0


@dataclass(frozen=True)
class Examples:
    """Parallel arrays with one row per non-silent labeled window."""

    probabilities: FloatArray
    """The base model's probabilities, (windows, classes). They are 0 for the classes that it does not have."""
    embeddings: FloatArray
    """The base model's embeddings, (windows, features), with unit length."""
    label: IntArray
    clip: IntArray
    excerpt: IntArray
    """An ID that a few consecutive windows with one label share. An excerpt counts as one training example."""

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))


def compute_examples(
    model: Model, dataset: Dataset, shards: ShardReader, classes: Sequence[str], executor: Executor
) -> Examples:
    """Apply `model` to the spans of `dataset`. `classes` lists the model's classes, followed by the new ones."""
    settings = model.settings
    session = open_session(model.graph)
    input_names = [spec.name for spec in session.get_inputs()]
    output_names = [session.get_outputs()[0].name, EMBEDDING_OUTPUT]
    spans = dataset.spans

    def score_span(span: int) -> list[FloatArray]:
        """Return the logits, the embeddings, the start times and the end times of the span's non-silent windows."""
        entry = dataset.entries[spans.entry[span]]
        start_frame = int(spans.start_frame[span])
        frame_count = int(spans.stop_frame[span]) - start_frame
        window_frames = settings.get_window_frames(frame_count)
        starts = compute_window_starts(frame_count, window_frames)
        windows = take_windows(shards.read_features(entry, start_frame, frame_count), starts, window_frames)
        outputs = session.run(output_names, dict(zip(input_names, (windows, np.zeros(len(windows), np.int64)))))
        duration_s = entry.end_s - entry.start_s
        frame_rate = entry.frames / duration_s
        starts_s, ends_s = compute_window_times(
            start_frame + starts, window_frames, frame_rate, (start_frame + frame_count) / frame_rate
        )
        non_silent_mask = compute_mean_power(shards.read_power(entry), duration_s, starts_s, ends_s) != 0
        return [values[non_silent_mask] for values in (*outputs, entry.start_s + starts_s, entry.start_s + ends_s)]

    results = []
    with create_progress_bar(len(spans.entry), "stretch") as progress_bar:
        for result in executor.map(score_span, range(len(spans.entry))):
            results.append(result)
            progress_bar.update()
    logits, embeddings, starts_s, ends_s = map(np.concatenate, zip(*results))
    window_spans = np.repeat(np.arange(len(results)), [len(result[0]) for result in results])
    labels = np.array([classes.index(name) for name in dataset.classes])[spans.label[window_spans]]
    clips = spans.clip[window_spans]
    return Examples(
        probabilities=np.pad(compute_softmax(logits), ((0, 0), (0, len(classes) - len(settings.classes)))),
        embeddings=normalize_lengths(embeddings),
        label=labels,
        clip=clips,
        excerpt=_assign_excerpts(clips, labels, starts_s, ends_s),
    )


def normalize_lengths(vectors: FloatArray) -> FloatArray:
    """Scale each row of `vectors` to a Euclidean norm of 1."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(MIN_NORM))


def _assign_excerpts(clips: IntArray, labels: IntArray, starts_s: FloatArray, ends_s: FloatArray) -> IntArray:
    """Return each window's excerpt ID. Each run of contiguous windows is split into excerpts of equal length."""
    is_boundary = (np.diff(clips) != 0) | (np.diff(labels) != 0) | (starts_s[1:] - ends_s[:-1] > _MAX_GAP_S)
    excerpt_ids = np.zeros(len(clips), int)
    for run in np.split(np.arange(len(clips)), np.flatnonzero(is_boundary) + 1):
        for excerpt in np.array_split(run, max(1, round(len(run) / _WINDOWS_PER_EXCERPT))):
            excerpt_ids[excerpt] = excerpt[:1]
    return excerpt_ids
