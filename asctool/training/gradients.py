"""The forward and backward pass of one training step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps (outputs, targets) to the loss summed over the batch."""
GradientFunction = Callable[[Tensor, Tensor], Tensor]
"""Sets each parameter's `grad` for the batch (inputs, targets), and returns the summed loss."""


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy of `logits` against the class probabilities `targets`."""
    return nn.functional.cross_entropy(logits, targets, reduction="sum")


@dataclass(frozen=True)
class Backpropagation:
    """Computes the gradients of a batch's mean loss, accumulated over micro-batches."""

    network: nn.Module
    loss_function: LossFunction
    use_bfloat16: bool
    micro_batch_size: int

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Set each parameter's `grad`, which must be None before the call. Return the summed loss."""
        total_loss = torch.zeros((), device=inputs.device)
        for micro_inputs, micro_targets in zip(
            inputs.split(self.micro_batch_size), targets.split(self.micro_batch_size)
        ):
            with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.use_bfloat16):
                loss = self.loss_function(self.network(micro_inputs), micro_targets)
            (loss / len(inputs)).backward()
            total_loss += loss.detach()
        return total_loss


def _capture_graph(backpropagate: Backpropagation, static_inputs: Tensor, static_targets: Tensor) -> GradientFunction:
    """Capture `backpropagate` as a CUDA graph that reads the static tensors. Return a function that replays it."""
    with torch.cuda.device(static_inputs.device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            loss = backpropagate(static_inputs, static_targets)
    gradients = [(parameter, parameter.grad) for parameter in backpropagate.network.parameters()]

    def replay_graph(inputs: Tensor, targets: Tensor) -> Tensor:
        static_inputs.copy_(inputs)
        static_targets.copy_(targets)
        graph.replay()
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return loss

    return replay_graph


@dataclass
class CudaGraphBackpropagation:
    """Replays a `Backpropagation` as a CUDA graph, because launching its small kernels from Python is the bottleneck.

    A replay executes no Python code, so the network must run the same operations for every batch of the same shape.
    """

    backpropagate: Backpropagation
    _batch_shape: torch.Size | None = None
    _replay: GradientFunction | None = None

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Set each parameter's `grad` and return the summed loss, which the next call may overwrite."""
        # Two batches run eagerly: the first, because it initializes cuDNN, which is not allowed during capture,
        # and an epoch's last batch if it is smaller.
        if inputs.shape != self._batch_shape:
            self._batch_shape = self._batch_shape or inputs.shape
            return self.backpropagate(inputs, targets)
        self._replay = self._replay or _capture_graph(self.backpropagate, inputs.clone(), targets.clone())
        return self._replay(inputs, targets)
