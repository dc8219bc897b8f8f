"""Reading of Parquet, JSON, workbook and delimited text tables, without interpreting their columns."""

import io
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, to_bool_array
from asctool.errors import AsctoolError
from asctool.files.names import CLIP_EXTENSION_PATTERN
from asctool.files.sources import STDIN, PathLike
from asctool.files.tables.cells import clean_text_cells, parse_numbers
from asctool.files.tables.layout import detect_layout
from asctool.files.tables.quotes import find_unclosed_quote
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN, describe_rows, reject_rows
from asctool.files.tables.text import decode_text
from asctool.files.tables.workbook import WORKBOOK_SIGNATURES, read_workbook_as_text

_MAX_DECODED_BYTES = 32 << 20  # larger files are machine-generated, and are streamed as UTF-8
_BLOCK_BYTES = 16 << 20
_BATCH_ROW_COUNT = 1 << 17
_MAX_BATCH_BYTES = 24 << 20  # reached by Parquet tables with `la_levels` or many classes
_HEAD_ROW_COUNT = 1 << 13
_PARSE_BUFFER_BYTES = 1 << 18  # fits in the CPU cache; also the maximum length of a row
_MAX_LINES_PER_CELL = 100
_THOUSANDS_PATTERN = r"^[1-9]\d{0,2}%s\d{3}$"

Block = Callable[[], Iterator[pa.Table]]
"""A function that reads consecutive batches of a table. It can be called on any thread."""


def _read_whole_lines(file: IO[bytes]) -> bytes:
    """Read `_BLOCK_BYTES` plus the rest of the last line. One read avoids copying the block to append to it."""
    start = file.tell()
    file.seek(_BLOCK_BYTES, os.SEEK_CUR)
    size = _BLOCK_BYTES + len(file.readline())
    file.seek(start)
    return file.read(size)


def _convert_json_array(content: bytes, origin: str) -> bytes:
    """Convert a JSON array of objects to JSON Lines. A value that contains objects becomes JSON text, and `[]` null."""

    def encode_cell(value: Any) -> Any:
        has_objects = any(isinstance(item, dict) for item in (value if isinstance(value, list) else [value]))
        return json.dumps(value) if has_objects else None if value == [] else value

    try:
        rows = [{name: encode_cell(value) for name, value in row.items()} for row in json.loads(content)]
    except (ValueError, AttributeError, RecursionError) as error:
        raise AsctoolError(f"{origin}: is not a JSON array of objects ({error}); correct or recreate it") from None
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


class RawTableReader:
    """Reads a table file any number of times, and adds `ROW_NUMBER_COLUMN` to each batch.

    If the table has no header row, its columns are named `0`, `1`, ...
    """

    _format = _delimiter = ""
    _content: bytes | None = None
    """The whole table as UTF-8, or None if it is streamed from the file."""
    has_header = True
    is_annotation = False
    """Whether the table is an Audacity label track or a Raven selection table."""
    unrecognized_header: tuple[str, ...] = ()
    """See `Layout.unrecognized_header`."""

    def __init__(self, path: PathLike, header_hints: Collection[str] = (), quiet: bool = False) -> None:
        """Detect the format of `path`. `header_hints` are column names from the user, which identify the header.

        `quiet` suppresses the messages about the encoding and the selected sheet.
        """
        self._path = os.fspath(path)
        self.name = "standard input" if path == STDIN else self._path
        if path != STDIN and not os.path.exists(path):
            raise AsctoolError(f"{path}: no such file; check the path")
        if path == STDIN or not os.path.isfile(path):
            self._copy_to_temporary_file()
        with open(self._path, "rb") as file:
            head = file.read(1 << 20)
        if re.search(CLIP_EXTENSION_PATTERN, self.name, re.IGNORECASE):
            raise AsctoolError(f"{self.name}: is a clip, not a table; run `asctool predict` to create a table from it")
        if head.startswith(b"PAR1"):
            self._format = "parquet"
            return
        if is_workbook := head.startswith(WORKBOOK_SIGNATURES):
            self._content = self._encode_text(read_workbook_as_text(self._path, self.name, header_hints, quiet))
        elif os.path.getsize(self._path) <= _MAX_DECODED_BYTES:
            self._content = self._encode_text(decode_text(Path(self._path).read_bytes(), self.name, quiet))
        elif b"\0" in head:
            raise self._make_encoding_error()
        head = head if self._content is None else self._content[: 1 << 20]
        if re.match(rb"\s*\[\s*\{", head):
            self._content = head = _convert_json_array(self._content or Path(self._path).read_bytes(), self.name)
        self._format = "json" if re.search(rb'(?m)^[ \t]*\{\s*"[^"\n]+"\s*:', head[: 1 << 12]) else "text"
        if self._format == "text":
            self._initialize_layout(
                head.decode("utf-8-sig", "replace"), "\t" if is_workbook else "\t;,| ", header_hints
            )

    def _initialize_layout(self, head: str, delimiters: str, header_hints: Collection[str]) -> None:
        self._layout = layout = detect_layout(head, delimiters, header_hints)
        self._delimiter = layout.delimiter
        self.has_header = layout.has_header
        self.is_annotation = layout.is_annotation
        self.unrecognized_header = layout.unrecognized_header
        if duplicates := [name for name, count in Counter(layout.columns).items() if count > 1]:
            raise AsctoolError(f"{self.name}: has two columns named {duplicates[0]}; rename or remove one")
        if layout.is_annotation and self._content:  # blank out comment lines, and pad each row to the full width
            lines = (
                b"" if re.fullmatch(rb"#[^\t]*", line) else line.rstrip(b"\t") for line in self._content.splitlines()
            )
            self._content = b"".join(
                line + b"\t" * (len(layout.columns) - 1 - line.count(b"\t")) + b"\n" for line in lines
            )

    def _make_encoding_error(self) -> AsctoolError:
        return AsctoolError(
            f"{self.name}: is not UTF-8, which is required for tables over {_MAX_DECODED_BYTES >> 20} MiB; "
            "save it as UTF-8"
        )

    def _copy_to_temporary_file(self) -> None:
        """Copy a pipe to a temporary file and read from that file, so that the table can be read more than once."""
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="asctool-")
        source = 0 if self._path == STDIN else self._path
        self._path = os.path.join(self._temporary_directory.name, "table")
        with open(source, "rb", closefd=source != 0) as pipe, open(self._path, "wb") as file:
            shutil.copyfileobj(pipe, file)

    def _encode_text(self, text: str) -> bytes:
        """Encode `text` as UTF-8 with a final line feed, and without a byte order mark or a DOS end-of-file marker."""
        text = text.removeprefix("\ufeff").rstrip("\x1a")
        text = text if "\n" in text else text.replace("\r", "\n")
        if not text.strip():
            raise AsctoolError(f"{self.name}: is empty; check the step that created it")
        return text.removesuffix("\n").encode() + b"\n"

    def iter_blocks(
        self, columns: Collection[str] | None = None, numeric: Collection[str] = (), categorical: Collection[str] = ()
    ) -> Iterator[Block]:
        """Yield the blocks of the table, restricted to `columns` where the format supports that.

        Text cells remain strings, because `01` and `NA` can be class names. The `numeric` columns are parsed as float64
        if they contain only plain numbers. The `categorical` columns can be dictionary-encoded.
        """
        column_list = None if columns is None else list(columns)
        if self._format == "parquet":
            blocks = self._iter_parquet_blocks(column_list, categorical)
        elif self._format == "json":
            blocks = self._iter_json_blocks()
        else:
            blocks = self._iter_text_blocks(column_list, numeric)
        with self._translate_read_errors():
            for start_row, read_batches in blocks:
                yield partial(self._add_row_numbers, start_row, read_batches)

    def iter_batches(self) -> Iterator[pa.Table]:
        """Yield all batches in order, with all columns."""
        return (batch for block in self.iter_blocks() for batch in block())

    def read_head(self) -> pa.Table | None:
        """Return the first batch with all columns, or None if the table has no rows."""
        if self._format != "parquet":
            return next(self.iter_batches(), None)
        import pyarrow.parquet as pq

        with self._translate_read_errors(), self._open_arrow_file() as file:
            parquet_file = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
            return next(
                self._add_row_numbers(1, partial(parquet_file.iter_batches, _HEAD_ROW_COUNT, use_threads=False)), None
            )

    def read(self) -> pa.Table:
        """Return the whole table. Raise an error if it has no rows."""
        if not (batches := list(self.iter_batches())):
            raise AsctoolError(f"{self.name}: has no rows; check the step that created it")
        return pa.concat_tables(batches)

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise AsctoolError(f"{self.name}: cannot be read ({error}); correct or recreate the file") from None

    def _add_row_numbers(self, start_row: int, read_batches: Callable[[], Any]) -> Iterator[pa.Table]:
        """Yield the non-empty batches of `read_batches` with a `ROW_NUMBER_COLUMN` that counts from `start_row`."""
        with self._translate_read_errors():
            for batch in filter(len, read_batches()):
                row_numbers = pa.array(np.arange(start_row, start_row + len(batch)))
                start_row += len(batch)
                yield pa.table(batch).append_column(ROW_NUMBER_COLUMN, row_numbers)

    def _open_content(self) -> Any:
        return open(self._path, "rb") if self._content is None else io.BytesIO(self._content)

    def _open_arrow_file(self) -> Any:
        return pa.OSFile(os.fsencode(self._path))  # Arrow accepts a `str` path only if it is valid UTF-8

    def _iter_parquet_blocks(
        self, columns: list[str] | None, categorical: Collection[str]
    ) -> Iterator[tuple[int, Any]]:
        """Yield the first row number and a read function for each row group."""
        import pyarrow.parquet as pq

        with self._open_content() as file:
            metadata = pq.read_metadata(file)
        dictionary_columns = [
            column.name
            for column in metadata.schema
            if column.name in categorical and column.logical_type.type == "STRING"
        ]

        def read_row_group(group_index: int) -> Iterator[Any]:
            row_group = metadata.row_group(group_index)
            batch_count = row_group.total_byte_size // _MAX_BATCH_BYTES + 1
            batch_row_count = min(_BATCH_ROW_COUNT, row_group.num_rows // batch_count + 1)
            with self._open_arrow_file() as file:
                yield from pq.ParquetFile(
                    file,
                    metadata=metadata,
                    read_dictionary=dictionary_columns,
                    pre_buffer=False,
                    buffer_size=_PARSE_BUFFER_BYTES,
                ).iter_batches(batch_row_count, [group_index], columns, use_threads=False)

        start_row = 1
        for group_index in range(metadata.num_row_groups):
            yield start_row, partial(read_row_group, group_index)
            start_row += metadata.row_group(group_index).num_rows

    def _iter_json_blocks(self) -> Iterator[tuple[int, Any]]:
        """Yield the table as one block. String columns are declared, because Arrow would parse dates as timestamps."""
        from pyarrow.json import ParseOptions, read_json

        def read_table(string_columns: list[str]) -> pa.Table:
            with self._open_content() as file:
                schema = pa.schema((name, pa.string()) for name in string_columns)
                return read_json(file, parse_options=ParseOptions(explicit_schema=schema))

        string_columns = []
        # The first row usually identifies all string columns, which avoids a second pass.
        with self._open_content() as file, suppress(ValueError):
            string_columns = [name for name, value in json.loads(file.readline()).items() if isinstance(value, str)]
        try:
            table = read_table(string_columns)
        except pa.ArrowInvalid:
            self._validate_row_lengths_and_encoding(self._content or Path(self._path).read_bytes(), 1)
            raise
        if timestamp_columns := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
            table = read_table(string_columns + timestamp_columns)
        yield 1, partial(table.to_batches, _BATCH_ROW_COUNT)

    def _iter_text_blocks(self, columns: list[str] | None, numeric: Collection[str]) -> Iterator[tuple[int, Any]]:
        """Yield the first row number and a parse function for each block. A block never ends inside a quoted cell."""
        start_row = 1
        skip_count = self._layout.skipped_line_count
        with self._open_content() as file:
            while block := _read_whole_lines(file):
                if b'"' in block and block.count(b'"') % 2:  # `in` is faster than `count`
                    for _ in range(_MAX_LINES_PER_CELL):
                        block += (line := file.readline())
                        if line.count(b'"') % 2:
                            break
                yield start_row + skip_count, partial(self._parse_block, block, start_row, skip_count, columns, numeric)
                start_row += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                skip_count = 0

    def _parse_block(
        self, block: bytes, start_row: int, skip_count: int, columns: list[str] | None, numeric: Collection[str]
    ) -> Any:
        """Parse `block`, whose first line has the number `start_row`, into batches. Skip `skip_count` lines."""
        from pyarrow import csv

        invalid_rows: list[Any] = []
        has_quotes = b'"' in block and not self.is_annotation

        def handle_invalid_row(row: Any) -> str:
            if row.text.strip(f' \t\xa0"{self._delimiter}') and not row.text.startswith("#"):
                invalid_rows.append(row)
                return "error"
            return "skip"  # a blank row or a comment

        def parse_csv(float_columns: Collection[str]) -> Any:
            names = self._layout.columns
            column_types = {name: pa.float64() if name in float_columns else pa.string() for name in names}
            table = csv.read_csv(
                pa.BufferReader(block),
                csv.ReadOptions(
                    use_threads=False, block_size=_PARSE_BUFFER_BYTES, skip_rows=skip_count, column_names=names
                ),
                csv.ParseOptions(
                    delimiter=self._delimiter,
                    quote_char='"' if has_quotes else False,
                    newlines_in_values=has_quotes,
                    ignore_empty_lines=False,
                    invalid_row_handler=handle_invalid_row,
                ),
                csv.ConvertOptions(column_types=column_types, include_columns=columns, null_values=[""]),
            )
            if has_quotes and skip_count + len(table) < block.count(b"\n"):
                self._validate_quotes(block, start_row, skip_count)
            return table.combine_chunks().to_batches()

        with suppress(pa.ArrowInvalid):  # cells such as `0,5` are read as text below, for `parse_number_column`
            return parse_csv(numeric)
        if has_quotes:
            self._validate_quotes(block, start_row, skip_count)
        if invalid_rows:
            row = invalid_rows[0]
            raise AsctoolError(
                f"{self.name}: row {start_row - 1 + row.number} has {row.actual_columns} cells, not "
                f"{row.expected_columns} ({row.text[:60]!r}); complete or remove the row, and quote cells that "
                "contain the delimiter"
            )
        try:
            return parse_csv(())
        except pa.ArrowInvalid:
            self._validate_row_lengths_and_encoding(block, start_row)
            raise

    def _validate_quotes(self, block: bytes, start_row: int, skip_count: int) -> None:
        content = block.split(b"\n", skip_count)[-1]
        if (line_index := find_unclosed_quote(content, self._delimiter, len(self._layout.columns))) is not None:
            raise AsctoolError(
                f'{self.name}: a quote (") is not closed in row {start_row + skip_count + line_index}, so the '
                "following rows would be lost; close or remove the quote"
            )

    def _validate_row_lengths_and_encoding(self, block: bytes, start_row: int) -> None:
        for row_number, line in enumerate(block.split(b"\n"), start_row):
            if len(line) > _PARSE_BUFFER_BYTES:
                raise AsctoolError(
                    f"{self.name}: row {row_number} is longer than {_PARSE_BUFFER_BYTES >> 10} KiB; shorten its cells"
                )
        try:
            block.decode()
        except UnicodeDecodeError:
            raise self._make_encoding_error() from None

    def parse_text(self, column: Column, trim: bool = True) -> Column:
        """Apply `clean_text_cells`. In a CSV file, also remove the apostrophe that escapes a spreadsheet formula."""
        cells = clean_text_cells(column, trim)
        if self._delimiter in (",", ";") and pc.any(pc.starts_with(cells, "'")).as_py():
            cells = pc.replace_substring_regex(cells, r"^'('*[-=+@\t\r])", r"\1")
        return cells

    def parse_number_column(self, batch: pa.Table, name: str) -> Column:
        """Convert the column `name` of `batch` to float64. Raise an error that lists the rows that are not numbers."""
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return batch[name].cast(pa.float64())
        cells = clean_text_cells(batch[name])
        self._reject_thousands_separators(batch, name, cells)
        try:
            return parse_numbers(batch[name])
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            is_number = pc.match_substring_regex(cells, r"(?i)^([-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan?|null)$")
            cause = describe_rows(
                batch, to_bool_array(pc.invert(is_number)), f"{name} is not a number", cells, origin=self.name
            )
            raise AsctoolError(f"{cause}; use a plain number such as 1.5") from None

    def _reject_thousands_separators(self, batch: pa.Table, name: str, cells: Column) -> None:
        """Reject `cells` such as `1,001`, or `1.001` if semicolons or a cell such as `0,5` imply decimal commas."""
        has_comma, has_point = (
            to_bool_array(pc.match_substring_regex(cells, _THOUSANDS_PATTERN % separator)) for separator in (",", r"\.")
        )
        if not (has_comma.any() or has_point.any()):
            return
        uses_decimal_commas = self._delimiter == ";" or any(
            pc.any(pc.match_substring_regex(column, r"^ *-?((0|\d{4,}),\d+|\d+,(\d{1,2}|\d{4,})) *$")).as_py()
            for column in batch.columns
            if pa.types.is_string(column.type)
        )
        reject_rows(
            batch,
            has_point if uses_decimal_commas else has_comma,
            f"{name} has an ambiguous thousands or decimal separator",
            "write it as 1001 or 1.001, and use the same notation in every row",
            cells,
            origin=self.name,
        )
