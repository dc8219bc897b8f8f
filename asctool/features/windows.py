"""Split the features of a stretch into the windows that a model scores."""

import numpy as np

from asctool.arrays import FloatArray, IntArray

MAX_TAIL_FRAMES = 2
"""The maximum number of trailing frames that are dropped instead of scored in an additional window."""


def compute_window_starts(frame_count: int, window_frames: int) -> IntArray:
    """Return the start frames of non-overlapping windows.

    If more than `MAX_TAIL_FRAMES` frames remain, one overlapping window is appended that ends at `frame_count`.
    """
    max_start = frame_count - window_frames
    starts = np.arange(0, max(1, max_start + 1), window_frames)
    return np.append(starts, max_start) if max_start - starts[-1] > MAX_TAIL_FRAMES else starts


def take_windows(features: FloatArray, starts: IntArray, window_frames: int) -> FloatArray:
    """Return windows, (windows, channels, window_frames, bands), of `features`, (channels, frames, bands).

    Features that are shorter than a window are tiled.
    """
    windows = features.take(starts[:, None] + np.arange(window_frames), axis=1, mode="wrap")
    return np.ascontiguousarray(windows.swapaxes(0, 1), np.float32)


def compute_window_times(
    starts: IntArray, window_frames: int, frame_rate: float, duration_s: float
) -> tuple[FloatArray, FloatArray]:
    """Return the start and end of each window in seconds within the stretch. The last window ends at `duration_s`."""
    ends_s = np.minimum((starts + window_frames) / frame_rate, duration_s)
    ends_s[-1] = duration_s
    return starts / frame_rate, ends_s


def compute_block_ranges(
    block_count: int, duration_s: float, starts_s: FloatArray, ends_s: FloatArray
) -> tuple[IntArray, IntArray]:
    """Return the start and stop indices of the blocks whose centers lie in each window, with at least one block each.

    The stretch of `duration_s` seconds consists of `block_count` equal blocks.
    """
    blocks_per_second = block_count / duration_s
    start_blocks = np.minimum(np.rint(starts_s * blocks_per_second).astype(int), block_count - 1)
    stop_blocks = np.rint(ends_s * blocks_per_second).astype(int)
    return start_blocks, np.minimum(np.maximum(stop_blocks, start_blocks + 1), block_count)


def compute_mean_power(power: FloatArray, duration_s: float, starts_s: FloatArray, ends_s: FloatArray) -> FloatArray:
    """Return each window's mean of `power`, (..., blocks), which spans the stretch. 0 is silence, NaN is unknown."""
    start_blocks, stop_blocks = compute_block_ranges(power.shape[-1], duration_s, starts_s, ends_s)
    padded = np.concatenate([power, np.zeros((*power.shape[:-1], 1))], axis=-1)
    sums = np.add.reduceat(padded, np.column_stack([start_blocks, stop_blocks]).ravel(), axis=-1)[..., ::2]
    return np.asarray(sums / (stop_blocks - start_blocks))


def estimate_logmel_power(logmel: FloatArray) -> FloatArray:
    """Return the power of each frame of a precomputed `logmel`, (channels, frames, bands), whose level is unknown.

    The power is 0 if all values of the frame are at the dB floor, and otherwise NaN.
    """
    frame_maxima = logmel.max(axis=(0, 2))
    floor_db = max(-99.0, float(frame_maxima.max()) - 79.0)
    silent_mask = (frame_maxima == logmel.min(axis=(0, 2))) & (frame_maxima <= floor_db)
    return np.where(silent_mask, 0, np.nan).astype(np.float32)
