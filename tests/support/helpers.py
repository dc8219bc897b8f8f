"""Test helpers that run the CLI, write small inputs and read outputs."""

import csv
import io
import json
import marshal
import os
import re
import select
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

from asctool.cli.program.main import run_command
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.store.index import open_store

ROOT = Path(__file__).parents[2]
EXECUTABLE = Path(sys.executable).with_name("asctool")
FOLD_TRAINING_OPTIONS = "--cv", "--seeds", 2, "--recipe", "instant", "--set", "window_s=1"


@dataclass
class CommandResult:
    """The standard output and standard error of a command."""

    stdout: str
    stderr: str

    @property
    def rows(self):
        """Standard output parsed as TSV, with one dictionary per row."""
        return list(csv.DictReader(io.StringIO(self.stdout, newline=""), delimiter="\t"))

    @property
    def json(self):
        return json.loads(self.stdout)


def _check_result(stdout, stderr, exit_code, expected_code):
    """Assert that a command exited with `expected_code` and printed no traceback or Python warning."""
    result = CommandResult(stdout.decode(errors="replace"), stderr.decode())
    assert exit_code == expected_code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    assert "Warning" not in result.stderr, result.stderr
    return result


@contextmanager
def _redirect_stream(name, file):
    """Redirect `sys.<name>` to `file`. The file descriptor is redirected too, because C libraries use it directly."""
    descriptor = ("stdin", "stdout", "stderr").index(name)
    original_descriptor = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        with (
            open(
                descriptor, "w" if descriptor else "r", encoding="utf-8", errors="backslashreplace", closefd=False
            ) as stream,
            mock.patch.object(sys, name, stream),
        ):
            yield
    finally:
        os.dup2(original_descriptor, descriptor)
        os.close(original_descriptor)


@contextmanager
def _print_warnings():
    """Print on standard error the Python warnings that the default filters would show to a user."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        for category in DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning:
            warnings.simplefilter("ignore", category)
        yield
    for warning in caught_warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def _run_in_process(arguments, stdin):
    """Run a command in this process, and return its standard output, standard error and exit code."""
    with ExitStack() as stack:
        stdin_file, stdout_file, stderr_file = (
            stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(3)
        )
        stdin_file.write(stdin)
        stdin_file.seek(0)
        with (
            _redirect_stream("stdin", stdin_file),
            _redirect_stream("stdout", stdout_file),
            _redirect_stream("stderr", stderr_file),
            _print_warnings(),
        ):
            exit_code = run_command(arguments)
        stdout_file.seek(0)
        stderr_file.seek(0)
        return stdout_file.read(), stderr_file.read(), exit_code


def run_cli(*arguments, exit_code=0, stdin=b"", **process_options):
    """Run `asctool` with `arguments`, assert that its exit code is `exit_code`, and return a `CommandResult`.

    The command runs in this process. If any `process_options` for `subprocess.run` are passed, the installed executable
    runs instead.
    """
    arguments = list(map(str, arguments))
    stdin = stdin.encode() if isinstance(stdin, str) else stdin
    if process_options:
        return run_process([EXECUTABLE, *arguments], exit_code, stdin, **process_options)
    return _check_result(*_run_in_process(arguments, stdin), exit_code)


def run_process(command, exit_code=0, stdin=b"", **options):
    """Run `command` as a subprocess, assert that its exit code is `exit_code`, and return a `CommandResult`."""
    process = subprocess.run(command, input=stdin, capture_output=True, check=False, **options)
    return _check_result(process.stdout, process.stderr, process.returncode, exit_code)


def run_shell(script, exit_code=0, use_executable=False, **variables):
    """Run the bash `script` with the environment `variables`, and assert that its exit code is `exit_code`.

    Its `asctool` commands run in this process, unless `use_executable` selects the installed executable.
    """

    def run_bash(*path_prefixes):
        path = os.pathsep.join([*path_prefixes, str(EXECUTABLE.parent), os.environ["PATH"]])
        return run_process(
            ["bash", "-euo", "pipefail", "-c", script], exit_code, env=os.environ | variables | {"PATH": path}
        )

    if use_executable:
        return run_bash()
    # The listener is closed first, so that an exception here makes the script fail instead of blocking.
    with (
        tempfile.TemporaryDirectory() as directory,
        ThreadPoolExecutor(1) as pool,
        _install_relay(directory) as listener,
    ):
        future = pool.submit(run_bash, directory)
        while not future.done():
            if select.select([listener], [], [], 0.01)[0]:
                _handle_relay_request(listener)
        return future.result()


def _install_relay(directory):
    """Install relay.py as `asctool` in `directory`, and return the listening socket to which it connects."""
    address = f"{directory}/socket"
    executable = Path(directory, "asctool")
    command = shlex.join([sys.executable, "-IS", str(ROOT / "tests/support/relay.py"), address])
    executable.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    executable.chmod(0o700)
    return socket.create_server(address, family=socket.AF_UNIX)


def _handle_relay_request(listener):
    with listener.accept()[0] as connection, connection.makefile("rb") as request:
        arguments, stdin, directory, environment = marshal.loads(request.read())
        with chdir(directory), mock.patch.dict(os.environ, environment):
            connection.sendall(marshal.dumps(_run_in_process(arguments, stdin)))


def run_expecting_error(*arguments, exit_code=1, **options):
    """Run a command that must fail with the exit code `exit_code`, and return its single error line."""
    result = run_cli(*arguments, exit_code=exit_code, **options)
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("asctool: ")]
    assert result.stderr.endswith(line + "\n")
    return line


def write_scene(path, scene="park", duration_s=2.0, recording_index=100, **options):
    """Write synthetic audio of `scene`, seeded by `recording_index`. `options` are passed to `soundfile.write`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, synthesize_scene(scene, duration_s, recording_index), SYNTHETIC_SAMPLE_RATE, **options)
    return Path(path)


def write_rows(path, rows, delimiter=","):
    """Write `rows` as a CSV file, and return its path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return Path(path)


def extract_examples(page):
    """Return each code block's language and source. Blocks without a language need other data or hardware."""
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_example_inputs(dataset):
    """Write the files that the documentation's examples read."""
    shutil.copytree(dataset, "data")
    shutil.copytree(dataset / "audio", "recordings")
    write_scene("card/20240501_063000.WAV", duration_s=25)
    soundfile.write("clip.wav", synthesize_scene("bus", 4, 0), 44100)
    corrections = [[f"recordings/a001_{clip}.wav", "garden"] for clip in ("0_2", "2_4")]
    write_rows("corrections.csv", [["file", "label"], *corrections])  # The review form's format.


def get_probability_matrix(rows):
    """Return the probability columns of `CommandResult.rows` or of an Arrow table, with shape (rows, classes)."""
    rows = rows if isinstance(rows, list) else rows.to_pylist()
    return np.array(
        [
            [float(value or "nan") if value != 0 else 0 for key, value in row.items() if key.startswith("p_")]
            for row in rows
        ]
    )


def load_store_features(path):
    """Return all feature arrays of the store at `path`, keyed by file name, view, variant and start time."""
    store = open_store(path)
    return {
        (Path(entry.file).name, entry.view, entry.variant, entry.start_s): store.shards.read_features(entry)
        for entry in store.entries
    }


def assert_same_stores(actual_path, expected_path):
    """Assert that two stores contain exactly the same features."""
    actual = load_store_features(actual_path)
    expected = load_store_features(expected_path)
    assert actual.keys() == expected.keys()
    assert all(np.array_equal(actual[key], expected[key]) for key in actual)


def interrupt_after_first_epoch(*command):
    """Run a `train` command, and raise KeyboardInterrupt at the start of its second epoch."""
    from asctool.training import loop

    train_epoch = loop._train_epoch

    def train_first_epoch_only(state, *arguments):
        if state.history:
            raise KeyboardInterrupt
        return train_epoch(state, *arguments)

    with mock.patch.object(loop, "_train_epoch", train_first_epoch_only):
        run_cli(*command, exit_code=130)
