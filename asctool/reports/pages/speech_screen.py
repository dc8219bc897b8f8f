"""Decides whether an excerpt may contain speech, with the built-in tagger."""

from dataclasses import dataclass

import numpy as np

from asctool.arrays import FloatArray
from asctool.files.tables.tags import TAG_THRESHOLD
from asctool.inference.tagging.base import Tagger
from asctool.reports.pages.excerpts import EXCERPT_FRONTEND, ExcerptSignal

SPEECH_TAG = "speech"

_WINDOW_S = 5.0
_HOP_S = 1.25
# It is below `TAG_THRESHOLD`, because withholding an excerpt costs less than disclosing speech.
_SPEECH_THRESHOLD = 0.3


@dataclass(frozen=True)
class ScreeningResult:
    """The tagger's result for one excerpt."""

    tags: tuple[str, ...]
    speech_score: float
    """The highest score of any window."""

    @property
    def may_contain_speech(self) -> bool:
        """Whether `speech_score` reaches the threshold, or is NaN."""
        return not self.speech_score < _SPEECH_THRESHOLD


def screen_signal(tagger: Tagger, signal: ExcerptSignal) -> ScreeningResult:
    """Tag the samples of `signal`, and search for speech in them and in their context.

    The context reveals an utterance of which the samples contain only the start or the end.
    """
    scores = _compute_max_scores(tagger, signal.samples)
    has_context = len(signal.context) > len(signal.samples)
    context_scores = _compute_max_scores(tagger, signal.context) if has_context else scores
    return ScreeningResult(
        tags=tuple(sorted(tag for tag, score in zip(tagger.tags, scores) if score >= TAG_THRESHOLD)),
        speech_score=float(np.maximum(scores, context_scores)[tagger.tags.index(SPEECH_TAG)]),
    )


def _compute_max_scores(tagger: Tagger, samples: FloatArray) -> FloatArray:
    """Return each tag's highest score in overlapping windows of `samples`, or NaN if any score is NaN.

    The windows wrap around from the end of `samples` to its start, so that both edges are in the middle of a window.
    """
    sample_rate = EXCERPT_FRONTEND.sample_rate
    window_offsets = np.arange(round(_WINDOW_S * sample_rate))
    scores = [
        tagger.tag_samples(samples.take(start + window_offsets, mode="wrap"), sample_rate).scores
        for start in range(0, len(samples), round(_HOP_S * sample_rate))
    ]
    return np.asarray(np.concatenate(scores).max(axis=0))
