"""The discriminant, its splits and calibration, the texture statistics and the GMM baseline."""

import sys

import hypothesis
import librosa
import numpy as np
import pytest
import scipy
import torch
from helpers import get_probability_matrix, run_cli, run_process
from hypothesis import strategies as st
from sklearn.mixture import GaussianMixture

import asctool
from asctool.datasets.splits import assign_stratified_group_folds, select_validation_set
from asctool.device import open_session
from asctool.exporting.graph import to_onnx
from asctool.exporting.model_graph import add_novelty_score
from asctool.onnx_utils import GraphBuilder
from asctool.training.calibration import fit_scale
from asctool.training.input_spec import InputSpec
from asctool.training.learners.cholesky import CholeskyFactor
from asctool.training.learners.discriminant import LinearDiscriminant
from asctool.training.learners.novelty import fit_novelty, score_distances
from asctool.training.networks.gmm import GmmClassifier, Mfcc
from asctool.training.networks.layers import call_with_seed
from asctool.training.networks.texture import TextureStatistics
from asctool.training.recipe import load_recipe

STATISTICS = load_recipe("default").members[0].statistics


@pytest.mark.parametrize(("row_count", "feature_count"), [(15, 20), (90, 20), (18, 150)])
def test_discriminant_and_held_out_logits_match_closed_form(row_count, feature_count):
    labels = np.arange(row_count) % 3
    held_out_mask = np.arange(row_count) // 6 == 1
    recording_ids = np.arange(row_count) // 6 * 3 + labels
    x = np.random.default_rng(0).normal(size=(row_count, feature_count)) + labels[:, None]

    def compute_scatter(training_mask):
        means = np.array([x[training_mask & (labels == label)].mean(axis=0) for label in range(3)])
        recording_means = np.array([x[recording_ids == recording].mean(axis=0) for recording in recording_ids])
        within = (x - recording_means)[training_mask]
        between = (recording_means - means[labels])[training_mask]
        return means, (within.T @ within + 5 * between.T @ between) / row_count

    def compute_expected_logits(training_mask):
        means, covariance = compute_scatter(training_mask)
        ridge = 0.2 * np.trace(compute_scatter(labels >= 0)[1]) / feature_count
        precision = np.linalg.inv(0.8 * covariance + ridge * np.eye(feature_count))
        return x @ precision @ means.T - 0.5 * np.diag(means @ precision @ means.T)

    discriminant = LinearDiscriminant(x.astype(np.float32), labels, recording_ids, 3, 0.2, 5)
    np.testing.assert_allclose(
        x @ discriminant.weights.T + discriminant.bias, compute_expected_logits(labels >= 0), rtol=1e-3, atol=1e-3
    )
    np.testing.assert_allclose(
        discriminant.compute_held_out_logits(held_out_mask),
        compute_expected_logits(~held_out_mask)[held_out_mask],
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize("size", [1, 64, 200])
def test_blocked_cholesky_solves_match_scipy(size):
    samples = np.random.default_rng(0).normal(size=(2 * size, size)).astype(np.float32)
    matrix = samples.T @ samples + np.eye(size, dtype=np.float32)
    lower = scipy.linalg.cholesky(matrix, lower=True)
    factor = CholeskyFactor(matrix)
    for solve, transpose in (factor.solve, "N"), (factor.solve_transposed, "T"):
        expected = scipy.linalg.solve_triangular(lower, samples.T, trans=transpose, lower=True).T
        np.testing.assert_allclose(solve(samples), expected, atol=1e-5)


def test_discriminant_of_constant_features_has_zero_logits():
    discriminant = LinearDiscriminant(np.zeros((4, 20), np.float32), np.arange(4) % 2, np.arange(4), 2, 0.2, 5)
    assert discriminant.weights.shape == (2, 20)
    assert not discriminant.weights.any()
    assert not discriminant.compute_held_out_logits(np.arange(4) == 0).any()


def test_novelty_graph_matches_the_score_that_set_its_threshold():
    statistics = np.random.default_rng(0).normal(size=(60, 300)).astype(np.float32)
    rows = np.arange(60)
    scorer = fit_novelty(statistics, rows % 3, rows, [rows < 30, rows >= 30], rows >= 0, 0.1)
    builder = GraphBuilder()
    graph = builder.serialize({"input": [60, 300]}, {"output": add_novelty_score(builder, scorer, "input")})
    squared_distances = [
        scipy.spatial.distance.cdist(statistics[:, block.columns] @ block.projection, block.class_means, "sqeuclidean")
        for block in scorer.blocks
    ]
    expected = score_distances(np.stack(squared_distances, 1), scorer.mean_distances) - scorer.threshold
    np.testing.assert_allclose(open_session(graph).run(None, {"input": statistics})[0], expected, atol=1e-4)


def test_head_trains_without_torch_and_matches_the_path_with_torch(dataset, monkeypatch):
    asctool.extract(dataset, "store", embedding="builtin")
    arguments = ["train", "store", "--labels", str(dataset), "--recipe", "head", "--fold", "1", "-o"]
    script = f"""
import sys
from asctool.cli.program.main import run_command
assert not run_command({[*arguments, "direct"]!r})
assert not {{"torch", "sklearn"}} & sys.modules.keys()
"""
    run_process([sys.executable, "-c", script])
    monkeypatch.setattr("asctool.training.learners.statistical.requires_torch", lambda member, spec: True)
    run_cli(*arguments, "traced", "--device", "cpu")
    direct, traced = (get_probability_matrix(asctool.predict("store", path)) for path in ("direct", "traced"))
    np.testing.assert_allclose(direct, traced, atol=1e-5)


def test_fit_scale_recovers_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_scale(logits * 10, labels, np.arange(5000), 5000) == pytest.approx(0.1, rel=0.05)


def test_modulation_energy_matches_fft():
    x = call_with_seed(lambda: torch.randn(2, 1, 50, 6) * 5, (0,))
    energy = np.abs(np.fft.rfft(x[:, 0].numpy(), axis=1) / 50) ** 2
    expected = np.stack([energy[:, 2**octave : 2 ** (octave + 1)].sum(axis=1) for octave in range(5)], axis=1)
    np.testing.assert_allclose(
        TextureStatistics(InputSpec(1, 50, 6, 2), ("modulation",))(x), np.log(expected + 0.01).reshape(2, -1), atol=1e-3
    )


def test_ripple_maximizes_gabor_filter_of_same_rate_scale_and_direction():
    time, band = torch.meshgrid(torch.arange(200.0), torch.arange(64.0), indexing="ij")
    ripples = torch.stack([torch.cos(2 * np.pi * (0.125 * time + sign * 0.25 * band)) for sign in (1, -1)])[:, None]
    means = (
        TextureStatistics(InputSpec(1, 200, 64, 2), ("gabor",))(10 * ripples)
        .reshape(2, 2, 2, 6, 5, 16)[:, :, 0]
        .mean(-1)
    )
    assert [np.unravel_index(mean.argmax().item(), mean.shape) for mean in means] == [(0, 3, 3), (1, 3, 3)]


@pytest.mark.parametrize(
    "spec",
    [InputSpec(1, 215, 128, 3), InputSpec(2, 43, 40, 3, is_paired=True), InputSpec(4, 8, 2, 3), InputSpec(1, 9, 1, 3)],
)
def test_texture_statistics_are_gain_invariant_and_match_onnx(spec):
    x = call_with_seed(lambda: torch.randn(3, spec.channels, spec.frames, spec.bands) * 10 - 40, (0,))
    texture = TextureStatistics(spec, STATISTICS)
    expected = texture(x)
    torch.testing.assert_close(texture(x + 20), expected, atol=2e-3, rtol=0)
    session = open_session(to_onnx(texture, spec.window_shape))
    np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], expected, atol=2e-3)


def test_mfcc_and_gmm_likelihoods_match_librosa_and_sklearn():
    x = call_with_seed(lambda: torch.randn(2, 1, 300, 40), (0,))
    mfcc = Mfcc(InputSpec(1, 300, 40, 2))
    static = librosa.feature.mfcc(S=x[0, 0].numpy().T, n_mfcc=20)
    delta = librosa.feature.delta(static, mode="nearest")
    np.testing.assert_allclose(
        mfcc(x)[0], np.vstack([static, delta, librosa.feature.delta(delta, mode="nearest")]).T, atol=1e-4
    )
    frames = mfcc(x).numpy()
    mixtures = [
        GaussianMixture(size, covariance_type="diag", random_state=0).fit(class_frames)
        for size, class_frames in zip((16, 3), frames)
    ]
    actual = GmmClassifier(mfcc, torch.zeros(60), torch.ones(60), mixtures)(x, None).detach()
    np.testing.assert_allclose(
        actual, [[mixture.score(class_frames) for mixture in mixtures] for class_frames in frames], rtol=1e-3
    )


@hypothesis.given(st.integers(2, 6), st.integers(1, 12), st.integers(0, 99))
def test_splits_are_grouped_by_recording_and_stratified_by_class(class_count, recordings_per_class, seed):
    recording_ids = np.repeat(np.arange(class_count * recordings_per_class), 3)
    labels = recording_ids % class_count
    held_out_mask = select_validation_set(recording_ids, labels, 0.15, seed)
    fold_ids = assign_stratified_group_folds(recording_ids, labels, 3, seed)
    assert not set(recording_ids[held_out_mask]) & set(recording_ids[~held_out_mask])
    assert set(labels[~held_out_mask]) == set(labels)
    assert recordings_per_class == 1 or abs(held_out_mask.sum() - 0.15 * len(held_out_mask)) <= 3
    assert len(set(zip(recording_ids, fold_ids))) == class_count * recordings_per_class
    assert all(np.ptp(np.bincount(fold_ids[labels == label], minlength=3)) <= 3 for label in range(class_count))
