"""Reader for prediction tables in any supported format, including tables from other tools."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from asctool.errors import AsctoolError
from asctool.files.parts import find_complete_partitions
from asctool.files.sources import PathLike
from asctool.files.tables.batch_parser import BatchParser
from asctool.files.tables.header import TableHeader
from asctool.files.tables.raw_reader import Block, RawTableReader

_TABLE_EXTENSIONS = (".parquet", ".tsv", ".csv", ".txt", ".jsonl")

type TableLike = PathLike | pa.Table


class _EmptyTableError(AsctoolError):
    """A table has no rows."""


class _InMemoryReader(RawTableReader):
    """A `RawTableReader` for an Arrow table."""

    name = "the table"

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def iter_blocks(self, *_: object, **__: object) -> Iterator[Block]:
        yield partial(self._add_row_numbers, 1, lambda: [self._table])


class TableReader:
    """Reads a prediction table with standard column names and types, and sorted `classes`, any number of times."""

    def __init__(self, source: TableLike, allow_matches: bool = False) -> None:
        """With `allow_matches`, the output of `search` is accepted too."""
        self.raw_reader = _InMemoryReader(source) if isinstance(source, pa.Table) else RawTableReader(source)
        self.name = self.raw_reader.name
        if (head := self.raw_reader.read_head()) is None:
            raise build_empty_table_error(self.name)
        header = TableHeader(self.raw_reader, head)
        self._parser = BatchParser(self.raw_reader, header)
        self.classes = header.classes
        self.column_names = header.column_names
        """The standard names of the table's registered columns, without the per-class columns."""
        self.has_matches = header.has_matches
        """Whether the table is an output of `search`."""
        if self.has_matches and not allow_matches:
            raise AsctoolError(
                f"{self.name}: contains search results, which have no classes; play them with `asctool report --review`"
            )

    def has_column(self, name: str) -> bool:
        """Return whether `name` is in `column_names`."""
        return name in self.column_names

    def iter_blocks(self, columns: Collection[str] | None = None) -> Iterator[Block]:
        """Yield functions that each read a block of rows, and that may run in parallel.

        With `columns`, only those and the probabilities are read, and repetitive text stays dictionary-encoded, because
        decoding it for each row takes longer than pooling.
        """
        return self._parser.iter_blocks(columns)


def build_empty_table_error(table_name: str) -> AsctoolError:
    """Return the error for a table without rows."""
    return _EmptyTableError(f"{table_name}: has no rows; check the command that wrote it")


def _open_directory(directory: PathLike, allow_matches: bool) -> list[TableReader]:
    """Return a reader for each partition of a job array in `directory`, or else for each of its table files."""
    readers = []
    for partition in find_complete_partitions(Path(directory), ".*"):
        with suppress(_EmptyTableError):  # A job array that has more jobs than files writes partitions without rows.
            readers.append(TableReader(partition, allow_matches))
    files = [
        file
        for file in sorted(Path(directory).glob("[!.~]*"))
        if file.suffix.lower() in _TABLE_EXTENSIONS and not file.name.upper().startswith(("LICEN", "README", "NOTICE"))
    ]
    if not (readers or files) or (Path(directory) / "index.parquet").exists():
        raise AsctoolError(f"{directory}: contains no prediction tables; pass the output of `asctool predict`")
    return readers or [TableReader(file, allow_matches) for file in files]


def open_tables(sources: Sequence[TableLike], allow_matches: bool = False) -> list[TableReader]:
    """Return a reader for each Arrow table, each file, and each table file of a directory in `sources`."""
    readers = []
    for source in sources:
        if not isinstance(source, pa.Table) and os.path.isdir(source):
            readers += _open_directory(source, allow_matches)
        else:
            readers.append(TableReader(source, allow_matches))
    return readers


def to_table_list(tables: TableLike | Sequence[TableLike]) -> list[TableLike]:
    """Return `tables` as a list, wrapping a single table."""
    return list(tables) if isinstance(tables, list | tuple) else [tables]
