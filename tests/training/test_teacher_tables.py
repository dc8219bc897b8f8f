"""`train --teacher` with prediction tables."""

from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import run_cli, run_expecting_error, write_rows, write_scene

import asctool
from asctool.files.model import read_model
from asctool.files.store.index import open_store
from asctool.training.trainer import Trainer

STUDENT_OPTIONS = "--recipe", "instant", "--set", "hidden=4", "--set", "window_s=1"
HEADER = ["file", "p_park", "p_bus"]
FILES = [f"{label}/{index}.wav" for label in ("bus", "park") for index in range(2)]
CLIP_ROWS = [[file, 1 / 9, 8 / 9] for file in FILES]
SOFTENED_CLIP_ROW = [2 / 3, 1 / 3]  # bus and park: the cube roots of 8 and 1


@pytest.fixture(scope="module")
def long_store(build_shared_directory):
    """A store of `FILES`, which have two stretches of 2 s each. The directory names are the labels."""

    def build(directory):
        for index, file in enumerate(FILES):
            write_scene(directory / "data" / file, "park", 4, index)
        run_cli("extract", directory / "data", "--stretch", 2, "-o", directory / "store")

    return build_shared_directory("teacher-tables", build) / "store"


def capture_targets(store, *options):
    """Run `train` until its first model starts, and return that model's soft targets and the standard error."""
    targets = []

    def record_targets(trainer, plans, _):
        targets.append(trainer.teachers.compute_soft_targets(plans[0]))
        raise KeyboardInterrupt

    with mock.patch.object(Trainer, "train_models", record_targets):
        result = run_cli("train", store, *STUDENT_OPTIONS, *options, "-o", "unfinished", exit_code=130)
    return targets[0], result.stderr


def get_error(store, rows, *options):
    """Return the error of `train` for a teacher table with `rows`."""
    table_path = write_rows("t.csv", rows)
    return run_expecting_error("train", store, *STUDENT_OPTIONS, "--teacher", table_path, *options, "-o", "student")


def test_clip_rows_are_matched_by_file_and_class_name(long_store):
    rows = [[FILES[3].replace("/", "\\"), 0.5, 0.5], *CLIP_ROWS[:3], ["other.wav", 1, 0]]
    targets, _ = capture_targets(long_store, "--teacher", write_rows("t.csv", [["file", "p_Park", "p_BUS"], *rows]))
    assert targets == pytest.approx(np.array([SOFTENED_CLIP_ROW] * 6 + [[0.5, 0.5]] * 2))


def test_window_rows_are_weighted_by_their_overlap_with_each_stretch(long_store):
    rows = [row for file in FILES[:3] for row in ([file, 0, 1, 0, 1.5], [file, 1, 0, 1.5, 3], [file, "", "", 3, 4])]
    table_path = write_rows("t.csv", [[*HEADER, "start_s", "end_s"], [FILES[3], 1, 0, 0, 2], *reversed(rows)])
    targets, stderr = capture_targets(long_store, "--teacher", table_path)
    assert targets[:7] == pytest.approx(np.array([[0.75, 0.25], [0, 1]] * 3 + [[0, 1]]))
    assert np.isnan(targets[7]).all()
    assert "no probabilities for some or all stretches of 1 clip (" in stderr


def test_models_in_a_table_and_repeated_rows_count_once(long_store):
    rows = [[file, 0, 1, "a"] for file in FILES * 3] + [[file, 1, 0, "b"] for file in FILES]
    targets, _ = capture_targets(long_store, "--teacher", write_rows("t.csv", [[*HEADER, "model"], *rows]))
    assert targets == pytest.approx(np.full((8, 2), 0.5))


@pytest.mark.parametrize("extension", ["parquet", "tsv", "csv", "jsonl"])
def test_window_table_of_fold_models_gives_the_targets_of_those_models(dataset, store, fold_models, extension):
    run_cli("predict", store, "-m", fold_models, "--windows", "-o", f"t.{extension}")
    options = "--labels", dataset, "--fold", 2, "--teacher"
    expected, _ = capture_targets(store, *options, fold_models)
    assert np.isnan(expected[:, 0]).sum() == 20
    np.testing.assert_allclose(capture_targets(store, *options, f"t.{extension}")[0], expected, atol=1e-3)


def test_models_and_tables_are_averaged(dataset, store, fold_models):
    rows = [[file, 1, 1, 1, 1, 1] for file in open_store(store).files]
    classes = read_model(fold_models / "fold1-seed0.npz").settings.classes
    write_rows("t.csv", [["file", *(f"p_{name}" for name in classes)], *rows])
    options = "--labels", dataset, "--teacher", fold_models
    expected = (4 * capture_targets(store, *options)[0] + 0.2) / 5
    assert capture_targets(store, *options, "--teacher", "t.csv")[0] == pytest.approx(expected, abs=1e-6)
    targets, stderr = capture_targets(store, *options, "--teacher", "t.csv", "--cv")
    assert "t.csv: is not distilled" in stderr
    np.testing.assert_array_equal(targets, capture_targets(store, *options, "--cv")[0])


def test_cross_validation_rejects_tables_that_leak(dataset, store, model, fold_models):
    command = "train", store, "--labels", dataset, *STUDENT_OPTIONS, "--cv", "-o", "student", "--teacher"
    run_cli("predict", store, "-m", model, "-o", "all-clips.tsv")
    run_cli("predict", store, "-m", fold_models, "-o", "averaged.tsv")
    for path in "all-clips.tsv", "averaged.tsv":
        assert f"{path}: its model was trained on 20 clips" in run_expecting_error(*command, path)

    # Each held-out row is unseen, but the rows for fold 1's training clips come from a model of fold 2.
    run_cli("predict", store, "-m", fold_models, "--held-out", "-o", "held-out.tsv")
    table = asctool.predict(store, fold_models, held_out=True)
    for fold in 1, 2:
        rows = table.filter(pc.field("fold") == fold).drop_columns(["fold", "model"])
        names = [name for name in rows.column_names if name in ("file", "seen") or name.startswith("p_")]
        write_rows(f"directory/{'ab'[fold - 1]}.csv", [names, *zip(*rows.select(names).to_pydict().values())])
    for path in "held-out.tsv", "directory":
        assert "models that may have been trained on test clips of fold 1" in run_expecting_error(*command, path)
        assert not np.isnan(capture_targets(store, "--labels", dataset, "--teacher", path)[0]).any()
    assert not Path("student").exists()


def test_cross_validation_requires_seen_to_be_false_for_whole_test_recordings(long_store):
    rows = zip(FILES, ["bus", "park", "park", "park"], "abcc", ["train", "train", "train", "test"])
    options = "--cv", "--labels", write_rows("labels.csv", [["file", "label", "recording", "split"], *rows])

    def add_seen(*values):
        return [[*HEADER, "seen"], *([*row, value] for row, value in zip(CLIP_ROWS, values))]

    assert "in which the column `seen` is false" in get_error(long_store, [HEADER, *CLIP_ROWS], *options)
    assert "may have been trained on 1 clip" in get_error(long_store, add_seen(True, True, False, ""), *options)
    assert "may have been trained on 1 clip" in get_error(long_store, add_seen(True, True, False), *options)
    assert "was trained on 1 clip" in get_error(long_store, add_seen(True, True, True, False), *options)
    targets, _ = capture_targets(long_store, *options, "--teacher", write_rows("t.csv", add_seen(1, "", 0, 0)))
    assert np.isnan(targets[:, 0]).tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([HEADER, *CLIP_ROWS[:3]], "has no rows for 1 clip ("),
        ([HEADER, ["x.wav", 1, 0]], "names none of the clips"),
        ([["file", "label"], [FILES[0], "bus"]], "has no probabilities"),
        ([["file", "p_bus", "p_other"], *CLIP_ROWS], "(unexpected: other; missing: park)"),
        ([HEADER, *CLIP_ROWS, [FILES[0], 1, 0]], "has conflicting rows for 1 clip"),
        ([HEADER, [FILES[0], -2.5, 3.1]], "not a percentage or a logit"),
        ([[*HEADER, "start_s"], [FILES[0], 1, 0, 2]], "a window needs a start_s, and a greater end_s in row 2"),
        ([[*HEADER, "start_s", "end_s"], [FILES[0], 1, 0, 1000, 2000]], "has rows after the end of 1 clip"),
        ([[*HEADER, "audio_id"], [FILES[0], 1, 0, "x" + "0" * 16]], "was predicted from other audio"),
        ([[*HEADER, "recorded_s"], [FILES[0], 1, 0, 4]], "contains the periods of a survey"),
    ],
)
def test_unusable_table_is_rejected(long_store, rows, expected):
    message = get_error(long_store, rows)
    assert message.startswith("asctool: t.csv: ")
    assert expected in message


def test_clip_rows_are_rejected_for_a_clip_with_several_classes(long_store):
    segments = [["file", "start_s", "end_s", "label"], [FILES[0], 0, 2, "bus"], [FILES[0], 2, 4, "park"]]
    message = get_error(long_store, [HEADER, *CLIP_ROWS], "--labels", write_rows("labels.csv", segments))
    assert "several classes within 1 clip" in message


def test_student_inherits_provenance_and_resumes_only_with_equal_targets(dataset, store, model):
    table = asctool.predict(store, model)
    files = table["file"].to_pylist()
    table = table.drop_columns(["seen"]).append_column("seen", pa.array([file == files[0] for file in files]))
    table = table.append_column("caveats", pa.array([["A caveat"]] * len(files)))
    options = {
        "labels": dataset,
        "recipe": "instant",
        "overrides": {"hidden": 4, "window_s": 1},
        "train_list": write_rows("list.csv", [["file"], *([file] for file in files[2:])]),
    }
    asctool.train(store, "student", teachers=table, **options)
    student = read_model("student/seed0.npz")
    assert "A caveat" in student.caveats
    assert [network.name for network in student.settings.networks] == ["teacher"]
    # The teacher saw the first clip. Its other training data is unknown, so no clip is reported as unseen.
    assert asctool.predict(store, "student")["seen"].to_pylist()[:3] == [True, None, True]

    modification_time = Path("student/seed0.npz").stat().st_mtime_ns
    asctool.train(store, "student", teachers=[table[::-1]], **options)
    assert Path("student/seed0.npz").stat().st_mtime_ns == modification_time
    changed_table = table.set_column(table.num_columns - 3, table.column_names[-3], pa.repeat(0.5, len(table)))
    with pytest.raises(asctool.AsctoolError, match=r"was created with other settings \(teachers\)"):
        asctool.train(store, "student", teachers=[changed_table], **options)
