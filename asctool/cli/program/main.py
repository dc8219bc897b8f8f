"""The entry point of `asctool`. Only this module converts exceptions into error messages and exit codes."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

# torch, CUDA, ONNX Runtime and `threading` report a failed allocation with these messages, not with a MemoryError.
_OUT_OF_MEMORY_MESSAGES = ("allocate memory", "out of memory", "bad_alloc", "can't start new thread")
# The dependencies that are not in the group `predict` of pyproject.toml.
TRAINING_PACKAGE_BY_MODULE = {
    "llvmlite": "llvmlite",
    "numba": "numba",
    "onnx_ir": "onnx-ir",
    "onnxscript": "onnxscript",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
    "torch": "torch",
    "torchaudio": "torchaudio",
}


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` (default: `sys.argv[1:]`), and return its exit code."""
    # Imported here, so that `main` installs its SIGINT handler before these modules load.
    from asctool.cli.program.app import build_app
    from asctool.cli.program.console import print_message, redirect_log_to_stderr
    from asctool.errors import AsctoolError, UsageError

    def report_error(message: object, exit_code: int = 1) -> int:
        print_message(f"asctool: {message}")
        return exit_code

    command_line = sys.argv[1:] if arguments is None else arguments
    try:
        with redirect_log_to_stderr():
            build_app(command_line[0] if command_line else None)(arguments, prog_name="asctool")
    except SystemExit as system_exit:  # Typer raises this after every command, even a successful one.
        return int(system_exit.code or 0)
    except AsctoolError as error:
        return report_error(error, 2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        return report_error(f"{prefix}{error.strerror or error}; fix the cause and run the command again")
    except ModuleNotFoundError as error:
        if not (package := TRAINING_PACKAGE_BY_MODULE.get(str(error.name).partition(".")[0])):
            raise
        return report_error(
            f"this command requires {package}, which the prediction-only install omits; "
            "in asctool's source directory, run: pip install ."
        )
    except Exception as error:
        if not (isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)):
            raise
        return report_error("out of memory; reduce --jobs or the recipe's `batch`, or split the input")
    return 0


def _run_until_interrupted() -> int:
    """Run the process's command, and return its exit code. After SIGINT, return 130 without a traceback.

    The signal is recorded because an extension module that is being imported can replace the KeyboardInterrupt with an
    ImportError.
    """
    received_signals = []

    def handle_interrupt(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell starts background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        return run_command()
    except BaseException:
        if not received_signals:
            raise
        return 128 + signal.SIGINT


def main() -> None:
    """Configure the process, run the command in `sys.argv`, and exit."""
    # Files are processed in parallel, so BLAS threads would only add start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(250_000)  # Imports allocate about half as many objects, but produce no garbage.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    exit_code = _run_until_interrupted()
    # Skip the garbage collection at shutdown, unless transformers has imported Triton, which would then report leaks.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(exit_code)
