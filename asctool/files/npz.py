"""Reads NPY and NPZ files without pickles, and validates an array's size before allocating it."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from asctool.arrays import FloatArray
from asctool.errors import InvalidInputError

_MAX_ARRAY_BYTES = 1 << 30


@contextmanager
def translate_numpy_errors() -> Iterator[None]:
    """Convert the exceptions that reading a damaged NPY or NPZ file raises to InvalidInputError."""
    try:
        yield
    except KeyError as error:
        raise InvalidInputError(f"is missing an array: {error.args[0]}") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, TokenError, NotImplementedError) as error:
        raise InvalidInputError(f"is damaged, or is not a NumPy file ({error})") from None


def _read_array(file: IO[bytes]) -> Any:
    """Return the array in the NPY file `file`. Raise InvalidInputError if its header declares more than 1 GiB."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if (size := math.prod(shape) * max(dtype.itemsize, 1)) > _MAX_ARRAY_BYTES:
        raise InvalidInputError(f"contains an array of {size / 2**30:.1f} GiB, over the limit of 1 GiB")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def read_npz_array(archive: zipfile.ZipFile, key: str) -> Any:
    """Return the array `key` of an NPZ archive."""
    with archive.open(f"{key}.npy") as file:
        return _read_array(file)


def to_feature_array(array: Any) -> FloatArray:
    """Validate `array`, (frames, bands) or (channels, frames, bands), and return it as float32 with three axes."""
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "fiub":
        raise InvalidInputError(f"contains {array.dtype} of shape {array.shape}, not a numeric array of frames x bands")
    if array.size * 4 > _MAX_ARRAY_BYTES:
        raise InvalidInputError(
            f"contains an array of {array.size / 2**28:.1f} GiB as float32, over the limit of 1 GiB"
        )
    features = np.ascontiguousarray(array.reshape(-1, *array.shape[-2:]), np.float32)
    if not np.isfinite(features).all():
        raise InvalidInputError("contains NaN or infinite values")
    return features


def read_logmel(path: str) -> FloatArray:
    """Read a log-mel as (channels, frames, bands). If an NPZ file has several arrays, it is the one named `logmel`."""
    with translate_numpy_errors():
        if path.lower().endswith(".npy"):
            with open(path, "rb") as file:
                return to_feature_array(_read_array(file))
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            return to_feature_array(read_npz_array(archive, keys[0] if len(keys) == 1 else "logmel"))
