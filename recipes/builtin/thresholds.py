"""Fits the threshold of each sound source against the teacher, on mixtures of held-out clips."""

import numpy as np
import torch
from corpus import Clip
from feature_dataset import iter_logmel_batches
from mixtures import MixtureSampler, Teacher, build_example
from model import StudentFeatures, pool_logits
from sources import SOURCES, TEACHER_THRESHOLDS, compute_source_logits
from windows import SAMPLE_COUNT, WINDOW_FRAMES

from asctool.arrays import BoolArray, FloatArray

_MIN_POSITIVE_COUNT = 30  # with fewer, a source keeps the teacher's threshold
_CANDIDATE_OFFSETS = np.linspace(-2, 2, 41)
_BETA_BY_SOURCE = {"speech": 2.0}  # of the F-score; reports screen their excerpts for speech, so recall matters more


@torch.no_grad()
def fit_source_thresholds(
    student: StudentFeatures, teacher: Teacher, held_out_clips: list[Clip], mixture_count: int
) -> dict[str, dict[str, float]]:
    """Fold the thresholds into the bias of `student`, and return each source's agreement with `teacher`."""
    sampler = MixtureSampler(held_out_clips, SAMPLE_COUNT)
    rng = np.random.default_rng(6)
    logmels, logits = zip(
        *(build_example(teacher, sampler.draw_waveform(rng), WINDOW_FRAMES) for _ in range(mixture_count))
    )
    teacher_logits = pool_logits(torch.from_numpy(compute_source_logits(np.array(logits, np.float32), teacher.tags)))
    student_logits = torch.cat([student(batch.float())[1] for batch in iter_logmel_batches(logmels)])
    thresholds = []
    agreements = {}
    for column, (source, teacher_threshold) in enumerate(zip(SOURCES, TEACHER_THRESHOLDS.tolist())):
        scores = student_logits[:, column].numpy()
        targets = teacher_logits[:, column].numpy() > teacher_threshold
        thresholds.append(_choose_threshold(scores, targets, teacher_threshold, _BETA_BY_SOURCE.get(source, 1.0)))
        is_flagged = scores > thresholds[-1]
        true_positive_count = np.count_nonzero(is_flagged & targets)
        agreements[source] = {
            "positives": int(targets.sum()),
            "precision": round(true_positive_count / max(is_flagged.sum(), 1), 2),
            "recall": round(true_positive_count / max(targets.sum(), 1), 2),
        }
    student.subtract_source_thresholds(torch.tensor(thresholds))
    return agreements


def _choose_threshold(scores: FloatArray, targets: BoolArray, teacher_threshold: float, beta: float) -> float:
    """Return the threshold for `scores`, near `teacher_threshold`, that has the highest F-score against `targets`."""
    if targets.sum() < _MIN_POSITIVE_COUNT:
        return teacher_threshold
    candidates = teacher_threshold + _CANDIDATE_OFFSETS
    is_flagged = scores > candidates[:, None]
    f_scores = (is_flagged & targets).sum(1) / (beta**2 * targets.sum() + is_flagged.sum(1))
    return float(candidates[f_scores.argmax()])
