"""Fixtures that all tests share."""

import gc
import os
import shutil

# Set before NumPy and torch are imported. The pytest workers use all cores, so spinning threads would slow them down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import hypothesis
import pytest
from filelock import FileLock
from helpers import FOLD_TRAINING_OPTIONS, run_cli

from asctool.stages.demo import write_dataset

gc.set_threshold(100_000)  # Imports allocate many objects, but produce no garbage.
hypothesis.settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WORK", raising=False)  # Otherwise the scripts in recipes/ write to the developer's directory.


@pytest.fixture(scope="session")
def build_shared_directory(tmp_path_factory, pytestconfig):
    """A function of `(name, build)` that returns a directory, which `build(directory)` creates once for all workers.

    Tests must not modify the directory.
    """
    base_directory = tmp_path_factory.getbasetemp()
    root = (base_directory.parent if hasattr(pytestconfig, "workerinput") else base_directory) / "shared"
    root.mkdir(exist_ok=True)

    def build_once(name, build):
        directory = root / name
        completion_marker = root / f"{name}.finished"
        with FileLock(root / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # Remove the output of another worker's failed build.
                build(directory)
                completion_marker.touch()
        return directory

    return build_once


@pytest.fixture(scope="session")
def dataset(build_shared_directory):
    """A synthetic dataset: 5 scenes, 20 recordings, 40 stereo clips of 2 s and 2 folds."""
    return build_shared_directory(
        "data", lambda directory: write_dataset(directory, recordings_per_scene=4, fold_count=2, clip_duration_s=2)
    )


@pytest.fixture(scope="session")
def store(build_shared_directory, dataset):
    """A feature store of the synthetic dataset, with the default settings."""
    return build_shared_directory("store", lambda directory: run_cli("extract", dataset, "-o", directory))


@pytest.fixture(scope="session")
def model(build_shared_directory, dataset, store):
    """A model directory, trained on all clips of the synthetic dataset with windows of 1 s."""
    options = "--recipe", "instant", "--set", "window_s=1"
    return build_shared_directory(
        "model", lambda directory: run_cli("train", store, "--labels", dataset, *options, "-o", directory)
    )


@pytest.fixture(scope="session")
def fold_models(build_shared_directory, dataset, store):
    """A directory of four cross-validation models: two folds with two seeds each."""
    return build_shared_directory(
        "folds", lambda directory: run_cli("train", store, "--labels", dataset, *FOLD_TRAINING_OPTIONS, "-o", directory)
    )


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A directory with two small, randomly initialized Hugging Face models: `whisper` and `ast`."""
    import torch
    import transformers

    directory = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    sizes = {
        f"{component}_{key}": size
        for component in ("encoder", "decoder")
        for key, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(d_model=16, **sizes)).save_pretrained(
        directory / "whisper"
    )
    transformers.WhisperFeatureExtractor().save_pretrained(directory / "whisper")
    config = transformers.ASTConfig(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    transformers.ASTForAudioClassification(config).save_pretrained(directory / "ast")
    transformers.ASTFeatureExtractor().save_pretrained(directory / "ast")
    return directory
