"""Parse what the audio libraries do not report: whether a file is complete, and the metadata of its recorder."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

_MIN_PLACEHOLDER_SIZE = 0x7FFF0000  # recorders write at least this size until the actual size is known
_AUDIOMOTH_COMMENT_PATTERN = re.compile(rb"Recorded at [ -~]+")
_CHUNK_ID_PATTERN = re.compile(rb"[A-Za-z_][ -~]{3}")
_MAX_METADATA_BYTES = 4096
_MAX_RECORDER_CHUNK_BYTES = 1 << 20
_BWF_DESCRIPTION_SLICE = slice(0, 256)
_BWF_ORIGINATION_SLICE = slice(320, 338)
_FULL_SCALE_PATTERN = re.compile(r"\b0 ?dBFS ?= ?(\d{1,3}(?:\.\d+)?) ?dB ?SPL", re.IGNORECASE)
_WAMD_FIELD_HEADER = struct.Struct("<HI")  # the ID and the size
_WAMD_TIMESTAMP_ID = 0x05
_WAMD_TIME_EXPANSION_ID = 0x0F
_MP4_INITIAL_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
# The version, flags and size, followed by padding or the ID of the first frame.
_ID3_TAG_PATTERN = re.compile(rb"ID3[\x02-\x04]\0.(?P<size>[\0-\x7f]{4})(?=[A-Z][A-Z\d]{2}|\0{3})", re.DOTALL)
_SEARCH_BLOCK_BYTES, _SEARCH_OVERLAP_BYTES = 1 << 18, 16
_MIN_MP3_BYTES = 512
_OGG_MAGIC = b"OggS\0"
_MAX_OGG_PAGE_BYTES = 65_307


@dataclass
class Header:
    """The integrity flags and the metadata of an audio file."""

    is_truncated: bool = False
    """Whether the file ends before the declared end of its audio."""
    has_excess_audio: bool = False
    """Whether audio continues past the declared end, as after a power failure or in chained Ogg streams."""
    timestamp: str = ""
    """The start time in the GUANO chunk or, without one, in the `wamd` chunk of a Wildlife Acoustics recorder."""
    time_expansion: int = 1
    """The factor by which the recording is slowed down, according to the same chunks."""
    audiomoth_comment: str = ""
    bwf_description: str = ""
    bwf_origination: str = ""
    """The origination date and time of a Broadcast Wave file."""
    has_creation_time: bool = False
    """Whether the container format has a creation time field that FFmpeg reads."""

    @property
    def is_triggered(self) -> bool:
        """Whether an AudioMoth recorded with a trigger threshold, and may have omitted the quiet intervals."""
        return "threshold was" in self.audiomoth_comment

    @property
    def calibration_db(self) -> float | None:
        """The sound pressure level at full scale, if a sound level meter states it as `0dBFS = 130.0 dBSPL`."""
        return float(match[1]) if (match := _FULL_SCALE_PATTERN.search(self.bwf_description)) else None


def read_header(path: str) -> Header:
    """Return the header of `path`. It is cached until the file changes, because several modules read it."""
    stat = os.stat(path)
    return _read_header_cached(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=256)
def _read_header_cached(path: str, _cache_key: object) -> Header:
    with open(path, "rb", buffering=_MAX_METADATA_BYTES) as file:  # the default buffer would read 128 KiB
        head = file.read(_MAX_METADATA_BYTES)
        header = Header(audiomoth_comment=_find_audiomoth_comment(head))
        if head[:4] in (b"RIFF", b"RF64") and head[8:12] == b"WAVE":
            _read_wav_chunks(file, header, int.from_bytes(head[4:8], "little"))
        elif head.startswith(_OGG_MAGIC):
            _read_last_ogg_page(file, header, head)
        else:
            header.has_creation_time = head[4:8] in _MP4_INITIAL_BOXES or head.startswith(_MATROSKA_MAGIC)
    return header


def parse_id3_size(field: bytes) -> int:
    """Return the size in the header of an ID3v2 tag, which has 7 bits per byte."""
    return sum(byte << 7 * index for index, byte in enumerate(reversed(field)))


def find_mp3_ranges(path: str) -> list[range]:
    """Return the byte ranges between the ID3v2 tags of `path`. Concatenated MP3 files result in several ranges."""
    byte_ranges = []
    start = position = 0
    with open(path, "rb") as file:
        while len(block := file.read(_SEARCH_BLOCK_BYTES)) > _SEARCH_OVERLAP_BYTES:
            if tag := _ID3_TAG_PATTERN.search(block):
                byte_ranges.append(range(start, position + tag.start()))
                start = position = position + tag.end() + parse_id3_size(tag["size"])
            else:
                position += len(block) - _SEARCH_OVERLAP_BYTES
            file.seek(position)
        byte_ranges.append(range(start, os.fstat(file.fileno()).st_size))
    return [byte_range for byte_range in byte_ranges if len(byte_range) >= _MIN_MP3_BYTES]


def _find_audiomoth_comment(metadata: bytes) -> str:
    return match[0].decode() if (match := _AUDIOMOTH_COMMENT_PATTERN.search(metadata)) else ""


def _read_last_ogg_page(file: BinaryIO, header: Header, first_page: bytes) -> None:
    """Set the integrity flags of `header` from the last page of `file`.

    In RFC 3533, a page has the stream's serial number at offset 14, the segment count at 26, then the segment sizes.
    """
    file.seek(max(0, os.fstat(file.fileno()).st_size - _MAX_OGG_PAGE_BYTES))
    _, magic, remainder = file.read().rpartition(_OGG_MAGIC)
    if magic:
        page = magic + remainder
        header.is_truncated = len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
        header.has_excess_audio = len(page) >= 27 and page[14:18] != first_page[14:18]


def _iter_wav_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the ID and size of each RIFF chunk, with `file` positioned at the chunk's content."""
    position = 12
    rf64_data_size = None
    while file.seek(position) and _CHUNK_ID_PATTERN.match(chunk_header := file.read(8)) and len(chunk_header) == 8:
        chunk_id, size = struct.unpack("<4sI", chunk_header)
        if chunk_id == b"ds64":
            rf64_data_size = int.from_bytes(file.read(16)[8:], "little")
        elif chunk_id == b"data" and rf64_data_size is not None:
            size = rf64_data_size
        yield chunk_id, size
        position += 8 + size + size % 2


def _parse_guano(content: bytes) -> dict[str, str]:
    """Return the fields of a GUANO chunk, by name."""
    fields = (line.partition(":") for line in content.decode(errors="replace").split("\n"))
    return {name.strip(): value.strip("\0 \t\r") for name, _, value in fields}


def _parse_wamd(content: bytes) -> dict[str, str]:
    """Return the timestamp and the time expansion factor of a `wamd` chunk, by their names in GUANO."""
    fields = {}
    position = 0
    while position + _WAMD_FIELD_HEADER.size <= len(content):
        field_id, size = _WAMD_FIELD_HEADER.unpack_from(content, position)
        position += _WAMD_FIELD_HEADER.size + size
        value = content[position - size : position]
        if field_id == _WAMD_TIMESTAMP_ID:
            fields["Timestamp"] = value.decode("latin-1").strip("\0 ")
        elif field_id == _WAMD_TIME_EXPANSION_ID:
            fields["TE"] = str(int.from_bytes(value[:2], "little"))
    return fields


def _parse_time_expansion(text: str) -> int:
    """Return the factor in `text`, or 1 unless it is a positive integer."""
    return int(match[1]) if (match := re.fullmatch(r"([1-9]\d{0,4})(?:\.0*)?", text)) else 1


def _read_wav_chunks(file: BinaryIO, header: Header, riff_size: int) -> None:
    """Set the metadata and the integrity flags of `header` from the chunks of `file`."""
    file_size = os.fstat(file.fileno()).st_size
    recorder_fields: dict[str, str] = {}
    for chunk_id, size in _iter_wav_chunks(file):
        if chunk_id == b"LIST":
            header.audiomoth_comment = (
                _find_audiomoth_comment(file.read(min(size, _MAX_METADATA_BYTES))) or header.audiomoth_comment
            )
        elif chunk_id == b"guan":
            recorder_fields |= _parse_guano(file.read(min(size, _MAX_RECORDER_CHUNK_BYTES)))
        elif chunk_id == b"wamd":
            recorder_fields = _parse_wamd(file.read(min(size, _MAX_RECORDER_CHUNK_BYTES))) | recorder_fields
        elif chunk_id == b"bext":
            text = file.read(min(size, _BWF_ORIGINATION_SLICE.stop)).decode("latin-1")
            header.bwf_description = text[_BWF_DESCRIPTION_SLICE]
            header.bwf_origination = text[_BWF_ORIGINATION_SLICE]
        elif chunk_id == b"data":
            end = file.tell() + size
            header.is_truncated = end > file_size and size <= riff_size and not _MIN_PLACEHOLDER_SIZE <= size < 2**32
            if end + 1 < file_size:
                file.seek(end)
                next_id, next_size = struct.unpack("<4sI", file.read(9).removeprefix(b"\0")[:8].ljust(8, b"\xff"))
                is_chunk = _CHUNK_ID_PATTERN.match(next_id) and end + next_size <= file_size
                is_trailer = size > 0 and (file_size - end < _MAX_METADATA_BYTES or next_id.startswith(b"ID3"))
                header.has_excess_audio = not (is_chunk or is_trailer)
    header.timestamp = recorder_fields.get("Timestamp", "")
    header.time_expansion = _parse_time_expansion(recorder_fields.get("TE", ""))
