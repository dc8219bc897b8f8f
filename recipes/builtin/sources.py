"""The sound sources of the output `tags`, as sources.toml defines them."""

import re
import tomllib
from pathlib import Path

import numpy as np
from corpus import Clip
from scipy.special import logit

from asctool.arrays import FloatArray

_DEFINITIONS = tomllib.loads(Path(__file__).with_name("sources.toml").read_text())
SOURCES = tuple(_DEFINITIONS)
TEACHER_THRESHOLDS = logit([definition["yamnet_threshold"] for definition in _DEFINITIONS.values()])
"""The teacher's logit above which each source is present."""


def compute_source_logits(logits: FloatArray, tags: list[str]) -> FloatArray:
    """Convert the teacher's `logits` for `tags`, (..., tags), to the logits of `SOURCES`, (..., sources)."""
    columns = [[tags.index(tag) for tag in definition["yamnet"]] for definition in _DEFINITIONS.values()]
    return np.stack([logits[..., source_columns].max(-1) for source_columns in columns], -1)


def group_oversampled_clips(clips: list[Clip]) -> list[list[Clip]]:
    """Return the `clips` that match each `oversampled` pattern. Patterns without a match are omitted."""
    patterns = [definition["oversampled"] for definition in _DEFINITIONS.values() if "oversampled" in definition]
    return [group for pattern in patterns if (group := [clip for clip in clips if re.search(pattern, clip.key)])]
