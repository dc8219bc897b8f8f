"""Loads front-end settings by name or from a JSON file."""

from pathlib import Path

from asctool.errors import AsctoolError, UsageError
from asctool.features.frontend import FRONTENDS, Frontend
from asctool.files.atomic import read_json
from asctool.files.sources import PathLike
from asctool.settings import parse_settings


def load_frontend(name: PathLike) -> Frontend:
    """Return the built-in front end `name`, or the one in the JSON file `name`.

    Keys that a file omits take the papers' values, and `remove_dc` defaults to true.
    """
    if str(name) in FRONTENDS:
        return FRONTENDS[str(name)]
    if not Path(name).exists():
        raise UsageError(f"--frontend {name}: no such file or name; pass a JSON file or one of {', '.join(FRONTENDS)}")
    try:
        values = read_json(Path(name))
        return parse_settings(Frontend, {"remove_dc": True} | values if isinstance(values, dict) else values)
    except ValueError as error:
        raise AsctoolError(f"{name}: {error}") from None
