"""The `--columns` option, which assigns roles to the columns of label tables."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from asctool.errors import UsageError
from asctool.files.tables.layout import find_column, normalize_column_name

IGNORE = "ignore"
"""The role of any number of columns that are only metadata."""
ROLES = ("file", "label", "start", "end", "duration", "fold", "recording", "present", IGNORE)

ColumnsArgument = str | Mapping[str, str | int] | Sequence[str]
"""One or several values of `--columns`, or a mapping from role to header or 1-based position."""


@dataclass(frozen=True)
class ColumnMapping:
    """One value of `--columns`."""

    assignments: tuple[tuple[str, str], ...]
    """Pairs of a role and a column reference, which is a header or a 1-based position."""

    @classmethod
    def parse(cls, argument: ColumnsArgument | None) -> tuple[Self, ...]:
        """Return one mapping for each value in `argument`."""
        if not argument:
            return ()
        if isinstance(argument, Mapping):
            return (cls(tuple((role, str(reference)) for role, reference in argument.items())),)
        texts = [argument] if isinstance(argument, str) else argument
        return tuple(cls(tuple(map(_parse_assignment, text.split(",")))) for text in texts)

    def __post_init__(self) -> None:
        roles = [role for role, _ in self.assignments]
        for role, reference in self.assignments:
            if role not in ROLES or not reference:
                raise UsageError(f"--columns {self}: expected ROLE=COLUMN,... with the roles {', '.join(ROLES)}")
            if role != IGNORE and roles.count(role) > 1:
                raise UsageError(f"--columns {self}: has {role} twice; pass one --columns for each table layout")

    def __str__(self) -> str:
        """Return the option's value, quoted for a shell."""
        return shlex.quote(",".join(f"{role}={reference}" for role, reference in self.assignments))

    @classmethod
    def from_headers(cls, roles: Iterable[tuple[str, str]], headers: Sequence[str]) -> Self:
        """Return a mapping that selects the pairs of role and header in `roles` from a table with `headers`."""

        def format_reference(header: str) -> str:
            for reference in header, normalize_column_name(header):
                is_parsable = reference.isprintable() and "," not in reference and reference == reference.strip() != ""
                if is_parsable and _find_header(reference, headers, allows_positions=False) == header:
                    return reference
            return str(headers.index(header) + 1)

        return cls(tuple((role, format_reference(header)) for role, header in roles))

    @property
    def names(self) -> list[str]:
        """The references that are not positions."""
        return [reference for _, reference in self.assignments if not reference.isdecimal()]

    def resolve(self, headers: Sequence[str], allows_positions: bool) -> dict[str, str] | None:
        """Return the role of each referenced column by header, or None if `headers` lacks one of the columns."""
        role_by_header: dict[str, str] = {}
        for role, reference in self.assignments:
            if (header := _find_header(reference, headers, allows_positions)) is None:
                return None
            if role_by_header.setdefault(header, role) != role:
                raise UsageError(f"--columns {self}: assigns two roles to the column {header}; remove one")
        return role_by_header


def _parse_assignment(text: str) -> tuple[str, str]:
    role, _, reference = text.partition("=")
    return role.strip(), reference.strip()


def _find_header(reference: str, headers: Sequence[str], allows_positions: bool) -> str | None:
    if reference in headers:
        return reference
    if reference.isdecimal():
        return headers[int(reference) - 1] if allows_positions and 1 <= int(reference) <= len(headers) else None
    return find_column(headers, [normalize_column_name(reference) or reference])
