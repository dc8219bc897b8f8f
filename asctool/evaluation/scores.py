"""The scores of an evaluation.

The fields of these classes are serialized by name as the keys of `evaluate --json` (see docs/labels.md), so they must
not be renamed.
"""

from dataclasses import dataclass
from typing import Literal

Interval = list[float]
"""The lower and the upper bound of a 95% confidence interval."""


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class, as JSON keys. `support`, `correct` and `no_label` are clips, or seconds for segments."""

    support: float
    correct: float
    recall: float | None
    precision: float | None
    f1: float | None
    no_label: float


@dataclass(frozen=True)
class SubsetScores:
    """The scores that are reported for every subset of the trials, as JSON keys."""

    support: float
    correct: float
    accuracy: float
    macro_accuracy: float
    log_loss: float | None
    classes: dict[str, ClassScores]


@dataclass(frozen=True)
class FoldScores(SubsetScores):
    """The scores of one fold, as JSON keys."""

    fold: int


@dataclass(frozen=True)
class GroupScores(SubsetScores):
    """The scores for one value of the `--by` column, as JSON keys."""

    value: str | None


@dataclass(frozen=True)
class Breakdown:
    """The scores for all values of the `--by` column, as JSON keys."""

    column: str
    groups: list[GroupScores]


@dataclass(frozen=True)
class ReliabilityBin:
    """The total weight, mean confidence and accuracy of the trials in one confidence bin, as JSON keys."""

    support: float
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Intervals:
    """The accuracies' confidence intervals, as JSON keys. None if the score is None or there is one recording."""

    accuracy: Interval | None
    macro_accuracy: Interval | None
    fold_mean_accuracy: Interval | None


@dataclass(frozen=True)
class Caveats:
    """The numbers of scored clips that can bias the scores upwards, and the findings of `train`, as JSON keys."""

    seen: int
    seen_unknown: int
    leaked: int
    """The number of clips that share a recording with a training clip."""
    leaked_unknown: int
    training: list[str]
    """The distinct items of the `caveats` column in the scored rows."""


@dataclass(frozen=True)
class Comparison:
    """The scores of an `--against` system on the clips that it shares with the evaluated system, as JSON keys."""

    name: str
    clips: int
    accuracy: float
    difference: float
    """The accuracy of the evaluated system minus `accuracy`."""
    interval: Interval | None
    """The confidence interval of `difference`."""
    p_value: float
    caveats: Caveats
    macro_accuracy: float
    fold_mean_accuracy: float | None
    macro_f1: float
    log_loss: float | None
    intervals: Intervals
    by: Breakdown | None = None
    """None without `--by`, or if neither the labels nor this system has that column."""


@dataclass(frozen=True)
class Scores:
    """All scores of a system, as JSON keys. Accuracies are fractions, and a score that does not apply is None."""

    clips: int
    unit: Literal["clips", "seconds"]
    recordings: int
    coverage: float
    absent_folds: list[int]
    support: float
    correct: float
    accuracy: float
    macro_accuracy: float
    log_loss: float | None
    classes: dict[str, ClassScores]
    fold_mean_accuracy: float | None
    macro_f1: float
    calibration_error: float | None
    folds: list[FoldScores] | None
    confusion: list[list[float]]
    reliability: list[ReliabilityBin] | None
    intervals: Intervals
    ok_share: float | None
    ok_accuracy: float | None
    caveats: Caveats
    by: Breakdown | None = None
    comparisons: list[Comparison] | None = None
