"""Fits the thresholds at which a trained model reports the status `uncertain`."""

from dataclasses import replace

import numpy as np

from asctool.features.feature_config import FeatureConfig
from asctool.features.mel import compute_band_edges_hz
from asctool.features.views.registry import get_view
from asctool.files.model import UncertaintyConfig
from asctool.files.store.shards import IndexEntry
from asctool.training.planning.plan import PlannedModel
from asctool.training.recipe import Recipe, load_recipe
from asctool.training.steady_classes import is_steady_class

_REQUIRED_BAND_FRACTION = 0.9  # an MP3 with a 16 kHz cutoff has 0.92 of the papers' bands; 22 kHz audio has 0.83
_BANDWIDTH_QUANTILE = 0.02  # this fraction of the training stretches may have less than the required bandwidth
_MIN_TEXTURE_FRAMES = 4


def add_novelty_member(recipe: Recipe, plan: PlannedModel) -> Recipe:
    """Append a `statistics` member if the recipe needs a novelty score and has no such member to compute it from.

    The logits of the added member are not used.
    """
    if not recipe.unfamiliar_share or any(member.network == "statistics" for member in recipe.members):
        return recipe
    (member,) = load_recipe("instant").members
    if plan.window_dataset.input_spec.frames < _MIN_TEXTURE_FRAMES:
        member = replace(member, statistics=("mean",))
    return replace(recipe, members=(*recipe.members, member))


def fit_uncertainty(
    plan: PlannedModel, class_names: list[str], recipe: Recipe, feature_config: FeatureConfig
) -> UncertaintyConfig:
    """Derive the uncertainty thresholds from the training clips. `class_names` lists all classes of the data set.

    The default minimum confidence is halfway between chance and 1.
    """
    dataset = plan.window_dataset
    spans = dataset.select_original_spans(plan.training_clips)
    steady_classes = []
    for label in np.unique(spans.label):
        indices = spans.entry[spans.label == label]
        if is_steady_class([dataset.entries[index] for index in indices], dataset.shards):
            steady_classes.append(class_names[plan.classes[label]])
    default_confidence = round((1 + 1 / len(plan.classes)) / 2, 3)
    return UncertaintyConfig(
        min_confidence=default_confidence if recipe.min_confidence is None else recipe.min_confidence,
        min_bandwidth_hz=_compute_min_bandwidth_hz(
            [dataset.entries[index] for index in spans.entry], dataset.input_spec.bands, feature_config
        ),
        steady_classes=tuple(steady_classes),
    )


def _compute_min_bandwidth_hz(entries: list[IndexEntry], band_count: int, feature_config: FeatureConfig) -> float:
    """Return the bandwidth that covers 90% of the bands that the model uses and the training `entries` contain."""
    bandwidths_hz = [entry.bandwidth_hz for entry in entries if entry.bandwidth_hz]
    if feature_config.frontend is None or not bandwidths_hz:  # precomputed features, or a store from release 0.1.0
        return 0.0
    view = get_view(feature_config.views[0])
    centers_hz = compute_band_edges_hz(feature_config.frontend)[1:-1]
    max_frequency_hz = min(
        view.max_frequency_hz, float(np.quantile(bandwidths_hz, _BANDWIDTH_QUANTILE, method="lower"))
    )
    used_band_count = ((centers_hz[:band_count] if view.is_spectrogram else centers_hz) <= max_frequency_hz).sum()
    return round(float(centers_hz[max(0, int(_REQUIRED_BAND_FRACTION * used_band_count) - 1)]), 1)
