"""Whisper and AST embeddings. The models are small and have random weights, so nothing is downloaded."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import get_probability_matrix, run_cli, write_scene

import asctool
from asctool.features.views.embeddings.transformer import load_transformer


def test_whisper_embedding_matches_transformers_on_30_s_input(pretrained):
    signal = np.random.default_rng(0).normal(0, 0.1, 30 * 16000).astype(np.float32)
    path = pretrained / "whisper"
    inputs = transformers.AutoFeatureExtractor.from_pretrained(path)(signal, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        states = (
            transformers.AutoModel.from_pretrained(path)
            .encoder(inputs.input_features, output_hidden_states=True)
            .hidden_states
        )
    first_layer = load_transformer(str(path)).embed(signal).reshape(3, 2, 16)[1]
    np.testing.assert_allclose(first_layer, [states[1][0].mean(0), states[1][0].std(0, correction=0)], atol=1e-4)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize("model_type", ["whisper", "ast"])
def test_embedding_view_supports_training_prediction_and_ensembles(dataset, pretrained, fold_models, model_type):
    asctool.extract(dataset, "store", embedding=str(pretrained / model_type))
    asctool.train("store", "model", labels=dataset, cv=True)
    store_predictions = asctool.predict("store", "model", held_out=True)
    assert asctool.evaluate(store_predictions, dataset)["accuracy"][0].as_py() > 0.6
    combined_predictions = asctool.predict(dataset, ["model", fold_models], held_out=True)
    fold_predictions = asctool.predict(dataset, fold_models, held_out=True)
    np.testing.assert_allclose(
        get_probability_matrix(combined_predictions),
        (get_probability_matrix(store_predictions) + 2 * get_probability_matrix(fold_predictions)) / 3,
        atol=1e-6,
    )
    for seconds, expected_ends_s in (0.01, [0.01]), (6.5, [2, 4, 6.5]):
        rows = asctool.predict(write_scene("a.wav", duration_s=seconds), "model/fold1-seed0.npz", windows=True)
        assert rows["end_s"].to_pylist() == pytest.approx(expected_ends_s, abs=1e-4)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize("model_type", ["whisper", "ast"])
def test_extract_rejects_model_with_missing_encoder_weights(pretrained, model_type):
    def copy_without_weights(name_fragment):
        directory = shutil.copytree(pretrained / model_type, Path(f"without {name_fragment}").absolute())
        weights = safetensors.torch.load_file(pretrained / model_type / "model.safetensors")
        retained_weights = {name: weight for name, weight in weights.items() if name_fragment not in name}
        safetensors.torch.save_file(retained_weights, directory / "model.safetensors", {"format": "pt"})
        return str(directory)

    with pytest.raises(asctool.AsctoolError, match=r"is missing \d+ weights"):
        asctool.extract(write_scene("a.wav"), "store", embedding=copy_without_weights(".1."))
    load_transformer(copy_without_weights("decoder.layers." if model_type == "whisper" else "classifier."))


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_ast_embedding_depends_on_audio_beyond_max_length():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.ASTModel(transformers.ASTConfig(max_length=128, **sizes)).save_pretrained("short")
    transformers.ASTFeatureExtractor(max_length=128).save_pretrained("short")
    embedder = load_transformer(str(Path("short").absolute()))
    signal = np.random.default_rng(0).normal(0, 0.1, 3 * 16000).astype(np.float32)
    attenuated = signal * np.repeat(np.float32([1, 1, 0.01]), 16000)
    assert not np.allclose(embedder.embed(signal), embedder.embed(attenuated), atol=1e-3)


def test_extract_does_not_execute_remote_code():
    Path("remote").mkdir()
    Path("remote/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    Path("remote/mine.py").write_text("open('ran', 'w')")
    with pytest.raises(asctool.AsctoolError, match="remote: cannot be loaded"):
        asctool.extract(write_scene("a.wav"), "store", embedding="remote")
    assert not Path("ran").exists()
    assert not Path("store").exists()


def test_extract_summary_is_last_line_of_stderr(pretrained):
    result = run_cli("extract", write_scene("a.wav"), "--embedding", pretrained / "whisper", "-o", "store", timeout=300)
    assert result.stderr.splitlines()[-1].startswith("store: 1 clip")


def test_missing_transformers_error_contains_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(asctool.AsctoolError, match=r"pip install '\.\[pretrained\]'"):
        asctool.extract(write_scene("a.wav"), "store", embedding="some/model")
