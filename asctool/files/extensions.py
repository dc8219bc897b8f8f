"""Checks that the extension of an output path matches what is written to it."""

import os
from collections.abc import Collection
from pathlib import Path

from asctool.errors import UsageError

_EXTENSIONS_BY_CATEGORY = {
    "tables": ".arrow .csv .db .feather .json .jsonl .ods .parquet .pq .sqlite .tsv .xls .xlsx",
    "documents": ".docx .htm .html .md .pdf .srt .tex .textgrid .toml .txt .vtt .xml .yaml .yml",
    "arrays and models": ".h5 .mat .npy .npz .onnx .pkl .pt .pth .safetensors .tflite",
    "media": ".flac .jpeg .jpg .mp3 .png .svg .wav",
    "archives": ".bz2 .gz .tar .xz .zip .zst",
}
_FORMAT_EXTENSIONS = frozenset(" ".join(_EXTENSIONS_BY_CATEGORY.values()).split())


def has_format_extension(path: Path) -> bool:
    """Return whether the suffix of `path` names a file format, unlike those of `lr0.01` and `scores.out`."""
    return path.suffix.lower() in _FORMAT_EXTENSIONS


def require_extension(option: str, path: str | os.PathLike[str], content: str, extensions: Collection[str]) -> str:
    """Return the lowercase extension of `path`, or raise UsageError unless it is empty or one of `extensions`.

    `path` was passed to `option`, and `content` describes what is written, such as `an HTML page`.
    """
    extension = Path(path).suffix.lower()
    if extension and extension not in extensions:
        raise UsageError(
            f"{option} {os.fspath(path)}: the output is {content}, which does not match the extension {extension}; "
            f"use {' or '.join(extensions)}"
        )
    return extension


def require_html_extension(option: str, path: str | os.PathLike[str]) -> None:
    """Raise UsageError if the extension of `path`, which was passed to `option`, is not that of an HTML page."""
    require_extension(option, path, "an HTML page", (".html", ".htm"))


def reject_file_extension(directory: Path) -> None:
    """Raise UsageError if the output `directory` does not exist yet, and has the extension of a file format."""
    if has_format_extension(directory) and not directory.exists():
        raise UsageError(
            f"{directory}: the output is a directory, which does not match the extension {directory.suffix}; omit it"
        )
