"""The `extract` stage: converts audio or precomputed log-mels into a feature store."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from asctool.device import parse_device
from asctool.errors import AsctoolError, InvalidInputError, SkipCallback, UsageError, format_count, logger
from asctool.execution.executor import Executor
from asctool.execution.job_array import JobPartition
from asctool.execution.scheduler import run_file_tasks
from asctool.extraction.store_writer import StoreWriter
from asctool.extraction.tasks import ExtractAudioTask, ExtractPrecomputedTask
from asctool.features.downmix import DEFAULT_DOWNMIX, LEGACY_DOWNMIX
from asctool.features.feature_config import FeatureConfig
from asctool.features.stretch import choose_stretch_duration
from asctool.features.views.embeddings.view import EmbeddingView
from asctool.features.views.registry import get_view, require_known_view
from asctool.files import npz
from asctool.files.atomic import remove_temporary_files
from asctool.files.audio.decoding import DecodeOptions, probe_audio, validate_channel
from asctool.files.audio.time_patterns import validate_time_pattern
from asctool.files.frontends import load_frontend
from asctool.files.model import find_model_files, is_model, read_model
from asctool.files.parts import STORE_PARTITION_PATTERN
from asctool.files.run_metadata import METADATA_DIRECTORY, read_directory_receipt
from asctool.files.sources import (
    ARRAY_EXTENSIONS,
    AUDIO_EXTENSIONS,
    PathLike,
    Source,
    find_sources,
    to_path_list,
)
from asctool.files.store.index import INDEX_FILE_NAME, STORE_PATTERNS, open_store, write_index
from asctool.outputs.cache_key import ReceiptSettings, build_receipt_settings
from asctool.outputs.journal import has_journal, open_journal
from asctool.outputs.locking import lock_output_directory, lock_store_partition
from asctool.outputs.resume_policy import ResumePolicy
from asctool.settings import serialize_settings

_MAX_PROBED_FILE_COUNT = 101


def extract(
    paths: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    views: Sequence[str] = (),
    frontend: PathLike | None = None,
    precomputed: bool = False,
    embedding: str | None = None,
    like: PathLike | None = None,
    stretch_s: float | None = None,
    channel: int | None = None,
    time_pattern: str | None = None,
    device: str = "cpu",
    jobs: int | None = None,
    cluster: str | None = None,
    shard: str | None = None,
    prune: bool = False,
    force: bool = False,
    on_skip: SkipCallback = logger.warning,
) -> pa.Table:
    """Compute the features of audio files and write them to a store. A rerun processes only new and changed files.

    Args:
        paths: Audio files and directories.
        output: The directory of the store.
        views: Any of `mono` (the default), `lr`, `ms`, `hpss`, `hpss-median` and `bs:FRAMESxBANDS`.
        frontend: `papers` (the default), `gmm2016`, `mlp2017` or a JSON file.
        precomputed: Whether `paths` contain NPY or NPZ log-mels (frames x bands), computed with `frontend`.
        embedding: An embedding view to add: `yamnet` or its file, `builtin`, `places-research`, or a Hugging Face
            model or its directory.
        like: A model or store whose feature settings are copied.
        stretch_s: The duration in seconds at which long audio is split. The default is the median clip duration.
        channel: The only audio channel to use, counting from 1.
        time_pattern: The start time in file names, in the syntax of `strptime`, such as `%d%m%y_%H%M%S`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`, for `hpss` and embeddings.
        jobs: The number of parallel tasks. The default is one per CPU core.
        cluster: The address of a Dask scheduler to run the tasks on.
        shard: `I/N` processes only partition I of N, for job arrays.
        prune: Whether to drop the results of files that no longer exist, or that now contain other audio.
        force: Whether to replace an existing output, even if it has other settings or another origin.
        on_skip: Called with a message for each input that is skipped, entirely or partly.

    Returns:
        The index of the store.

    Example:
        >>> index = asctool.extract("data", "feats")
    """
    executor = Executor(jobs, cluster)
    partition = JobPartition.parse(shard) if shard else None
    validate_time_pattern(time_pattern)
    output_directory = Path(output)
    previous_settings = {} if force else _read_previous_settings(output_directory)
    config = _build_feature_config(views, frontend, embedding, like, channel, previous_settings.get("views", ()))
    if precomputed and (embedding or channel or sum(not get_view(name).is_derived for name in config.views) > 1):
        raise UsageError(
            "--precomputed arrays are one view, to which only `bs` views can be added; extract from the audio instead"
        )
    store_directory = output_directory / partition.name if partition else output_directory
    sources = _find_inputs(to_path_list(paths), output_directory, precomputed, on_skip)
    config = _inherit_store_settings(config, previous_settings)
    if not stretch_s and like:
        stretch_s = config.stretch_s
    if not stretch_s and not force and any(store_directory.glob("shard-*.npz")):
        # An existing store keeps its stretch duration, even if new files change the median clip duration.
        stretch_s = read_directory_receipt(store_directory).get("stretch_s")
    try:
        config = replace(config, stretch_s=stretch_s or _estimate_stretch_duration(sources, config, precomputed))
    except ValueError as error:
        raise UsageError(f"--stretch: {error}") from None
    parse_device(device)
    for name in config.views:
        get_view(name).prepare("cpu" if cluster else device)  # On a cluster, only the workers need to have a GPU.
    if "views" not in previous_settings or "networks" in previous_settings:  # An older store keeps its settings.
        config = config.record_networks()
    for notice in config.notices:
        logger.info(notice)
    settings = build_receipt_settings(
        "extract",
        {
            "views": config.views,
            "frontend": serialize_settings(config.frontend),
            "precomputed": precomputed,
            "stretch_s": config.stretch_s,
            "channel": config.channel,
            "shards": None,
            "mwfd": config.mwfd,
            "layout": config.layout,
            "frame_rate": config.frame_rate,
            **({"networks": serialize_settings(config.networks)} if config.networks else {}),
            **({"downmix": config.downmix} if config.downmix != LEGACY_DOWNMIX else {}),
            **({"tail": config.tail} if config.tail != "extend" else {}),
            **({"time_pattern": time_pattern} if time_pattern else {}),
        },
    )
    if partition:
        sources = [source for source in sources if partition.contains(source.name)]
    decode_options = DecodeOptions.from_feature_config(config)
    tasks = [
        ExtractPrecomputedTask(source, config, time_pattern=time_pattern)
        if precomputed
        else ExtractAudioTask(source, decode_options, config, device, time_pattern=time_pattern)
        for source in sources
    ]

    with (
        lock_store_partition(output_directory, partition.name, partition.count, settings, force, STORE_PATTERNS)
        if partition
        else lock_output_directory(output_directory, settings, force, STORE_PATTERNS)
    ) as directory:
        if not force and (directory / INDEX_FILE_NAME).exists() and not has_journal(directory / METADATA_DIRECTORY):
            raise AsctoolError(
                f"{store_directory}: cannot be extended, because its journal is missing; "
                "choose another -o, or replace it with --force"
            )
        policy = ResumePolicy(store_directory, on_skip, prune, protect_results=not force)
        if precomputed:
            policy = replace(policy, validate_input=npz.read_logmel)
        with open_journal(directory / METADATA_DIRECTORY) as journal:
            retained_sources = policy.reconcile(journal, sources)
            remove_temporary_files(directory)
            writer = StoreWriter(directory, journal)
            retained_sources = writer.filter_recoverable(retained_sources)
            entries = writer.write(run_file_tasks(tasks, retained_sources, executor, on_skip, writer.get_records))
            journal.finish(store_directory)
            if not entries and (sources or not partition):
                raise AsctoolError(f"{output}: nothing was written, because no file could be read")
            index = write_index(directory, config, "features" if precomputed else "audio", entries)
    clip_count = len({entry.file for entry in entries})
    logger.info(f"{store_directory}: {format_count(clip_count, 'clip')}, {', '.join(config.views)}")
    return index


def _find_inputs(paths: list[str], output_directory: Path, precomputed: bool, on_skip: SkipCallback) -> list[Source]:
    """Return the input files in `paths`, except the output's own shards, which `precomputed` would also match."""
    sources = find_sources(paths, ARRAY_EXTENSIONS if precomputed else AUDIO_EXTENSIONS, on_skip)
    if any(source.is_stream for source in sources):
        raise UsageError("extract reads files, not streams; save the audio first")
    shard_prefix = f"{output_directory.absolute()}/shard-"
    return [source for source in sources if not source.path.startswith(shard_prefix)]


def _read_previous_settings(output_directory: Path) -> ReceiptSettings:
    """Return the receipt of the existing store, or of its first partition. It is empty for a new store."""
    return read_directory_receipt(min(output_directory.glob(STORE_PARTITION_PATTERN), default=output_directory))


def _inherit_store_settings(config: FeatureConfig, previous_settings: ReceiptSettings) -> FeatureConfig:
    """Return `config` with the downmix and tail rules and the `remove_dc` of the existing store, if there is one."""
    previous_frontend = previous_settings.get("frontend")
    if previous_frontend:
        config = replace(
            config,
            downmix=previous_settings.get("downmix", LEGACY_DOWNMIX),
            tail=previous_settings.get("tail", "extend"),
        )
    if config.frontend and previous_frontend and not previous_frontend.get("remove_dc"):
        return replace(config, frontend=replace(config.frontend, remove_dc=False))
    return config


def _build_feature_config(
    views: Sequence[str],
    frontend: PathLike | None,
    embedding: str | None,
    like: PathLike | None,
    channel: int | None,
    existing_views: Sequence[str],
) -> FeatureConfig:
    """Validate the feature options of `extract`, and combine them with the settings of `like`.

    `existing_views` are the views of the store that is extended.
    """
    if like is None:
        base = FeatureConfig(load_frontend(frontend or "papers"), downmix=DEFAULT_DOWNMIX)
    elif frontend:
        raise UsageError("--like already sets the front end; omit --frontend")
    else:
        base = (read_model(find_model_files(like)[0]).settings if is_model(like) else open_store(like)).feature_config
        if base.frontend is None:
            raise AsctoolError(
                f"{like}: its features were computed by a user's script, so --like cannot reproduce them; omit --like"
            )
        if base.mwfd:
            logger.info(f"Next, run `asctool augment --mwfd {','.join(map(str, base.mwfd))} --layout {base.layout}`.")
    requested_views = [views] if isinstance(views, str) else list(views)
    if embedding:
        requested_views.append(EmbeddingView.from_model(embedding, (*existing_views, *base.views)).name)
    for view in requested_views:
        require_known_view(view)
    validate_channel(channel)
    selected_views = tuple(dict.fromkeys(requested_views)) or base.views
    replace(base, views=selected_views).validate_networks()
    return FeatureConfig(
        base.frontend, selected_views, base.stretch_s, channel or base.channel, downmix=base.downmix, tail=base.tail
    )


def _estimate_stretch_duration(sources: Sequence[Source], config: FeatureConfig, precomputed: bool) -> float:
    """Return the default stretch duration in seconds, from the median duration of a sample of `sources`."""
    durations_s = []
    for source in sources[:: len(sources) // _MAX_PROBED_FILE_COUNT + 1]:
        with suppress(InvalidInputError, OSError):  # The error is reported when the file is processed.
            if precomputed:
                durations_s.append(npz.read_logmel(source.path).shape[1] / config.get_frame_rate("mono"))
            elif duration_s := probe_audio(source.path).duration_s:
                durations_s.append(duration_s)
    return choose_stretch_duration(durations_s)
