"""Determines whether stationary audio, such as a pure tone or white noise, is normal for a class."""

from collections.abc import Sequence

import numpy as np

from asctool.features.signal_quality import is_steady
from asctool.files.store.shards import IndexEntry, ShardReader

_MIN_STEADY_FRACTION = 0.2
_MAX_SAMPLED_STRETCHES = 200


def is_steady_class(entries: Sequence[IndexEntry], shards: ShardReader) -> bool:
    """Return whether at least `_MIN_STEADY_FRACTION` of a sample of a class's `entries` is steady."""
    sample = entries[:: len(entries) // _MAX_SAMPLED_STRETCHES + 1]
    steady_mask = [entry.pure_tone or is_steady(shards.read_power(entry)) for entry in sample]
    return bool(sample and np.mean(steady_mask) >= _MIN_STEADY_FRACTION)
