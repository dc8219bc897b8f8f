"""The tagger that uses the output `tags` of a model file."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from asctool.arrays import FloatArray
from asctool.errors import AsctoolError
from asctool.features.delta import compute_mwfd
from asctool.features.stretch import Stretch
from asctool.features.views.base import Signals
from asctool.features.views.registry import get_view
from asctool.files.audio.decoding import DecodeOptions
from asctool.files.model import ModelSettings, OutputSpec
from asctool.files.model_digest import compute_model_digest
from asctool.files.store.index import Store
from asctool.files.tables.columns import LIST_SEPARATOR
from asctool.inference.runtime import ModelHandle, WindowOutputs
from asctool.inference.tagging.base import Tagger, TagScores

TAG_OUTPUT = "tags"
IS_ENABLED_BY_BUILTIN_TAG = {
    "speech": True,
    "music": True,
    "birds": True,
    "insects": True,
    "dog": True,
    "road_traffic": False,
    "siren": True,
    "aircraft": False,
    "rail": False,
    "construction": True,
    "rain": True,
    "wind": True,
    "water": True,
}
"""The tags of the built-in model, and of the models adapted from it. The disabled ones are too inaccurate to report."""


def find_tag_output(settings: ModelSettings) -> OutputSpec | None:
    """Return the sigmoid output `tags` that `settings` declares, or None."""
    return next((spec for spec in settings.outputs if (spec.name, spec.activation) == (TAG_OUTPUT, "sigmoid")), None)


@dataclass(frozen=True)
class ModelTagger(Tagger):
    """A model that declares the sigmoid output `tags`."""

    handle: ModelHandle
    output_indices: tuple[int, ...]
    """The index of each of `tags` in the model's output."""

    @classmethod
    def from_handle(cls, name: str, handle: ModelHandle, settings: ModelSettings) -> Self:
        """Return the tagger `name` for the model `handle`, which has `settings`. Every tag gets a score column."""
        if (output := find_tag_output(settings)) is None:
            raise AsctoolError(
                f"{name}: has no sigmoid output {TAG_OUTPUT!r}; to get tags beside its scenes, "
                f"run `asctool predict AUDIO -m {name} --tagger builtin`"
            )
        if invalid_tags := [tag for tag in output.labels if LIST_SEPARATOR in tag or not tag.strip()]:
            raise AsctoolError(
                f"{name}: the tag {invalid_tags[0]!r} is blank or contains {LIST_SEPARATOR!r}; "
                "rename it in the model's settings"
            )
        tags = output.labels
        if tags == tuple(IS_ENABLED_BY_BUILTIN_TAG):
            tags = tuple(tag for tag in tags if IS_ENABLED_BY_BUILTIN_TAG[tag])
        return cls(name, tags, tags, handle, tuple(map(output.labels.index, tags)))

    @property
    def settings(self) -> ModelSettings:
        return replace(self.handle, device="cpu").load().settings

    @property
    @override
    def decode_options(self) -> DecodeOptions:
        return replace(DecodeOptions.from_feature_config(self.settings.feature_config), hash_seconds=False)

    @property
    @override
    def is_lightweight(self) -> bool:
        return self.handle.device == "cpu" and not self.settings.feature_config.is_heavy

    @override
    def compute_digest(self) -> str:
        # The layout of a journal's rows depends on the enabled tags.
        model_digest = compute_model_digest(self.handle.validate(on_cluster=True))
        return hashlib.sha1(f"{model_digest} {self.output_indices}".encode()).hexdigest()

    @override
    def validate_store(self, store: Store) -> None:
        if differences := store.feature_config.describe_missing_features(self.settings.feature_config):
            raise AsctoolError(
                f"{store.path}: has {differences[0]}, but the tagger {self.name} needs {differences[1]}; "
                f"run `asctool predict AUDIO --tagger {self.name}`, or create the store with `--like {self.name}`"
            )

    @override
    def tag_stretch(self, stretch: Stretch) -> TagScores:
        settings = self.handle.load().settings
        config = settings.feature_config
        if config.frontend is None:
            raise AsctoolError(
                f"{self.name}: was trained on custom features, which asctool cannot compute; predict on a store"
            )
        batches = []
        for part in stretch.split(config.stretch_s, config.tail):
            features = get_view(settings.view).compute(Signals(part, config.frontend, self.handle.device))
            variants = list(compute_mwfd(features, config.mwfd, config.layout).values())
            batches.append(self.tag_features(variants, part.start_s, part.end_s, is_silent=not part.power.any()))
        return TagScores.concatenate(batches)

    def tag_features(self, variants: Sequence[FloatArray], start_s: float, end_s: float, is_silent: bool) -> TagScores:
        """Return the scores of the stretch from `start_s` to `end_s`, from the features of the model's `variants`."""
        model = self.handle.load()
        starts_s, ends_s = model.settings.compute_window_times(variants[0].shape[1], end_s - start_s)
        scores: FloatArray
        if is_silent:
            scores = np.zeros((len(starts_s), len(self.tags)))
        else:
            scores = self.get_scores(
                [model.predict_windows(features, index) for index, features in enumerate(variants)]
            )
        return TagScores(self.tags, start_s + starts_s, start_s + ends_s, scores)

    def get_scores(self, outputs: Sequence[WindowOutputs]) -> FloatArray:
        """Return the scores of `tags`, (windows, tags), as the mean of the model's `outputs` for its variants."""
        scores = sum((output.by_name[TAG_OUTPUT] for output in outputs[1:]), outputs[0].by_name[TAG_OUTPUT])
        return scores.take(self.output_indices, axis=1) / len(outputs)
