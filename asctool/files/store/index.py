"""The feature store: a directory with `index.parquet` and NPZ shards. See docs/formats.md."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import Field, dataclass, fields, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
import xxhash

from asctool.arrow_utils import factorize_column, get_column_or_nulls
from asctool.errors import AsctoolError, format_count, format_truncated_list, logger, require_version
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.feature_config import FeatureConfig
from asctool.features.stretch import hash_array
from asctool.features.views.embeddings.view import EMBEDDING_PREFIX, find_bundled_view
from asctool.files.atomic import write_atomically
from asctool.files.parts import STORE_PARTITION_PATTERN, find_complete_partitions
from asctool.files.run_metadata import METADATA_DIRECTORY, read_directory_receipt
from asctool.files.sources import PathLike, unescape_path
from asctool.files.staging import StagingArea
from asctool.files.store.shards import INDEX_SCHEMA, IndexEntry, ShardReader
from asctool.pretrained import BUILTIN_MODEL
from asctool.settings import parse_settings, serialize_settings

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

STORE_FORMAT = 3
INDEX_FILE_NAME = "index.parquet"
SHARD_PATTERN = "shard-[0-9]*.npz"
STORE_PATTERNS = (INDEX_FILE_NAME, SHARD_PATTERN, STORE_PARTITION_PATTERN, f"{METADATA_DIRECTORY}/progress.*")
_READ_BUFFER_BYTES = 1 << 20  # Without a buffer, Arrow loads a column of a whole row group to read one batch of it.


Origin = Literal["audio", "features"]
"""What fingerprints were computed from: decoded audio, or precomputed features."""

StoredFile = list[list[IndexEntry]]
"""The index entries of a file, grouped by stretch."""


@dataclass(frozen=True)
class MixedInAudio:
    """The fingerprints of the noises and impulse responses that a store's augmented copies contain."""

    fingerprints: tuple[int, ...] = ()
    acoustic_words: AcousticFingerprint | None = None
    """The `words` of a `FingerprintIndex`."""

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        """Parse the `metadata` of a store's index."""
        text = metadata.get("mixed_in_acoustic")
        words = np.frombuffer(bytes.fromhex(text), ">u4").astype(np.uint32) if text else None
        return cls(tuple(metadata.get("mixed_in", ())), words)

    def to_metadata(self) -> dict[str, Any]:
        """Return the keys of the index's metadata. This is the inverse of `from_metadata`."""
        text = None if self.acoustic_words is None else self.acoustic_words.astype(">u4").tobytes().hex()
        return {"mixed_in": list(self.fingerprints), "mixed_in_acoustic": text}


@dataclass(frozen=True)
class Store:
    """An opened feature store: its settings and the rows of its index."""

    path: Path
    feature_config: FeatureConfig
    origin: Origin
    entries: list[IndexEntry]
    format: int = STORE_FORMAT
    mixed_in: MixedInAudio = MixedInAudio()

    @cached_property
    def shards(self) -> ShardReader:
        return ShardReader(self.path.resolve())

    @cached_property
    def files(self) -> list[str]:
        return sorted({entry.file for entry in self.entries})

    def group_by_stretch(self) -> list[list[IndexEntry]]:
        """Return the entries of each stretch, sorted by file and start time."""
        get_key = attrgetter("file", "start_s")
        return [list(entries) for _, entries in groupby(sorted(self.entries, key=get_key), get_key)]

    def group_by_file(self) -> list[StoredFile]:
        """Return the stretches of each file, sorted by file and start time."""
        return [list(stretches) for _, stretches in groupby(self.group_by_stretch(), lambda entries: entries[0].file)]

    @property
    def digest(self) -> str:
        """A hash of the settings and the content, which identifies the store in receipts."""
        content = [
            (entry.file, entry.view, entry.variant, entry.start_s, entry.frames, entry.fingerprint)
            for entry in self.entries
        ]
        checksums = sorted(entry.checksum for entry in self.entries if entry.checksum)  # Format 1 has no checksums.
        return xxhash.xxh3_128_hexdigest(
            json.dumps([serialize_settings(self.feature_config), sorted(content), *checksums]).encode()
        )

    def exclude_moved_files(self) -> Store:
        """Return the store without the old entries of renamed or moved files, which remain in it until `--prune`.

        An entry is old if its path no longer exists and an existing file has the same fingerprints.
        """
        files_by_content: dict[tuple[int | None, ...], list[IndexEntry]] = {}
        for stretches in self.group_by_file():
            if any(fingerprints := tuple(entries[0].fingerprint for entries in stretches)):
                files_by_content.setdefault(fingerprints, []).append(stretches[0][0])
        moved_files: set[str] = set()
        for duplicates in (entries for entries in files_by_content.values() if len(entries) > 1):
            missing_files = [entry.file for entry in duplicates if not os.path.exists(unescape_path(entry.path or ""))]
            if len(missing_files) < len(duplicates):
                moved_files.update(missing_files)
        if not moved_files:
            return self
        logger.info(
            f"Moved or renamed, and used only under their new names: {format_count(len(moved_files), 'clip')} "
            f"({format_truncated_list(sorted(moved_files))})."
        )
        return replace(self, entries=[entry for entry in self.entries if entry.file not in moved_files])

    def select_view(self, requested_view: str | None) -> str:
        """Return `requested_view` if the store has it. If it is None, return the store's only view."""
        views = self.feature_config.views
        if requested_view == EMBEDDING_PREFIX + BUILTIN_MODEL and requested_view not in views:
            requested_view = find_bundled_view(views) or requested_view
        if requested_view in views or (requested_view is None and len(views) == 1):
            return requested_view or views[0]
        cause = f"has no view {requested_view}" if requested_view else "has several views"
        raise AsctoolError(f"{self.path}: {cause}; choose --view from {', '.join(views)}")


def is_store(path: PathLike) -> bool:
    """Return whether `path` is a store, including an unfinished or partitioned one."""
    directory = Path(path)
    return (
        (directory / INDEX_FILE_NAME).is_file()
        or read_directory_receipt(directory).get("command") in ("extract", "augment")
        or any(directory.glob(f"part-*/{METADATA_DIRECTORY}"))
    )


def open_store(path: PathLike) -> Store:
    """Read and validate the index of the store at `path`. The partitions of a job array are merged."""
    directory = Path(path)
    partitions = {index_path: _open_index(index_path, directory) for index_path in find_index_paths(directory)}
    store = merge_partitions(partitions)
    if not store.entries:
        raise AsctoolError(f"{directory}: contains no clips; create the store again")
    return store


def find_index_paths(directory: Path) -> list[Path]:
    """Return the index file of the store in `directory`, or the index file of each of its partitions."""
    StagingArea.for_directory(directory).finish_commit()
    if not is_store(directory):
        cause = f"is not a feature store (it has no {INDEX_FILE_NAME})" if directory.exists() else "no such directory"
        raise AsctoolError(f"{directory}: {cause}; create a store with `asctool extract`")
    index_path = directory / INDEX_FILE_NAME
    index_paths = [index_path] if index_path.is_file() else find_complete_partitions(directory, f"/{INDEX_FILE_NAME}")
    if not index_paths:
        raise AsctoolError(f"{directory}: is unfinished; run the command that wrote it again")
    return index_paths


def merge_partitions(partitions: dict[Path, Store]) -> Store:
    """Return one store with the entries of all `partitions`, which are keyed by the path of their index file."""
    first_path, first_partition = next(iter(partitions.items()))
    for index_path, partition in partitions.items():
        if partition.feature_config != first_partition.feature_config:
            raise AsctoolError(
                f"{index_path}: has other settings than {first_path}; run every --shard with the same options"
            )
    return replace(first_partition, entries=[entry for partition in partitions.values() for entry in partition.entries])


@contextmanager
def open_index_file(index_path: Path) -> Iterator[ParquetFile]:
    """Open an index file. An error that its content causes during the block is reported as damage."""
    from pyarrow import parquet  # It is slow to import, and `predict` on audio does not need it.

    try:
        with index_path.open("rb") as file:  # Arrow cannot open a path that is not UTF-8.
            yield parquet.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError, ValueError, TypeError, AttributeError) as error:
        raise AsctoolError(f"{index_path}: is damaged ({error}); create the store again") from None


def read_store_settings(index_path: Path, directory: Path) -> Store:
    """Return a store without entries that has the metadata of the index file `index_path` of the store `directory`."""
    with open_index_file(index_path) as index_file:
        settings = json.loads((index_file.schema_arrow.metadata or {}).get(b"asctool", "{}"))
        require_version(index_path, settings.get("format", STORE_FORMAT), STORE_FORMAT)
        return Store(
            directory,
            parse_settings(FeatureConfig, settings.get("chain", {})),
            settings.get("origin", "features"),
            [],
            settings.get("format", 1),
            MixedInAudio.from_metadata(settings),
        )


def require_index_values(index_path: Path, rows: pa.Table, names: Iterable[str] = ("file", "shard", "key")) -> None:
    """Raise AsctoolError unless each of the `rows` of an index has a value in the required columns `names`."""
    if missing_columns := [name for name in names if name not in rows.column_names or rows[name].null_count]:
        raise AsctoolError(
            f"{index_path}: has missing values in {format_truncated_list(missing_columns)}; "
            "each row needs a file, a shard and a key"
        )


def build_entries(rows: pa.Table) -> list[IndexEntry]:
    """Convert `rows` of an index to entries. A missing value becomes the default of its field."""
    return list(map(IndexEntry, *(_read_column(rows, field) for field in fields(IndexEntry))))


def get_shard_size(shard_path: Path) -> int:
    """Return the size of a shard in bytes. Raise AsctoolError if it is missing."""
    if not shard_path.is_file():
        raise AsctoolError(f"{shard_path}: is missing; run the command that wrote the store again")
    return shard_path.stat().st_size


def build_checksum_error(shard_path: Path) -> AsctoolError:
    """Return the error for a shard whose content differs from what the index records."""
    return AsctoolError(
        f"{shard_path}: does not match its checksum in the index; run the command that wrote the store again"
    )


def _open_index(index_path: Path, directory: Path) -> Store:
    """Open the index file `index_path` of the store `directory` or of one of its partitions, and verify its shards."""
    store = read_store_settings(index_path, directory)
    feature_config = store.feature_config
    with open_index_file(index_path) as index_file:
        table = index_file.read()
        entries = build_entries(table)
    require_index_values(index_path, table)
    if index_path.parent != directory:
        entries = [replace(entry, shard=f"{index_path.parent.name}/{entry.shard}") for entry in entries]
    if len({(entry.file, entry.view, entry.variant, entry.start_s) for entry in entries}) < len(entries):
        raise AsctoolError(f"{index_path}: lists a file twice with the same view, variant and start_s; list each once")
    if entries:
        feature_config = replace(feature_config, views=tuple(dict.fromkeys(entry.view for entry in entries)))
    shards = ShardReader(directory)
    shard_sizes = {}
    for shard, entry in {entry.shard: entry for entry in entries}.items():
        shard_sizes[shard] = get_shard_size(directory / shard)
        # A different shard can have the same size, so one checksum per shard is verified too.
        if entry.offset and entry.shard_bytes == shard_sizes[shard] and not shards.verify_shard([entry]):
            raise build_checksum_error(directory / shard)
    # `_complete_entry` computes a missing fingerprint from the features, whatever the metadata states.
    has_fingerprints = all(entry.fingerprint is not None for entry in entries)
    # Byte offsets are valid only in an unmodified shard. The arrays of any other shard are read by key.
    entries = [
        entry
        if entry.shard_bytes == shard_sizes[entry.shard] and entry.offset
        else _complete_entry(entry, shards, feature_config)
        for entry in entries
    ]
    return replace(
        store, feature_config=feature_config, origin=store.origin if has_fingerprints else "features", entries=entries
    )


def _read_column(table: pa.Table, field: Field[Any]) -> Iterator[Any]:
    """Return the values of an `IndexEntry` field. Equal values share one object, which saves a third of the memory."""
    codes, unique_values = factorize_column(
        get_column_or_nulls(table, field.name).cast(INDEX_SCHEMA.field(field.name).type)
    )
    values = [field.default if value is None else value for value in unique_values.to_pylist()]
    return map(values.__getitem__, codes)


def _complete_entry(entry: IndexEntry, shards: ShardReader, feature_config: FeatureConfig) -> IndexEntry:
    """Return `entry` without byte offsets, and with its shape and missing fields computed from its array."""
    features = shards.read_array(entry, entry.key)
    channels, frames, bands = features.shape
    return replace(
        entry,
        channels=channels,
        frames=frames,
        bands=bands,
        checksum=entry.checksum and hash_array(features),
        offset=None,
        power_offset=None,
        acoustic_offset=None,
        end_s=entry.end_s or entry.start_s + frames / feature_config.get_frame_rate(entry.view),
        fingerprint=hash_array(features) if entry.fingerprint is None else entry.fingerprint,
    )


def write_index(
    directory: Path,
    feature_config: FeatureConfig,
    origin: Origin,
    entries: list[IndexEntry],
    mixed_in: MixedInAudio | None = None,
) -> pa.Table:
    """Write and return the index, which completes the store in `directory`. Delete the shards that no entry uses."""
    from pyarrow import parquet

    settings = {
        "format": STORE_FORMAT,
        "chain": serialize_settings(feature_config),
        "origin": origin,
        **(mixed_in or MixedInAudio()).to_metadata(),
    }
    columns = {name: [getattr(entry, name) for entry in entries] for name in INDEX_SCHEMA.names}
    index = pa.table(columns, INDEX_SCHEMA.with_metadata({"asctool": json.dumps(settings)}))
    with write_atomically(directory / INDEX_FILE_NAME) as temporary_path, temporary_path.open("wb") as file:
        parquet.write_table(index, file)
    for unused_shard in {path.name for path in directory.glob(SHARD_PATTERN)}.difference(columns["shard"]):
        (directory / unused_shard).unlink()
    return index
