"""Cache keys: the settings and input identities that a receipt records to describe an output."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import xxhash

from asctool.files.sources import escape_path
from asctool.files.tables.reader import TableLike

_KEYS_CHANGED_SINCE_FORMAT_1 = {
    "aggregate": ("site", "known_sites", "window_min_confidence"),
    "augment": ("digests", "audio_ids"),
    "ensemble": ("weights", "group_by", "label_regex", "label_column"),
    "evaluate": ("label_options", "by", "against", "allowed"),
    "export": ("store",),
    "extract": ("shards",),
    "plot": ("label_options", "partial", "allow_seen", "allow_leaks", "tables"),
    "predict": ("method", "keep_model", "every_s", "calibration_db"),
    "train": ("network_code", "network_imports"),
}
"""By command: the receipt keys that were added or removed after format 1, and so may be missing on one side."""
_DIGEST_BLOCK_BYTES = 1 << 14
_DIGEST_BLOCK_COUNT = 4
UNNAMED_INPUT = "-"
"""The location of a pipe or an in-memory table, which a later run cannot identify."""

ReceiptSettings = dict[str, Any]


def build_receipt_settings(command: str, values: Mapping[str, object]) -> ReceiptSettings:
    """Return the settings of a receipt: `command` and `values`, converted to JSON types.

    `values` must contain everything that changes the result. Its keys are stored, so they are never renamed.
    """
    return dict(json.loads(json.dumps({"command": command, **values}, default=str)))


def find_changed_keys(stored: Mapping[str, Any], current: ReceiptSettings) -> list[str]:
    """Return the keys whose values differ between two receipts. A key that only one of them has counts as changed."""
    optional_keys = _KEYS_CHANGED_SINCE_FORMAT_1.get(current["command"], ())
    stored, current = map(_normalize_settings, (stored, current))
    return [
        key
        for key in {**current, **stored}
        if (stored[key] != current[key] if key in stored and key in current else key not in optional_keys)
    ]


def _normalize_settings(settings: Mapping[str, Any]) -> ReceiptSettings:
    """Wrap a single `labels` value in a list. Release 0.1.0 and the Python API record one label file as a string."""
    return {key: [value] if key == "labels" and isinstance(value, str) else value for key, value in settings.items()}


def get_input_locations(inputs: Iterable[TableLike]) -> list[str]:
    """Return the absolute path of each of `inputs`, or `UNNAMED_INPUT` if it is not a regular file or directory."""
    return [
        UNNAMED_INPUT
        if isinstance(path, pa.Table)
        or not (os.path.isfile(path) or os.path.isdir(path))
        or str(path).startswith("/dev/")
        else escape_path(os.path.abspath(path))
        for path in inputs
    ]


def compute_sampled_digest(path: str) -> str:
    """Hash a file's size and a few evenly spaced blocks. This detects most changes in constant time, but not all."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = xxhash.xxh3_64(str(size).encode())
        if size <= _DIGEST_BLOCK_COUNT * _DIGEST_BLOCK_BYTES:
            digest.update(file.read())
        else:
            for block_index in range(_DIGEST_BLOCK_COUNT):
                file.seek(block_index * (size - _DIGEST_BLOCK_BYTES) // (_DIGEST_BLOCK_COUNT - 1))
                digest.update(file.read(_DIGEST_BLOCK_BYTES))
    return digest.hexdigest()
