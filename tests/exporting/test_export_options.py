"""`export --sample-rate` and `export --class-map`."""

import json

import numpy as np
import onnxruntime
import pytest
import soxr
import torch
from helpers import get_probability_matrix, run_cli, run_expecting_error, write_rows

import asctool
from asctool.exporting.resampling import resample_signals
from asctool.exporting.traceable import Pooling
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.class_map import read_class_map
from asctool.files.model import BUILTIN_MODEL_PATH, ModelSettings, read_model
from asctool.files.tables.schema import build_prediction_table
from asctool.postprocessing.probabilities import compute_softmax


@pytest.mark.parametrize("target_rate", [16000, 44100])
@pytest.mark.parametrize("source_rate", [8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000, 192_000])
def test_resampler_matches_soxr_on_white_noise(source_rate, target_rate):
    signal = np.random.default_rng(0).normal(size=source_rate // 5 + 7).astype(np.float32)
    expected = soxr.resample(signal, source_rate, target_rate, "HQ")
    actual, sample_count = resample_signals(
        torch.tensor(signal)[None], torch.tensor(len(signal)), source_rate, target_rate
    )
    assert sample_count == len(expected)
    assert np.std(actual[0].numpy() - expected) < 2e-3 * np.std(expected)


def test_exported_graph_resamples_and_maps_classes_like_predict():
    class_maps = "coarse", write_rows("scenes.csv", [("other", "")])
    run_cli("export", "builtin", "-o", "scene.onnx", "--sample-rate", 48000, *(f"--class-map={m}" for m in class_maps))
    session = onnxruntime.InferenceSession("scene.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["sample_rate"], json.loads(metadata["classes"])) == ("48000", ["indoor", "outdoor", "transport"])
    assert float(metadata["min_confidence"]) == read_model(BUILTIN_MODEL_PATH).settings.uncertainty.min_confidence
    audio = soxr.resample(synthesize_scene("street", 5, 300), SYNTHETIC_SAMPLE_RATE, 48000)
    audio = (audio + np.random.default_rng(0).normal(0, 1e-3, audio.shape)).astype(np.float32)
    for waveform in audio, audio[:50_001, :1] + 0.1, audio[:100], np.vstack([0 * audio[:48_000], audio[:48_000]]):
        row = asctool.predict_array(waveform, 48000, class_map=class_maps)
        probabilities, dropped_probability = session.run(
            ["probabilities", "dropped_probability"], {"waveform": waveform}
        )
        np.testing.assert_allclose(probabilities, get_probability_matrix(row)[0], atol=0.01)
        np.testing.assert_allclose(dropped_probability, row["dropped_probability"][0].as_py(), atol=0.01)
    assert not np.hstack(session.run(None, {"waveform": 0 * audio})).any()


@pytest.mark.parametrize("method", ["mean", "product", "folded", "vote"])
def test_exported_pooling_maps_classes_like_aggregate(method):
    classes = ("a", "b", "c", "d")
    class_map = {"d": "a", "b": None}
    logits = np.random.default_rng(0).normal(size=(6, 4))
    columns = {"file": ["clip"] * 6, "level": ["window"] * 6, "start_s": np.arange(6.0)}
    expected = asctool.aggregate(
        build_prediction_table(columns, classes, compute_softmax(logits)), method=method, class_map=class_map
    )
    pooling = Pooling(ModelSettings(classes, 1, pool=method), read_class_map(class_map))
    probabilities, dropped_probability = pooling(torch.tensor(logits).float(), torch.ones(6))
    np.testing.assert_allclose(probabilities.numpy(), get_probability_matrix(expected)[0], atol=1e-6)
    assert dropped_probability.item() == pytest.approx(expected["dropped_probability"][0].as_py(), abs=1e-6)


@pytest.mark.parametrize(
    ("output", "sample_rate", "expected"),
    [("a.onnx", 48, "must be from 1000"), ("a.onnx", 44101, "standard rate"), ("a.npz", 48000, "only to ONNX")],
)
def test_export_rejects_unusable_sample_rate(output, sample_rate, expected):
    assert expected in run_expecting_error("export", "builtin", "-o", output, "--sample-rate", sample_rate, exit_code=2)
