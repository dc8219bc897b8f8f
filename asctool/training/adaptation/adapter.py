"""Builds the adapted models of one `train --init` call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from asctool.datasets.labels.class_names import validate_class_spelling
from asctool.errors import AsctoolError, format_truncated_list, logger
from asctool.execution.executor import Executor
from asctool.files.model import Model, ModelSettings, UncertaintyConfig
from asctool.files.store.index import Store
from asctool.training.adaptation.base_model import BaseModel
from asctool.training.adaptation.examples import Examples, compute_examples
from asctool.training.adaptation.graph import append_head
from asctool.training.adaptation.head import fit_head
from asctool.training.dataset import Dataset
from asctool.training.planning.provenance import add_training_provenance
from asctool.training.planning.splits import PlannedSplit
from asctool.training.steady_classes import is_steady_class

ADAPTED_RECIPE_NAME = "adapted"


@dataclass(frozen=True)
class Adapter:
    """Adapts `base` to the labels of `dataset`, whose features are in `store`."""

    base: BaseModel
    dataset: Dataset
    store: Store
    executor: Executor

    def __post_init__(self) -> None:
        validate_class_spelling(self.classes, "--init and the labels")

    @property
    def new_classes(self) -> list[str]:
        return [name for name in self.dataset.classes if name not in self.base.model.settings.classes]

    @property
    def classes(self) -> tuple[str, ...]:
        return (*self.base.model.settings.classes, *self.new_classes)

    @cached_property
    def examples(self) -> Examples:
        return compute_examples(self.base.model, self.dataset, self.store.shards, self.classes, self.executor)

    def train_models(self, plans: Sequence[PlannedSplit]) -> Iterator[Model]:
        """Yield the adapted model of each of `plans`."""
        if plans and self.new_classes:
            logger.info(f"New classes: {format_truncated_list(self.new_classes, 12)}.")
        return map(self._train_model, plans)

    def _train_model(self, plan: PlannedSplit) -> Model:
        examples = self.examples[np.isin(self.examples.clip, plan.training_clips)]
        if not len(examples):
            message_prefix = "" if plan.fold is None else f"Fold {plan.fold}: "
            raise AsctoolError(f"{message_prefix}there is no non-silent training audio; label more recordings")
        base_class_count = len(self.base.model.settings.classes)
        with threadpool_limits(1, "blas"):  # BLAS rounds differently with more threads.
            head = fit_head(examples, self.dataset.recordings, base_class_count, plan.seed)
        model = Model(
            settings=self._build_settings(plan),
            graph=append_head(self.base.model.graph, head, base_class_count),
            training={"clips": len(plan.training_clips), "penalty": head.penalty},
        )
        return add_training_provenance(model, plan, self.dataset, self.store, [self.base.model])

    def _build_settings(self, plan: PlannedSplit) -> ModelSettings:
        base_settings = self.base.model.settings
        scene_outputs = [replace(output, labels=self.classes) for output in base_settings.outputs[:1]]
        settings = ModelSettings(
            classes=self.classes,
            window_s=base_settings.window_s,
            short_window_s=base_settings.short_window_s,
            feature_config=self.store.feature_config.select_view(base_settings.view),
            pool=base_settings.pool,
            recipe=ADAPTED_RECIPE_NAME,
            fold=plan.fold,
            seed=plan.seed,
            origin=self.store.origin,
            uncertainty=base_settings.uncertainty and self._add_steady_classes(base_settings.uncertainty, plan),
            outputs=(*scene_outputs, *base_settings.outputs[1:]),
        )
        return settings.add_dependencies([self.base.network], [base_settings])

    def _add_steady_classes(self, uncertainty: UncertaintyConfig, plan: PlannedSplit) -> UncertaintyConfig:
        """Add the new classes whose training audio is stationary, because all of their rows would be `uncertain`."""
        spans = self.dataset.spans
        steady_classes = list(uncertainty.steady_classes)
        for name in self.new_classes:
            span_mask = np.isin(spans.clip, plan.training_clips) & (spans.label == self.dataset.classes.index(name))
            if is_steady_class([self.dataset.entries[index] for index in spans.entry[span_mask]], self.store.shards):
                steady_classes.append(name)
        return replace(uncertainty, steady_classes=tuple(steady_classes))
