"""The interface of a tagger, and its result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from asctool.arrays import BoolArray, FloatArray
from asctool.arrow_utils import Column
from asctool.errors import AsctoolError
from asctool.features.stretch import Stretch
from asctool.files.audio.decoding import DecodeOptions, build_stretches
from asctool.files.store.index import Store
from asctool.files.tables.tags import TAG_THRESHOLD, TAGS_COLUMN, build_score_columns, build_tag_lists
from asctool.inference.window_rows import WindowRows

_TIME_TOLERANCE_S = 1e-6


@dataclass(frozen=True)
class TagScores:
    """A tagger's scores for its own windows, which cover the audio and can overlap."""

    tags: tuple[str, ...]
    start_s: FloatArray
    end_s: FloatArray
    scores: FloatArray
    """(windows, tags), from 0 to 1. A tag is present where its score reaches `TAG_THRESHOLD`."""

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Concatenate the windows of `batches`."""
        names = "start_s", "end_s", "scores"
        return cls(batches[0].tags, *(np.concatenate([getattr(batch, name) for batch in batches]) for name in names))

    def list_present_tags(self) -> list[str]:
        """Return the tags that are present in any window, in descending order of their highest scores."""
        max_scores = self.scores.max(axis=0)
        return [self.tags[index] for index in np.argsort(-max_scores) if max_scores[index] >= TAG_THRESHOLD]

    def pool_ranges(self, start_s: FloatArray, end_s: FloatArray) -> FloatArray:
        """Return the maximum scores, (ranges, tags), for time ranges that cover the same audio as the windows.

        A range includes the windows that it overlaps most, and those that overlap no other range more. Every window
        therefore counts for a range, and a range that equals a window gets that window's scores.
        """
        overlap_s = np.minimum(end_s[:, None], self.end_s) - np.maximum(start_s[:, None], self.start_s)
        required_s = np.minimum(overlap_s.max(axis=0), overlap_s.max(axis=1, keepdims=True)) - _TIME_TOLERANCE_S
        return np.array([self.scores[window_mask].max(axis=0) for window_mask in overlap_s >= required_s])


@dataclass(frozen=True)
class Tagger(ABC):
    """A picklable reference to a tagging network. Each process loads the network once."""

    name: str
    """The value of `--tagger`."""
    tags: tuple[str, ...]
    column_tags: tuple[str, ...]
    """The tags that get a score column in a prediction table."""

    @property
    @abstractmethod
    def decode_options(self) -> DecodeOptions:
        """The decoding that the tagger uses if no scene model determines it."""

    @property
    @abstractmethod
    def is_lightweight(self) -> bool:
        """Whether the network is cheap enough to load in every worker process."""

    @abstractmethod
    def compute_digest(self) -> str:
        """Return the digest that identifies the network in a receipt."""

    def validate_store(self, store: Store) -> None:
        """Raise `AsctoolError` unless the tagger can use the features in `store`."""
        raise AsctoolError(
            f"{store.path}: contains no audio, which the tagger {self.name} needs; "
            f"run `asctool predict AUDIO --tagger {self.name}`"
        )

    @abstractmethod
    def tag_stretch(self, stretch: Stretch) -> TagScores:
        """Return the scores of `stretch`, with times from the start of its file. Digital silence scores 0."""

    def set_row_tags(self, rows: WindowRows, scores: FloatArray, non_silent_mask: BoolArray) -> None:
        """Store `scores`, (stretches, windows, tags), in `rows`, (stretches, variants, windows).

        A window has no scores where `non_silent_mask`, (stretches, windows), is false.
        """
        scores = np.where(non_silent_mask[..., None], scores, np.nan)[:, None]
        rows["tag_scores"] = scores[..., self._column_indices]
        rows["tag_bits"] = np.packbits(scores >= TAG_THRESHOLD, axis=-1)

    def build_columns(self, rows: WindowRows) -> dict[str, Column]:
        """Return the score columns and the column `tags` of `rows`."""
        present_mask = np.unpackbits(rows["tag_bits"], axis=1, count=len(self.tags)).view(bool)
        score_columns = build_score_columns(self.column_tags, rows["tag_scores"])
        return score_columns | {TAGS_COLUMN: build_tag_lists(self.tags, present_mask)}

    @cached_property
    def _column_indices(self) -> list[int]:
        return list(map(self.tags.index, self.column_tags))

    def tag_samples(self, samples: FloatArray, sample_rate: int) -> TagScores:
        """Return the scores of the float `samples`, (samples,) or (samples, channels), which must not be empty."""
        waveform = np.asarray(samples, np.float32).reshape(len(samples), -1)
        stretches = build_stretches([waveform], sample_rate, self.decode_options)
        return TagScores.concatenate([self.tag_stretch(stretch) for stretch in stretches])
