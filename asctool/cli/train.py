"""The `asctool train` command."""

from typing import Annotated, Any

from asctool.cli.program import options
from asctool.errors import UsageError


def _parse_override(text: str) -> tuple[str, Any]:
    """Parse a `--set KEY=VALUE` argument. VALUE is a TOML value, or else an unquoted string."""
    import tomllib

    key, separator, value = text.partition("=")
    if not separator:
        raise UsageError(f"--set {text!r} has no '='; pass KEY=VALUE, such as --set width=0.5")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value


def run_train(
    store: Annotated[str, options.define_argument("STORE", "A feature store.")],
    output: options.OutputDirectory,
    labels: options.Labels = None,
    init: Annotated[
        str | None,
        options.define_option(
            "--init",
            metavar="MODEL",
            help="Adapt this model to the labels: builtin, a model trained on an embedding, or an adapted model.",
        ),
    ] = None,
    cv: Annotated[
        bool,
        options.define_option("--cv", help="Cross-validate: train one model per fold instead of one on all clips."),
    ] = False,
    folds: Annotated[
        int | None, options.define_option("--folds", metavar="N", help="Create N folds if the labels define none.")
    ] = None,
    fold: Annotated[int | None, options.define_option("--fold", metavar="K", help="Train only this fold.")] = None,
    group_by: options.GroupBy = None,
    label_regex: options.LabelRegex = None,
    label_column: options.LabelColumn = None,
    columns: options.Columns = None,
    keep_leaks: Annotated[
        bool,
        options.define_option(
            "--keep-leaks", help="Keep training clips that share a recording with the fold's test clips."
        ),
    ] = False,
    train_list: Annotated[
        str | None,
        options.define_option(
            "--train-list", metavar="FILE", help="Train only on the listed clips, such as an official subset."
        ),
    ] = None,
    name: Annotated[
        str | None,
        options.define_option("--name", metavar="NAME", help="The system's name in tables and in ensemble weights."),
    ] = None,
    view: Annotated[
        str | None,
        options.define_option("--view", metavar="VIEW", help="The view to train on, if the store has several."),
    ] = None,
    recipe: Annotated[
        str | None,
        options.define_option(
            "--recipe",
            metavar="NAME|FILE",
            help="default, best, instant, tiny, compact, head, han2016, han2017, dnn "
            "(the last three also with the suffix -fast), gmm2016, mlp2017 or a TOML file.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None, options.define_option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable.")
    ] = None,
    epochs: Annotated[
        int | None, options.define_option("--epochs", metavar="N", help="Override the recipe's number of epochs.")
    ] = None,
    seeds: Annotated[
        int, options.define_option("--seeds", metavar="N", help="Number of models per fold, each with its own seed.")
    ] = 1,
    seed: Annotated[int, options.define_option("--seed", metavar="N", help="The random seed of the first model.")] = 0,
    teacher: Annotated[
        list[str] | None,
        options.define_option(
            "--teacher", metavar="PATH", help="A model, a prediction table or a directory to distill. Repeatable."
        ),
    ] = None,
    device: options.Device = "auto",
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    shard: options.Shard = None,
    force: options.Force = False,
) -> None:
    """Train models on a feature store.

    Without --labels, each clip's class is the name of its directory.

    \b
    Example:
      asctool train feats/ --labels data/labels.csv --cv -o runs/
      asctool train feats/ --init builtin --labels corrections.csv -o mine/
    """
    overrides = dict(map(_parse_override, settings or []))
    from asctool.stages.train import train

    train(
        store,
        output,
        labels=labels,
        init=init,
        cv=cv,
        folds=folds,
        fold=fold,
        group_by=group_by,
        label_regex=label_regex,
        label_column=label_column,
        columns=columns,
        keep_leaks=keep_leaks,
        train_list=train_list,
        name=name,
        view=view,
        recipe=recipe,
        overrides=overrides,
        epochs=epochs,
        seeds=seeds,
        seed=seed,
        teachers=teacher or (),
        device=device,
        jobs=jobs,
        cluster=cluster,
        shard=shard,
        force=force,
    )
