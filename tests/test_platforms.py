"""Platform-specific behavior: mocked GPUs, mocked Windows system calls, and SIGINT during start-up."""

import ntpath
import os
import shutil
import sys
import tomllib
import warnings
from pathlib import Path
from unittest import mock

import onnxruntime
import pytest
import torch
from helpers import ROOT, run_cli, run_expecting_error, run_process, write_scene

from asctool.device import CUDA_PROVIDER, resolve_device
from asctool.execution import executor


@pytest.fixture
def unsupported_gpu(monkeypatch):
    """Simulate a GPU that torch detects, but has no kernels for."""
    original_ones = torch.ones

    def create_ones_or_fail_on_gpu(*arguments, device=None, **options):
        if str(device).startswith("cuda"):
            warnings.warn("Found GPU0 which is of compute capability 6.1", stacklevel=1)
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for it")
        return original_ones(*arguments, device=device, **options)

    monkeypatch.setattr(torch, "ones", create_ones_or_fail_on_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    resolve_device.cache_clear()
    yield
    resolve_device.cache_clear()


def test_unsupported_gpu_fails_with_cuda_and_falls_back_with_auto(dataset, store, unsupported_gpu):
    command = "train", store, "--labels", dataset, "--recipe", "instant", "-o", "model"
    assert "no kernel image" in run_expecting_error(*command, "--device", "cuda")
    assert (
        run_cli(*command).stderr.count("Using the CPU, because torch cannot compute on GPU 0 (CUDA error: no kernel")
        == 1
    )


@pytest.fixture
def uncached_model(model):
    """A copy of the model at a new path, because the process caches the sessions of the models that it has loaded."""
    return shutil.copytree(model, "model")


def test_onnxruntime_provider_errors_go_to_stderr(uncached_model, monkeypatch):
    session_class = onnxruntime.InferenceSession

    def create_cpu_fallback_session(graph, options, providers):
        print("*************** EP Error ***************")
        return session_class(graph, options, providers[1:])

    expected = run_cli("predict", write_scene("a.wav"), "-m", uncached_model).stdout
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_cpu_fallback_session)
    result = run_cli("predict", "a.wav", "-m", uncached_model, "--device", "auto")
    assert result.stdout == expected
    assert "Failed to load" in result.stderr
    assert "EP Error" in result.stderr


def test_cluster_requires_gpu_only_on_workers(uncached_model, monkeypatch):
    command = "predict", write_scene("a.wav"), "-m", uncached_model, "--device", "cuda"
    assert "--device cuda requires a GPU and onnxruntime-gpu" in run_expecting_error(*command, exit_code=2)
    session_class = onnxruntime.InferenceSession
    requested_providers = []

    def create_mock_gpu_session(graph, options, providers):
        requested_providers.append(providers[0][0])
        return mock.Mock(wraps=session_class(graph, options, providers[1:]), get_providers=lambda: [CUDA_PROVIDER])

    def start_mock_gpu_workers(address, get_task_name):
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA_PROVIDER])
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
        monkeypatch.setattr(onnxruntime, "InferenceSession", create_mock_gpu_session)
        return executor._start_local_pool(1, use_processes=False)

    monkeypatch.setattr(executor, "_connect_to_dask", start_mock_gpu_workers)
    monkeypatch.setattr(executor, "_set_up_worker", lambda: None)
    assert run_cli(*command, "--cluster", "mock-address").rows[0]["label"] == "park"
    assert set(requested_providers) == {CUDA_PROVIDER}


def test_paths_on_different_windows_drives_are_stored_as_absolute(dataset, store, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath(r"D:\store", r"C:\model"))
    run_cli("train", store, "--labels", dataset, "--recipe", "instant", "-o", "model")
    assert str(store) in Path("model/manifest.json").read_text()
    (row,) = run_cli("predict", write_scene("a.wav"), "-m", "model", "--relative-to", "elsewhere").rows
    assert row["file"] == os.path.abspath("a.wav")


def test_subdirectories_are_scanned_when_all_inodes_are_zero(model, monkeypatch):
    names = ["in/a/1.wav", "in/b/2.wav", "in/b/c/3.wav"]
    for name in names:
        write_scene(name, duration_s=0.2)
    original_stat = os.stat

    def get_stat_with_zero_inode(*arguments, **options):
        fields, extras = original_stat(*arguments, **options).__reduce__()[1]
        return os.stat_result((fields[0], 0, *fields[2:]), extras)

    monkeypatch.setattr(os, "stat", get_stat_with_zero_inode)
    assert [row["file"] for row in run_cli("predict", "in", "-m", model).rows] == names


@pytest.mark.parametrize("library", ["logging", "typer", "numpy"])
def test_sigint_during_import_exits_without_traceback(library):
    """NumPy's C extension replaces the KeyboardInterrupt with an ImportError."""
    script = f"""
import signal, sys

class InterruptingFinder:
    def find_spec(name, *_):
        if name == {library!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError(name) if name == "numpy" else KeyboardInterrupt

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, InterruptingFinder)
from asctool.cli.program.main import main
main()
"""
    assert run_process([sys.executable, "-c", script, "predict", "."], 130).stderr == ""


def test_dependencies_have_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = [*project["dependencies"], *extras["pretrained"], *extras["cluster"]]
    assert [line for line in requirements if ">=" not in line and not line.startswith("tzdata")] == []


def test_device_mps_error_states_that_a_mac_uses_the_cpu(dataset):
    assert "on a Mac, asctool uses the CPU" in run_expecting_error("predict", dataset, "--device", "mps", exit_code=2)
