"""Locks output files and directories, and prevents a run from overwriting results that it did not produce.

With `force`, the replacement for an existing output is written to a `StagingArea`. The old output is not modified until
the new one is complete, and a forced run with the same settings resumes from the staged files.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from asctool.errors import AsctoolError, logger
from asctool.files.atomic import remove_temporary_files, replace_file, write_atomically, write_json
from asctool.files.extensions import reject_file_extension
from asctool.files.model_digest import describe_bundled_model_remedy
from asctool.files.run_metadata import METADATA_DIRECTORY, RECEIPT_FILE_NAME, read_directory_receipt, read_receipt
from asctool.files.staging import LOCK_NAME, StagingArea, delete_path
from asctool.outputs.cache_key import UNNAMED_INPUT, ReceiptSettings, find_changed_keys
from asctool.outputs.file_locks import (
    acquire_lock,
    find_run_locks,
    is_locked,
    lock_directory_metadata,
    require_unlocked,
)
from asctool.outputs.journal import has_completed_chunks, has_journal
from asctool.outputs.partitions import commit_partitions

_OVERWRITE_REMEDY = "choose another name, or replace it with --force"


def _has_same_settings(previous_settings: Mapping[str, Any], settings: ReceiptSettings) -> bool:
    return bool(previous_settings) and not find_changed_keys(previous_settings, settings)


def _build_overwrite_error(path: Path, previous_settings: Mapping[str, Any], settings: ReceiptSettings) -> AsctoolError:
    """Return the error for an existing output. `previous_settings` is empty if no receipt describes it."""
    if previous_settings.get("command") != settings["command"]:
        cause = f"already exists, and is not an unmodified output of `asctool {settings['command']}`"
    else:
        cause = f"was created with other settings ({', '.join(find_changed_keys(previous_settings, settings))})"
    return AsctoolError(
        f"{path}: {cause}; {describe_bundled_model_remedy(previous_settings, settings)}{_OVERWRITE_REMEDY}"
    )


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


class OutputFile(ExitStack):
    """A context manager that locks an output file. Entering it raises AsctoolError if the file must not be replaced.

    Attributes:
        name: The path as the user passed it, for messages.
        path: The resolved path or, if `is_staged`, the path in the staging area.
        is_stream: Whether the output is a pipe or a device, which has no lock and no receipt.
        is_staged: Whether the file is written to a staging area, which is committed when the context exits.
        has_results: Whether the file contains results of a previous run, which must be preserved.
        was_deleted: Whether a previous run completed the file, and the user has deleted it since.
    """

    def __init__(self, path: Path, settings: ReceiptSettings, force: bool, is_partition: bool = False) -> None:
        """`is_partition` states that the file's directory is the output of a job array."""
        super().__init__()
        if path.is_dir():
            raise AsctoolError(f"{path}: is a directory; pass a file name")
        is_descriptor = path.parts[:2] == ("/", "dev") and path.is_symlink()
        self.is_stream = is_descriptor or (path.exists() and not path.is_file())
        self.name = path
        self.path = path if self.is_stream else path.resolve()
        self.is_staged = self.has_results = self.was_deleted = False
        self._settings = settings
        self._force = force
        self._is_partition = is_partition
        self._is_written = False
        self._digests: list[str] = []

    @property
    def metadata_directory(self) -> Path:
        """The directory of the lock, the receipt and the journal of `path`."""
        return self.path.parent / METADATA_DIRECTORY / self.path.name

    def __enter__(self) -> Self:
        if self.is_stream:
            return self
        directory = self.path.parent
        with ExitStack() as stack:
            if self._is_partition:
                staging = StagingArea.for_directory(directory)
                stack.callback(self._commit_partition, directory)  # This runs after the locks are released.
            else:
                staging = StagingArea(directory, self.metadata_directory)
            stack.enter_context(acquire_lock(self.metadata_directory / LOCK_NAME, self.name))
            staging.finish_commit()
            if self._force and (self._is_partition or self.path.exists() or has_journal(self.metadata_directory)):
                self.is_staged = True
                self.path = staging.directory / self.path.name
                if self._is_partition:
                    stack.enter_context(acquire_lock(self.metadata_directory / LOCK_NAME, self.name))
                else:
                    self.metadata_directory.mkdir(parents=True, exist_ok=True)
                    stack.callback(self._commit, staging)
            self._check_receipt()
            self.push(stack.pop_all())
        return self

    def _check_receipt(self) -> None:
        """Raise if results would be lost. Otherwise, delete the metadata of any run that cannot be resumed."""
        receipt = read_receipt(self.metadata_directory / RECEIPT_FILE_NAME)
        previous_settings = receipt.get("settings") or {}
        previous_digests = receipt.get("digests", [])
        if self.is_staged:
            self.path.unlink(missing_ok=True)
        self.has_results = self.path.exists() and self.path.stat().st_size > 0
        self.was_deleted = bool(previous_digests) and not self.has_results
        if self.has_results:
            self._digests = [_compute_file_digest(self.path)]
            if self._digests[0] not in previous_digests:
                raise _build_overwrite_error(self.name, {}, self._settings)
        if _has_same_settings(previous_settings, self._settings):
            return
        if not self._force and (
            self.has_results or (not previous_digests and has_completed_chunks(self.metadata_directory))
        ):
            raise _build_overwrite_error(self.name, previous_settings, self._settings)
        for path in _list_metadata_files(self.metadata_directory):
            path.unlink()

    def _commit(self, staging: StagingArea) -> None:
        if self._is_written:
            staging.commit([self.path, self.metadata_directory], _list_metadata_files(staging.metadata_directory))
            delete_path(staging.directory)

    def _commit_partition(self, directory: Path) -> None:
        if self.is_staged and self._is_written:
            commit_partitions(directory, self.path.name)

    def write_receipt(self) -> None:
        """Record the settings, and the digests by which a later run recognizes the file as unmodified."""
        write_json(self.metadata_directory / RECEIPT_FILE_NAME, {"settings": self._settings, "digests": self._digests})

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield the path to write to. Unless the output is a stream, it changes only if the block succeeds."""
        if self.is_stream:
            yield self.path
            return
        # A killed run leaves its temporary file in the metadata directory, where the next run removes it.
        remove_temporary_files(self.metadata_directory)
        with write_atomically(self.metadata_directory / "output", self.name) as temporary_path:
            yield temporary_path
            self._validate_no_rows_dropped(temporary_path)
            self._digests.append(_compute_file_digest(temporary_path))
            # The receipt lists the old and the new digest, so the file is recognized even if the run is killed here.
            self.write_receipt()
        replace_file(self.metadata_directory / "output", self.path)
        self._is_written = True

    def _validate_no_rows_dropped(self, new_path: Path) -> None:
        """If the input is a pipe, which may differ between runs, require every existing row to be in `new_path`."""
        if self.has_results and UNNAMED_INPUT in self._settings.get("tables", ()):
            from asctool.outputs.row_comparison import contains_all_rows  # It imports Parquet, which is slow.

            if not contains_all_rows(new_path, self.path, self._settings.get("format")):
                raise AsctoolError(
                    f"{self.name}: contains results that this input does not produce; {_OVERWRITE_REMEDY}"
                )


def _list_metadata_files(metadata_directory: Path) -> list[Path]:
    return [path for path in metadata_directory.iterdir() if path.is_file() and not path.name.endswith(LOCK_NAME)]


@contextmanager
def lock_output_directory(
    directory: Path,
    settings: ReceiptSettings,
    force: bool,
    output_patterns: Sequence[str],
    lock_names: Sequence[str] = ("all",),
    is_complete: Callable[[Path], bool] = lambda _: True,
) -> Iterator[Path]:
    """Create or validate an output directory, lock it during the block, and yield the directory to write to.

    Args:
        directory: The output directory.
        settings: The content of its receipt.
        force: Whether to replace existing files. The block then writes to a staging directory.
        output_patterns: Glob patterns for the old files that a replacement deletes. Other files are preserved.
        lock_names: Runs with equal `settings` can share the directory if these are disjoint.
        is_complete: Returns whether a staging directory that several jobs share contains the results of all of them.
    """
    reject_file_extension(directory)
    if directory.is_file():
        if not force:
            raise _build_overwrite_error(directory, {}, settings)
        staged_directory = StagingArea(
            directory.parent, directory.parent / METADATA_DIRECTORY / directory.name
        ).directory
        with _lock_staged_directory(staged_directory, settings, lock_names, directory):
            yield staged_directory
        if is_complete(staged_directory):
            directory.unlink()
            staged_directory.rename(directory)
        return
    staging = StagingArea.for_directory(directory)
    staging.finish_commit()
    # This check precedes the lock, so that nothing is created in a directory that asctool did not write.
    if not force and _has_visible_files(directory) and not read_directory_receipt(directory):
        raise _build_overwrite_error(directory, {}, settings)
    with ExitStack() as locks:
        with lock_directory_metadata(directory):
            has_results = _has_visible_files(directory) or any(staging.metadata_directory.glob("*.checkpoint.*"))
            if is_staged := force and has_results:
                require_unlocked(find_run_locks(directory), directory)
                locks.enter_context(_lock_staged_directory(staging.directory, settings, lock_names, directory))
            else:
                require_unlocked(staging.directory.glob(f"{METADATA_DIRECTORY}/*.{LOCK_NAME}"), directory)
                if not _has_same_settings(previous_settings := read_directory_receipt(directory), settings):
                    if has_results:
                        raise _build_overwrite_error(directory, previous_settings, settings)
                    require_unlocked(find_run_locks(directory), directory)
                    for path in _find_outputs(directory, output_patterns):
                        delete_path(path)
                locks.enter_context(_claim_directory(directory, settings, lock_names, directory))
        yield staging.directory if is_staged else directory
        if is_staged:
            with lock_directory_metadata(directory):
                locks.close()
                if is_locked(find_run_locks(staging.directory)) or not is_complete(staging.directory):
                    logger.info(f"{directory}: keeps its previous results until every job has finished with --force.")
                else:
                    require_unlocked(find_run_locks(directory), directory)
                    staging.commit([staging.directory], _find_outputs(directory, output_patterns))


@contextmanager
def lock_store_partition(
    directory: Path, name: str, count: int, settings: ReceiptSettings, force: bool, output_patterns: Sequence[str]
) -> Iterator[Path]:
    """Like `lock_output_directory`, for the partition `name` of a store that `count` jobs write to `directory`."""
    reject_file_extension(directory)
    array_settings = {"command": settings["command"], "shards": count}
    if not force:
        if (directory / "index.parquet").exists():
            raise AsctoolError(f"{directory}: contains a store that was written without --shard; {_OVERWRITE_REMEDY}")
        with (
            lock_output_directory(directory, array_settings, False, (), lock_names=()),
            lock_output_directory(directory / name, settings, False, output_patterns) as partition_directory,
        ):
            yield partition_directory
        return
    if directory.is_file():
        raise AsctoolError(f"{directory}: is a file, which a job array cannot replace; delete it, or choose another -o")
    staging = StagingArea.for_directory(directory)
    with ExitStack() as locks:
        with lock_directory_metadata(directory):
            staging.finish_commit()
            require_unlocked(find_run_locks(directory / name), directory / name)
            locks.enter_context(_lock_staged_directory(staging.directory / name, settings, ["all"], directory / name))
        yield staging.directory / name
    unpartitioned_patterns = tuple(pattern for pattern in output_patterns if not pattern.startswith("part-"))
    commit_partitions(directory, name, array_settings, unpartitioned_patterns)


def _lock_staged_directory(
    directory: Path, settings: ReceiptSettings, lock_names: Sequence[str], output_path: Path
) -> ExitStack:
    """Lock the staged replacement for `output_path`. Discard its content unless that has the same `settings`."""
    if not _has_same_settings(read_directory_receipt(directory), settings):
        require_unlocked(find_run_locks(directory), output_path)
        delete_path(directory)
    return _claim_directory(directory, settings, lock_names, output_path)


def _claim_directory(
    directory: Path, settings: ReceiptSettings, lock_names: Sequence[str], output_path: Path
) -> ExitStack:
    """Write the receipt of `directory`, and return its acquired locks. `output_path` names it in error messages."""
    metadata_directory = directory / METADATA_DIRECTORY
    metadata_directory.mkdir(parents=True, exist_ok=True)
    if read_directory_receipt(directory) != settings:
        write_json(metadata_directory / RECEIPT_FILE_NAME, settings)
    with ExitStack() as locks:
        for name in lock_names:
            locks.enter_context(acquire_lock(metadata_directory / f"{name}.{LOCK_NAME}", output_path))
        return locks.pop_all()


def _has_visible_files(directory: Path) -> bool:
    return directory.is_dir() and any(not path.name.startswith(".") for path in directory.iterdir())


def _find_outputs(directory: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in directory.glob(pattern)]
