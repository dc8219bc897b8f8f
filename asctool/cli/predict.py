"""The `asctool predict` command."""

from typing import Annotated

from asctool.cli.program import options
from asctool.cli.program.console import report_skips


def run_predict(
    paths: Annotated[
        list[str] | None,
        options.define_argument(
            "PATH...", "Audio files, directories, a store, or - for a WAV stream on standard input."
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        options.define_option(
            "-m",
            "--model",
            metavar="MODEL",
            help="A model file or directory, builtin (default), places-research or tut2016. Repeatable.",
        ),
    ] = None,
    output: options.OutputTable = None,
    format: options.Format = None,
    windows: Annotated[
        bool, options.define_option("--windows", help="Write one row per window, model and variant.")
    ] = False,
    timeline: options.Timeline = False,
    smooth: options.Smooth = 10.0,
    timezone: options.Timezone = None,
    time_pattern: options.TimePattern = None,
    held_out: Annotated[
        bool, options.define_option("--held-out", help="Score each fold's test clips with that fold's models.")
    ] = False,
    weights: options.Weights = None,
    class_map: options.ClassMap = None,
    tagger: Annotated[
        str | None,
        options.define_option(
            "--tagger", metavar="NAME", help="Add the sounds that are present: builtin, yamnet, or a model with tags."
        ),
    ] = None,
    tag: options.Tags = None,
    relative_to: Annotated[
        str | None,
        options.define_option("--relative-to", metavar="DIR", help="Write file paths relative to this directory."),
    ] = None,
    channel: options.Channel = None,
    top_k: options.TopK = None,
    min_confidence: options.MinConfidence = None,
    files_from: options.FilesFrom = None,
    device: options.Device = "cpu",
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    shard: options.Shard = None,
    skip_ok: options.SkipOk = False,
    prune: options.Prune = False,
    force: options.Force = False,
) -> None:
    """Predict the acoustic scene of each audio file.

    \b
    Example:
      asctool predict recordings/ -m model/ -o scenes.parquet
    """
    with report_skips(skip_ok) as on_skip:
        from asctool.stages.predict import predict

        predict(
            options.collect_input_paths(paths, files_from),
            model or (),
            windows=windows,
            timeline=timeline,
            smooth_s=smooth,
            timezone=timezone,
            time_pattern=time_pattern,
            held_out=held_out,
            weights=weights,
            class_map=class_map,
            tagger=tagger,
            tags=tag or (),
            relative_to=relative_to,
            channel=channel,
            top_k=top_k,
            min_confidence=min_confidence,
            device=device,
            jobs=jobs,
            cluster=cluster,
            shard=shard,
            output=options.resolve_output(output),
            format=format,
            prune=prune,
            force=force,
            on_skip=on_skip,
        )
