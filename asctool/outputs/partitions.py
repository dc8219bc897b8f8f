"""Replaces the output of a job array, whose jobs each write one partition and finish at different times."""

from dataclasses import dataclass
from pathlib import Path

from asctool.errors import logger
from asctool.files.atomic import write_json
from asctool.files.parts import STORE_PARTITION_PATTERN
from asctool.files.run_metadata import METADATA_DIRECTORY, RECEIPT_FILE_NAME, read_receipt
from asctool.files.staging import LOCK_NAME, StagingArea
from asctool.outputs.cache_key import ReceiptSettings, find_changed_keys
from asctool.outputs.file_locks import is_locked, lock_directory_metadata, require_unlocked


@dataclass(frozen=True)
class _Partition:
    """A store directory or a table file whose name is `part-I-of-N`, apart from an extension."""

    path: Path

    @property
    def count(self) -> str:
        """The digits of N."""
        return self.path.name.partition(".")[0].rpartition("-")[2]

    @property
    def metadata_directory(self) -> Path:
        if self.path.is_dir():
            return self.path / METADATA_DIRECTORY
        return self.path.parent / METADATA_DIRECTORY / self.path.name

    @property
    def paths(self) -> list[Path]:
        return [self.path] if self.path.is_dir() else [self.path, self.metadata_directory]

    @property
    def is_finished(self) -> bool:
        return self.path.is_file() or (self.path / "index.parquet").is_file()

    def find_locks(self) -> list[Path]:
        return [path for pattern in (LOCK_NAME, f"*.{LOCK_NAME}") for path in self.metadata_directory.glob(pattern)]

    def read_settings(self) -> ReceiptSettings:
        """Return the settings that all partitions of an array have in common."""
        receipt = read_receipt(self.metadata_directory / RECEIPT_FILE_NAME)
        return {key: value for key, value in receipt.get("settings", receipt).items() if key != "shard"}

    def belongs_to(self, count: str, settings: ReceiptSettings) -> bool:
        """Return whether this is a partition of an array of `count` jobs with `settings`."""
        return self.count == count and not find_changed_keys(self.read_settings(), settings)


def _find_partitions(directory: Path) -> list[_Partition]:
    return [_Partition(path) for path in sorted(directory.glob(STORE_PARTITION_PATTERN))]


def commit_partitions(
    directory: Path, name: str, receipt: ReceiptSettings | None = None, unpartitioned_patterns: tuple[str, ...] = ()
) -> None:
    """Move the finished partition `name`, and all others of its array, from the staging area to `directory`.

    If `directory` contains an output that they cannot be combined with, they stay in the staging area until the array
    is complete. The last job then replaces that output.

    Args:
        directory: The output directory of the array.
        name: The name of the directory or file that this job has staged. Its locks must have been released.
        receipt: The new receipt of `directory` itself, if it has one.
        unpartitioned_patterns: The glob patterns of an output that was written without `--shard`.
    """
    staging = StagingArea.for_directory(directory)
    with lock_directory_metadata(directory):
        staging.finish_commit()
        if not (own_partition := _Partition(staging.directory / name)).is_finished:
            return  # Another job has committed it.
        array = own_partition.count, own_partition.read_settings()
        staged = [
            partition
            for partition in _find_partitions(staging.directory)
            if partition.is_finished and partition.belongs_to(*array) and not is_locked(partition.find_locks())
        ]
        staged_names = {partition.path.name for partition in staged}
        previous = _find_partitions(directory)
        retained = [other for other in previous if other.path.name not in staged_names and other.belongs_to(*array)]
        replaced = [other for other in previous if other not in retained]
        unpartitioned_paths = [path for pattern in unpartitioned_patterns for path in directory.glob(pattern)]

        missing_count = int(own_partition.count) - len(staged) - sum(other.is_finished for other in retained)
        if missing_count and (unpartitioned_paths or any(not other.belongs_to(*array) for other in replaced)):
            logger.info(
                f"{directory}: keeps its previous results until every --shard has finished with --force "
                f"({missing_count} remaining)."
            )
            return
        require_unlocked(staging.metadata_directory.glob(f"*.{LOCK_NAME}"), directory)
        require_unlocked((lock for other in replaced for lock in other.find_locks()), directory)
        staged_paths = [path for partition in staged for path in partition.paths]
        if receipt:
            staged_paths.append(staging.directory / METADATA_DIRECTORY / RECEIPT_FILE_NAME)
            staged_paths[-1].parent.mkdir(exist_ok=True)
            write_json(staged_paths[-1], receipt)
        staging.commit(staged_paths, [*unpartitioned_paths, *(path for other in replaced for path in other.paths)])
