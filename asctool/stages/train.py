"""The `train` stage: trains one model per fold and seed from a feature store and labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import xxhash

from asctool.datasets.labels.column_mapping import ColumnsArgument
from asctool.datasets.labels.reader import LabelOptions, LabelPaths
from asctool.device import parse_device, resolve_device
from asctool.errors import UsageError, format_count, logger
from asctool.execution.executor import Executor, create_progress_bar
from asctool.execution.job_array import JobPartition
from asctool.features.feature_config import FeatureConfig
from asctool.features.views.registry import get_view
from asctool.files.member_names import is_valid_member_name
from asctool.files.model import (
    MODEL_DIRECTORY_PATTERNS,
    Model,
    ModelSettings,
    format_model_stem,
    write_history,
    write_manifest,
    write_model,
)
from asctool.files.run_metadata import METADATA_DIRECTORY, read_directory_receipt
from asctool.files.sources import PathLike, escape_path, make_relative_path, to_path_list
from asctool.files.store.index import Store, open_store
from asctool.files.tables.reader import TableLike, to_table_list
from asctool.outputs.cache_key import build_receipt_settings, find_changed_keys
from asctool.outputs.locking import lock_output_directory
from asctool.pretrained import STUDENT_PATH, PretrainedNetwork, compute_sha256
from asctool.training.dataset import Dataset, load_dataset
from asctool.training.input_spec import InputSpec
from asctool.training.planning.splits import PlannedSplit, Splits, apply_train_list, make_splits
from asctool.training.recipe import Recipe, load_resumed_recipe, serialize_recipe

if TYPE_CHECKING:
    from asctool.training.adaptation.base_model import BaseModel
    from asctool.training.planning.plan import PlannedModel
    from asctool.training.trainer import TrainedModel, Trainer


@dataclass(frozen=True)
class _TrainingData:
    """The labeled features of a run, and the folds and seeds that it requests."""

    store: Store
    view: str
    dataset: Dataset
    splits: Splits
    fold: int | None
    seeds: range
    keep_leaks: bool

    @property
    def selected_splits(self) -> Splits:
        return self.splits if self.fold is None else {self.fold: self.splits[self.fold]}


@dataclass(frozen=True)
class _Training:
    """The models of a run, and the function that trains them from a recipe or from `--init`."""

    plans: Sequence[Any]
    train_models: Callable[[list[Any], Path], Iterator[Model]]
    """Yields one model for each of a subset of `plans`, in order. The path is the directory for checkpoints."""
    receipt_values: Mapping[str, object]
    class_count: int
    description: str


def train(
    store: PathLike,
    output: PathLike,
    *,
    labels: LabelPaths | None = None,
    init: PathLike | None = None,
    cv: bool = False,
    folds: int | None = None,
    fold: int | None = None,
    group_by: str | None = None,
    label_regex: str | None = None,
    label_column: str | None = None,
    columns: ColumnsArgument | None = None,
    keep_leaks: bool = False,
    train_list: PathLike | None = None,
    name: str | None = None,
    view: str | None = None,
    recipe: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    teachers: TableLike | Sequence[TableLike] = (),
    device: str = "auto",
    jobs: int | None = None,
    cluster: str | None = None,
    shard: str | None = None,
    force: bool = False,
) -> pa.Table:
    """Train one model per fold and seed. An interrupted run resumes from its checkpoints.

    Args:
        store: The feature store.
        output: The output directory for the models.
        labels: Label files or data set directories; later ones take precedence. By default, they are discovered in
            the directory from which the store was extracted.
        init: The model to adapt to the labels, instead of training from scratch: `builtin`, a model that was trained
            on an embedding, or an adapted model.
        cv: Train one model per fold, instead of one model on all clips.
        folds: The number of folds to create if the labels define none. Implies `cv`.
        fold: Train only this fold. Implies `cv`.
        group_by: A label column that identifies the recording, or a regular expression whose first group extracts it
            from a clip's name.
        label_regex: A regular expression that extracts the class from a clip's name.
        label_column: The column of the label file that contains the class.
        columns: The roles of the label file's columns, as for `--columns`, or as a mapping such as `{"label": 3}`.
        keep_leaks: Keep the training clips that share a recording with the fold's test clips.
        train_list: A file that lists the only clips to train on, such as an official subset. Test sets are unchanged.
        name: The system's name in the `model` column and in ensemble weights. The default is like `mono+default`.
        view: The view to train on, if the store has several.
        recipe: The name of a recipe, or a TOML file. The default is `default`, or `head` for an embedding.
        overrides: Recipe keys to override, like `--set`.
        epochs: The number of epochs, which overrides the recipe's.
        seeds: The number of models per fold.
        seed: The first seed.
        teachers: The models or prediction tables to distill: files, directories or Arrow tables.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        jobs: The number of parallel tasks. The default is one per core.
        cluster: The address of a Dask scheduler to run the tasks on.
        shard: `I/N` trains only partition I of N of the models, for job arrays.
        force: Replace an existing output that was written with other settings or by another program.

    Returns:
        A table with one row per model, and the columns `model` (its path), `fold` and `seed`.

    Example:
        >>> models = asctool.train("feats", "runs", labels="data", cv=True, recipe="instant")
    """
    # Validate the inputs and plan the models before anything is written.
    if seeds < 1 or seed < 0:
        raise UsageError(f"--seeds {seeds}, --seed {seed}: --seeds must be at least 1, and --seed at least 0")
    if name is not None and not is_valid_member_name(name):
        raise UsageError(f"--name {name!r}: use printable characters other than @, and a name other than `ensemble`")
    parse_device(device)
    feature_store = open_store(store)
    output_directory = Path(output)
    job_partition = JobPartition.parse(shard) if shard else None
    if output_directory.resolve() == feature_store.path.resolve():
        raise UsageError(f"-o {output} is the input store; pass another output directory")
    if init is None:
        view = feature_store.select_view(view)
        config = load_resumed_recipe(
            recipe or ("default" if get_view(view).is_spectrogram else "head"),
            overrides if epochs is None else {**(overrides or {}), "epochs": epochs},
            None if force else read_directory_receipt(output_directory).get("recipe"),
        )
    else:
        from asctool.training.adaptation.base_model import BaseModel  # onnx is slow to import

        _reject_with_init(recipe=recipe, set=overrides, epochs=epochs, teacher=teachers, cluster=cluster)
        base = BaseModel.load(init, feature_store)
        if view and feature_store.select_view(view) != base.model.settings.view:
            raise UsageError(f"--view {view}: {init} uses the view {base.model.settings.view}; omit --view")
        view = base.model.settings.view
    dataset = load_dataset(
        feature_store.exclude_moved_files(),
        view,
        LabelOptions.from_arguments(labels, group_by, label_regex, label_column, columns),
        allow_one_class=init is not None,
    )
    splits = make_splits(dataset, cv, folds, fold, ", ".join(to_path_list(labels or store)))
    if train_list:
        splits = apply_train_list(splits, dataset, train_list)
    seed_range = range(seed, seed + seeds)
    data = _TrainingData(feature_store, view, dataset, splits, fold, seed_range, keep_leaks)
    if init is None:
        training = _plan_recipe(data, config, teachers, device, jobs, cluster)
    else:
        training = _plan_adaptation(data, base, jobs)
    settings = build_receipt_settings(
        "train",
        {
            "store": feature_store.digest,
            "labels": _hash_repr([dataset.classes, dataset.spans.to_rows(), dataset.recordings.tolist()]),
            "folds": _hash_repr([(key, split.train.tolist(), split.test.tolist()) for key, split in splits.items()]),
            "keep_leaks": keep_leaks,
            **({"name": name} if name else {}),
            "view": view,
            **training.receipt_values,
        },
    )
    job_plans = training.plans[job_partition.index - 1 :: job_partition.count] if job_partition else training.plans

    # The jobs of an array replace only models with other settings, so that no job discards those of another one.
    if job_partition and not find_changed_keys(read_directory_receipt(output_directory), settings):
        force = False

    # Train, and write each model as soon as it is complete.
    with lock_output_directory(
        output_directory,
        settings,
        force,
        MODEL_DIRECTORY_PATTERNS,
        lock_names=[plan.stem for plan in job_plans],
        is_complete=lambda directory: all((directory / f"{plan.stem}.npz").exists() for plan in training.plans),
    ) as directory:
        pending_plans = [plan for plan in job_plans if not (directory / f"{plan.stem}.npz").exists()]
        models = training.train_models(pending_plans, directory.resolve() / METADATA_DIRECTORY)
        with create_progress_bar(len(pending_plans), "model") as progress_bar:
            for model, plan in zip(models, pending_plans):
                write_history(directory / f"{plan.stem}.history.csv", model.training.get("history", []))
                write_model(directory / f"{plan.stem}.npz", replace(model, settings=replace(model.settings, name=name)))
                progress_bar.update()

        # The manifest includes the folds that other runs wrote to this directory, but only the requested seeds.
        file_names = {key: f"{format_model_stem(*key)}.npz" for key in product(splits, seed_range)}
        file_names = {
            key: name for key, name in file_names.items() if fold in (None, key[0]) or (directory / name).exists()
        }
        write_manifest(directory, list(file_names.values()), make_relative_path(feature_store.path, output_directory))
    rows = [
        {"model": escape_path(str(output_directory / name)), "fold": model_fold, "seed": model_seed}
        for (model_fold, model_seed), name in file_names.items()
    ]
    logger.info(
        f"{output_directory}: {format_count(len(rows), 'model')} of {format_count(training.class_count, 'class')}, "
        f"{training.description}"
    )
    return pa.Table.from_pylist(rows)


def _hash_repr(value: object) -> str:
    """Hash `repr(value)`. The digest is stored in receipts, so `value` must consist of built-in types."""
    return xxhash.xxh3_128_hexdigest(repr(value).encode())


def _reject_with_init(**options: object) -> None:
    """Raise UsageError if any of `options`, which are named like their command-line flags, is set."""
    for name, value in options.items():
        if value:
            raise UsageError(f"--{name} cannot be combined with --init, which fits a linear head; omit one of them")


def _plan_adaptation(data: _TrainingData, base: BaseModel, jobs: int | None) -> _Training:
    from asctool.training.adaptation.adapter import Adapter

    adapter = Adapter(base, data.dataset, data.store, Executor(jobs))
    return _Training(
        plans=[
            PlannedSplit(fold, seed, data.dataset.select_training_clips(split, data.keep_leaks), split.test)
            for (fold, split), seed in product(data.selected_splits.items(), data.seeds)
        ],
        train_models=lambda plans, _: adapter.train_models(plans),
        receipt_values={"init": base.network.sha256},
        class_count=len(adapter.classes),
        description=f"adapted to {format_count(len(data.dataset.files), 'clip')}",
    )


def _plan_recipe(
    data: _TrainingData,
    recipe: Recipe,
    teachers: TableLike | Sequence[TableLike],
    device: str,
    jobs: int | None,
    cluster: str | None,
) -> _Training:
    from asctool.training.distillation import Teachers, require_distillable_member
    from asctool.training.learners.statistical import requires_torch
    from asctool.training.planning.plan import (
        assign_cohorts,
        build_window_dataset,
        filter_compatible_members,
        plan_models,
    )
    from asctool.training.trainer import Trainer

    if teachers:
        require_distillable_member(recipe)
    dataset = data.dataset
    feature_config = data.store.feature_config.select_view(data.view)
    recipe = filter_compatible_members(recipe, feature_config)
    window_dataset = build_window_dataset(data.store, data.view, dataset, recipe)
    plans = plan_models(dataset, window_dataset, feature_config, data.selected_splits, data.seeds, data.keep_leaks)
    specs = list(dict.fromkeys(plan.window_dataset.input_spec for plan in plans))
    uses_torch = any(requires_torch(member, spec) for member, spec in product(recipe.members, specs))
    # A member that uses a GPU or all cores cannot run in parallel with another one on the same machine.
    is_sequential = uses_torch and cluster is None and (resolve_device(device).type != "cpu" or recipe.threads == "all")
    executor = Executor(1 if is_sequential else jobs, cluster)
    code_digests = _prepare_networks(recipe, specs) if uses_torch else {"network_code": []}
    teacher_models = Teachers(to_table_list(teachers), data.store, dataset, plans, Executor(jobs)) if teachers else None
    cohort_ids = assign_cohorts(dataset, data.splits, data.keep_leaks)

    def train_models(pending_plans: list[PlannedModel], checkpoint_directory: Path) -> Iterator[Model]:
        trainer = Trainer(dataset, cohort_ids, recipe, teacher_models, device, checkpoint_directory)
        models = trainer.train_models(pending_plans, executor)
        for trained in _defer_graph_captures(models) if uses_torch else models:
            yield _export_model(trained, trainer, data.store, feature_config)
            trainer.remove_checkpoints(trained.plan)  # The caller has written the model.

    return _Training(
        plans=plans,
        train_models=train_models,
        receipt_values={
            "recipe": serialize_recipe(recipe),
            "teachers": teacher_models and teacher_models.digests,
            **code_digests,
        },
        class_count=len(dataset.classes),
        description=f"recipe {recipe.name}",
    )


def _prepare_networks(recipe: Recipe, specs: list[InputSpec]) -> dict[str, list[str]]:
    """Configure torch, and validate the custom networks for each of `specs`. Return their digests for the receipt."""
    from asctool.exporting.dry_run import validate_custom_network
    from asctool.exporting.graph import suppress_tracer_warnings
    from asctool.training.networks.custom import compute_code_digest, compute_import_digests

    suppress_tracer_warnings()
    custom_members = [member for member in recipe.members if member.is_custom]
    for member, spec in product(custom_members, specs):
        validate_custom_network(member, spec)
    import_digests = [digest for member in custom_members for digest in compute_import_digests(member.network)]
    return {
        "network_code": [compute_code_digest(member.network) for member in custom_members],
        **({"network_imports": import_digests} if import_digests else {}),
    }


def _defer_graph_captures(models: Iterator[TrainedModel]) -> Iterator[TrainedModel]:
    """Yield `models`, but finish all training before the first one whose export must not run concurrently with it."""
    from asctool.exporting.custom_graph import requires_capture

    for trained in models:
        yield from [trained, *models] if any(map(requires_capture, trained.classifiers)) else [trained]


def _export_model(trained: TrainedModel, trainer: Trainer, store: Store, feature_config: FeatureConfig) -> Model:
    """Convert the trained network to an ONNX graph, and attach its settings and training provenance."""
    from asctool.exporting.model_graph import build_model_graph
    from asctool.training.planning.provenance import add_training_provenance
    from asctool.training.uncertainty import fit_uncertainty

    dataset = trainer.dataset
    plan = trained.plan
    model = Model(
        settings=ModelSettings(
            classes=tuple(dataset.classes),
            window_s=plan.window_dataset.input_spec.frames / plan.window_dataset.frame_rate,
            feature_config=feature_config,
            pool=trainer.recipe.pool,
            recipe=trainer.recipe.name,
            fold=plan.fold,
            seed=plan.seed,
            origin=store.origin,
            notice=trainer.recipe.notice,
            uncertainty=fit_uncertainty(plan, dataset.classes, trainer.recipe, feature_config),
        ),
        graph=build_model_graph(trained, dataset.entries[0].bands, len(dataset.classes)),
        training={
            "recipe": serialize_recipe(trainer.recipe),
            "clips": len(plan.training_clips),
            "history": trained.history,
            **({"weights": trained.weights} if trainer.recipe.fit_weights else {}),
        },
    )
    networks = []
    if any(member.network == "pretrained" for member in trainer.recipe.members):
        networks.append(PretrainedNetwork("pretrained", compute_sha256(STUDENT_PATH)))
    teachers = []
    if trainer.teachers:
        teachers = trainer.teachers.list_provenance(plan)
        networks += trainer.teachers.list_networks(plan)
    settings = model.settings.add_dependencies(networks, [teacher.settings for teacher in teachers])
    return add_training_provenance(replace(model, settings=settings), plan, dataset, store, teachers)
