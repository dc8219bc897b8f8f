"""The `asctool demo` command."""

import shlex
from contextlib import chdir
from pathlib import Path
from typing import Annotated

import typer

from asctool.cli.program import options
from asctool.cli.program.console import print_message

_DEMO_COMMANDS = """
extract data/ -o feats/ --view mono --view ms
augment feats/ --mwfd 3 --layout stack -o mwfd/
train feats/ --view ms --labels data/ --cv --recipe instant -o models/ms/
train mwfd/ --view mono --labels data/ --cv --recipe compact --epochs 3 -o models/mono/
predict feats/ -m models/ms/ --held-out -o ms.parquet
predict data/ -m models/mono/ --held-out --windows -o windows.parquet
aggregate windows.parquet -o mono.parquet
ensemble mono.parquet ms.parquet -o ensemble.parquet
evaluate ensemble.parquet --labels data/ --report report.html --excerpts {excerpts}
"""


def run_demo(
    context: typer.Context,
    directory: Annotated[
        str, options.define_argument("[DIR]", "The working directory. Default: asctool-demo.")
    ] = "asctool-demo",
    excerpts: options.Excerpts = 20,
    force: options.Force = False,
) -> None:
    """Run all seven stages on a small synthetic dataset.

    The report contains audio excerpts of the misclassified clips.

    \b
    Example:
      asctool demo /tmp/scenes
    """
    from asctool.outputs.locking import lock_output_directory
    from asctool.reports.pages.excerpt_options import ExcerptOptions
    from asctool.stages.demo import write_dataset

    ExcerptOptions(excerpts, include_speech=False)  # rejects an invalid count before any work
    with lock_output_directory(Path(directory), {"command": "demo"}, force, ()) as output_directory:
        write_dataset(output_directory / "data", force)
    print(f"$ cd {shlex.quote(directory)}", flush=True)
    with chdir(directory):
        for line in _DEMO_COMMANDS.format(excerpts=excerpts).strip().split("\n"):
            print(f"\n$ asctool {line}", flush=True)
            arguments = shlex.split(line) + (["--force"] if force else [])
            if exit_code := context.find_root().command.main(arguments, prog_name="asctool", standalone_mode=False):
                raise typer.Exit(exit_code)
    print_message(f"Wrote the report to {Path(directory, 'report.html')}.")
