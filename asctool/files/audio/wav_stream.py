"""Read the samples of a WAV stream to its end. A live recorder cannot know the size that it writes in the header."""

import io
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import soundfile

from asctool.arrays import FloatArray
from asctool.errors import InvalidInputError
from asctool.files.audio.headers import parse_id3_size

_BLOCKS_PER_SECOND = 4
_WAV_FORMATS = ("WAV", "WAVEX")  # On a pipe, libsndfile reads past the header of RF64, so it must read the rest too.
_BYTES_BY_SUBTYPE = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_CHUNK_HEADER = struct.Struct("<4sI")
_RIFF_HEADER_BYTES = 12
# What can follow the audio: another WAV file, a tag, or a chunk below 16 MiB. Samples rarely resemble any of them.
# A recorder can restart within a frame, and a chunk of odd size is followed by a padding byte.
_TRAILER_PATTERN = re.compile(
    rb"(?P<riff>.*?RIFF.{4}WAVE)"
    rb"|\0?(?:ID3[\x02-\x04]\0.(?P<id3_size>[\0-\x7f]{4})|(?P<chunk>data.{4}|[A-Za-z_][\w ]{3}.{3}\0))",
    re.DOTALL,
)
_FORMAT_FIELDS = struct.Struct("<2xHI4xH")  # the channel count, the sample rate and the bytes per frame


def iter_stream_blocks(file: Any, stream: io.BufferedReader) -> Iterator[FloatArray]:
    """Yield blocks of at most 0.25 s, (samples, channels). The `SoundFile` `file` has read the header of `stream`."""
    block_length = file.samplerate // _BLOCKS_PER_SECOND
    if file.format not in _WAV_FORMATS or file.subtype not in _BYTES_BY_SUBTYPE or file.endian == "BIG":
        while len(block := file.read(block_length, "float32", always_2d=True)):
            yield block
        return
    frame_bytes = file.channels * _BYTES_BY_SUBTYPE[file.subtype]
    raw_format = {"samplerate": file.samplerate, "channels": file.channels, "subtype": file.subtype, "endian": "LITTLE"}
    reader = _DataReader(stream, (file.channels, file.samplerate, frame_bytes))
    for data in reader.iter_data(file.frames * frame_bytes, block_length * frame_bytes):
        if len(data) >= frame_bytes:
            yield np.asarray(
                soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True, format="RAW", **raw_format)[0]
            )


class _DataReader:
    """Separates the audio of a stream from trailing metadata, and from the headers of concatenated WAV files."""

    def __init__(self, stream: io.BufferedReader, format_fields: tuple[int, int, int]) -> None:
        self._stream = stream
        self._format_fields = format_fields
        self._lookahead = b""

    def iter_data(self, declared_size: float, block_size: int) -> Iterator[bytes]:
        """Yield the audio in blocks of at most `block_size` bytes. Each block starts at a frame boundary."""
        remaining_size: float | None = declared_size
        while remaining_size is not None:
            while data := self._read_available_frames(int(min(remaining_size, block_size))):
                remaining_size -= len(data)
                yield data
            remaining_size = self._find_more_data()

    def _find_more_data(self) -> float | None:
        """Skip everything between the declared end of the audio and more audio. Return its size, or None at the end."""
        frame_bytes = self._format_fields[-1]
        while len(upcoming := self._peek(frame_bytes + _RIFF_HEADER_BYTES)) > 1:
            if not (match := _TRAILER_PATTERN.match(upcoming)):
                return math.inf
            self._read(match.end())
            if match["id3_size"]:
                self._read(parse_id3_size(match["id3_size"]))
            elif match["chunk"]:
                chunk_id, size = _CHUNK_HEADER.unpack(match["chunk"])
                if chunk_id == b"data":
                    return int(size - size % frame_bytes)
                content = self._read(size)
                if chunk_id == b"fmt ":
                    self._validate_format(content)
        return None

    def _validate_format(self, content: bytes) -> None:
        if _FORMAT_FIELDS.unpack_from(content.ljust(_FORMAT_FIELDS.size, b"\0")) != self._format_fields:
            raise InvalidInputError("continues with a WAV file of another format; pass each file separately")

    def _read_available_frames(self, max_size: int) -> bytes:
        """Read up to `max_size` bytes, but wait only for one frame, so that no received audio is delayed."""
        self._lookahead += self._stream.read1(max(0, max_size - len(self._lookahead)))
        frame_bytes = self._format_fields[-1]
        return self._read(min(max_size, math.ceil(len(self._lookahead) / frame_bytes) * frame_bytes))

    def _peek(self, size: int) -> bytes:
        self._lookahead += self._stream.read(max(0, size - len(self._lookahead)))
        return self._lookahead[:size]

    def _read(self, size: int) -> bytes:
        data = self._peek(size)
        self._lookahead = self._lookahead[size:]
        return data
