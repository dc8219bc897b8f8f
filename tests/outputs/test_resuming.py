"""After Ctrl-C, SIGKILL or a full disk, rerunning a command produces the same result as an uninterrupted run."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from helpers import EXECUTABLE, assert_same_stores, run_cli, run_expecting_error, write_scene

from asctool.features.synthetic import SCENES
from asctool.files.model import read_model
from asctool.outputs.cache_key import compute_sampled_digest

FIRST_CLIP = Path("many/0000.wav")


@pytest.fixture
def clip_directory():
    """A directory with more clips than fit in one shard."""
    write_scene(FIRST_CLIP, "office", 1)
    clips = [write_scene(f"{scene}.wav", scene, 1) for scene in SCENES]
    for index in range(1, 400):
        os.link(clips[index % len(clips)], f"many/{index:04}.wav")
    return "many"


def modify_without_changing_digest(path):
    """Modify the audio but not its digest or mtime, so that its results change if it is decoded again."""
    stat = path.stat()
    content = path.read_bytes()
    digest = compute_sampled_digest(path)
    path.write_bytes(content[:17_000] + b"\x7f" * 6000 + content[23_000:])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert compute_sampled_digest(path) == digest


def interrupt_command(arguments, has_progress, signal_number=signal.SIGKILL):
    def restore_sigint_handler():  # Background jobs of a shell inherit an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [EXECUTABLE, *map(str, arguments)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint_handler)
    while not has_progress(process):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0


def dump_committed_rows(journal):
    """Return the committed rows as SQL. They are read from a copy, because the running command locks `journal`."""
    with tempfile.TemporaryDirectory() as directory:
        for file in journal.parent.glob(f"{journal.name}*"):
            shutil.copy(file, directory)
        with closing(sqlite3.connect(Path(directory, journal.name))) as database:
            return "".join(database.iterdump())


def make_progress_check(journal, required_path=None):
    """Return a function that checks whether `FIRST_CLIP` is committed to `journal`, once `required_path` exists.

    It also slows the process down, because a fast machine would finish before the first commit, after one second.
    """

    def has_progress(process):
        if not os.path.exists(required_path or journal):
            return False
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.05)
        rows = dump_committed_rows(Path(journal))
        process.send_signal(signal.SIGCONT)
        return FIRST_CLIP.name in rows

    return has_progress


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_extract_resumes_after_signal(clip_directory, signal_number):
    run_cli("extract", clip_directory, "-o", "uninterrupted")
    has_progress = make_progress_check("store/.asctool/progress.sqlite", required_path="store/shard-000001.npz")
    interrupt_command(["extract", clip_directory, "-o", "store", "--jobs", 1], has_progress, signal_number)
    assert "is unfinished" in run_expecting_error("info", "store")
    first_shard_mtime_ns = Path("store/shard-000001.npz").stat().st_mtime_ns
    modify_without_changing_digest(FIRST_CLIP)
    run_cli("extract", clip_directory, "-o", "store")
    assert_same_stores("store", "uninterrupted")
    assert not list(Path("store").glob(".*.tmp"))
    assert Path("store/shard-000001.npz").stat().st_mtime_ns == first_shard_mtime_ns


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_predict_resumes_after_signal(clip_directory, model, signal_number):
    expected = run_cli("predict", clip_directory, "-m", model, "--format", "csv").stdout
    inputs = set(os.listdir())
    command = "predict", clip_directory, "-m", model, "-o", "out.csv"
    interrupt_command([*command, "--jobs", 1], make_progress_check(".asctool/out.csv/progress.sqlite"), signal_number)
    assert set(os.listdir()) - inputs == {".asctool"}
    modify_without_changing_digest(FIRST_CLIP)
    run_cli(*command)
    assert Path("out.csv").read_text() == expected


@pytest.mark.parametrize(
    ("command", "file", "cause", "remedy"),
    [
        ("extract", "out/shard-000001.npz", "cannot be written (File too large)", "check the free disk space"),
        ("predict", ".asctool/out.tsv/progress.sqlite", "disk I/O error", "check the disk and its free space"),
    ],
    ids=["extract", "predict"],
)
def test_full_disk_is_reported_and_command_can_be_resumed(dataset, store, model, command, file, cause, remedy):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (14_000, 14_000))

    arguments = [
        command,
        dataset,
        *(["-o", "out"] if command == "extract" else ["-m", model, "--windows", "-o", "out.tsv"]),
    ]
    message = run_expecting_error(*arguments, preexec_fn=limit_file_size)
    assert f"{file}: {cause}; {remedy}" in message
    assert "run the command again" in message
    assert not [*Path().glob("out.tsv"), *Path().glob("out/[!.]*"), *Path().rglob("*.tmp")]
    run_cli(*arguments)
    if command == "extract":
        assert_same_stores("out", store)
    else:
        assert Path("out.tsv").read_text() == run_cli("predict", dataset, "-m", model, "--windows").stdout


def test_predict_computes_only_new_or_changed_files(model):
    old = write_scene("in/old.wav", "bus")
    changed = write_scene("in/changed.wav", "bus")
    command = "predict", "in", "-m", model, "-o", "out.tsv"
    run_cli(*command)
    old_row = Path("out.tsv").read_text().splitlines()[-1]
    modify_without_changing_digest(old)
    write_scene(changed, "park")
    write_scene("in/new.wav", "office")
    assert "recomputing 1 file that changed (in/changed.wav)" in run_cli(*command, "--prune").stderr
    assert [row["label"] for row in run_cli("aggregate", "out.tsv").rows] == ["park", "office", "bus"]
    assert old_row in Path("out.tsv").read_text()
    assert "other settings (channel)" in run_expecting_error(*command, "--channel", 1)
    run_cli(*command, "--force")
    assert old_row not in Path("out.tsv").read_text()


def test_edited_table_is_not_overwritten(model):
    command = "predict", write_scene("a.wav"), "-m", model, "-o", "out.csv"
    run_cli(*command)
    Path("out.csv").write_text(edited := Path("out.csv").read_text().replace("park", "garden"))
    assert "out.csv: already exists, and is not an unmodified output of `asctool predict`" in run_expecting_error(
        *command
    )
    assert Path("out.csv").read_text() == edited


def test_train_resumes_from_checkpoint(dataset, store):
    command = (
        "train",
        store,
        "--labels",
        dataset,
        "--recipe",
        "compact",
        "--epochs",
        6,
        "--set",
        "width=0.125",
        "--set",
        "steps=20",
    )
    interrupt_command([*command, "-o", "model"], lambda _: list(Path().glob("model/.asctool/*.checkpoint.npz")))
    assert "unfinished" in run_expecting_error("predict", store, "-m", "model")
    assert "resuming after epoch" in run_cli(*command, "-o", "model").stderr
    run_cli(*command, "-o", "uninterrupted")
    assert read_model("model/seed0.npz").graph == read_model("uninterrupted/seed0.npz").graph
    assert len(Path("model/seed0.history.csv").read_text().splitlines()) == 7
    assert not list(Path().glob("model/.asctool/*.npz"))
