"""The networks of Han and Lee (2016), of Han, Park and Lee (2017), and of the DCASE 2017 baseline."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from asctool.training.input_spec import InputSpec
from asctool.training.networks.layers import Dropout
from asctool.training.recipe import MemberConfig

_FILTER_COUNTS = (32, 64, 128, 256)
_DENSE_UNITS = 1024
_MIN_TRANSPOSED_CHANNELS = 8


class FullConvolution(nn.Conv2d):
    """A 3 x 3 convolution with a padding of 2.

    oneDNN has no fast backward pass for that padding, so training on the CPU uses equivalent operations that have one.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=2)

    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.training and inputs.is_cpu):
            return super().forward(inputs)
        if self.in_channels < _MIN_TRANSPOSED_CHANNELS:
            return nn.functional.conv2d(nn.functional.pad(inputs, (1, 1, 1, 1)), self.weight, self.bias, padding=1)
        return nn.functional.conv_transpose2d(inputs, self.weight.flip(2, 3).transpose(0, 1), self.bias)


class PooledConvolution(nn.Module):
    """A 3 x 3 convolution with a `padding` of 1 or 2 and 3 x 3 max pooling, with a faster backward pass on the CPU."""

    def __init__(self, channels: int, padding: int) -> None:
        super().__init__()
        self.convolution = (
            FullConvolution(channels, channels) if padding == 2 else nn.Conv2d(channels, channels, 3, padding=1)
        )
        self.pool = nn.MaxPool2d(3)

    def forward(self, inputs: Tensor) -> Tensor:
        layer = self.convolution
        if self.training and inputs.is_cpu:
            from asctool.training.networks.pool_gradients import ConvolveAndPool  # numba is slow to import
            from asctool.training.networks.simd import LANES

            if layer.in_channels % LANES == 0:
                return cast(Tensor, ConvolveAndPool.apply(inputs, layer.weight, layer.bias, layer.padding[0]))
        return cast(Tensor, self.pool(layer(inputs)))


class AveragedConvolution(nn.Conv2d):
    """A 3 x 3 convolution with a padding of 1, which must be followed by global average pooling.

    Both operations are linear, so training averages first and convolves the means, which is cheaper.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)  # `plot --tsne` needs the complete feature map
        means = nn.functional.avg_pool2d(inputs, inputs.shape[2:], stride=1, padding=1)
        return nn.functional.conv2d(means, self.weight, self.bias)


class ConvNet(nn.Module):
    """One convolutional trunk, or one per channel of a pair, followed by global average pooling and a dense head."""

    def __init__(self, trunks: list[nn.Sequential], head: nn.Sequential) -> None:
        super().__init__()
        self.trunks = nn.ModuleList(trunks)
        self.head = head

    def forward(self, inputs: Tensor) -> Tensor:
        trunk_inputs = [inputs] if len(self.trunks) == 1 else [inputs[:, :1], inputs[:, 1:]]
        pooled = [
            nn.functional.adaptive_avg_pool2d(trunk(values), 1) for trunk, values in zip(self.trunks, trunk_inputs)
        ]
        return cast(Tensor, self.head(torch.cat(pooled, 1).flatten(1)))


def _initialize_glorot(network: nn.Module) -> nn.Module:
    """Apply Glorot initialization to the weights, zero the biases, and return `network`."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return network


def _build_trunk(
    in_channels: int, member: MemberConfig, build_block: Callable[[int, int, bool], list[nn.Module]]
) -> nn.Sequential:
    """Stack four `build_block(in_channels, out_channels, has_pooling)` blocks. The last one has no max pooling."""
    widths = [in_channels, *map(member.scale_width, _FILTER_COUNTS)]
    return nn.Sequential(*(layer for i in range(4) for layer in build_block(widths[i], widths[i + 1], i < 3)))


def build_han2016(spec: InputSpec, member: MemberConfig) -> nn.Module:
    """Build the network in Table I of Han and Lee (2016).

    The paper's zero padding of 1 followed by a size-preserving convolution is one convolution with a padding of 2.
    """
    build_activation = partial(nn.LeakyReLU, 0.33, inplace=True)

    def build_block(in_channels: int, out_channels: int, has_pooling: bool) -> list[nn.Module]:
        layers = FullConvolution(in_channels, out_channels), build_activation()
        if has_pooling:  # pooling before the monotonic activation gives the same result with a ninth of the activations
            return [
                *layers,
                PooledConvolution(out_channels, 2),
                build_activation(),
                Dropout(0.25 * member.dropout_scale),
            ]
        return [*layers, FullConvolution(out_channels, out_channels), build_activation()]

    dense_units = member.scale_width(_DENSE_UNITS)
    head = nn.Sequential(
        nn.Linear(member.scale_width(_FILTER_COUNTS[-1]), dense_units),
        build_activation(),
        Dropout(0.5 * member.dropout_scale),
        nn.Linear(dense_units, spec.classes),
    )
    return _initialize_glorot(ConvNet([_build_trunk(spec.channels, member, build_block)], head))


def build_han2017(spec: InputSpec, member: MemberConfig) -> nn.Module:
    """Build the 1-conv model of Han, Park and Lee (2017), or their 2-conv model if `spec.is_paired` is set."""

    def build_preactivation(channels: int) -> list[nn.Module]:
        return [nn.ZeroPad2d(1), nn.BatchNorm2d(channels, eps=1e-3, momentum=0.01), nn.ReLU(inplace=True)]

    def build_block(in_channels: int, out_channels: int, has_pooling: bool) -> list[nn.Module]:
        return [
            *build_preactivation(in_channels),
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            *build_preactivation(out_channels),
            PooledConvolution(out_channels, padding=1)
            if has_pooling
            else AveragedConvolution(out_channels, out_channels, 3, padding=1),
        ]

    trunks = [
        _build_trunk(channels, member, build_block) for channels in ((1, 1) if spec.is_paired else (spec.channels,))
    ]
    if member.lift_input:
        # The first ReLU would zero the quieter half of the input, and a short schedule has too few steps to
        # correct that. This initialization moves the ReLU's threshold to 2.5 standard deviations below the mean.
        for batch_norm in (cast(nn.BatchNorm2d, trunk[1]) for trunk in trunks):
            nn.init.constant_(batch_norm.weight, 0.3)
            nn.init.constant_(batch_norm.bias, 0.75)
    dense_units = member.scale_width(_DENSE_UNITS)
    head = nn.Sequential(
        nn.Linear(len(trunks) * member.scale_width(_FILTER_COUNTS[-1]), dense_units),
        nn.ReLU(),
        nn.Linear(dense_units, spec.classes),
    )
    return _initialize_glorot(ConvNet(trunks, head))


def _build_mlp(spec: InputSpec, hidden_units: int, layer_count: int, dropout: float) -> nn.Module:
    widths = [spec.channels * spec.frames * spec.bands, *[hidden_units] * layer_count]
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU(), Dropout(dropout))]
    return _initialize_glorot(nn.Sequential(nn.Flatten(), *layers, nn.Linear(hidden_units, spec.classes)))


def build_dnn(spec: InputSpec, member: MemberConfig) -> nn.Module:
    """Build the fully connected network that Han and Lee (2016) compare with."""
    return _build_mlp(spec, member.scale_width(_DENSE_UNITS), layer_count=8, dropout=0)


def build_mlp2017(spec: InputSpec, member: MemberConfig) -> nn.Module:
    """Build the MLP of the DCASE 2017 baseline."""
    return _build_mlp(spec, member.scale_width(50), layer_count=2, dropout=0.2)
