"""Training a custom network that the user's code defines."""

from pathlib import Path

import numpy as np
import pytest
from custom_networks import CUSTOM_NETWORKS, QUICK_TRAINING_FLAGS, build_train_command, write_network
from helpers import get_probability_matrix, interrupt_after_first_epoch, run_cli, run_expecting_error

import asctool
from asctool.exporting.complexity import count_parameters
from asctool.files.model import read_model


@pytest.mark.parametrize("name", CUSTOM_NETWORKS)
def test_custom_network_is_reproducible_and_model_loads_without_its_code(name, store, dataset):
    write_network(**CUSTOM_NETWORKS[name])
    run_cli(*build_train_command(store, dataset, "--cv", "--jobs", 2, "--set", "unfamiliar_share=0.05", "-o", "runs"))
    run_cli(
        *build_train_command(store, dataset, "--fold", 2, "--jobs", 1, "--set", "unfamiliar_share=0.05", "-o", "rerun")
    )
    assert Path("runs/fold2-seed0.npz").read_bytes() == Path("rerun/fold2-seed0.npz").read_bytes()
    Path("custom.py").write_text("raise SystemExit('loading a model must not import this file')")
    assert read_model("runs/fold1-seed0.npz").training["recipe"]["members"][0]["network"] == "custom.py:Net"
    predictions = run_cli("predict", dataset, "-m", "runs", "--held-out")
    assert run_cli("evaluate", "-", "--labels", dataset, "--json", stdin=predictions.stdout).json["accuracy"] > 0.3
    assert "recipe: compact" in run_cli("info", "rerun").stdout
    assert b"custom.py" not in read_model("rerun/fold2-seed0.npz").graph  # The exporter records stack traces.
    summary = asctool.export("rerun", "scene.onnx").to_pylist()[0]
    assert summary["difference"] < 1e-3
    if name == "recurrent":
        # Two windows of 22 steps. The GRU has two layers and two directions.
        step_macs = 2 * 3 * 8 * (103 + 8) + 2 * 3 * 8 * (16 + 8) + 4 * 8 * (16 + 8)
        assert summary["macs_per_second"] == 2 * (22 * step_macs + 8 * 5)
        float_bytes = count_parameters(read_model("rerun/fold2-seed0.npz").graph)[1]
        result = run_cli("export", "rerun", "--int8", "-o", "int8.npz")
        assert "layers" not in next(line for line in result.stderr.splitlines() if "remain in float32" in line)
        assert count_parameters(read_model("int8.npz").graph)[1] < float_bytes - 2.5 * step_macs
        original, quantized = (get_probability_matrix(asctool.predict(store, path)) for path in ("rerun", "int8.npz"))
        assert 0 < np.abs(original - quantized).max() < 0.05


def test_attribute_that_changes_in_training_is_exported_with_its_final_value(store, dataset):
    write_network(
        init="self.head = nn.Linear(bands, classes); self.step_count = 0",
        forward="self.step_count += self.training; "
        "return self.head(x.mean((1, 2))) + 100 * (self.step_count > 5 and not self.training) * torch.eye(5)[3]",
    )
    run_cli(*build_train_command(store, dataset, "--set", "calibrate=false", "-o", "model"))
    assert set(get_probability_matrix(asctool.predict(store, "model")).argmax(1)) == {3}


def test_custom_network_resumes_identically_and_code_change_is_rejected(store, dataset):
    write_network(**CUSTOM_NETWORKS["convolutional"])
    run_cli(*build_train_command(store, dataset, "-o", "uninterrupted"))
    interrupt_after_first_epoch(*build_train_command(store, dataset, "-o", "resumed"))
    assert "resuming after epoch 1" in run_cli(*build_train_command(store, dataset, "-o", "resumed")).stderr
    assert Path("uninterrupted/seed0.npz").read_bytes() == Path("resumed/seed0.npz").read_bytes()
    write_network()
    assert "other settings (network_code)" in run_expecting_error(
        *build_train_command(store, dataset, "-o", "uninterrupted")
    )


def test_custom_network_is_resolved_relative_to_recipe_or_as_module(store, dataset, monkeypatch):
    monkeypatch.syspath_prepend("placeholder")  # makes monkeypatch restore sys.path after the test
    write_network(path="lab/nets.py")
    write_network(
        path="experiment/custom.py",
        preamble="from custom_constants import SCALE",
        forward="return SCALE * self.head(x.mean((1, 2)))",
    )
    Path("experiment/custom_constants.py").write_text("SCALE = 1")
    Path("experiment/recipe.toml").write_text('base = "compact"\nnetwork = "custom.py:Net"')
    run_cli(
        "train",
        store,
        "--labels",
        dataset,
        "--recipe",
        "experiment/recipe.toml",
        *QUICK_TRAINING_FLAGS,
        "-o",
        "by-file",
    )
    run_cli(*build_train_command(store, dataset, "-o", "by-module", network="lab.nets:Net"))
    by_file, by_module = (
        get_probability_matrix(asctool.predict(store, directory)) for directory in ("by-file", "by-module")
    )
    np.testing.assert_allclose(by_file, by_module)


@pytest.mark.parametrize(
    ("source", "network", "expected_message"),
    [
        ({}, "missing.py:Net", "missing.py: no such file"),
        ({}, "custom.py:Other", "custom.py: does not define 'Other'"),
        ({}, "no.such.package:Net", "cannot be imported (ModuleNotFoundError"),
        ({}, "custom.py", "or a custom network as FILE.py:CLASS"),
        ({"preamble": "import no_such_library"}, "", "No module named 'no_such_library', in line 2 of custom.py"),
        ({"preamble": "def ("}, "", "cannot be imported (SyntaxError"),
        ({"preamble": "raise SystemExit(2)"}, "", "cannot be imported (SystemExit"),
        ({"init": "1 / 0"}, "", "(channels, frames, bands, classes) = (1, 22, 103, 5)"),
        (
            {"forward": "return self.head(x.mean((1, 3)))"},
            "",
            "failed on an input of shape (2, 1, 22, 103) (RuntimeError",
        ),
        ({"forward": "return self.head(x.mean(1))"}, "", "returns the shape (3, 22, 5), not logits of (3, 5)"),
        ({"forward": "return self.head(x.mean((1, 2))), x"}, "", "returns a tuple"),
        ({"forward": "return self.head(x.mean((1, 2))).squeeze()"}, "", "returns the shape (5,)"),
        ({"forward": "return self.head(x.log().mean((1, 2)))"}, "", "not finite"),
        ({"forward": "return self.head(x.mean((1, 2))).detach()"}, "", "has no gradient"),
        ({"forward": "return self.head(x.mean((1, 2))) * (1 if x.sum() > 0 else 2)"}, "", "in line 8 of custom.py"),
        ({"forward": "return self.head(x.mean((1, 2))) + torch.rand(5)"}, "", "returns different logits"),
    ],
)
def test_invalid_custom_network_is_rejected_before_output_is_written(source, network, expected_message, store, dataset):
    write_network(**source)
    command = build_train_command(store, dataset, "-o", "runs", network=network or "custom.py:Net")
    result = run_cli(*command, exit_code=1)
    *progress_lines, error_line = result.stderr.splitlines()
    assert error_line.startswith("asctool: ")
    assert expected_message in error_line
    assert all(line.startswith(("Labels", "Clips", "Using")) for line in progress_lines)
    assert not result.stdout
    assert not Path("runs").exists()
