"""The options that decide which audio an HTML page contains. This module imports no large library."""

from dataclasses import dataclass

from asctool.errors import UsageError

_MAX_EXCERPT_COUNT = 2000


@dataclass(frozen=True)
class ExcerptOptions:
    """The values of `--excerpts` and `--include-speech`."""

    max_count: int
    include_speech: bool

    def __post_init__(self) -> None:
        if not 0 <= self.max_count <= _MAX_EXCERPT_COUNT:
            raise UsageError(
                f"--excerpts must be from 0 to {_MAX_EXCERPT_COUNT}, not {self.max_count}; split the table to get more"
            )
