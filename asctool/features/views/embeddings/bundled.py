"""The names of the embeddings that the bundled models provide.

A stored view name must always refer to the same network, whereas `--embedding builtin` refers to the current built-in
model. The stored name is therefore `builtin-` followed by the start of the model file's SHA-256. The plain name
`builtin`, which release 0.2.0 stored, refers to that release's network.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from asctool.errors import AsctoolError
from asctool.pretrained import BUILTIN_MODEL, BUNDLED_MODEL_PATHS, RESEARCH_MODEL, compute_sha256

BUNDLED_EMBEDDINGS = (RESEARCH_MODEL, BUILTIN_MODEL)
"""The values of `--embedding` that name a bundled model."""
_HASH_LENGTH = 8
_STORED_NAME_PATTERN = re.compile(rf"{BUILTIN_MODEL}(-[0-9a-f]{{{_HASH_LENGTH}}})?")


@cache
def get_stored_name(model_path: Path) -> str:
    """Return the name that stores and models use for the embedding of the bundled model at `model_path`."""
    if model_path == BUNDLED_MODEL_PATHS[RESEARCH_MODEL]:
        return BUILTIN_MODEL
    return f"{BUILTIN_MODEL}-{compute_sha256(model_path)[:_HASH_LENGTH]}"


def is_bundled_embedding(stored_name: str) -> bool:
    """Return whether `stored_name` refers to a bundled model of any release."""
    return bool(_STORED_NAME_PATTERN.fullmatch(stored_name))


def find_bundled_model(stored_name: str) -> Path:
    """Return the path of the bundled model that provides the embedding `stored_name`."""
    for model_name in BUNDLED_EMBEDDINGS:
        if get_stored_name(BUNDLED_MODEL_PATHS[model_name]) == stored_name:
            return BUNDLED_MODEL_PATHS[model_name]
    raise AsctoolError(
        f"the embedding {stored_name} is not included in this release of asctool; use the release that extracted it"
    )


def read_bundled_settings(stored_name: str) -> Any:
    """Return the serialized settings of the bundled model that provides the embedding `stored_name`."""
    with np.load(find_bundled_model(stored_name)) as arrays:
        return json.loads(arrays["settings"].item())
