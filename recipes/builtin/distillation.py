"""Trains the student network to predict YAMNet's logits."""

import tomllib
from pathlib import Path

import numpy as np
import torch
from mixtures import PATCH_COUNT, PATCH_FRAMES
from responses import draw_frequency_responses
from scipy.special import expit
from sources import SOURCES, compute_source_logits
from torch import Tensor, nn

from asctool.arrays import FloatArray, IntArray
from asctool.training.loop import Batch, BatchSource, fit_network
from asctool.training.networks.student import FRAMES_PER_STEP, Student
from asctool.training.recipe import MemberConfig

TAGS_BY_SCENE = tomllib.loads(Path(__file__).with_name("tags.toml").read_text())
SCENE_TAGS = sorted({tag for tags in TAGS_BY_SCENE.values() for tag in tags})
TAG_COUNT = 521
OUTPUT_COUNT = TAG_COUNT + len(SOURCES)
# The student predicts (teacher logit - LOGIT_MEAN) / LOGIT_SCALE.
LOGIT_MEAN = -10.0
LOGIT_SCALE = 3.0

_BATCH_SIZE = 64
_SCENE_TAG_WEIGHT = 4.0
_SOURCE_WEIGHT = 8.0
_BALANCED_FRACTION = 0.15
_LEARNING_RATE = 0.004
_RESPONSE_DB = 1.0  # a random frequency response makes each repetition of a mixture different


def distill_student(
    student: Student,
    tags: list[str],
    data: tuple[FloatArray, FloatArray],
    *,
    epochs: int,
    steps_per_epoch: int,
    checkpoint_path: Path,
) -> None:
    """Train `student` in place on `data`, which contains log-mels and the teacher's logits for `tags`.

    The student's outputs are `tags`, followed by `SOURCES`. Training resumes from `checkpoint_path` if that exists.
    """
    logmels, logits = data
    source_logits = compute_source_logits(logits, tags)

    # Each source gets an equal share of some draws, so that the mixtures with rare sources are repeated more often.
    source_presence = expit(source_logits.max(1).astype(float) + 1)
    sampling_weights = (1 - _BALANCED_FRACTION) + _BALANCED_FRACTION * (source_presence / source_presence.mean(0)).mean(
        1
    )
    cdf = np.cumsum(sampling_weights) / sampling_weights.sum()

    def load_batch(indices: IntArray, rng: np.random.Generator) -> Batch:
        indices = np.searchsorted(cdf, rng.random(len(indices)) * cdf[-1])
        inputs = logmels[indices] + draw_frequency_responses(len(indices), _RESPONSE_DB, rng)[:, None, None]
        targets = np.concatenate([logits[indices], source_logits[indices]], 2, dtype=np.float32)
        return torch.from_numpy(inputs), torch.from_numpy((targets - LOGIT_MEAN) / LOGIT_SCALE)

    output_weights = torch.tensor(
        [_SCENE_TAG_WEIGHT if tag in SCENE_TAGS else 1.0 for tag in tags] + [_SOURCE_WEIGHT] * len(SOURCES)
    )

    def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        patch_outputs = outputs.float().unflatten(1, (PATCH_COUNT, PATCH_FRAMES // FRAMES_PER_STEP)).mean(2)
        # A tag gets more weight where either network predicts that it may be present.
        max_logits = torch.maximum(patch_outputs.detach(), targets) * LOGIT_SCALE + LOGIT_MEAN
        presence = torch.sigmoid((max_logits + 4) / 1.5)
        losses = nn.functional.smooth_l1_loss(patch_outputs, targets, reduction="none", beta=0.7)
        return (losses * output_weights * (0.5 + 4 * presence)).mean((1, 2)).sum()

    config = MemberConfig(
        epochs=epochs, batch=_BATCH_SIZE, optimizer="muon", learning_rate=_LEARNING_RATE, weight_decay=0.05
    )
    # `load_batch` draws its own examples, so these placeholder labels only set the length of an epoch.
    batches = BatchSource(
        np.zeros(_BATCH_SIZE * steps_per_epoch, int), load_batch, loss_function=compute_loss, use_bfloat16=True
    )
    fit_network(student, config, batches, (0, epochs), torch.device("cpu"), checkpoint_path, checkpoint_path.stem)
