"""Errors for common mistakes must name the real cause."""

import zipfile

import pytest
from helpers import run_cli, run_expecting_error, write_rows, write_scene

from asctool.files.store.index import open_store

ROWS = [["file", "label"], ["a.wav", "bus"], ["b.wav", "park"]]


def test_teacher_with_other_classes_names_the_difference(store, model):
    classes = [name.removeprefix("p_") for name in run_cli("predict", store, "-m", model).rows[0] if name[:2] == "p_"]
    names = [*classes[:-1], "zoo"]
    write_rows(
        "labels.csv", [ROWS[0], *([file, names[index % 5]] for index, file in enumerate(open_store(store).files))]
    )
    options = "--labels", "labels.csv", "--recipe", "tiny", "--teacher", model
    assert f"(unexpected: {classes[-1]}; missing: zoo)" in run_expecting_error("train", store, *options, "-o", "out")


def test_table_is_not_reported_as_a_damaged_model(store):
    assert "t.csv: is not a model; " in run_expecting_error("predict", store, "-m", write_rows("t.csv", ROWS))


def test_unknown_setting_lists_member_keys(store):
    message = run_expecting_error("train", store, "--recipe", "instant", "--set", "shrinkge=0.1", "-o", "out")
    assert all(text in message for text in ("'shrinkge'", "shrinkage", "window_s"))


def test_two_systems_as_arguments_suggest_against():
    for name in "a.csv", "b.csv", "labels.csv":
        write_rows(name, ROWS)
    assert "with --against" in run_expecting_error("evaluate", "a.csv", "b.csv", "--labels", "labels.csv")
    write_rows("a.csv", [*ROWS, ROWS[1]])
    assert "--against" not in run_expecting_error("evaluate", "a.csv", "--labels", "labels.csv")


@pytest.mark.parametrize("command", [["predict"], ["extract", "-o", "store"], ["info"], ["aggregate"]])
def test_zip_archive_must_be_extracted(command):
    with zipfile.ZipFile("data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write_scene("data/bus/1.wav"))
    assert "is a ZIP archive; extract it" in run_cli(*command, "data.zip", exit_code=1).stderr
