"""The `asctool ensemble` command."""

from typing import Annotated

from asctool.cli.program import options


def run_ensemble(
    tables: Annotated[
        list[str], options.define_argument("TABLE...", "One table, or one directory of fold tables, per member.")
    ],
    output: options.OutputTable = None,
    format: options.Format = None,
    method: Annotated[
        str | None,
        options.define_option(
            "--method",
            metavar="NAME",
            help="mean, product, vote or select. Default: mean, or vote if there are no probabilities.",
        ),
    ] = None,
    labels: options.Labels = None,
    group_by: options.GroupBy = None,
    label_regex: options.LabelRegex = None,
    label_column: options.LabelColumn = None,
    columns: options.Columns = None,
    weights: options.Weights = None,
    save_weights: Annotated[
        str | None,
        options.define_option(
            "--save-weights", metavar="FILE", help="Save the weights selected on all folds, as JSON."
        ),
    ] = None,
    in_sample: Annotated[
        bool,
        options.define_option(
            "--in-sample", help="Apply the weights selected on all folds, as the paper did, and mark the rows `seen`."
        ),
    ] = False,
    top_k: options.TopK = None,
    min_confidence: options.MinConfidence = None,
    prune: options.Prune = False,
    force: options.Force = False,
) -> None:
    """Combine the predictions of several systems.

    \b
    Example:
      asctool ensemble lr.parquet ms.parquet --method select --labels data/ --save-weights weights.json
    """
    from asctool.stages.ensemble import ensemble

    ensemble(
        tables,
        method=method,
        labels=labels,
        weights=weights,
        save_weights=save_weights,
        in_sample=in_sample,
        group_by=group_by,
        label_regex=label_regex,
        label_column=label_column,
        columns=columns,
        top_k=top_k,
        min_confidence=min_confidence,
        output=options.resolve_output(output),
        format=format,
        prune=prune,
        force=force,
    )
