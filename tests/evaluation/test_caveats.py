"""The findings of `train` reach the scores, incomplete tables need --partial, and --train-list selects a subset."""

from pathlib import Path

import pytest
from helpers import run_cli, run_expecting_error, write_rows, write_scene

import asctool
from asctool.files.model import read_model

LENGTH_CAVEAT = "Length alone predicts a,x, b, so the scores may be biased upwards"


def test_confound_reaches_scores_through_every_stage_and_format():
    for index in range(8):
        write_scene(f"in/{('a;x', 'b')[index % 2]}/{index}.wav", "bus", 1 + index % 2, index)
    asctool.extract("in", "store")
    asctool.train("store", "folds", folds=2, recipe="instant", jobs=1)
    run_cli("predict", "store", "-m", "folds", "--held-out", "--windows", "-o", "windows.csv")
    run_cli("aggregate", "windows.csv", "-o", "clips.tsv")
    other_system = asctool.aggregate("windows.csv").drop_columns("caveats")
    for table in "both.jsonl", "both.parquet":
        asctool.ensemble([other_system, "clips.tsv"], output=table)
        assert run_cli("evaluate", table, "--labels", "in", "--json").json["caveats"]["training"] == [LENGTH_CAVEAT]
    assert LENGTH_CAVEAT in run_cli("evaluate", "clips.tsv", "--labels", "in", "--report", "report.html").stdout
    assert LENGTH_CAVEAT in Path("report.html").read_text()
    (scores,) = asctool.evaluate(other_system, "in", against="clips.tsv").to_pylist()
    assert [system["caveats"]["training"] for system in (scores, *scores["comparisons"])] == [[], [LENGTH_CAVEAT]]


def test_absent_fold_needs_partial_and_lowers_coverage():
    rows = [["file", "label", "fold"], *([f"{index}.wav", "ab"[index % 2], 1 + (index >= 4)] for index in range(10))]
    command = "evaluate", write_rows("table.csv", rows[:5]), "--labels", write_rows("labels.csv", rows)
    assert "has no rows for fold 2" in run_expecting_error(*command)
    scores = run_cli(*command, "--partial", "--json").json
    assert (scores["coverage"], scores["absent_folds"]) == (pytest.approx(0.4), [2])


@pytest.mark.parametrize("header", [[], [["filename", "scene_label", "identifier", "source_label"]]])
def test_train_list_restricts_training_clips_but_not_test_clips(dataset, store, header):
    rows = [line.split("\t") for line in (dataset / "meta.txt").read_text().splitlines()][::2]
    write_rows("list.csv", [*header, *([*row, "a"] if header else row[:1] for row in rows)], "\t")
    options = "--labels", dataset, "--recipe", "instant", "--jobs", 1, "--train-list", "list.csv"
    run_cli("train", store, *options, "--cv", "-o", "folds")
    assert read_model("folds/fold1-seed0.npz").training["clips"] == 10
    assert asctool.evaluate(asctool.predict(store, "folds", held_out=True), dataset)["clips"][0].as_py() == 40
    run_cli("train", store, *options, "-o", "model")
    seen_names = {Path(row["file"]).name for row in asctool.predict(store, "model").to_pylist() if row["seen"]}
    assert seen_names == {Path(row[0]).name for row in rows}


def test_train_list_rejects_unknown_clip(dataset, store):
    write_rows("list.txt", [[next(dataset.glob("audio/*.wav")).name], ["unknown.wav"]])
    line = run_expecting_error("train", store, "--labels", dataset, "--train-list", "list.txt", "-o", "model")
    assert "list.txt: lists 1 clip without features or without a label (unknown.wav)" in line
