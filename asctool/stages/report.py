"""The `report` stage: render a table as a self-contained HTML page."""

import os
from collections.abc import Sequence
from pathlib import Path

from asctool.errors import AsctoolError
from asctool.files.extensions import require_html_extension
from asctool.files.sources import PathLike
from asctool.files.tables.reader import TableLike, open_tables, to_table_list
from asctool.outputs.cache_key import UNNAMED_INPUT, build_receipt_settings, get_input_locations
from asctool.outputs.locking import OutputFile
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.reports.pages.excerpt_options import ExcerptOptions
from asctool.reports.pages.lden import DayPeriods
from asctool.reports.pages.report import ReportOptions, render_report


def report(
    tables: TableLike | Sequence[TableLike],
    output: PathLike,
    *,
    review: bool = False,
    site: str | None = None,
    timezone: str | None = None,
    time_pattern: str | None = None,
    calibration_db: float = 0.0,
    lden_periods: str = "7,19,23",
    excerpts: int = 300,
    include_speech: bool = False,
    audio: PathLike | None = None,
    force: bool = False,
) -> None:
    """Write an HTML report with each site's scenes and sound levels. No labels are required.

    A table without clock times gets a summary of its classes and tags instead.

    Args:
        tables: A table of windows, clips, segments or periods, or its shards: Arrow tables, files or directories.
        output: The path of the HTML file.
        review: Add a form for listening to the rows, or to the results of `search`, and for correcting their labels.
            The page's audio is not screened for speech.
        site: A regular expression whose first group extracts the site from a file's name or path.
        timezone: The time zone of clock times, such as `Europe/Helsinki` or `+02:00`.
        time_pattern: The `strptime` pattern of the start time in the file names, such as `%d%m%y_%H%M%S`.
        calibration_db: The recorder's dB SPL at 0 dBFS, which is added to the levels that are not yet calibrated.
        lden_periods: The local hours at which the day, the evening and the night of Lden start.
        excerpts: The maximum number of audio excerpts. 0 omits all audio and spectrograms.
        include_speech: Do not withhold the excerpts in which the built-in tagger finds speech.
        audio: The directory of the audio files, if they are not at the table's paths.
        force: Overwrite `output` even if it is not an earlier report of the same tables.

    Example:
        >>> asctool.report(asctool.predict("data/audio"), "review.html", review=True, excerpts=10)
    """
    require_html_extension("-o", output)
    excerpt_options = ExcerptOptions(excerpts, include_speech or review)
    if audio is not None and not os.path.isdir(audio):
        raise AsctoolError(f"{audio}: no such directory; pass the directory that contains the audio files to --audio")
    aggregation = Aggregation(timezone=timezone, time_pattern=time_pattern, calibration_db=calibration_db, site=site)
    day_periods = DayPeriods.parse(lden_periods)
    sources = to_table_list(tables)
    locations = get_input_locations(sources)
    search_directories = ["", *(os.path.dirname(location) for location in locations if location != UNNAMED_INPUT)]
    audio_directory = os.fspath(audio) if audio else None
    options = ReportOptions(aggregation, day_periods, excerpt_options, review, audio_directory, search_directories)
    # The receipt omits the options: a report can be rebuilt from its tables, so it is safe to overwrite.
    with OutputFile(Path(output), build_receipt_settings("report", {"tables": locations}), force) as output_file:
        page = render_report(open_tables(sources, allow_matches=True), options)
        with output_file.write_atomically() as path:
            path.write_text(page, encoding="utf-8", errors="backslashreplace")
