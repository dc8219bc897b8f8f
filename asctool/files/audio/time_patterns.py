"""Find a time in a file name with a pattern in the syntax of `strptime`, as passed to `--time-pattern`."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from asctool.errors import UsageError

_UNIX_TIME_DIRECTIVE = "%s"  # from C's `strptime`; Python's lacks it
_TWO_DIGIT_DIRECTIVES = ("%m", "%d", "%H", "%I", "%M", "%S")
_REGEX_BY_DIRECTIVE = {
    "%Y": r"\d{4}",
    "%y": r"\d\d",
    "%b": "[a-z]{3}",
    "%B": "[a-z]{3,9}",
    "%j": r"\d{3}",
    **dict.fromkeys(_TWO_DIGIT_DIRECTIVES, r"\d\d"),
    "%p": "[ap]m",
    "%f": r"\d{1,6}",
    "%z": r"(?:Z|[+-]\d\d:?\d\d)",
    _UNIX_TIME_DIRECTIVE: r"\d{9,10}",
    "%%": "%",
}


def validate_time_pattern(pattern: str | None) -> None:
    """Raise `UsageError` unless `pattern` is None, or has supported directives that determine a date."""
    if pattern is None or pattern == _UNIX_TIME_DIRECTIVE:
        return
    directives = [directive for directive in re.findall("%.?", pattern) if directive != "%%"]
    letters = {directive[1:] for directive in directives}
    if unknown_directives := [directive for directive in directives if directive not in _REGEX_BY_DIRECTIVE]:
        cause = f"has the unsupported directive {unknown_directives[0]}; use {' '.join(_REGEX_BY_DIRECTIVE)}"
    elif "s" in letters:
        cause = "has %s and other text; pass %s alone"
    elif len(letters) < len(directives):
        cause = "repeats a directive; %m is the month, and %M the minute"
    elif not (letters & set("Yy") and ("j" in letters or ("d" in letters and letters & set("mbB")))):
        cause = "lacks the year, the month or the day; pass a pattern such as %d%m%y_%H%M%S"
    elif ("I" in letters) != ("p" in letters):
        cause = "has only one of %I and %p; use both for a 12-hour clock, or %H for a 24-hour clock"
    else:
        return
    raise UsageError(f"--time-pattern {pattern!r} {cause}")


@lru_cache
def _compile_time_pattern(pattern: str) -> re.Pattern[str]:
    """Return a regular expression whose group 1 is each candidate for `pattern`, including overlapping ones."""
    parts = re.split("(%.)", pattern)  # literal text at even indices, and directives at odd ones
    regex = re.escape(parts[0])
    for index in range(1, len(parts), 2):
        # A number can omit its leading zero only if literal text separates it from the other fields.
        is_delimited = (index == 1 or parts[index - 1]) and (index == len(parts) - 2 or parts[index + 1])
        regex += _REGEX_BY_DIRECTIVE[parts[index]]
        regex += "?" if is_delimited and parts[index] in _TWO_DIGIT_DIRECTIVES else ""
        regex += re.escape(parts[index + 1])
    outside_number = r"(?:(?<!\d)|(?!\d))"
    return re.compile(f"{outside_number}(?=({regex}){outside_number})", re.IGNORECASE | re.ASCII)


def find_pattern_time(text: str, pattern: str) -> tuple[datetime, int, int] | None:
    """Return the first valid time in `text` that matches `pattern`, with its start and stop indices, or None."""
    for match in _compile_time_pattern(pattern).finditer(text):
        if pattern == _UNIX_TIME_DIRECTIVE:
            return datetime.fromtimestamp(int(match[1]), UTC), *match.span(1)
        with suppress(ValueError):
            if 1900 < (time := datetime.strptime(match[1], pattern)).year < 2200:
                return time, *match.span(1)
    return None
