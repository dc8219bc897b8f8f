"""Expand an AudioMoth triggered recording (`T.WAV`) by restoring the quiet intervals that it omits.

Each omitted interval is replaced by a marker of one sector (256 samples). Its first 32 samples encode the number of
omitted sectors as bits, least significant first, with -1 for 0 and 1 for 1. The other samples are 0.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from asctool.arrays import FloatArray
from asctool.files.audio.gaps import iter_silence

_SAMPLES_PER_SECTOR = 256
_INT16_STEP = np.float32(2**-15)
_MARKER_PATTERN = re.compile(rb"(?P<bits>[01]{23})0{9}_{224}")  # the 9 high bits are 0, because of WAV's 4 GiB limit


def expand_triggered_recording(blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
    """Yield the samples of `blocks`, each (samples, 1), with every marker replaced by the silence that it encodes."""
    buffer: FloatArray = np.zeros((0, 1), np.float32)
    for block in blocks:
        buffer = np.concatenate([buffer, block])
        position = 0
        for marker in _MARKER_PATTERN.finditer(_encode_as_text(buffer)):
            yield buffer[position : marker.start()]
            sector_count = int(marker["bits"][::-1], 2) or 1
            yield from iter_silence(sector_count * _SAMPLES_PER_SECTOR, channel_count=1)
            position = marker.end()
        stop = max(position, len(buffer) - _SAMPLES_PER_SECTOR)  # a marker can continue in the next block
        yield buffer[position:stop]
        buffer = buffer[stop:]
    yield buffer


def _encode_as_text(samples: FloatArray) -> bytes:
    """Return one character per sample: `0` for the int16 value -1, `1` for 1, `_` for 0, and otherwise a space."""
    masks = [samples == -_INT16_STEP, samples == _INT16_STEP, samples == 0]
    return np.select(masks, [np.uint8(code) for code in b"01_"], np.uint8(ord(" "))).tobytes()
