"""Definitions and parsers of the options that several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from asctool.errors import UsageError


def define_option(*names: str, help: str, metavar: str | None = None) -> Any:
    """Return the Typer annotation of an option with the flags `names`. A boolean flag has no `metavar`."""
    return typer.Option(*names, help=help, metavar=metavar)


def define_argument(metavar: str, help: str) -> Any:
    """Return the Typer annotation of a positional argument."""
    return typer.Argument(metavar=metavar, help=help, show_default=False)


OutputDirectory = Annotated[str, define_option("-o", "--output", metavar="DIR", help="The output directory.")]
OutputTable = Annotated[
    str | None,
    define_option(
        "-o", "--output", metavar="FILE", help="A .parquet, .tsv, .csv or .jsonl file. Default: standard output."
    ),
]
Format = Annotated[
    str | None,
    define_option(
        "--format",
        metavar="NAME",
        help="Output format: table, tsv, csv, jsonl, parquet, audacity, raven, vtt, dcase or dcase2017.",
    ),
]
Force = Annotated[bool, define_option("--force", help="Overwrite the existing output instead of resuming it.")]
Excerpts = Annotated[
    int,
    define_option("--excerpts", metavar="N", help="Maximum number of audio excerpts in the report. 0 omits all audio."),
]
IncludeSpeech = Annotated[
    bool, define_option("--include-speech", help="Do not withhold the report's excerpts that may contain speech.")
]
Prune = Annotated[
    bool, define_option("--prune", help="Remove the results of input files that no longer exist or have other audio.")
]
Jobs = Annotated[
    int | None, define_option("--jobs", "-j", metavar="N", help="Number of parallel tasks. Default: one per core.")
]
Cluster = Annotated[
    str | None, define_option("--cluster", metavar="ADDRESS", help="Run the tasks on this Dask scheduler.")
]
Shard = Annotated[
    str | None, define_option("--shard", metavar="I/N", help="Process only shard I of N, in a job array.")
]
SkipOk = Annotated[bool, define_option("--skip-ok", help="Exit with code 0 instead of 3 if inputs were skipped.")]
FilesFrom = Annotated[
    str | None,
    define_option(
        "--files-from", metavar="LIST", help="A file of additional paths, one per line, or - for standard input."
    ),
]
Channel = Annotated[
    int | None, define_option("--channel", metavar="N", help="Use only this audio channel. The first is 1.")
]
Device = Annotated[str, define_option("--device", metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
LABELS_OPTION = define_option(
    "--labels",
    metavar="PATH",
    help="A label file or dataset directory. Repeatable: later labels override earlier ones.",
)
Labels = Annotated[list[str] | None, LABELS_OPTION]
LabelColumn = Annotated[
    str | None, define_option("--label-column", metavar="NAME", help="The label file's column that contains the class.")
]
Columns = Annotated[
    list[str] | None,
    define_option(
        "--columns",
        metavar="ROLE=COLUMN,...",
        help="The label file's columns, by header or position, as in file=1,label=Habitat. Roles: file, label, start, "
        "end, duration, fold, recording, present, ignore. Repeatable.",
    ),
]
GroupBy = Annotated[
    str | None,
    define_option(
        "--group-by",
        metavar="REGEX",
        help="A pattern that extracts the recording ID from a clip's name, or a label column.",
    ),
]
LabelRegex = Annotated[
    str | None,
    define_option("--label-regex", metavar="REGEX", help="A pattern that extracts the class from a clip's name."),
]
Weights = Annotated[
    str | None, define_option("--weights", metavar="FILE", help="Apply weights from `ensemble --save-weights`.")
]
ClassMap = Annotated[
    list[str] | None,
    define_option(
        "--class-map",
        metavar="FILE",
        help="Two columns that merge, rename or drop classes, or coarse (indoor, outdoor, transport). Repeatable.",
    ),
]
TopK = Annotated[
    int | None,
    define_option("--top-k", metavar="K", help="Report the K most probable classes: adds label_2, confidence_2, ..."),
]
MinConfidence = Annotated[
    float | None,
    define_option(
        "--min-confidence",
        metavar="P",
        help="Mark rows with a lower confidence as `uncertain`. Default: the model's threshold.",
    ),
]
Timeline = Annotated[bool, define_option("--timeline", help="Merge windows into scene segments, one per row.")]
Tags = Annotated[
    list[str] | None,
    define_option(
        "--tag", metavar="NAME", help="Write this tag's score column or, with --timeline, its segments. Repeatable."
    ),
]
Smooth = Annotated[
    float,
    define_option("--smooth", metavar="SECONDS", help="With --timeline, merge shorter scenes into their neighbours."),
]
Timezone = Annotated[
    str | None,
    define_option(
        "--timezone", metavar="ZONE", help="The time zone of clock times, such as Europe/Helsinki, UTC or +02:00."
    ),
]
TimePattern = Annotated[
    str | None,
    define_option(
        "--time-pattern",
        metavar="PATTERN",
        help="The start time in file names, in strptime syntax, such as %d%m%y_%H%M%S.",
    ),
]
Site = Annotated[
    str | None,
    define_option("--site", metavar="REGEX", help="A pattern that extracts the site from a file's name or path."),
]
Calibration = Annotated[
    float,
    define_option(
        "--calibration", metavar="DB", help="The recorder's dB SPL at 0 dBFS, for levels that are not yet calibrated."
    ),
]
Json = Annotated[bool, define_option("--json", help="Print JSON.")]
Partial = Annotated[
    bool, define_option("--partial", help="Score the available clips if some are missing, and report the coverage.")
]
AllowLeaks = Annotated[
    bool, define_option("--allow-leaks", help="Score clips that share a recording with the system's training data.")
]
AllowSeen = Annotated[
    bool, define_option("--allow-seen", help="Score clips that are marked `seen`, such as training clips.")
]


def resolve_output(output: str | None) -> str | IO[bytes]:
    """Return the path passed to `-o`, or binary standard output if `output` is None or `-`."""
    return sys.stdout.buffer if output in (None, "-") else str(output)


def collect_input_paths(paths: list[str] | None, files_from: str | None) -> list[str]:
    """Return `paths`, followed by the paths listed in the file `files_from`."""
    from asctool.files.tables.text import read_file_list

    return [*(paths or []), *(read_file_list(Path(files_from)) if files_from else [])]


def parse_number_list[Number: (int, float)](
    option_name: str, text: str | None, number_type: Callable[[str], Number]
) -> list[Number]:
    """Parse the comma-separated numbers in `text`. Return an empty list if `text` is None."""
    try:
        return [number_type(item) for item in text.split(",")] if text is not None else []
    except ValueError:
        raise UsageError(
            f"{option_name} {text!r} is not a list of numbers; separate them with commas, as in 3,11,19"
        ) from None
