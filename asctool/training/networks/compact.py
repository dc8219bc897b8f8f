"""A small strided convolutional network that accepts windows of any length."""

from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from asctool.training.input_spec import InputSpec
from asctool.training.networks.layers import Dropout, build_convolution_block, pool_bands
from asctool.training.recipe import MemberConfig

_MAX_BAND_COUNT = 64
_STRIDED_LAYER_INDICES = (0, 1, 3, 4)


class CompactNetwork(nn.Module):
    """Maps (batch, channels, frames, bands) to logits.

    It averages over frequency, so it detects patterns regardless of their band. This complements the texture
    statistics, which are specific to each band.
    """

    def __init__(self, spec: InputSpec, member: MemberConfig) -> None:
        super().__init__()
        self.spec = spec
        widths = [spec.channels, *map(member.scale_width, member.filters)]
        blocks = [
            build_convolution_block(*channels, (3, 3), (2, 2) if index in _STRIDED_LAYER_INDICES else (1, 1), (1, 1))
            for index, channels in enumerate(pairwise(widths))
        ]
        self.trunk = nn.Sequential(*(layer for block in blocks for layer in block))
        self.head = nn.Sequential(Dropout(member.dropout), nn.Linear(2 * widths[-1], spec.classes))

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = pool_bands(inputs, self.spec.bands, _MAX_BAND_COUNT)
        inputs = inputs if self.spec.keeps_level else inputs - inputs.mean((1, 2, 3), keepdim=True)
        frames = self.trunk(inputs.contiguous(memory_format=torch.channels_last)).mean(3)
        return cast(Tensor, self.head(torch.cat([frames.mean(2), frames.amax(2)], 1)))
