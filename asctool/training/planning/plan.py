"""The training plan: which models to train, and the clips, bands and classes of each."""

from dataclasses import dataclass, replace

import numpy as np

from asctool.arrays import IntArray
from asctool.errors import AsctoolError, UsageError, format_count, format_truncated_list, logger
from asctool.features.feature_config import FeatureConfig
from asctool.features.frontend import Frontend
from asctool.features.mel import compute_band_edges_hz
from asctool.features.views.registry import get_view
from asctool.files.store.index import Store
from asctool.files.store.shards import COPY_PREFIX, IndexEntry
from asctool.training.dataset import Dataset
from asctool.training.input_spec import InputSpec
from asctool.training.planning.bandwidth import select_shared_bands
from asctool.training.planning.splits import PlannedSplit, Splits
from asctool.training.recipe import Recipe
from asctool.training.window_dataset import WindowDataset, Windows

_MIN_FITTED_FRAME_COUNT = 8
_MIN_PRETRAINED_BAND_COUNT = 8


@dataclass(frozen=True)
class PlannedModel(PlannedSplit):
    """The training data of the model for one fold and seed."""

    window_dataset: WindowDataset
    """Restricted to the bands and the classes of the training clips."""
    classes: IntArray
    """The indices of those classes in `Dataset.classes`."""


def _get_logmel_frontend(feature_config: FeatureConfig, view: str) -> Frontend | None:
    """Return the front end if the features of `view` are unmodified log-mels, or else None."""
    is_logmel = get_view(view).is_spectrogram and not (get_view(view).is_derived or feature_config.mwfd)
    return feature_config.frontend if is_logmel else None


def _find_unmet_pretrained_requirement(recipe: Recipe, feature_config: FeatureConfig) -> str | None:
    """Describe the features that a pretrained member needs, or return None if `feature_config` provides them."""
    from asctool.training.networks.student import FRONTEND  # imports torch

    frontend = _get_logmel_frontend(feature_config, feature_config.views[0])
    if frontend is None:
        return "plain log-mels"
    max_frequency_hz = min(FRONTEND.max_frequency_hz, recipe.top_hz or np.inf)
    if (compute_band_edges_hz(frontend)[2:] <= max_frequency_hz).sum() < _MIN_PRETRAINED_BAND_COUNT:
        return f"at least {_MIN_PRETRAINED_BAND_COUNT} mel bands below {max_frequency_hz / 1000:.1f} kHz"
    return None


def filter_compatible_members(recipe: Recipe, feature_config: FeatureConfig) -> Recipe:
    """Return `recipe` without its pretrained members if the features cannot be converted to their input."""
    members = tuple(member for member in recipe.members if member.network != "pretrained")
    if members == recipe.members or not (requirement := _find_unmet_pretrained_requirement(recipe, feature_config)):
        return recipe
    if not members:
        raise UsageError(
            f"the recipe {recipe.name} needs {requirement}, which this store does not contain; choose another recipe"
        )
    logger.info(f"The pretrained member is excluded, because it needs {requirement}.")
    return replace(recipe, members=members)


def _get_base_variant(entry: IndexEntry, default: str) -> str:
    """Return the variant without augmentation: `delta3` for `random:ir/delta3`, and `default` for `random:ir`."""
    return (entry.variant.partition("/")[2] if entry.is_copy else entry.variant) or default


def build_window_dataset(store: Store, view: str, dataset: Dataset, recipe: Recipe) -> WindowDataset:
    """Return the labeled spans of `dataset`, with the window length and the bands that `recipe` specifies."""
    feature_config = store.feature_config
    entries = dataset.entries
    spans = dataset.spans
    frame_rate = feature_config.get_frame_rate(view)
    frame_count = max(1, round(recipe.window_s * frame_rate))
    if not get_view(view).is_spectrogram:
        if any(member.network != "statistics" or member.statistics != ("mean",) for member in recipe.members):
            raise UsageError(
                f"the recipe {recipe.name} needs spectrograms, and {view} is an embedding; use --recipe head"
            )
        frame_count = 1
    elif recipe.fit_window:
        frame_count = min(frame_count, max(_MIN_FITTED_FRAME_COUNT, int(np.median(spans.frame_counts))))
    band_count = entries[0].bands
    if recipe.top_hz and feature_config.frontend:
        band_count = max(1, int((compute_band_edges_hz(feature_config.frontend)[2:] <= recipe.top_hz).sum()))
    variants = [_get_base_variant(entry, feature_config.variants[0]) for entry in entries]
    if unknown_variants := set(variants) - set(feature_config.variants):
        raise AsctoolError(
            f"{store.path}: has the unknown variant {min(unknown_variants)}; "
            f"start the name of an augmented copy with `{COPY_PREFIX}`"
        )
    return WindowDataset(
        shards=store.shards,
        entries=entries,
        spans=Windows(
            entry=spans.entry,
            start=spans.start_frame,
            span_start=spans.start_frame,
            span_stop=spans.stop_frame,
            label=spans.label,
            variant=np.array([feature_config.variants.index(name) for name in variants])[spans.entry],
            clip=spans.clip,
            is_copy=np.array([entry.is_copy for entry in entries])[spans.entry],
        ),
        input_spec=InputSpec(
            channels=entries[0].channels,
            frames=frame_count,
            bands=band_count,
            classes=len(dataset.classes),
            variants=len(feature_config.variants),
            is_paired=entries[0].channels == 2 and feature_config.variants != ("stack",),
            keeps_level=feature_config.frontend is None or feature_config.frontend.peak_normalize,
            frontend=_get_logmel_frontend(feature_config, view),
        ),
        frame_rate=frame_rate,
    )


def assign_cohorts(dataset: Dataset, splits: Splits, keep_leaks: bool) -> IntArray:
    """Return a 0-based cohort ID per clip. The clips of a cohort are training clips of exactly the same folds."""
    clips = np.arange(len(dataset.files))
    training_masks = [np.isin(clips, dataset.select_training_clips(split, keep_leaks)) for split in splits.values()]
    return np.unique(np.column_stack(training_masks), axis=0, return_inverse=True)[1].ravel()


def plan_models(
    dataset: Dataset,
    window_dataset: WindowDataset,
    feature_config: FeatureConfig,
    splits: Splits,
    seeds: range,
    keep_leaks: bool,
) -> list[PlannedModel]:
    """Plan one model per split and seed, and warn about excluded clips and bands."""
    warnings = []
    max_band_count = window_dataset.input_spec.bands
    datasets_by_band_count = {max_band_count: window_dataset}  # folds with the same bands share cached features
    planned_models = []
    for fold, split in splits.items():
        message_prefix = "" if fold is None else f"Fold {fold}: "
        clips = dataset.select_training_clips(split, keep_leaks)
        if leak_count := len(split.train) - len(clips):
            logger.info(
                f"{message_prefix}dropped {format_count(leak_count, 'training clip')} sharing a recording or audio "
                "with its test clips."
            )
        caveats = []
        fold_dataset = window_dataset
        if (frontend := feature_config.frontend) and get_view(feature_config.views[0]).is_spectrogram and len(clips):
            band_count, outliers = select_shared_bands(dataset, clips, frontend, max_band_count)
            clips = np.setdiff1d(clips, outliers)
            fold_dataset = datasets_by_band_count.setdefault(
                band_count, _limit_bands(window_dataset, band_count, feature_config)
            )
            if band_count < max_band_count:
                max_khz = compute_band_edges_hz(frontend)[band_count + 1] / 1000
                warnings.append(f"Using the {band_count} bands up to {max_khz:.1f} kHz, which all training clips have.")
            if len(outliers):
                caveats.append(f"{message_prefix}Some clips with a lower bandwidth were excluded from training")
                warnings.append(
                    f"Excluded from training because of a lower bandwidth: {format_count(len(outliers), 'clip')} "
                    f"({format_truncated_list((dataset.files[clip] for clip in outliers), 12)}). "
                    "To keep them, reduce the model's bandwidth with --set top_hz=HZ."
                )
        classes = _find_trainable_classes(dataset, fold_dataset, clips, message_prefix, len(clips) < len(split.train))
        if missing_names := [name for label, name in enumerate(dataset.classes) if label not in classes]:
            caveats.append(f"{message_prefix}There was no training audio for {format_truncated_list(missing_names)}")
        fold_dataset = fold_dataset.select_classes(classes)
        planned_models += [
            PlannedModel(fold, seed, clips, split.test, fold_dataset, classes, caveats=tuple(caveats)) for seed in seeds
        ]
    for warning in dict.fromkeys(warnings):
        logger.warning(warning)
    return planned_models


def _limit_bands(window_dataset: WindowDataset, band_count: int, feature_config: FeatureConfig) -> WindowDataset:
    """Return `window_dataset` with only its lowest `band_count` bands.

    Levels become relative to each window's maximum, because the peak of a stretch also depends on the removed bands.
    """
    is_derived = feature_config.mwfd or get_view(feature_config.views[0]).is_derived
    input_spec = replace(
        window_dataset.input_spec,
        bands=band_count,
        normalizes_peak=window_dataset.input_spec.keeps_level and not is_derived,
    )
    return replace(window_dataset, input_spec=input_spec, resident_frames={})


def _find_trainable_classes(
    dataset: Dataset, window_dataset: WindowDataset, clips: IntArray, message_prefix: str, has_dropped_clips: bool
) -> IntArray:
    """Return the indices of the classes that have a non-silent window in `clips`. Require at least two."""
    classes = np.unique(window_dataset.cut_windows(clips, window_dataset.input_spec.frames, include_copies=False).label)
    missing_names = [name for label, name in enumerate(dataset.classes) if label not in classes]
    cause = f"{message_prefix}there is no non-silent training audio for {format_truncated_list(missing_names)}"
    if len(classes) < 2:
        grouping_remedy = ", or check the grouping (--group-by, --keep-leaks)" if has_dropped_clips else ""
        raise AsctoolError(f"{cause}; add recordings of each class{grouping_remedy}{dataset.shared_audio_hint}")
    if missing_names:
        logger.warning(f"{cause}; its probability is 0.")
    return classes
