"""Measures the run time of processes and function calls, and prints the results as Markdown tables."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import asctool

_MAX_RUN_COUNT = 7
_MIN_TOTAL_S = 3.0
_MIN_SINGLE_RUN_S = 8.0  # a shorter job runs at least twice
_INITIAL_ENVIRONMENT = dict(os.environ)  # Dask sets variables that would slow down the processes started after it
_warmed_up_scripts: set[str] = set()


@dataclass(frozen=True)
class Measurement:
    """Wall-clock time and, for a command, the peak memory of its largest process and the CPU time of all."""

    elapsed_s: float
    peak_memory_mb: float | None = None
    cpu_s: float | None = None


def compile_package() -> None:
    """Compile asctool to bytecode, as pip does on installation, so that compilation is not timed."""
    compileall.compile_dir(Path(asctool.__file__).parent, quiet=1)


def _measure_fastest(measure_once: Callable[[], Measurement]) -> Measurement:
    """Repeat a short job and return its fastest run, which also excludes the cold caches of the first run."""
    runs = [measure_once()]
    min_run_count = 2 if runs[0].elapsed_s < _MIN_SINGLE_RUN_S else 1
    while len(runs) < _MAX_RUN_COUNT and (
        len(runs) < min_run_count or sum(run.elapsed_s for run in runs) < _MIN_TOTAL_S
    ):
        runs.append(measure_once())
    return min(runs, key=lambda run: run.elapsed_s)


def measure_command(*command: object) -> Measurement:
    """Measure `command`. In each run, the prefix `OUT/` of an argument is replaced by a new, empty directory."""

    def measure_once() -> Measurement:
        with tempfile.TemporaryDirectory() as directory:
            arguments = [
                directory + argument.removeprefix("OUT") if argument.startswith("OUT/") else argument
                for argument in map(str, command)
            ]
            # A child process inherits its parent's peak memory, so a small intermediate process starts the command.
            meter_command = [sys.executable, "-S", Path(__file__).with_name("meter.py"), *arguments]
            process = subprocess.run(
                meter_command, capture_output=True, text=True, check=False, env=_INITIAL_ENVIRONMENT
            )
        if process.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{process.stderr[-2000:]}")
        return Measurement(*map(float, process.stdout.split()))

    return _measure_fastest(measure_once)


def measure_asctool(*arguments: object, memory_limit_mb: float | None = None) -> Measurement:
    """Measure the `asctool` command with `arguments`. Allocations beyond `memory_limit_mb` fail."""
    command = [shutil.which("asctool", path=os.path.dirname(sys.executable)), *arguments]
    if memory_limit_mb:
        command = ["bash", "-c", f'ulimit -d {memory_limit_mb * 1e6 / 1024:.0f}; exec "$@"', "bash", *command]
    return measure_command(*command)


def measure_interleaved(
    measure_system: Callable[[], Measurement], measure_reference: Callable[[], Measurement], pair_count: int = 3
) -> tuple[Measurement, Measurement]:
    """Alternate the two measurements `pair_count` times, and return the pair with the median time ratio.

    This compensates for drift in the speed of a shared machine during long jobs.
    """
    pairs = [(measure_system(), measure_reference()) for _ in range(pair_count)]
    return sorted(pairs, key=lambda pair: pair[0].elapsed_s / pair[1].elapsed_s)[pair_count // 2]


def measure_baseline(script_name: str, *arguments: object, interpreter: str = sys.executable) -> Measurement:
    """Measure the script `plain/<script_name>.py` with `arguments`."""
    command = interpreter, Path(__file__).parent / "plain" / f"{script_name}.py", *arguments
    if script_name not in _warmed_up_scripts:
        _warmed_up_scripts.add(script_name)
        measure_command(*command)  # discarded, because librosa compiles for 20 s on its first use in an environment
    return measure_command(*command)


def measure_call(function: Callable[[], object]) -> Measurement:
    """Measure the time of calling `function` in this process."""

    def measure_once() -> Measurement:
        start_time = time.perf_counter()
        function()
        return Measurement(time.perf_counter() - start_time)

    return _measure_fastest(measure_once)


def print_heading(title: str) -> None:
    """Print `title` and the header of a table for `print_row`."""
    print(f"\n## {title}\n")
    print(f"| Job | Time | Memory | Baseline | Baseline time | Baseline memory | Speedup |\n|{'---|' * 7}")


def _format_cells(measurement: Measurement | None) -> tuple[str, str]:
    if measurement is None:
        return "", ""
    elapsed_s = measurement.elapsed_s
    return (
        f"{elapsed_s * 1000:.3g} ms" if elapsed_s < 0.1 else f"{elapsed_s:.3g} s",
        f"{measurement.peak_memory_mb:.0f} MB" if measurement.peak_memory_mb else "",
    )


def print_row(job: str, measurement: Measurement, baseline_name: str = "", baseline: Measurement | None = None) -> None:
    """Print the `measurement` of asctool for `job` and, if there is a `baseline`, its measurement and the speedup."""
    speedup_cell = ""
    if baseline:
        speedup = baseline.elapsed_s / measurement.elapsed_s
        speedup_cell = f"{speedup:.1f}x" if speedup > 1 else f"{speedup:.2f}x"
    cells = [job, *_format_cells(measurement), baseline_name, *_format_cells(baseline), speedup_cell]
    print("| " + " | ".join(cells) + " |", flush=True)
