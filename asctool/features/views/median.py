"""A median filter for float32 matrices, equal to `scipy.ndimage.median_filter` with reflected edges."""

from typing import Any

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.numba_utils import compile_cached

_COLUMNS_PER_BLOCK = 64


def apply_median_filter(matrix: FloatArray, height: int, width: int) -> FloatArray:
    """Return the median of the `height` x `width` neighborhood of each element of `matrix`."""
    if height == 1 and width > 1:
        return apply_median_filter(matrix.T, width, 1).T
    padding = [(size // 2, (size - 1) // 2) for size in (height, width)]
    padded = np.ascontiguousarray(np.pad(matrix, padding, mode="symmetric"), np.float32)
    output = np.empty(matrix.shape, np.float32)
    if width == 1:
        _filter_columns(padded, height, output)
    else:
        order = np.argsort(padded, axis=None)
        ranks = np.empty(padded.size, np.uint32)
        ranks[order] = np.arange(padded.size, dtype=np.uint32)
        _filter_ranks(ranks.reshape(padded.shape), padded.ravel()[order], height, width, output)
    return output


@compile_cached()
def _filter_columns(padded: FloatArray, height: int, output: FloatArray) -> None:
    """Write the sliding median of `height` rows to `output`, by maintaining a sorted window for each column.

    One branch-free pass removes the outgoing value and inserts the incoming one, so it vectorizes across columns.
    """
    for start in range(0, padded.shape[1], _COLUMNS_PER_BLOCK):
        width = min(_COLUMNS_PER_BLOCK, padded.shape[1] - start)
        window = np.full((height + 1, width), np.inf, np.float32)
        sentinels = np.full(width, np.inf, np.float32)
        predecessors = np.empty(width, np.float32)
        for row in range(padded.shape[0]):
            incoming = padded[row, start : start + width]
            outgoing = padded[row - height, start : start + width] if row >= height else sentinels
            predecessors[:] = -np.inf
            for rank in range(height):
                values, successors = window[rank], window[rank + 1]
                for column in range(width):
                    value, successor = values[column], successors[column]
                    retained = value if value < outgoing[column] else successor
                    new_value, predecessor = incoming[column], predecessors[column]
                    candidate = new_value if new_value > predecessor else predecessor
                    values[column] = candidate if candidate < retained else retained
                    predecessors[column] = retained
            if row >= height - 1:
                for column in range(width):
                    output[row - height + 1, start + column] = window[height // 2, column]


@compile_cached()
def _count_bits(word: Any) -> Any:
    """Return the number of set bits in the uint64 `word`. LLVM compiles this pattern to one instruction."""
    word -= (word >> np.uint64(1)) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64((word * np.uint64(0x0101010101010101)) >> np.uint64(56))


@compile_cached()
def _filter_ranks(ranks: IntArray, sorted_values: FloatArray, height: int, width: int, output: FloatArray) -> None:
    """Write the sliding 2-D median to `output`. `ranks` contains each element's index in `sorted_values`.

    The window is a bit set of ranks. The search for a median starts at the 64-bit word of the previous one, and
    `lower_count` is the number of set bits in all lower words.
    """
    median_index = height * width // 2
    bits = np.zeros(len(sorted_values) // 64 + 1, np.uint64)
    for column in range(output.shape[1]):
        bits[:] = 0
        word_index = lower_count = 0
        for row in range(ranks.shape[0]):
            for step in range(2 if row >= height else 1):  # step 0 adds the incoming row, step 1 removes the outgoing
                toggled_ranks = ranks[row - step * height, column : column + width]
                toggled_lower_count = 0
                for offset in range(width):
                    rank = np.uint64(toggled_ranks[offset])
                    bits[rank >> np.uint64(6)] ^= np.uint64(1) << (rank & np.uint64(63))
                    toggled_lower_count += int(rank) < word_index * 64
                lower_count += -toggled_lower_count if step else toggled_lower_count
            if row < height - 1:
                continue
            while lower_count > median_index:
                word_index -= 1
                lower_count -= _count_bits(bits[word_index])
            while lower_count + _count_bits(bits[word_index]) <= median_index:
                lower_count += _count_bits(bits[word_index])
                word_index += 1
            word = bits[word_index]
            for _ in range(median_index - lower_count):
                word &= word - np.uint64(1)  # clears the lowest set bit
            median_rank = word_index * 64 + _count_bits(~word & (word - np.uint64(1)))
            output[row - height + 1, column] = sorted_values[median_rank]
