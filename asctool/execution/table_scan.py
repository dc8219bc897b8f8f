"""Parallel reading of prediction tables."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain

import pyarrow as pa

from asctool.errors import AsctoolError
from asctool.execution.executor import map_in_parallel
from asctool.files.tables.reader import TableReader, build_empty_table_error


def scan_table[Result](
    reader: TableReader, function: Callable[[pa.Table], Result], columns: Collection[str] | None = None
) -> Iterator[Result]:
    """Yield `function(batch)` for each batch, in order. With `columns`, read only those and the probabilities."""
    return chain.from_iterable(map_in_parallel(lambda block: list(map(function, block())), reader.iter_blocks(columns)))


def read_table(reader: TableReader, excluded_columns: Collection[str] = ()) -> pa.Table:
    """Read all rows of `reader`, without `excluded_columns`."""

    def drop_excluded(batch: pa.Table) -> pa.Table:
        return batch.drop_columns([name for name in excluded_columns if name in batch.column_names])

    if not (batches := list(scan_table(reader, drop_excluded))):
        raise build_empty_table_error(reader.name)
    return pa.concat_tables(batches)


def concatenate_tables(tables: Iterable[pa.Table], name: str) -> pa.Table:
    """Concatenate `tables`, filling missing columns with nulls. `name` identifies them in the error message."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise AsctoolError(f"{name}: the tables' column types differ ({error}); save them in one format") from None
