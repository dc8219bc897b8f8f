"""Compares the CUDA code paths with those for the CPU. The tests are skipped without a GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from custom_networks import CUSTOM_NETWORKS, build_train_command, write_network
from helpers import interrupt_after_first_epoch, load_store_features, run_cli, write_scene

from asctool.training import loop
from asctool.training.gradients import Backpropagation, compute_cross_entropy
from asctool.training.learners.neural import build_network
from asctool.training.networks.layers import InputSpec
from asctool.training.recipe import MemberConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = "--device", "cuda"
SHORT_TRAINING = "--epochs", 3, "--set", "batch=12", "--set", "validation=0.25"  # the last batch has fewer than 12


def evaluate_accuracy(store, dataset, models):
    predictions = run_cli("predict", store, "-m", models, "--held-out").stdout
    return run_cli("evaluate", "-", "--labels", dataset, "--json", stdin=predictions).json["accuracy"]


def assert_same_models(expected_directory, actual_directory):
    assert Path(expected_directory, "seed0.npz").read_bytes() == Path(actual_directory, "seed0.npz").read_bytes()


@pytest.mark.parametrize("recipe", ["default", "best", "instant", "tiny", "gmm2016", "han2016-fast", "han2017-fast"])
def test_recipe_reaches_minimum_accuracy_on_cuda(recipe, store, dataset):
    run_cli("train", store, "--labels", dataset, "--cv", "--recipe", recipe, *CUDA, "-o", "runs")
    assert evaluate_accuracy(store, dataset, "runs") > 0.7


@pytest.mark.parametrize("name", ["compact", "han2016", "han2017", "dnn"])
def test_cuda_float64_gradients_match_cpu(name):
    member = MemberConfig(network=name, dropout=0, dropout_scale=0)
    inputs = torch.randn(8, 1, 43, 64, generator=torch.Generator().manual_seed(0))
    targets = torch.eye(5)[torch.arange(8) % 5]

    def compute_gradients(device, dtype):
        network = build_network(member, InputSpec(1, 43, 64, 5), (0,)).to(
            device, dtype, memory_format=torch.channels_last
        )
        Backpropagation(network, compute_cross_entropy, False, 8)(inputs.to(device, dtype), targets.to(device, dtype))
        return torch.cat([parameter.grad.flatten().cpu() for parameter in network.parameters()])

    expected = compute_gradients("cpu", torch.float32)
    assert (compute_gradients("cuda", torch.float64) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("recipe", ["compact", "han2016", "han2017", "han2016-fast", "dnn", "mlp2017"])
def test_cuda_graph_replay_and_resume_produce_identical_models(recipe, store, dataset, monkeypatch):
    command = "train", store, "--labels", dataset, "--recipe", recipe, *SHORT_TRAINING, *CUDA, "-o"
    run_cli(*command, "replayed")
    interrupt_after_first_epoch(*command, "resumed")
    assert "resuming after epoch 1" in run_cli(*command, "resumed").stderr
    assert_same_models("replayed", "resumed")
    monkeypatch.setattr(loop, "CudaGraphBackpropagation", lambda backpropagate: backpropagate)
    run_cli(*command, "eager")
    assert_same_models("replayed", "eager")


@pytest.mark.parametrize("name", CUSTOM_NETWORKS)
def test_custom_network_training_is_reproducible_on_cuda(name, store, dataset):
    write_network(**CUSTOM_NETWORKS[name])
    rng_state = torch.cuda.get_rng_state()
    for output_directory in "first", "second":
        run_cli(*build_train_command(store, dataset, *CUDA, "-o", output_directory))
    assert_same_models("first", "second")
    assert torch.equal(rng_state, torch.cuda.get_rng_state())


def test_features_exceeding_gpu_memory_produce_identical_model(store, dataset, monkeypatch):
    command = "train", store, "--labels", dataset, "--recipe", "han2016", *SHORT_TRAINING, *CUDA, "-o"
    run_cli(*command, "resident")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    run_cli(*command, "streamed")
    assert_same_models("resident", "streamed")


def extract_on_both_devices(*flags):
    clip = write_scene("a.wav", duration_s=4)
    for device in "cpu", "cuda":
        run_cli("extract", clip, *flags, "--device", device, "-o", device)
    return (np.concatenate(list(load_store_features(device).values())) for device in ("cpu", "cuda"))


def test_cuda_hpss_matches_cpu():
    expected, actual = extract_on_both_devices("--view", "hpss")
    assert np.abs(actual - expected).mean() < 0.05  # dB


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize("architecture", ["whisper", "ast"])
def test_cuda_embedding_matches_cpu(pretrained, architecture):
    expected, actual = extract_on_both_devices("--embedding", pretrained / architecture)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_cluster_worker_threads_share_gpu_reproducibly(store, dataset):
    from distributed import LocalCluster

    command = "train", store, "--labels", dataset, "--seeds", 2, *CUDA, "-o"
    with LocalCluster(n_workers=1, threads_per_worker=4, host="127.0.0.1", dashboard_address=None) as cluster:
        run_cli(*command, "cluster", "--cluster", cluster.scheduler_address)
    run_cli(*command, "local")
    assert_same_models("local", "cluster")
