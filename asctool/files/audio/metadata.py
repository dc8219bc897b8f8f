"""The metadata that describes an input file as a whole, and accompanies all results that are computed from it."""

import json
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class FileMetadata:
    """What a worker determines once per file. A field is None if it is unknown, as in results of earlier releases.

    The field names are serialized: they are JSON keys in journals, and fields of `IndexEntry`. To add a field, add it
    to both classes with a default, and set it in `FileTask.read_metadata`.
    """

    start_time: str | None = None
    """The clock time of the file's start, in ISO 8601 format."""
    calibration_db: float | None = None
    """The sound pressure level at full scale, according to the file's header."""
    audio_id: str | None = None
    """The result of `compute_audio_id`. A stream has none."""
    body_digest: str | None = None
    """The second result of `hash_file`. Only journals store it."""

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Invert `to_json`."""
        return cls(**json.loads(text))

    def to_index_fields(self) -> dict[str, Any]:
        """Return the values of `INDEX_FIELD_NAMES`."""
        return {name: getattr(self, name) for name in INDEX_FIELD_NAMES}

    def to_json(self) -> str:
        """Return the fields as a JSON object."""
        return json.dumps(vars(self))


INDEX_FIELD_NAMES = tuple(field.name for field in fields(FileMetadata) if field.name != "body_digest")
"""The fields that `IndexEntry` has too."""
