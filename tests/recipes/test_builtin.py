"""The models that ship with asctool."""

import json
import sys

import numpy as np
import onnx
import pytest
import soundfile
from helpers import get_probability_matrix, run_cli, run_process, write_scene
from scipy import signal

import asctool
from asctool.device import open_session
from asctool.features import mel
from asctool.features.views.embeddings.onnx_embedder import load_onnx_embedder
from asctool.features.views.embeddings.view import EmbeddingView
from asctool.files.model import BUILTIN_MODEL_PATH, read_model

SCENES = "beach cafe car construction forest home night office park rain river shop station street train"


def get_classes(row):
    return {name.removeprefix("p_") for name in row if name.startswith("p_")}


def test_default_model_is_builtin_with_15_scenes_and_other():
    default_rows = run_cli("predict", write_scene("a.wav", duration_s=6)).rows
    assert default_rows == run_cli("predict", "a.wav", "-m", "builtin").rows
    assert get_classes(default_rows[0]) == {*SCENES.split(), "other"}


def test_tut2016_model_has_tut_classes_and_prints_license_notice():
    result = run_cli("predict", write_scene("a.wav", duration_s=6), "-m", "tut2016")
    assert {"forest_path", "tram"} < get_classes(result.rows[0])
    assert get_probability_matrix(result.rows).shape == (1, 15)
    assert "non-commercial" in result.stderr
    assert run_cli("info", "tut2016", "--json").json["kind"] == "model"


@pytest.mark.parametrize(
    ("duration_s", "expected_ends_s"), [(0.3, [0.3]), (1, [1]), (2.4, [1, 2, 2.4]), (2.5, [2.5]), (7, [5, 7])]
)
def test_clip_shorter_than_half_a_window_uses_1_s_windows(duration_s, expected_ends_s):
    rows = run_cli("predict", write_scene("a.wav", duration_s=duration_s), "--windows").rows
    assert [float(row["end_s"]) for row in rows] == pytest.approx(expected_ends_s)


@pytest.mark.parametrize("duration_s", [1, 6])
@pytest.mark.parametrize(("sample_rate", "gain"), [(16000, 0.9), (44100, 0.1), (48000, 0.003)])
def test_synthetic_signals_are_classified_as_other(sample_rate, gain, duration_s):
    times = np.arange(duration_s * sample_rate) / sample_rate
    signals = {
        "noise": np.random.default_rng(0).uniform(-1, 1, len(times)),
        "hum": sum(np.sin(2 * np.pi * 50 * harmonic * times) / harmonic for harmonic in (1, 2, 3, 5)) / 2,
        "sweep": signal.chirp(times, 20, times[-1], sample_rate / 2, "logarithmic"),
        **{f"tone{hz}": np.sin(2 * np.pi * hz * times) for hz in (100, 1000, 4500)},
    }
    for name, samples in signals.items():
        soundfile.write(f"{name}.wav", gain * samples, sample_rate)
    assert asctool.predict(".")["label"].to_pylist() == ["other"] * len(signals)


def test_builtin_embedding_equals_last_layer_of_model_graph():
    """All patches of this periodic signal are equal, so one patch's activations determine the embedding."""
    model = read_model(BUILTIN_MODEL_PATH)
    frontend = model.settings.feature_config.frontend
    graph = onnx.load_from_string(model.graph)
    samples = np.tile(np.random.default_rng(0).normal(0, 0.1, 48 * 320) * np.hanning(48 * 320), 6)[: 191 * 320 + 640]
    samples = np.float32(samples / np.abs(samples).max())
    output_name = [node for node in graph.graph.node if node.op_type == "Conv"][-1].output[0]
    graph.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 96
    trunk = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(graph)).extract_model(["features"], [output_name])
    patch = mel.compute_logmel(samples[None], frontend)[None, :, 1:97]
    (activations,) = open_session(trunk.SerializeToString()).run(None, {"features": patch})
    expected = np.sqrt(np.maximum(activations, 0).mean(3).ravel())
    embedding = load_onnx_embedder(EmbeddingView.from_model("builtin").model).embed(samples)
    np.testing.assert_allclose(embedding[-2 * len(expected) :], np.tile(expected, 2), atol=5e-3)


def test_model_on_builtin_embedding_predicts_without_importing_torch(dataset):
    run_cli("extract", dataset, "--embedding", "builtin", "-o", "store")
    run_cli("train", "store", "--labels", dataset, "-o", "model")
    script = (
        "import json, sys, asctool; "
        "print(json.dumps([asctool.predict('a.wav', 'model')['label'][0].as_py(), 'torch' in sys.modules]))"
    )
    write_scene("a.wav", "street")
    assert json.loads(run_process([sys.executable, "-c", script]).stdout) == ["street", False]
