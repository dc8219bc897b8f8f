"""Stores and models record the hashes of the networks that they depend on, and inherit their terms."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import ROOT, run_cli, run_expecting_error, write_scene

from asctool import pretrained as bundled
from asctool.files.model import read_model, write_model

RESEARCH_SHA256 = "8764db77424612a3a384fcdc6d3b23e0449ad255ac47036277cf3c5df8f20cf5"


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def describe(path):
    return run_cli("info", path, "--json").json


@pytest.fixture
def replace_builtin(monkeypatch, tmp_path):
    """A function that makes `builtin` a model without a notice, as a new release would, and returns its hash."""

    def replace_model():
        model = read_model(bundled.BUNDLED_MODEL_PATHS["places-research"])
        write_model(path := tmp_path / "new.npz", replace(model, settings=replace(model.settings, notice=None)))
        monkeypatch.setitem(bundled.BUNDLED_MODEL_PATHS, "builtin", path)
        return hash_file(path)

    return replace_model


def test_research_model_is_the_builtin_model_of_0_2_0():
    assert hash_file(bundled.BUNDLED_MODEL_PATHS["places-research"]) == RESEARCH_SHA256
    assert "non-commercial" in run_cli("predict", write_scene("a.wav"), "-m", "places-research").stderr


def test_embedding_hash_and_notice_reach_store_model_and_export(dataset):
    run_cli("extract", dataset, "--embedding", "places-research", "-o", "store")
    run_cli("train", "store", "--labels", dataset, "-o", "model")
    expected_networks = [{"name": "embedding:builtin", "sha256": RESEARCH_SHA256}]
    for description in map(describe, ("store", "model")):
        assert (description["networks"], "non-commercial" in description["notice"]) == (expected_networks, True)
    run_cli("export", "model", "-o", "model.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    assert "non-commercial" in metadata["notice"]
    assert json.loads(metadata["asctool"])["chain"]["networks"] == expected_networks


def test_existing_stores_keep_their_network_when_builtin_changes(replace_builtin):
    write_scene("audio/a.wav")
    run_cli("extract", "audio", "--embedding", "places-research", "-o", "old")
    new_hash = replace_builtin()
    write_scene("audio/b.wav", "bus")
    run_cli("extract", "audio", "--embedding", "builtin", "-o", "old")
    run_cli("extract", "audio", "--like", "old", "-o", "like")
    run_cli("extract", "audio", "--like", ROOT / "tests/format2/embeddings", "--embedding", "builtin", "-o", "like2")
    for description in map(describe, ("old", "like", "like2")):
        assert (description["views"], description["clips"]) == (["embedding:builtin"], 2)
        assert description["networks"][0]["sha256"] == RESEARCH_SHA256

    run_cli("extract", "audio", "--embedding", "builtin", "-o", "new")
    description = describe("new")
    assert description["networks"] == [{"name": f"embedding:builtin-{new_hash[:8]}", "sha256": new_hash}]
    assert description["notice"] is None


def test_refusal_names_research_model(replace_builtin):
    command = "predict", write_scene("a.wav"), "-o", "scenes.csv"
    run_cli(*command, "-m", "places-research")
    replace_builtin()
    assert "pass -m places-research" in run_expecting_error(*command, "-m", "builtin")

    command = "extract", "a.wav", "-o", "store"
    run_cli(*command, "--like", "places-research")
    assert "pass --like places-research" in run_expecting_error(*command, "--like", "builtin", "--stretch", 5)


def test_student_records_pretrained_member_and_teacher_and_inherits_notice(dataset, store, model):
    teacher = read_model(model / "seed0.npz")
    write_model(Path("teacher.npz"), replace(teacher, settings=replace(teacher.settings, notice="Teacher's terms.")))
    Path("student.toml").write_text(
        'notice = "Own terms."\nunfamiliar_share = 0\n[[members]]\nnetwork = "pretrained"\nhidden = 4\nepochs = 1'
    )
    options = "--recipe", "student.toml", "--teacher", "teacher.npz"
    run_cli("train", store, "--labels", dataset, *options, "-o", "student")
    description = describe("student")
    assert description["notice"] == "Own terms.\nTeacher's terms."
    assert description["networks"] == [
        {"name": "pretrained", "sha256": hash_file(bundled.STUDENT_PATH)},
        {"name": "teacher", "sha256": hash_file("teacher.npz")},
    ]


def test_changed_embedding_weights_are_refused(pretrained):
    shutil.copytree(pretrained / "whisper", "whisper")
    for index, scene in enumerate(2 * ("bus", "park")):
        write_scene(f"audio/{scene}/{'abcd'[index]}.wav", scene, 1, index)
    extract_command = "extract", "audio", "--embedding", "whisper", "-o"
    run_cli(*extract_command, "store")
    run_cli("train", "store", "-o", "model")
    weights_path = Path("whisper/model.safetensors")
    assert describe("model")["networks"][0]["sha256"] == hash_file(weights_path)

    Path("changed").write_bytes(weights_path.read_bytes()[:-4] + np.float32(7).tobytes())
    Path("changed").replace(weights_path)
    assert "weights have changed" in run_expecting_error("predict", "audio", "-m", "model")
    assert "weights have changed" in run_expecting_error("extract", "audio", "--like", "model", "-o", "other")
    assert "(networks)" in run_expecting_error(*extract_command, "store")
    run_cli(*extract_command, "other")
    assert "SHA-256" in run_expecting_error("predict", "other", "-m", "model")
