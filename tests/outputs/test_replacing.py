"""`--force` keeps the old output usable until the new one is complete."""

import errno
import json
import os
from pathlib import Path
from unittest import mock

import pytest
from helpers import run_cli, run_expecting_error, write_scene

from asctool.execution.job_array import JobPartition
from asctool.files.atomic import replace_file
from asctool.files.model import find_model_files, find_training_store, read_model
from asctool.files.store.index import open_store
from asctool.outputs.locking import OutputFile

# Command: (output, options of the old output, options of its replacement).
CASES = {
    "extract": ("out", "in", "in --view lr"),
    "augment": ("out", "{store} --mwfd 3", "{store} --mwfd 5"),
    "train": (
        "out",
        "{store} --labels {dataset} --recipe instant",
        "{store} --labels {dataset} --recipe instant --seed 1",
    ),
    "predict": ("out.csv", "in -m {model}", "in -m {model} --windows"),
    "aggregate": ("out.csv", "windows.csv", "windows.csv --method vote"),
}


@pytest.fixture(autouse=True)
def write_inputs():
    for index in range(4):
        write_scene(f"in/{index}.wav", "bus", 1, index)
    Path("windows.csv").write_text("file,p_a,p_b\nx,0.6,0.4\n")


@pytest.fixture(params=CASES)
def commands(request, dataset, store, model):
    """The command that wrote an existing output, and one that replaces that output."""
    output, *options = CASES[request.param]
    old_command, new_command = (
        [
            request.param,
            *(word.format(dataset=dataset, store=store, model=model) for word in text.split()),
            "-o",
            output,
        ]
        for text in options
    )
    run_cli(*old_command)
    return old_command, [*new_command, "--force"]


def read_outputs():
    """Return the content of the outputs and their metadata, without staged files and locks."""
    paths = [*Path().glob("out*"), *Path().glob("out/**/*"), *Path().glob(".asctool/out*/*")]
    return {
        path: path.read_bytes()
        for path in paths
        if path.is_file() and ".staging" not in path.parts and not path.name.endswith("lock")
    }


def interrupt_commit(moved_file_count):
    """Return a context manager that raises KeyboardInterrupt after a commit has moved `moved_file_count` files."""
    moved_files = []

    def replace_or_interrupt(source, target):
        if len(moved_files) == moved_file_count:
            raise KeyboardInterrupt
        moved_files.append(target)
        replace_file(source, target)

    return mock.patch("asctool.files.staging.replace_file", replace_or_interrupt)


def test_interrupted_replacement_leaves_the_old_output_unchanged(commands):
    old_command, new_command = commands
    old_outputs = read_outputs()
    with mock.patch("asctool.files.staging.StagingArea.commit", side_effect=KeyboardInterrupt):
        run_cli(*new_command, exit_code=130)
    assert read_outputs() == old_outputs
    run_cli(*old_command)
    with mock.patch("asctool.execution.file_task.read_stretches", side_effect=AssertionError("decoded again")):
        run_cli(*new_command)
    assert read_outputs() != old_outputs
    assert not list(Path().rglob(".staging"))
    run_cli(*new_command[:-1])


def test_interrupted_commit_is_finished_by_the_next_run(commands):
    with interrupt_commit(1):
        run_cli(*commands[1], exit_code=130)
    run_cli(*commands[1][:-1])
    assert not list(Path().rglob(".commit.json"))


def test_interrupted_commit_is_finished_by_readers(dataset, store):
    train_command = "train", store, "--labels", dataset, "--recipe", "instant", "-o", "model"
    run_cli("extract", "in", "-o", "out")
    run_cli(*train_command)
    for command in ["extract", "in", "--view", "lr", "-o", "out"], [*train_command, "--seed", 1]:
        with interrupt_commit(1):
            run_cli(*command, "--force", exit_code=130)
    assert open_store("out").feature_config.views == ("lr",)
    assert find_model_files("model") == list(Path("model").glob("*.npz")) == [Path("model/seed1.npz")]
    assert find_training_store(Path("model/seed1.npz")).samefile(store)


def test_commit_plan_cannot_delete_files_outside_the_output():
    run_cli("extract", "in", "-o", "out")
    Path("out/link").symlink_to("../in")
    for name in "..", "../in", "link/0.wav", os.path.abspath("in"):
        Path("out/.asctool/.commit.json").write_text(json.dumps({"move": [], "delete": [name]}))
        assert "outside" in run_expecting_error("info", "out")
    assert len(os.listdir("in")) == 4


@pytest.mark.parametrize("options", [[], ["--shard", "1/1"]])
@pytest.mark.parametrize("command", ["extract", "predict"])
def test_unreadable_inputs_do_not_replace_an_output(command, options, model):
    arguments = [*options, *(["-m", model] if command == "predict" else []), "-o", "out"]
    run_cli(command, "in", *arguments)
    old_outputs = read_outputs()
    Path("bad.wav").write_text("text")
    run_cli(command, "bad.wav", *arguments, "--force", exit_code=1)
    assert read_outputs() == old_outputs


def test_file_is_replaced_only_by_a_complete_store():
    Path("out").write_text("mine")
    Path("bad.wav").write_text("text")
    run_cli("extract", "bad.wav", "-o", "out", "--force", exit_code=1)
    assert Path("out").read_text() == "mine"
    run_cli("extract", "in", "-o", "out", "--force")
    assert len(open_store("out").files) == 4


@pytest.mark.parametrize("old_count", [0, 2, 3])
def test_extract_array_replaces_the_store_when_its_last_job_finishes(old_count):
    for options in [["--shard", f"{index}/{old_count}"] for index in range(old_count)] or [[]]:
        run_cli("extract", "in", "-o", "out", *options)
    command = "extract", "in", "--view", "lr", "-o", "out", "--shard"
    assert "(1 remaining)" in run_cli(*command, "1/2", "--force").stderr
    assert (open_store("out").feature_config.views, len(open_store("out").files)) == (("mono",), 4)
    run_cli(*command, "2/2", "--force")
    assert (open_store("out").feature_config.views, len(open_store("out").files)) == (("lr",), 4)
    assert sorted(os.listdir("out")) == [".asctool", "part-0001-of-0002", "part-0002-of-0002"]
    run_cli(*command, "1/2")


@pytest.mark.parametrize("old_count", [2, 3])
def test_predict_array_replaces_the_tables_when_its_last_job_finishes(model, old_count):
    def count_rows():
        return len(run_cli("aggregate", "out").rows)

    command = "predict", "-m", model, "-o", "out", "--shard"
    names = sorted(path.as_posix() for path in Path("in").iterdir())
    subset = [next(filter(JobPartition(index, 2).contains, names)) for index in (1, 2)]
    for index in range(old_count):
        run_cli(*command, f"{index}/{old_count}", "in")
    run_cli(*command, "1/2", *subset, "--windows", "--force")
    assert count_rows() == 4
    run_cli(*command, "2/2", *subset, "--windows", "--force")
    assert count_rows() == 2
    for index in range(2):
        run_cli(*command, f"{index}/2", "in", "--windows")
    assert count_rows() == 4


def test_forced_job_with_the_same_settings_replaces_its_partition_at_once():
    for index in range(2):
        run_cli("extract", "in", "-o", "out", "--shard", f"{index}/2")
    replaced_files = {entry.file for entry in open_store("out").entries if entry.shard.startswith("part-0001")}
    for name in replaced_files:
        write_scene(name, "park", 0.5)
    run_cli("extract", "in", "-o", "out", "--shard", "1/2", "--stretch", 1, "--force")
    assert {entry.file for entry in open_store("out").entries if entry.end_s == 0.5} == replaced_files != set()


def test_train_array_replaces_the_models_when_its_last_job_finishes(dataset, store):
    def read_pooling_methods():
        return [read_model(path).settings.pool for path in find_model_files("out")]

    command = "train", store, "--labels", dataset, "--recipe", "instant", "-o", "out"
    run_cli(*command)
    old_methods = read_pooling_methods()
    forced_command = *command, "--set", "pool=vote", "--seeds", 2, "--force", "--shard"
    run_cli(*forced_command, "1/2")
    assert read_pooling_methods() == old_methods
    run_cli(*forced_command, "2/2")
    assert read_pooling_methods() == ["vote", "vote"]


@pytest.mark.parametrize("options", [[], ["--force", "--windows"]])
def test_output_that_is_open_in_another_program_is_named_and_kept(model, options):
    """Windows denies replacing such a file."""
    replace_path = Path.replace

    def deny_replacing_output(source, target):
        if target == Path("out.csv").resolve():
            raise PermissionError(errno.EACCES, "Access is denied", str(source))
        return replace_path(source, target)

    command = "predict", "in", "-m", model, "-o", "out.csv"
    run_cli(*command)
    with mock.patch.object(Path, "replace", deny_replacing_output):
        message = run_expecting_error(*command, *options)
    assert "out.csv: cannot be replaced (Access is denied); close it" in message
    run_cli(*command)


@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_outputs_are_locked_on_a_file_system_without_flock(model, error_number):
    command = "predict", "in", "-m", model, "-o", "out.csv"
    with mock.patch("fcntl.flock", side_effect=OSError(error_number, os.strerror(error_number))):
        with OutputFile(Path("out.csv"), {"command": "predict"}, force=False):
            message = run_expecting_error(*command)
        assert "another run is writing it" in message
        assert message.endswith(
            f"if it was killed on another machine, delete {Path.cwd()}/.asctool/out.csv/lock.soft-lock"
        )
        for options in [], ["--force"]:
            run_cli(*command, *options)
            run_cli("extract", "in", "-o", "out", *options)
    assert len(open_store("out").files) == 4
