"""Compares two versions of an output file row by row."""

import csv
import json
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

_DELIMITERS = {"csv": ",", "tsv": "\t"}


def contains_all_rows(new_path: Path, old_path: Path, output_format: str | None) -> bool:
    """Return whether every row of `old_path` is in `new_path`, whose additional columns are ignored."""
    if not (old_rows := _read_rows(old_path, output_format)):
        return True
    names = list(old_rows[0])
    new_values = {repr([row.get(name) for name in names]) for row in _read_rows(new_path, output_format)}
    return all(repr([row.get(name) for name in names]) in new_values for row in old_rows)


def _read_rows(path: Path, output_format: str | None) -> list[dict[str, Any]]:
    """Return the values of each row by column name. In a format without named columns, a row is one line."""
    if output_format == "parquet":
        with path.open("rb") as file:
            return list(pq.ParquetFile(file).read().to_pylist())
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as lines:
        if output_format in _DELIMITERS:
            return list(csv.DictReader(lines, delimiter=_DELIMITERS[output_format]))
        return [json.loads(line) if output_format == "jsonl" else {"line": line} for line in lines]
