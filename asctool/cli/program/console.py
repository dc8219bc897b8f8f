"""Console messages, and the context in which every command runs."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from asctool.errors import SkipCallback, logger
from asctool.text_layout import escape_control_characters

EXIT_SKIPPED = 3


def print_message(message: object) -> None:
    """Print `message` as one line on standard error, above any progress bar."""
    if sys.stderr.isatty() and "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(escape_control_characters(message), file=sys.stderr)
    else:
        print(escape_control_characters(message), file=sys.stderr, flush=True)


class _ConsoleHandler(logging.Handler):
    """A logging handler that prints each record with `print_message`."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


@contextmanager
def redirect_log_to_stderr() -> Iterator[None]:
    """Print the package's log on standard error, without propagating it to the root logger."""
    handler = _ConsoleHandler()
    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


class _PandasBlocker:
    """An import hook that reports pandas as not installed."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _initialize_arrow_without_pandas() -> None:
    """Create Arrow's first array, for which it would import pandas, which takes 0.4 s. Later imports are unaffected."""
    import pyarrow

    sys.meta_path.insert(0, blocker := _PandasBlocker())
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(blocker)


@contextmanager
def prepare_process() -> Iterator[None]:
    """Configure the allocator and Arrow for a command. Exit with code 0 if standard output is closed during it."""
    from asctool.execution.executor import configure_allocator

    configure_allocator(32)
    _initialize_arrow_without_pandas()
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # Not a failure: a consumer such as `head` closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


@contextmanager
def report_skips(skip_ok: bool) -> Iterator[SkipCallback]:
    """Yield the callback that reports a skipped input. If it was called, exit with `EXIT_SKIPPED` unless `skip_ok`."""
    skip_messages = []

    def report_skip(message: str) -> None:
        skip_messages.append(message)
        print_message(message)

    yield report_skip
    sys.stdout.flush()  # A closed pipe takes precedence over EXIT_SKIPPED.
    if skip_messages and not skip_ok:
        raise typer.Exit(EXIT_SKIPPED)
