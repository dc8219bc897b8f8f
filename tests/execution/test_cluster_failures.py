"""`--cluster` when workers or the scheduler fail. Both run in this process, and listen on the loopback interface."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from distributed import LocalCluster
from helpers import run_cli, run_expecting_error, write_scene

from asctool.execution import cluster as cluster_module
from asctool.execution import executor

_TIMEOUT_S = 120


@pytest.fixture
def cluster(monkeypatch):
    """A scheduler without workers, which does not rerun the tasks of a lost worker."""
    monkeypatch.setattr(cluster_module, "_POLL_INTERVAL_S", 0.05)
    with LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
        scheduler_kwargs={"allowed_failures": 0},
    ) as local_cluster:
        yield local_cluster


@contextmanager
def call_when(condition, action):
    """During the block, call `action` on another thread as soon as `condition()` is true."""

    def wait_and_call():
        deadline = time.monotonic() + _TIMEOUT_S
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
        action()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(wait_and_call)
        yield
        future.result()


def test_command_reports_that_it_waits_for_workers(cluster, model, monkeypatch):
    monkeypatch.setattr(executor, "_set_up_worker", lambda: None)
    command = "predict", write_scene("a.wav"), "-m", model, "--cluster", cluster.scheduler_address
    with call_when(lambda: cluster.scheduler.tasks, lambda: cluster.scale(1)):
        result = run_cli(*command)
    assert result.rows[0]["label"] == "park"
    assert result.stderr.count(f"{cluster.scheduler_address}: the Dask scheduler has no workers; waiting") == 1


@pytest.mark.parametrize("command_name", ["extract", "predict", "train"])
def test_error_names_the_input_whose_workers_died(cluster, dataset, store, model, monkeypatch, command_name):
    arguments, expected_name = {
        "extract": ([write_scene("a.wav")], "a.wav"),
        "predict": ([store, "-m", model], ".wav"),
        "train": ([store, "--labels", dataset, "--recipe", "instant"], "model seed0"),
    }[command_name]
    started = threading.Event()
    finished = threading.Event()

    def block_task():
        started.set()
        finished.wait(_TIMEOUT_S)
        raise RuntimeError("the result of a removed worker must be ignored")

    def remove_worker():
        (address,) = cluster.scheduler.workers
        cluster.sync(cluster.scheduler.remove_worker, address, stimulus_id="test", close=False)

    monkeypatch.setattr(executor, "_set_up_worker", block_task)
    cluster.scale(1)
    with call_when(started.is_set, remove_worker):
        try:
            message = run_expecting_error(
                command_name, *arguments, "-o", "output", "--cluster", cluster.scheduler_address
            )
        finally:
            finished.set()
    assert f"{expected_name}: every Dask worker that received this task died, most recently tcp://127.0.0.1" in message


def test_error_names_a_lost_scheduler(cluster):
    address = cluster.scheduler_address
    with call_when(lambda: cluster.scheduler.tasks, cluster.close):
        message = run_expecting_error("extract", write_scene("a.wav"), "-o", "store", "--cluster", address)
    assert message.startswith(f"asctool: {address}: lost the connection to the Dask scheduler; ")
