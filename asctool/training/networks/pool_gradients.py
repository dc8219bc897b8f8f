"""A sparse backward pass for a 3 x 3 convolution that is followed by 3 x 3 max pooling.

Eight of nine convolution outputs are discarded by the pooling, and have a gradient of zero. torch multiplies those
zeros too, whereas these kernels visit only the maxima.
"""

import threading
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from asctool.arrays import FloatArray, IntArray
from asctool.numba_utils import compile_cached
from asctool.training.networks.simd import LANES, ROW_SIZE, add_scaled, copy_vector, load_row, store_row

_CELLS_PER_BLOCK = 14  # pooled outputs whose inputs stay in the CPU cache while all kernels are applied
_numba_lock = threading.Lock()  # numba's `workqueue` threading layer does not support concurrent callers


@compile_cached()
def _allocate_aligned(height: int, width: int) -> FloatArray:
    """Return zeros of shape (height, width, `LANES`), aligned so that no vector spans two cache lines."""
    size = height * width * LANES
    buffer = np.zeros(size + LANES, np.float32)
    return buffer[LANES - np.intp(buffer.ctypes.data) // 4 % LANES :][:size].reshape(height, width, LANES)


@compile_cached()
def _accumulate_plane_gradients(
    plane: FloatArray,
    kernels: FloatArray,
    patch_offsets: IntArray,
    grad_output: FloatArray,
    grad_plane: FloatArray,
    grad_kernels: FloatArray,
) -> None:
    """Add to `grad_plane` and `grad_kernels` for `plane`, which is `LANES` padded input channels of one example.

    `patch_offsets` and `grad_output` have the shape (cells, kernels), where a cell is one pooled output position. An
    offset is the flat index in `plane` of the 3 x 3 patch that produced the cell's maximum.
    """
    row_stride = plane.shape[1] * LANES
    for start_cell in range(0, len(grad_output), _CELLS_PER_BLOCK):
        for kernel in range(len(kernels)):
            # The loop over the kernel's three rows is unrolled, so that they and their gradients stay in registers.
            top = 3 * kernel * ROW_SIZE
            top_row = load_row(kernels, top)
            middle_row = load_row(kernels, top + ROW_SIZE)
            bottom_row = load_row(kernels, top + 2 * ROW_SIZE)
            grad_top = load_row(grad_kernels, top)
            grad_middle = load_row(grad_kernels, top + ROW_SIZE)
            grad_bottom = load_row(grad_kernels, top + 2 * ROW_SIZE)
            for cell in range(np.uintp(start_cell), np.uintp(min(start_cell + _CELLS_PER_BLOCK, len(grad_output)))):
                gradient = grad_output[cell, kernel]
                offset = patch_offsets[cell, kernel]
                grad_top = add_scaled(grad_top, gradient, load_row(plane, offset))
                store_row(grad_plane, offset, add_scaled(load_row(grad_plane, offset), gradient, top_row))
                offset += row_stride
                grad_middle = add_scaled(grad_middle, gradient, load_row(plane, offset))
                store_row(grad_plane, offset, add_scaled(load_row(grad_plane, offset), gradient, middle_row))
                offset += row_stride
                grad_bottom = add_scaled(grad_bottom, gradient, load_row(plane, offset))
                store_row(grad_plane, offset, add_scaled(load_row(grad_plane, offset), gradient, bottom_row))
            store_row(grad_kernels, top, grad_top)
            store_row(grad_kernels, top + ROW_SIZE, grad_middle)
            store_row(grad_kernels, top + 2 * ROW_SIZE, grad_bottom)


@compile_cached()
def _compute_gradients(
    inputs: Any,
    kernels: FloatArray,
    argmax_indices: IntArray,
    grad_output: FloatArray,
    padding: int,
    grad_input: Any,
    grad_kernels: FloatArray,
) -> None:
    """Fill `grad_input` and add to `grad_kernels` for `inputs` of shape (batch, height, width, groups, `LANES`).

    Each channel group of each example is copied into a zero-padded plane that fits in the CPU cache.
    """
    batch_size, height, width, group_count, _ = inputs.shape
    padded_width = width + 2 * padding
    plane = _allocate_aligned(height + 2 * padding, padded_width)
    grad_plane = _allocate_aligned(height + 2 * padding, padded_width)
    for example in range(batch_size):
        # The convolution's output is 2 columns narrower than the plane. Multiplying is faster than integer division.
        argmax_rows = ((argmax_indices[example] + 0.5) * (1 / (padded_width - 2))).astype(np.intp)
        patch_offsets = (argmax_indices[example] + 2 * argmax_rows) * LANES
        for group in range(group_count):
            for row in range(height):
                input_offset = ((example * height + row) * width * group_count + group) * LANES
                plane_offset = ((row + padding) * padded_width + padding) * LANES
                for column in range(width):
                    copy_vector(
                        inputs, input_offset + column * group_count * LANES, plane, plane_offset + column * LANES
                    )
            grad_plane[:] = 0
            _accumulate_plane_gradients(
                plane, kernels[group], patch_offsets, grad_output[example], grad_plane, grad_kernels[group]
            )
            for row in range(height):
                input_offset = ((example * height + row) * width * group_count + group) * LANES
                plane_offset = ((row + padding) * padded_width + padding) * LANES
                for column in range(width):
                    copy_vector(
                        grad_plane,
                        plane_offset + column * LANES,
                        grad_input,
                        input_offset + column * group_count * LANES,
                    )


@compile_cached(parallel=True)
def _compute_gradients_in_parallel(
    inputs: Any,
    kernels: FloatArray,
    argmax_indices: IntArray,
    grad_output: FloatArray,
    padding: int,
    grad_input: Any,
    grad_kernels: FloatArray,
) -> None:
    """Split the batch among threads. The first axis of `grad_kernels` has one partial sum per thread."""
    for thread in numba.prange(len(grad_kernels)):
        rows = slice(thread * len(inputs) // len(grad_kernels), (thread + 1) * len(inputs) // len(grad_kernels))
        _compute_gradients(
            inputs[rows],
            kernels,
            argmax_indices[rows],
            grad_output[rows],
            padding,
            grad_input[rows],
            grad_kernels[thread],
        )


def _group_channels(tensor: Tensor) -> Tensor:
    """Reshape (batch, channels, height, width) to (batch, height, width, groups, `LANES`)."""
    return torch.unflatten(tensor.detach().permute(0, 2, 3, 1), 3, (-1, LANES))


def _to_numpy(tensor: Tensor) -> Any:
    """Return a NumPy view of `tensor`. NumPy has no bfloat16, so that type is reinterpreted as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class ConvolveAndPool(torch.autograd.Function):
    """Convolution and max pooling for float32 or bfloat16 CPU inputs whose channel count is a multiple of `LANES`."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, kernels: Tensor, bias: Tensor, padding: int) -> Any:
        outputs = torch.nn.functional.conv2d(inputs, kernels, bias, padding=padding)
        pooled, argmax_indices = torch.nn.functional.max_pool2d(outputs, 3, return_indices=True)
        context.save_for_backward(inputs, kernels, argmax_indices)
        context.padding = padding
        return pooled

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        grad_output = grad_outputs[0].float()
        inputs, kernels, argmax_indices = context.saved_tensors
        inputs = _group_channels(inputs).contiguous()
        kernels = _group_channels(kernels).movedim(3, 0).contiguous()
        grad_input = torch.empty_like(inputs)
        grad_kernels = torch.zeros(torch.get_num_threads(), *kernels.shape)
        arguments = (
            _to_numpy(inputs),
            kernels.numpy(),
            argmax_indices.flatten(2).transpose(1, 2).contiguous().numpy(),
            grad_output.flatten(2).transpose(1, 2).contiguous().numpy(),
            context.padding,
            _to_numpy(grad_input),
        )
        if len(grad_kernels) == 1:
            _compute_gradients(*arguments, grad_kernels[0].numpy())
        else:
            with _numba_lock:
                _compute_gradients_in_parallel(*arguments, grad_kernels.numpy())
        return (
            grad_input.flatten(3).permute(0, 3, 1, 2),
            grad_kernels.sum(0).movedim(0, 3).flatten(3).permute(0, 3, 1, 2),
            grad_output.sum((0, 2, 3)),
            None,
        )
