"""The digest that identifies a model in the receipts of `predict` and `export`.

Existing outputs can be resumed only while the digest of their model stays the same, so the hashed text is frozen. It
does not follow the names of classes or attributes, and omits the settings that were added in format 2. Declared
`outputs` and a `name` are appended, which leaves the digests of models without them unchanged.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from asctool.files.model import Model, read_model
from asctool.pretrained import BUNDLED_MODEL_PATHS, RESEARCH_MODEL
from asctool.settings import serialize_settings

_HASHED_KEYS = {
    "settings": ("ModelSettings", "classes window_s chain pool recipe fold seed origin notice format"),
    "chain": ("Chain", "frontend views stretch_s channel mwfd layout frame_rate"),
    "frontend": (
        "Frontend",
        "sample_rate n_fft win_length hop_length window n_mels f_min f_max mel_scale mel_norm power log "
        "peak_normalize top_db",
    ),
}
"""For each nested mapping of the stored settings: its title in the hashed text, and its keys in order."""


def compute_model_digest(model: Model) -> str:
    """Return the SHA-1 of the graph and the settings of `model`, in hexadecimal."""
    settings = serialize_settings(model.settings)
    text = _format_value("settings", settings) + (json.dumps(settings["outputs"]) if "outputs" in settings else "")
    return hashlib.sha1(model.graph + (text + settings.get("name", "")).encode()).hexdigest()


def describe_bundled_model_remedy(previous_settings: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Return the start of a remedy if only the previous receipt matches the built-in model of 0.2.0, or else ""."""
    model = read_model(BUNDLED_MODEL_PATHS[RESEARCH_MODEL])
    if "models" in previous_settings and "models" in settings:
        digest = compute_model_digest(model)
        if digest in previous_settings["models"] and digest not in settings["models"]:
            return f"to add to it, pass -m {RESEARCH_MODEL}; otherwise "
    config = serialize_settings(model.settings.feature_config)
    keys = "frontend", "views", "stretch_s"
    if all(previous_settings.get(key) == config[key] for key in keys) and any(
        settings.get(key) != config[key] for key in keys
    ):
        return f"to add to it, pass --like {RESEARCH_MODEL}; otherwise "
    return ""


def _format_value(key: str, value: Any) -> str:
    if not isinstance(value, Mapping):
        return repr(tuple(value) if isinstance(value, list) else value)
    title, keys = _HASHED_KEYS[key]
    return f"{title}({', '.join(f'{name}={_format_value(name, value[name])}' for name in keys.split())})"
