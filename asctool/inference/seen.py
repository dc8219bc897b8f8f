"""Determines from fingerprints whether audio was used to train, validate or calibrate a model."""

import math
from collections.abc import Sequence

import numpy as np

from asctool.arrays import BoolArray
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.feature_config import FeatureConfig, StretchFeatures
from asctool.features.fingerprint_index import MIN_MATCH_DURATION_S
from asctool.files.audio.decoding import DecodeOptions
from asctool.files.model import Model
from asctool.files.store.index import Origin
from asctool.files.tables.schema import Seen

_ROW_FINGERPRINT_BITS = 49  # At most 15 decimal digits, which a spreadsheet preserves.


def has_complete_fingerprints(model: Model, origin: Origin) -> bool:
    """Return whether `model.seen` covers all of the model's training data, and was computed from `origin`."""
    return model.seen is not None and model.settings.origin == origin and model.settings.seen_by != "part"


def can_compare_fingerprints(
    model: Model,
    origin: Origin,
    config: FeatureConfig | DecodeOptions,
    has_second_fingerprints: bool,
    end_s: float = math.inf,
) -> bool:
    """Return whether audio that `model` was trained on is certain to have a fingerprint in `model.seen`.

    Only then does the absence of a match prove that the audio is unseen. Per-second fingerprints are independent of the
    settings, whereas the fingerprint of a stretch depends on its boundaries and on the selected channels.

    Args:
        model: The model whose fingerprints are compared.
        origin: What the audio's fingerprints were computed from.
        config: The `stretch_s`, `channel` and `downmix` with which they were computed.
        has_second_fingerprints: Whether they include per-second fingerprints.
        end_s: The end of the stretch in its file, if known. `stretch_s` may differ if neither value splits the file.
    """
    if not has_complete_fingerprints(model, origin):
        return False
    if has_second_fingerprints and model.settings.seen_by in ("second", "acoustic"):
        return True
    model_config = model.settings.feature_config
    is_unsplit = end_s < min(config.stretch_s, 1.5 * model_config.stretch_s)
    has_same_signal = config.channel == model_config.channel and config.downmix == model_config.downmix
    return (is_unsplit or config.stretch_s == model_config.stretch_s) and has_same_signal


def determine_seen(
    model: Model, stretch: StretchFeatures, origin: Origin, config: FeatureConfig | DecodeOptions
) -> Seen:
    """Return whether `stretch` has a hash of the training audio of `model`. `origin` and `config` describe `stretch`.

    `Seen.NO` also requires that `find_seen_copies` would find `stretch` if it were a copy, provided that the model can
    recognize copies.
    """
    if model.seen is None or not len(model.seen) or stretch.fingerprint is None:
        return Seen.UNKNOWN
    fingerprints = np.array(stretch.fingerprints, np.int64)
    if not len(fingerprints):  # Silence has no fingerprint, however it is split.
        return Seen.NO if has_complete_fingerprints(model, origin) else Seen.UNKNOWN
    if (model.seen.take(np.searchsorted(model.seen, fingerprints), mode="clip") == fingerprints).any():
        return Seen.YES
    can_hide_copy = stretch.acoustic_fingerprint is None or stretch.end_s < MIN_MATCH_DURATION_S
    if can_hide_copy and model.settings.seen_by == "acoustic":
        return Seen.UNKNOWN
    is_comparable = can_compare_fingerprints(model, origin, config, bool(stretch.second_fingerprints), stretch.end_s)
    return Seen.NO if is_comparable else Seen.UNKNOWN


def find_seen_copies(model: Model, fingerprints: Sequence[AcousticFingerprint | None]) -> BoolArray:
    """Return whether each of the acoustic `fingerprints` matches training audio of `model`. None matches nothing."""
    if model.fingerprint_index is None:
        return np.zeros(len(fingerprints), bool)
    return model.fingerprint_index.contains(
        [np.zeros(0, np.uint32) if fingerprint is None else fingerprint for fingerprint in fingerprints]
    )


def compute_row_fingerprint(stretch: StretchFeatures) -> int:
    """Return the value of the `fingerprint` column: the minimum of the per-second fingerprints, or 0 if unknown.

    Pooling also takes the minimum, so the fingerprint of a clip does not depend on how it was split into stretches.
    """
    if not stretch.fingerprint:
        return 0
    return min(value % (1 << _ROW_FINGERPRINT_BITS) for value in stretch.second_fingerprints or stretch.fingerprints)
