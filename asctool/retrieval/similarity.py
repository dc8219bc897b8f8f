"""Centred cosine similarity between queries and the vectors of a store, in one pass over the store."""

from collections.abc import Sequence

import numpy as np

from asctool.arrays import FloatArray
from asctool.errors import AsctoolError
from asctool.execution.executor import create_progress_bar
from asctool.files.store.vectors import VectorReader
from asctool.retrieval.queries import EmbeddedQuery

CENTRE_SAMPLE_SIZE = 2048
"""The centre is needed before the pass over the store, so it is estimated from at most this many vectors."""
_MIN_NORM = 1e-20


def compute_similarities(queries: Sequence[EmbeddedQuery], reader: VectorReader) -> FloatArray:
    """Return the cosine between each vector of `reader` and the mean of `queries`, after centring both."""
    centre = _estimate_centre(reader)
    direction = _normalize(
        np.sum([_normalize(query.durations_s @ _normalize(query.vectors - centre)) for query in queries], axis=0)
    ).astype(np.float32)
    products = np.empty(len(reader), np.float32)
    squared_norms = np.empty(len(reader), np.float32)
    start = 0
    with create_progress_bar(len(reader), "stretch") as progress_bar, np.errstate(all="ignore"):
        for vectors in reader.iter_blocks():
            stop = start + len(vectors)
            vectors -= centre
            # Unlike a matrix product, `vecdot` rounds a row's result identically at every position in the block.
            np.vecdot(vectors, direction, out=products[start:stop])
            np.vecdot(vectors, vectors, out=squared_norms[start:stop])
            progress_bar.update(len(vectors))
            start = stop
    if not np.isfinite(squared_norms).all():
        raise AsctoolError(f"{reader.store.path}: contains NaN or infinite values; create the store again")
    return np.asarray(np.clip(products / np.maximum(np.sqrt(squared_norms), _MIN_NORM), -1, 1))


def _estimate_centre(reader: VectorReader) -> FloatArray:
    """Return the mean of a sample of the vectors and one zero vector.

    Without the zero vector, a store of one stretch, or of identical stretches, would have no direction after centring.
    """
    sample = reader.sample(CENTRE_SAMPLE_SIZE)
    with np.errstate(all="ignore"):  # `compute_similarities` reports values that are not finite.
        total = sum(vectors.sum(axis=0, dtype=np.float64) for vectors in sample.iter_blocks())
    return np.asarray(total / (len(sample) + 1), np.float32)


def _normalize(vectors: FloatArray) -> FloatArray:
    """Scale `vectors` to unit length along the last axis."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _MIN_NORM))
