"""Ensemble weights, and the JSON file that stores them by member name."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.arrow_utils import Column, factorize_column, to_string_array
from asctool.errors import AsctoolError, format_truncated_list, require_version
from asctool.files.atomic import read_json
from asctool.files.names import match_names
from asctool.files.sources import PathLike
from asctool.files.tables.schema import Seen

WEIGHTS_FORMAT = 1


def get_member_name(model_name: str) -> str:
    """Return the ensemble member of a model: `mono+han2016` for `mono+han2016@fold1-seed0`.

    Release 0.2.0 appended `#2` to the models of a second system with the same name. That suffix is kept.
    """
    return re.sub(r"(?<=.)@[^@#]*(?=(#\d+)?$)", "", model_name)


@dataclass(frozen=True)
class Weights:
    """The weight of each member of an ensemble."""

    by_member: dict[str, float]
    selected_on: tuple[str, ...] = ()
    """The clips whose labels were used to select the weights."""
    source_name: str = "the weights"
    """The path of the weights file, for messages."""
    fingerprints: tuple[int, ...] = ()
    """The fingerprints of `selected_on`, or empty unless every clip had one."""

    def get_model_weights(self, members: list[str]) -> list[float]:
        """Return one weight per model. `members` lists each model's member, whose weight its models share equally.

        Every member must have a weight, and every member with a positive weight must be in `members`.
        """
        unknown_members = [member for member in members if member not in self.by_member]
        missing_members = [member for member, weight in self.by_member.items() if weight and member not in members]
        if unknown_members or missing_members:
            raise AsctoolError(
                f"{self.source_name}: has weights for {format_truncated_list(self.by_member, 12)}, but the members are "
                f"{format_truncated_list(dict.fromkeys(members), 12)}; pass the same members, or select weights again, "
                "with a different `train --name` for each system"
            )
        return [self.by_member[member] / members.count(member) for member in members]

    def compute_seen(self, files: Column, fingerprints: FloatArray) -> IntArray:
        """Return `Seen.YES` for each row whose clip was used to select the weights, and `Seen.NO` for the others.

        Clips are matched by fingerprint. A row whose fingerprint is NaN is matched by its path in `files`.
        """
        seen_mask = np.isin(fingerprints, self.fingerprints)
        rows_without_fingerprint = np.flatnonzero(np.isnan(fingerprints) | (not self.fingerprints))
        if self.selected_on and len(rows_without_fingerprint):
            codes, names = factorize_column(files.take(rows_without_fingerprint))
            seen_mask[rows_without_fingerprint] = self._match_paths(names)[codes]
        return np.where(seen_mask, Seen.YES, Seen.NO).astype(np.int8)

    def _match_paths(self, names: Column) -> BoolArray:
        """Return whether each of `names` is in `selected_on`.

        The directories are compared too, because `match_names` alone can pair `dev/1.wav` with `eval/1.wav`.
        """
        indices = match_names(names, to_string_array(self.selected_on), self.source_name).tolist()
        return np.array(
            [
                index >= 0 and _has_same_directories(name, self.selected_on[index])
                for name, index in zip(names.to_pylist(), indices)
            ],
            bool,
        )

    def to_receipt(self) -> dict[str, object]:
        """Return the value that identifies these weights in a receipt."""
        return {
            "by_member": self.by_member,
            "selected_on": self.selected_on,
            "origin": self.source_name,
            **({"fingerprints": self.fingerprints} if self.fingerprints else {}),
        }

    def to_json(self) -> str:
        """Return the content of the weights file."""
        return json.dumps(
            {
                "format": WEIGHTS_FORMAT,
                "weights": self.by_member,
                "selected_on": self.selected_on,
                "fingerprints": self.fingerprints,
            },
            indent=1,
        )


def read_weights(path: PathLike) -> Weights:
    """Read a weights file, or a JSON object that maps member names to weights."""
    content = read_json(Path(path))
    if isinstance(content, dict) and "weights" in content:
        require_version(path, content.get("format", WEIGHTS_FORMAT), WEIGHTS_FORMAT)
    else:
        content = {"weights": content}
    weights = content["weights"]
    values = list(weights.values()) if isinstance(weights, dict) else []
    if not all(type(value) in (int, float) and 0 <= value < math.inf for value in values) or not any(values):
        raise AsctoolError(f"{path}: does not map member names to non-negative weights; create it with --save-weights")
    return Weights(weights, tuple(content.get("selected_on", ())), str(path), tuple(content.get("fingerprints", ())))


def _has_same_directories(path: str, other_path: str) -> bool:
    """Return whether the parent directories of one path are a suffix of those of the other, ignoring case."""
    directories = (PureWindowsPath(text.casefold()).parts[-2::-1] for text in (path, other_path))
    return all(name == other_name for name, other_name in zip(*directories))
