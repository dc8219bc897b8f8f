"""The `asctool extract` command."""

from typing import Annotated

from asctool.cli.program import options
from asctool.cli.program.console import report_skips


def run_extract(
    output: options.OutputDirectory,
    paths: Annotated[list[str] | None, options.define_argument("PATH...", "Audio files and directories.")] = None,
    view: Annotated[
        list[str] | None,
        options.define_option(
            "--view", metavar="VIEW", help="mono (default), lr, ms, hpss, hpss-median or bs:21x11. Repeatable."
        ),
    ] = None,
    frontend: Annotated[
        str | None,
        options.define_option(
            "--frontend", metavar="NAME|FILE", help="papers (default), gmm2016, mlp2017 or a JSON file."
        ),
    ] = None,
    precomputed: Annotated[
        bool,
        options.define_option(
            "--precomputed", help="Read .npy or .npz log-mels (frames x bands) that were computed with --frontend."
        ),
    ] = False,
    embedding: Annotated[
        str | None,
        options.define_option(
            "--embedding",
            metavar="MODEL",
            help="Add an embedding view: yamnet, builtin, places-research or a Hugging Face model.",
        ),
    ] = None,
    like: Annotated[
        str | None,
        options.define_option("--like", metavar="PATH", help="Use the feature settings of this model or store."),
    ] = None,
    stretch: Annotated[
        float | None,
        options.define_option(
            "--stretch",
            metavar="SECONDS",
            help="Split long audio into stretches of this duration. Default: the median clip duration.",
        ),
    ] = None,
    channel: options.Channel = None,
    time_pattern: options.TimePattern = None,
    files_from: options.FilesFrom = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    shard: options.Shard = None,
    skip_ok: options.SkipOk = False,
    prune: options.Prune = False,
    force: options.Force = False,
) -> None:
    """Extract features from audio into a store.

    \b
    Example:
      asctool extract data/ -o feats/ --view mono --view ms
    """
    with report_skips(skip_ok) as on_skip:
        from asctool.stages.extract import extract

        extract(
            options.collect_input_paths(paths, files_from),
            output,
            views=view or (),
            frontend=frontend,
            precomputed=precomputed,
            embedding=embedding,
            like=like,
            stretch_s=stretch,
            channel=channel,
            time_pattern=time_pattern,
            device=device,
            jobs=jobs,
            cluster=cluster,
            shard=shard,
            prune=prune,
            force=force,
            on_skip=on_skip,
        )
