"""Decode with FFmpeg: compressed audio, videos, and files that libsndfile reads incorrectly."""

import os
import re
import zipfile
from collections.abc import Generator, Iterable, Iterator
from itertools import pairwise
from typing import Any

import av
import numpy as np

from asctool.arrays import FloatArray
from asctool.errors import InvalidInputError
from asctool.files.audio.gaps import GapFiller, TimedBlock
from asctool.files.audio.headers import find_mp3_ranges

# Only self-contained formats are allowed. Playlists and scripts are excluded because they open other files or URLs, and
# headerless formats because FFmpeg would detect them in any file.
_ALLOWED_FORMATS = (
    "wav,w64,flac,ogg,aiff,mp3,aac,loas,caf,au,wv,amr,ac3,eac3,dts,dtshd,truehd,mlp,ape,tta,tak,shn,mpc,mpc8,dsf,iff,"
    "dss,oma,qcp,qoa,voc,sox,ircam,nistsphere,nsp,avr,pvf,xwma,"
    "mov,matroska,asf,avi,flv,mpeg,mpegts,mxf,dv,rm,nut,wtv,dhav"
)
_FORMATS_WITH_DURATION = ("w64", "flac", "ogg", "aiff", "caf", "au", "wv", "ape", "tta", "tak", "mov")
# FFmpeg derives the timestamps of other formats from sizes and bit rates, so they do not indicate gaps.
_FORMATS_WITH_TIMESTAMPS = ("mov", "matroska", "ogg", "mpegts", "mpeg", "flv", "asf", "nut", "wtv", "dhav")
_MATROSKA_DURATION_PATTERN = re.compile(r"(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d\.\d+)")
# These decoders output a different sample format than they declare, which a filter graph rejects.
_FILTER_INCOMPATIBLE_CODECS = ("mp1", "mp2")
_SAMPLES_PER_BLOCK = 1 << 16
_BLOCK_FILTER = f"asetnsamples={_SAMPLES_PER_BLOCK}:pad=0"
_DURATION_TOLERANCE_S = 0.25
_NO_AUDIO_MESSAGE = "contains no decodable audio; check that it plays"


def _escape_filter_option(text: str) -> str:
    """Escape `text` twice: as the value of a filter option, and as part of a filter graph description."""
    return re.sub(r"[^\w\x80-\U0010ffff]", r"\\\\\\\g<0>", text)


def _open_container(url: str) -> Any:
    try:
        return av.open(url, container_options={"format_whitelist": _ALLOWED_FORMATS})
    except av.FFmpegError:
        if zipfile.is_zipfile(url.removeprefix("file:")):
            raise InvalidInputError("is a ZIP archive; extract it, and pass the extracted files") from None
        raise InvalidInputError("is not audio, or its header is corrupt; check that it plays") from None


def _find_audio_stream(container: Any) -> Any:
    """Return the first decodable audio stream, or None."""
    streams = container.streams.audio
    return next((stream for stream in streams if stream.codec_context and stream.codec_context.sample_rate), None)


def has_audio_stream(path: str) -> bool | None:
    """Return whether `path` contains a decodable audio stream, or None if FFmpeg cannot open the file."""
    try:
        with _open_container(f"file:{path}") as container:
            return _find_audio_stream(container) is not None
    except InvalidInputError:
        return None


def read_tags(path: str) -> tuple[dict[str, str], float]:
    """Return the container's tags and its duration in seconds. A corrupt file has no tags; decoding reports it."""
    try:
        with _open_container(f"file:{path}") as container:
            return dict(container.metadata), (container.duration or 0) / av.time_base
    except InvalidInputError:
        return {}, 0.0


def _read_declared_duration(container: Any, stream: Any, format_name: str) -> float:
    """Return the duration of `stream` in seconds, or 0 if FFmpeg only estimates it or reports that of the video."""
    if format_name == "matroska" and (end := _MATROSKA_DURATION_PATTERN.fullmatch(stream.metadata.get("DURATION", ""))):
        end_s = 3600 * int(end["hours"]) + 60 * int(end["minutes"]) + float(end["seconds"])
        return end_s - float((stream.start_time or 0) * stream.time_base)
    is_declared = (
        format_name in _FORMATS_WITH_DURATION
        or (format_name == "mp3" and stream.start_time)  # the header that declares the duration also sets a delay
        or (format_name == "asf" and not container.streams.video)
    )
    return float(stream.duration * stream.time_base) if stream.duration and is_declared else 0.0


def _get_time(packet: Any) -> float | None:
    return None if packet.pts is None else float(packet.pts * packet.time_base)


def _skip_samples(frames: Iterable[TimedBlock], sample_count: int) -> Iterator[TimedBlock]:
    """Yield `frames` without their first `sample_count` samples. A frame that is cut loses its timestamp."""
    for time_s, frame in frames:
        if sample_count < len(frame):
            yield None if sample_count else time_s, frame[sample_count:]
        sample_count = max(0, sample_count - len(frame))


class Track:
    """The first audio stream of a file, or of a `byte_range` in it.

    With `ignore_length`, a WAV file is read to its end, regardless of the size in its header.
    """

    def __init__(self, path: str, ignore_length: bool = False, byte_range: range | None = None) -> None:
        self.is_corrupt = False
        self.unfilled_gap: tuple[float, float] | None = None
        self._path = path
        self._ignore_length = ignore_length
        range_prefix = f"subfile,,start,{byte_range.start},end,{byte_range.stop},,:" if byte_range else ""
        self._url = f"{range_prefix}file:{path}"
        with _open_container(self._url) as container:
            if (stream := _find_audio_stream(container)) is None:
                raise InvalidInputError(_NO_AUDIO_MESSAGE)
            self.sample_rate = stream.codec_context.sample_rate
            self.channel_count = stream.codec_context.channels
            self.is_ambisonic = stream.codec_context.layout.name.startswith("ambisonic")
            self.duration_s = container.duration / av.time_base if container.duration and not ignore_length else None
            self._stream_index = stream.index
            self._needs_frame_decoding = stream.codec_context.name in _FILTER_INCOMPATIBLE_CODECS
            self._format = container.format.name.partition(",")[0]
            self._declared_duration_s = _read_declared_duration(container, stream, self._format)

    def iter_blocks(self) -> Iterator[FloatArray]:
        """Yield blocks of shape (samples, channels). `is_corrupt` and `unfilled_gap` are valid after the last block."""
        byte_ranges = find_mp3_ranges(self._path) if self._format == "mp3" else []
        if len(byte_ranges) < 2:
            yield from self._decode_blocks()
            return
        # Concatenated MP3 files are decoded separately, because the tags between them would count as corruption.
        format_options = f":r={self.sample_rate}:cl={'mono' if self.channel_count == 1 else 'stereo'}"
        for byte_range in byte_ranges:
            try:
                track = Track(self._path, byte_range=byte_range)
                track.sample_rate, track.channel_count = self.sample_rate, self.channel_count
                yield from track._decode_blocks(format_options)
                self.is_corrupt |= track.is_corrupt
            except InvalidInputError:
                self.is_corrupt = True

    def _decode_blocks(self, format_options: str = "") -> Iterator[FloatArray]:
        """Yield the blocks of one stream. `format_options` is appended to the options of the `aformat` filter."""
        filler = GapFiller(self.sample_rate)
        if self._format in _FORMATS_WITH_TIMESTAMPS:
            yield from self._decode_with_gaps(filler)
        else:
            for _, block in self._decode_timed_blocks(f"{_BLOCK_FILTER},aformat=f=flt{format_options}"):
                filler.audio_count += len(block)
                yield block
        self.unfilled_gap = filler.unfilled_gap
        duration_s = (filler.audio_count + filler.silence_count) / self.sample_rate
        self.is_corrupt |= duration_s < self._declared_duration_s - _DURATION_TOLERANCE_S

    def _decode_with_gaps(self, filler: GapFiller) -> Iterator[FloatArray]:
        """Yield the blocks of one stream, with silence for the gaps in its timestamps.

        Only the timestamp of the following block reveals a jump within a block. At the first jump, decoding therefore
        starts again frame by frame, which is slower. One block of padding makes the last block verifiable too.
        """
        if not self._needs_frame_decoding:
            blocks = self._decode_timed_blocks(f"apad=pad_len={_SAMPLES_PER_BLOCK},{_BLOCK_FILTER},aformat=f=flt")
            for (time_s, block), (next_time_s, next_block) in pairwise(blocks):
                if filler.measure_jump(time_s) or filler.measure_jump(next_time_s, len(block)):
                    blocks.close()
                    break
                filler.audio_count += len(next_block)  # the final block is as long as the audio in the one before it
                yield block[: len(next_block)]
            else:
                return
        yield from filler.fill_gaps(_skip_samples(self._decode_timed_blocks("aformat=f=flt"), filler.audio_count))

    def _decode_timed_blocks(self, filters: str) -> Generator[TimedBlock]:
        """Yield the output of the filter chain `filters`, or the frames of a codec that does not support filters."""
        for time_s, buffer in self._decode_frames() if self._needs_frame_decoding else self._run_filter_graph(filters):
            yield time_s, np.frombuffer(buffer, np.float32).reshape(-1, self.channel_count)

    def _decode_frames(self) -> Iterator[tuple[float | None, Any]]:
        """Yield the timestamp and the interleaved float32 samples of each codec frame."""
        with _open_container(self._url) as container:
            resampler = av.AudioResampler("flt", "mono" if self.channel_count == 1 else "stereo", self.sample_rate)
            for packet in container.demux(container.streams[self._stream_index]):
                try:
                    frames = [frame for decoded in packet.decode() for frame in resampler.resample(decoded)]
                except av.FFmpegError, ValueError:  # ValueError means that the format changed within the stream
                    self.is_corrupt = True
                else:
                    yield from ((frame.time, frame.to_ndarray()) for frame in frames)

    def _run_filter_graph(self, filters: str) -> Iterator[tuple[float | None, Any]]:
        """Yield the timestamp and the interleaved float32 samples of each block that `filters` outputs.

        A filter graph decodes a whole block per call. With one call per frame, threads mostly wait for the GIL.
        """
        url = _escape_filter_option(self._url)
        source = f"filename={url}:format_name={self._format}:stream_index={self._stream_index}"
        if self._ignore_length and self._format == "wav":
            source += f":format_opts={_escape_filter_option('ignore_length=1')}"
        graph = f"amovie={source}:dec_threads=1,{filters}"
        try:
            container = av.open(graph, format="lavfi", options={"probesize": "32"})
        except av.FFmpegError:
            raise InvalidInputError(_NO_AUDIO_MESSAGE) from None
        with container:
            has_error = container.start_time is None  # opening decodes the first block without raising its errors
            for _ in range(os.path.getsize(self._path)):  # bounds the retries, because each error consumes a packet
                # With `ignore_length`, the error is caused by an incomplete last sample.
                self.is_corrupt = has_error and not self._ignore_length
                try:
                    yield from ((_get_time(packet), packet) for packet in container.demux() if packet.size)
                    return
                except av.FFmpegError:
                    has_error = True
