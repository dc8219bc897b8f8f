"""The `asctool aggregate` command."""

from typing import Annotated

from asctool.cli.program import options
from asctool.settings import POOL_METHODS


def run_aggregate(
    tables: Annotated[
        list[str], options.define_argument("TABLE...", "A table of window rows, its shards, or - for standard input.")
    ],
    output: options.OutputTable = None,
    format: options.Format = None,
    method: Annotated[
        str | None,
        options.define_option(
            "--method", metavar="NAME", help=f"Pooling method: {', '.join(POOL_METHODS)}. Default: the `pool` column."
        ),
    ] = None,
    keep: Annotated[
        str | None,
        options.define_option(
            "--keep", metavar="model", help="Write separate rows for each model instead of pooling them."
        ),
    ] = None,
    every: Annotated[
        str | None,
        options.define_option(
            "--every", metavar="LENGTH", help="Write one row per period of this length: seconds, or 15min, 1h, 1d, ..."
        ),
    ] = None,
    site: options.Site = None,
    timeline: options.Timeline = False,
    smooth: options.Smooth = 10.0,
    timezone: options.Timezone = None,
    time_pattern: options.TimePattern = None,
    calibration: options.Calibration = 0.0,
    weights: options.Weights = None,
    class_map: options.ClassMap = None,
    tag: options.Tags = None,
    top_k: options.TopK = None,
    min_confidence: options.MinConfidence = None,
    prune: options.Prune = False,
    force: options.Force = False,
) -> None:
    """Pool windows into clips, a timeline or periods.

    \b
    Example:
      asctool predict card/ --windows | asctool aggregate - --every 1h
    """
    from asctool.stages.aggregate import aggregate

    aggregate(
        tables,
        method=method,
        keep=keep,
        timeline=timeline,
        smooth_s=smooth,
        every_s=every,
        site=site,
        timezone=timezone,
        time_pattern=time_pattern,
        calibration_db=calibration,
        weights=weights,
        class_map=class_map,
        tags=tag or (),
        top_k=top_k,
        min_confidence=min_confidence,
        output=options.resolve_output(output),
        format=format,
        prune=prune,
        force=force,
    )
