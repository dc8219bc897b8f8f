"""Streams the embeddings of a store. Unlike `open_store`, this creates no Python object per row of the index."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import FloatArray, IntArray
from asctool.arrow_utils import Column, factorize_column, get_column_or_nulls, list_unique_values, to_bool_array
from asctool.errors import AsctoolError
from asctool.features.stretch import SILENT_FINGERPRINT, hash_array
from asctool.features.views.embeddings.view import EMBEDDING_PREFIX
from asctool.files.sources import PathLike
from asctool.files.store.index import (
    Store,
    build_checksum_error,
    build_entries,
    find_index_paths,
    get_shard_size,
    is_store,
    merge_partitions,
    open_index_file,
    read_store_settings,
    require_index_values,
)
from asctool.files.store.shards import INDEX_SCHEMA, IndexEntry

_INDEX_BATCH_ROW_COUNT = 1 << 15
_BLOCK_BYTES = 1 << 19  # A block of vectors stays in the L2 cache while it is processed.
_LOCATION_COLUMNS = ("shard", "view", "variant", "fingerprint", "offset", "shard_bytes", "bands", "checksum")
_LOCATION_DTYPE = np.dtype([(name, np.int64) for name in ("row", "shard", "offset", "checksum")])
_DEFAULT_ENTRY = IndexEntry("")


@dataclass(frozen=True)
class IndexScanner:
    """Reads selected columns of the index of the store `directory`. Rows are numbered across its partitions."""

    directory: Path
    index_paths: list[Path]

    def iter_batches(self, names: Sequence[str]) -> Iterator[tuple[Path, int, pa.Table]]:
        """Yield the index file, the first row's number and the columns `names` of each batch of rows.

        As in `IndexEntry`, missing columns and values have their defaults.
        """
        start_row = 0
        for index_path in self.index_paths:
            with open_index_file(index_path) as index_file:
                stored_names = [name for name in names if name in index_file.schema_arrow.names]
                for batch in index_file.iter_batches(_INDEX_BATCH_ROW_COUNT, columns=stored_names, use_threads=False):
                    rows = pa.Table.from_batches([batch])
                    require_index_values(index_path, rows, [name for name in names if name in ("file", "shard", "key")])
                    yield index_path, start_row, pa.table({name: _complete_column(rows, name) for name in names})
                    start_row += len(batch)

    def read_rows(self, row_numbers: IntArray, names: Sequence[str]) -> pa.Table:
        """Return the columns `names` of the rows `row_numbers`, which must be sorted and not empty."""
        selections = []
        for _, start_row, rows in self.iter_batches(names):
            start, stop = np.searchsorted(row_numbers, [start_row, start_row + len(rows)])
            selections.append(rows.take(row_numbers[start:stop] - start_row))
            if stop == len(row_numbers):
                break
        return pa.concat_tables(selections)


def _complete_column(rows: pa.Table, name: str) -> Column:
    column = get_column_or_nulls(rows, name).cast(INDEX_SCHEMA.field(name).type)
    return column.fill_null(getattr(_DEFAULT_ENTRY, name)) if column.null_count else column


@dataclass(frozen=True)
class EmbeddingStore:
    """One embedding view of a store."""

    settings: Store
    """The store without its entries. Its only view is the embedding."""
    index: IndexScanner

    @classmethod
    def open(cls, path: PathLike, requested_view: str | None) -> Self:
        """Open the view `requested_view` of the store at `path` or, if that is None, its only embedding."""
        directory = Path(path)
        if directory.exists() and not is_store(directory):
            raise _build_no_embeddings_error(directory, str(directory))
        index = IndexScanner(directory, find_index_paths(directory))
        store = merge_partitions(
            {index_path: read_store_settings(index_path, directory) for index_path in index.index_paths}
        )
        views = dict.fromkeys(view for *_, rows in index.iter_batches(["view"]) for view in list_unique_values(rows[0]))
        if not (embedding_views := tuple(view for view in views if view.startswith(EMBEDDING_PREFIX))):
            raise _build_no_embeddings_error(directory, _find_audio_path(index) if store.origin == "audio" else None)
        store = replace(store, feature_config=replace(store.feature_config, views=embedding_views))
        view = store.select_view(requested_view)
        return cls(replace(store, feature_config=store.feature_config.select_view(view)), index)

    @property
    def view(self) -> str:
        """The name of the embedding view."""
        return self.settings.feature_config.views[0]

    def locate_vectors(self, vector_length: int) -> VectorReader:
        """Return a reader of the vectors, of `vector_length` values, of all stretches that are not silent.

        Augmented copies are omitted.
        """
        shard_codes: dict[str, int] = {}
        shard_sizes: list[int] = []
        batches = []
        for index_path, start_row, rows in self.index.iter_batches(_LOCATION_COLUMNS):
            is_selected = to_bool_array(pc.equal(rows["view"], self.view))
            is_selected &= to_bool_array(pc.equal(rows["variant"], _DEFAULT_ENTRY.variant))
            is_selected &= ~to_bool_array(pc.equal(rows["fingerprint"], SILENT_FINGERPRINT))
            rows = rows.filter(is_selected)
            codes, names = factorize_column(rows["shard"])
            shards = [str(index_path.parent.relative_to(self.index.directory) / name) for name in names.to_pylist()]
            for shard in shards:
                if shard not in shard_codes:
                    shard_codes[shard] = len(shard_sizes)
                    shard_sizes.append(get_shard_size(self.index.directory / shard))
            locations = np.empty(len(rows), _LOCATION_DTYPE)
            locations["row"] = start_row + np.flatnonzero(is_selected)
            locations["shard"] = np.array([shard_codes[shard] for shard in shards], np.int64)[codes]
            locations["checksum"] = _read_integers(rows, "checksum")
            # Byte offsets are valid only in an unmodified shard.
            has_offset = _read_integers(rows, "shard_bytes") == np.array(shard_sizes)[locations["shard"]]
            has_offset &= _read_integers(rows, "bands") == vector_length
            locations["offset"] = np.where(has_offset, _read_integers(rows, "offset"), 0)
            batches.append(locations)
        locations = np.concatenate(batches)
        keyed_rows = locations["row"][locations["offset"] == 0]
        return VectorReader(
            self.settings,
            vector_length,
            locations[np.argsort(locations["shard"], kind="stable")],
            list(shard_codes),
            keyed_rows,
            self.index.read_rows(keyed_rows, ["file", "key"]).combine_chunks() if len(keyed_rows) else None,
        )

    def read_entries(self, row_numbers: IntArray) -> list[IndexEntry]:
        """Return the entries of the sorted `row_numbers`, with only the fields that identify and locate their audio."""
        names = ["file", "path", "audio_id", "channel", "start_time", "start_s", "end_s", "fingerprint"]
        return [
            replace(entry, end_s=entry.end_s or entry.start_s + self.settings.feature_config.stretch_s)
            for entry in build_entries(self.index.read_rows(row_numbers, names))
        ]


def _read_integers(rows: pa.Table, name: str) -> IntArray:
    return np.asarray(rows[name].fill_null(0).to_numpy())


def _find_audio_path(index: IndexScanner) -> str | None:
    """Return the longest path that contains all files of a store, or None if it is unknown or no longer exists."""
    # The first and the last path in sort order determine the common prefix of all paths.
    batches = index.iter_batches(["path"])
    limits: list[str] = [path for *_, rows in batches for path in pc.min_max(rows[0]).as_py().values()]
    if not limits or not all(path and os.path.exists(path) for path in limits):
        return None
    return os.path.commonpath([os.path.abspath(path) for path in limits])


def _build_no_embeddings_error(directory: Path, audio_path: str | None) -> AsctoolError:
    """Return the error for a `directory` without embeddings, with the command that extracts them from `audio_path`."""
    command = "asctool", "extract", audio_path or "AUDIO", "--embedding", "builtin", "--stretch", "5", "-o"
    output_path = f"{directory}-embeddings" if directory.name else "embeddings"
    return AsctoolError(
        f"{directory}: contains no embeddings; search the output of `{shlex.join([*command, output_path])}`"
    )


@dataclass(frozen=True)
class VectorReader:
    """Reads the embedding vectors at `locations`."""

    store: Store
    vector_length: int
    locations: np.ndarray
    """For each vector, grouped by shard: its `row` in the index, its `shard` as an index into `shards`, its byte
    `offset` and its `checksum`. The last two are 0 if they are unknown."""
    shards: list[str]
    keyed_rows: IntArray
    """The sorted numbers of the rows without an offset."""
    keys: pa.Table | None
    """The `file` and the `key` of each of `keyed_rows`."""

    def __len__(self) -> int:
        return len(self.locations)

    def sample(self, max_count: int) -> Self:
        """Return a reader of a pseudo-random subset.

        The vectors with the smallest checksums are selected, so the subset does not depend on the order of the rows.
        """
        if len(self) <= max_count:
            return self
        checksums = self.locations["checksum"]
        ranks = np.where(checksums, checksums, np.random.default_rng(0).integers(1 << 63, size=len(self)))
        return replace(self, locations=self.locations[np.sort(np.argpartition(ranks, max_count)[:max_count])])

    def iter_blocks(self) -> Iterator[FloatArray]:
        """Yield the vectors in the order of `locations`, as writable float32 blocks of shape (vectors, values)."""
        block_length = max(1, _BLOCK_BYTES // (4 * self.vector_length))
        shard_starts = np.flatnonzero(np.diff(self.locations["shard"], prepend=-1)).tolist()
        for shard_start, shard_stop in pairwise([*shard_starts, len(self)]):
            shard_locations = self.locations[shard_start:shard_stop]
            entry = IndexEntry("", self.shards[shard_locations["shard"][0]])
            has_offsets = shard_locations["offset"].all()
            for start in range(0, len(shard_locations), block_length):
                locations = shard_locations[start : start + block_length]
                if not has_offsets:
                    yield np.stack([self._read_vector(entry, location) for location in locations])
                    continue
                vectors = self.store.shards.read_blocks(entry, locations["offset"].tolist(), self.vector_length)
                # A different shard can have the same size, so one checksum per block is verified too.
                if (checksum := locations["checksum"][-1]) and checksum != hash_array(vectors[-1]):
                    raise build_checksum_error(self.store.path / entry.shard)
                yield vectors

    def _read_vector(self, shard_entry: IndexEntry, location: np.void) -> FloatArray:
        """Read one vector from the shard of `shard_entry`, by its key unless it has an offset."""
        if location["offset"] or self.keys is None:
            return self.store.shards.read_blocks(shard_entry, [int(location["offset"])], self.vector_length).ravel()
        file, key = (column[int(np.searchsorted(self.keyed_rows, location["row"]))].as_py() for column in self.keys)
        vector = self.store.shards.read_array(replace(shard_entry, file=file), key).ravel()
        if len(vector) != self.vector_length:
            raise AsctoolError(
                f"{self.store.path}: the embedding of {file} has {len(vector)} values, but "
                f"{self.store.feature_config.views[0]} has {self.vector_length}; create the store again"
            )
        return vector
