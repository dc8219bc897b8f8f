"""The journal: an SQLite database of completed chunks, from which an interrupted command resumes."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from asctool.errors import AsctoolError, format_count, format_truncated_list
from asctool.files.audio.metadata import FileMetadata
from asctool.files.sources import Source, escape_path
from asctool.files.staging import STAGING_DIRECTORY_NAME
from asctool.outputs.cache_key import compute_sampled_digest

_FILE_NAME = "progress.sqlite"
_COMMIT_INTERVAL_S = 1.0
_METADATA = "coalesce(metadata, json_object('start_time', start_time))"  # Formats 1 and 2 have only `start_time`.
_ADDED_COLUMN_DEFAULTS = {
    "version": 1,
    "digest": "NULL",
    "folder_inode": "NULL",
    "noted_ns": "NULL",
    "metadata": "NULL",
}
"""The columns that a journal of format 1 lacks. `folder_inode` and `noted_ns` have values only in format 2."""
_REMEDY_BY_SQLITE_ERROR = {
    "SQLITE_FULL": "free some disk space and run the command again",
}
_DEFAULT_REMEDY = "check the disk and its free space and run the command again, or start from scratch with --force"


@dataclass(frozen=True)
class ChunkRecord:
    """A completed chunk of a file. The command that wrote `payload` can read every `version` of its format."""

    chunk_index: int
    is_last: bool
    warning: str | None
    metadata: FileMetadata
    payload: bytes
    version: int


@dataclass(frozen=True)
class JournalEntry:
    """An input file that has results in the output, as it was at the time of the computation."""

    name: str
    path: str
    size: int
    mtime_ns: int
    digest: str | None
    """The result of `compute_sampled_digest`. It is None in a journal of format 1."""
    metadata: FileMetadata


class Journal:
    """The SQLite table `pieces`, with one row per completed chunk. Its table and column names are a stored format."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._last_commit_time = time.monotonic()
        database.execute("PRAGMA locking_mode = EXCLUSIVE")  # Keeps the page cache valid between commits.
        database.execute("PRAGMA journal_mode = TRUNCATE")
        database.execute("BEGIN EXCLUSIVE")
        database.execute(
            "CREATE TABLE IF NOT EXISTS pieces (file, number, path, size, mtime_ns, last, problem, start_time, payload,"
            " PRIMARY KEY (file, number))"
        )
        existing_columns = {name for (name,) in database.execute("SELECT name FROM pragma_table_info('pieces')")}
        for name, default in _ADDED_COLUMN_DEFAULTS.items():
            if name not in existing_columns:
                database.execute(f"ALTER TABLE pieces ADD COLUMN {name} DEFAULT {default}")
        # This set avoids one query per new file.
        self._file_names = {name for (name,) in database.execute("SELECT file FROM pieces")}
        self._replacements: dict[str, list[ChunkRecord]] = {}  # The new chunks of each outdated file.

    def list_entries(self) -> list[JournalEntry]:
        """Return one entry per file."""
        query = f"SELECT file, path, size, mtime_ns, digest, {_METADATA} FROM pieces GROUP BY file"
        return [
            JournalEntry(name, path, size, mtime_ns, digest, FileMetadata.from_json(metadata))
            for name, path, size, mtime_ns, digest, metadata in self._database.execute(query)
        ]

    def get_records(self, source: Source) -> list[ChunkRecord]:
        """Return the completed chunks of `source`, in order, including outdated ones."""
        if source.name not in self._file_names:
            return []
        query = f"SELECT number, last, problem, {_METADATA}, payload, version FROM pieces WHERE file = ? ORDER BY 1"
        return [
            ChunkRecord(index, is_last, warning, FileMetadata.from_json(metadata), payload, version)
            for index, is_last, warning, metadata, payload, version in self._database.execute(query, (source.name,))
        ]

    def get_reusable_records(self, source: Source) -> list[ChunkRecord]:
        """Return the completed chunks of `source`, unless they are outdated."""
        return [] if source.name in self._replacements else self.get_records(source)

    def mark_outdated(self, names: Iterable[str]) -> None:
        """Replace the chunks of each of the files `names` as soon as `add` has received all of its new chunks."""
        self._replacements.update((name, []) for name in names)

    def finish(self, output: Path) -> None:
        """Commit before `output` is written. Raise if it would lose the results of an outdated file."""
        self.commit()
        if names := list(self._replacements):
            raise AsctoolError(
                f"{output}: was not updated, because {format_count(len(names), 'changed file')} could not be read "
                f"completely ({format_truncated_list(names)}); repair or remove each file, or replace its results "
                "with --prune"
            )

    def add(self, source: Source, record: ChunkRecord) -> None:
        """Insert or replace a chunk of `source`. The journal is committed at most once per second."""
        records = self._replacements.get(source.name, [])
        records.append(record)
        if source.name in self._replacements:
            if not record.is_last or len(records) <= record.chunk_index:
                return
            del self._replacements[source.name]
            self.delete([source.name])
        self._file_names.add(source.name)
        file_values = source.name, escape_path(source.path), source.size, source.mtime_ns, read_sampled_digest(source)
        self._database.executemany(
            "INSERT OR REPLACE INTO pieces (file, path, size, mtime_ns, digest, number, last, problem, metadata,"
            " payload, version) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    *file_values,
                    chunk.chunk_index,
                    chunk.is_last,
                    chunk.warning,
                    chunk.metadata.to_json(),
                    chunk.payload,
                    chunk.version,
                )
                for chunk in records
            ],
        )
        if time.monotonic() - self._last_commit_time > _COMMIT_INTERVAL_S:
            self.commit()

    def delete(self, names: Iterable[str]) -> None:
        """Delete all chunks of the files `names`."""
        self._database.executemany("DELETE FROM pieces WHERE file = ?", [(name,) for name in names])

    def update(self, entry_by_old_name: Mapping[str, JournalEntry]) -> None:
        """Update the name, path, modification time and digest of files that were moved, renamed or touched."""
        # A temporary prefix prevents key collisions when two files swap their names.
        self._database.executemany(
            "UPDATE pieces SET file = char(1) || file WHERE file = ?", [(name,) for name in entry_by_old_name]
        )
        for old_name, entry in entry_by_old_name.items():
            self._file_names.add(entry.name)
            self._database.execute(
                "UPDATE pieces SET file = ?, path = ?, mtime_ns = ?, digest = ? WHERE file = char(1) || ?",
                (entry.name, entry.path, entry.mtime_ns, entry.digest, old_name),
            )

    def commit(self) -> None:
        """Write the pending changes to disk."""
        self._database.commit()
        self._last_commit_time = time.monotonic()


def read_sampled_digest(source: Source) -> str | None:
    """Return the sampled digest of `source`, or None if its drive has been removed since the file was read."""
    try:
        return compute_sampled_digest(source.path)
    except OSError:
        return None


def has_journal(directory: Path) -> bool:
    """Return whether the metadata directory `directory` contains a journal."""
    return (directory / _FILE_NAME).is_file()


def has_completed_chunks(directory: Path) -> bool:
    """Return whether the metadata directory `directory` contains a journal that is not empty."""
    if not has_journal(directory):
        return False
    with _connect(directory) as database:  # `Journal` would add columns to the journal of an earlier release.
        has_table = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'pieces'").fetchone()
        return bool(has_table and database.execute("SELECT 1 FROM pieces").fetchone())


@contextmanager
def open_journal(directory: Path) -> Iterator[Journal]:
    """Open or create the journal in `directory`. It is committed on exit, also after an exception."""
    with _connect(directory) as database:
        journal = Journal(database)
        try:
            yield journal
        finally:
            journal.commit()


@contextmanager
def _connect(directory: Path) -> Iterator[sqlite3.Connection]:
    """Connect to the journal in `directory`, and convert SQLite's errors to AsctoolError."""
    path = directory / _FILE_NAME
    try:
        # The caller has locked the output, and SQLite's own locks fail on some network shares.
        with closing(sqlite3.connect(f"file:{quote(os.fsencode(path))}?nolock=1", uri=True)) as database:
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB") and STAGING_DIRECTORY_NAME in path.parts:
            path.unlink()  # Otherwise, the next run with --force would try to resume from it.
        remedy = _REMEDY_BY_SQLITE_ERROR.get(error.sqlite_errorname, _DEFAULT_REMEDY)
        raise AsctoolError(f"{path}: {error}; {remedy}") from None
