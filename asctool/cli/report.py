"""The `asctool report` command."""

from typing import Annotated

from asctool.cli.program import options


def run_report(
    tables: Annotated[
        list[str], options.define_argument("TABLE...", "A prediction table, its shards, or - for standard input.")
    ],
    output: Annotated[str, options.define_option("-o", "--output", metavar="FILE.html", help="The output file.")],
    review: Annotated[
        bool,
        options.define_option(
            "--review", help="Add a form for listening to rows and correcting labels. Its audio may contain speech."
        ),
    ] = False,
    site: options.Site = None,
    timezone: options.Timezone = None,
    time_pattern: options.TimePattern = None,
    calibration: options.Calibration = 0.0,
    lden_periods: Annotated[
        str,
        options.define_option(
            "--lden-periods", metavar="D,E,N", help="The local hours at which the day, evening and night of Lden start."
        ),
    ] = "7,19,23",
    excerpts: options.Excerpts = 300,
    include_speech: options.IncludeSpeech = False,
    audio: Annotated[
        str | None,
        options.define_option(
            "--audio", metavar="DIR", help="The directory of the audio files, if they are not at the table's paths."
        ),
    ] = None,
    force: options.Force = False,
) -> None:
    """Write an HTML report with audio excerpts, or a review.

    \b
    Example:
      asctool predict card/ --windows | asctool report - -o report.html
      asctool report scenes.csv --review -o review.html
    """
    from asctool.stages.report import report

    report(
        tables,
        output,
        review=review,
        site=site,
        timezone=timezone,
        time_pattern=time_pattern,
        calibration_db=calibration,
        lden_periods=lden_periods,
        excerpts=excerpts,
        include_speech=include_speech,
        audio=audio,
        force=force,
    )
