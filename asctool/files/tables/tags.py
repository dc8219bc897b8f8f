"""The tag columns of a prediction table. In every row, `tags` lists a tag if and only if its score reaches 0.5."""

import difflib
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrays import BoolArray, FloatArray
from asctool.arrow_utils import Column, to_bool_array, to_float_array, to_nullable_array, to_string_array
from asctool.errors import UsageError, format_truncated_list

TAGS_COLUMN = "tags"
TAG_PREFIX = "tag_"
TAG_THRESHOLD = 0.5
TAG_SECONDS_PREFIX = "tagseconds_"
TAG_ENERGY_PREFIX = "tagenergy_"
FILE_DURATION_COLUMN = "file_duration_s"
"""A column of tag timelines, whose segments do not extend to the end of their file."""
_MAX_LISTED_TAG_COUNT = 16
_MAX_SUGGESTION_COUNT = 3


def get_scored_tags(column_names: Iterable[str]) -> list[str]:
    """Return the tags that have a score column among `column_names`, in column order."""
    return [name.removeprefix(TAG_PREFIX) for name in column_names if name.startswith(TAG_PREFIX)]


def build_score_columns(tags: Sequence[str], scores: FloatArray) -> dict[str, Column]:
    """Return the column `tag_<name>` for each of `tags`, from `scores` of shape (rows, tags). NaN becomes null."""
    return {TAG_PREFIX + tag: to_nullable_array(values) for tag, values in zip(tags, np.ascontiguousarray(scores.T))}


def build_tag_lists(tags: Sequence[str], present_mask: BoolArray) -> Column:
    """Return the column `tags` for `present_mask`, (rows, tags). Lists are sorted, and null instead of empty."""
    order = np.array(sorted(range(len(tags)), key=tags.__getitem__))
    rows, ranks = np.nonzero(present_mask[:, order])
    offsets = np.searchsorted(rows, np.arange(len(present_mask) + 1))
    items = to_string_array(list(tags)).take(order[ranks])
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array(np.diff(offsets) == 0))


def find_listing_rows(tag_lists: Column, tag: str) -> BoolArray:
    """Return the mask of the rows of the column `tags` that list `tag`."""
    mask = np.zeros(len(tag_lists), bool)
    mask[pc.list_parent_indices(tag_lists).to_numpy()[to_bool_array(pc.equal(pc.list_flatten(tag_lists), tag))]] = True
    return mask


def find_top_tags(table: pa.Table) -> list[str | None]:
    """Return the tag with the highest score in each row of `table`, or None if no scored tag is present."""
    tags = get_scored_tags(table.column_names)
    scores = np.nan_to_num(np.column_stack([to_float_array(table[TAG_PREFIX + tag]) for tag in tags]))
    return [tags[row.argmax()] if row.max() >= TAG_THRESHOLD else None for row in scores]


def match_tags(requested_names: str | Iterable[str], tags: Sequence[str], owner: str, remedy: str = "") -> list[str]:
    """Return those of `tags` that `requested_names` refer to, ignoring case and punctuation if that is unambiguous.

    An unknown name raises `UsageError`, whose message names the `owner` of the tags and ends with `remedy`.
    """
    matches = []
    for name in [requested_names] if isinstance(requested_names, str) else requested_names:
        candidates = [name] if name in tags else [tag for tag in tags if _normalize_name(tag) == _normalize_name(name)]
        if len(candidates) != 1:
            raise UsageError(f"--tag {name!r} is not a tag of {owner}; {_format_suggestion(name, tags)}{remedy}")
        matches += candidates
    return [tag for tag in tags if tag in matches]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip()


def _format_suggestion(name: str, tags: Sequence[str]) -> str:
    """Suggest the `tags` that contain the words of `name` or have a similar spelling, or else list the first ones."""
    key = _normalize_name(name)
    tag_by_key = {_normalize_name(tag): tag for tag in tags}
    keys = [tag_key for tag_key in tag_by_key if f" {key} " in f" {tag_key} "]
    if keys := keys or difflib.get_close_matches(key, tag_by_key, _MAX_SUGGESTION_COUNT):
        return f"use {' or '.join(repr(tag_by_key[tag_key]) for tag_key in keys[:_MAX_SUGGESTION_COUNT])}"
    return f"choose from {format_truncated_list(map(repr, tags), _MAX_LISTED_TAG_COUNT)}" if tags else "they list none"
