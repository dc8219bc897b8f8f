"""Cuts the labeled spans of a feature store into windows, and reads them in batches."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.execution.executor import raise_if_cancelled
from asctool.features.windows import compute_mean_power, compute_window_starts
from asctool.files.store.shards import IndexEntry, ShardReader
from asctool.training.input_spec import InputSpec

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Windows:
    """Parallel arrays with one row per window."""

    entry: IntArray
    """The index into `WindowDataset.entries`."""
    start: IntArray
    """The window's first frame within the entry."""
    span_start: IntArray
    """The first frame of the labeled span that contains the window."""
    span_stop: IntArray
    """The end frame of that span (exclusive)."""
    label: IntArray
    variant: IntArray
    clip: IntArray
    is_copy: BoolArray
    """Whether the window belongs to an augmented copy, which may be used only for training."""

    def __len__(self) -> int:
        return len(self.entry)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    def iter_batches(self, batch_size: int) -> Iterator[Self]:
        """Yield consecutive slices of at most `batch_size` windows."""
        for start in range(0, len(self), batch_size):
            raise_if_cancelled()
            yield self[start : start + batch_size]

    def compute_frame_offsets(self, frame_count: int) -> IntArray:
        """Return each frame's offset from `start`, (windows, frame_count). A span that is too short is tiled."""
        return np.asarray(np.arange(frame_count) % np.minimum(self.span_stop - self.start, frame_count)[:, None])

    def sample_balanced(self, max_count: int, rng: np.random.Generator) -> Self:
        """Sample at most `max_count` windows, equally many per class. Smaller classes keep all their windows."""
        if len(self) <= max_count:
            return self
        shuffled = rng.permutation(len(self))
        order = shuffled[np.argsort(self.label[shuffled], kind="stable")]
        rank_in_class = np.arange(len(self)) - np.searchsorted(self.label[order], self.label[order])
        return self[np.sort(order[np.argsort(rank_in_class, kind="stable")[:max_count]])]


@dataclass
class WindowDataset:
    """Reads windows from the labeled entries of a feature store."""

    shards: ShardReader
    entries: list[IndexEntry]
    spans: Windows
    """One row per labeled span of an entry."""
    input_spec: InputSpec
    frame_rate: float
    resident_frames: dict[torch.device, torch.Tensor | None] = field(default_factory=dict)
    """The cache of `window_tensors.read_windows`."""
    statistics_cache: dict[Hashable, FloatArray] = field(default_factory=dict)
    """Window statistics that the statistical members of all folds and seeds share."""

    def __getstate__(self) -> dict[str, Any]:
        # The caches are not pickled, because a worker reads the shared store itself.
        return self.__dict__ | {"resident_frames": {}, "statistics_cache": {}}

    @cached_property
    def _power_by_entry(self) -> dict[int, FloatArray]:
        """The power envelopes by entry index, only for the entries that contain digital silence."""
        return {
            index: power for index, power in enumerate(map(self.shards.read_power, self.entries)) if not power.all()
        }

    @cached_property
    def frame_offsets(self) -> IntArray:
        """The offset of each entry in the concatenation of all frames, followed by the total frame count."""
        return np.cumsum([0, *(entry.frames for entry in self.entries)])

    def select_classes(self, classes: IntArray) -> WindowDataset:
        """Return the subset with the sorted indices `classes`, relabeled from 0. It shares this data set's caches."""
        if len(classes) == self.input_spec.classes:
            return self
        spans = self.spans[np.isin(self.spans.label, classes)]
        return replace(
            self,
            spans=replace(spans, label=np.searchsorted(classes, spans.label)),
            input_spec=replace(self.input_spec, classes=len(classes)),
        )

    def select_original_spans(self, clips: IntArray) -> Windows:
        """Return the spans of `clips` in the first variant, without augmented copies."""
        return self.spans[np.isin(self.spans.clip, clips) & ~self.spans.is_copy & (self.spans.variant == 0)]

    def _compute_non_silent_mask(self, windows: Windows, frame_count: int) -> BoolArray:
        mask = np.ones(len(windows), bool)
        for row in np.flatnonzero(np.isin(windows.entry, list(self._power_by_entry))):
            entry = self.entries[windows.entry[row]]
            bounds = np.array([[windows.start[row]], [min(windows.start[row] + frame_count, windows.span_stop[row])]])
            starts_s, ends_s = bounds / self.frame_rate
            power = self._power_by_entry[windows.entry[row]]
            mask[row] = compute_mean_power(power, entry.end_s - entry.start_s, starts_s, ends_s) != 0
        return mask

    def cut_windows(self, clips: IntArray, frame_count: int, include_copies: bool = True) -> Windows:
        """Cut `clips` into windows of `frame_count` frames at the same positions as `predict`, and drop silent ones.

        Augmented copies are included if `include_copies` is true.
        """
        spans = self.spans[np.isin(self.spans.clip, clips) & (include_copies | ~self.spans.is_copy)]
        compute_starts = cache(compute_window_starts)
        starts = [
            compute_starts(span_length, frame_count) for span_length in (spans.span_stop - spans.span_start).tolist()
        ]
        windows = spans[np.repeat(np.arange(len(spans)), [len(span_starts) for span_starts in starts]).astype(int)]
        windows = replace(windows, start=windows.span_start + np.concatenate([np.zeros(0, int), *starts]))
        return windows[self._compute_non_silent_mask(windows, frame_count)]

    def jitter_windows(self, windows: Windows, frame_count: int, rng: np.random.Generator) -> Windows:
        """Shift each window randomly by up to `frame_count` frames within its span, unless it would become silent."""
        min_starts = np.maximum(windows.span_start, windows.start - frame_count)
        max_starts = np.maximum(min_starts, np.minimum(windows.span_stop - frame_count, windows.start + frame_count))
        shifted = replace(windows, start=rng.integers(min_starts, max_starts + 1))
        return replace(
            windows, start=np.where(self._compute_non_silent_mask(shifted, frame_count), shifted.start, windows.start)
        )

    def read_array(self, windows: Windows, frame_count: int) -> FloatArray:
        """Read `windows` from the store, as an array of shape (windows, frame_count, bands, channels)."""
        batch = np.empty((len(windows), frame_count, self.input_spec.bands, self.input_spec.channels), np.float32)
        for row, frame_offsets in enumerate(windows.compute_frame_offsets(frame_count)):
            length = int(frame_offsets.max()) + 1
            frames = self.read_frames(self.entries[windows.entry[row]], int(windows.start[row]), length)
            batch[row] = frames if length == frame_count else frames[frame_offsets]
        return batch

    def read_frames(self, entry: IndexEntry, start_frame: int, frame_count: int) -> FloatArray:
        """Read an array of shape (frame_count, bands, channels) from the store."""
        return self.shards.read_features(entry, start_frame, frame_count)[..., : self.input_spec.bands].transpose(
            1, 2, 0
        )
