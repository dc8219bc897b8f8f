"""`export`: the ONNX file matches `predict`, and its sizes and MACs are reported correctly."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import small_yamnet
import soundfile
import soxr
from helpers import get_probability_matrix, run_cli, run_expecting_error

import asctool
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene


def synthesize_clip(seconds, scene="street", sample_rate=44100):
    samples = soxr.resample(synthesize_scene(scene, seconds, 300), SYNTHETIC_SAMPLE_RATE, sample_rate)
    return samples + np.random.default_rng(0).normal(0, 1e-3, samples.shape)


def measure_max_difference(exported, model, samples):
    """Return the maximum difference between the probabilities of the ONNX file `exported` and of `predict`."""
    session = onnxruntime.InferenceSession(exported)
    soundfile.write("clip.wav", samples, int(session.get_modelmeta().custom_metadata_map["sample_rate"]))
    (probabilities,) = session.run(None, {"waveform": soundfile.read("clip.wav", dtype="float32", always_2d=True)[0]})
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    row = asctool.predict("clip.wav", model).to_pylist()[0]
    return np.abs(probabilities - [row[f"p_{name}"] for name in classes]).max()


def test_exported_builtin_model_matches_predict_in_onnx_runtime():
    output = run_cli("export", "builtin", "-o", "scene.onnx").stdout
    assert "MACs for a 1 s clip" in output
    assert not any(text in output for text in ("DCASE", "limit"))
    onnx.checker.check_model("scene.onnx")
    audio = synthesize_clip(5, sample_rate=16000)
    half_silent = np.vstack([np.zeros((40_000, 2)), synthesize_clip(2.5, "bus", 16000)])
    for samples in (
        audio,
        audio[:, 0],
        audio[:32],
        audio[:16_000],
        audio[:39_500],
        audio[:40_000],
        half_silent,
        audio[:16_000] * [0, 1],
        np.hstack([0 * audio, audio])[:16_000],
        np.hstack([audio * [0, 1], audio[::-1]])[:16_000],
    ):
        # The model has 8-bit layers, in which a rounding difference moves an activation by a whole step.
        assert measure_max_difference("scene.onnx", "builtin", samples) < 0.01


def test_int8_quantizes_remaining_layers_of_partially_quantized_model(dataset):
    asctool.extract(dataset, "store", like="builtin")
    original = asctool.export("builtin", "original.onnx").to_pylist()[0]
    quantized = asctool.export("builtin", "int8.npz", int8=True, store="store", dcase=True).to_pylist()[0]
    assert "within_dcase_limits" not in original
    assert quantized["within_dcase_limits"] is False
    assert quantized["parameter_bytes"] < 0.8 * original["parameter_bytes"]
    differences = np.abs(
        get_probability_matrix(asctool.predict("store", "int8.npz")) - get_probability_matrix(asctool.predict("store"))
    )
    assert np.median(differences.max(axis=1)) < 0.05


def test_exported_graph_rejects_transposed_waveform(model):
    asctool.export(model, "scene.onnx")
    with pytest.raises(Exception, match="must be samples x channels"):
        onnxruntime.InferenceSession("scene.onnx").run(None, {"waveform": np.float32(synthesize_clip(1).T)})


@pytest.mark.parametrize(("window_s", "window_count"), [(2.0, 1), (0.4, 3)])
def test_macs_per_second_counts_all_windows_of_one_second_clip(dataset, store, window_s, window_count):
    overrides = {"window_s": window_s, "filters": [4], "steps": 1}
    asctool.train(store, "model", labels=dataset, recipe="compact", epochs=1, overrides=overrides)
    frame_count = round(window_s * 44100 / 1024)
    band_count = 103  # the bands below the Nyquist frequency of audio at 22,050 Hz
    pooling_macs = frame_count * band_count * 64
    convolution_macs = (frame_count + 1) // 2 * 32 * 4 * 9
    head_macs = 8 * 5
    summary = asctool.export("model", "scene.onnx").to_pylist()[0]
    assert summary["macs_per_second"] == window_count * (pooling_macs + convolution_macs + head_macs)


@pytest.mark.parametrize("embedding", ["builtin", "small.tflite"])
def test_exported_embedding_model_matches_predict(dataset, embedding):
    Path("small.tflite").write_bytes(small_yamnet.build_tflite_file())
    asctool.extract(dataset, "store", embedding=embedding)
    asctool.train("store", "model", labels=dataset)
    if embedding == "small.tflite":
        assert "bytes in the embedding network" in run_cli("export", "model", "--int8", "-o", "int8.onnx").stderr
    asctool.export("model", "scene.onnx")
    onnx.checker.check_model("scene.onnx")
    audio = synthesize_clip(2.7, sample_rate=16000)
    for samples in audio, audio[:4000, 0], audio + 0.03:
        assert measure_max_difference("scene.onnx", "model", samples) < 1e-3
    silence = onnxruntime.InferenceSession("scene.onnx").run(None, {"waveform": np.zeros((9000, 2), np.float32)})
    assert not np.any(silence)


@pytest.mark.parametrize(
    ("recipe", "frontend", "view", "layout", "overrides"),
    [
        ("default", "papers", "mono", None, {"steps": 5}),
        ("han2016", "papers", "ms", "spread", {"width": 0.125}),
        ("compact", "papers", "lr", "stack", {"steps": 5, "pool": "product", "window_s": 0.7}),
        ("mlp2017", "mlp2017", "mono", None, {}),
    ],
)
def test_exported_graph_matches_predict_for_each_feature_config_and_pooling(
    dataset, recipe, frontend, view, layout, overrides
):
    asctool.extract(dataset, store := "store", frontend=frontend, views=[view])
    if layout:
        asctool.augment("store", store := "mwfd", mwfd=[3], layout=layout)
    asctool.train(store, "model", labels=dataset, recipe=recipe, epochs=1, overrides=overrides)
    asctool.export("model", "scene.onnx")
    assert measure_max_difference("scene.onnx", "model", synthesize_clip(2.5)) < 1e-3


def test_int8_tiny_model_meets_dcase_limits_and_matches_float_model(dataset, store):
    asctool.train(store, "model", labels=dataset, recipe="tiny", fold=1, epochs=2)
    summary = asctool.export("model", "tiny.onnx", int8=True, dcase=True).to_pylist()[0]
    assert summary["within_dcase_limits"] is True
    assert summary["parameter_bytes"] < summary["file_bytes"] == Path("tiny.onnx").stat().st_size <= 128_000
    assert summary["macs_per_second"] <= 30e6
    asctool.export("model", "int8.npz", int8=True, store=store)
    original, quantized = (
        get_probability_matrix(asctool.predict(store, model, held_out=True)) for model in ("model", "int8.npz")
    )
    assert 0 < np.abs(original - quantized).max() < 0.1


def test_export_rejects_unsupported_view_multiple_models_and_int8_without_store(dataset, fold_models):
    asctool.extract(dataset, "store", views=["bs:5x1"])
    asctool.train("store", "model", labels=dataset, recipe="instant")
    assert "the view bs:5x1 cannot be exported" in run_expecting_error("export", "model", "-o", "x.onnx")
    with pytest.raises(asctool.AsctoolError, match=r"contains 4 models.*fold1-seed0\.npz"):
        asctool.export(fold_models, "x.onnx")
    with pytest.raises(asctool.AsctoolError, match=r"builtin: --int8 .*--store"):
        asctool.export("builtin", "x.onnx", int8=True)
