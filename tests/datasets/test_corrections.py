"""Corrections apply to the clip that was reviewed, and never to another clip with the same name."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import run_cli, run_expecting_error, write_rows, write_scene

import asctool
from asctool.datasets.labels.reader import LabelOptions
from asctool.files.audio.audio_id import compute_audio_id
from asctool.files.store.index import open_store
from asctool.training.dataset import load_dataset

BASE_LABELS = {"data/a.wav": "park", "data/b.wav": "bus"}
REVIEWED_CLIP = "card/a.wav"
LABEL_OPTIONS = "--labels", "data", "--labels", "Downloads/corrections.csv"


@pytest.fixture(autouse=True)
def write_dataset():
    for index, path in enumerate([*BASE_LABELS, REVIEWED_CLIP]):
        write_scene(path, duration_s=0.3, recording_index=index)
    write_rows("data/labels.csv", [["file", "label"], ["a.wav", "park"], ["b.wav", "bus"]])


def write_correction(name, reviewed_path=None):
    """Save the class `car` for `name`, with the audio ID of `reviewed_path` unless that is None."""
    rows = [["file", "label", "audio_id"], [name, "car", reviewed_path and compute_audio_id(reviewed_path)]]
    write_rows("Downloads/corrections.csv", rows if reviewed_path else [row[:2] for row in rows])


def load_training_labels(*paths):
    """Return the class of each clip that `train` uses from `store`."""
    options = LabelOptions.from_arguments(paths or ["data", "Downloads/corrections.csv"])
    dataset = load_dataset(open_store("store"), "mono", options)
    return {file: dataset.classes[label] for file, label in zip(dataset.files, dataset.main_labels)}


def remove_audio_ids():
    """Convert the index of `store` to that of release 0.2.0."""
    pq.write_table(pq.read_table("store/index.parquet").drop_columns("audio_id"), "store/index.parquet")


@pytest.mark.parametrize("has_store_ids", [True, False])
@pytest.mark.parametrize("inputs", [["data", "card"], ["data"]])
def test_correction_never_applies_to_namesake(inputs, has_store_ids):
    write_correction("a.wav", REVIEWED_CLIP)
    asctool.extract(inputs, "store")
    if not has_store_ids:
        remove_audio_ids()
    assert load_training_labels() == BASE_LABELS | ({REVIEWED_CLIP: "car"} if "card" in inputs else {})


def test_base_labels_match_clips_below_their_dataset_first():
    write_correction("a.wav", REVIEWED_CLIP)
    Path("data/audio").mkdir()
    for path in map(Path, BASE_LABELS):
        path.move_into("data/audio")
    asctool.extract(["data", "card"], "store")
    assert load_training_labels() == {"data/audio/a.wav": "park", "data/audio/b.wav": "bus", REVIEWED_CLIP: "car"}


def test_correction_follows_renamed_clip():
    write_correction("elsewhere/b.wav", "data/a.wav")
    asctool.extract("data", "store")
    assert load_training_labels() == BASE_LABELS | {"data/a.wav": "car"}
    classes = run_cli("info", "data", *LABEL_OPTIONS, "--json").json["classes"]
    assert [row["class"] for row in classes] == ["bus", "car"]


def test_one_file_corrects_two_clips_with_equal_names():
    labels = {"data/a.wav": "car", REVIEWED_CLIP: "tram"}
    rows = [["a.wav", label, compute_audio_id(path)] for path, label in labels.items()]
    asctool.extract(["data", "card"], "store")
    assert load_training_labels(write_rows("l.csv", [["file", "label", "audio_id"], *rows])) == labels


def test_later_correction_overrides_earlier_one_under_another_name():
    write_correction("a.wav", REVIEWED_CLIP)
    write_rows("round2.csv", [["file", "label", "audio_id"], ["x/y.wav", "tram", compute_audio_id(REVIEWED_CLIP)]])
    asctool.extract(["data", "card"], "store")
    assert load_training_labels("data", "Downloads/corrections.csv", "round2.csv")[REVIEWED_CLIP] == "tram"


def test_correction_matches_by_name_without_ids_and_audio(caplog):
    write_correction("data/a.wav", "data/a.wav")
    asctool.extract("data", "store")
    remove_audio_ids()
    Path("data/a.wav").unlink()
    assert load_training_labels()["data/a.wav"] == "car"
    assert "matched 1 clip by name" in caplog.text


def test_evaluate_and_ensemble_match_corrections_by_audio_id():
    write_correction("b.wav", REVIEWED_CLIP)
    labels = BASE_LABELS | {REVIEWED_CLIP: "car"}
    classes = sorted(labels.values())
    rows = [[path, compute_audio_id(path), *(int(name == label) for name in classes)] for path, label in labels.items()]
    write_rows("p.csv", [["file", "audio_id", *(f"p_{name}" for name in classes)], *rows])
    shutil.rmtree("card")
    scores = run_cli("evaluate", "p.csv", *LABEL_OPTIONS, "--json").json
    assert (scores["clips"], scores["accuracy"]) == (3, 1)
    combined = run_cli("ensemble", "p.csv", "--method", "select", "--in-sample", *LABEL_OPTIONS).rows
    assert [row["seen"] for row in combined] == ["true"] * 3


def test_audio_id_of_another_program_is_metadata():
    asctool.extract("data", "store")
    write_rows("l.csv", [["file", "label", "audio_id"], ["a.wav", "park", "17"], ["b.wav", "bus", "Yx-3"]])
    assert load_training_labels("l.csv") == BASE_LABELS


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        (REVIEWED_CLIP, ["data", "card"], {REVIEWED_CLIP: "car"}),
        (REVIEWED_CLIP, ["data"], {}),
        ("data/a.wav", ["data", "card"], {"data/a.wav": "car"}),
        ("b.wav", ["data", "card"], {"data/b.wav": "car"}),
    ],
)
def test_correction_without_audio_id_applies_if_unambiguous(name, inputs, expected):
    write_correction(name)
    asctool.extract(inputs, "store")
    assert load_training_labels() == BASE_LABELS | expected


def test_info_does_not_apply_correction_of_other_directory():
    write_correction(REVIEWED_CLIP)
    summary = run_cli("info", "data", *LABEL_OPTIONS, "--json").json
    assert summary["labels_without_a_file"] == [REVIEWED_CLIP]
    assert [row["class"] for row in summary["classes"] if row["hours"]] == ["bus", "park"]


@pytest.mark.parametrize("name", ["a.wav", "deleted/a.wav"])
def test_ambiguous_correction_without_audio_id_is_rejected(name):
    write_correction(name)
    assert f"{name} is ambiguous" in run_expecting_error("info", "data", *LABEL_OPTIONS)
