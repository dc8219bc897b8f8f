"""Loading and validating recipes."""

import pytest
import torch

from asctool.errors import AsctoolError
from asctool.training.input_spec import InputSpec
from asctool.training.learners.neural import build_network
from asctool.training.optimizers import compute_learning_rate
from asctool.training.recipe import NEURAL_NETWORKS, MemberConfig, list_recipe_names, load_recipe


def test_han2016_recipe_matches_paper_hyperparameters():
    recipe = load_recipe("han2016")
    (member,) = recipe.members
    assert (recipe.window_s, recipe.validation, recipe.pool) == (1, 0.15, "folded")
    assert (member.optimizer, member.batch, member.patience, member.mixup) == ("sgd", 128, 15, 0)
    assert [compute_learning_rate(member, step, 100) for step in (0, 10_000)] == [0.02, 0.01]
    assert compute_learning_rate(load_recipe("han2016", {"schedule": "linear"}).members[0], 250, 100) == pytest.approx(
        0.0198
    )
    assert load_recipe("han2017").members[0].patience == 20


@pytest.mark.parametrize("name", list_recipe_names())
def test_builtin_recipe_loads_with_overrides(name):
    assert load_recipe(name, {"epochs": 2}).members[-1].epochs == 2


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"epoch": 3}, "unknown setting 'epoch'"),
        ({"epochs": 0}, "epochs is 0, but must be above 0"),
        ({"batch": "big"}, "batch.*type int.*'big'"),
    ],
)
def test_invalid_recipe_override_error_names_key_and_value(overrides, expected_message):
    with pytest.raises(AsctoolError, match=expected_message):
        load_recipe("compact", overrides)


@pytest.mark.parametrize("name", NEURAL_NETWORKS)
def test_registered_network_builds_and_returns_logits(name):
    network = build_network(MemberConfig(network=name, width=0.125), InputSpec(1, 43, 64, 5), (0,))
    assert network.eval()(torch.zeros(2, 1, 43, 64)).shape == (2, 5)
