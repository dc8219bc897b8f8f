"""Checkpoints: the training state after an epoch, stored as an NPZ file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor, nn

from asctool.errors import AsctoolError
from asctool.files.atomic import write_atomically
from asctool.training.optimizers import Optimizer


@dataclass
class TrainingState:
    """The state that is needed to resume training.

    A checkpoint has the keys `history`, `network/NAME`, `best/NAME` and `OPTIMIZER_INDEX/PARAMETER_INDEX/NAME`.
    """

    network: nn.Module
    optimizers: list[Optimizer]
    history: list[dict[str, float]] = field(default_factory=list)
    """One row of metrics per completed epoch."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    """The state dict of the epoch with the lowest validation loss. Empty without early stopping."""

    def _get_optimizer_tensors(self) -> dict[str, Tensor]:
        """Return the optimizers' state tensors (not copies) by checkpoint key."""
        return {
            f"{optimizer_index}/{parameter_index}/{name}": tensor
            for optimizer_index, optimizer in enumerate(self.optimizers)
            for parameter_index, state in enumerate(optimizer.states)
            for name, tensor in state.items()
        }

    def save(self, path: Path) -> None:
        """Write a checkpoint to `path` atomically."""
        tensors = (
            {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
            | {f"best/{name}": tensor for name, tensor in self.best_weights.items()}
            | self._get_optimizer_tensors()
        )
        arrays: dict[str, Any] = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, history=json.dumps(self.history), **arrays)

    def load(self, path: Path) -> None:
        """Restore this state in place from the checkpoint at `path`."""
        try:
            with np.load(path) as archive:
                self.history = json.loads(archive["history"].item())
                tensors = {key: torch.from_numpy(archive[key]) for key in archive.files if key != "history"}
        except BadZipFile, ValueError, EOFError:
            raise AsctoolError(f"{path}: the checkpoint is corrupt; delete it and run the command again") from None
        self.network.load_state_dict(_select_by_prefix(tensors, "network/"))
        self.best_weights = _select_by_prefix(tensors, "best/")
        for key, tensor in self._get_optimizer_tensors().items():
            tensor.copy_(tensors.get(key, tensor))  # format 1 has no state for a parameter that was never updated


def _select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the items whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
