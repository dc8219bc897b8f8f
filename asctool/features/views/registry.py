"""Look up a view by its name. To add a view, write its module and register it here."""

import re
from functools import cache

from asctool.errors import UsageError
from asctool.features.views.background import BackgroundView
from asctool.features.views.base import CustomView, View
from asctool.features.views.embeddings.view import EMBEDDING_PREFIX, EmbeddingView
from asctool.features.views.hpss import MedianHpssView, NmfHpssView
from asctool.features.views.mono import MonoView
from asctool.features.views.stereo import LeftRightView, MidSideView

_VIEW_CLASSES: dict[str, type[View]] = {
    "mono": MonoView,
    "lr": LeftRightView,
    "ms": MidSideView,
    "hpss": NmfHpssView,
    "hpss-median": MedianHpssView,
}
_BACKGROUND_PATTERN = re.compile(r"bs:(?P<frames>[1-9]\d{0,2})x(?P<bands>[1-9]\d?)")


@cache
def get_view(name: str) -> View:
    """Return the view called `name`. An unrecognized name results in a `CustomView`."""
    if name in _VIEW_CLASSES:
        return _VIEW_CLASSES[name](name)
    if kernel := _BACKGROUND_PATTERN.fullmatch(name):
        return BackgroundView(name, int(kernel["frames"]), int(kernel["bands"]))
    return EmbeddingView(name) if name.startswith(EMBEDDING_PREFIX) else CustomView(name)


def is_known_view(name: str) -> bool:
    """Return whether asctool can compute the view called `name`."""
    return not isinstance(get_view(name), CustomView)


def require_known_view(name: str) -> None:
    """Raise `UsageError` unless asctool can compute the view called `name`."""
    if not is_known_view(name):
        raise UsageError(
            f"--view {name!r} is unknown; choose from {', '.join(_VIEW_CLASSES)}, or bs:FRAMESxBANDS up to bs:999x99"
        )
