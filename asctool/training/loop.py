"""The training loop for all neural networks."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from asctool.arrays import IntArray
from asctool.errors import AsctoolError, logger
from asctool.execution.executor import raise_if_cancelled
from asctool.training.checkpoint import TrainingState
from asctool.training.gradients import (
    Backpropagation,
    CudaGraphBackpropagation,
    GradientFunction,
    LossFunction,
    compute_cross_entropy,
)
from asctool.training.learners.augmentation import apply_mixup
from asctool.training.networks.layers import StochasticLayer
from asctool.training.optimizers import compute_learning_rate, make_optimizers
from asctool.training.recipe import MemberConfig

Batch = tuple[Tensor, Tensor]
"""Standardized inputs and their targets, usually class probabilities of shape (batch, classes)."""

_CHECKPOINT_INTERVAL_S = 5.0
_LOG_INTERVAL_S = 30.0


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively. Older CPUs and pre-Ampere GPUs such as the T4 emulate it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return any(torch.cpu.get_capabilities().get(extension) for extension in ("avx512_bf16", "amx_bf16"))


@dataclass(frozen=True)
class BatchSource:
    """The training and validation examples of one network, with their loss function."""

    labels: IntArray
    """The class index of each training example."""
    load_batch: Callable[[IntArray, np.random.Generator], Batch]
    """Loads the examples at the given indices of `labels`."""
    iter_validation_batches: Callable[[], Iterable[Batch]] | None = None
    loss_function: LossFunction = compute_cross_entropy
    use_bfloat16: bool = False
    """Whether to use bfloat16 mixed precision on devices that support it. Parameters and updates stay in float32."""
    variants: IntArray | None = None
    """The variant index of each example. Mixup combines only examples of the same variant."""

    def count_steps_per_epoch(self, member: MemberConfig) -> int:
        """Return the number of batches in one epoch."""
        if member.steps is None:
            # A last batch of one example is dropped, because batch normalization fails on it.
            return max(1, math.ceil((len(self.labels) - 1) / member.batch))
        # The step count grows sublinearly, so that a data set of any size trains in minutes. Additional variants are
        # not counted, so that the MWFD layout `spread` and static features are compared at the same step count.
        window_count = len(self.labels) if self.variants is None else np.count_nonzero(self.variants == 0)
        return max(1, round(member.steps * float((window_count / 1000) ** 0.4)))

    def iter_batches(self, member: MemberConfig, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield one epoch of batches. With `member.steps`, sample with replacement and oversample small classes."""
        example_count = self.count_steps_per_epoch(member) * member.batch
        if member.steps is None:
            order = rng.permutation(len(self.labels))
        else:
            sampling_weights = np.bincount(self.labels)[self.labels] ** -0.5
            order = rng.choice(len(self.labels), example_count, p=sampling_weights / sampling_weights.sum())
        for start in range(0, example_count, member.batch):
            raise_if_cancelled()
            indices = order[start : start + member.batch]
            variants = np.zeros(len(indices), int) if self.variants is None else self.variants[indices]
            yield apply_mixup(*self.load_batch(indices, rng), variants, member.mixup, rng)


def fit_network(
    network: nn.Module,
    member: MemberConfig,
    batches: BatchSource,
    seed: tuple[int, ...],
    device: torch.device,
    checkpoint_path: Path | None = None,
    name: str = "",
) -> list[dict[str, float]]:
    """Train `network` in place, and return one row of metrics per epoch. `name` prefixes the messages.

    Training resumes from `checkpoint_path` if that file exists. Each epoch is seeded separately, so the result is
    identical to that of an uninterrupted run.
    """
    network.to(device, memory_format=torch.preserve_format if member.is_custom else torch.channels_last)  # type: ignore[call-overload]
    state = TrainingState(network, make_optimizers(network, member))
    if checkpoint_path and checkpoint_path.exists():
        state.load(checkpoint_path)
        logger.info(f"{name}: resuming after epoch {len(state.history)}")
    use_bfloat16 = batches.use_bfloat16 and has_bfloat16(device)
    micro_batch_size = member.micro_batch if member.micro_batch and device.type == "cpu" else member.batch
    eager = Backpropagation(network, batches.loss_function, use_bfloat16, micro_batch_size)
    backpropagate = eager if device.type == "cpu" or member.is_custom else CudaGraphBackpropagation(eager)
    last_checkpoint_time = -math.inf
    last_log_time = time.monotonic()
    while (epoch := len(state.history)) < member.epochs and not _should_stop_early(state.history, member.patience):
        loss = _train_epoch(state, member, batches, backpropagate, seed, device, use_bfloat16)
        if not math.isfinite(loss):
            raise AsctoolError(
                f"{name}: the training loss is {loss} in epoch {epoch + 1}; "
                f"pass --set learning_rate=VALUE with a value below {member.learning_rate}"
            )
        metrics = {"epoch": epoch + 1, "loss": loss}
        if batches.iter_validation_batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                metrics |= _compute_validation_metrics(network.eval(), batches.iter_validation_batches())
        state.history.append(metrics)
        if member.patience and _find_best_epoch(state.history) == epoch:
            state.best_weights = {key: tensor.clone() for key, tensor in network.state_dict().items()}
        if checkpoint_path and time.monotonic() - last_checkpoint_time > _CHECKPOINT_INTERVAL_S:
            state.save(checkpoint_path)
            last_checkpoint_time = time.monotonic()
        if time.monotonic() - last_log_time > _LOG_INTERVAL_S:
            logger.info(
                f"{name}: " + ", ".join(f"{key} {value:.4g}".replace("_", " ") for key, value in metrics.items())
            )
            last_log_time = time.monotonic()
    if state.best_weights:
        network.load_state_dict(state.best_weights)
    network.eval()
    return state.history


def _find_best_epoch(history: list[dict[str, float]]) -> int:
    """Return the index of the epoch with the lowest validation loss, or of the last epoch without validation."""
    return int(np.argmin([metrics.get("validation_loss", -metrics["epoch"]) for metrics in history]))


def _should_stop_early(history: list[dict[str, float]], patience: int | None) -> bool:
    """Return whether the validation loss has not improved in the last `patience` epochs."""
    return bool(patience and history and len(history) - 1 - _find_best_epoch(history) >= patience)


def _train_epoch(
    state: TrainingState,
    member: MemberConfig,
    batches: BatchSource,
    backpropagate: GradientFunction,
    seed: tuple[int, ...],
    device: torch.device,
    use_bfloat16: bool,
) -> float:
    """Train the epoch that follows `state.history`, and return its mean loss per example."""
    steps_per_epoch = batches.count_steps_per_epoch(member)
    rng = np.random.default_rng((*seed, len(state.history) + 1))
    # CUDA graphs advance the GPU's default generator on each replay. Only one model at a time trains on a GPU.
    generator = torch.Generator() if device.type == "cpu" else torch.cuda.default_generators[device.index]
    generator.manual_seed(int(rng.integers(2**62)))
    stochastic_layers = [layer for layer in state.network.train().modules() if isinstance(layer, StochasticLayer)]
    for layer in stochastic_layers:
        layer.generator = generator
    total_loss = torch.zeros((), device=device)  # on the device, to avoid a synchronization in each step
    example_count = 0
    for step, (inputs, targets) in enumerate(batches.iter_batches(member, rng), len(state.history) * steps_per_epoch):
        total_loss += backpropagate(inputs, targets)
        example_count += len(inputs)
        for optimizer in state.optimizers:
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):  # for Muon's matrix products
                optimizer.step(compute_learning_rate(member, step, steps_per_epoch))
    for layer in stochastic_layers:
        layer.generator = None
    return total_loss.item() / example_count


@torch.no_grad()
def _compute_validation_metrics(network: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
    logits, targets = map(torch.cat, zip(*((network(inputs).float(), targets) for inputs, targets in batches)))
    return {
        "validation_loss": nn.functional.cross_entropy(logits, targets).item(),
        "validation_accuracy": (logits.argmax(1) == targets.argmax(1)).float().mean().item(),
    }
