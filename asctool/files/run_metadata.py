"""Reads receipts: the JSON files that record which command wrote an output, and with which settings."""

import json
from pathlib import Path
from typing import Any

METADATA_DIRECTORY = ".asctool"
"""The hidden directory for receipts, locks and journals, inside an output directory or next to an output file."""
RECEIPT_FILE_NAME = "receipt.json"


def read_receipt(path: Path) -> dict[str, Any]:
    """Return the receipt at `path`, or an empty dictionary if it is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError, ValueError:
        return {}


def read_resumed_file_settings(path: Path) -> dict[str, Any]:
    """Return the settings of the finished or interrupted output file `path`, or an empty dictionary if it is new."""
    path = path.resolve()
    receipt = read_receipt(path.parent / METADATA_DIRECTORY / path.name / RECEIPT_FILE_NAME)
    was_deleted = receipt.get("digests") and not path.exists()
    return {} if was_deleted else receipt.get("settings") or {}


def read_directory_receipt(directory: Path) -> dict[str, Any]:
    """Return the receipt of the output directory `directory`, or an empty dictionary if it has none."""
    return read_receipt(directory / METADATA_DIRECTORY / RECEIPT_FILE_NAME)
