"""The input and the result of training one member."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.training.input_spec import InputSpec
from asctool.training.learners.novelty import NoveltyScorer
from asctool.training.recipe import MemberConfig, Recipe
from asctool.training.window_dataset import WindowDataset, Windows

if TYPE_CHECKING:
    from torch import nn

MAX_Z_SCORE = 6.0
"""The limit of standardized statistics, so that a band that was constant in training cannot dominate the logits."""


@dataclass(frozen=True)
class TrainingTask:
    """The data and settings for training one member of one model."""

    name: str
    """The model's name in messages."""
    dataset: WindowDataset
    training_clips: IntArray
    """The indices of the only clips that training may read. `dataset` also contains the test clips."""
    recording_ids: IntArray
    """The recording of each clip in the data set."""
    cohort_ids: IntArray
    """The cohort of each clip in the data set. A cohort is the set of clips that the same folds train on."""
    recipe: Recipe
    member_index: int
    seed: int
    device: str = "cpu"
    checkpoint_path: Path | None = None
    teacher_probabilities: FloatArray | None = None
    """The distillation targets, (entries, classes), with NaN for the entries that have none."""

    @property
    def member(self) -> MemberConfig:
        return self.recipe.members[self.member_index]

    @property
    def member_seed(self) -> tuple[int, int]:
        """The seed for initialization, sampling and augmentation."""
        return self.seed, self.member_index

    @property
    def split_seed(self) -> int:
        """The seed for the validation split and the inner folds."""
        return self.seed + 1000 * self.member_index

    @property
    def input_spec(self) -> InputSpec:
        """The data set's input specification, with the member's `level` setting applied."""
        return replace(self.dataset.input_spec, keeps_level=self.dataset.input_spec.keeps_level or self.member.level)

    def build_targets(self, windows: Windows, use_teacher: bool = True) -> FloatArray:
        """Return one-hot targets, (windows, classes), averaged with the teacher's probabilities where available."""
        targets = (windows.label[:, None] == np.arange(self.dataset.input_spec.classes)).astype(np.float32)
        if use_teacher and self.teacher_probabilities is not None:
            soft_targets = self.teacher_probabilities[windows.entry]
            targets = np.where(np.isnan(soft_targets), targets, (targets + soft_targets) / 2)
        return np.asarray(targets, np.float32)


@dataclass(frozen=True)
class HeldOutLogits:
    """A member's logits, (windows, classes), for windows of recordings that it was not trained on."""

    windows: Windows
    logits: FloatArray


@dataclass(frozen=True)
class StatisticalClassifier:
    """The parameters of a statistical member. Its logits are the sum of those of the discriminant and the MLPs."""

    extractor: nn.Module | None
    """Maps a window to its statistics. It is None if they are the window's own values."""
    means: FloatArray
    """With `scales`, standardizes the statistics. Both have the shape (variants, statistics)."""
    scales: FloatArray
    weights: FloatArray
    """With `bias`, the discriminant, (classes, statistics)."""
    bias: FloatArray
    mlps: list[nn.Module]
    novelty: NoveltyScorer | None


@dataclass(frozen=True)
class TrainedMember:
    """A trained member, with its held-out logits and its metrics per epoch."""

    classifier: nn.Module | StatisticalClassifier
    """A module maps (inputs, variant) to logits."""
    held_out: HeldOutLogits | None = None
    history: list[dict[str, float]] = field(default_factory=list)
