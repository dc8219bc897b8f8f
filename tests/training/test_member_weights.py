"""Fitting the members' weights to their held-out logits."""

import numpy as np
import pytest

from asctool.training.learners.task import HeldOutLogits
from asctool.training.member_weights import HeldOutEnsemble
from asctool.training.window_dataset import Windows

EQUAL_WEIGHTS = np.array([0.5, 0.5])


def generate_held_out_logits(true_weights, clip_count):
    """Return one item per member. The labels are drawn from the softmax of the weighted sum of the members' logits."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (len(true_weights), clip_count, 4)).astype(np.float32)
    labels = (np.tensordot(true_weights, logits, 1) + rng.gumbel(size=logits.shape[1:])).argmax(1)
    clips = np.arange(clip_count)
    zeros = np.zeros(clip_count, int)
    windows = Windows(clips, zeros, zeros, zeros + 1, labels, zeros, clips, zeros.astype(bool))
    return [HeldOutLogits(windows, member_logits) for member_logits in logits]


def select_windows(held_out, rows):
    return HeldOutLogits(held_out.windows[rows], held_out.logits[rows])


def test_fit_recovers_known_weights_and_scale_from_many_recordings():
    first, second = generate_held_out_logits([1.6, 0.4], 4000)
    ensemble = HeldOutEnsemble([first, select_windows(second, slice(None, None, -1))], np.arange(4000))
    weights = ensemble.fit_weights(EQUAL_WEIGHTS)
    np.testing.assert_allclose(weights, [0.8, 0.2], atol=0.02)
    assert ensemble.fit_scale(weights) == pytest.approx(2, rel=0.1)


def test_weights_stay_near_prior_if_clips_belong_to_few_recordings():
    held_out = generate_held_out_logits([1.0, 0.0], 1000)
    assert HeldOutEnsemble(held_out, np.arange(1000)).fit_weights(EQUAL_WEIGHTS)[0] > 0.9
    assert 0.5 < HeldOutEnsemble(held_out, np.arange(1000) % 2).fit_weights(EQUAL_WEIGHTS)[0] < 0.7


@pytest.mark.parametrize("held_out_count", [0, 2])
def test_member_with_few_held_out_recordings_keeps_about_its_prior_weight(held_out_count):
    first, second, third = generate_held_out_logits([0.5, 0.5, 0.0], 500)
    held_out = [first, second, select_windows(third, slice(held_out_count)) if held_out_count else None]
    weights = HeldOutEnsemble(held_out, np.arange(500)).fit_weights(np.array([0.4, 0.4, 0.2]))
    assert weights[2] == pytest.approx(0.2, abs=0.05)
