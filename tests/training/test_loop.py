"""The training loop, its optimizers, and bfloat16 detection."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from asctool.training.loop import BatchSource, fit_network, has_bfloat16
from asctool.training.networks.layers import call_with_seed
from asctool.training.optimizers import _orthogonalize_matrix, make_optimizers
from asctool.training.recipe import MemberConfig


@pytest.mark.parametrize("use_bfloat16", [False, True])
def test_fit_with_squared_error_loss_finds_least_squares_solution(use_bfloat16):
    inputs, noise = torch.tensor(np.random.default_rng(0).normal(size=(2, 64, 3))).float()
    targets = inputs @ torch.tensor([[1.0], [-2.0], [0.5]]) + noise[:, :1]
    output_dtypes = set()

    def compute_squared_error(outputs, batch_targets):
        output_dtypes.add(outputs.dtype)
        return (outputs - batch_targets).square().sum()

    def load_batch(rows, _):
        return inputs[rows], targets[rows]

    network = nn.Linear(3, 1, bias=False)
    member = MemberConfig(epochs=150, batch=64, learning_rate=0.2)
    batches = BatchSource(np.zeros(64, int), load_batch, loss_function=compute_squared_error, use_bfloat16=use_bfloat16)
    fit_network(network, member, batches, (0,), torch.device("cpu"))
    np.testing.assert_allclose(network.weight.detach().T, np.linalg.lstsq(inputs, targets)[0], atol=0.02)
    assert output_dtypes == {torch.bfloat16 if use_bfloat16 and has_bfloat16(torch.device("cpu")) else torch.float32}


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_has_bfloat16_checks_gpu_compute_capability(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: {1: capability}[device.index])
    assert has_bfloat16(torch.device("cuda", 1)) == expected


@pytest.mark.parametrize(("extension", "expected"), [("avx2", False), ("avx512_bf16", True), ("amx_bf16", True)])
def test_has_bfloat16_checks_cpu_capabilities(monkeypatch, extension, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False} | {extension: True})
    assert has_bfloat16(torch.device("cpu")) == expected


def train_linear_classifier(member, iter_validation_batches=None):
    """Train a linear classifier on random inputs, and return it with its history."""
    inputs = call_with_seed(lambda: torch.randn(64, 5), (0,))
    labels = np.arange(64) % 2
    network = call_with_seed(lambda: nn.Linear(5, 2), (1,))
    batches = BatchSource(labels, lambda rows, _: (inputs[rows], torch.eye(2)[labels[rows]]), iter_validation_batches)
    return network, fit_network(network, member, batches, (0,), torch.device("cpu"))


def test_micro_batches_match_full_batch_update():
    expected, actual = (
        train_linear_classifier(MemberConfig(optimizer="sgd", batch=24, micro_batch=size))[0] for size in (None, 5)
    )
    torch.testing.assert_close(actual.weight, expected.weight)


def test_early_stopping_restores_best_weights():
    batch = call_with_seed(lambda: torch.randn(40, 5), (2,)), torch.eye(2)[np.arange(40) // 20]
    network, history = train_linear_classifier(
        MemberConfig(epochs=500, patience=3, schedule="constant", learning_rate=0.1), lambda: [batch]
    )
    losses = [row["validation_loss"] for row in history]
    assert len(losses) == np.argmin(losses) + 4 < 500
    assert nn.functional.cross_entropy(network(batch[0]), batch[1]).item() == pytest.approx(min(losses))


@pytest.mark.parametrize(
    ("name", "reference_class"),
    [("sgd", partial(torch.optim.SGD, momentum=0.9, nesterov=True)), ("adamw", torch.optim.AdamW)],
)
def test_optimizers_match_torch_optim(name, reference_class):
    network, reference_network = (call_with_seed(lambda: nn.Linear(4, 3), (0,)) for _ in range(2))
    (optimizer,) = make_optimizers(network, MemberConfig(optimizer=name, weight_decay=0.1))
    reference_optimizer = reference_class(reference_network.parameters(), lr=0.05, weight_decay=0.1)
    for inputs in call_with_seed(lambda: torch.randn(5, 8, 4), (1,)):
        for module in network, reference_network:
            module(inputs).square().mean().backward()
        optimizer.step(0.05)
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict())


def test_muon_update_is_approximately_orthogonal():
    singular_values = torch.linalg.svdvals(_orthogonalize_matrix(call_with_seed(lambda: torch.randn(48, 16), (0,))))
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25
