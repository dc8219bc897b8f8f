"""The `search` stage: finds the stretches of an embedding store that are most similar to example audio."""

import os
from collections.abc import Iterable, Sequence
from functools import partial

import pyarrow as pa

from asctool.errors import UsageError, logger, require_choice
from asctool.execution.executor import map_in_parallel
from asctool.files.sources import PathLike, to_path_list
from asctool.files.store.vectors import EmbeddingStore
from asctool.outputs.cache_key import build_receipt_settings, get_input_locations
from asctool.outputs.table_output import Output, TableOutput
from asctool.retrieval.matches import build_match_table, convert_to_annotations, find_matches
from asctool.retrieval.queries import TimeRange, embed_query, find_queries

_FORMATS = ("table", "tsv", "csv", "jsonl", "parquet", "audacity")


def search(
    queries: PathLike | Iterable[PathLike],
    store: PathLike,
    *,
    ranges: Sequence[TimeRange] = (),
    limit: int = 20,
    include_query: bool = False,
    view: str | None = None,
    relative_to: PathLike | None = None,
    output: Output = None,
    format: str | None = None,
    prune: bool = False,
    force: bool = False,
) -> pa.Table | None:
    """Find the stretches of a store that sound most like the queries.

    Args:
        queries: Audio files, or directories of them. Several queries are averaged.
        store: A store that was extracted with an embedding.
        ranges: The time range of each query, or several ranges of a single query. A range is a start and an end in
            seconds, with None for the end of the file, or text such as `1:30-1:35`. The default is the whole file.
        limit: The maximum number of rows.
        include_query: Whether to list the stretches that contain a query's own audio.
        view: The embedding to compare, such as `embedding:yamnet`, if the store has several.
        relative_to: Write the files' paths relative to this directory, instead of their names in the store.
        output: A path or a binary file to write the table to.
        format: The output format, as for `--format`. Defaults to the format of the path's extension.
        prune: Drop the output's rows for files that are no longer among the results.
        force: Replace an output that was written by another command or with other settings.

    Returns:
        The file, the times and the `similarity` of each stretch, best first, or None if there is an `output`.

    Example:
        >>> index = asctool.extract(["clip.wav"], "embeddings", embedding="builtin", stretch_s=1)
        >>> matches = asctool.search("clip.wav", "embeddings", ranges=[(0, 1)], limit=2)
    """
    if limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    if format:
        require_choice("--format", format, _FORMATS)
    query_list = find_queries(to_path_list(queries), [ranges] if isinstance(ranges, str) else ranges)
    embedding_store = EmbeddingStore.open(store, view)
    config = embedding_store.settings.feature_config
    config.validate_networks()
    settings = build_receipt_settings(
        "search",
        {
            "queries": [f"{query.audio_id}@{query.start_s}-{query.end_s}" for query in query_list],
            "store": get_input_locations([store]),
            "view": embedding_store.view,
            "limit": limit,
            "include_query": include_query,
            "relative_to": None if relative_to is None else os.path.abspath(relative_to),
            "format": format,
            "top_k": None,
            "min_confidence": None,
        },
    )
    with TableOutput(output, settings, force, prune) as destination:
        embedded_queries = list(map_in_parallel(partial(embed_query, config=config), query_list))
        matches = find_matches(embedded_queries, embedding_store, limit, include_query)
        for notice in config.notices:
            logger.info(notice)
        table = build_match_table(matches, config.channel, relative_to)
        return destination.write([convert_to_annotations(table) if format == "audacity" else table])
