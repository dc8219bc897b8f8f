"""The Typer application: its commands and global options."""

from importlib import import_module
from typing import Annotated

import typer

from asctool import __version__
from asctool.cli.program.console import prepare_process
from asctool.cli.program.parsing import StrictCommand

_COMMAND_NAMES = (
    *("extract", "augment", "train", "predict", "aggregate", "ensemble", "evaluate"),
    *("report", "search", "info", "plot", "export", "demo"),
)


def build_app(command_name: str | None = None) -> typer.Typer:
    """Build the application from the function `run_<name>` of each module `asctool.cli.<name>`.

    If `command_name` is a known command, only that one is registered, which shortens start-up. The exception is `demo`,
    which invokes the other commands.
    """
    app = typer.Typer(
        name="asctool",
        callback=_define_global_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    is_single_command = command_name in _COMMAND_NAMES and command_name != "demo"
    for name in [command_name] if is_single_command else _COMMAND_NAMES:
        function = getattr(import_module(f"asctool.cli.{name}"), f"run_{name}")
        app.command(name, cls=StrictCommand)(prepare_process()(function))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"asctool {__version__}")
        raise typer.Exit


def _define_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Acoustic scene classification: predict the environment in which audio was recorded.

    \b
    Example:
      asctool predict recordings/
    """
