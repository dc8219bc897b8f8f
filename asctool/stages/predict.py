"""The `predict` stage: applies models to audio or to a feature store, and returns a prediction table."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from asctool.errors import AsctoolError, InvalidInputError, SkipCallback, UsageError, format_truncated_list, logger
from asctool.execution.executor import Executor, map_in_parallel
from asctool.execution.job_array import JobPartition
from asctool.features.downmix import LEGACY_DOWNMIX, DownmixRule
from asctool.files.audio.decoding import build_stretches, validate_audio_format, validate_channel
from asctool.files.audio.filename_times import parse_filename_time
from asctool.files.audio.metadata import FileMetadata
from asctool.files.audio.start_times import read_start_time
from asctool.files.audio.time_patterns import validate_time_pattern
from asctool.files.class_map import ClassMap, ClassMapArgument, read_class_map
from asctool.files.model import BUILTIN_MODEL_PATH
from asctool.files.run_metadata import read_resumed_file_settings
from asctool.files.sources import AUDIO_EXTENSIONS, PathLike, Source, find_sources, to_path_list
from asctool.files.store.index import is_store, open_store
from asctool.files.tables.levels import format_level_columns
from asctool.files.tables.tags import TAGS_COLUMN
from asctool.files.tables.writer import apply_output_options
from asctool.files.weights import Weights, read_weights
from asctool.inference.model_set import ModelSet
from asctool.inference.pipeline import AudioInput, compute_features, predict_batch
from asctool.inference.predictor import Predictor, batch_file_rows, warn_low_bandwidth_files
from asctool.inference.summary import PredictionSummary
from asctool.inference.tagging.loading import find_free_tagger, load_tagger
from asctool.inference.window_rows import FileRows, concatenate_rows
from asctool.outputs.cache_key import build_receipt_settings
from asctool.outputs.table_output import Output, TableOutput
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.postprocessing.aggregate.clock import warn_undated_files
from asctool.postprocessing.aggregate.window_tables import WindowsInMemory
from asctool.postprocessing.class_mapping import map_table
from asctool.pretrained import BUILTIN_MODEL
from asctool.text_layout import measure_width

_FLUSH_INTERVAL_S = 0.5

ModelPaths = PathLike | Sequence[PathLike]


def predict(
    paths: PathLike | Iterable[PathLike],
    models: ModelPaths = (),
    *,
    windows: bool = False,
    timeline: bool = False,
    smooth_s: float = Aggregation.smooth_s,
    timezone: str | None = None,
    time_pattern: str | None = None,
    held_out: bool = False,
    weights: PathLike | None = None,
    class_map: ClassMapArgument = None,
    tagger: PathLike | None = None,
    tags: str | Sequence[str] = (),
    relative_to: PathLike | None = None,
    channel: int | None = None,
    top_k: int | None = None,
    min_confidence: float | None = None,
    device: str = "cpu",
    jobs: int | None = None,
    cluster: str | None = None,
    shard: str | None = None,
    output: Output = None,
    format: str | None = None,
    prune: bool = False,
    force: bool = False,
    on_skip: SkipCallback = logger.warning,
) -> pa.Table | None:
    """Predict the scene of each clip. If `output` is a path, a rerun processes only new and changed files.

    Args:
        paths: Audio files and directories, `-` for a WAV stream, or stores.
        models: Model files or directories. The default is the built-in model.
        windows: Whether to return one row per window, model and variant.
        timeline: Whether to return one row per smoothed scene segment.
        smooth_s: The duration in seconds below which a timeline ignores a scene.
        timezone: The time zone of start times, such as `Europe/Helsinki` or `+02:00`.
        time_pattern: The start time in file names, in the syntax of `strptime`, such as `%d%m%y_%H%M%S`.
        held_out: Whether to predict each fold's test clips with only that fold's models.
        weights: A file of member weights that `ensemble` saved.
        class_map: A file or a mapping that merges, renames or drops classes, `coarse`, or a list of these.
        tagger: `builtin`, `yamnet`, or a model with the output `tags`. Adds the sounds that are present to each row.
        tags: The tags that get a score column, or the segments of a `timeline`. The default `tagger` is `builtin`.
        relative_to: The directory that the paths in the `file` column are relative to.
        channel: The only audio channel to use, counting from 1.
        device: `cpu`, `auto`, `cuda` or `cuda:N`.
        jobs: The number of parallel tasks. The default is one per CPU core.
        cluster: The address of a Dask scheduler to run the tasks on.
        shard: `I/N` processes only partition I of N, for job arrays.
        top_k: The number of classes to report per row. Adds the columns `label_2`, `confidence_2` and so on.
        min_confidence: Rows with a lower confidence are `uncertain`. The default is the model's threshold.
        output: A path or a binary file to write the table to.
        format: The format of `output`, as for `--format`. The default is determined by the file extension.
        prune: Whether to drop the results of files that no longer exist, or that now contain other audio.
        force: Whether to replace an existing output, even if it has other settings or another origin.
        on_skip: Called with a message for each input that is skipped, entirely or partly.

    Returns:
        A table with one row per clip, window or segment, or None if `output` is set.

    Example:
        >>> clips = asctool.predict("data/audio", top_k=2)
    """
    inputs = to_path_list(paths)
    partition = JobPartition.parse(shard) if shard else None
    executor = Executor(jobs, cluster)
    stores = [open_store(path) for path in inputs if is_store(path)]
    if stores and (len(stores) < len(inputs) or channel or time_pattern):
        raise UsageError(
            "a store cannot be combined with audio files, --channel or --time-pattern; "
            "run predict separately, or pass the option to extract"
        )
    validate_time_pattern(time_pattern)
    validate_channel(channel)
    sources = [] if stores else find_sources(inputs, AUDIO_EXTENSIONS, on_skip, relative_to)
    aggregation = _build_aggregation(windows, timeline, smooth_s, timezone, weights)
    model_set = _load_model_set(models, device, aggregation.weights, on_cluster=cluster is not None)
    model_set = _add_tagger(model_set, tagger, tags, device, on_cluster=cluster is not None)
    aggregation = _select_tags(aggregation, model_set, tags)
    shows_top_tags = not model_set.tagger and _is_terminal_table(output, format)
    if shows_top_tags:
        model_set = replace(model_set, tagger=find_free_tagger(model_set.handles, model_set.models))
    mapping = _read_model_class_map(class_map, model_set)
    for store in stores:
        model_set.validate_store_compatibility(store)
    is_partition_file = False
    if partition and isinstance(output, str | os.PathLike) and not Path(output).suffix:
        is_partition_file = True
        output = Path(output) / f"{partition.name}.{format or 'parquet'}"
    downmix = _choose_downmix(model_set, None if force else output)
    settings = build_receipt_settings(
        "predict",
        {
            "models": model_set.digests,
            "windows": windows,
            "timeline": timeline,
            "smooth_s": smooth_s,
            "timezone": timezone,
            "held_out": held_out,
            "weights": aggregation.weights and aggregation.weights.to_receipt(),
            "channel": channel,
            "top_k": top_k,
            "min_confidence": min_confidence,
            "shard": partition and partition.name,
            "format": format,
            "stores": [str(store.path.resolve()) for store in stores],
            **({"class_map": mapping.to_receipt()} if mapping else {}),
            **({"tagger": model_set.tagger.compute_digest()} if model_set.tagger else {}),
            **({"tags": aggregation.tags} if tags else {}),
            **({"time_pattern": time_pattern} if time_pattern else {}),
            **({"downmix": downmix} if not stores and downmix != LEGACY_DOWNMIX else {}),
        },
    )
    # The chunks of a stream are processed and written one at a time, because a task queue would delay their rows.
    stream_names = {source.name for source in sources if source.is_stream}
    predictor = Predictor(model_set, held_out, partition, Executor(1) if stream_names else executor)

    with TableOutput(output, settings, force, prune, is_partition_file) as destination:
        journal, retained_sources = (None, []) if stores else destination.resume(sources, on_skip)
        has_start_times = (
            any(_has_start_time(source, time_pattern) for source in sources)
            or any(entry.start_time for store in stores for entry in store.entries)
            or bool(journal and retained_sources and any(entry.metadata.start_time for entry in journal.list_entries()))
        )

        # Every step is a generator, so rows are written as soon as they are computed.
        if stores:
            files = predictor.predict_stores(stores, relative_to)
        else:
            decode_options = model_set.get_decode_options(channel, downmix)
            files = predictor.predict_files(sources, retained_sources, decode_options, time_pattern, on_skip, journal)
        files = warn_low_bandwidth_files(files, model_set)
        live_timeline_names = stream_names if timeline else set()
        batches = batch_file_rows(
            files,
            can_split=lambda name: windows or name in live_timeline_names,
            interval_s=0 if stream_names else _FLUSH_INTERVAL_S,
        )
        tables: Iterator[pa.Table] = (
            model_set.build_window_table(batch, held_out, has_start_times) for batch in batches
        )
        if mapping:
            tables = (map_table(table, mapping) for table in tables)
        if channel:
            tables = (_fill_channel(table, channel) for table in tables)
        # A partition without results must still write its table, unless unreadable files would erase an earlier one.
        if not partition or (force and not held_out and any(partition.contains(source.name) for source in sources)):
            tables = _reject_empty_tables(tables, inputs)
        tables = (
            map(aggregation.convert_time_zone, tables)
            if windows
            else _aggregate_tables(tables, aggregation, live_timeline_names)
        )
        if shows_top_tags and model_set.tagger:
            tables = (table.drop_columns(TAGS_COLUMN) for table in tables)
        if timezone:
            tables = warn_undated_files(tables)

        # The summary is printed only on a terminal, so that the log of a script contains only warnings and errors.
        is_interactive = any(stream and stream.isatty() for stream in (sys.stdout, sys.stderr))
        summary = PredictionSummary()
        if is_interactive:
            tables = summary.count_rows(apply_output_options(table, None, min_confidence) for table in tables)
        names = [
            *(source.name for source in (*sources, *retained_sources)),
            *(file for store in stores for file in store.files),
        ]
        result = destination.write(tables, max(map(measure_width, names), default=0))
    if is_interactive:
        logger.info(summary.format_line("window" if windows else "segment" if timeline else "clip"))
    return result


def predict_array(
    samples: ArrayLike,
    sample_rate: int,
    models: ModelPaths = (),
    *,
    windows: bool = False,
    timeline: bool = False,
    smooth_s: float = Aggregation.smooth_s,
    weights: PathLike | None = None,
    class_map: ClassMapArgument = None,
    tagger: PathLike | None = None,
    tags: str | Sequence[str] = (),
    device: str = "cpu",
) -> pa.Table:
    """Predict the scene of audio in memory. The result equals that of `predict` on a file with the same samples.

    Args:
        samples: An array of shape (samples,) or (samples, channels), of floats with full scale at 1 or signed integers.
        sample_rate: The sample rate in Hz.
        models: Model files or directories. The default is the built-in model.
        windows: Whether to return one row per window, model and variant.
        timeline: Whether to return one row per smoothed scene segment.
        smooth_s: The duration in seconds below which a timeline ignores a scene.
        weights: A file of member weights that `ensemble` saved.
        class_map: A file or a mapping that merges, renames or drops classes, `coarse`, or a list of these.
        tagger: `builtin`, `yamnet`, or a model with the output `tags`. Adds the sounds that are present to each row.
        tags: The tags that get a score column, or the segments of a `timeline`. The default `tagger` is `builtin`.
        device: `cpu`, `auto`, `cuda` or `cuda:N`.

    Returns:
        A table with one row, or one row per window or segment. The value of the `file` column is `array`.

    Example:
        >>> import soundfile
        >>> samples, rate = soundfile.read("clip.wav")
        >>> label = asctool.predict_array(samples, rate)["label"][0].as_py()
    """
    aggregation = _build_aggregation(windows, timeline, smooth_s, None, weights)
    model_set = _load_model_set(models, device, aggregation.weights)
    model_set = _add_tagger(model_set, tagger, tags, device)
    aggregation = _select_tags(aggregation, model_set, tags)
    mapping = _read_model_class_map(class_map, model_set)
    decode_options = model_set.get_decode_options(None, model_set.downmix)
    array = np.asarray(samples)
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind not in "fi":
        raise AsctoolError(
            f"the array is {array.dtype} of shape {array.shape}; "
            "pass floats or signed integers of shape (samples,) or (samples, channels)"
        )
    full_scale = 2.0 ** (8 * array.itemsize - 1) if array.dtype.kind == "i" else 1.0
    waveform = np.divide(array.reshape(len(array), -1), full_scale, dtype=np.float32)
    try:
        validate_audio_format(sample_rate, waveform.shape[1])
        inputs = [
            AudioInput(stretch, decode_options, dict(enumerate(model_set.handles)), model_set.tagger)
            for stretch in build_stretches([waveform], sample_rate, decode_options)
        ]
        # Each stretch is its own batch, so that a long array uses every core.
        results = map_in_parallel(
            lambda audio: predict_batch(compute_features([audio]), model_set.row_dtype)[0], inputs
        )
        rows = concatenate_rows(results, model_set.row_dtype)
    except InvalidInputError as error:
        raise AsctoolError(f"the array (samples x channels) {error}") from None
    table = model_set.build_window_table(
        [FileRows("array", FileMetadata(), rows)], held_out=False, with_start_time=False
    )
    table = map_table(table, mapping) if mapping else table
    return format_level_columns(table) if windows else aggregation.apply(WindowsInMemory(table))


def _build_aggregation(
    windows: bool, timeline: bool, smooth_s: float, timezone: str | None, weights: PathLike | None
) -> Aggregation:
    if windows and (timeline or weights):
        raise UsageError("--windows writes unpooled rows; pass --timeline or --weights to `aggregate` instead")
    return Aggregation(
        timeline=timeline, smooth_s=smooth_s, timezone=timezone, weights=read_weights(weights) if weights else None
    )


def _load_model_set(models: ModelPaths, device: str, weights: Weights | None, on_cluster: bool = False) -> ModelSet:
    """Load `models` or the built-in model, without those whose weight in `weights` is 0."""
    model_set = ModelSet.load(to_path_list(models) or [BUILTIN_MODEL_PATH], device, on_cluster)
    return model_set.select_weighted(weights) if weights else model_set


def _add_tagger(
    model_set: ModelSet, tagger: PathLike | None, tags: str | Sequence[str], device: str, on_cluster: bool = False
) -> ModelSet:
    """Return `model_set` with `tagger`, or with the built-in tagger if only `tags` is set."""
    if not tagger and not tags:
        return model_set
    return replace(model_set, tagger=load_tagger(tagger or BUILTIN_MODEL, tags, device, on_cluster))


def _select_tags(aggregation: Aggregation, model_set: ModelSet, tags: str | Sequence[str]) -> Aggregation:
    """Return `aggregation` with the requested `tags`, as the tagger spells them."""
    return replace(aggregation, tags=model_set.tagger.column_tags) if tags and model_set.tagger else aggregation


def _is_terminal_table(output: Output, requested_format: str | None) -> bool:
    is_terminal = output is not None and not isinstance(output, str | os.PathLike) and output.isatty()
    return is_terminal and requested_format in (None, "table")


def _read_model_class_map(class_map: ClassMapArgument, model_set: ModelSet) -> ClassMap | None:
    if mapping := read_class_map(class_map):
        mapping.validate_classes(model_set.classes, "the model")
    return mapping


def _aggregate_tables(
    tables: Iterator[pa.Table], aggregation: Aggregation, live_timeline_names: Collection[str]
) -> Iterator[pa.Table]:
    """Pool each table. A stream in `live_timeline_names` has one table per stretch, which are pooled incrementally."""
    for name, file_tables in groupby(tables, lambda table: table["file"][0].as_py() if len(table) else None):
        if name in live_timeline_names:
            yield from aggregation.iter_live_timeline(file_tables)
        else:
            yield from map(aggregation.apply, map(WindowsInMemory, file_tables))


def _choose_downmix(model_set: ModelSet, output: Output) -> DownmixRule:
    """Return the rule of `output` if this run extends it, and otherwise that of the models."""
    if isinstance(output, str | os.PathLike) and (settings := read_resumed_file_settings(Path(output))):
        return model_set.downmix if "downmix" in settings else LEGACY_DOWNMIX
    return model_set.downmix


def _fill_channel(windows: pa.Table, channel: int) -> pa.Table:
    """Write `channel` in the rows that lack one, which were resumed from a journal of an earlier release."""
    return windows.set_column(windows.column_names.index("channel"), "channel", windows["channel"].fill_null(channel))


def _reject_empty_tables(tables: Iterator[pa.Table], inputs: list[str]) -> Iterator[pa.Table]:
    for table in tables:
        if not len(table):
            raise AsctoolError(f"{format_truncated_list(inputs)}: no file could be processed")
        yield table


def _has_start_time(source: Source, time_pattern: str | None) -> bool:
    try:
        return bool(parse_filename_time(source.name, time_pattern) or read_start_time(source))
    except OSError:
        return False  # The error is reported when the file is processed.
