"""The models of one prediction run: their names, the files that each one scores, and their window table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, zip_longest
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from asctool.arrays import IntArray
from asctool.arrow_utils import Column, to_nullable_array, to_string_array
from asctool.errors import AsctoolError, format_set_difference, format_truncated_list, logger
from asctool.features.a_weighting import LEVELS_PER_SECOND
from asctool.features.downmix import DEFAULT_DOWNMIX, LEGACY_DOWNMIX, DownmixRule
from asctool.features.views.registry import is_known_view
from asctool.features.windows import MAX_TAIL_FRAMES
from asctool.files.audio.decoding import DecodeOptions
from asctool.files.member_names import disambiguate_member_names
from asctool.files.model import Model, find_model_files, format_model_stem
from asctool.files.model_digest import compute_model_digest
from asctool.files.names import match_names
from asctool.files.sources import PathLike
from asctool.files.store.index import Store
from asctool.files.tables.columns import LIST_SEPARATOR
from asctool.files.tables.levels import build_level_lists, calibrate_windows
from asctool.files.tables.schema import build_prediction_table, build_seen_column
from asctool.files.weights import Weights
from asctool.inference.runtime import ModelHandle
from asctool.inference.tagging.base import Tagger
from asctool.inference.window_rows import Familiarity, FileRows, RowDtype, build_row_dtype, concatenate_rows


@dataclass(frozen=True)
class ModelSet:
    """Models with the same classes. `handles`, `models` and `members` are parallel lists."""

    handles: list[ModelHandle]
    models: list[Model]
    members: list[str]
    """The ensemble member name of each model. Only the models of one system share a name."""
    tagger: Tagger | None = None
    """Adds tags to the rows of every model."""
    _recordings: dict[tuple[int, str], str] = field(default_factory=dict)
    """The recording of each test clip that `assign_models` has matched, by model index and input name."""

    @classmethod
    def load(cls, paths: Sequence[PathLike], device: str = "cpu", on_cluster: bool = False) -> Self:
        """Load the model files and directories in `paths`, and log their licence notices."""
        handles = list(
            dict.fromkeys(ModelHandle.from_path(file, device) for path in paths for file in find_model_files(path))
        )
        models = [handle.validate(on_cluster) for handle in handles]
        members = disambiguate_member_names(
            [model.settings.member for model in models], list(map(_get_system_path, handles, models))
        )
        model_set = cls(handles, models, members)
        for handle, model in zip(handles, model_set.models):
            if sorted(model.settings.classes) != model_set.classes:
                difference = format_set_difference(model.settings.classes, model_set.classes)
                raise AsctoolError(
                    f"{handle.path}: has other classes than {handles[0].path} ({difference}); use them one at a time"
                )
        for notice in dict.fromkeys(notice for model in model_set.models for notice in model.settings.notices):
            logger.info(notice)
        return model_set

    @cached_property
    def classes(self) -> list[str]:
        return sorted(self.models[0].settings.classes)

    @cached_property
    def row_dtype(self) -> RowDtype:
        """The dtype of window rows. `la_levels` is sized for a stretch's last window, which extends to its end."""
        max_window_s = max(
            (model.settings.window_frames + MAX_TAIL_FRAMES + 1) / model.settings.frame_rate for model in self.models
        )
        tag_counts = (len(self.tagger.tags), len(self.tagger.column_tags)) if self.tagger else ()
        return build_row_dtype(len(self.classes), math.ceil(max_window_s * LEVELS_PER_SECOND) + 2, *tag_counts)

    @property
    def digests(self) -> list[str]:
        """The digests that identify the models in a receipt."""
        return [compute_model_digest(model) for model in self.models]

    @cached_property
    def names(self) -> list[str]:
        """Each model's value in the `model` column."""
        return [
            f"{member}@{format_model_stem(model.settings.fold, model.settings.seed)}"
            for member, model in zip(self.members, self.models)
        ]

    def select_weighted(self, weights: Weights) -> Self:
        """Return the models whose weight is not 0."""
        model_weights = weights.get_model_weights(self.members)
        return replace(
            self,
            handles=list(compress(self.handles, model_weights)),
            models=list(compress(self.models, model_weights)),
            members=list(compress(self.members, model_weights)),
        )

    def assign_models(self, files: list[str], held_out: bool) -> dict[str, dict[int, ModelHandle]]:
        """Return the models that score each file, by model index.

        With `held_out`, those are the models whose test set contains the file. A file in no test set is omitted.
        """
        if not held_out:
            all_models = dict(enumerate(self.handles))
            return dict.fromkeys(files, all_models)
        models_by_file: dict[str, dict[int, ModelHandle]] = {}
        file_indices_by_test_set: dict[tuple[str, ...], IntArray] = {}
        for model_index, (handle, model) in enumerate(zip(self.handles, self.models)):
            if model.settings.fold is None:
                raise AsctoolError(f"{handle.path}: was trained on every clip; for --held-out, train with --cv")
            if model.held_out not in file_indices_by_test_set:
                file_indices_by_test_set[model.held_out] = match_names(
                    to_string_array(model.held_out), to_string_array(files), handle.path
                )
            for file_index, recording in zip_longest(
                file_indices_by_test_set[model.held_out], model.held_out_recordings
            ):
                if file_index >= 0:
                    models_by_file.setdefault(files[file_index], {})[model_index] = handle
                    self._recordings[model_index, files[file_index]] = recording
        if not models_by_file:
            test_clips = sorted({name for model in self.models for name in model.held_out})
            raise AsctoolError(
                f"{self.handles[0].path}: none of its test clips ({format_truncated_list(test_clips)}) is among the "
                f"inputs ({format_truncated_list(files)}); pass the data that it was cross-validated on, "
                "or omit --held-out"
            )
        return models_by_file

    @property
    def downmix(self) -> DownmixRule:
        """The rule that the models were trained with. They share one decoding, so if they differ, the default."""
        is_legacy = all(model.settings.feature_config.downmix == LEGACY_DOWNMIX for model in self.models)
        return LEGACY_DOWNMIX if is_legacy else DEFAULT_DOWNMIX

    def get_decode_options(self, channel: int | None, downmix: DownmixRule) -> DecodeOptions:
        """Return decode options that satisfy all models. `channel` overrides the channel that they were trained on."""
        configs = [model.settings.feature_config for model in self.models]
        for handle, config in zip(self.handles, configs):
            if config.frontend is None or not is_known_view(config.views[0]):
                raise AsctoolError(
                    f"{handle.path}: was trained on custom features, which asctool cannot compute; predict on a store"
                )
        for config in dict.fromkeys(configs):
            config.validate_networks()
        if channel is None and len({config.channel for config in configs}) > 1:
            raise AsctoolError("the models were trained on different channels; choose one with --channel")
        # Hashing the input is useless if no model has fingerprints to compare with, as for the built-in model.
        needs_hashes = any(model.seen is not None and model.settings.origin == "audio" for model in self.models)
        return DecodeOptions(
            max(config.stretch_s for config in configs),
            channel or configs[0].channel,
            any(config.needs_stereo for config in configs)
            or bool(self.tagger and self.tagger.decode_options.keep_stereo),
            needs_hashes,
            downmix,
            "overlap" if all(config.tail == "overlap" for config in configs) else "extend",
        )

    def validate_store_compatibility(self, store: Store) -> None:
        """Raise `AsctoolError` unless `store` contains the features that every model needs."""
        for handle, model in zip(self.handles, self.models):
            if differences := store.feature_config.describe_missing_features(model.settings.feature_config):
                raise AsctoolError(
                    f"{store.path}: has {differences[0]}, but {handle.path} needs {differences[1]}; "
                    "predict on the audio, or create the store with `extract --like` and this model"
                )
        if self.tagger:
            self.tagger.validate_store(store)

    def _build_recording_columns(
        self, files: list[FileRows], file_indices: IntArray, model_indices: IntArray
    ) -> dict[str, Column]:
        """Return the `recording` and `leaked` columns. Each row has an index into `files` and one into `models`."""
        pairs, pair_indices = np.unique(file_indices * len(self.models) + model_indices, return_inverse=True)
        pair_files, pair_models = np.divmod(pairs, len(self.models))
        recordings = [
            self._recordings.get((model_index, files[file_index].input_name or files[file_index].name))
            for file_index, model_index in zip(pair_files, pair_models)
        ]
        leaked = [
            None if recording is None else recording in self._leaked_recordings[model_index]
            for recording, model_index in zip(recordings, pair_models)
        ]
        return {
            "recording": to_string_array(recordings).take(pair_indices),
            "leaked": pa.array(leaked, pa.bool_()).take(pair_indices),
        }

    @cached_property
    def _leaked_recordings(self) -> list[set[str]]:
        return [set(model.leaked_recordings) for model in self.models]

    def build_window_table(self, files: list[FileRows], held_out: bool, with_start_time: bool) -> pa.Table:
        """Build the prediction table of the windows of `files`, with a `start_time` column if `with_start_time`.

        `la_levels` contains lists. `TableOutput` converts them to text; other callers use `format_level_columns`.
        """
        rows = concatenate_rows((file.rows for file in files), self.row_dtype)
        all_settings = [model.settings for model in self.models]
        model_indices = rows["model"].astype(int)
        variants = [variant for settings in all_settings for variant in settings.feature_config.variants]
        variant_offsets = np.cumsum([0, *(len(settings.feature_config.variants) for settings in all_settings)])
        file_indices = np.repeat(np.arange(len(files)), [len(file.rows) for file in files]).astype(int)
        columns = {
            "file": to_string_array([file.name for file in files]).take(file_indices),
            "level": pa.repeat("window", len(rows)),
            "start_s": rows["start_s"],
            "end_s": rows["end_s"],
            "model": to_string_array(self.names).take(model_indices),
            "variant": to_string_array(variants).take(variant_offsets[model_indices] + rows["variant"]),
            "pool": to_string_array([settings.pool for settings in all_settings]).take(model_indices),
            "seen": build_seen_column(rows["seen"]),
            "level_db": to_nullable_array(rows["level_db"]),
            "laeq_db": to_nullable_array(rows["laeq_db"]),
            "clipped": to_nullable_array(rows["clipped"]),
            "channel": pa.array(rows["channel"].astype(np.int64), mask=rows["channel"] == 0),
            "la_levels": build_level_lists(rows["la_levels"]),
            "audio_id": to_string_array([file.metadata.audio_id for file in files]).take(file_indices),
        }
        if with_start_time:
            columns["start_time"] = to_string_array([time for file in files for time in file.format_start_times()])
        if any(configs := [settings.uncertainty for settings in all_settings]):
            is_unknown = rows["familiarity"] == Familiarity.UNKNOWN
            thresholds = np.array([config.min_confidence if config else 0 for config in configs], float)
            columns["unfamiliar"] = pa.array(
                (rows["familiarity"] != Familiarity.FAMILIAR).astype(float), mask=is_unknown
            )
            columns["min_confidence"] = pa.array(thresholds[model_indices], mask=is_unknown)
        if any(model.seen is not None and model.settings.seen_by != "stretch" for model in self.models):
            columns["fingerprint"] = pa.array(rows["fingerprint"], mask=rows["fingerprint"] == 0)
        if any(model.caveats for model in self.models):
            caveats = [[text.replace(LIST_SEPARATOR, ",") for text in model.caveats] or None for model in self.models]
            columns["caveats"] = pa.array(caveats, pa.list_(pa.string())).take(model_indices)
        if self.tagger:
            columns |= self.tagger.build_columns(rows)
        if held_out:
            columns["fold"] = pa.array([settings.fold for settings in all_settings], pa.int64()).take(model_indices)
            if any(model.held_out_recordings for model in self.models):
                columns |= self._build_recording_columns(files, file_indices, model_indices)
        calibrations_db = np.array([file.metadata.calibration_db for file in files], float)
        table = build_prediction_table(columns, self.classes, rows["probabilities"])
        return calibrate_windows(table, calibrations_db[file_indices])


def _get_system_path(handle: ModelHandle, model: Model) -> str:
    """Return the path that identifies a model's system: its directory, or the file itself if it has been renamed."""
    path = Path(handle.path)
    return str(path.parent if path.stem == format_model_stem(model.settings.fold, model.settings.seed) else path)
