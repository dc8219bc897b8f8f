"""Reads and writes the NPZ shards of a store, and defines the index entries that locate arrays in them."""

import io
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from asctool.arrays import FloatArray
from asctool.errors import AsctoolError, InvalidInputError
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.delta import STATIC
from asctool.features.feature_config import StretchFeatures
from asctool.features.stretch import hash_array
from asctool.files import npz
from asctool.files.atomic import write_atomically
from asctool.files.audio.metadata import INDEX_FIELD_NAMES, FileMetadata

_BUFFER_BYTES = 1 << 20
COPY_PREFIX = "random:"
"""The prefix of the variant names of augmented copies, which are used only for training."""


@dataclass(frozen=True, slots=True)
class IndexEntry:
    """A row of the index: one variant of one view of one stretch of a file.

    The field names are the columns of `index.parquet` and keys in journals. docs/formats.md describes them.
    """

    file: str
    shard: str = ""
    key: str = ""
    view: str = "mono"
    variant: str = STATIC
    start_s: float = 0.0
    end_s: float = 0.0
    channels: int = 0
    frames: int = 0
    bands: int = 0
    offset: int | None = None
    shard_bytes: int | None = None
    power_key: str | None = None
    power_offset: int | None = None
    power_length: int | None = None
    fingerprint: int | None = None
    start_time: str | None = None
    path: str | None = None
    sample_rate: int | None = None
    bandwidth_hz: float | None = None
    second_fingerprints: str | None = None
    """Concatenated, with 16 hexadecimal digits per second."""
    checksum: int | None = None
    pure_tone: int = 0
    """1 if the stretch is a pure tone, otherwise 0."""
    a_levels: str | None = None
    """The A-weighted levels, concatenated, with 4 hexadecimal digits per level."""
    acoustic_key: str | None = None
    acoustic_offset: int | None = None
    acoustic_length: int | None = None
    audio_id: str | None = None
    calibration_db: float | None = None
    channel: int | None = None
    clipped: float | None = None
    """The fraction of the stretch's samples that are at full scale."""
    clipped_key: str | None = None
    """The key of `Stretch.clipped`, which is stored only if `clipped` is above 0."""

    @property
    def metadata(self) -> FileMetadata:
        """The fields that describe the whole file."""
        return FileMetadata(**{name: getattr(self, name) for name in INDEX_FIELD_NAMES})

    def parse_second_fingerprints(self) -> tuple[int, ...]:
        """Return `second_fingerprints` as integers."""
        return tuple(np.frombuffer(bytes.fromhex(self.second_fingerprints or ""), ">i8").tolist())

    @property
    def fingerprints(self) -> tuple[int, ...]:
        """The stretch fingerprint and the per-second fingerprints. Empty for a silent stretch."""
        return (self.fingerprint, *self.parse_second_fingerprints()) if self.fingerprint else ()

    @property
    def is_copy(self) -> bool:
        """Whether the entry is an augmented copy, which only training may use."""
        return self.variant.startswith(COPY_PREFIX)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by column name."""
        return {name: getattr(self, name) for name in INDEX_SCHEMA.names}


_STRING_COLUMNS = (
    *("file", "shard", "key", "view", "variant", "power_key", "acoustic_key", "clipped_key"),
    *("start_time", "path", "second_fingerprints", "a_levels", "audio_id"),
)
INDEX_SCHEMA = pa.schema(
    (
        field.name,
        pa.string()
        if field.name in _STRING_COLUMNS
        else pa.float64()
        if field.name.endswith(("_s", "_hz", "_db", "clipped"))
        else pa.int64(),
    )
    for field in fields(IndexEntry)
)


def _to_float32(values: Any) -> FloatArray:
    return np.asarray(values, np.float32)


@lru_cache(maxsize=8)
def _open_cached_archive(path: Path, mtime_ns: int) -> zipfile.ZipFile:
    """Open a shard. `mtime_ns` is only part of the cache key, so that a modified shard is opened again."""
    return zipfile.ZipFile(path)


@dataclass(frozen=True)
class ShardReader:
    """Reads the arrays of index entries. It has no open files, so it can be sent to workers."""

    directory: Path

    def read_features(self, entry: IndexEntry, start_frame: int = 0, frame_count: int | None = None) -> FloatArray:
        """Return `frame_count` frames (default: all) from `start_frame`, as (channels, frames, bands)."""
        frame_count = entry.frames - start_frame if frame_count is None else frame_count
        if entry.offset is None:
            return self.read_array(entry, entry.key)[:, start_frame : start_frame + frame_count]
        channel_starts = range(start_frame, entry.channels * entry.frames, entry.frames)
        offsets = [entry.offset + 4 * frame * entry.bands for frame in channel_starts]
        return self.read_blocks(entry, offsets, frame_count, entry.bands)

    def read_blocks(self, entry: IndexEntry, offsets: list[int], *block_shape: int) -> FloatArray:
        """Read a float32 block at each of the byte `offsets` in the shard of `entry`, and return them stacked."""
        blocks = np.empty((len(offsets), *block_shape), "<f4")
        with open(f"{self.directory}/{entry.shard}", "rb", buffering=0) as file:
            for offset, block in zip(offsets, blocks):
                file.seek(offset)
                file.readinto(block.data)
        return blocks

    def read_power(self, entry: IndexEntry) -> FloatArray:
        """Return `Stretch.power` for the stretch of `entry`, or a single NaN if the store does not contain it."""
        if entry.power_key is None:
            return np.full(1, np.nan, np.float32)
        if entry.power_offset is not None and entry.power_length:
            return self.read_blocks(entry, [entry.power_offset], entry.power_length).ravel()
        return self.read_array(entry, entry.power_key, _to_float32)

    def _read_clipped(self, entry: IndexEntry) -> FloatArray | None:
        if entry.clipped_key is not None:
            return self.read_array(entry, entry.clipped_key, _to_float32)
        return None if entry.clipped is None else _to_float32([entry.clipped])

    def read_acoustic_fingerprint(self, entry: IndexEntry) -> AcousticFingerprint | None:
        """Return the acoustic fingerprint of the stretch of `entry`, or None if the store does not contain it."""
        if entry.acoustic_key is None:
            return None
        if entry.acoustic_offset is not None and entry.acoustic_length is not None:
            return self.read_blocks(entry, [entry.acoustic_offset], entry.acoustic_length).ravel().view("<u4")
        return np.asarray(self.read_array(entry, entry.acoustic_key, np.ravel), np.uint32)

    def verify_shard(self, entries: Sequence[IndexEntry]) -> bool:
        """Return whether the shard has the size and the checksums that `entries` record. Format 1 has no checksums."""
        shard = self.directory / entries[0].shard
        if not shard.is_file() or shard.stat().st_size != entries[0].shard_bytes:
            return False
        return all(not entry.checksum or entry.checksum == hash_array(self.read_features(entry)) for entry in entries)

    def read_stretch(self, entries: list[IndexEntry], with_acoustic_fingerprint: bool = True) -> StretchFeatures:
        """Return the features of `entries`, which must all belong to the same stretch."""
        metadata = entries[0]
        return StretchFeatures(
            start_s=metadata.start_s,
            end_s=metadata.end_s,
            fingerprint=metadata.fingerprint,
            arrays={(entry.view, entry.variant): self.read_features(entry) for entry in entries},
            power=self.read_power(metadata),
            acoustic_fingerprint=self.read_acoustic_fingerprint(metadata) if with_acoustic_fingerprint else None,
            sample_rate=metadata.sample_rate,
            bandwidth_hz=metadata.bandwidth_hz,
            second_fingerprints=metadata.parse_second_fingerprints(),
            is_pure_tone=bool(metadata.pure_tone),
            clipped=self._read_clipped(metadata),
            channel=metadata.channel,
            a_levels=np.frombuffer(bytes.fromhex(metadata.a_levels), ">i2").astype(np.int16)
            if metadata.a_levels
            else None,
        )

    def read_array(
        self, entry: IndexEntry, key: str, convert: Callable[[Any], FloatArray] = npz.to_feature_array
    ) -> FloatArray:
        """Read the array `key` from the shard of `entry` without using byte offsets, and apply `convert` to it."""
        path = self.directory / entry.shard
        try:
            with npz.translate_numpy_errors():
                return convert(npz.read_npz_array(_open_cached_archive(path, path.stat().st_mtime_ns), key))
        except InvalidInputError as error:
            raise AsctoolError(f"{path}: {error} (for {entry.file}); create the store again") from None


@lru_cache(maxsize=64)
def _build_npy_header(shape: tuple[int, ...], dtype: str) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


class ShardWriter(ExitStack):
    """A context manager that writes one shard atomically. No file is created if nothing is added."""

    def __init__(self, directory: Path, shard_id: int) -> None:
        super().__init__()
        self.path = directory / f"shard-{shard_id:06}.npz"
        self.bytes_written = 0

    @cached_property
    def _file_and_archive(self) -> tuple[BinaryIO, zipfile.ZipFile]:
        file = self.enter_context(self.enter_context(write_atomically(self.path)).open("wb", _BUFFER_BYTES))
        # Without `seek`, zipfile writes each member's size after its data. Seeking back to write it into the header
        # would flush the buffer twice per array.
        unseekable_file = SimpleNamespace(write=file.write, tell=file.tell, flush=file.flush)
        return file, self.enter_context(zipfile.ZipFile(cast(BinaryIO, unseekable_file), "w"))

    def attach_shard_size(self, entries: list[IndexEntry]) -> list[IndexEntry]:
        """Return `entries` with `shard_bytes` set, which validates their offsets. Call after the shard is closed."""
        size = self.path.stat().st_size if entries else None
        return [replace(entry, shard_bytes=size) for entry in entries]

    def add(self, clip: IndexEntry, stretch: StretchFeatures) -> list[IndexEntry]:
        """Write the arrays of `stretch`, and return their entries. `file`, `path` and `metadata` come from `clip`."""
        power_key, power_offset = self._write_array(stretch.power)
        words = stretch.acoustic_fingerprint
        acoustic_key, acoustic_offset = (None, None) if words is None else self._write_array(words, "<u4")
        clipped = None if stretch.clipped is None else float(stretch.clipped.sum()) / len(stretch.clipped)
        clipped_key = self._write_array(stretch.clipped)[0] if clipped else None
        entries = []
        for (view, variant), array in stretch.arrays.items():
            key, offset = self._write_array(array)
            channels, frames, bands = array.shape
            entries.append(
                IndexEntry(
                    file=clip.file,
                    shard=self.path.name,
                    key=key,
                    view=view,
                    variant=variant,
                    start_s=stretch.start_s,
                    end_s=stretch.end_s,
                    channels=channels,
                    frames=frames,
                    bands=bands,
                    offset=offset,
                    power_key=power_key,
                    power_offset=power_offset,
                    power_length=len(stretch.power),
                    acoustic_key=acoustic_key,
                    acoustic_offset=acoustic_offset,
                    acoustic_length=None if words is None else len(words),
                    fingerprint=stretch.fingerprint,
                    path=clip.path,
                    sample_rate=stretch.sample_rate,
                    bandwidth_hz=stretch.bandwidth_hz,
                    second_fingerprints=np.array(stretch.second_fingerprints, ">i8").tobytes().hex(),
                    checksum=hash_array(array),
                    pure_tone=int(stretch.is_pure_tone),
                    channel=stretch.channel,
                    clipped=clipped,
                    clipped_key=clipped_key,
                    a_levels=None if stretch.a_levels is None else stretch.a_levels.astype(">i2").tobytes().hex(),
                    **{name: getattr(clip, name) for name in INDEX_FIELD_NAMES},
                )
            )
        return entries

    def _write_array(self, values: Any, dtype: str = "<f4") -> tuple[str, int]:
        """Append `values` as `dtype`. Return its key in the archive and the byte offset of its data."""
        file, archive = self._file_and_archive
        array = np.ascontiguousarray(values, dtype)
        key = f"a{len(archive.filelist)}"
        with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w") as stream:
            stream.write(_build_npy_header(array.shape, dtype))
            offset = file.tell()
            stream.write(array.data)
        self.bytes_written += array.nbytes
        return key, offset


def has_second_fingerprints(entries: Iterable[IndexEntry]) -> bool:
    """Return whether all `entries` have per-second fingerprints. Format 1 and stores from users' scripts have none."""
    return all(entry.second_fingerprints is not None for entry in entries)


def has_acoustic_fingerprints(entries: Iterable[IndexEntry]) -> bool:
    """Return whether all `entries` have an acoustic fingerprint. Only audio that was extracted in format 3 has one."""
    return all(entry.acoustic_key is not None for entry in entries)
