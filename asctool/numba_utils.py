"""Numba compilation for the few loops that no library implements."""

from collections.abc import Callable
from typing import Any, cast

import numba


def compile_cached[Function: Callable[..., Any]](**options: object) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function with `numba.njit(**options)` and releases the GIL.

    Numba caches the machine code next to the source file or, if that is read-only, in the user's cache directory.
    """

    def decorator(function: Function) -> Function:
        try:
            return cast(Function, numba.njit(cache=True, nogil=True, **options)(function))
        except RuntimeError:  # Neither cache directory is writable.
            return cast(Function, numba.njit(nogil=True, **options)(function))

    return decorator
