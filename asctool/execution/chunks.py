"""Splits an audio file into chunks, the units of work that are sent to workers and recorded in the journal."""

from collections.abc import Iterator
from dataclasses import dataclass

from asctool.errors import InvalidInputError
from asctool.features.stretch import Stretch, compute_stretch_bounds
from asctool.files.audio.decoding import DecodeOptions, probe_audio, read_stretches, validate_audio_format
from asctool.files.sources import Source

_SMALL_WAV_BYTES = 8 << 20
_CHUNK_DURATION_S = 120.0
_DECODED_CHUNK_SAMPLE_COUNT = 1 << 20  # Decoded chunks are shorter, because their samples wait in the task queue.


@dataclass(frozen=True)
class Chunk:
    """Consecutive stretches of a file: either a range of samples to decode, or stretches that are already decoded."""

    is_last: bool = True
    start_sample: int = 0
    stop_sample: int | None = None
    decoded_stretches: list[Stretch] | None = None
    error: Exception | None = None
    """The error that stopped the decoder after `decoded_stretches`."""


def split_audio(source: Source, options: DecodeOptions) -> Iterator[Chunk]:
    """Yield the chunks of `source`. A short file is one chunk, and a read error is stored in the last chunk.

    A long file is split into sample ranges. If its format has no exact seeking, it is decoded here instead.
    """
    try:
        chunks = None if source.is_stream else _split_by_seeking(source, options)
    except (InvalidInputError, OSError) as error:
        chunks = [Chunk(decoded_stretches=[], error=error)]
    yield from chunks or _split_by_decoding(source, options)


def _split_by_seeking(source: Source, options: DecodeOptions) -> list[Chunk] | None:
    """Return the chunks as sample ranges, or None if the file is long and its exact sample count is unknown."""
    if not source.size:
        raise InvalidInputError("is empty; check the recorder, or copy the file again")
    if source.size < _SMALL_WAV_BYTES and source.path.lower().endswith(".wav"):
        return [Chunk()]
    info = probe_audio(source.path)
    validate_audio_format(info.sample_rate, info.channel_count)
    if info.duration_s is not None and info.duration_s <= _CHUNK_DURATION_S:
        return [Chunk()]
    if not info.sample_count:
        return None
    bounds = compute_stretch_bounds(info.sample_count, round(options.stretch_s * info.sample_rate))
    starts = [start for start, _ in bounds[:: max(1, int(_CHUNK_DURATION_S / options.stretch_s))]]
    return [Chunk(stop is None, start, stop) for start, stop in zip(starts, [*starts[1:], None])]


def _split_by_decoding(source: Source, options: DecodeOptions) -> Iterator[Chunk]:
    """Decode `source` sequentially and yield decoded chunks. For a stream, each stretch is yielded immediately."""
    stretches: list[Stretch] = []
    try:
        for stretch in read_stretches(source.path, options, is_stream=source.is_stream):
            stretches.append(stretch)
            if source.is_stream or sum(item.samples.size for item in stretches) >= _DECODED_CHUNK_SAMPLE_COUNT:
                yield Chunk(is_last=False, decoded_stretches=stretches)
                stretches = []
    except (InvalidInputError, OSError) as error:
        yield Chunk(decoded_stretches=stretches, error=error)
    else:
        yield Chunk(decoded_stretches=stretches)
