"""The `aggregate` stage: pools window rows into clips, a timeline or periods."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from asctool.errors import UsageError
from asctool.files.class_map import ClassMapArgument, read_class_map
from asctool.files.sources import PathLike
from asctool.files.tables.reader import TableLike, open_tables, to_table_list
from asctool.files.weights import read_weights
from asctool.outputs.cache_key import build_receipt_settings, get_input_locations
from asctool.outputs.table_output import Output, TableOutput
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.postprocessing.aggregate.calibration import warn_other_calibrations
from asctool.postprocessing.aggregate.clock import parse_period_seconds, warn_undated_files
from asctool.postprocessing.aggregate.table_tags import match_table_tags
from asctool.postprocessing.aggregate.window_tables import MappedWindows, SavedWindows
from asctool.postprocessing.ensemble.shared_members import warn_shared_members


def aggregate(
    tables: TableLike | Sequence[TableLike],
    *,
    method: str | None = None,
    keep: str | None = None,
    timeline: bool = False,
    smooth_s: float = Aggregation.smooth_s,
    every_s: float | str | None = None,
    site: str | None = None,
    timezone: str | None = None,
    time_pattern: str | None = None,
    calibration_db: float = 0.0,
    weights: PathLike | None = None,
    class_map: ClassMapArgument = None,
    tags: str | Sequence[str] = (),
    top_k: int | None = None,
    min_confidence: float | None = None,
    output: Output = None,
    format: str | None = None,
    prune: bool = False,
    force: bool = False,
) -> pa.Table | None:
    """Pool window rows into clips, a timeline or periods.

    Args:
        tables: Arrow tables, files or directories that together form one table of windows.
        method: `folded`, `mean`, `product` or `vote`. Defaults to each row's `pool` column, or else to `mean`.
        keep: Pass `model` to get separate rows for each model instead of their mean.
        timeline: Return one row per smoothed scene segment.
        smooth_s: A timeline ignores scenes that are shorter than this many seconds.
        every_s: Return one row per period of this length: seconds, or text such as `15min`, `1h` or `1d`.
        site: A regular expression whose first group extracts the site from a file's name or path.
        timezone: The time zone of clock times, such as `Europe/Helsinki` or `+02:00`. Defaults to the table's.
        time_pattern: The `strptime` pattern of the start time in the file names, such as `%d%m%y_%H%M%S`.
        calibration_db: The recorder's dB SPL at 0 dBFS, which is added to the levels that are not yet calibrated.
        weights: A file of member weights that `ensemble` saved.
        class_map: A file or a mapping that merges, renames or drops classes, `coarse`, or a list of these.
        tags: The tags whose columns are written, or the segments of a `timeline`. Defaults to all columns, and scenes.
        top_k: Write this many classes per row, as `label_2`, `confidence_2` and so on.
        min_confidence: Rows with a lower confidence are `uncertain`. Defaults to the model's threshold.
        output: A path or a binary file to write the table to.
        format: The output format, as for `--format`. Defaults to the format of the path's extension.
        prune: Drop the output's results for files that are no longer in the input.
        force: Replace an output that was written by another command or with other settings.

    Returns:
        The pooled rows, or None if there is an `output`.

    Example:
        >>> windows = asctool.predict("feats", "runs", windows=True)
        >>> clips = asctool.aggregate(windows, method="product")
    """
    if keep not in (None, "model"):
        raise UsageError(f"--keep {keep!r} is unknown; the only valid value is `model`")
    aggregation = Aggregation(
        method=method,
        keep_model=keep == "model",
        timeline=timeline,
        smooth_s=smooth_s,
        every_s=None if every_s is None else parse_period_seconds(every_s),
        timezone=timezone,
        time_pattern=time_pattern,
        calibration_db=calibration_db,
        weights=read_weights(weights) if weights else None,
        site=site,
        window_min_confidence=None if every_s is None else min_confidence,
    )
    mapping = read_class_map(class_map)
    sources = to_table_list(tables)
    settings = build_receipt_settings(
        "aggregate",
        {
            "tables": get_input_locations(sources),
            "method": method,
            "timeline": timeline,
            "smooth_s": smooth_s,
            "every_s": aggregation.every_s,
            "site": site,
            "timezone": timezone,
            "calibration_db": calibration_db,
            "weights": aggregation.weights and aggregation.weights.to_receipt(),
            "top_k": top_k,
            "min_confidence": min_confidence,
            "format": format,
            "keep_model": aggregation.keep_model,
            "known_sites": None,
            "window_min_confidence": aggregation.window_min_confidence,
            **({"class_map": mapping.to_receipt()} if mapping else {}),
            **({"tags": [tags] if isinstance(tags, str) else list(tags)} if tags else {}),
            **({"time_pattern": time_pattern} if time_pattern else {}),
        },
    )
    with TableOutput(output, settings, force, prune) as destination:
        readers = open_tables(sources)
        windows = SavedWindows(readers)
        if tags:
            aggregation = replace(aggregation, tags=match_table_tags(windows, tags))
        pooled = aggregation.apply(MappedWindows(windows, mapping) if mapping else windows)
        if weights:
            warn_shared_members(readers)
        warn_other_calibrations(pooled, calibration_db)
        return destination.write(warn_undated_files([pooled]) if timezone or time_pattern or every_s else [pooled])
