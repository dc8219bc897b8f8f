"""`train --init`: adapting a model to a few labels."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, run_process, write_rows, write_scene
from scipy.special import softmax
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from asctool.device import open_session
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE
from asctool.files.model import BUILTIN_MODEL_PATH, OutputSpec, read_model, write_model
from asctool.onnx_utils import GraphBuilder
from asctool.training.adaptation.examples import Examples, normalize_lengths
from asctool.training.adaptation.graph import append_head
from asctool.training.adaptation.head import fit_head

BUILTIN_SETTINGS = read_model(BUILTIN_MODEL_PATH).settings


@pytest.fixture(scope="module")
def recordings(build_shared_directory):
    """A directory with two clips of each of three scenes in `audio/`, and their store `feats/`."""

    def build(directory):
        for index, scene in enumerate(2 * ("bus", "park", "office")):
            write_scene(directory / f"audio/{scene}{'AB'[index // 3]}.wav", scene, 6, index)
        run_cli("extract", directory / "audio", "--like", "builtin", "-o", directory / "feats")

    return build_shared_directory("adaptation", build)


def adapt(store, label_by_file, *options, init="builtin", output="mine", run=run_cli, **run_options):
    labels_path = write_rows(f"{output}.csv", [["file", "label"], *label_by_file.items()])
    return run("train", store, "--init", init, "--labels", labels_path, "-o", output, *options, **run_options)


def predict_by_stem(*arguments):
    return {Path(row["file"]).stem: row for row in run_cli("predict", *arguments).rows}


def build_examples(labels, noise, rng, class_count=4):
    """Return one window per label, near that class's axis, for which the base model prefers class 0."""
    embeddings = normalize_lengths(np.eye(32)[labels] + rng.normal(0, noise, (len(labels), 32)))
    probabilities = softmax(np.tile(2 * np.eye(class_count)[0], (len(labels), 1)), axis=1)
    indices = np.arange(len(labels))
    return Examples(probabilities, embeddings, np.array(labels), clip=indices, excerpt=indices)


def test_one_clip_adds_a_class_and_leaves_other_audio_unchanged(recordings):
    adapt(recordings / "feats", {"busA.wav": "ferry"})
    settings = read_model("mine/seed0.npz").settings
    assert settings.classes == (*BUILTIN_SETTINGS.classes, "ferry")
    assert settings.uncertainty.min_confidence == BUILTIN_SETTINGS.uncertainty.min_confidence
    assert settings.notices == BUILTIN_SETTINGS.notices
    assert settings.outputs[1:] == BUILTIN_SETTINGS.outputs[1:]

    rows = predict_by_stem(recordings / "audio", "-m", "mine")
    assert (rows["busA"]["label"], rows["busB"]["label"], rows["busA"]["status"]) == ("ferry", "ferry", "ok")
    assert [name for name, row in rows.items() if row["seen"] == "true"] == ["busA"]
    base_row = predict_by_stem(recordings / "audio/parkA.wav")["parkA"]
    for name in BUILTIN_SETTINGS.classes:
        assert float(rows["parkA"][f"p_{name}"]) == pytest.approx(float(base_row[f"p_{name}"]), abs=1e-5)


def test_adapted_model_is_self_contained_and_can_be_adapted_again_and_exported(recordings):
    adapt(recordings / "feats", {"busA.wav": "ferry"}, output="first")
    Path("first/seed0.npz").rename("first.npz")
    adapt(recordings / "feats", {"parkA.wav": "aviary", "officeA.wav": "river"}, init="first.npz")
    Path("first.npz").unlink()
    rows = predict_by_stem(recordings / "audio", "-m", "mine")
    assert [(rows[name]["label"], rows[name]["seen"]) for name in ("busA", "parkA", "officeA")] == [
        ("ferry", "true"),
        ("aviary", "true"),
        ("river", "true"),
    ]
    assert [network["name"] for network in run_cli("info", "mine", "--json").json["networks"]] == ["init", "init"]
    run_cli("export", "mine", "-o", "mine.onnx")  # It fails unless the file reproduces `predict`.
    metadata = {entry.key: entry.value for entry in onnx.load("mine.onnx").metadata_props}
    assert json.loads(metadata["classes"])[-2:] == ["ferry", "aviary"]


def test_declared_outputs_are_kept(recordings):
    model = read_model(BUILTIN_MODEL_PATH)
    graph = onnx.load_from_string(model.graph)
    graph.graph.node.append(onnx.helper.make_node("Neg", ["logits"], ["negated"]))
    graph.graph.output.append(onnx.helper.make_tensor_value_info("negated", onnx.TensorProto.FLOAT, None))
    if all(output.name != "embedding" for output in graph.graph.output):
        graph.graph.node.append(onnx.helper.make_node("Identity", ["logits"], ["embedding"]))
        graph.graph.output.append(onnx.helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, None))
    classes = model.settings.classes
    outputs = OutputSpec("logits", classes, "softmax"), OutputSpec("negated", classes, "sigmoid")
    base_model = replace(model, graph=graph.SerializeToString(), settings=replace(model.settings, outputs=outputs))
    write_model(Path("base.npz"), base_model)

    adapt(recordings / "feats", {"busA.wav": "ferry"}, init="base.npz")
    adapted = read_model("mine/seed0.npz")
    assert adapted.settings.outputs == (OutputSpec("logits", (*classes, "ferry"), "softmax"), outputs[1])
    feeds = {"features": np.random.default_rng(0).normal(-30, 5, (2, 1, 250, 42)).astype(np.float32)}
    np.testing.assert_array_equal(*(open_session(item.graph).run(["negated"], feeds) for item in (base_model, adapted)))


def test_segments_label_only_their_windows():
    clips = [soundfile.read(write_scene("clip.wav", scene, 5))[0] for scene in ("bus", "park")]
    soundfile.write("walk.wav", np.concatenate([*clips, np.zeros_like(clips[0])]), SYNTHETIC_SAMPLE_RATE)
    run_cli("extract", "walk.wav", "--like", "builtin", "-o", "feats")
    write_rows("labels.csv", [["file", "start_s", "end_s", "label"], ["walk.wav", 5, 15, "aviary"]])
    run_cli("train", "feats", "--init", "builtin", "--labels", "labels.csv", "-o", "mine")
    base_label = run_cli("predict", "walk.wav", "--windows").rows[0]["label"]
    rows = run_cli("predict", "walk.wav", "--windows", "-m", "mine").rows
    assert [row["label"] for row in rows[:2]] == [base_label, "aviary"]

    write_rows("silence.csv", [["file", "start_s", "end_s", "label"], ["walk.wav", 10, 15, "aviary"]])
    assert "no non-silent" in run_expecting_error(
        "train", "feats", "--init", "builtin", "--labels", "silence.csv", "-o", "x"
    )


def test_new_stationary_class_is_not_uncertain():
    soundfile.write("fan.wav", np.random.default_rng(0).normal(0, 0.1, 5 * 16000), 16000)
    run_cli("extract", "fan.wav", "--like", "builtin", "-o", "feats")
    adapt("feats", {"fan.wav": "fan"})
    (row,) = run_cli("predict", "fan.wav", "-m", "mine").rows
    assert (row["label"], row["status"]) == ("fan", "ok")


def test_cross_validation_predicts_held_out_clips(recordings):
    labels = {path.name: path.stem[:-1] for path in (recordings / "audio").iterdir()}
    adapt(recordings / "feats", labels, "--folds", 2, "--group-by", ".+")
    rows = predict_by_stem(recordings / "feats", "-m", "mine", "--held-out")
    assert len(rows) == len(labels)
    assert {row["fold"] for row in rows.values()} == {"1", "2"}
    assert all(row["seen"] != "true" for row in rows.values())
    bus_probabilities = {stem: float(row["p_bus"]) for stem, row in rows.items()}
    assert set(sorted(bus_probabilities, key=bus_probabilities.get)[-2:]) == {"busA", "busB"}, bus_probabilities


def test_head_on_embedding_learns_unfamiliar_class(dataset):
    times = np.arange(32000) / 16000
    samples = np.sin(2 * np.pi * 900 * times) * (times % 0.25 < 0.1) + np.random.default_rng(0).normal(0, 0.01, 32000)
    soundfile.write("alarm.wav", 0.3 * samples, 16000)
    run_cli("extract", dataset, "--embedding", "builtin", "-o", "embeddings")
    run_cli("train", "embeddings", "--labels", dataset, "-o", "head")
    assert run_cli("predict", "alarm.wav", "-m", "head").rows[0]["status"] == "uncertain"

    run_cli("extract", "alarm.wav", "--like", "head", "-o", "feats")
    adapt("feats", {"alarm.wav": "alarm"}, init="head")
    (row,) = run_cli("predict", "alarm.wav", "-m", "mine").rows
    assert (row["label"], row["status"]) == ("alarm", "ok")
    base_rows, rows = (run_cli("predict", "embeddings", "-m", name).rows for name in ("head", "mine"))
    assert [(row["label"], row["status"], row["seen"]) for row in rows] == [
        (row["label"], row["status"], "true") for row in base_rows
    ]


def test_adaptation_imports_no_training_library_and_is_reproducible(recordings):
    adapt(recordings / "feats", {"busA.wav": "ferry", "parkA.wav": "park"}, "--jobs", 1)
    arguments = ["train", str(recordings / "feats"), "--init", "builtin", "--labels", "mine.csv", "-o", "again"]
    script = f"""
import sys
from asctool.cli.program.main import run_command
assert not run_command({arguments!r})
assert not {{"torch", "sklearn", "numba"}} & sys.modules.keys()
"""
    run_process([sys.executable, "-c", script])
    assert Path("again/seed0.npz").read_bytes() == Path("mine/seed0.npz").read_bytes()


def test_invalid_inputs_are_refused_before_anything_is_written(recordings, store, model, fold_models):
    def get_error(label, *options, store=recordings / "feats", **arguments):
        return adapt(store, {"busA.wav": label}, *options, run=run_expecting_error, **arguments)

    assert "no embedding to adapt" in get_error("bus", init=model)
    assert "no embedding to adapt" in get_error("bus", init="tut2016")
    assert "contains 4 models" in get_error("bus", init=fold_models, exit_code=2)
    assert "extract --like" in get_error("bus", store=store)
    assert "--recipe cannot be combined with --init" in get_error("bus", "--recipe", "tiny", exit_code=2)
    assert "(park, Park)" in get_error("Park")
    assert not Path("mine").exists()


def test_penalty_is_cross_validated_only_with_enough_recordings():
    rng = np.random.default_rng(0)
    separable = build_examples(10 * [0, 1, 2, 3], 0.05, rng)
    uninformative = replace(separable, embeddings=normalize_lengths(rng.normal(1, 1, (40, 32))))
    recording_ids = np.arange(40)
    low_penalty, high_penalty = (fit_head(item, recording_ids, 4, 0).penalty for item in (separable, uninformative))
    assert low_penalty < fit_head(separable, recording_ids % 4, 4, 0).penalty < high_penalty


def test_head_equals_kernel_logistic_regression_of_scikit_learn():
    """With uniform base probabilities and all classes corrected, the prior is constant and the kernel is widest."""
    rng = np.random.default_rng(0)
    examples, test_examples = (
        replace(build_examples(labels, 0.2, rng), probabilities=np.full((len(labels), 4), 0.25))
        for labels in ([0, 1, 1, 2, 3, 3], 5 * [0, 1, 2, 3])
    )
    head = fit_head(examples, np.arange(6), 4, 0)
    oracle = make_pipeline(
        Nystroem(gamma=head.decay_rate / 2, n_components=6, random_state=0),
        LogisticRegression(alpha=head.penalty, fit_intercept=False, tol=1e-8, max_iter=1000),
    ).fit(examples.embeddings, examples.label)
    probabilities = softmax(head.compute_logits(test_examples), axis=1)
    np.testing.assert_allclose(probabilities, oracle.predict_proba(test_examples.embeddings), atol=5e-3)


def test_rare_class_is_learned_among_more_windows_than_prototypes():
    labels = [1] * 2501 + [3] + [2] * 2500
    examples = build_examples(labels, 0.05, np.random.default_rng(0))
    head = fit_head(examples, np.zeros(len(labels), int), 4, 0)
    assert len(head.prototypes) == 512
    assert head.compute_logits(examples).argmax(axis=1).tolist() == labels


def test_graph_equals_numpy_head_and_base_model_far_from_corrections():
    rng = np.random.default_rng(0)
    head = fit_head(build_examples([1, 4], 0.1, rng, class_count=5), np.arange(2), 4, 0)
    embeddings = np.float32(3 * head.prototypes[0] + np.linspace(0, 2, 50)[:, None] * rng.normal(size=(50, 32)))
    base_graph = GraphBuilder()
    outputs = {"logits": base_graph.add("Slice", "features", [0], [4], [1]), "embedding": "features"}
    graph = append_head(base_graph.serialize({"features": ["batch", 32]}, outputs), head, 4)
    logits = open_session(graph).run(["logits"], {"features": embeddings})[0]

    probabilities = np.pad(softmax(embeddings[:, :4], axis=1), ((0, 0), (0, 1)))
    examples = Examples(probabilities, normalize_lengths(embeddings), *np.zeros((3, 50), int))
    similarities = (examples.embeddings @ head.prototypes.T).max(axis=1)
    is_far = similarities < 0.2
    assert is_far.any()
    assert similarities.max() == pytest.approx(1)
    np.testing.assert_allclose(logits, head.compute_logits(examples), atol=1e-3)
    np.testing.assert_allclose(softmax(logits, axis=1)[is_far], probabilities[is_far], atol=1e-3)
