"""Writes extracted chunks to the shards of a store, and keeps the journal consistent with the shards."""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

from asctool.errors import format_count, format_truncated_list, logger, require_version
from asctool.execution.file_task import ChunkResult
from asctool.features.feature_config import StretchFeatures
from asctool.files.sources import Source, escape_path
from asctool.files.store.index import INDEX_FILE_NAME, SHARD_PATTERN
from asctool.files.store.shards import IndexEntry, ShardReader, ShardWriter
from asctool.outputs.journal import ChunkRecord, Journal

# A shard is closed when it reaches any of these limits. A killed run loses at most the work of one shard.
_MAX_SHARD_BYTES = 32 << 20
_MAX_SHARD_CHUNK_COUNT = 256
_SHARD_TIMEOUT_S = 30
_RECORD_VERSION = 1


class StoreWriter:
    """Adds chunks to the store in `directory`. A chunk is recorded in `journal` only after its shard is complete."""

    def __init__(self, directory: Path, journal: Journal) -> None:
        self._directory = directory
        self._journal = journal
        entries_by_shard: dict[str, list[IndexEntry]] = {}
        for journal_entry in journal.list_entries():
            for record in journal.get_records(Source(journal_entry.name, journal_entry.path)):
                for entry in _parse_entries(record):
                    entries_by_shard.setdefault(entry.shard, []).append(entry)
        self._damaged_shards = {shard for shard, entries in entries_by_shard.items() if not self._is_intact(entries)}
        # The ID of a deleted shard is never reused, because its journal records would then refer to the new shard.
        names = [*entries_by_shard, *(path.name for path in directory.glob(SHARD_PATTERN))]
        self._last_shard_id = max((int(match[0]) for name in names if (match := re.search(r"\d+", name))), default=0)

    def _is_intact(self, entries: list[IndexEntry]) -> bool:
        """Return whether a shard matches the checksums of its `entries`.

        If the shard is older than the index, only the last entry is verified, so that adding to a store stays fast.
        """
        shard = self._directory / entries[0].shard
        index = self._directory / INDEX_FILE_NAME
        is_older = shard.exists() and index.exists() and shard.stat().st_mtime_ns <= index.stat().st_mtime_ns
        return ShardReader(self._directory).verify_shard(entries[-1:] if is_older else entries)

    def get_records(self, source: Source) -> list[ChunkRecord]:
        """Return the completed chunks of `source`, except outdated ones and those in a damaged shard."""
        return [
            record
            for record in self._journal.get_reusable_records(source)
            if not self._damaged_shards
            or self._damaged_shards.isdisjoint(entry.shard for entry in _parse_entries(record))
        ]

    def filter_recoverable(self, retained_sources: list[Source]) -> list[Source]:
        """Return the `retained_sources` whose features are intact, and delete the others from the journal."""
        damaged_names = [
            source.name
            for source in retained_sources
            if len(self.get_records(source)) < len(self._journal.get_records(source))
        ]
        if damaged_names:
            logger.warning(
                f"{self._directory}: a damaged shard contained {format_count(len(damaged_names), 'file')} that this "
                f"command does not include ({format_truncated_list(damaged_names)}); extract them again."
            )
            self._journal.delete(damaged_names)
        return [source for source in retained_sources if self._journal.get_records(source)]

    def write(self, chunks: Iterator[ChunkResult[StretchFeatures]]) -> list[IndexEntry]:
        """Write the new `chunks`. Return the entries of all chunks, including cached ones, sorted by file and time."""
        entries: list[IndexEntry] = []
        while shard_entries := self._fill_shard(chunks):
            entries += shard_entries
        return sorted(entries, key=lambda entry: (entry.file, entry.start_s))

    def _fill_shard(self, chunks: Iterator[ChunkResult[StretchFeatures]]) -> list[IndexEntry]:
        """Consume `chunks` until one shard is full, and return the entries of the consumed chunks."""
        entries: list[IndexEntry] = []
        written: list[tuple[ChunkResult[StretchFeatures], list[IndexEntry]]] = []
        deadline = time.monotonic() + _SHARD_TIMEOUT_S
        self._last_shard_id += 1
        with ShardWriter(self._directory, self._last_shard_id) as shard:
            for chunk in chunks:
                file_fields = {
                    "file": chunk.source.name,
                    "path": escape_path(chunk.source.path),
                    **chunk.metadata.to_index_fields(),
                }
                if chunk.cached_record:
                    entries += _parse_entries(chunk.cached_record, **file_fields)
                elif not chunk.has_failed:
                    clip = IndexEntry(**file_fields)
                    written.append((chunk, [entry for stretch in chunk.results for entry in shard.add(clip, stretch)]))
                    chunk.results = []
                    is_full = shard.bytes_written > _MAX_SHARD_BYTES or len(written) >= _MAX_SHARD_CHUNK_COUNT
                    if shard.bytes_written and (is_full or time.monotonic() > deadline):
                        break
        for chunk, chunk_entries in written:
            chunk_entries = shard.attach_shard_size(chunk_entries)
            payload = json.dumps([entry.to_dict() for entry in chunk_entries]).encode()
            self._journal.add(chunk.source, chunk.to_record(payload, _RECORD_VERSION))
            entries += chunk_entries
        self._journal.commit()
        return entries


def _parse_entries(record: ChunkRecord, **overrides: object) -> list[IndexEntry]:
    """Return the index entries in the payload of `record`, with the fields in `overrides` replaced."""
    require_version("the store's journal", record.version, _RECORD_VERSION)
    return [IndexEntry(**row | overrides) for row in json.loads(record.payload)]
