"""Stretches: the parts of a clip for which features are computed and normalized together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
import xxhash

from asctool.arrays import FloatArray
from asctool.features.a_weighting import ALevels, compute_a_levels
from asctool.features.acoustic_fingerprint import AcousticFingerprint, compute_acoustic_fingerprints
from asctool.features.batching import group_by_key
from asctool.features.resampling import BatchResampler
from asctool.features.signal_quality import (
    SpectrumSummary,
    compute_block_edges,
    has_phase_cancellation,
    measure_spectra,
    remove_dc_offset,
)

MIN_STRETCH_S, MAX_STRETCH_S = 1.0, 30.0

SILENT_FINGERPRINT = 0

TailRule = Literal["extend", "overlap"]
"""How a remainder below half of a stretch at the end of a clip is processed.

`extend` appends it to the previous stretch. `overlap` adds a stretch of full length that ends with the clip, so each
stretch is final as soon as it is complete.
"""


@dataclass(frozen=True)
class Stretch:
    """Decoded audio and its position in the file."""

    samples: FloatArray
    """(rows, samples). The rows are [mono], [left, right], or [mono, left, right] if `mono` is not their mean."""
    sample_rate: int
    start_sample: int = 0
    second_fingerprints: tuple[int, ...] = ()
    """The hash, over all channels, of each one-second interval of the file that ends in this stretch."""
    channel: int | None = None
    """The 1-based number of the channel that `mono` consists of, or None for a mix or a mono file."""
    omits_active_channels: bool = False
    """Whether `channel` was selected because the layout of the file's active channels is unknown."""
    clipped_samples: FloatArray | None = None
    """The result of `find_clipped_samples` for the channels in `mono`."""
    overlap_sample_count: int = 0
    """The number of leading samples that the previous stretch also contains."""

    @cached_property
    def mix(self) -> FloatArray:
        """The mean of the channels, (samples,)."""
        if len(self.samples) != 2:
            return np.ascontiguousarray(self.samples[0])
        with np.errstate(all="ignore"):  # `require_finite` reports NaN and overflow
            mix: FloatArray = self.samples[0] + self.samples[1]
        mix *= np.float32(0.5)
        return mix

    @cached_property
    def mono(self) -> FloatArray:
        """`mix`, but with the second channel inverted if the two channels cancel each other."""
        if len(self.samples) == 2 and has_phase_cancellation(self.mix, self.samples[0]):
            return np.asarray(self.samples[0] - self.mix)
        return self.mix

    @cached_property
    def dc_removed(self) -> FloatArray:
        """`mono` minus its DC offset. It is 0 in silent blocks."""
        return remove_dc_offset(self.mono, self.sample_rate)

    @cached_property
    def resample_dc_removed(self) -> Callable[[int], FloatArray]:
        """Returns `dc_removed` at a sample rate. It caches the result, so that models and taggers share it."""
        return partial(BatchResampler([self.dc_removed], self.sample_rate).resample_signal, 0)

    @property
    def left_right(self) -> FloatArray:
        """The first two channels, (2, samples), or an array without rows if they are not available."""
        return self.samples[-2:] if len(self.samples) > 1 else self.samples[:0]

    @property
    def start_s(self) -> float:
        return self.start_sample / self.sample_rate

    @property
    def end_sample(self) -> int:
        return self.start_sample + len(self.samples[0])

    @property
    def end_s(self) -> float:
        return self.end_sample / self.sample_rate

    def compute_fingerprint(self) -> int:
        """Return the hash of `mix`, or of `mono` if the channels cancel exactly. Silence is `SILENT_FINGERPRINT`."""
        if not self.power.any():
            return SILENT_FINGERPRINT
        return hash_array(self.mono if self.mono is not self.mix and not self.mix.any() else self.mix)

    @cached_property
    def power(self) -> FloatArray:
        """The mean square of each 10 ms block, for sound levels and silence detection."""
        return self._average_blocks(np.square(self.dc_removed))

    @property
    def clipped(self) -> FloatArray:
        """The clipped fraction of each 10 ms block. Without clipping, one block spans the stretch."""
        return np.zeros(1, np.float32) if self.clipped_samples is None else self._average_blocks(self.clipped_samples)

    def _average_blocks(self, values: FloatArray) -> FloatArray:
        edges = compute_block_edges(len(values), self.sample_rate)
        return np.asarray(np.add.reduceat(values, edges[:-1]) / (edges[1:] - edges[:-1]), np.float32)

    @cached_property
    def a_levels(self) -> ALevels:
        """The A-weighted level of each 125 ms interval."""
        return compute_a_levels([self.dc_removed], self.sample_rate)[0]

    @cached_property
    def spectrum(self) -> SpectrumSummary:
        """The bandwidth, and whether the audio is a pure tone."""
        return measure_spectra([self.dc_removed], self.sample_rate)[0]

    @cached_property
    def acoustic_fingerprint(self) -> AcousticFingerprint:
        """The fingerprint that recognizes re-encoded, resampled and trimmed copies."""
        return compute_acoustic_fingerprints([self.dc_removed], self.sample_rate)[0]

    def split(self, stretch_s: float, tail: TailRule) -> list[Stretch]:
        """Split the audio into stretches of about `stretch_s` seconds. Each inherits all `second_fingerprints`."""
        bounds = compute_stretch_bounds(self.samples.shape[1], round(stretch_s * self.sample_rate), tail)
        if len(bounds) == 1:
            return [self]  # with its cached properties
        previous_stops = [0, *(stop for _, stop in bounds)]
        return [
            replace(
                self,
                samples=self.samples[:, start:stop],
                start_sample=self.start_sample + start,
                clipped_samples=None if self.clipped_samples is None else self.clipped_samples[start:stop],
                overlap_sample_count=max(previous_stop, self.overlap_sample_count) - start,
            )
            for (start, stop), previous_stop in zip(bounds, previous_stops)
            if stop > self.overlap_sample_count
        ]


def measure_stretches(stretches: Sequence[Stretch], with_acoustic_fingerprint: bool) -> None:
    """Precompute the cached measurements of `stretches`, together for those of equal length. No value changes."""

    functions: dict[str, Callable[[Sequence[FloatArray], int], Sequence[object]]] = {
        "a_levels": compute_a_levels,
        "spectrum": measure_spectra,
        **({"acoustic_fingerprint": compute_acoustic_fingerprints} if with_acoustic_fingerprint else {}),
    }
    for group in group_by_key(stretches, lambda stretch: (stretch.samples.shape[1], stretch.sample_rate)):
        for stretch in group:
            _ = stretch.power  # while `dc_removed` is in the CPU cache
        signals = [stretch.dc_removed for stretch in group]
        resampler = BatchResampler(signals, group[0].sample_rate)
        for index, stretch in enumerate(group):
            vars(stretch)["resample_dc_removed"] = partial(resampler.resample_signal, index)
        for attribute, function in functions.items():
            for stretch, value in zip(group, function(signals, group[0].sample_rate)):
                vars(stretch)[attribute] = value


def hash_array(values: FloatArray) -> int:
    """Return a 63-bit hash of `values` as float32. It is odd, so it never equals `SILENT_FINGERPRINT`."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values, np.float32).data) >> 1 | 1


def choose_stretch_duration(durations_s: Iterable[float]) -> float:
    """Return the median of `durations_s`, clipped to the range from `MIN_STRETCH_S` to `MAX_STRETCH_S`."""
    median_s = np.quantile(list(durations_s) or [MAX_STRETCH_S], 0.5, method="higher")
    return float(np.clip(median_s, MIN_STRETCH_S, MAX_STRETCH_S))


def compute_stretch_bounds(total_length: int, stretch_length: int, tail: TailRule = "extend") -> list[tuple[int, int]]:
    """Return the (start, stop) of each stretch. `tail` applies to a remainder below half of `stretch_length`."""
    stretch_count = max(1, (total_length + stretch_length // 2) // stretch_length)
    bounds = list(pairwise([*(index * stretch_length for index in range(stretch_count)), total_length]))
    if tail == "overlap" and total_length > (stop := stretch_count * stretch_length):
        bounds[-1:] = [(stop - stretch_length, stop), (total_length - stretch_length, total_length)]
    return bounds


def group_blocks(
    blocks: Iterable[FloatArray], stretch_length: int, tail: TailRule, convert_block: Callable[[FloatArray], FloatArray]
) -> Iterator[tuple[int, list[FloatArray]]]:
    """Yield the start and the `blocks`, (samples, channels), of each stretch that `compute_stretch_bounds` defines.

    A block is cut at the stretch boundaries, and `convert_block` is applied to each piece before it is buffered. A
    stretch is yielded as soon as no remainder can change it, and is buffered until no remainder can overlap it.
    """
    pieces: list[FloatArray] = []
    buffer_start = 0
    buffered_length = 0
    is_first_yielded = False
    for block in blocks:
        first_boundary = stretch_length - buffered_length % stretch_length
        for start, stop in pairwise([0, *range(first_boundary, len(block), stretch_length), len(block)]):
            if start < stop:
                pieces.append(convert_block(block[start:stop]))
                buffered_length += stop - start
            if buffered_length + stretch_length // 2 >= 2 * stretch_length:
                if not is_first_yielded:
                    yield buffer_start, _slice_pieces(pieces, 0, stretch_length)
                pieces = _slice_pieces(pieces, stretch_length, buffered_length)
                buffer_start += stretch_length
                buffered_length -= stretch_length
                is_first_yielded = False
            if tail == "overlap" and buffered_length == stretch_length and not is_first_yielded:
                yield buffer_start, pieces.copy()
                is_first_yielded = True
    if pieces:
        for start, stop in compute_stretch_bounds(buffered_length, stretch_length, tail)[is_first_yielded:]:
            yield buffer_start + start, _slice_pieces(pieces, start, stop)


def _slice_pieces(pieces: list[FloatArray], start: int, stop: int) -> list[FloatArray]:
    """Return the parts of the consecutive `pieces` that contain their samples from `start` to `stop`."""
    offsets = accumulate(map(len, pieces), initial=0)
    return [
        piece[max(0, start - offset) : stop - offset]
        for piece, offset in zip(pieces, offsets)
        if start - len(piece) < offset < stop
    ]
