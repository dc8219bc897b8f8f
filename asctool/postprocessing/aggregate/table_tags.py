"""Finds the tags of a table, and the slices in which a tag is present."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from asctool.arrays import FloatArray
from asctool.arrow_utils import get_column_or_nulls, list_unique_values, to_bool_array
from asctool.errors import AsctoolError
from asctool.files.tables.columns import COLUMN_SPECS
from asctool.files.tables.schema import is_silent
from asctool.files.tables.tags import (
    TAG_PREFIX,
    TAG_THRESHOLD,
    TAGS_COLUMN,
    find_listing_rows,
    get_scored_tags,
    match_tags,
)
from asctool.postprocessing.aggregate.accumulator import PoolingAccumulator
from asctool.postprocessing.aggregate.slices import Slices
from asctool.postprocessing.aggregate.window_tables import WindowTable


def match_table_tags(windows: WindowTable, requested_names: str | Sequence[str]) -> tuple[str, ...]:
    """Return the tags that `requested_names` refer to. They have a score column in `windows`, or occur in `tags`."""
    tags = get_scored_tags(windows.column_names)
    if not tags and TAGS_COLUMN not in windows.column_names:
        raise AsctoolError(
            f"{windows.name}: has no tags for --tag; create it with `asctool predict AUDIO --windows --tagger builtin`"
        )
    names = [requested_names] if isinstance(requested_names, str) else requested_names
    if not set(names) <= set(tags):
        listed_tags = chain.from_iterable(windows.scan(_list_tags, ["file", TAGS_COLUMN]))
        tags = list(dict.fromkeys([*tags, *sorted(set(listed_tags))]))
    return tuple(match_tags(names, tags, f"the rows of {windows.name}"))


def _list_tags(batch: pa.Table) -> list[str]:
    return list_unique_values(get_column_or_nulls(batch, TAGS_COLUMN, COLUMN_SPECS[TAGS_COLUMN].dtype).flatten())


def list_timed_tags(windows: WindowTable, totals: PoolingAccumulator, requested_tags: Sequence[str]) -> Sequence[str]:
    """Return the tags that get segments or totals, if `totals` are the pooled rows of `windows`.

    A segment or a clip does not record when a tag was present.
    """
    if not to_bool_array(totals.keys["is_pooled"]).any():
        return requested_tags or get_scored_tags(windows.column_names)
    if requested_tags:
        raise AsctoolError(
            f"{windows.name}: contains segments or clips, which do not record when a tag was present; "
            "pass the output of `predict --windows`"
        )
    return []


def compute_presence(slices: Slices, tag: str) -> FloatArray:
    """Return 1 for each slice in which `tag` is present, NaN for each that was not tagged, and 0 for the others."""
    carried = slices.carried.arrays
    if (scores := carried.get(TAG_PREFIX + tag)) is None:
        return find_listing_rows(carried[TAGS_COLUMN], tag).astype(float)
    return np.where(np.isnan(scores) & ~is_silent(slices.probabilities), np.nan, scores >= TAG_THRESHOLD)
