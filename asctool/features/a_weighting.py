"""A-weighted sound levels (IEC 61672-1) per 125 ms, over the full recorded bandwidth.

The IIR filter is evaluated in state-space form, as matrix products on blocks of samples. That is several times faster
than an FFT or `scipy.signal`, which also takes a second to import.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from asctool.arrays import FloatArray
from asctool.features.mel import frame_signal

ALevels = NDArray[np.int16]
"""A-weighted levels in units of 0.01 dBFS."""

LEVELS_PER_SECOND = 8
SILENCE_LEVEL = -32767
"""The level that marks digital silence."""

_HIGH_PASS_HZ = (20.598997, 20.598997, 107.65265, 737.86223)
_LOW_PASS_HZ = 12194.217
_FIR_HALF_WIDTH_S = 6.2e-5
_SAMPLES_PER_BLOCK = 32
_BLOCKS_PER_GROUP = 16
_BLOCKS_PER_BATCH = 1024  # a batch fits in the CPU cache
_WARM_UP_S = 0.0625  # the slowest pole decays by 50 dB in this time
_MIN_COEFFICIENT = 1e-9


def _compute_unnormalized_gain(frequencies_hz: FloatArray) -> FloatArray:
    """Return the standard's magnitude response, before it is normalized to 1 at 1 kHz."""
    high_pass_gain = np.prod([frequencies_hz / np.hypot(frequencies_hz, corner) for corner in _HIGH_PASS_HZ], axis=0)
    return np.asarray(high_pass_gain / (1 + (frequencies_hz / _LOW_PASS_HZ) ** 2))


def _design_filter(sample_rate: int) -> tuple[FloatArray, FloatArray]:
    """Return the poles of the four high-pass sections, and FIR taps fitted to the remainder of the standard's curve.

    The usual bilinear transform would be several dB too low at 16 kHz.
    """
    poles = np.exp(-2 * np.pi * np.array(_HIGH_PASS_HZ) / sample_rate)
    max_hz = 0.45 * sample_rate
    frequencies_hz = np.concatenate([np.geomspace(10, max_hz, 100), np.linspace(10, max_hz, 300)])
    delay = np.exp(-2j * np.pi * frequencies_hz / sample_rate)
    gain = np.abs(np.prod([(1 - delay) / (1 - pole * delay) for pole in poles], axis=0))
    target_gain = _compute_unnormalized_gain(frequencies_hz) / _compute_unnormalized_gain(np.array(1000.0))
    half_width = max(3, math.ceil(_FIR_HALF_WIDTH_S * sample_rate))
    basis = np.cos(2 * np.pi / sample_rate * np.outer(frequencies_hz, np.arange(-half_width, half_width + 1)))
    return poles, np.linalg.lstsq(basis * (gain / target_gain)[:, None], np.ones(len(frequencies_hz)))[0]


@dataclass(frozen=True)
class _BlockFilter:
    """The filter's state-space matrices. The inputs of a block are its samples and the look-ahead of the FIR taps."""

    to_output: FloatArray
    """(inputs + order, samples): maps a block's inputs and initial state to its output."""
    to_state: FloatArray
    """(samples, order): maps a block's samples to their contribution to its final state."""
    within_group: FloatArray
    """Maps the contributions of a group's blocks to the initial state of each block and the group's final state."""
    into_group: FloatArray
    """Maps a group's initial state to the initial state of each of its blocks."""
    across_groups: list[FloatArray]
    """The state transitions over 1, 2, 4, ... groups, as long as they are not negligible."""


def _to_float32(matrix: FloatArray) -> FloatArray:
    """Convert `matrix` to float32. Tiny coefficients become 0, because denormal floats are slow."""
    return np.where(np.abs(matrix) < _MIN_COEFFICIENT, 0, matrix).astype(np.float32, "C")


@cache
def _build_block_filter(sample_rate: int) -> _BlockFilter:
    """Derive the matrices by filtering one block with a unit impulse in each input and each state variable."""
    poles, taps = _design_filter(sample_rate)
    input_count = _SAMPLES_PER_BLOCK + len(taps) - 1
    impulses = np.eye(input_count + len(poles))
    state = list(impulses[input_count:])
    outputs = []
    for sample_index, value in enumerate(impulses[:input_count]):
        if sample_index == _SAMPLES_PER_BLOCK:
            final_state = np.array(state)
        for section, pole in enumerate(poles):
            value, state[section] = value - state[section], pole * state[section] + (1 - pole) * value
        outputs.append(value)
    to_output = np.array([taps @ outputs[start : start + len(taps)] for start in range(_SAMPLES_PER_BLOCK)]).T
    transitions = [
        np.linalg.matrix_power(final_state[:, input_count:].T, block_count)
        for block_count in range(_BLOCKS_PER_GROUP + 1)
    ]
    within_group = [
        [0 * transitions[0]] * (block_index + 1) + transitions[: _BLOCKS_PER_GROUP - block_index]
        for block_index in range(_BLOCKS_PER_GROUP)
    ]
    across_groups = [transitions[-1]]
    while np.abs(across_groups[-1]).max() > 1e-5:
        across_groups.append(across_groups[-1] @ across_groups[-1])
    return _BlockFilter(
        to_output=_to_float32(to_output),
        to_state=_to_float32(final_state[:, :_SAMPLES_PER_BLOCK].T),
        within_group=_to_float32(np.block(within_group)),
        into_group=_to_float32(np.hstack(transitions[:-1])),
        across_groups=list(map(_to_float32, across_groups[:-1])),
    )


def _compute_initial_states(blocks: FloatArray, matrices: _BlockFilter) -> FloatArray:
    """Return the filter state, (signals, blocks, order), at the start of each of `blocks`, (signals, blocks, samples).

    One matrix product propagates the state within a group, and a parallel prefix scan propagates it across groups.
    """
    signal_count, block_count, _ = blocks.shape
    order = matrices.to_state.shape[1]
    group_count = math.ceil(block_count / _BLOCKS_PER_GROUP)
    contributions = np.zeros((signal_count, group_count, _BLOCKS_PER_GROUP * order), np.float32)
    by_block: FloatArray = contributions.reshape(signal_count, -1, order)[:, :block_count]
    np.matmul(blocks, matrices.to_state, out=by_block)
    local_states = contributions @ matrices.within_group
    group_states = np.zeros((signal_count, group_count, order), np.float32)
    group_states[:, 1:] = local_states[:, :-1, -order:]
    for exponent, transition in enumerate(matrices.across_groups):
        group_states[:, 2**exponent :] += group_states[:, : -(2**exponent)] @ transition
    np.add(local_states[..., :-order], group_states @ matrices.into_group, out=contributions)
    return by_block


def _view_rows_as_items(matrix: FloatArray) -> NDArray[np.void]:
    """Return a view of `matrix` with one item per row. NumPy copies short rows faster in this form."""
    return matrix.view((np.void, matrix.shape[-1] * matrix.itemsize))[..., 0]


def _apply_a_weighting(signals: Sequence[FloatArray], sample_rate: int) -> FloatArray:
    """Return the A-weighted `signals` as rows. 62.5 ms of odd reflection suppress the start-up transient."""
    matrices = _build_block_filter(sample_rate)
    length = len(signals[0])
    warm_up_length = min(round(_WARM_UP_S * sample_rate), length - 1)
    input_count = len(matrices.to_output) - matrices.to_state.shape[1]
    block_count = math.ceil((warm_up_length + length) / _SAMPLES_PER_BLOCK)
    padded = np.empty((len(signals), (block_count - 1) * _SAMPLES_PER_BLOCK + input_count), np.float32)
    padded[:, : -length - warm_up_length] = 0
    for row, signal in zip(padded, signals):
        # The filter blocks DC, so an offset can be subtracted that makes the reflection start at 0.
        np.subtract(signal[warm_up_length], signal[warm_up_length:0:-1], out=row[-length - warm_up_length : -length])
        np.subtract(signal, 2 * signal[0] - signal[warm_up_length], out=row[-length:])
    filtered = padded[:, : block_count * _SAMPLES_PER_BLOCK]
    blocks = filtered.reshape(len(signals), block_count, _SAMPLES_PER_BLOCK, copy=False)
    states = _view_rows_as_items(_compute_initial_states(blocks, matrices))
    buffer = np.empty((_BLOCKS_PER_BATCH, len(matrices.to_output)), np.float32)
    buffer_inputs = _view_rows_as_items(buffer[:, :input_count])
    buffer_states = _view_rows_as_items(buffer[:, input_count:])
    for index, row in enumerate(padded):
        inputs = _view_rows_as_items(frame_signal(row, input_count, _SAMPLES_PER_BLOCK))
        for start in range(0, block_count, _BLOCKS_PER_BATCH):
            batch = slice(start, start + _BLOCKS_PER_BATCH)
            buffer_inputs[: block_count - start] = inputs[batch]
            buffer_states[: block_count - start] = states[index, batch]
            # The output replaces the samples, because no later block reads them.
            np.matmul(buffer[: block_count - start], matrices.to_output, out=blocks[index, batch])
    return filtered[:, -length:]


def compute_a_levels(signals: Sequence[FloatArray], sample_rate: int) -> list[ALevels]:
    """Return the levels of equal intervals of about 125 ms that span each of `signals`, which have equal lengths.

    Digital silence is `SILENCE_LEVEL`. Each signal has its own matrix products, and so its own rounding.
    """
    count = max(1, round(len(signals[0]) * LEVELS_PER_SECOND / sample_rate))
    length, long_count = divmod(len(signals[0]), count)  # the first `long_count` intervals are one sample longer
    edges = np.arange(count + 1) * length + np.minimum(np.arange(count + 1), long_count)
    weighted = _apply_a_weighting(signals, sample_rate)
    intervals = (
        weighted[:, : edges[long_count]].reshape(len(signals), long_count, length + 1),
        weighted[:, edges[long_count] :].reshape(len(signals), -1, length),
    )
    power = np.concatenate([np.vecdot(rows, rows) / rows.shape[2] for rows in intervals], axis=1)
    levels: ALevels = np.rint(1000 * np.log10(np.clip(power, 1e-30, 1e30))).astype(np.int16)
    # Only intervals that start with zeros are scanned in full.
    probe_indices = edges[:-1, None] + np.arange(min(4, length))
    for row, index in np.argwhere(~np.array([signal[probe_indices] for signal in signals]).any(axis=2)):
        if not signals[row][edges[index] : edges[index + 1]].any():
            levels[row, index] = SILENCE_LEVEL
    return list(levels)


def convert_levels_to_power(levels: ALevels) -> FloatArray:
    """Return the mean square for each of `levels`, with 0 for `SILENCE_LEVEL`."""
    return np.where(levels == SILENCE_LEVEL, 0, 10 ** (levels / 1000))
