"""The three steps of inference: `compute_features`, `run_model` and `build_rows`.

Each step takes a list, so that a batch can span files. `predict_batch` runs the last two steps, on the
result of `compute_features` or on features from a store.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, compress

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.execution.executor import raise_if_cancelled
from asctool.features.a_weighting import ALevels, convert_levels_to_power
from asctool.features.batching import group_by_key
from asctool.features.delta import STATIC, compute_mwfd
from asctool.features.feature_config import FeatureConfig, StretchFeatures
from asctool.features.signal_quality import is_steady
from asctool.features.stretch import Stretch, measure_stretches
from asctool.features.windows import (
    compute_block_ranges,
    compute_mean_power,
)
from asctool.files.audio.decoding import DecodeOptions
from asctool.files.model import NOVELTY_OUTPUT, ModelSettings
from asctool.files.store.index import Origin
from asctool.files.tables.levels import LISTED_BY_PREVIOUS_WINDOW, NO_LEVEL
from asctool.files.tables.schema import Seen
from asctool.inference.runtime import LoadedModel, ModelHandle, WindowOutputs
from asctool.inference.seen import compute_row_fingerprint, determine_seen, find_seen_copies
from asctool.inference.tagging.base import Tagger, TagScores
from asctool.inference.tagging.model import ModelTagger
from asctool.inference.window_rows import Familiarity, RowDtype, WindowRows, allocate_rows, concatenate_rows
from asctool.postprocessing.sound_levels import convert_power_to_db


@dataclass(frozen=True)
class AudioInput:
    """A decoded stretch, and the models to apply to it by their index in the model set."""

    stretch: Stretch
    decode_options: DecodeOptions
    models: Mapping[int, ModelHandle]
    tagger: Tagger | None = None


@dataclass(frozen=True, eq=False)
class ModelInput:
    """The features of one stretch for one model."""

    model_index: int
    model: LoadedModel
    stretch: StretchFeatures
    variants: list[FloatArray]
    """(channels, frames, bands) for each of the model's variants."""
    origin: Origin
    fingerprint_config: FeatureConfig | DecodeOptions
    """The `stretch_s` and `channel` with which the fingerprints of `stretch` were computed."""
    tagger: Tagger | None = None
    tag_scores: TagScores | None = None
    """The result of `tagger` for audio that contains `stretch`, or None if `model` is the tagger."""

    @property
    def layout(self) -> Hashable:
        """A key that is equal for inputs of one model whose windows and measurements have equal times and shapes."""
        stretch = self.stretch
        return (
            self.model_index,
            self.variants[0].shape,
            stretch.end_s - stretch.start_s,
            stretch.overlap_s,
            len(stretch.power),
            None if stretch.a_levels is None else len(stretch.a_levels),
            self.is_silent,
            self.tag_scores is None,
        )

    @property
    def is_silent(self) -> bool:
        return not np.count_nonzero(self.stretch.power)


def predict_batch(batch: Sequence[Sequence[ModelInput]], row_dtype: RowDtype) -> list[WindowRows]:
    """Return the window rows of each stretch, sorted by start time. `batch` contains each stretch's model inputs."""
    rows_by_input: dict[ModelInput, WindowRows] = {}
    for model_inputs in group_by_key(chain.from_iterable(batch), lambda model_input: model_input.model):
        model = model_inputs[0].model
        for inputs in group_by_key(model_inputs, lambda model_input: model_input.layout):
            rows_by_input.update(zip(inputs, build_rows(inputs, run_model(model, inputs), row_dtype)))
        fingerprints = [model_input.stretch.acoustic_fingerprint for model_input in model_inputs]
        for model_input in compress(model_inputs, find_seen_copies(model.model, fingerprints)):
            rows_by_input[model_input]["seen"] = Seen.YES
    return [_sort_by_start(concatenate_rows(map(rows_by_input.__getitem__, inputs), row_dtype)) for inputs in batch]


def compute_features(batch: Sequence[AudioInput]) -> list[list[ModelInput]]:
    """Return the model inputs for each stretch in `batch`, after splitting it at each model's `stretch_s`."""
    groups = [_group_models(tuple(audio.models.items())) for audio in batch]
    recognizes_copies = any(group.recognizes_copies for group in chain.from_iterable(groups))
    measure_stretches([audio.stretch for audio in batch], with_acoustic_fingerprint=recognizes_copies)
    return list(map(_compute_model_inputs, batch, groups))


def run_model(model: LoadedModel, inputs: Sequence[ModelInput]) -> list[WindowOutputs]:
    """Return the outputs of `model` for each variant of `inputs`, which have one `layout`. Silence has no outputs."""
    if inputs[0].is_silent:
        return []
    variants = zip(*(model_input.variants for model_input in inputs))
    return [model.predict_stretches(features, index) for index, features in enumerate(variants)]


def build_rows(inputs: Sequence[ModelInput], outputs: Sequence[WindowOutputs], row_dtype: RowDtype) -> list[WindowRows]:
    """Return one row per variant and window for each of `inputs`. `outputs` is their result of `run_model`."""
    first_input = inputs[0]
    settings = first_input.model.settings
    stretches = [model_input.stretch for model_input in inputs]
    duration_s = stretches[0].end_s - stretches[0].start_s
    overlap_s = stretches[0].overlap_s
    starts_s, ends_s = settings.compute_window_times(first_input.variants[0].shape[1], duration_s)
    power = compute_mean_power(np.array([stretch.power for stretch in stretches]), duration_s, starts_s, ends_s)
    non_silent_mask = power != 0

    rows = allocate_rows((len(inputs), len(first_input.variants), len(starts_s)), row_dtype)
    offsets_s = np.array([stretch.start_s for stretch in stretches])[:, None, None]
    rows["start_s"] = offsets_s + starts_s
    rows["end_s"] = offsets_s + ends_s
    # After transposition, a list broadcasts along the stretches.
    rows["end_s"][..., -1].T[:] = [stretch.end_s for stretch in stretches]
    rows["model"] = first_input.model_index
    rows["variant"] = np.arange(rows.shape[1])[:, None]
    rows["seen"].T[:] = [
        determine_seen(item.model.model, item.stretch, item.origin, item.fingerprint_config) for item in inputs
    ]
    rows["fingerprint"].T[:] = list(map(compute_row_fingerprint, stretches))
    if not settings.feature_config.needs_stereo:
        rows["channel"].T[:] = [stretch.channel or 0 for stretch in stretches]
    for stretch_clipped, stretch in zip(rows["clipped"], stretches):
        if (clipped := stretch.clipped) is not None:
            stretch_clipped[:] = np.count_nonzero(clipped) and compute_mean_power(clipped, duration_s, starts_s, ends_s)
    if stretches[0].a_levels is not None:
        levels = np.array([stretch.a_levels for stretch in stretches])
        block_ranges = compute_block_ranges(levels.shape[1], duration_s, starts_s, ends_s)
        _set_a_levels(rows, levels, *block_ranges, round(levels.shape[1] * overlap_s / duration_s))
        rows["laeq_db"].swapaxes(0, 1)[:, ~non_silent_mask] = np.nan
    rows["level_db"].swapaxes(0, 1)[:, non_silent_mask] = 10 * np.log10(power[non_silent_mask])
    for variant_rows, output in zip(rows.swapaxes(0, 1), outputs):
        probabilities = output.probabilities[non_silent_mask.ravel()][:, np.argsort(settings.classes)]
        variant_rows["probabilities"][non_silent_mask] = probabilities
        variant_rows["familiarity"][non_silent_mask] = _classify_familiarity(settings, stretches, output)[
            non_silent_mask
        ]
    if first_input.tagger:
        first_input.tagger.set_row_tags(rows, _get_tag_scores(inputs, outputs, rows[:, 0]), non_silent_mask)
    if overlap_s:  # The previous stretch has the rows of the windows within the overlap.
        rows = rows[..., ends_s > overlap_s]
    return list(rows.reshape(len(inputs), -1))


def needs_tagging_pass(tagger: Tagger, models: Mapping[int, ModelHandle]) -> bool:
    """Return whether `tagger` must run separately, because `models` contains another model."""
    return not isinstance(tagger, ModelTagger) or any(handle != tagger.handle for handle in models.values())


@dataclass(frozen=True)
class _ModelGroup:
    """Models that share a front end and a stretch duration, so that each of their views is computed once."""

    config: FeatureConfig
    """The shared settings, with the views of all `models`."""
    models: dict[int, LoadedModel]
    has_fingerprints: bool
    recognizes_copies: bool


@lru_cache(maxsize=64)
def _group_models(handles: tuple[tuple[int, ModelHandle], ...]) -> list[_ModelGroup]:
    """Load and group the models in `handles`, which pairs each with its index in the model set."""
    models_by_config: dict[FeatureConfig, dict[int, LoadedModel]] = {}
    for model_index, handle in handles:
        model = handle.load()
        config = model.settings.feature_config
        shared_config = FeatureConfig(config.frontend, stretch_s=config.stretch_s, tail=config.tail)
        models_by_config.setdefault(shared_config, {})[model_index] = model
    return [
        _ModelGroup(
            replace(config, views=tuple(dict.fromkeys(model.settings.view for model in models.values()))),
            models,
            any(model.model.seen is not None for model in models.values()),
            any(model.model.seen_acoustic is not None for model in models.values()),
        )
        for config, models in models_by_config.items()
    ]


def _compute_model_inputs(audio: AudioInput, groups: list[_ModelGroup]) -> list[ModelInput]:
    raise_if_cancelled()
    device = next(iter(audio.models.values())).device
    tag_scores = (
        audio.tagger.tag_stretch(audio.stretch)
        if audio.tagger and needs_tagging_pass(audio.tagger, audio.models)
        else None
    )
    inputs = []
    for group in groups:
        for stretch in audio.stretch.split(group.config.stretch_s, group.config.tail):
            features = group.config.compute_features(
                stretch,
                device,
                with_fingerprint=group.has_fingerprints,
                with_acoustic_fingerprint=group.recognizes_copies,
            )
            # Models with equal settings share their variants, so that memory does not grow with folds and seeds.
            variants: dict[Hashable, list[FloatArray]] = {}
            for index, model in group.models.items():
                config = model.settings.feature_config
                if (key := (config.views[0], config.mwfd, config.layout)) not in variants:
                    static_features = features.arrays[config.views[0], STATIC]
                    variants[key] = list(compute_mwfd(static_features, config.mwfd, config.layout).values())
                inputs.append(
                    ModelInput(
                        index, model, features, variants[key], "audio", audio.decode_options, audio.tagger, tag_scores
                    )
                )
    return inputs


def _sort_by_start(rows: WindowRows) -> WindowRows:
    return rows.take(rows["start_s"].argsort(kind="stable")) if len(rows) > 1 else rows


def _get_tag_scores(inputs: Sequence[ModelInput], outputs: Sequence[WindowOutputs], windows: WindowRows) -> FloatArray:
    """Return the scores, (stretches, windows, tags), from the tagger's own pass, or else from the model's `outputs`."""
    if own_scores := [model_input.tag_scores for model_input in inputs if model_input.tag_scores]:
        return np.array(
            [scores.pool_ranges(rows["start_s"], rows["end_s"]) for scores, rows in zip(own_scores, windows)]
        )
    tagger = inputs[0].tagger
    assert isinstance(tagger, ModelTagger)
    shape = (*windows.shape, len(tagger.tags))
    return tagger.get_scores(outputs).reshape(shape) if outputs else np.zeros(shape)


def _set_a_levels(rows: WindowRows, levels: ALevels, starts: IntArray, stops: IntArray, overlap_count: int) -> None:
    """Set `laeq_db` and `la_levels` of each window from `levels[:, start:stop]`, which has one row per stretch.

    Where windows overlap, only the earlier window lists a level, so that percentiles count it once. The previous
    stretch lists the first `overlap_count` levels.
    """
    indices = starts[:, None] + np.arange(rows.dtype["la_levels"].shape[0])
    valid_mask = indices < stops[:, None]
    window_levels = levels.take(indices, axis=1, mode="clip")[:, None]
    rows["laeq_db"] = convert_power_to_db(
        (convert_levels_to_power(window_levels) * valid_mask).sum(axis=-1) / (stops - starts)
    )
    listed_mask = indices < np.maximum(np.append(0, stops[:-1]), overlap_count)[:, None]
    rows["la_levels"] = np.where(valid_mask, np.where(listed_mask, LISTED_BY_PREVIOUS_WINDOW, window_levels), NO_LEVEL)


def _classify_familiarity(
    settings: ModelSettings, stretches: Sequence[StretchFeatures], outputs: WindowOutputs
) -> IntArray:
    """Return the `Familiarity`, (stretches, windows), from the bandwidth, the novelty output and the stationarity."""
    top_classes = outputs.probabilities.argmax(axis=1).reshape(len(stretches), -1)
    if (uncertainty := settings.uncertainty) is None:
        return np.full(top_classes.shape, Familiarity.UNKNOWN)
    familiarity = np.full(top_classes.shape, Familiarity.FAMILIAR)
    if (novelty := outputs.by_name.get(NOVELTY_OUTPUT)) is not None:
        familiarity[novelty[:, 0].reshape(familiarity.shape) > 0] = Familiarity.UNFAMILIAR
    unsteady_mask = np.array([name not in uncertainty.steady_classes for name in settings.classes])[top_classes]
    for index, stretch in enumerate(stretches):
        if stretch.bandwidth_hz is not None and stretch.bandwidth_hz < uncertainty.min_bandwidth_hz:
            familiarity[index] = Familiarity.LOW_BANDWIDTH
        elif stretch.is_pure_tone or is_steady(stretch.power):
            familiarity[index, unsteady_mask[index]] = Familiarity.UNFAMILIAR
    return familiarity
