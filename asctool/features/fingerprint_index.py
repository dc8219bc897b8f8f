"""Searches acoustic fingerprints for copies and overlapping cuts, in time proportional to their total length.

A frame of a copy differs from the original's in about a tenth of its bits. Among many frames, some therefore share a
long prefix with the original's, and are its neighbours in sorted order. Each such pair proposes an alignment, which is
then verified on the whole overlap.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from asctool.arrays import BoolArray, IntArray
from asctool.features.acoustic_fingerprint import EMPTY_WORD, AcousticFingerprint

MIN_MATCH_DURATION_S = 1.0
"""Shorter audio has too few frames to match reliably, even with an identical copy."""

_STRIDE = 4  # the index keeps every fourth frame; queries keep all, so that they align to within half a frame
_SEPARATOR = 1  # in the index, this word is between two fingerprints
_CHECK_OFFSET = 2  # in indexed frames: the word that far from a proposed pair must be similar too
_MAX_CHECK_ERRORS = 10  # of the 64 bits of both words
_MAX_BIT_ERROR_RATE = 0.3
_MIN_SCORE = 10.0  # in standard deviations of independent bits
_MIN_QUERY_FRAMES_PER_BATCH = 1 << 18
_CACHED_FRAME_COUNT = 1 << 13  # the temporary arrays for this many frames fit in the CPU cache
_VERIFIED_FRAMES_PER_BATCH = 1 << 16


class FingerprintIndex:
    """Reference fingerprints, numbered from 0, and their frames in sorted order."""

    def __init__(self, words: AcousticFingerprint) -> None:
        """Index `words`, the `words` attribute of another index. That array is all that a model stores."""
        self.words = words
        self._bounds = np.flatnonzero(words == _SEPARATOR)
        self._sorted_words, self._frames = _sort_frames(words)
        self._check_words = words.take(self._frames + _CHECK_OFFSET, mode="clip")

    @classmethod
    def from_fingerprints(cls, fingerprints: Sequence[AcousticFingerprint]) -> Self:
        return cls(_join_fingerprints([fingerprint[::_STRIDE] for fingerprint in fingerprints]))

    def contains(self, queries: Sequence[AcousticFingerprint]) -> BoolArray:
        """Return whether each of the `queries` shares audio with any reference."""
        return np.bincount(self.find_matches(queries)[:, 0], minlength=len(queries)) > 0

    def find_matches(self, queries: Sequence[AcousticFingerprint], neighbour_count: int = 1) -> IntArray:
        """Return the pairs of a query and a reference that share audio, as (pairs, 2) indices.

        Each frame is compared with `neighbour_count` indexed frames on either side in sorted order, so a query with
        many matching references may be paired with only some of them. The queries do not affect each other.
        """
        pairs: list[IntArray] = [np.zeros((0, 2), np.int64)]
        # Each batch scans the whole index, so the number of batches must not grow with it.
        batch_length = max(_MIN_QUERY_FRAMES_PER_BATCH, len(self._frames) // 4)
        batch_ids = np.cumsum([len(query) for query in queries]) // batch_length
        for batch in np.split(np.arange(len(queries)), np.flatnonzero(np.diff(batch_ids)) + 1):
            if len(batch) and len(self._frames):
                query_words = _join_fingerprints(queries[batch[0] : batch[-1] + 1], _STRIDE * _CHECK_OFFSET)
                pairs.append(self._match_batch(query_words, neighbour_count))
                pairs[-1][:, 0] += batch[0]
        return np.unique(np.concatenate(pairs), axis=0)

    def _match_batch(self, query_words: AcousticFingerprint, neighbour_count: int) -> IntArray:
        query_frames, frames = self._propose_pairs(query_words, neighbour_count)
        if not len(frames):
            return np.zeros((0, 2), np.int64)
        query_bounds = np.flatnonzero(query_words == _SEPARATOR)
        queries = np.searchsorted(query_bounds, query_frames) - 1
        references = np.searchsorted(self._bounds, frames) - 1
        shifts = query_frames - _STRIDE * frames
        order = np.lexsort((shifts, references, queries))
        alignments = np.array([queries, references, shifts])[:, order]
        queries, references, shifts = alignments[:, np.diff(alignments, prepend=-1).any(axis=0)]
        starts = np.maximum(self._bounds[references], (query_bounds[queries] - shifts) // _STRIDE) + 1
        stops = np.minimum(self._bounds[references + 1], -((shifts - query_bounds[queries + 1]) // _STRIDE))
        batch_count = int((stops - starts).sum()) // _VERIFIED_FRAMES_PER_BATCH + 1
        batches = zip(*(np.array_split(values, batch_count) for values in (starts, stops, shifts)))
        is_match = np.concatenate([self._verify_alignments(query_words, *batch) for batch in batches])
        return np.column_stack([queries, references])[is_match]

    def _propose_pairs(self, query_words: AcousticFingerprint, neighbour_count: int) -> tuple[IntArray, IntArray]:
        """Return frames of `query_words`, and for each a similar frame of the index."""
        sorted_words, query_frames = _sort_frames(query_words)
        pairs: list[IntArray] = [np.zeros((2, 0), np.int64)]
        for start in range(0, len(sorted_words), _CACHED_FRAME_COUNT):
            words = sorted_words[start : start + _CACHED_FRAME_COUNT]
            chunk_frames = query_frames[start : start + _CACHED_FRAME_COUNT]
            check_words = query_words.take(chunk_frames + _STRIDE * _CHECK_OFFSET, mode="clip")
            low, high = np.searchsorted(self._sorted_words, words[[0, -1]])
            positions = low + np.searchsorted(self._sorted_words[low:high], words)
            neighbours = positions + np.arange(-neighbour_count, neighbour_count)[:, None]
            error_counts = np.bitwise_count(self._sorted_words.take(neighbours, mode="clip") ^ words)
            error_counts += np.bitwise_count(self._check_words.take(neighbours, mode="clip") ^ check_words)
            similar = np.flatnonzero((error_counts <= _MAX_CHECK_ERRORS) & (check_words > _SEPARATOR))
            similar_frames = self._frames.take(neighbours.take(similar), mode="clip")
            pairs.append(np.array([chunk_frames[similar % len(words)], similar_frames]))
        query_frames, frames = np.concatenate(pairs, axis=1)
        keys = np.sort(query_frames << 32 | frames)  # in this order, the later steps access memory sequentially
        return keys >> 32, keys & 0xFFFFFFFF

    def _verify_alignments(
        self, query_words: AcousticFingerprint, starts: IntArray, stops: IntArray, shifts: IntArray
    ) -> BoolArray:
        """Return whether the indexed frames `starts` to `stops` match the query's at `_STRIDE * frame + shifts`."""
        alignments = np.repeat(np.arange(len(starts)), stops - starts)
        frames = np.arange(len(alignments)) + (stops - np.cumsum(stops - starts))[alignments]
        words = self.words[frames]
        aligned_words = query_words[_STRIDE * frames + shifts[alignments]]
        is_compared = (words != EMPTY_WORD) & (aligned_words != EMPTY_WORD)
        bit_counts = 32 * np.bincount(alignments, is_compared, len(starts))
        error_counts = np.bincount(alignments, np.bitwise_count(words ^ aligned_words) * is_compared, len(starts))
        is_significant = bit_counts - 2 * error_counts > _MIN_SCORE * np.sqrt(bit_counts)
        return np.asarray(is_significant & (error_counts <= _MAX_BIT_ERROR_RATE * bit_counts))


def find_matching_pairs(fingerprints: Sequence[AcousticFingerprint]) -> IntArray:
    """Return pairs of different `fingerprints` that share audio, as (pairs, 2) indices.

    The search is wider than the default, so that an index of a subset of `fingerprints` rarely finds another pair.
    """
    pairs = FingerprintIndex.from_fingerprints(fingerprints).find_matches(fingerprints, neighbour_count=3)
    return np.asarray(pairs[pairs[:, 0] != pairs[:, 1]])


def merge_index_words(arrays: Iterable[AcousticFingerprint]) -> AcousticFingerprint:
    """Return the words of one index with the distinct references of `arrays`, each the `words` of an index."""
    references = {
        words[start + 1 : stop].tobytes()
        for words in arrays
        for start, stop in pairwise(np.flatnonzero(words == _SEPARATOR).tolist())
    }
    return _join_fingerprints([np.frombuffer(reference, np.uint32) for reference in sorted(references)])


def _join_fingerprints(fingerprints: Sequence[AcousticFingerprint], padding_length: int = 0) -> AcousticFingerprint:
    """Concatenate `fingerprints`, with `_SEPARATOR` around each, after appending `padding_length` empty words."""
    gap = np.full(padding_length + 1, EMPTY_WORD, np.uint32)
    words = np.concatenate([gap[:1], *(array for fingerprint in fingerprints for array in (fingerprint, gap))])
    words[words == _SEPARATOR] = EMPTY_WORD
    words[np.cumsum([0, *(len(fingerprint) + len(gap) for fingerprint in fingerprints)])] = _SEPARATOR
    return words


def _sort_frames(words: AcousticFingerprint) -> tuple[NDArray[np.uint32], IntArray]:
    """Return the words that can match in ascending order, and their frames. Packed keys sort faster than argsort."""
    frames = np.flatnonzero(words > _SEPARATOR)
    keys = np.sort(words[frames].astype(np.uint64) << 32 | frames.view(np.uint64))
    return (keys >> 32).astype(np.uint32), (keys & 0xFFFFFFFF).view(np.int64)
