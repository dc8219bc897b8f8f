"""Pairs of a predicted and a true class, from which all metrics are computed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from asctool.arrays import BoolArray, FloatArray, IntArray

NO_LABEL = -1


@dataclass(frozen=True)
class Trials:
    """Parallel arrays with one element per trial. `truth` and `predicted` are indices into `classes`.

    A trial is either a clip in one fold, with weight 1, or a time interval, weighted by its duration in seconds.
    """

    classes: list[str]
    truth: IntArray
    predicted: IntArray
    weight: FloatArray
    fold: IntArray
    clip: IntArray
    recording: IntArray
    row: IntArray
    """The row index in the system's table."""
    start_s: FloatArray
    true_probability: FloatArray | None
    """The probability of the true class. For a silent row, it is 1 divided by the number of classes."""
    confidence: FloatArray | None
    """The probability of the predicted class. It is NaN for a row that is silent or has no label."""
    is_ok: BoolArray | None
    """Whether the row's status is `ok`, or None if the table has no `status` column."""

    @property
    def correct(self) -> BoolArray:
        """Whether each predicted class equals the true class."""
        return np.asarray(self.truth == self.predicted)

    @property
    def clip_fold_ids(self) -> IntArray:
        """An integer per trial that identifies its combination of clip and fold."""
        return self.clip + ((self.fold + 1) << 32)

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, indices: Any) -> Self:
        arrays = {name: values for name, values in vars(self).items() if name != "classes" and values is not None}
        return replace(self, **{name: values[indices] for name, values in arrays.items()})
