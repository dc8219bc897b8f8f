"""Named model outputs: `ModelSettings.outputs`, and the default for models that declare none."""

import json

import numpy as np
import onnx
import pytest
from helpers import run_cli, run_expecting_error, write_scene
from scipy import special

from asctool.files.model import read_model
from asctool.files.model_digest import compute_model_digest
from asctool.inference.runtime import ModelHandle

GRAPH = """
    <ir_version: 8, opset_import: ["" : 17]>
    custom (float[N, 1, 43, 128] x) => (float[N, 2] scenes, float[N, 3] tags, float[N] novelty)
    <float[1, 2] scene_weights = {-1, 1}, float[1, 3] tag_weights = {1, -2, 1000}> {
        mean = ReduceMean<axes = [1, 2, 3], keepdims = 0>(x)
        column = Flatten(mean)
        scenes = MatMul(column, scene_weights)
        tags = MatMul(column, tag_weights)
        novelty = Abs(mean)
    }"""
SCENES = {"name": "scenes", "labels": ["quiet", "loud"], "activation": "softmax"}
TAGS = {"name": "tags", "labels": ["bird", "car", "rain"], "activation": "sigmoid"}
NOVELTY = {"name": "novelty", "labels": ["novelty"], "activation": "identity"}
WINDOW_MEANS = np.linspace(-2, 2, 9)  # Nine windows need two calls to ONNX Runtime.
FEATURES = np.tile(np.repeat(WINDOW_MEANS, 43)[None, :, None], 128).astype(np.float32)


def write_custom_model(path, **settings):
    settings = {"classes": ["quiet", "loud"], "window_s": 1.0, "doubt": {}} | settings
    graph = onnx.parser.parse_model(GRAPH).SerializeToString()
    np.savez(path, onnx=np.frombuffer(graph, np.uint8), settings=json.dumps(settings))
    return path


def compute_outputs(path):
    return ModelHandle.from_path(path).load().predict_windows(FEATURES, 0).by_name


@pytest.mark.filterwarnings("error")
def test_declared_outputs_are_computed_with_their_activations():
    outputs = compute_outputs(write_custom_model("model.npz", outputs=[SCENES, NOVELTY, TAGS]))
    assert list(outputs) == ["scenes", "novelty", "tags"]
    np.testing.assert_allclose(outputs["scenes"], special.softmax(np.outer(WINDOW_MEANS, [-1, 1]), axis=1))
    np.testing.assert_allclose(outputs["tags"], special.expit(np.outer(WINDOW_MEANS, [1, -2, 1000])))
    np.testing.assert_allclose(outputs["novelty"], np.abs(WINDOW_MEANS)[:, None])


def test_default_outputs_are_scenes_and_novelty():
    assert list(compute_outputs(write_custom_model("model.npz"))) == ["scenes", "novelty"]


def test_trained_model_declares_no_outputs(model):
    with np.load(model / "seed0.npz") as archive:
        assert "outputs" not in json.loads(archive["settings"].item())


def test_predict_uses_novelty_only_if_it_is_declared_or_default():
    clip = write_scene("clip.wav")
    default = run_cli("predict", clip, "-m", write_custom_model("default.npz"))
    assert run_cli("predict", clip, "-m", write_custom_model("all.npz", outputs=[SCENES, TAGS, NOVELTY])) == default
    without_novelty = run_cli("predict", clip, "-m", write_custom_model("tags.npz", outputs=[SCENES, TAGS]))
    assert (default.rows[0]["status"], without_novelty.rows[0]["status"]) == ("uncertain", "ok")
    assert compute_model_digest(read_model("all.npz")) != compute_model_digest(read_model("tags.npz"))


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ([SCENES, TAGS | {"name": "events"}], "outputs scenes, events, but its graph has scenes, tags, novelty"),
        ([SCENES | {"name": "tags"}], "outputs tags, but its graph has scenes, tags, novelty"),
        ([SCENES, TAGS | {"labels": ["bird", "car"]}], "'tags' has shape (2, 3), but must have (2, 2)"),
        ([SCENES, TAGS | {"labels": []}], "labels of the output 'tags'"),
        ([SCENES, TAGS | {"activation": "relu"}], "activation is 'relu'"),
        ([SCENES, {"labels": ["bird"]}], "must have a name"),
        ([SCENES, TAGS, TAGS], "distinct names"),
        ([TAGS, SCENES], "the first of outputs"),
        ([SCENES, NOVELTY | {"activation": "sigmoid"}], "'novelty' must have one label and the activation 'identity'"),
    ],
)
def test_invalid_output_declaration_is_rejected(outputs, cause):
    message = run_expecting_error("predict", write_scene("a.wav"), "-m", write_custom_model("bad.npz", outputs=outputs))
    assert "bad.npz: " in message
    assert cause in message
