"""Select and combine the channels of a stretch. docs/long-recordings.md describes the rules for users."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from asctool.arrays import FloatArray
from asctool.errors import InvalidInputError, format_count
from asctool.features.signal_quality import find_clipped_samples
from asctool.features.stretch import Stretch

DownmixRule = Literal["active", "mean"]
"""`active` uses the channels that contain a signal. `mean` averages all channels, as releases up to 0.2.0 did."""
DEFAULT_DOWNMIX: DownmixRule = "active"
LEGACY_DOWNMIX: DownmixRule = "mean"
"""The rule of a store, a model or an output that records none."""

MAX_EMPTY_PEAK = 1.5 / 2**15
"""Dither or a lossy codec adds at most this peak amplitude to a channel of digital silence."""
MIN_SIGNAL_PEAK = 30 * MAX_EMPTY_PEAK
"""If no channel exceeds this peak amplitude, the audio is too quiet to identify dither, and only zeros are empty."""
_MAX_MIXED_CHANNEL_COUNT = 2
_PROBE_SAMPLE_COUNT = 64


def _exceeds_peak(channel: FloatArray, peak: float) -> bool:
    """Return whether `channel` has a magnitude above `peak`, or NaN. A few samples usually suffice to decide."""
    probes = channel[:: len(channel) // _PROBE_SAMPLE_COUNT + 1]
    return not (np.abs(probes).max() <= peak and np.abs(channel).max() <= peak)


def find_active_channels(channels: FloatArray) -> list[int]:
    """Return the indices of the rows of `channels`, (channels, samples), that are not empty."""
    has_signal = [_exceeds_peak(channel, MIN_SIGNAL_PEAK) for channel in channels]
    max_empty_peak = MAX_EMPTY_PEAK if any(has_signal) else 0
    return [
        index for index, channel in enumerate(channels) if has_signal[index] or _exceeds_peak(channel, max_empty_peak)
    ]


def _average_channels(channels: FloatArray) -> FloatArray:
    """Return the mean of the rows of `channels`. Fingerprints depend on the order of the additions."""
    with np.errstate(all="ignore"):  # `require_finite` reports NaN and overflow
        return np.asarray(sum(channels[1:], channels[0]) * np.float32(1 / len(channels)))


@dataclass(frozen=True)
class ChannelSelector:
    """Converts blocks of decoded audio, (samples, channels), to a `Stretch`."""

    rule: DownmixRule
    channel: int | None
    """The 1-based number of the channel to use instead of the downmix."""
    keep_stereo: bool
    """Whether the stretch must contain the first two channels, whichever are scored."""
    is_ambisonic: bool
    """Whether the file declares B-format, whose first channel is the omnidirectional signal."""

    def drop_unused_channels(self, block: FloatArray) -> FloatArray:
        """Return the channels of `block` that `build_stretch` needs, so that the others are not kept in memory."""
        channel_count = block.shape[1]
        if self.channel is not None:
            if self.channel > channel_count:
                raise InvalidInputError(
                    f"has no channel {self.channel}, only {format_count(channel_count, 'channel')}; "
                    "pass another --channel"
                )
            return np.ascontiguousarray(block[:, self.channel - 1 : self.channel])
        if self.rule == "mean" or channel_count <= _MAX_MIXED_CHANNEL_COUNT + 1:
            return block
        # The channels after the third one with a signal cannot change the selection.
        signal_indices = (index for index in range(channel_count) if _exceeds_peak(block[:, index], MIN_SIGNAL_PEAK))
        last_index = next(islice(signal_indices, _MAX_MIXED_CHANNEL_COUNT, None), channel_count)
        return np.ascontiguousarray(block[:, : last_index + 1])

    def build_stretch(self, blocks: Sequence[FloatArray], sample_rate: int, start_sample: int) -> Stretch:
        """Return the stretch that consists of `blocks`, which are results of `drop_unused_channels`."""
        channel_count = min(block.shape[1] for block in blocks)
        channels = (blocks[0] if len(blocks) == 1 else np.concatenate([block[:, :channel_count] for block in blocks])).T
        indices, omits_active_channels = self._choose_channels(channels)
        scored = channels if len(indices) == channel_count else channels[indices]
        rows = _average_channels(scored)[None] if len(scored) > _MAX_MIXED_CHANNEL_COUNT else scored
        if self.keep_stereo and channel_count > 1 and indices != [0, 1]:
            rows = np.vstack([Stretch(rows, sample_rate).mono, channels[:2]])
        return Stretch(
            rows,
            sample_rate,
            start_sample,
            channel=indices[0] + 1 if len(indices) == 1 < channel_count else self.channel,
            omits_active_channels=omits_active_channels,
            clipped_samples=find_clipped_samples(scored),
        )

    def _choose_channels(self, channels: FloatArray) -> tuple[list[int], bool]:
        """Return the indices of the `channels` to score, and whether others were omitted for an unknown layout."""
        if self.rule == "mean" or len(channels) == 1:
            return list(range(len(channels))), False
        if self.is_ambisonic:
            return [0], False
        active_indices = find_active_channels(channels) or [0, 1]
        if len(active_indices) > _MAX_MIXED_CHANNEL_COUNT:
            return active_indices[:1], True
        return active_indices, False
