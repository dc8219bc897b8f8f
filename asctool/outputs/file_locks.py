"""File locks, which prevent two runs from writing the same output."""

import errno
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from asctool.errors import AsctoolError
from asctool.files.run_metadata import METADATA_DIRECTORY
from asctool.files.staging import LOCK_NAME

_DIRECTORY_LOCK_TIMEOUT_S = 60
_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class OutputLockedError(AsctoolError):
    """Another run holds a lock on the output."""


def acquire_lock(lock_path: Path, output_path: Path, timeout_s: float = 0) -> AbstractContextManager[object]:
    """Lock `output_path`, and return a context manager that unlocks it. A killed process releases its locks too."""
    from filelock import FileLock, SoftFileLock, Timeout  # Imported here, because commands without -o do not need it.

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    message = f"{output_path}: another run is writing it; wait until that run ends, or choose another name"
    try:
        return FileLock(lock_path, timeout=timeout_s).acquire()
    except Timeout:
        raise OutputLockedError(message) from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    # Some network shares have no `flock`. There, the existence of another file is the lock. filelock removes the file
    # of a killed process, but only if that process ran on the same machine.
    lock_path.touch()  # For `find_run_locks`.
    soft_lock_path = lock_path.with_suffix(f".soft-{LOCK_NAME}")
    try:
        return SoftFileLock(soft_lock_path, timeout=timeout_s).acquire()
    except Timeout:
        raise OutputLockedError(f"{message}; if it was killed on another machine, delete {soft_lock_path}") from None


def lock_directory_metadata(directory: Path) -> AbstractContextManager[object]:
    """Wait for the lock that runs hold briefly while they validate or replace the output directory `directory`."""
    return acquire_lock(directory / METADATA_DIRECTORY / LOCK_NAME, directory, _DIRECTORY_LOCK_TIMEOUT_S)


def find_run_locks(directory: Path) -> list[Path]:
    """Return the lock files that runs hold while they write to `directory` or to one of its partitions."""
    pattern = f"{METADATA_DIRECTORY}/*.{LOCK_NAME}"
    return [*directory.glob(pattern), *directory.glob(f"part-*/{pattern}")]


def require_unlocked(lock_paths: Iterable[Path], output_path: Path) -> None:
    """Raise OutputLockedError if another run holds one of `lock_paths`."""
    for lock_path in lock_paths:
        with acquire_lock(lock_path, output_path):
            pass


def is_locked(lock_paths: Iterable[Path]) -> bool:
    """Return whether another run holds one of `lock_paths`."""
    try:
        require_unlocked(lock_paths, Path())
    except OutputLockedError:
        return True
    return False
