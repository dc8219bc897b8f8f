"""The student network, which was distilled from YAMNet's tags, and its front end. `recipes/builtin` trains it."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from asctool.features.frontend import Frontend
from asctool.training.networks.layers import build_convolution_block

BAND_COUNT = 42
# The frame rate and the bands match the lowest bands of the TUT 2016 log-mels, so that those need no conversion.
FRONTEND = Frontend(
    sample_rate=16000,
    n_fft=640,
    hop_length=320,
    window="hamming",
    n_mels=BAND_COUNT,
    f_max=round(700 * math.expm1(math.log1p(22050 / 700) * (BAND_COUNT + 1) / 61), 2),
    mel_scale="htk",
    mel_norm=None,
    peak_normalize=False,
    top_db=None,
    remove_dc=True,
)
FRAMES_PER_STEP = 16
EMBEDDING_SIZE = 512
"""The number of channels of the last convolutional layer."""

_DYNAMIC_RANGE_DB = 60.0
DB_TO_LOG_LOUDNESS = 0.03 * math.log(10)
"""Converts dB to the natural logarithm of loudness, which is approximated as power ** 0.3."""


def compute_loudness_db(logmel: Tensor) -> Tensor:
    """Return the mean loudness in dB of each window of `logmel`, (batch, 1, frames, bands).

    It is robust to silence and to short peaks.
    """
    return torch.exp(logmel * DB_TO_LOG_LOUDNESS).mean((1, 2, 3), keepdim=True).log() / DB_TO_LOG_LOUDNESS


def normalize_loudness(logmel: Tensor) -> Tensor:
    """Subtract each window's mean loudness from `logmel` to remove the gain, and limit the dynamic range."""
    return (logmel - compute_loudness_db(logmel)).clamp(min=-_DYNAMIC_RANGE_DB)


class Student(nn.Module):
    """Maps log-mels, (batch, 1, frames, bands), to logits, (batch, steps, output_count).

    The receptive field of a step is about one second.
    """

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [
                build_convolution_block(1, 32, (5, 5), (2, 2), (2, 2)),
                build_convolution_block(32, 64, (3, 3), (1, 2), (1, 1)),
                build_convolution_block(64, 96, (3, 3), (2, 2), (1, 1)),
                build_convolution_block(96, 96, (3, 3), (1, 1), (1, 1)),
                build_convolution_block(96, 160, (3, 3), (2, 2), (1, 1)),
                build_convolution_block(160, 384, (3, 3), (2, 1), (1, 0)),  # spans the three remaining bands
                build_convolution_block(384, EMBEDDING_SIZE, (1, 1), (1, 1), (0, 0)),
            ]
        )
        self.output = nn.Linear(EMBEDDING_SIZE, output_count)
        self._is_time_last = False

    def transpose_convolutions(self) -> None:
        """Transpose the convolutions in place to (bands, steps). ONNX Runtime is faster if the last axis is longer."""
        self._is_time_last = True
        for convolution in (layer for layer in self.modules() if isinstance(layer, nn.Conv2d)):
            convolution.weight.data = convolution.weight.data.transpose(2, 3).contiguous()
            for name in "kernel_size", "stride", "padding":
                setattr(convolution, name, getattr(convolution, name)[::-1])

    def compute_activations(self, logmel: Tensor) -> list[Tensor]:
        """Return each layer's output, (batch, channels, steps, bands).

        After `transpose_convolutions`, the last two axes are swapped.
        """
        inputs = normalize_loudness(logmel) / 12 + 0.5
        outputs = [inputs.transpose(2, 3) if self._is_time_last else inputs]
        for layer in self.layers:
            outputs.append(layer(outputs[-1]))
        return outputs[1:]

    def forward(self, logmel: Tensor) -> Tensor:
        return cast(Tensor, self.output(self.compute_activations(logmel)[-1].squeeze(3).transpose(1, 2)))
