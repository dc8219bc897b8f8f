"""Exceptions for failures that the user can fix, and helpers that format their messages.

Each message is one line that names the file, the cause and the remedy.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from itertools import islice

logger = logging.getLogger("asctool")

SkipCallback = Callable[[str], None]
"""A callback that receives one message for each input that was skipped or only partly processed."""


class AsctoolError(Exception):
    """The command cannot be completed with these inputs. This is the base class of the package's exceptions."""


class UsageError(AsctoolError):
    """An option is invalid, or conflicts with another option."""


class InvalidInputError(AsctoolError):
    """One input is unusable, but the others can still be processed. The caller adds the input's name to the message."""


def format_truncated_list(items: Iterable[object], limit: int = 3) -> str:
    """Join the first `limit` items with commas, and append `...` if there are more."""
    leading_items = [str(item) for item in islice(items, limit + 1)]
    return ", ".join(leading_items[:limit]) + (", ..." if len(leading_items) > limit else "")


def format_set_difference(actual: Collection[str], expected: Collection[str]) -> str:
    """Describe how `actual` differs from `expected`, as in `unexpected: bus; missing: car, park`."""
    unexpected = format_truncated_list(sorted(set(actual) - set(expected)))
    missing = format_truncated_list(sorted(set(expected) - set(actual)))
    return f"unexpected: {unexpected or 'none'}; missing: {missing or 'none'}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: `1 clip`, `2 clips`, `2 classes`."""
    plural = f"{noun}es" if noun.endswith(("s", "ch")) else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def require_choice(option: str, value: str, choices: Iterable[str]) -> None:
    """Raise UsageError if `value`, which was passed to `option`, is not one of `choices`."""
    if value not in choices:
        raise UsageError(f"{option} {value!r} is unknown; choose from {', '.join(choices)}")


def require_version(path: object, version: int, max_version: int) -> None:
    """Raise AsctoolError if the file at `path` has a format `version` above `max_version`."""
    if version > max_version:
        raise AsctoolError(
            f"{path}: written in format {version}, but this release reads only up to format {max_version}; "
            "upgrade asctool"
        )
