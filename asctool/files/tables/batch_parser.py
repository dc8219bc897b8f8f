"""Converts the batches of a prediction table to standard column names and types, and validates their values."""

from collections.abc import Collection, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import IntArray
from asctool.arrow_utils import (
    Column,
    factorize_column,
    find_run_starts,
    take_rows,
    to_bool_array,
    to_contiguous_array,
    to_float_array,
    to_nullable_array,
    to_string_array,
)
from asctool.files.names import parse_fold_number
from asctool.files.tables.cells import clean_text_cells
from asctool.files.tables.columns import LIST_SEPARATOR, get_column_spec
from asctool.files.tables.header import MAX_PROBABILITY, TableHeader
from asctool.files.tables.layout import normalize_column_name
from asctool.files.tables.levels import LEVEL_COLUMNS
from asctool.files.tables.periods import TOTAL_PREFIXES, PeriodTable
from asctool.files.tables.raw_reader import Block, RawTableReader
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN, reject_rows
from asctool.files.tables.schema import PROBABILITY_PREFIX, get_probabilities

_BOOLEANS = {"true": True, "1": True, "yes": True, "1.0": True, "false": False, "0": False, "no": False, "0.0": False}


class BatchParser:
    """Reads and parses the blocks of one table."""

    def __init__(self, raw_reader: RawTableReader, header: TableHeader) -> None:
        self._raw_reader = raw_reader
        self._header = header
        self._name = raw_reader.name

    def iter_blocks(self, columns: Collection[str] | None = None) -> Iterator[Block]:
        """See `TableReader.iter_blocks`."""
        read_all = columns is None
        headers = {
            name: header for name, header in self._header.header_by_column.items() if columns is None or name in columns
        }
        extra_headers = [
            header
            for header in self._header.extra_headers
            if read_all and not self._header.has_column(normalize_column_name(header))
        ]
        numeric = [
            *self._header.header_by_class.values(),
            *(header for name, header in headers.items() if _is_numeric(name)),
        ]
        numeric += filter(None, [self._header.file_offset_header])
        unique_columns = (*LEVEL_COLUMNS, "file") if read_all else LEVEL_COLUMNS
        repetitive = [
            header for name, header in headers.items() if name not in unique_columns and header not in numeric
        ]

        def read_block(block: Block) -> Iterator[pa.Table]:
            return filter(len, (self._normalize_batch(batch, headers, extra_headers, read_all) for batch in block()))

        for block in self._raw_reader.iter_blocks(
            None if read_all else {*headers.values(), *numeric}, numeric, repetitive
        ):
            yield partial(read_block, block)

    def _normalize_batch(
        self, batch: pa.Table, headers: dict[str, str], extra_headers: list[str], decode: bool
    ) -> pa.Table:
        """Convert `batch` to standard names and types, and drop blank rows and repeated header rows."""
        codes, files = _factorize_runs(batch[headers["file"]])
        # A table with `level` was written by asctool, so leading and trailing spaces are part of the file name.
        files = self._raw_reader.parse_text(files, trim=not self._header.has_column("level"))
        should_drop = is_blank = to_bool_array(pc.utf8_is_space(files)) | to_bool_array(files.is_null())
        if self._raw_reader.has_header:
            should_drop = is_blank | to_bool_array(pc.equal(files, headers["file"]))
        if should_drop.any():
            result_column = "similarity" if self._header.has_matches else "label"
            predictions = batch[
                self._header.header_by_class[self._header.classes[0]]
                if self._header.classes
                else headers[result_column]
            ]
            is_invalid = is_blank[codes] & to_bool_array(clean_text_cells(predictions).is_valid())
            reject_rows(batch, is_invalid, "the file name is empty", "fill it in or remove the row", origin=self._name)
            batch = batch.filter(~should_drop[codes])
            codes = codes[~should_drop[codes]]
        table = pa.table(
            {"file": _expand_codes(codes, files, decode)}
            | {
                name: self._parse_column(batch, name, header, decode)
                for name, header in headers.items()
                if name != "file"
            }
            | {name: pa.repeat(value, len(batch)) for name, value in self._header.constants.items()}
            | dict(self._read_extra_column(batch, header) for header in extra_headers)
            | {
                PROBABILITY_PREFIX + name: self._raw_reader.parse_number_column(
                    batch, self._header.header_by_class[name]
                )
                for name in self._header.classes
            }
            | {ROW_NUMBER_COLUMN: batch[ROW_NUMBER_COLUMN]}
        )
        self._validate_probabilities(table)
        if {"start_s", "end_s"} <= headers.keys():
            self._validate_starts(table)
        if self._header.file_offset_header and {"start_s", "end_s"} <= headers.keys():
            return _shift_to_file_offsets(table, self._parse_numbers(batch, "start_s", self._header.file_offset_header))
        return table

    def _read_extra_column(self, batch: pa.Table, header: str) -> tuple[str, Column]:
        """Return the name and values of an unregistered column. Only a survey's class and tag totals are parsed."""
        name = self._header.seconds_renames.get(header, header)
        is_total = PeriodTable.matches(self._header.column_names) and name.startswith(TOTAL_PREFIXES)
        return name, self._raw_reader.parse_number_column(batch, header) if is_total else batch[header]

    def _parse_column(self, batch: pa.Table, name: str, header: str, decode: bool) -> Column:
        """Parse the column `header` of `batch` according to the spec of the standard column `name`."""
        spec = get_column_spec(name)
        column = batch[header]
        if _is_numeric(name):
            return self._parse_numbers(batch, name, header)
        if name in LEVEL_COLUMNS:  # all cells differ, so factorizing would not save time
            return pc.ascii_ltrim(clean_text_cells(column), "'")  # CSV's formula escape survives conversion to TSV
        if pa.types.is_list(spec.dtype):
            is_list = pa.types.is_nested(column.type)
            lists = column if is_list else pc.split_pattern(self._raw_reader.parse_text(column), LIST_SEPARATOR)
            return lists.cast(spec.dtype)
        if spec.dtype == column.type == pa.bool_():
            return column
        codes, unique_cells = _factorize_text(column)
        if spec.dtype == pa.string() and not spec.is_keyword:
            is_repetitive = name not in ("label", "start_time", "end_time")
            return _expand_codes(codes, self._raw_reader.parse_text(unique_cells), decode or not is_repetitive)
        tokens = pc.utf8_lower(clean_text_cells(unique_cells)).to_pylist()
        if spec.is_keyword:
            return _expand_codes(codes, to_string_array(tokens), decode)
        values = [token and (parse_fold_number(token) if name == "fold" else _BOOLEANS.get(token)) for token in tokens]
        if invalid_codes := [code for code, token in enumerate(tokens) if token and values[code] is None]:
            cause = f"{header} is not {'a whole number' if name == 'fold' else 'true or false'}"
            is_invalid = np.isin(codes, invalid_codes)
            reject_rows(batch, is_invalid, cause, "correct it, or leave it empty", column, origin=self._name)
        return pa.array(values, spec.dtype).take(codes)

    def _parse_numbers(self, batch: pa.Table, name: str, header: str) -> Column:
        """Parse a numeric column as float64, even if it has an integer type: spreadsheets may save 1 as 1.0."""
        column = self._raw_reader.parse_number_column(batch, header)
        reject = partial(reject_rows, batch, values=batch[header], origin=self._name)
        if name in ("start_s", "end_s"):
            reject(np.isinf(to_float_array(column)), f"{header} is infinite", "write a finite number of seconds")
        if pa.types.is_integer(get_column_spec(name).dtype):
            values = to_float_array(column)
            reject(np.floor(values) < values, f"{header} is not a whole number", "correct it, or leave it empty")
            return to_nullable_array(values)
        return column

    def _validate_starts(self, table: pa.Table) -> None:
        """Reject rows that have an end but no start, if other rows have a start. They would count from 0 s."""
        lacks_start = np.isnan(to_float_array(table["start_s"]))
        if lacks_start.any() and not lacks_start.all():
            is_invalid = lacks_start & ~np.isnan(to_float_array(table["end_s"]))
            reject_rows(table, is_invalid, "the start is empty", "fill it in or remove the row", origin=self._name)

    def _validate_probabilities(self, table: pa.Table) -> None:
        """Reject rows whose probabilities are partly missing, all zero, or outside [0, 1]."""
        columns = [to_float_array(table[PROBABILITY_PREFIX + name]) for name in self._header.classes if len(table)]
        # Viewed as uint64, non-negative floats keep their order, and NaN and negative floats exceed 1,
        # so one pass checks both bounds.
        is_in_range = all(column.view(np.uint64).max() <= np.float64(1).view(np.uint64) for column in columns)
        if not columns or (is_in_range and any(column.all() for column in columns)):
            return
        probabilities = get_probabilities(table, self._header.classes)
        is_missing = np.isnan(probabilities)
        is_invalid = (is_missing.any(axis=1) & ~is_missing.all(axis=1)) | (probabilities.sum(axis=1) == 0)
        is_invalid |= (probabilities.min(axis=1) < 0) | (probabilities.max(axis=1) > MAX_PROBABILITY)
        remedy = "write a value from 0 to 1 for each class, not a percentage or a logit"
        reject_rows(table, is_invalid, "the probabilities are incomplete or out of range", remedy, origin=self._name)


def _shift_to_file_offsets(table: pa.Table, offsets_s: Column) -> pa.Table:
    """Move each row to start at its value in `offsets_s`. Raven's own times are cumulative over a sequence of files."""
    start_s = pc.coalesce(offsets_s, table["start_s"])
    end_s = pc.round(pc.add(start_s, pc.subtract(table["end_s"], table["start_s"])), 9)
    return pa.table(dict(zip(table.column_names, table.columns), start_s=start_s, end_s=end_s))


def _is_numeric(name: str) -> bool:
    """Return whether the column `name` contains plain numbers. A `fold` may also be text, such as `fold1`."""
    return name != "fold" and get_column_spec(name).dtype in (pa.float64(), pa.int64())


def _factorize_text(column: Column) -> tuple[IntArray, Column]:
    """Return each row's code and the distinct values as text, so that each value is parsed only once."""
    array = to_contiguous_array(column)
    if pa.types.is_dictionary(array.type) and not array.null_count:
        return array.indices.to_numpy(), array.dictionary
    return factorize_column(array.cast(pa.string()))


def _factorize_runs(column: Column) -> tuple[IntArray, Column]:
    """Factorize as `_factorize_text` does, but with one code per run of equal values, which avoids hashing."""
    array = to_contiguous_array(column)
    if pa.types.is_dictionary(array.type):
        return _factorize_text(array)
    run_starts = find_run_starts([array], len(array))
    codes = np.repeat(np.arange(len(run_starts)), np.diff(run_starts, append=len(array)))
    return codes, take_rows(array, run_starts).cast(pa.string())


def _expand_codes(codes: IntArray, values: Column, decode: bool) -> Column:
    """Return `values[codes]`, as a plain array if `decode`, and otherwise dictionary-encoded."""
    return take_rows(values, codes) if decode else pa.DictionaryArray.from_arrays(codes, values, safe=False)
