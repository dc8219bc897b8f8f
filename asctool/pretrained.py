"""The pretrained networks: the bundled models, and the record by which stores and models identify a network."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

BUNDLED_DIRECTORY = Path(__file__).with_name("builtin")
STUDENT_PATH = BUNDLED_DIRECTORY / "student.npz"
BUILTIN_MODEL = "builtin"
RESEARCH_MODEL = "places-research"
BUNDLED_MODEL_PATHS = {
    BUILTIN_MODEL: BUNDLED_DIRECTORY / "open-places.npz",
    RESEARCH_MODEL: BUNDLED_DIRECTORY / "places.npz",
    "tut2016": BUNDLED_DIRECTORY / "tut2016.npz",
}
"""The file of each model name. Stored outputs refer to a file's hash, so a new model always gets a new file."""


@dataclass(frozen=True)
class PretrainedNetwork:
    """A network that a store or a model depends on. The field names are keys in stored files."""

    name: str = ""
    """An embedding view, `pretrained` for the network of that member, `teacher` or `init`."""
    sha256: str = ""
    """The hash of the network's weight files."""


def compute_sha256(*paths: Path) -> str:
    """Return the SHA-256 of the concatenated files `paths`, in hexadecimal."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
