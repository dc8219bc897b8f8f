"""Texture statistics of a window. They have no trainable parameters, and therefore work with few clips.

The filter banks are computed in `forward`, so that the model file contains their formulas and not their values. ONNX
Runtime evaluates them once, when it loads the graph.
"""

import math

import torch
from torch import Tensor, nn

from asctool.training.input_spec import InputSpec
from asctool.training.networks.layers import build_arange, build_pooling_matrix, pool_bands
from asctool.training.networks.student import DB_TO_LOG_LOUDNESS
from asctool.training.recipe import Statistic

_MAX_BAND_COUNT = 64
_DYNAMIC_RANGE_DB = 100.0
_GABOR_RATES = (0.0, 0.03, 0.06, 0.125, 0.25, 0.45)  # cycles per frame
_GABOR_SCALES = (0.0, 0.06, 0.125, 0.25, 0.45)  # cycles per band
_GABOR_BANDWIDTH = 0.35  # relative to the filter's frequency


def _compress_log(values: Tensor) -> Tensor:
    return torch.log(values + 0.01)


def _compress_sqrt(values: Tensor) -> Tensor:
    """Compress linearly near 0 and like a signed square root elsewhere, so that rare loud events do not dominate."""
    return values / torch.sqrt(values.abs() + 1)


def _build_gabor_bank(
    size: int, frequencies: tuple[float, ...], spacing: float, bin_count: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Build Gabor atoms for an axis of length `size`, with centers `spacing` standard deviations apart.

    Return their real and imaginary parts, both (atoms, size), and the matrix that pools the atoms of each frequency
    into `bin_count` bins, (atoms, frequencies * bin_count).
    """
    real_atoms: list[Tensor] = []
    imaginary_atoms: list[Tensor] = []
    pooling_matrices = []
    positions = build_arange(size, device)
    for index, frequency in enumerate(frequencies):
        sigma = 1 / (2 * math.pi * _GABOR_BANDWIDTH * max(frequency, 1.15 * frequencies[1]))
        atom_count = min(size, max(bin_count, math.ceil(size / (sigma * spacing))))
        offsets = (
            positions - torch.floor((build_arange(atom_count, device) + 0.5) * (size / atom_count) + 1e-3)[:, None]
        )
        # The tails are truncated before they become denormal floats, which are a hundred times slower.
        envelope = (torch.exp(-0.5 * (offsets / sigma).square()) - 1e-6).relu()
        envelope = envelope / envelope.sum(1, keepdim=True)
        for bank, carrier in (real_atoms, torch.cos), (imaginary_atoms, torch.sin):
            atoms = envelope * carrier(2 * math.pi * frequency * offsets)
            bank.append(atoms - envelope * atoms.sum(1, keepdim=True) if frequency else atoms)  # removes the DC gain
        padding = index * bin_count, (len(frequencies) - 1 - index) * bin_count
        pooling_matrices.append(nn.functional.pad(build_pooling_matrix(atom_count, bin_count, device), padding))
    return torch.cat(real_atoms), torch.cat(imaginary_atoms), torch.cat(pooling_matrices)


class TextureStatistics(nn.Module):
    """Maps features, (batch, channels, frames, bands), to the selected statistics, (batch, statistics)."""

    def __init__(self, spec: InputSpec, statistics: tuple[Statistic, ...]) -> None:
        super().__init__()
        self.spec = spec
        self.statistics = statistics
        self.band_count = min(spec.bands, _MAX_BAND_COUNT)
        self.bin_count = min(self.band_count, max(4, 16 // spec.channels))  # of correlations and Gabor responses

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = [inputs.mean(2)] if "mean" in self.statistics else []
        if set(self.statistics) != {"mean"}:
            outputs += self._compute_logmel_statistics(inputs)
        return torch.cat([output.flatten(1) for output in outputs], 1)

    def _compute_logmel_statistics(self, inputs: Tensor) -> list[Tensor]:
        """Compute the selected statistics other than `mean`. They require `inputs` in dB."""
        inputs = torch.maximum(inputs, inputs.amax((1, 2, 3), keepdim=True) - _DYNAMIC_RANGE_DB)
        mean_level = inputs.mean((1, 2, 3), keepdim=True)
        logmel = inputs - mean_level
        if self.spec.is_paired:  # the channel difference encodes the direction of sounds and its variation
            logmel = torch.cat([logmel[:, :1], logmel[:, :1] - logmel[:, 1:]], 1)
        pooled = pool_bands(logmel, self.spec.bands, _MAX_BAND_COUNT)
        centered = pooled - pooled.mean(2, keepdim=True)
        outputs = [mean_level] if self.spec.keeps_level else []
        if "moments" in self.statistics:
            outputs += [pooled.mean(2), *self._compute_moments(centered)]
        if "modulation" in self.statistics:
            outputs.append(self._compute_modulation_energy(centered))
        if "detail" in self.statistics and self.spec.bands >= 3:
            outputs += self._compute_spectral_detail(logmel)
        if "correlation" in self.statistics:
            outputs += [
                *self._compute_band_correlations(centered),
                *self._compute_band_correlations(centered[:, :, 1:] - centered[:, :, :-1]),
            ]
        if "gabor" in self.statistics:
            outputs += self._compute_gabor_responses(pooled, 2.5, self.bin_count)
        if "gabor-loudness" in self.statistics:  # compared with dB, loudness emphasizes peaks and suppresses gaps
            loudness = torch.exp(centered.clamp(max=_DYNAMIC_RANGE_DB) * DB_TO_LOG_LOUDNESS)
            outputs += self._compute_gabor_responses(
                10 * loudness / loudness.mean(2, keepdim=True), 3.0, min(self.bin_count, 6)
            )
        return outputs

    def _compute_moments(self, centered: Tensor) -> list[Tensor]:
        """Return each band's standard deviation, skewness, relative mean absolute deviation, maximum and minimum."""
        squares = centered * centered
        std = torch.sqrt(squares.mean(2) + 0.01)
        skewness = (squares * centered).mean(2) / (std * std * std)
        extrema = _compress_sqrt(centered.amax(2)), _compress_sqrt(centered.amin(2))
        return [torch.log(std), _compress_sqrt(skewness), centered.abs().mean(2) / std, *extrema]

    def _compute_modulation_energy(self, centered: Tensor) -> Tensor:
        """Return the log energy of each band's envelope in each octave of modulation frequency."""
        frame_count = self.spec.frames
        frequencies = build_arange(frame_count // 2, centered.device) + 1  # cycles per window
        phase = frequencies[:, None] * build_arange(frame_count, centered.device) * (2 * math.pi / frame_count)
        real = torch.cos(phase) @ centered
        imaginary = torch.sin(phase) @ centered
        lower_edges = 2 ** build_arange((frame_count // 2).bit_length(), centered.device)[:, None]
        octave_masks = (frequencies > lower_edges - 0.5) & (frequencies < 2 * lower_edges - 0.5)
        return _compress_log((octave_masks.float() / frame_count**2) @ (real * real + imaginary * imaginary))

    def _compute_spectral_detail(self, logmel: Tensor) -> list[Tensor]:
        """Return the slopes of the mean and background spectra, and the curvature of the mean spectrum.

        They capture hum and resonances.
        """
        mean = logmel.mean(2)
        depth_below_mean = (mean[:, :, None] - logmel).relu()
        background = mean - (depth_below_mean * depth_below_mean).mean(2) / (depth_below_mean.mean(2) + 0.01)
        slope = mean[..., 1:] - mean[..., :-1]
        background_slope = background[..., 1:] - background[..., :-1]
        outputs = [
            _compress_sqrt(slope),
            _compress_sqrt(background_slope),
            _compress_sqrt(slope[..., 1:] - slope[..., :-1]).abs(),
        ]
        return [
            pool_bands(output, self.spec.bands - order, _MAX_BAND_COUNT) for output, order in zip(outputs, (1, 1, 2))
        ]

    def _compute_band_correlations(self, centered: Tensor) -> list[Tensor]:
        """Return the correlations over time between bands that are 1, 2, 4, 8 and 16 bands apart."""
        normalized = centered / (torch.sqrt((centered * centered).mean(2, keepdim=True)) + 0.1)
        lags = [lag for lag in (1, 2, 4, 8, 16) if lag < self.band_count]
        correlations = [(normalized[..., lag:] * normalized[..., :-lag]).mean(2) for lag in lags]
        return [pool_bands(values, self.band_count - lag, self.bin_count) for values, lag in zip(correlations, lags)]

    def _compute_gabor_responses(self, values: Tensor, spacing: float, bin_count: int) -> list[Tensor]:
        """Return the log mean and log standard deviation over time of the responses to upward and downward ripples.

        The spectro-temporal filters are separable, and resemble those in models of the auditory cortex.
        """
        time_cos, time_sin, time_pooling = _build_gabor_bank(self.spec.frames, _GABOR_RATES, spacing, 1, values.device)
        band_cos, band_sin, band_pooling = _build_gabor_bank(
            self.band_count, _GABOR_SCALES, spacing, bin_count, values.device
        )
        cos_response = time_cos @ values
        sin_response = time_sin @ values
        cos_cos = cos_response @ band_cos.T
        sin_sin = sin_response @ band_sin.T
        cos_sin = cos_response @ band_sin.T
        sin_cos = sin_response @ band_cos.T
        outputs = []
        for real, imaginary in (cos_cos - sin_sin, cos_sin + sin_cos), (cos_cos + sin_sin, cos_sin - sin_cos):
            magnitude = torch.sqrt(real * real + imaginary * imaginary) @ band_pooling
            mean = time_pooling.T @ magnitude
            deviation = magnitude - (time_pooling > 0).float() @ mean
            outputs += [_compress_log(mean), _compress_log(torch.sqrt(time_pooling.T @ (deviation * deviation)))]
        return outputs
