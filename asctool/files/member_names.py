"""The names of ensemble members, by which weights are stored. Different systems never get the same name."""

import os
from collections.abc import Sequence
from pathlib import Path

from asctool.errors import format_truncated_list, logger

ENSEMBLE_NAME = "ensemble"
"""The `model` value of a row that combines several members."""


def is_valid_member_name(name: str) -> bool:
    """Return whether `name` is preserved in the `model` column of a table."""
    return name.isprintable() and name == name.strip() and name not in ("", ENSEMBLE_NAME) and "@" not in name


def disambiguate_member_names(names: Sequence[str], sources: Sequence[str]) -> list[str]:
    """Return `names`, with a suffix wherever several systems have the same name, as in `mono+default:narrow`.

    `sources` has the path of each name's system. The suffix comes from it, so it does not depend on the order.
    """
    new_names: dict[tuple[str, str], str] = {}
    for name in dict.fromkeys(names):
        paths = list(dict.fromkeys(source for other_name, source in zip(names, sources) if other_name == name))
        if len(paths) > 1:
            unique_names = [f"{name}:{suffix.replace('@', '_')}" for suffix in _shorten_paths(paths)]
            new_names |= {(name, path): unique_name for path, unique_name in zip(paths, unique_names)}
            logger.info(
                f"Several systems are named {name}, so they are called {format_truncated_list(unique_names, 12)}. "
                "`train --name` gives a system a permanent name."
            )
    return [new_names.get(key, key[0]) for key in zip(names, sources)]


def _shorten_paths(paths: list[str]) -> list[str]:
    """Return the fewest trailing components that distinguish the `paths`, without file extensions if possible."""
    components = [Path(os.path.splitext(path)[0] if os.path.isfile(path) else path).absolute().parts for path in paths]
    for count in range(1, max(map(len, components))):
        if len(set(suffixes := ["/".join(parts[-count:]) for parts in components])) == len(paths):
            return suffixes
    return paths
