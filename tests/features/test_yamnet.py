"""The YAMNet embedding, with a small random network in YAMNet's file format."""

import hashlib
import http.server
import os
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import librosa
import numpy as np
import pytest
import small_yamnet
import torch
from helpers import run_cli, run_expecting_error, write_scene

import asctool
from asctool.features.views.embeddings import download, yamnet
from asctool.features.views.embeddings.onnx_embedder import load_onnx_embedder


@pytest.fixture(scope="module")
def tflite_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("yamnet") / "small.tflite"
    path.write_bytes(small_yamnet.build_tflite_file())
    return path


@pytest.fixture
def server(tflite_file, monkeypatch):
    """Serve `tflite_file` on localhost after any `error_statuses`, and record the requested paths."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not http_server.error_statuses:
                return super().do_GET()
            self.send_response(http_server.error_statuses.pop(0))
            self.send_header("Retry-After", "3600")
            return self.end_headers()

        def log_request(self, *_):
            http_server.requests.append(self.path)

        def log_error(self, *_):
            pass

    http_server = http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tflite_file.parent))
    http_server.requests = []
    http_server.error_statuses = []
    threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{http_server.server_port}/{tflite_file.name}"
    digest = hashlib.sha256(tflite_file.read_bytes()).hexdigest()
    monkeypatch.setattr(yamnet, "YAMNET", replace(yamnet.YAMNET, url=url, sha256=digest))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: Path("cache", name).absolute())
    monkeypatch.delenv(download.WEIGHTS_DIRECTORY_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    load_onnx_embedder.cache_clear()
    yield http_server
    load_onnx_embedder.cache_clear()
    http_server.shutdown()
    http_server.server_close()


def compute_reference_embedding(signal):
    """Return the embedding of `signal`, computed with librosa's STFT and torch's convolutions."""
    signal = np.resize(signal / np.abs(signal).max(), max(len(signal), 15600))
    spectra = np.abs(librosa.stft(np.pad(signal, 56), n_fft=512, hop_length=160, win_length=400, center=False))
    mel = (small_yamnet.MEL_WEIGHTS @ spectra).T
    starts = sorted({*range(0, len(mel) - 96, 48), len(mel) - 96})
    patches = np.stack([mel[start : start + 96] for start in starts])
    values = torch.tensor(np.log(patches + 0.001)[:, None])
    layers = []
    for layer in small_yamnet.generate_layers():
        kernel = torch.tensor(layer.kernel).double().permute((3, 0, 1, 2) if layer.is_depthwise else (0, 3, 1, 2))
        kernel = kernel * torch.tensor(layer.scales)[:, None, None, None]
        padding = (0, 1, 0, 1) if layer.stride == 2 else (kernel.shape[2] // 2,) * 4
        groups = len(kernel) if layer.is_depthwise else 1
        padded = torch.nn.functional.pad(values.double(), padding)
        bias = torch.tensor(layer.bias).double()
        values = torch.conv2d(padded, kernel, bias, layer.stride, groups=groups).relu()
        layers.append(values.mean((2, 3)).numpy())
    means = [np.average(layers[index], axis=0, weights=np.sqrt(patches.mean((1, 2)))) for index in (12, 18, 22, 26)]
    return np.sqrt(np.concatenate([*means, layers[26].max(0)]))


@pytest.mark.parametrize("sample_count", [100, 15600, 15600 + 48 * 160, 50_001])
def test_embedding_matches_reference_implementation(tflite_file, sample_count):
    signal = (np.random.default_rng(0).normal(0, 0.01, sample_count) * np.linspace(1, 0, sample_count) ** 3).astype(
        np.float32
    )
    expected = compute_reference_embedding(signal)
    assert (expected > 0.1).mean() > 0.3
    np.testing.assert_allclose(load_onnx_embedder(str(tflite_file)).embed(signal), expected, atol=2e-3)


def test_weights_are_downloaded_once(server, tflite_file):
    run_cli("extract", write_scene("a.wav"), "--embedding", "yamnet", "-o", "first")
    load_onnx_embedder.cache_clear()
    run_cli("extract", "a.wav", "--embedding", "yamnet", "-o", "second")
    assert len(server.requests) == 1
    assert Path("cache/asctool/yamnet.tflite").read_bytes() == tflite_file.read_bytes()


def test_download_is_retried_and_has_the_mode_of_the_umask(server):
    server.error_statuses += [429, 503]
    previous_umask = os.umask(0o027)
    try:
        with mock.patch("urllib3.util.retry.time") as time_module:
            run_cli("extract", write_scene("a.wav"), "--embedding", "yamnet", "-o", "store")
    finally:
        os.umask(previous_umask)
    assert time_module.sleep.call_args_list == [mock.call(30)] * 2  # the limit for Retry-After
    assert [path.stat().st_mode & 0o777 for path in Path("cache/asctool").iterdir()] == [0o640]


@pytest.mark.parametrize(
    ("status", "reason", "request_count"),
    [(429, "Too Many Requests", 5), (503, "Service Unavailable", 5), (404, "Not Found", 1)],
)
def test_download_error_contains_http_status(server, status, reason, request_count):
    server.error_statuses += [status] * 10
    with mock.patch("urllib3.util.retry.time"):
        message = run_expecting_error("extract", write_scene("a.wav"), "--embedding", "yamnet", "-o", "store")
    assert f"yamnet.tflite: cannot be downloaded (HTTP {status} {reason}); download " in message
    assert len(server.requests) == request_count


def test_weights_directory_variable_overrides_cache(server, tflite_file, monkeypatch):
    Path("weights").mkdir()
    Path("weights/yamnet.tflite").write_bytes(tflite_file.read_bytes())
    monkeypatch.setenv("ASCTOOL_WEIGHTS", "weights")
    run_cli("extract", write_scene("a.wav"), "--embedding", "yamnet", "-o", "store")
    assert not server.requests
    assert not Path("cache").exists()


def test_download_error_contains_url_and_destination(server):
    server.shutdown()
    server.server_close()
    message = run_expecting_error("extract", write_scene("a.wav"), "--embedding", "yamnet", "-o", "store")
    assert all(text in message for text in (yamnet.YAMNET.url, "cache/asctool/yamnet.tflite", "ASCTOOL_WEIGHTS"))
    assert not Path("store").exists()


@pytest.mark.usefixtures("server")
def test_hash_mismatch_discards_download_and_preserves_existing_file(monkeypatch):
    monkeypatch.setattr(yamnet, "YAMNET", replace(yamnet.YAMNET, sha256="0" * 64))
    assert "wrong SHA-256" in run_expecting_error(
        "extract", write_scene("a.wav"), "--embedding", "yamnet", "-o", "store"
    )
    assert not Path("cache").exists()
    Path("cache/asctool").mkdir(parents=True)
    (user_file := Path("cache/asctool/yamnet.tflite")).write_text("user content")
    message = run_expecting_error("extract", "a.wav", "--embedding", "yamnet", "-o", "store")
    assert all(text in message for text in ("cache/asctool/yamnet.tflite", "SHA-256", "delete it"))
    assert user_file.read_text() == "user content"


def test_extract_rejects_invalid_or_missing_tflite_file(tflite_file):
    write_scene("a.wav")
    for content in b"", b"<html>not found</html>", tflite_file.read_bytes()[:9000]:
        Path("other.tflite").write_bytes(content)
        assert "other.tflite: is not YAMNet" in run_expecting_error(
            "extract", "a.wav", "--embedding", "other.tflite", "-o", "x"
        )
    with pytest.raises(asctool.AsctoolError, match=r"missing\.tflite: cannot be read"):
        asctool.extract("a.wav", "x", embedding="missing.tflite")
