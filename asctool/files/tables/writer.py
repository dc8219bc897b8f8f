"""Streaming writers for prediction tables in each output format."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, list_unique_values, to_string_array
from asctool.errors import AsctoolError, UsageError, format_count, logger, require_choice
from asctool.files.extensions import has_format_extension, require_extension
from asctool.files.tables.annotations import encode_audacity, encode_raven, encode_vtt
from asctool.files.tables.columns import LIST_SEPARATOR
from asctool.files.tables.levels import LEVEL_COLUMNS, format_level_columns
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.schema import (
    PROBABILITY_PREFIX,
    TABLE_FORMAT,
    build_status_column,
    get_classes,
    get_probabilities,
    is_silent,
)
from asctool.files.tables.terminal import encode_terminal_table

_FORMAT_BY_EXTENSION = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".tsv": "tsv",
    ".txt": "tsv",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".vtt": "vtt",
}
_EXTENSIONS_BY_FORMAT = {
    "parquet": (".parquet", ".pq"),
    "csv": (".csv", ".txt"),
    "jsonl": (".jsonl", ".txt"),
    "vtt": (".vtt", ".txt"),
    "table": (".txt",),
    **dict.fromkeys(("tsv", "audacity", "raven"), (".tsv", ".txt")),
    **dict.fromkeys(("dcase", "dcase2017"), (".csv", ".tsv", ".txt")),  # DCASE names its submissions .csv
}
"""The extensions that an explicit `--format` may be written to."""
_ROW_GROUP_SIZE = 1 << 17

Batches = Iterable[pa.Table]


def choose_format(requested_format: str | None, output: Path | None, default: str = "tsv", option: str = "-o") -> str:
    """Return `requested_format`, or else the format for the extension of `output`, or else `default`.

    `option` is the command-line option that `output` came from, for the error message.
    """
    if requested_format:
        require_choice("--format", requested_format, FORMATS)
        if output and has_format_extension(output):
            content = f"in the format {requested_format}"
            require_extension(option, output, content, _EXTENSIONS_BY_FORMAT[requested_format])
        return requested_format
    if output is None or not output.suffix:
        return default
    if output.suffix.lower() not in _FORMAT_BY_EXTENSION:
        choices = ", ".join(_FORMAT_BY_EXTENSION) + (
            " or --format" if option == "-o" and not has_format_extension(output) else ""
        )
        raise UsageError(f"{option} {output}: the extension {output.suffix} names no format of tables; use {choices}")
    return _FORMAT_BY_EXTENSION[output.suffix.lower()]


def _format_cells(column: Column, delimiter: str) -> Column:
    """Convert `column` to text cells, quoted where necessary. In CSV, text that looks like a formula is escaped."""
    if pa.types.is_list(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), LIST_SEPARATOR)
    cells = column.cast(pa.string()).fill_null("")
    if not pa.types.is_string(column.type):
        return cells
    if delimiter == ",":
        cells = pc.replace_substring_regex(cells, r"^('*[-=+@\t\r])", r"'\1")
    needs_quotes = pc.match_substring_regex(cells, f'["\r\n{delimiter}]')
    if not pc.any(needs_quotes).as_py():
        return cells
    quoted_cells = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted_cells, cells)


def _encode_delimited(batches: Batches, delimiter: str = "\t", with_header: bool = True) -> Iterator[bytes]:
    """Yield TSV or CSV. Floats have enough digits to be read back exactly."""
    for batch_index, batch in enumerate(batches):
        if with_header and batch_index == 0:
            header_cells = _format_cells(to_string_array(batch.column_names), delimiter)
            yield (delimiter.join(header_cells.to_pylist()) + "\n").encode()
        for rows in filter(len, batch.to_batches(_ROW_GROUP_SIZE)):
            lines = pc.binary_join_element_wise(*(_format_cells(column, delimiter) for column in rows), delimiter)
            yield pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer().to_pybytes()
            yield b"\n"


def _encode_json_lines(batches: Batches) -> Iterator[bytes]:
    for batch in batches:
        yield "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in batch.to_pylist()).encode()


def _build_submission(batches: Batches, with_probabilities: bool) -> Iterator[pa.Table]:
    """Yield each batch with the columns of a DCASE submission.

    A submission needs a label for every clip, so a silent clip gets the first class and uniform probabilities.
    """
    written_files: set[str] = set()
    for batch in batches:
        files = batch["file"].to_pylist()
        classes = get_classes(batch)
        if written_files.intersection(files) or len(set(files)) < len(files):
            raise AsctoolError("a submission has one row for each clip, but this table has more; aggregate it first")
        written_files.update(files)
        if with_probabilities and not classes:
            raise AsctoolError("--format dcase needs probabilities, but this table has none; use --format dcase2017")
        default_label = (classes or sorted(list_unique_values(batch["label"])) or ["silent"])[0]
        if silent_count := batch["label"].null_count:
            logger.warning(f"Assigned the label {default_label} to {format_count(silent_count, 'silent clip')}.")
        columns = {"filename": batch["file"], "scene_label": batch["label"].fill_null(default_label)}
        if with_probabilities:
            columns |= {name: batch[PROBABILITY_PREFIX + name].fill_null(1 / len(classes)) for name in classes}
        yield pa.table(columns)


_TEXT_ENCODERS: dict[str, Callable[[Batches], Iterator[bytes]]] = {
    "tsv": _encode_delimited,
    "csv": partial(_encode_delimited, delimiter=","),
    "jsonl": _encode_json_lines,
    "audacity": encode_audacity,
    "raven": encode_raven,
    "vtt": encode_vtt,
    "dcase": lambda batches: _encode_delimited(_build_submission(batches, with_probabilities=True)),
    "dcase2017": lambda batches: _encode_delimited(
        _build_submission(batches, with_probabilities=False), with_header=False
    ),
}
FORMATS = ("table", *_TEXT_ENCODERS, "parquet")


def write_batches(
    batches: Batches, file: IO[bytes], output_format: str, settings: Mapping[str, Any], file_width: int = 0
) -> None:
    """Write `batches` to `file`. Text is flushed after each batch, so that a live stream can be followed.

    `settings` is stored in Parquet metadata. `file_width`, the width of the longest file name, keeps the rows of later
    batches aligned in the format `table`.
    """
    batches = map(format_level_columns, batches)
    if output_format == "parquet":
        _write_parquet(batches, file, settings)
        return
    terminal_width = os.get_terminal_size(file.fileno()).columns if file.isatty() else None
    encoders = _TEXT_ENCODERS | {
        "table": partial(encode_terminal_table, terminal_width=terminal_width, file_width=file_width),
    }
    for chunk in encoders[output_format](batches):
        file.write(chunk)
        file.flush()


def _write_parquet(batches: Batches, file: IO[bytes], settings: Mapping[str, Any]) -> None:
    import pyarrow.parquet as pq

    writer = None
    for row_group in _split_row_groups(batches):
        if writer is None:
            metadata = {"asctool": json.dumps({"format": TABLE_FORMAT, "settings": settings}, default=str)}
            text_columns = [field.name for field in row_group.schema if pa.types.is_string(field.type)]
            file_sample = row_group["file"][:100] if "file" in text_columns else to_string_array([])
            has_unique_files = len(pc.unique(file_sample)) == len(file_sample)
            unique_columns = (*LEVEL_COLUMNS, "file") if has_unique_files else LEVEL_COLUMNS
            writer = pq.ParquetWriter(
                file,
                row_group.schema.with_metadata(metadata),
                use_dictionary=[name for name in text_columns if name not in unique_columns],
                # Floats are incompressible.
                compression={name: "snappy" if name in text_columns else "none" for name in row_group.column_names},
                write_statistics=text_columns,
            )
        writer.write_table(row_group)
    if writer is not None:
        writer.close()


def _split_row_groups(batches: Batches) -> Iterator[pa.Table]:
    """Yield row groups of a fixed size, so that the file does not depend on the sizes of `batches`."""
    buffer = None
    for batch in batches:
        buffer = batch if buffer is None else pa.concat_tables([buffer, batch])
        while len(buffer) > _ROW_GROUP_SIZE:
            yield buffer[:_ROW_GROUP_SIZE].combine_chunks()
            buffer = buffer[_ROW_GROUP_SIZE:]
    if buffer is not None:
        yield buffer.combine_chunks()


def apply_output_options(table: pa.Table, top_k: int | None, min_confidence: float | None) -> pa.Table:
    """Add `label_2`, `confidence_2`, ... up to rank `top_k`, and replace the model's threshold with `min_confidence`.

    Periods keep their status, because the threshold has already been applied to their windows.
    """
    names = table.column_names
    if min_confidence is not None and "confidence" in names and not PeriodTable.matches(names):
        thresholds = pc.if_else(table["confidence"].is_valid(), float(min_confidence), None)
        status = build_status_column(dict(zip(names, table.columns), min_confidence=thresholds))
        table = table.set_column(names.index("status"), "status", status)
        if "min_confidence" in names:  # a later `aggregate` derives the status from this column
            table = table.set_column(names.index("min_confidence"), "min_confidence", thresholds)
    if top_k and (classes := get_classes(table)):
        probabilities = get_probabilities(table, classes)
        ranking = np.argsort(-probabilities, axis=1, kind="stable")
        silent_mask = is_silent(probabilities)
        for rank, class_indices in enumerate(ranking.T[1:top_k], start=2):
            labels = to_string_array(classes).take(pa.array(class_indices, mask=silent_mask))
            confidences = pa.array(probabilities[np.arange(len(table)), class_indices], mask=silent_mask)
            index = table.column_names.index("status")
            table = table.add_column(index, f"label_{rank}", labels)
            table = table.add_column(index + 1, f"confidence_{rank}", confidences)
    return table
