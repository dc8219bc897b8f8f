"""Fingerprints of each second of a file. They do not depend on the stretch duration or the channel selection."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Self

import numpy as np
import xxhash

from asctool.arrays import FloatArray

_PROBE_SAMPLE_COUNT = 64


class SecondHasher:
    """Hashes a stream of blocks, (samples, ...), second by second. A second belongs to the stretch in which it ends."""

    def __init__(self, sample_rate: int, start_sample: int = 0) -> None:
        self._sample_rate = sample_rate
        self._start_sample = self._position = start_sample
        self._pending: deque[tuple[int, int]] = deque()  # the end sample and the fingerprint of each second
        self._hash = xxhash.xxh3_64()
        self._has_signal = False

    @classmethod
    def from_array(cls, samples: FloatArray, sample_rate: int) -> Self:
        """Return a hasher that has processed all of `samples`."""
        hasher = cls(sample_rate)
        list(hasher.hash_blocks([samples]))
        return hasher

    def hash_blocks(self, blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
        """Yield each of `blocks` unchanged, after hashing it."""
        for block in blocks:
            first_boundary = self._sample_rate - self._position % self._sample_rate
            for start, stop in pairwise([0, *range(first_boundary, len(block), self._sample_rate), len(block)]):
                self._update(np.ascontiguousarray(block[start:stop], np.float32))
            yield block
        if self._position % self._sample_rate:
            self._finish_second()

    def pop_fingerprints(self, end_sample: int) -> tuple[int, ...]:
        """Remove and return the fingerprints of the seconds that end by `end_sample`. Silent seconds have none."""
        fingerprints = []
        while self._pending and self._pending[0][0] <= end_sample:
            fingerprints.append(self._pending.popleft()[1])
        return tuple(fingerprints)

    def _update(self, samples: FloatArray) -> None:
        """Hash `samples`, which lie within one second."""
        self._hash.update(samples.data)
        self._has_signal = self._has_signal or _has_variation(samples[:_PROBE_SAMPLE_COUNT]) or _has_variation(samples)
        self._position += len(samples)
        if self._position % self._sample_rate == 0:
            self._finish_second()

    def _finish_second(self) -> None:
        """Record the current second's fingerprint, unless it is constant or began before the first block."""
        second_start = (self._position - 1) // self._sample_rate * self._sample_rate
        if self._has_signal and second_start >= self._start_sample:
            self._pending.append((self._position, self._hash.intdigest() >> 1 | 1))
        self._hash.reset()
        self._has_signal = False


def _has_variation(samples: FloatArray) -> bool:
    return bool((samples != samples[0]).any())
