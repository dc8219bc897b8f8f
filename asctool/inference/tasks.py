"""The worker tasks of `predict`, for audio files and for stores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, override

from asctool.errors import AsctoolError
from asctool.execution.file_task import AudioTask
from asctool.features.feature_config import FeatureConfig
from asctool.features.stretch import Stretch
from asctool.files.model import ModelSettings
from asctool.files.store.index import Origin
from asctool.files.store.shards import IndexEntry, ShardReader
from asctool.inference.pipeline import AudioInput, ModelInput, compute_features, needs_tagging_pass, predict_batch
from asctool.inference.runtime import ModelHandle
from asctool.inference.tagging.base import Tagger
from asctool.inference.tagging.model import ModelTagger
from asctool.inference.window_rows import RowDtype, WindowRows

ModelsByIndex = dict[int, ModelHandle]
"""A subset of the models, by their index in the model set."""


@dataclass(frozen=True)
class PredictAudioTask(AudioTask[WindowRows]):
    """Decodes a file once, and applies all of `models` to it."""

    models: ModelsByIndex
    row_dtype: RowDtype
    tagger: Tagger | None = None

    @property
    @override
    def is_lightweight(self) -> bool:
        return (not self.tagger or self.tagger.is_lightweight) and all(
            handle.device == "cpu" and not handle.load().settings.feature_config.is_heavy
            for handle in self.models.values()
        )

    @classmethod
    @override
    def process_batch(cls, batch: list[tuple[Self, Stretch]]) -> list[WindowRows]:
        inputs = [AudioInput(stretch, task.decode_options, task.models, task.tagger) for task, stretch in batch]
        return predict_batch(compute_features(inputs), batch[0][0].row_dtype)


@dataclass(frozen=True)
class StoredInput:
    """The index entries of one stretch in a store, and the models to apply to it."""

    entries: list[IndexEntry]
    shards: ShardReader
    origin: Origin
    feature_config: FeatureConfig
    models: ModelsByIndex
    overlap_s: float
    """The value of `StretchFeatures.overlap_s`."""
    tagger: ModelTagger | None

    def read_model_inputs(self) -> list[ModelInput]:
        """Read the views and variants that the models require, and return each model's input."""
        models = {index: handle.load() for index, handle in self.models.items()}
        keys_by_model = {index: _list_array_keys(model.settings) for index, model in models.items()}
        tagger_keys = _list_array_keys(self.tagger.settings) if self.tagger else []
        required_keys = set(tagger_keys).union(*keys_by_model.values())
        if missing_keys := required_keys - {(entry.view, entry.variant) for entry in self.entries}:
            view, variant = min(missing_keys)
            raise AsctoolError(
                f"{self.shards.directory}: {self.entries[0].file} has no variant {variant} of the view {view}; "
                "create the store again"
            )
        stretch = self.shards.read_stretch(
            [entry for entry in self.entries if (entry.view, entry.variant) in required_keys],
            with_acoustic_fingerprint=any(model.model.seen_acoustic is not None for model in models.values()),
        )
        stretch = replace(stretch, overlap_s=self.overlap_s) if self.overlap_s else stretch
        tag_scores = None
        if self.tagger and needs_tagging_pass(self.tagger, self.models):
            variants = [stretch.arrays[key] for key in tagger_keys]
            tag_scores = self.tagger.tag_features(variants, stretch.start_s, stretch.end_s, not stretch.power.any())
        return [
            ModelInput(
                index,
                models[index],
                stretch,
                [stretch.arrays[key] for key in keys],
                self.origin,
                self.feature_config,
                self.tagger,
                tag_scores,
            )
            for index, keys in keys_by_model.items()
        ]


def _list_array_keys(settings: ModelSettings) -> list[tuple[str, str]]:
    return [(settings.view, variant) for variant in settings.feature_config.variants]


def predict_stored_batch(batch: Sequence[StoredInput], row_dtype: RowDtype) -> list[WindowRows]:
    """Return the window rows of each stretch in `batch`."""
    return predict_batch([stored.read_model_inputs() for stored in batch], row_dtype)
