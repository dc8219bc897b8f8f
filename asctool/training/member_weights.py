"""Fits the weights and the common temperature of a model's members to their held-out logits."""

from typing import TYPE_CHECKING

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.training.calibration import ClipSample, fit_scale

if TYPE_CHECKING:
    from asctool.training.learners.task import HeldOutLogits

_WEIGHT_PENALTY = 0.5
"""The penalty on the squared log ratio of a fitted and a prior weight, in units of one recording's Brier score."""


class HeldOutEnsemble:
    """The logits of all members, aligned on the windows that at least one of them held out.

    `held_out` has one item per member, and at least one must not be None. `recording_ids` has one item per clip.
    """

    def __init__(self, held_out: list[HeldOutLogits | None], recording_ids: IntArray) -> None:
        members = {index: member for index, member in enumerate(held_out) if member}
        keys = [
            np.column_stack([member.windows.entry, member.windows.start, member.windows.label, member.windows.clip])
            for member in members.values()
        ]
        unique_keys, window_indices = np.unique(np.concatenate(keys), axis=0, return_inverse=True)
        member_indices = np.repeat(list(members), [len(member_keys) for member_keys in keys])
        logits = np.concatenate([member.logits for member in members.values()])
        class_count = logits.shape[1]
        self._logits = np.zeros((len(held_out), len(unique_keys), class_count), np.float32)
        self._logits[member_indices, window_indices] = logits
        self._held_out_mask = np.zeros(self._logits.shape[:2], bool)
        self._held_out_mask[member_indices, window_indices] = True
        _, _, self._labels, clips = unique_keys.T
        self._recording_ids = recording_ids[clips]
        self._clip_ids = clips * class_count + self._labels  # segments with different labels count as separate clips

    def fit_weights(self, prior_weights: FloatArray) -> FloatArray:
        """Return the weights that minimize the Brier score of the clips, plus a penalty for leaving `prior_weights`.

        Both sets of weights sum to 1. A clip's logits are the weighted mean over the members that held it out. Each
        recording counts once, so a weight stays near its prior if the member held out few recordings.
        """
        from scipy.optimize import minimize  # slow to import

        sample = ClipSample(self._clip_ids, self._logits.shape[2])
        logits = self._logits[:, sample.rows].astype(float)
        held_out_mask = self._held_out_mask[:, sample.rows]
        targets = self._labels[sample.first_rows, None] == np.arange(logits.shape[2])
        _, recording_indices, clip_counts = np.unique(
            self._recording_ids[sample.first_rows], return_inverse=True, return_counts=True
        )

        def compute_loss(parameters: FloatArray) -> float:
            log_scale, log_ratios = parameters[0], parameters[1:]
            weights = prior_weights * np.exp(log_ratios)
            mean_logits = np.tensordot(weights, logits, 1) / (weights @ held_out_mask)[:, None]
            brier_scores = np.square(sample.compute_probabilities(np.exp(log_scale) * mean_logits) - targets).sum(1)
            penalty = _WEIGHT_PENALTY * np.square(log_ratios).sum()
            return float((brier_scores / clip_counts[recording_indices]).sum() + penalty)

        parameter_count = 1 + len(prior_weights)
        result = minimize(compute_loss, np.zeros(parameter_count), bounds=[(-5, 5)] * parameter_count, tol=1e-6)
        weights = prior_weights * np.exp(result.x[1:])
        return np.asarray(weights / weights.sum())

    def fit_scale(self, weights: FloatArray) -> float:
        """Return the factor that calibrates the sum of the members' logits, each multiplied by its item of `weights`.

        A member contributes zero logits for the windows that it was trained on.
        """
        logits = np.einsum("m,mwc->wc", weights, self._logits)
        return fit_scale(logits, self._labels, self._clip_ids, len(np.unique(self._recording_ids)))
