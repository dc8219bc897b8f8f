"""The `asctool plot` command."""

from typing import Annotated

from asctool.cli.program import options


def run_plot(
    path: Annotated[
        str,
        options.define_argument("PATH", "A store (views), a model (training curves) or a table (timeline or scores)."),
    ],
    output: Annotated[str, options.define_option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf file.")],
    clip: Annotated[
        str | None, options.define_option("--clip", metavar="NAME", help="The clip of the store or table to plot.")
    ] = None,
    tsne: Annotated[
        str | None,
        options.define_option(
            "--tsne", metavar="STORE", help="Plot a t-SNE of the model's activations on this store's test windows."
        ),
    ] = None,
    figure: Annotated[
        str | None,
        options.define_option(
            "--figure", metavar="NAME", help="With --labels: confusion, classes, folds or reliability. Default: all."
        ),
    ] = None,
    labels: options.Labels = None,
    label_regex: options.LabelRegex = None,
    label_column: options.LabelColumn = None,
    columns: options.Columns = None,
    partial: options.Partial = False,
    allow_seen: options.AllowSeen = False,
    allow_leaks: options.AllowLeaks = False,
    force: options.Force = False,
) -> None:
    """Plot views, training curves, t-SNE, a timeline or scores.

    \b
    Example:
      asctool plot feats/ --clip park/001.wav -o views.png
    """
    from asctool.datasets.labels.reader import LabelOptions
    from asctool.stages.plot import plot

    plot(
        path,
        output,
        LabelOptions.from_arguments(labels, None, label_regex, label_column, columns),
        clip,
        tsne,
        figure,
        partial,
        allow_seen,
        allow_leaks,
        force,
    )
