"""Regression deltas, and the multiple-width frequency deltas (MWFD) of Han and Lee (2016)."""

from functools import cache

import numpy as np

from asctool.arrays import FloatArray

STATIC = "static"


@cache
def build_delta_matrix(size: int, width: int) -> FloatArray:
    """Return the (size, size) matrix for which `x @ matrix` is the delta along the last axis of `x`.

    `width` must be odd. The edge values of `x` are repeated.
    """
    half_width = width // 2
    matrix = np.zeros((size, size))
    indices = np.arange(size)
    for offset in range(-half_width, half_width + 1):
        matrix[np.clip(indices + offset, 0, size - 1), indices] += offset
    return (matrix / (2 * sum(offset**2 for offset in range(1, half_width + 1)))).astype(np.float32)


def compute_frequency_delta(features: FloatArray, width: int) -> FloatArray:
    """Return the delta of `features`, (..., bands), over `width` bands, with the same shape."""
    # A delta is invariant to a constant offset. Subtracting one first avoids float32 rounding noise on flat spectra.
    return (features - features[..., :1]) @ build_delta_matrix(features.shape[-1], width)


def get_mwfd_variant_names(widths: tuple[int, ...], layout: str) -> tuple[str, ...]:
    """Return the keys of the result of `compute_mwfd`."""
    return ("stack",) if widths and layout == "stack" else (STATIC, *(f"delta{width}" for width in widths))


def compute_mwfd(features: FloatArray, widths: tuple[int, ...], layout: str) -> dict[str, FloatArray]:
    """Return `features`, (channels, frames, bands), and their deltas by variant name.

    The layout `spread` makes each of `widths` a variant. `stack` concatenates everything along the channel axis.
    """
    arrays = [features, *(compute_frequency_delta(features, width) for width in widths)]
    if widths and layout == "stack":
        arrays = [np.concatenate(arrays)]
    return dict(zip(get_mwfd_variant_names(widths, layout), arrays))
