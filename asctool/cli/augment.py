"""The `asctool augment` command."""

from typing import Annotated

from asctool.cli.program import options
from asctool.cli.program.console import report_skips


def run_augment(
    store: Annotated[str, options.define_argument("STORE", "A feature store.")],
    output: options.OutputDirectory,
    mwfd: Annotated[
        str | None,
        options.define_option(
            "--mwfd", metavar="WIDTHS", help="Add frequency deltas of these widths, such as 3,11,19."
        ),
    ] = None,
    layout: Annotated[
        str,
        options.define_option(
            "--layout", metavar="NAME", help="Store the deltas as separate examples (spread) or as channels (stack)."
        ),
    ] = "spread",
    speed: Annotated[
        str | None,
        options.define_option("--speed", metavar="FACTORS", help="Add one copy per speed factor, such as 0.9,1.1."),
    ] = None,
    pitch: Annotated[
        str | None,
        options.define_option("--pitch", metavar="SEMITONES", help="Add one copy per pitch shift, such as -2,2."),
    ] = None,
    noise: Annotated[
        str | None,
        options.define_option(
            "--noise", metavar="DIR", help="Add copies mixed with the noise recordings in DIR, at --snr."
        ),
    ] = None,
    snr: Annotated[
        str,
        options.define_option(
            "--snr", metavar="DB", help="Signal-to-noise ratios for --noise, with one copy per value."
        ),
    ] = "10,20",
    ir: Annotated[
        str | None,
        options.define_option(
            "--ir", metavar="DIR", help="Convolve with the room or microphone impulse responses in DIR."
        ),
    ] = None,
    seed: Annotated[
        int, options.define_option("--seed", metavar="N", help="Random seed for selecting noise and impulse responses.")
    ] = 0,
    jobs: options.Jobs = None,
    skip_ok: options.SkipOk = False,
    force: options.Force = False,
) -> None:
    """Add frequency deltas or augmented copies to a store.

    \b
    Example:
      asctool augment feats/ --mwfd 3,11,19 -o mwfd/
    """
    with report_skips(skip_ok) as on_skip:
        from asctool.stages.augment import augment

        augment(
            store,
            output,
            mwfd=options.parse_number_list("--mwfd", mwfd, int),
            layout=layout,
            speed=options.parse_number_list("--speed", speed, float),
            pitch=options.parse_number_list("--pitch", pitch, float),
            noise=noise,
            snr_db=options.parse_number_list("--snr", snr, float),
            ir=ir,
            seed=seed,
            jobs=jobs,
            force=force,
            on_skip=on_skip,
        )
