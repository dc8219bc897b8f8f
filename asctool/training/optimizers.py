"""Optimizers and learning-rate schedules.

The classes of `torch.optim` import torch's compiler, which takes longer than many training runs. These classes call the
functional implementations instead.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from asctool.training.recipe import MemberConfig

_MOMENTUM = 0.9
_WARMUP_FRACTION = 0.15

ParameterState = dict[str, Tensor]
"""An optimizer's state for one parameter. The keys are serialized in checkpoints."""


class Optimizer(ABC):
    """Updates a subset of a network's parameters."""

    state_keys: tuple[str, ...]
    """The keys of each `ParameterState`. `step` is a scalar, and the other tensors have the parameter's shape."""

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float) -> None:
        self.parameters = parameters
        self.weight_decay = weight_decay
        self.states = [
            {
                key: torch.zeros((), device=parameter.device) if key == "step" else torch.zeros_like(parameter)
                for key in self.state_keys
            }
            for parameter in parameters
        ]

    @abstractmethod
    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], states: list[ParameterState], learning_rate: float
    ) -> None:
        """Update `parameters` and `states` in place."""

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the parameters that have a gradient, and reset the gradients to None."""
        updates = [
            (parameter, parameter.grad, state)
            for parameter, state in zip(self.parameters, self.states)
            if parameter.grad is not None
        ]
        if updates:
            parameters, gradients, states = map(list, zip(*updates))
            self._update_parameters(parameters, gradients, states, learning_rate)
        for parameter in self.parameters:
            parameter.grad = None


class Sgd(Optimizer):
    """Stochastic gradient descent with Nesterov momentum."""

    state_keys = ("momentum_buffer",)

    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], states: list[ParameterState], learning_rate: float
    ) -> None:
        sgd(
            parameters,
            gradients,
            [state["momentum_buffer"] for state in states],
            lr=learning_rate,
            weight_decay=self.weight_decay,
            momentum=_MOMENTUM,
            nesterov=True,
            dampening=0,
            maximize=False,
        )


class AdamW(Optimizer):
    """AdamW with torch's default betas and epsilon."""

    state_keys = ("exp_avg", "exp_avg_sq", "step")

    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], states: list[ParameterState], learning_rate: float
    ) -> None:
        adamw(
            parameters,
            gradients,
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            lr=learning_rate,
            weight_decay=self.weight_decay,
            beta1=_MOMENTUM,
            beta2=0.999,
            eps=1e-8,
            fused=True,
            amsgrad=False,
            maximize=False,
        )


class Muon(Optimizer):
    """Momentum with orthogonalized updates (Jordan et al., 2024). `torch.optim.Muon` rejects convolution kernels."""

    state_keys = ("momentum",)

    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], states: list[ParameterState], learning_rate: float
    ) -> None:
        for parameter, gradient, state in zip(parameters, gradients, states):
            momentum = state["momentum"].mul_(_MOMENTUM).add_(gradient)
            update = _orthogonalize_matrix(gradient.add(momentum, alpha=_MOMENTUM).flatten(1))
            parameter.mul_(1 - learning_rate * self.weight_decay)
            # Scale the update to the magnitude of an Adam step, so that both optimizers can share a learning rate.
            parameter.sub_(update.reshape(parameter.shape), alpha=0.2 * learning_rate * max(update.shape) ** 0.5)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` close to 1 with five Newton-Schulz iterations."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


def make_optimizers(network: nn.Module, member: MemberConfig) -> list[Optimizer]:
    """Create the optimizers for `member.optimizer`. `muon` uses Muon for convolution kernels and AdamW for the rest."""
    if member.optimizer != "muon":
        return [(Sgd if member.optimizer == "sgd" else AdamW)(list(network.parameters()), member.weight_decay)]
    optimizers = (
        AdamW([parameter for parameter in network.parameters() if parameter.ndim <= 2], member.weight_decay),
        Muon([parameter for parameter in network.parameters() if parameter.ndim > 2], member.weight_decay),
    )
    return [optimizer for optimizer in optimizers if optimizer.parameters]


def compute_learning_rate(member: MemberConfig, step: int, steps_per_epoch: int) -> float:
    """Return the learning rate of `member.schedule` at `step`, which counts from 0 across all epochs."""
    if member.schedule == "one-cycle":
        progress = (step + 0.5) / (member.epochs * steps_per_epoch)
        return member.learning_rate * min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
    if member.schedule == "inverse":
        return member.learning_rate / (1 + member.decay * step)
    if member.schedule == "linear":
        return max(0.0, member.learning_rate - member.decay * (step // steps_per_epoch))
    return member.learning_rate
