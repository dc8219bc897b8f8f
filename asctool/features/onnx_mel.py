"""The mel spectrogram as ONNX nodes, for embeddings and exported models.

The DFT is built from convolutions or matrix products, because ONNX Runtime's FFT is slow, and inexact unless its length
is a power of two. There are two implementations:

- Precomputed: one convolution with a stored kernel. Embeddings use it, and their stores depend on its exact rounding.
- Factorized: small matrix products, whose matrices and filterbank the graph computes when it is loaded. Exported models
  use it, because a stored kernel would take 17 MB for `n_fft` 2048, and DCASE limits a model to 128 kB.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx import TensorProto

from asctool.arrays import FloatArray
from asctool.features import mel
from asctool.features.frontend import Frontend
from asctool.onnx_utils import GraphBuilder


@dataclass(frozen=True)
class MelConfig:
    """The parameters of a mel spectrogram. A frame has the length of `window`, and is zero-padded to `n_fft`."""

    window: FloatArray
    n_fft: int
    hop_length: int
    power: int
    """1 for a magnitude spectrogram, 2 for a power spectrogram."""
    filterbank: FloatArray | Frontend
    """Weights of shape (bins, bands) select the precomputed DFT. A `Frontend` selects the factorized DFT."""

    @classmethod
    def from_frontend(cls, frontend: Frontend, *, precompute: bool) -> Self:
        """Return the parameters of `frontend`, for the precomputed DFT if `precompute` is true."""
        window = mel.build_analysis_window(frontend.window, frontend.window_samples, frontend.n_fft)
        filterbank = mel.build_filterbank(frontend) if precompute else frontend
        return cls(window, frontend.n_fft, frontend.hop_length, frontend.power, filterbank)


def add_mel_spectrogram(graph: GraphBuilder, signal: str, config: MelConfig) -> str:
    """Add the mel spectrogram, (frames, bands), of `signal`, (samples,). The signal is not padded.

    The factorized DFT takes (samples, channels) instead, and the result is (frames * channels, bands).
    """
    add_dft = _add_factorized_dft if isinstance(config.filterbank, Frontend) else _add_precomputed_dft
    components, bin_count, filterbank = add_dft(graph, signal, config)
    squares = graph.add("Reshape", graph.add("Mul", components, components), [2, bin_count, -1])
    spectra = graph.add("ReduceSum", squares, [0], keepdims=0)
    return graph.add("Gemm", graph.add("Sqrt", spectra) if config.power == 1 else spectra, filterbank, transA=1)


def add_log_scale(graph: GraphBuilder, spectrogram: str, frontend: Frontend) -> str:
    """Add the logarithm of `spectrogram` in the unit of `frontend`. The `top_db` floor is not applied."""
    min_value, scale, _ = mel.get_log_scale(frontend)
    return graph.add("Mul", graph.add("Log", graph.add("Max", spectrogram, min_value)), scale)


def _add_precomputed_dft(graph: GraphBuilder, signal: str, config: MelConfig) -> tuple[str, int, FloatArray]:
    """Return the real and imaginary components, the bin count and the filterbank, for the bins with a weight."""
    filterbank = np.asarray(config.filterbank)
    bins = np.flatnonzero(filterbank.any(axis=1))
    phase = 2 * np.pi / config.n_fft * np.outer(bins, np.arange(len(config.window)))
    kernel = np.concatenate([np.cos(phase), np.sin(phase)]) * config.window
    batch = graph.add("Reshape", signal, [1, 1, -1])
    return graph.add("Conv", batch, kernel[:, None], strides=[config.hop_length]), len(bins), filterbank[bins]


def _add_factorized_dft(graph: GraphBuilder, signal: str, config: MelConfig) -> tuple[str, int, str]:
    """Return the real and imaginary components, the bin count and the filterbank, by one Cooley-Tukey step.

    Each frame is reshaped to (rows, columns), transformed along the row axis, multiplied by the twiddle factors and
    transformed along the column axis. The result can include bins above the Nyquist frequency, whose weights are 0.
    """
    assert isinstance(config.filterbank, Frontend)
    n_fft = config.n_fft
    row_count = max(factor for factor in range(1, math.isqrt(n_fft) + 1) if n_fft % factor == 0)
    column_count = n_fft // row_count
    bins_per_row = column_count // 2 + 1

    sample_count = graph.add("Gather", graph.add("Shape", signal), 0)
    frame_starts = graph.add("Range", 0, graph.add("Sub", sample_count, n_fft - 1), config.hop_length)
    indices = graph.add("Add", graph.add("Unsqueeze", frame_starts, [1]), graph.add("Range", 0, n_fft, 1))
    # A sequential Gather and a Transpose are faster than a Gather with transposed indices.
    frames = graph.add("Transpose", graph.add("Gather", signal, indices), perm=[1, 0, 2])
    grid = graph.add("Reshape", graph.add("Mul", frames, config.window[:, None, None]), [row_count, -1])

    spectra = [
        graph.add("Reshape", graph.add("MatMul", matrix, grid), [1, row_count, column_count, -1])
        for matrix in _add_dft_matrix(graph, row_count, row_count, row_count)
    ]
    twiddles = [
        graph.add("Unsqueeze", matrix, [2]) for matrix in _add_dft_matrix(graph, row_count, column_count, n_fft)
    ]
    spectra = _add_complex_product(graph, "Mul", twiddles, spectra)
    column_matrix = _add_dft_matrix(graph, bins_per_row, column_count, column_count)
    components = graph.add("Concat", *_add_complex_product(graph, "MatMul", column_matrix, spectra), axis=0)
    bin_count = bins_per_row * row_count
    filterbank = _add_filterbank(graph, bin_count, config.filterbank)
    return graph.add("Transpose", components, perm=[0, 2, 1, 3]), bin_count, filterbank


def _add_index_column(graph: GraphBuilder, size: int) -> str:
    """Add the integers from 0 to `size - 1`, with the shape (size, 1)."""
    return graph.add("Unsqueeze", graph.add("Range", 0, size, 1), [1])


def _add_dft_matrix(graph: GraphBuilder, row_count: int, column_count: int, period: int) -> list[str]:
    """Add the real and imaginary parts of `exp(-2j * pi * row * column / period)`, each (row_count, column_count)."""
    products = graph.add("Mul", _add_index_column(graph, row_count), graph.add("Range", 0, column_count, 1))
    # Reducing the integers modulo `period` first keeps the float32 phase accurate.
    steps = graph.add("Cast", graph.add("Mod", products, period), to=TensorProto.FLOAT)
    phase = graph.add("Mul", steps, 2 * np.pi / period)
    return [graph.add("Cos", phase), graph.add("Neg", graph.add("Sin", phase))]


def _add_complex_product(graph: GraphBuilder, operator: str, left: list[str], right: list[str]) -> list[str]:
    """Add the `Mul` or `MatMul` of two complex tensors. The operands and the result are [real, imaginary] pairs."""
    return [
        graph.add("Sub", graph.add(operator, left[0], right[0]), graph.add(operator, left[1], right[1])),
        graph.add("Add", graph.add(operator, left[0], right[1]), graph.add(operator, left[1], right[0])),
    ]


def _add_filterbank(graph: GraphBuilder, bin_count: int, frontend: Frontend) -> str:
    """Add the weights of `mel.build_filterbank`, (bin_count, bands), computed from the band edges."""
    edges = graph.add_constant(mel.compute_band_edges_hz(frontend), np.float64)
    lower, center, upper = (graph.add("Slice", edges, [start], [start + frontend.n_mels]) for start in range(3))
    bins = graph.add("Cast", _add_index_column(graph, bin_count), to=TensorProto.DOUBLE)
    frequencies_hz = graph.add("Mul", bins, graph.add_constant(frontend.sample_rate / frontend.n_fft, np.float64))
    slopes = [
        graph.add("Div", graph.add("Sub", frequencies_hz, edge), graph.add("Sub", center, edge))
        for edge in (lower, upper)
    ]
    gains = graph.add_constant(mel.compute_band_gains(frontend), np.float64)
    weights = graph.add("Mul", graph.add("Min", *slopes), gains)
    return graph.add("Relu", graph.add("Cast", weights, to=TensorProto.FLOAT))
