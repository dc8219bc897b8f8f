"""Atomic file writes, and JSON helpers."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asctool.errors import AsctoolError


@contextmanager
def write_atomically(path: Path, display_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds. Errors name `display_path`, if set."""
    temporary_path = path.with_name(f".{path.name[:60]}.{os.getpid()}.tmp")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        if error.filename not in (None, str(temporary_path)) or isinstance(error, BrokenPipeError):
            raise
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise AsctoolError(
            f"{display_path or path}: cannot be written ({cause}); "
            "check the free disk space and the permissions, and run the command again"
        ) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`. Windows denies this while another program has `target` open."""
    try:
        source.replace(target)
    except PermissionError as error:
        raise AsctoolError(
            f"{target}: cannot be replaced ({error.strerror}); close it in other programs, such as Excel, "
            "check its permissions, and run the command again"
        ) from None


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed `write_atomically` left in `directory`."""
    for path in directory.glob(".*.tmp"):
        path.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Return the parsed content of `path`. Raise AsctoolError if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise AsctoolError(f"{path}: is not valid JSON ({error}); correct it, or create it again") from None
