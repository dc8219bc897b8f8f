"""Trains the members of a recipe, and combines them into one calibrated network."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from asctool.arrays import IntArray
from asctool.device import resolve_device
from asctool.errors import logger
from asctool.execution.executor import Executor, configure_allocator, count_available_cores
from asctool.training.dataset import Dataset
from asctool.training.distillation import Teachers
from asctool.training.learners.statistical import fit_statistical_member, requires_torch
from asctool.training.learners.task import StatisticalClassifier, TrainedMember, TrainingTask
from asctool.training.member_weights import HeldOutEnsemble
from asctool.training.planning.plan import PlannedModel
from asctool.training.recipe import Recipe
from asctool.training.uncertainty import add_novelty_member

if TYPE_CHECKING:
    from torch import nn

_gpu_lock = threading.Lock()


def train_member(task: TrainingTask) -> TrainedMember:
    """Train one member deterministically on the task's device."""
    if not requires_torch(task.member, task.input_spec):
        return fit_statistical_member(task)
    import torch

    # The thread count affects floating-point rounding, so it comes from the recipe and not from --jobs.
    torch.set_num_threads(count_available_cores() if task.recipe.threads == "all" else 1)
    torch.backends.cudnn.deterministic = True
    device = resolve_device(task.device)
    task = replace(task, device=str(device))
    if device.type == "cpu":
        return _fit_member(task)
    with _gpu_lock, torch.random.fork_rng([device]):  # the lock serializes the threads of a cluster worker
        return _fit_member(task)


def _fit_member(task: TrainingTask) -> TrainedMember:
    from asctool.training.learners.neural import fit_neural_member
    from asctool.training.networks.custom import wrap_user_code_errors

    if task.member.network == "gmm":
        from asctool.training.learners.gmm import fit_gmm_member  # importing scikit-learn takes a second

        return fit_gmm_member(task)
    if task.member.is_custom:
        with wrap_user_code_errors(task.member.network, "failed during training"):
            return fit_neural_member(task)
    return fit_statistical_member(task) if task.member.is_statistical else fit_neural_member(task)


@dataclass(frozen=True)
class TrainedModel:
    """The result of training all members of a planned model."""

    plan: PlannedModel
    classifiers: list[nn.Module | StatisticalClassifier]
    factors: list[float]
    """The factor on each classifier's logits, which are summed. It is 0 for one that only provides a novelty score."""
    history: list[dict[str, float]]
    """One row of metrics per member and epoch."""
    weights: list[float]
    """The weight of each of the recipe's members. They sum to 1."""


@dataclass(frozen=True)
class Trainer:
    """Trains the models of one `train` call, which share these settings."""

    dataset: Dataset
    cohort_ids: IntArray
    """The cohort of each clip. A cohort is the set of clips that the same folds train on."""
    recipe: Recipe
    teachers: Teachers | None
    device: str
    checkpoint_directory: Path

    def train_models(self, plans: list[PlannedModel], executor: Executor) -> Iterator[TrainedModel]:
        """Train the members of all models in parallel, and yield each model, in order, as soon as it is complete."""
        configure_allocator(1024 if self.recipe.threads == "all" else 32)
        tasks = (task for plan in plans for task in self._iter_tasks(plan))
        results = executor.map(train_member, tasks, get_task_name=lambda task: f"model {task.name}")
        for plan in plans:
            members = dict(zip(_order_members(add_novelty_member(self.recipe, plan)), results))
            yield self._combine_members(plan, [members[index] for index in sorted(members)])
        next(results, None)  # exhausting the iterator shuts down the workers

    def remove_checkpoints(self, plan: PlannedModel) -> None:
        """Delete the checkpoints of all members of one model."""
        for path in self.checkpoint_directory.glob(f"{plan.stem}.*.checkpoint.npz"):
            path.unlink()

    def _iter_tasks(self, plan: PlannedModel) -> Iterator[TrainingTask]:
        teacher_probabilities = self.teachers.compute_soft_targets(plan) if self.teachers else None
        recipe = add_novelty_member(self.recipe, plan)
        for member_index in _order_members(recipe):
            yield TrainingTask(
                name=plan.stem,
                dataset=plan.window_dataset,
                training_clips=plan.training_clips,
                recording_ids=self.dataset.recordings,
                cohort_ids=self.cohort_ids,
                recipe=recipe,
                member_index=member_index,
                seed=plan.seed,
                device=self.device,
                checkpoint_path=self.checkpoint_directory / f"{plan.stem}.{member_index}.checkpoint.npz",
                teacher_probabilities=teacher_probabilities,
            )

    def _combine_members(self, plan: PlannedModel, members: list[TrainedMember]) -> TrainedModel:
        """Fit the weights and the temperature of the members' mean logits on their held-out logits."""
        weights = np.array([member.weight for member in self.recipe.members])
        weights /= weights.sum()
        recipe_members = members[: len(weights)]  # without the one from `add_novelty_member`, whose weight is 0
        held_out = [member.held_out for member in recipe_members]
        if self.recipe.calibrate and not any(held_out):
            logger.warning(
                f"{plan.stem}: the model is not calibrated because no recording was held out; "
                f"add recordings, or increase the recipe's validation fraction (validation={self.recipe.validation})."
            )
            plan = replace(plan, caveats=(*plan.caveats, "The probabilities are not calibrated"))
        scale = 1.0
        if any(held_out):
            ensemble = HeldOutEnsemble(held_out, self.dataset.recordings)
            weights = ensemble.fit_weights(weights) if self.recipe.fit_weights else weights
            scale = ensemble.fit_scale(weights) if self.recipe.calibrate else scale
        factors = (scale * weights).tolist() + [0.0] * (len(members) - len(weights))
        return TrainedModel(
            plan,
            [member.classifier for member in members],
            factors,
            [{"member": index + 1, **row} for index, member in enumerate(recipe_members) for row in member.history],
            weights.tolist(),
        )


def _order_members(recipe: Recipe) -> list[int]:
    """Return the member indices in training order. The slow neural networks start first, to reduce idle time."""
    return sorted(range(len(recipe.members)), key=lambda index: recipe.members[index].is_statistical)
