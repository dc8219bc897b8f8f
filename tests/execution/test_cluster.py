"""`--cluster` with a real Dask scheduler and two workers on the loopback interface."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from helpers import EXECUTABLE, FOLD_TRAINING_OPTIONS, assert_same_stores, run_cli

from asctool.files.model import find_model_files


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")  # The workers must limit their BLAS threads themselves.

    def start_dask(*arguments):
        loopback_options = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = [EXECUTABLE.with_name("dask"), *arguments, "--scheduler-file", "scheduler.json", *loopback_options]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    processes = [
        start_dask("scheduler", "--port", "0"),
        *(start_dask("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)),
    ]
    try:
        from distributed import Client

        with Client(scheduler_file="scheduler.json", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
        yield json.loads(Path("scheduler.json").read_text())["address"], processes[1]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_cluster_results_equal_local_results_even_if_a_worker_is_killed(cluster, dataset, store, fold_models):
    address, worker = cluster
    run_cli("extract", dataset, "-o", "store", "--cluster", address)
    assert_same_stores("store", store)
    run_cli("train", store, "--labels", dataset, *FOLD_TRAINING_OPTIONS, "-o", "runs", "--cluster", address)
    assert [file.read_bytes() for file in find_model_files("runs")] == [
        file.read_bytes() for file in find_model_files(fold_models)
    ]

    Path("many").mkdir()
    for index, clip in enumerate(sorted(dataset.glob("audio/*")) * 4):
        os.link(clip, f"many/{index:03}.wav")
    with (
        open("out.tsv", "wb") as output_file,
        subprocess.Popen(
            [EXECUTABLE, "predict", "many", "-m", "runs", "--cluster", address], stdout=output_file
        ) as process,
    ):
        while not os.path.getsize("out.tsv") and process.poll() is None:
            time.sleep(0.01)
        assert process.poll() is None
        worker.kill()
    assert process.returncode == 0
    assert Path("out.tsv").read_text() == run_cli("predict", "many", "-m", "runs").stdout
