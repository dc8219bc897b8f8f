"""Replaces an output that consists of several files: they are written to a staging directory, and then committed."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from asctool.errors import AsctoolError
from asctool.files.atomic import read_json, replace_file, write_json
from asctool.files.run_metadata import METADATA_DIRECTORY

STAGING_DIRECTORY_NAME = ".staging"
LOCK_NAME = "lock"
"""The name or the suffix of every lock file. A commit neither moves nor replaces these files."""


@dataclass(frozen=True)
class StagingArea:
    """A directory in `metadata_directory` that has the layout of `root`, and contains replacements for its files.

    A commit first records all of its steps in a plan. If it is interrupted, `finish_commit` completes it, so readers
    and writers that call `finish_commit` first find either the old output or the new one.
    """

    root: Path
    metadata_directory: Path

    @classmethod
    def for_directory(cls, directory: Path) -> Self:
        """Return the staging area of the output directory `directory`."""
        return cls(directory, directory / METADATA_DIRECTORY)

    @property
    def directory(self) -> Path:
        return self.metadata_directory / STAGING_DIRECTORY_NAME

    @property
    def _plan_path(self) -> Path:
        return self.metadata_directory / ".commit.json"

    def commit(self, staged_paths: list[Path], old_paths: Iterable[Path]) -> None:
        """Move the files in `staged_paths` to `root`, in order. Then delete the remainder of `old_paths`."""
        moved_names = [file.relative_to(self.directory) for path in staged_paths for file in _list_files(path)]
        deleted_names = {path.relative_to(self.root) for path in staged_paths}
        for path in old_paths:
            is_merged = (self.directory / path.relative_to(self.root)).is_dir()
            deleted_names.update(file.relative_to(self.root) for file in (_list_files(path) if is_merged else [path]))
        deleted_names.difference_update(moved_names)
        write_json(self._plan_path, {"move": list(map(str, moved_names)), "delete": list(map(str, deleted_names))})
        try:
            self.finish_commit()
        except AsctoolError:
            if (self.directory / moved_names[0]).exists():  # Nothing was moved, so the old output remains valid.
                self._plan_path.unlink()
            raise

    def finish_commit(self) -> None:
        """Execute the plan of a commit, if there is one. Each step is idempotent, so this needs no lock."""
        try:
            plan = read_json(self._plan_path)
        except OSError:
            return
        for name in (*plan["move"], *plan["delete"]):
            # The output may have come from someone else, so its plan must not affect any other directory.
            paths = self.root / name, self.directory / name
            if ".." in Path(name).parts or not all(
                path.parent.resolve().is_relative_to(self.root.resolve()) for path in paths
            ):
                raise AsctoolError(
                    f"{self._plan_path}: refers to {name}, which is outside {self.root}; delete the plan"
                )
        for name in plan["move"]:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                replace_file(self.directory / name, self.root / name)
        for name in plan["delete"]:
            delete_path(self.root / name)
        self._plan_path.unlink(missing_ok=True)


def _list_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, and otherwise the files below it, except locks."""
    if path.is_file():
        return [path]
    return [Path(parent, name) for parent, _, names in os.walk(path) for name in names if not name.endswith(LOCK_NAME)]


def delete_path(path: Path) -> None:
    """Delete the file, symbolic link or directory tree `path`, if it exists."""
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
