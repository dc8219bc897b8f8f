"""The input of an aggregation: one table in memory, or saved tables that are read in batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import get_column_or_nulls, list_unique_values, to_bool_array, to_float_array
from asctool.errors import AsctoolError, format_truncated_list
from asctool.execution.table_scan import concatenate_tables, read_table, scan_table
from asctool.files.class_map import ClassMap
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.reader import TableReader
from asctool.files.tables.schema import (
    DROPPED_CLASS,
    DROPPED_COLUMN,
    align_class_columns,
    append_dropped_class,
    get_classes,
    get_probabilities,
)
from asctool.postprocessing.class_mapping import map_table
from asctool.postprocessing.groups import group_rows

_ROW_KEYS = ("file", "fold", "model", "variant", "start_s", "end_s")
_VALUE_TOLERANCE = 1e-4  # rounding depends on the device, and on the files that were predicted together


type VariantsByModel = dict[str | None, list[str | None]]


class WindowTable(ABC):
    """Prediction rows that can be read repeatedly."""

    name: str
    classes: list[str]
    column_names: list[str]
    """It may omit the per-class columns."""

    @abstractmethod
    def scan[Result](self, function: Callable[[pa.Table], Result], columns: Collection[str]) -> Iterator[Result]:
        """Yield `function(batch)` for each batch. A batch has `columns`, and the probabilities or else `label`."""

    @abstractmethod
    def read_all(self) -> pa.Table:
        """Read all rows and columns."""

    @cached_property
    def variants_by_model(self) -> VariantsByModel:
        """The models of the table, each with its sorted variants."""
        return group_variants(chain.from_iterable(self.scan(list_model_variants, ("file", "model", "variant"))))


def list_model_variants(batch: pa.Table) -> list[tuple[str | None, str | None]]:
    """Return the distinct pairs of `model` and `variant` in `batch`."""
    first_rows = group_rows(batch, ("model", "variant"))[1]
    return list(zip(*(get_column_or_nulls(batch, name).take(first_rows).to_pylist() for name in ("model", "variant"))))


def group_variants(pairs: Iterable[tuple[str | None, str | None]]) -> VariantsByModel:
    """Group the `pairs` of `list_model_variants` by model."""
    variants_by_model: dict[str | None, set[str | None]] = {}
    for model, variant in pairs:
        variants_by_model.setdefault(model, set()).add(variant)
    return {model: sorted(variants, key=str) for model, variants in variants_by_model.items()}


class WindowsInMemory(WindowTable):
    """A `WindowTable` for an Arrow table with standard column names and types."""

    def __init__(self, table: pa.Table, name: str = "the predictions", classes: list[str] | None = None) -> None:
        """`classes` is needed only if `table` has no probabilities."""
        self.name = name
        self.classes = classes or get_classes(table)
        self.column_names = table.column_names
        self._table = table

    def scan[Result](self, function: Callable[[pa.Table], Result], columns: Collection[str]) -> Iterator[Result]:
        """Yield `function(table)`, with the whole table as one batch."""
        yield function(self._table)

    def read_all(self) -> pa.Table:
        """Return the table."""
        return self._table


class SavedWindows(WindowTable):
    """A `WindowTable` that concatenates the tables of several readers. Classes are spelled as in the first table."""

    def __init__(self, readers: Sequence[TableReader]) -> None:
        self._readers = readers
        self.name = format_truncated_list(reader.name for reader in readers)
        self.column_names = list(dict.fromkeys(name for reader in readers for name in reader.column_names))
        self.classes = readers[0].classes or sorted(
            set(chain.from_iterable(self.scan(lambda batch: list_unique_values(batch["label"]), ["file"])))
        )
        if not self.classes:
            raise AsctoolError(f"{readers[0].name}: has no rows with a label; check the command that wrote it")

    def scan[Result](self, function: Callable[[pa.Table], Result], columns: Collection[str]) -> Iterator[Result]:
        """Yield `function(batch)` for each batch of each table."""

        def scan_reader(reader: TableReader) -> Iterator[Result]:
            reader_columns = columns if reader.classes else [*columns, "label"]
            return scan_table(reader, lambda batch: function(self._align_classes(batch, reader)), reader_columns)

        return chain.from_iterable(map(scan_reader, self._readers))

    def read_all(self) -> pa.Table:
        """Read and concatenate the tables."""
        tables = [self._align_classes(read_table(reader), reader) for reader in self._readers]
        return concatenate_tables(tables, self.name)

    def _align_classes(self, table: pa.Table, reader: TableReader) -> pa.Table:
        return align_class_columns(table, reader.name, self._readers[0].classes, self._readers[0].name)


class MappedWindows(WindowTable):
    """A `WindowTable` that applies a class map to each batch of `source`."""

    def __init__(self, source: SavedWindows, class_map: ClassMap) -> None:
        if PeriodTable.matches(source.column_names):
            raise AsctoolError(
                f"{source.name}: contains periods, whose uncertain time --class-map cannot recompute; "
                "pass the output of `predict --windows`"
            )
        class_map.validate_classes(list_pooled_classes(source), source.name)
        classes = class_map.map_classes(list_pooled_classes(source))
        self._source = source
        self._map_table = partial(map_table, class_map=class_map, label_classes=source.classes)
        self.name = source.name
        self.classes = [name for name in classes if name != DROPPED_CLASS]
        self.column_names = list(dict.fromkeys(source.column_names + [DROPPED_COLUMN] * (DROPPED_CLASS in classes)))

    def scan[Result](self, function: Callable[[pa.Table], Result], columns: Collection[str]) -> Iterator[Result]:
        """Yield `function(batch)` for each mapped batch."""
        return self._source.scan(lambda batch: function(self._map_table(batch)), columns)

    def read_all(self) -> pa.Table:
        """Read and map all rows."""
        return self._map_table(self._source.read_all())


def list_pooled_classes(windows: WindowTable) -> list[str]:
    """Return the classes whose probabilities are pooled. They include `DROPPED_CLASS` if a class map dropped any."""
    return append_dropped_class(windows.classes, windows.column_names)


def drop_repeated_rows(windows: WindowTable) -> WindowsInMemory:
    """Return `windows` without the rows that have the same file, model, time and values as an earlier row.

    Without `audio_id` or `level_db`, equal rows could be of other audio with the same name, so they are retained.
    """
    table = windows.read_all()
    # Rows with an ID come first, so that they are the ones to be retained.
    table = table.take(np.argsort(to_bool_array(get_column_or_nulls(table, "audio_id").is_null()), kind="stable"))
    groups, first_rows = group_rows(table, _ROW_KEYS)
    earlier_rows = first_rows[groups.ids]
    level_db = to_float_array(get_column_or_nulls(table, "level_db", pa.float64()))
    values = np.column_stack([level_db, get_probabilities(table, get_classes(table))])
    is_repeated = np.isclose(values, values[earlier_rows], 0, _VALUE_TOLERANCE, equal_nan=True).all(axis=1)
    is_repeated &= earlier_rows != np.arange(len(table))
    is_repeated &= bool({"audio_id", "level_db"} & {*windows.column_names})
    for name in "audio_id", "start_time":  # a null is compatible with every value
        column = get_column_or_nulls(table, name)
        is_repeated &= ~to_bool_array(pc.not_equal(column, column.take(earlier_rows)))
    distinct_windows = WindowsInMemory(table.filter(~is_repeated), windows.name, windows.classes)
    distinct_windows.column_names = windows.column_names
    distinct_windows.variants_by_model = windows.variants_by_model
    return distinct_windows
