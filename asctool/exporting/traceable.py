"""Traceable torch modules for the steps of `predict` that precede the mel spectrogram and follow the model.

They reimplement `features.downmix`, `features.signal_quality`, `features.windows` and `postprocessing.aggregate`.
`export` verifies every file against `predict`, which detects a mismatch.
"""

from typing import Any

import torch
from torch import Tensor, nn

from asctool.exporting.resampling import resample_signals
from asctool.features.downmix import MAX_EMPTY_PEAK, MIN_SIGNAL_PEAK
from asctool.features.frontend import Frontend
from asctool.features.signal_quality import (
    BLOCKS_PER_SECOND,
    CANCELLATION_POWER_RATIO,
    MIN_OFFSET_DURATION_S,
    MIN_OFFSET_RATIO,
    PHASE_STRIDE,
)
from asctool.features.views.registry import get_view
from asctool.features.windows import MAX_TAIL_FRAMES
from asctool.files.class_map import ClassMap
from asctool.files.model import ModelSettings
from asctool.files.tables.schema import DROPPED_CLASS
from asctool.postprocessing.class_mapping import build_class_matrix

_MIN_PROBABILITY = 1e-36


def _get_size(tensor: Tensor, axis: int) -> Any:
    """Return the size of `axis` as a scalar tensor, so that the trace does not record it as a constant."""
    return torch._shape_as_tensor(tensor)[axis]


def _accumulate_nonzero_counts(magnitudes: Tensor) -> Tensor:
    """Return the number of non-zero values in each prefix of `magnitudes`, starting with the empty prefix."""
    return torch.cat([torch.zeros(1, dtype=torch.int64), (magnitudes > 0).long().cumsum(0)])


def _select_active_channels(waveform: Tensor) -> Tensor:
    """Return the two channels of `waveform` that the rule `active` mixes, or twice the one that it selects."""
    peaks = waveform.abs().amax(0)
    active_counts = (peaks > MAX_EMPTY_PEAK * (peaks.max() > MIN_SIGNAL_PEAK).float()).long().cumsum(0)
    first_index = (active_counts < 1).long().sum() % _get_size(waveform, 1)  # 0 if all channels are silent
    second_index = torch.where(active_counts[-1] == 2, (active_counts < 2).long().sum(), first_index)
    return waveform.index_select(1, torch.stack([first_index, second_index]))


def _downmix(waveform: Tensor) -> Tensor:
    """Return `Stretch.mono` for `waveform`, (samples, channels)."""
    mix = waveform.mean(1)
    channel_variance = waveform[:, 0][::PHASE_STRIDE].var(correction=0)
    has_cancellation = mix[::PHASE_STRIDE].var(correction=0) < CANCELLATION_POWER_RATIO * channel_variance
    return torch.where(has_cancellation & (_get_size(waveform, 1) == 2), waveform[:, 0] - mix, mix)


class _Preprocessing(nn.Module):
    """Channel selection, DC removal, resampling from `input_rate` and peak normalization."""

    def __init__(self, settings: ModelSettings, frontend: Frontend, input_rate: int) -> None:
        super().__init__()
        self.settings = settings
        self.frontend = frontend
        self.input_rate = input_rate

    def _prepare_signals(self, waveform: Tensor, sample_count: Any) -> Tensor:
        """Return the view's signals, (channels, samples) at the input rate, for `waveform`, (samples, channels)."""
        if get_view(self.settings.view).needs_stereo:
            left, right = (self._remove_dc_offset(waveform[:, index], sample_count) for index in range(2))
            signals = torch.stack([left, right] if self.settings.view == "lr" else [left + right, left - right])
        else:
            config = self.settings.feature_config
            if config.channel is None:
                mono = _downmix(_select_active_channels(waveform) if config.downmix == "active" else waveform)
            else:
                mono = waveform[:, config.channel - 1]
            signals = self._remove_dc_offset(mono, sample_count)[None]
        return signals

    def _resample_and_normalize(self, signals: Tensor, sample_count: Any) -> tuple[Tensor, Any]:
        """Return `signals` as the front end receives them, and their new sample count."""
        signals, sample_count = resample_signals(signals, sample_count, self.input_rate, self.frontend.sample_rate)
        if self.frontend.peak_normalize:
            signals = signals / signals.abs().max().clamp(min=1e-30)
        return signals, sample_count

    def _count_blocks(self, sample_count: Any) -> Any:
        return (sample_count.double() * BLOCKS_PER_SECOND / self.input_rate).round().long().clamp(min=1)

    def _remove_dc_offset(self, signal: Tensor, sample_count: Any) -> Tensor:
        if not self.frontend.remove_dc:
            return signal
        block_count = self._count_blocks(sample_count)
        edges = torch.arange(block_count + 1) * sample_count // block_count
        sums = torch.cat([torch.zeros(1, dtype=torch.float64), signal.double().cumsum(0)])
        block_means = (sums[edges[1:]] - sums[edges[:-1]]) / (edges[1:] - edges[:-1])
        nonzero_counts = _accumulate_nonzero_counts(signal.abs())
        non_silent_mask = (nonzero_counts[edges[1:]] > nonzero_counts[edges[:-1]]).double()
        non_silent_count = non_silent_mask.sum().clamp(min=1)
        offset = block_means.sum() / non_silent_count
        std = (((block_means - offset) * non_silent_mask).square().sum() / non_silent_count).sqrt()
        has_offset = (offset.abs() > MIN_OFFSET_RATIO * std) & (sample_count >= MIN_OFFSET_DURATION_S * self.input_rate)
        block_offsets: Tensor = (offset * has_offset * non_silent_mask).float()
        return signal - block_offsets[((torch.arange(sample_count) + 1) * block_count - 1) // sample_count]


class EmbeddingPreprocessing(_Preprocessing):
    """Prepares a waveform for an embedding, which treats the whole clip as one window."""

    def forward(self, waveform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the signal to embed, (samples,), its variant index, (1,), and its non-silent mask, (1,)."""
        input_count = _get_size(waveform, 0)
        input_signals = self._prepare_signals(waveform, input_count)
        signals = self._resample_and_normalize(input_signals, input_count)[0]
        return signals[0], torch.zeros(1, dtype=torch.int64), (input_signals.abs().amax(1) > 0).float()


class SpectrogramPreprocessing(_Preprocessing):
    """Prepares a waveform for the mel spectrogram, and locates the model's windows in it."""

    def forward(self, waveform: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return four tensors for `waveform`, (samples, channels).

        Returns:
            The view's signals padded by reflection, (samples + n_fft, channels); the variant index of each example,
            (variants * windows,); the non-silent mask, (windows,); and the frame indices, (windows, window_frames).
        """
        input_count = _get_size(waveform, 0)
        input_signals = self._prepare_signals(waveform, input_count)
        signals, sample_count = self._resample_and_normalize(input_signals, input_count)
        # ONNX's reflect padding fails on a signal that is shorter than the padding.
        period = (2 * sample_count - 2).clamp(min=1)
        indices = (torch.arange(sample_count + self.frontend.n_fft) - self.frontend.n_fft // 2).abs() % period
        padded = signals.T[torch.minimum(indices, period - indices)]

        frame_count = sample_count // self.frontend.hop_length + 1
        window_frames: Any = self.settings.window_frames
        if self.settings.short_window_s:
            window_frames = torch.where(
                2 * frame_count < window_frames, self.settings.short_window_frames, window_frames
            )
        full_window_count = (frame_count // window_frames).clamp(min=1)
        window_count = full_window_count + (frame_count - full_window_count * window_frames > MAX_TAIL_FRAMES).long()
        starts = torch.minimum(torch.arange(window_count) * window_frames, (frame_count - window_frames).clamp(min=0))
        return (
            padded,
            (torch.arange(len(self.settings.feature_config.variants))[:, None] + 0 * starts).flatten(),
            self._detect_non_silent_windows(input_signals, input_count, starts, starts + window_frames),
            (starts[:, None] + torch.arange(window_frames)) % frame_count,
        )

    def _detect_non_silent_windows(
        self, signals: Tensor, sample_count: Any, start_frames: Tensor, stop_frames: Tensor
    ) -> Tensor:
        """Return 1 for each window with a non-zero sample in the blocks of `compute_block_ranges`, and otherwise 0."""
        block_count = self._count_blocks(sample_count)
        samples_per_frame = self.frontend.hop_length * self.input_rate / self.frontend.sample_rate
        blocks_per_frame = samples_per_frame * block_count.double() / sample_count.double()
        starts = torch.minimum((start_frames.double() * blocks_per_frame).round().long(), block_count - 1)
        stops = (stop_frames.double() * blocks_per_frame).round().long()
        stops = torch.cat([torch.minimum(torch.maximum(stops, starts + 1), block_count)[:-1], block_count[None]])
        counts = _accumulate_nonzero_counts(signals.abs().sum(0))
        return (counts[stops * sample_count // block_count] > counts[starts * sample_count // block_count]).float()


class Pooling(nn.Module):
    """Pools the logits of all windows and variants into the probabilities of the clip."""

    def __init__(self, settings: ModelSettings, class_map: ClassMap | None) -> None:
        super().__init__()
        self.settings = settings
        self.class_map = class_map
        self.classes = class_map.map_classes(settings.classes) if class_map else list(settings.classes)

    def forward(self, logits: Tensor, non_silent_mask: Tensor) -> tuple[Tensor, ...]:
        """Return probabilities, (classes,), for `logits`, (variants * windows, classes). A silent clip gets all 0.

        If the class map drops classes, the results are those of `split_dropped_class`.
        """
        probabilities = self._pool(self._map_classes(logits.log_softmax(1)), non_silent_mask)
        if DROPPED_CLASS not in self.classes:
            return (probabilities,)
        retained = probabilities[:-1] + _MIN_PROBABILITY * probabilities[-1]
        return retained / retained.sum().clamp(min=_MIN_PROBABILITY), probabilities[-1]

    def _map_classes(self, log_probabilities: Tensor) -> Tensor:
        if not self.class_map:
            return log_probabilities
        matrix = torch.from_numpy(build_class_matrix(self.class_map, self.settings.classes)).float()
        return (log_probabilities[:, :, None] - 1e30 * (1 - matrix)).logsumexp(1)

    def _pool(self, log_probabilities: Tensor, non_silent_mask: Tensor) -> Tensor:
        class_count = len(self.classes)
        log_probabilities = log_probabilities.reshape(len(self.settings.feature_config.variants), -1, class_count)
        weights = non_silent_mask[:, None]
        if self.settings.pool == "product":
            scores = (log_probabilities * weights).sum((0, 1)).softmax(0) * non_silent_mask.max()
        elif self.settings.pool == "folded":
            log_products = log_probabilities.sum(0) - 1e30 * (1 - weights)
            scores = (torch.exp(log_products - log_products.max()) * weights).sum(0)
        elif self.settings.pool == "vote":
            scores = ((log_probabilities.argmax(2, True) == torch.arange(class_count)).float() * weights).sum((0, 1))
        else:
            scores = (log_probabilities.exp() * weights).sum((0, 1))
        return scores / scores.sum().clamp(min=1e-30)
