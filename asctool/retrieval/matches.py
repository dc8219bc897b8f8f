"""Selects the stretches that are most similar to the queries, and builds their table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray, IntArray
from asctool.errors import AsctoolError, format_count, logger
from asctool.files.sources import PathLike, format_display_name, unescape_path
from asctool.files.store.shards import IndexEntry
from asctool.files.store.vectors import EmbeddingStore
from asctool.files.tables.columns import COLUMN_SPECS, sort_columns
from asctool.postprocessing.aggregate.clock import Clock
from asctool.retrieval.queries import EmbeddedQuery
from asctool.retrieval.similarity import compute_similarities

_CANDIDATE_FACTOR = 4  # Reading the index costs far more than reading additional rows of it.


@dataclass(frozen=True)
class Match:
    """A stretch of the store, and its similarity to the queries."""

    entry: IndexEntry
    similarity: float


def find_matches(
    queries: Sequence[EmbeddedQuery], store: EmbeddingStore, limit: int, include_query: bool
) -> list[Match]:
    """Return the `limit` best matches, best first. Unless `include_query`, the queries' own audio is omitted."""
    reader = store.locate_vectors(queries[0].vectors.shape[1])
    if not len(reader):
        raise AsctoolError(f"{store.settings.path}: contains only silence; search another store")
    similarities = compute_similarities(queries, reader)
    candidate_count = limit + sum(len(query.vectors) for query in queries)
    matches: list[Match] = []
    is_exhausted = False
    while len(matches) < limit and not is_exhausted:
        candidate_count *= _CANDIDATE_FACTOR
        is_exhausted = candidate_count >= len(reader)
        matches = []
        omitted_count = 0
        for match in _read_candidates(store, reader.locations["row"], similarities, candidate_count):
            if len(matches) == limit:
                break
            if not include_query and any(query.shares_audio(match.entry) for query in queries):
                omitted_count += 1
            else:
                matches.append(match)
    if not matches:
        raise AsctoolError(f"{store.settings.path}: contains only the query's own audio; list it with --include-query")
    if omitted_count:
        logger.info(f"Omitted {format_count(omitted_count, 'match')} with the query's own audio; see --include-query.")
    return matches


def _read_candidates(store: EmbeddingStore, row_numbers: IntArray, similarities: FloatArray, count: int) -> list[Match]:
    """Return about `count` matches, best first, without the old entries of moved files."""
    ranks = np.minimum([count, 2 * count], len(similarities)) - 1
    ranking = np.argpartition(-similarities, ranks)
    # Ties are included, because a moved file is recognized by comparing the stretches of its old and new entries.
    indices = ranking[: ranks[1] + 1]
    indices = indices[similarities[indices] >= similarities[ranking[ranks[0]]]]
    indices = indices[np.argsort(row_numbers[indices])]
    entries = store.read_entries(row_numbers[indices])
    retained_files = set(replace(store.settings, entries=entries).exclude_moved_files().files)
    matches = map(Match, entries, similarities[indices].tolist())
    return sorted(
        (match for match in matches if match.entry.file in retained_files),
        key=lambda match: (-match.similarity, match.entry.file, match.entry.start_s),
    )


def build_match_table(matches: Sequence[Match], channel: int | None, relative_to: PathLike | None) -> pa.Table:
    """Return a row for each of `matches`. `channel` is the store's setting, which rows lack before format 3."""
    rows = []
    for match in matches:
        entry = match.entry
        path = unescape_path(entry.path or entry.file)
        row = {
            "file": entry.file if relative_to is None else format_display_name(path, relative_to),
            "level": "segment",
            "start_s": entry.start_s,
            "end_s": entry.end_s,
            "similarity": round(match.similarity, 6),  # The further digits are rounding errors of float32.
            "audio_id": entry.audio_id,
            "channel": entry.channel or channel,
        }
        if clock := Clock.from_row(entry.file, entry.start_time, 0, None):
            row |= {"start_time": clock.format_time(entry.start_s), "end_time": clock.format_time(entry.end_s)}
        rows.append(row)
    names = sort_columns({name for row in rows for name in row})
    return pa.Table.from_pylist(rows, pa.schema((name, COLUMN_SPECS[name].dtype) for name in names))


def convert_to_annotations(matches: pa.Table) -> pa.Table:
    """Return the rows of `matches` in time order, with the similarity as their `label`."""
    rows = matches.sort_by([("file", "ascending"), ("start_s", "ascending")])
    return rows.append_column("label", pa.array([f"{value:.3f}" for value in rows["similarity"].to_pylist()]))
