"""Random frequency responses that simulate different recorders."""

import numpy as np

from asctool.arrays import FloatArray
from asctool.training.networks.student import BAND_COUNT

_COSINE_COUNT = 12


def draw_frequency_responses(
    count: int, std_db: float, rng: np.random.Generator, frequency_count: int = BAND_COUNT
) -> FloatArray:
    """Return smooth frequency responses in dB, (`count`, `frequency_count`).

    Each is a sum of cosines, of which the k-th has a random amplitude with standard deviation `std_db` / k.
    """
    orders = np.arange(1, _COSINE_COUNT + 1)[:, None]
    basis = np.cos(np.pi * orders * np.linspace(0, 1, frequency_count)) / orders
    return (rng.normal(0, std_db, (count, _COSINE_COUNT)) @ basis).astype(np.float32)
