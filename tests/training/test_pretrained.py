"""The pretrained member of the default recipe, and the recipe without it."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import run_cli

from asctool.features import mel
from asctool.features.feature_config import FeatureConfig
from asctool.features.frontend import FRONTENDS
from asctool.features.resampling import resample
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.model import read_model
from asctool.training.input_spec import InputSpec
from asctool.training.networks.pretrained import PretrainedStatistics
from asctool.training.networks.student import FRONTEND
from asctool.training.planning.plan import filter_compatible_members
from asctool.training.recipe import load_recipe, serialize_recipe

SHORT_TRAINING_OPTIONS = "--fold", 1, "--epochs", 1, "--set", "steps=1", "--set", "unfamiliar_share=0"


def compute_statistics(scene, frontend, gain=1.0):
    signal = resample(
        gain * synthesize_scene(scene, 3, 0).T[:1].astype(np.float32), SYNTHETIC_SAMPLE_RATE, frontend.sample_rate
    )
    logmel = torch.from_numpy(mel.compute_logmel(signal, frontend))[None]
    return PretrainedStatistics(InputSpec(*logmel.shape[1:], classes=2), frontend)(logmel)[0].numpy()


@pytest.mark.parametrize("frontend", [FRONTENDS["papers"], FRONTENDS["gmm2016"], replace(FRONTEND, log="natural")])
def test_pretrained_statistics_are_similar_across_frontends_and_gain_invariant(frontend):
    native = {scene: compute_statistics(scene, FRONTEND) for scene in ("park", "bus")}
    converted = {scene: compute_statistics(scene, frontend) for scene in ("park", "bus")}
    assert np.linalg.norm(converted["park"] - native["park"]) < 0.6 * np.linalg.norm(native["bus"] - native["park"])
    np.testing.assert_allclose(compute_statistics("bus", frontend, gain=4.0), converted["bus"], atol=0.01)


@pytest.mark.parametrize(
    ("feature_config", "top_hz", "expected_count"),
    [
        (FeatureConfig(FRONTENDS["papers"]), None, 3),
        (FeatureConfig(FRONTENDS["papers"], views=("ms",)), 4000.0, 3),
        (FeatureConfig(FRONTENDS["papers"]), 150.0, 2),
        (FeatureConfig(replace(FRONTENDS["papers"], f_min=8000.0)), None, 2),
        (FeatureConfig(replace(FRONTENDS["papers"], n_mels=8)), None, 2),
        (FeatureConfig(None), None, 2),
    ],
)
def test_pretrained_member_requires_enough_low_mel_bands(feature_config, top_hz, expected_count):
    recipe = replace(load_recipe("default"), top_hz=top_hz)
    assert len(filter_compatible_members(recipe, feature_config).members) == expected_count


def test_default_recipe_fits_weights_without_pretrained_member_for_deltas(dataset, store):
    run_cli("augment", store, "--mwfd", 3, "-o", "deltas")
    result = run_cli("train", "deltas", "--labels", dataset, *SHORT_TRAINING_OPTIONS, "-o", "model")
    assert "pretrained member is excluded, because it needs plain log-mels" in result.stderr
    model = read_model("model/fold1-seed0.npz")
    assert not model.settings.networks
    assert len(model.training["weights"]) == 2
    assert sum(model.training["weights"]) == pytest.approx(1)


def test_directory_with_previous_default_recipe_keeps_it_unless_forced(dataset, store):
    command = "train", store, "--labels", dataset, *SHORT_TRAINING_OPTIONS, "-o", "model"
    run_cli(*command, "--recipe", "from-scratch", "--set", "name=default")
    assert "keeps the default recipe of release 0.2.0" in run_cli(*command, "--seeds", 2).stderr
    assert not read_model("model/fold1-seed1.npz").settings.networks
    run_cli(*command, "--force")
    assert [network.name for network in read_model("model/fold1-seed0.npz").settings.networks] == ["pretrained"]


def test_from_scratch_recipe_equals_default_recipe_of_release_0_2_0():
    serialized = json.dumps(serialize_recipe(load_recipe("from-scratch", {"name": "default"})), sort_keys=True)
    assert hashlib.sha256(serialized.encode()).hexdigest()[:16] == "14ce1b0fc6447b9e"
