"""Worker processes, which receive groups of small files."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import EXECUTABLE, assert_same_stores, run_cli, write_scene

from asctool.errors import AsctoolError
from asctool.execution import scheduler
from asctool.execution.executor import Executor


def test_worker_processes_return_same_results_as_one_thread(dataset, store, model, monkeypatch):
    Path("empty.wav").touch()
    expected = run_cli("predict", dataset, "empty.wav", "-m", model, "--jobs", 1, exit_code=3)
    monkeypatch.setattr(scheduler, "_MIN_FILE_COUNT_FOR_PROCESSES", 2)
    monkeypatch.setattr(scheduler, "_MIN_GROUP_COUNT", 6)
    assert run_cli("predict", dataset, "empty.wav", "-m", model, "--jobs", 2, exit_code=3) == expected
    run_cli("extract", dataset, "--jobs", 2, "-o", "store")
    assert_same_stores("store", store)


def test_batched_files_return_same_results_as_single_files(monkeypatch):
    files = [write_scene(f"{index:02}.wav", recording_index=index, duration_s=0.5 + index % 4) for index in range(15)]
    Path("03.wav").write_bytes(Path("03.wav").read_bytes()[:30_000])
    Path("07.wav").write_bytes(b"no audio")
    expected = run_cli("predict", *files, "--windows", exit_code=3)
    monkeypatch.setattr(scheduler, "_MIN_GROUP_COUNT", 1)
    assert run_cli("predict", *files, "--windows", exit_code=3) == expected


def test_worker_exception_or_exit_is_raised_in_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        list(Executor(2).map(int, ["1", "x"], use_processes=True))
    with pytest.raises(AsctoolError, match="a worker process exited with code 7"):
        list(Executor(2).map(os._exit, [7], use_processes=True))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_exit_when_parent_is_terminated(signal_number, model):
    clip = write_scene("many/0.wav", duration_s=1)
    for index in range(1, 3000):
        os.link(clip, f"many/{index}.wav")
    with subprocess.Popen(
        [EXECUTABLE, "predict", "many", "-m", model, "--jobs", "2"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Background jobs of a shell ignore it.
    ) as process:
        while len(psutil.Process(process.pid).children()) < 2:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal_number)
        # The workers share this pipe, so it closes only when all of them have exited.
        assert process.communicate(timeout=60)[1] == b""
