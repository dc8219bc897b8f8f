"""Finds the partitions of an output that the jobs of an array (`--shard I/N`) wrote."""

from pathlib import Path

from asctool.errors import AsctoolError, format_count
from asctool.files.staging import StagingArea

STORE_PARTITION_PATTERN = "part-[0-9]*-of-[0-9]*"


def find_complete_partitions(directory: Path, suffix: str = "") -> list[Path]:
    """Return the paths `part-I-of-N{suffix}` in `directory`, sorted. Raise if there are some, but not all N."""
    StagingArea.for_directory(directory).finish_commit()
    paths = sorted(directory.glob(f"part-[0-9]*-of-[0-9][0-9][0-9][0-9]{suffix}"))
    expected_counts = {int(path.relative_to(directory).parts[0].split("-")[3][:4]) for path in paths}
    if paths and expected_counts != {len(paths)}:
        raise AsctoolError(
            f"{directory}: contains {format_count(len(paths), 'finished part')} of "
            f"{' or '.join(map(str, sorted(expected_counts)))}; run every --shard I/N to completion, with the same N"
        )
    return paths
