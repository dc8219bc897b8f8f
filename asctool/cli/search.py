"""The `asctool search` command."""

from typing import Annotated

from asctool.cli.program import options


def run_search(
    queries: Annotated[
        list[str], options.define_argument("QUERY...", "Audio files or directories with examples of one sound.")
    ],
    store: Annotated[
        str, options.define_option("--store", metavar="DIR", help="The output of `asctool extract --embedding`.")
    ],
    ranges: Annotated[
        list[str] | None,
        options.define_option(
            "--range",
            metavar="START-END",
            help="Use only this time range of a query, such as 12.5-17 or 1:30-1:35. Repeatable: once per query, in "
            "order, or several times for a single query.",
        ),
    ] = None,
    limit: Annotated[int, options.define_option("--limit", metavar="N", help="The maximum number of rows.")] = 20,
    include_query: Annotated[
        bool, options.define_option("--include-query", help="Also list stretches that contain a query's own audio.")
    ] = False,
    view: Annotated[
        str | None,
        options.define_option("--view", metavar="VIEW", help="The embedding to compare, if the store has several."),
    ] = None,
    relative_to: Annotated[
        str | None,
        options.define_option("--relative-to", metavar="DIR", help="Write file paths relative to this directory."),
    ] = None,
    output: options.OutputTable = None,
    format: Annotated[
        str | None,
        options.define_option(
            "--format", metavar="NAME", help="Output format: table, tsv, csv, jsonl, parquet or audacity."
        ),
    ] = None,
    prune: Annotated[
        bool, options.define_option("--prune", help="Remove the output's rows for files that are no longer results.")
    ] = False,
    force: options.Force = False,
) -> None:
    """Find the stretches of a store that sound like an example.

    \b
    Example:
      asctool search card/0630.wav --range 1:30-1:35 --store embeddings/
    """
    from asctool.stages.search import search

    search(
        queries,
        store,
        ranges=ranges or (),
        limit=limit,
        include_query=include_query,
        view=view,
        relative_to=relative_to,
        output=options.resolve_output(output),
        format=format,
        prune=prune,
        force=force,
    )
