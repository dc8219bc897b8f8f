"""Inference of classes and splits from the names of the directories that contain the clips."""

import os
from collections.abc import Sequence
from itertools import product

from asctool.datasets.labels.folds import is_split_name
from asctool.errors import AsctoolError, format_truncated_list, logger

SPLIT_USAGE = "`train` holds out the test clips only with --cv, and otherwise trains on all clips."

Directories = tuple[str, ...]
"""The directory components of a clip's path, outermost first."""


def split_common_directory(paths: Sequence[str]) -> tuple[str, list[str]]:
    """Return the deepest directory that contains all `paths` (with a trailing slash), and the paths relative to it."""
    posix_paths = [path.replace(os.sep, "/") for path in paths]
    prefix = os.path.commonprefix(posix_paths)  # noqa: RUF071 (`commonpath` rejects paths on different drives)
    directory = prefix[: prefix.rfind("/") + 1]
    return directory, [path[len(directory) :] for path in posix_paths]


def _get_directories(name: str) -> Directories:
    return tuple(name.split("/")[:-1])


def _find_split_level(paths: set[Directories]) -> int | None:
    """Return the first depth at which there are several directories, all with names like `Train`, `Test` or `fold1`.

    A directory `train` without another split beside it is a scene.
    """
    for level in range(min(map(len, paths), default=0)):
        names = {path[level].lower() for path in paths}
        if len(names) > 1 and all(map(is_split_name, names)):
            return level
    return None


def infer_directory_splits(names: Sequence[str]) -> list[str] | None:
    """Return the `fold` value of each clip in `names`, or None if no directory level defines a split."""
    if (level := _find_split_level(set(map(_get_directories, names)))) is None:
        return None
    splits = [_get_directories(name)[level] for name in names]
    logger.info(f"The directories {format_truncated_list(sorted(set(splits)), 12)} define the split. {SPLIT_USAGE}")
    return splits


def infer_directory_classes(names: Sequence[str], origin: str, has_several_roots: bool = False) -> list[str]:
    """Return the class of each clip in `names`. Raise an error if no directory level, or several, could be the class.

    With `has_several_roots`, the outermost directories can be separate data sets that contain the same classes.
    """
    paths = set(map(_get_directories, names))
    # A level that is the same for all clips, such as `audio/`, cannot be the class.
    constant_levels = [level for level in range(min(map(len, paths))) if len({path[level] for path in paths}) == 1]
    ignored_levels = {_find_split_level(paths), *constant_levels}
    candidates = {
        path: tuple(directory.strip() for level, directory in enumerate(path) if level not in ignored_levels)
        for path in paths
    }
    if unlabeled_names := [name for name in names if not candidates[_get_directories(name)]]:
        raise AsctoolError(
            f"{origin}: there is no label file, and the clips are not in one directory per class "
            f"({format_truncated_list(unlabeled_names, 2)}); pass --labels FILE or --label-regex"
        )
    outer_names, inner_names = (sorted({path[level] for path in candidates.values()}) for level in (0, -1))
    is_nested = any(len(set(path)) > 1 for path in candidates.values())
    if is_nested and not (has_several_roots and set(candidates.values()) == set(product(outer_names, inner_names))):
        example = next(name for name in names if len(set(candidates[_get_directories(name)])) > 1)
        example_path = _get_directories(example)
        outer_level = [directory.strip() for directory in example_path].index(candidates[example_path][0])
        outer_options = f"--label-regex '^{'[^/]+/' * outer_level}([^/]+)/'"
        if all(len(path) > 1 for path in candidates.values()):
            outer_options += " --group-by '^(.+)/'"
        raise AsctoolError(
            f"{origin}: either directory of {example} could be its class; "
            f"for the classes {format_truncated_list(outer_names)} pass {outer_options}, "
            f"and for {format_truncated_list(inner_names)} pass --label-regex '([^/]+)/[^/]+$'"
        )
    logger.info(f"The directory names are used as classes: {format_truncated_list(inner_names, 6)}.")
    return [candidates[_get_directories(name)][-1] for name in names]
