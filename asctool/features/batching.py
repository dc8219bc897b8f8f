"""Groups inputs for one NumPy call. On a short signal, the overhead of a call exceeds its arithmetic."""

from collections.abc import Callable, Hashable, Iterable


def group_by_key[Item](items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the groups of `items` that have equal keys. The groups and their items are in order of appearance."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return list(groups.values())
