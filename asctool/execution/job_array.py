"""Job arrays: `--shard I/N` selects partition I of N of the work."""

from dataclasses import dataclass
from typing import Self

from asctool.errors import UsageError


@dataclass(frozen=True)
class JobPartition:
    """One of `count` partitions of a job. `index` counts from 1."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `I/N`. An index of 0 means N, so that job arrays that count from 0 also cover every partition."""
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) <= int(count) > 0):
            raise UsageError(f"--shard {text!r} is not I/N with I from 1 to N; pass, for example, --shard 2/8")
        return cls(int(index) or int(count), int(count))

    @property
    def name(self) -> str:
        """The name of the partition's output directory or file, without an extension."""
        return f"part-{self.index:04}-of-{self.count:04}"

    def contains(self, file_name: str) -> bool:
        """Return whether a file is in this partition. The name is hashed, so adding other files does not move it."""
        from xxhash import xxh3_64_intdigest

        return xxh3_64_intdigest(file_name.encode()) % self.count == self.index - 1
