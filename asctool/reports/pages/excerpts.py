"""Audio excerpts for HTML pages: locating the source files, decoding the ranges and encoding them."""

import io
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import av
import matplotlib.image
import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray
from asctool.errors import InvalidInputError
from asctool.execution.executor import map_in_parallel
from asctool.features import mel
from asctool.features.frontend import Frontend
from asctool.features.resampling import resample
from asctool.features.stretch import Stretch
from asctool.files.audio.audio_id import compute_audio_id
from asctool.files.audio.decoding import DecodeOptions, probe_audio, read_stretches
from asctool.files.sources import unescape_path
from asctool.files.tables.tags import TAGS_COLUMN

MAX_EXCERPT_S = 10.0
EXCERPT_FRONTEND = Frontend(sample_rate=22050, n_fft=1024, hop_length=512, n_mels=80, mel_norm=None, top_db=60.0)

_CONTEXT_S = 2.0
_PEAK_AMPLITUDE = 0.7
_MP3_BIT_RATE = 32_000


@dataclass(frozen=True)
class AudioSource:
    """The audio that a table's row was computed from, and the locations where it may be."""

    explicit_paths: tuple[str, ...]
    """Paths in the directory that the user specified. They take precedence."""
    inferred_paths: tuple[str, ...]
    audio_id: str | None
    channel: int | None
    """The 1-based number of the channel that was scored, or None for the downmix."""

    def find_path(self) -> str | None:
        """Return the first path whose content matches `audio_id`, or None.

        Without an `audio_id`, inferred paths that have different contents are ambiguous, and none of them is returned.
        """
        explicit_paths, inferred_paths = (
            list(dict.fromkeys(map(os.path.realpath, filter(os.path.isfile, paths))))
            for paths in (self.explicit_paths, self.inferred_paths)
        )
        paths = [*explicit_paths, *inferred_paths]
        if self.audio_id:
            return next((path for path in paths if compute_audio_id(path) == self.audio_id), None)
        is_ambiguous = not explicit_paths and len(paths) > 1 and len(set(map(compute_audio_id, paths))) > 1
        return None if is_ambiguous else next(iter(paths), None)


@dataclass(frozen=True)
class ExcerptRequest:
    """A time range in `source`."""

    source: AudioSource
    start_s: float
    end_s: float
    table_tags: tuple[str, ...]
    """The tags that the table has for the row."""

    @property
    def context_range_s(self) -> tuple[float, float]:
        """The time range, extended by `_CONTEXT_S` on both sides."""
        return max(0.0, self.start_s - _CONTEXT_S), self.end_s + _CONTEXT_S


@dataclass(frozen=True)
class ExcerptSignal:
    """The decoded audio of a request. Both arrays are mono, peak-normalized, and at the rate of `EXCERPT_FRONTEND`."""

    samples: FloatArray
    """The audio that a page would contain."""
    context: FloatArray
    """The audio of the request's `context_range_s`."""


@dataclass(frozen=True)
class Excerpt:
    """An encoded excerpt and its spectrogram. The audio is mono and peak-normalized."""

    mp3: bytes
    spectrogram_jpeg: bytes


class AudioLocator:
    """Lists the paths at which the audio files of a table may be."""

    def __init__(self, files: Iterable[str], search_directories: Sequence[str], audio_directory: str | None) -> None:
        """`files` are the table's distinct files, which are relative to one of `search_directories`.

        In `audio_directory`, a file may lack its leading path components.
        """
        self._search_directories = search_directories
        self._audio_directory = audio_directory
        self._suffix_counts = Counter(
            suffix for file in files if audio_directory for suffix in _list_path_suffixes(file)
        )

    def build_source(self, table: pa.Table, row: int, other_paths: Iterable[str] = ()) -> AudioSource:
        """Return the source of `row` in the prediction `table`. `other_paths` are additional paths to try."""
        (record,) = table.slice(row, 1).to_pylist()
        # Only the content can identify a file whose suffix is not unique.
        explicit_paths = (
            os.path.join(self._audio_directory, suffix)
            for suffix in _list_path_suffixes(record["file"])
            if self._audio_directory and (record.get("audio_id") or self._suffix_counts[suffix] == 1)
        )
        inferred_paths = (os.path.join(directory, record["file"]) for directory in self._search_directories)
        return AudioSource(
            tuple(map(unescape_path, explicit_paths)),
            tuple(map(unescape_path, (*inferred_paths, *other_paths))),
            record.get("audio_id"),
            int(record["channel"]) if record.get("channel") else None,
        )


def _list_path_suffixes(file: str) -> list[str]:
    """Return the suffixes of the path `file`, longest first: `a/b.wav` has `a/b.wav` and `b.wav`."""
    components = file.replace("\\", "/").lstrip("/").split("/")
    return ["/".join(components[index:]) for index in range(len(components))]


def read_row_tags(table: pa.Table, row: int) -> tuple[str, ...]:
    """Return the tags of `row` in the prediction `table`, or () if it has none."""
    return tuple(table[TAGS_COLUMN][row].as_py() or ()) if TAGS_COLUMN in table.column_names else ()


def map_excerpts[Result](
    function: Callable[[ExcerptRequest, ExcerptSignal], Result], requests: Iterable[ExcerptRequest]
) -> dict[ExcerptRequest, Result]:
    """Return `function(request, signal)` for `requests`, unless their audio is missing, changed or unreadable."""
    requests_by_source: dict[AudioSource, list[ExcerptRequest]] = {}
    for request in dict.fromkeys(requests):
        requests_by_source.setdefault(request.source, []).append(request)

    def process_source(source: AudioSource) -> dict[ExcerptRequest, Result]:
        signals = _read_signals(source, requests_by_source[source])
        return {request: function(request, signal) for request, signal in signals}

    return {
        request: result
        for results in map_in_parallel(process_source, requests_by_source)
        for request, result in results.items()
    }


def _read_signals(
    source: AudioSource, requests: list[ExcerptRequest]
) -> Iterator[tuple[ExcerptRequest, ExcerptSignal]]:
    """Yield each of `requests` whose range of `source` can be read, with its signal."""
    blocks_by_request: dict[ExcerptRequest, list[FloatArray]] = {}
    with suppress(InvalidInputError, OSError):  # The page reports which files have no excerpt.
        for stretch in _read_requested_stretches(source, [request.context_range_s for request in requests]):
            for request in requests:
                start, stop = (
                    max(0, round(time_s * stretch.sample_rate) - stretch.start_sample)
                    for time_s in request.context_range_s
                )
                if len(samples := stretch.dc_removed[start:stop]):
                    blocks_by_request.setdefault(request, []).append(samples)
    for request, blocks in blocks_by_request.items():
        (context,) = resample(np.concatenate(blocks)[None], stretch.sample_rate, EXCERPT_FRONTEND.sample_rate)
        start, stop = (
            max(0, round((time_s - request.context_range_s[0]) * EXCERPT_FRONTEND.sample_rate))
            for time_s in (request.start_s, request.end_s)
        )
        if len(samples := context[start:stop]):
            yield request, ExcerptSignal(_normalize_peak(samples), _normalize_peak(context))


def _normalize_peak(samples: FloatArray) -> FloatArray:
    return np.asarray(samples * np.float32(_PEAK_AMPLITUDE / max(np.abs(samples).max(), 1e-6)))


def _read_requested_stretches(source: AudioSource, ranges_s: list[tuple[float, float]]) -> Iterator[Stretch]:
    """Yield non-overlapping stretches that cover `ranges_s`, or none if `source` is not found.

    If the format does not support sample-accurate seeking, the file is decoded from its start.
    """
    if not (path := source.find_path()):
        return
    audio_info = probe_audio(path)
    decode_options = DecodeOptions(MAX_EXCERPT_S, source.channel, hash_seconds=False)
    if not audio_info.sample_count:
        for stretch in read_stretches(path, decode_options):
            yield stretch
            if stretch.end_s >= max(end_s for _, end_s in ranges_s):
                break
        return
    next_sample = 0
    for start_s, end_s in sorted(ranges_s):
        start_sample = max(next_sample, round(start_s * audio_info.sample_rate))
        stop_sample = min(audio_info.sample_count, round(end_s * audio_info.sample_rate))
        if start_sample < stop_sample:
            yield from read_stretches(path, decode_options, start_sample, stop_sample)
            next_sample = stop_sample


def encode_excerpt(signal: FloatArray) -> Excerpt:
    """Encode `signal`, the `samples` of an `ExcerptSignal`, and its spectrogram."""
    logmel = mel.compute_logmel(signal[None], EXCERPT_FRONTEND)[0].T
    buffer = io.BytesIO()
    matplotlib.image.imsave(buffer, logmel, cmap="magma", format="jpeg", origin="lower", pil_kwargs={"quality": 60})
    return Excerpt(_encode_mp3(signal[None], EXCERPT_FRONTEND.sample_rate), buffer.getvalue())


def _encode_mp3(signal: FloatArray, sample_rate: int) -> bytes:
    """Encode `signal`, of shape (1, samples), as MP3.

    FFmpeg is used because it exposes LAME's fast quality setting, which is eight times as fast as libsndfile.
    """
    buffer = io.BytesIO()
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(signal, np.float32), "fltp", "mono")
    frame.rate = sample_rate
    with av.open(buffer, "w", "mp3") as container:
        stream = container.add_stream("libmp3lame", sample_rate, {"compression_level": "7"}, layout="mono")
        stream.codec_context.bit_rate = _MP3_BIT_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()
