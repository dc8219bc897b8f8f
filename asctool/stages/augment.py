"""The `augment` stage: copies a feature store, and adds MWFD variants and augmented copies of the audio."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from asctool.errors import AsctoolError, SkipCallback, UsageError, format_count, logger, require_choice
from asctool.execution.executor import Executor, create_progress_bar
from asctool.extraction.augmented_shards import AugmentTask, group_files_by_shard
from asctool.extraction.offline_augmentation import plan_augmentation
from asctool.features.views.registry import get_view
from asctool.files.atomic import remove_temporary_files
from asctool.files.audio.audio_id import compute_audio_id
from asctool.files.run_metadata import METADATA_DIRECTORY
from asctool.files.sources import PathLike
from asctool.files.store.index import STORE_PATTERNS, open_store, write_index
from asctool.outputs.cache_key import build_receipt_settings
from asctool.outputs.locking import lock_output_directory

_OUTPUT_PATTERNS = (*STORE_PATTERNS, f"{METADATA_DIRECTORY}/shard-*.json")


def augment(
    store: PathLike,
    output: PathLike,
    *,
    mwfd: Sequence[int] = (),
    layout: str = "spread",
    speed: Sequence[float] = (),
    pitch: Sequence[float] = (),
    noise: PathLike | None = None,
    snr_db: Sequence[float] = (10, 20),
    ir: PathLike | None = None,
    seed: int = 0,
    jobs: int | None = None,
    force: bool = False,
    on_skip: SkipCallback = logger.warning,
) -> pa.Table:
    """Write a new store with added frequency deltas, or with augmented copies for training.

    Args:
        store: The input store, as written by `extract`.
        output: The directory of the new store.
        mwfd: The odd widths of the frequency deltas, such as (3, 11, 19).
        layout: `spread` makes each delta a separate example, and `stack` makes the deltas channels of one example.
        speed: Speed factors from 0.5 to 2. Each adds one copy of every clip.
        pitch: Pitch shifts in semitones, from -12 to 12. Each adds one copy of every clip.
        noise: A directory of noise recordings to mix into the clips.
        snr_db: Signal-to-noise ratios in dB. With `noise`, each adds one copy of every clip.
        ir: A directory of impulse responses. Adds one copy of every clip, convolved with a random one.
        seed: The random seed for choosing noises and impulse responses.
        jobs: The number of parallel tasks. The default is one per CPU core.
        force: Whether to replace an existing output, even if it has other settings or another origin.
        on_skip: Called with a message for each input that is skipped, entirely or partly.

    Returns:
        The index of the new store.

    Example:
        >>> index = asctool.augment("feats", "mwfd", mwfd=[3, 11, 19])
    """
    require_choice("--layout", layout, ("spread", "stack"))
    if not (mwfd or speed or pitch or noise or ir):
        raise UsageError("nothing to add; pass --mwfd, --speed, --pitch, --noise or --ir")
    input_store = open_store(store)
    output_directory = Path(output)
    if output_directory.resolve() == input_store.path.resolve():
        raise UsageError(f"-o {output} is the input store; choose another directory")
    if input_store.feature_config.mwfd:
        raise AsctoolError(f"{store}: already has MWFD variants; augment the store that `extract` wrote")
    if mwfd and not all(get_view(name).is_spectrogram for name in input_store.feature_config.views):
        raise AsctoolError(
            f"{store}: contains embeddings, which have no frequency axis for --mwfd; use a log-mel store"
        )
    try:
        feature_config = replace(
            input_store.feature_config, mwfd=tuple(mwfd), layout="stack" if mwfd and layout == "stack" else "spread"
        )
    except ValueError as error:
        raise UsageError(f"--mwfd: {error}") from None
    if speed or pitch or noise or ir:  # These compute the views again, from the audio.
        feature_config.validate_networks()
    augmentation, mixed_in = plan_augmentation(input_store, speed, pitch, noise, snr_db, ir, seed, on_skip)
    settings = build_receipt_settings(
        "augment",
        {
            "store": input_store.digest,
            "mwfd": list(mwfd),
            "layout": layout,
            "speed": augmentation.speed_factors,
            "pitch": augmentation.pitch_semitones,
            "snr_db": augmentation.snr_db,
            "seed": seed,
            "noises": augmentation.noise_paths,
            "responses": augmentation.impulse_response_paths,
            "digests": list(augmentation.digests.items()),
            "audio_ids": list(map(compute_audio_id, augmentation.digests)),
        },
    )

    entries = []
    with lock_output_directory(output_directory, settings, force, _OUTPUT_PATTERNS) as directory:
        remove_temporary_files(directory)
        tasks = [
            AugmentTask(files, input_store.shards, feature_config, augmentation, directory.resolve(), shard_id)
            for shard_id, files in enumerate(group_files_by_shard(input_store), 1)
        ]
        with create_progress_bar(len(input_store.files), "file") as progress_bar:
            for task, (shard_entries, warnings) in zip(tasks, Executor(jobs).map(AugmentTask.run, tasks)):
                entries += shard_entries
                for warning in warnings:
                    on_skip(warning)
                progress_bar.update(len(task.files))
        index = write_index(directory, feature_config, input_store.origin, entries, mixed_in)
    logger.info(
        f"{output_directory}: {format_count(len(input_store.files), 'clip')}, "
        f"{format_count(len({entry.variant for entry in entries}), 'variant')}"
    )
    return index
