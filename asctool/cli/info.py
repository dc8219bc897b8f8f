"""The `asctool info` command."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from asctool.cli.program import options
from asctool.errors import format_truncated_list
from asctool.text_layout import escape_control_characters, format_table

_MAX_ITEM_COUNT = 60


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_value(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return format_truncated_list(map(_format_value, value), _MAX_ITEM_COUNT) or "none"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else str(value)


def _format_description(description: dict[str, Any]) -> Iterator[str]:
    """Yield one `key: value` line per entry, or a title and a table if the value is a list of records."""
    for key, value in description.items():
        title = key.replace("_", " ")
        if isinstance(value, list) and value and isinstance(value[0], dict):
            rows = [[name.replace("_", " ") for name in value[0]]]
            rows += [[_format_value(cell) for cell in row.values()] for row in value[:_MAX_ITEM_COUNT]]
            yield f"{title}:" + (
                f" (the first {_MAX_ITEM_COUNT} of {len(value)})" if len(value) > _MAX_ITEM_COUNT else ""
            )
            yield format_table(rows, indent="  ")
        else:
            yield escape_control_characters(f"{title}: {_format_value(value)}")


def run_info(
    path: Annotated[
        str, options.define_argument("PATH", "A store, a model (or `builtin`), a table, a dataset or audio.")
    ],
    as_json: options.Json = False,
    labels: options.Labels = None,
    group_by: options.GroupBy = None,
    label_regex: options.LabelRegex = None,
    label_column: options.LabelColumn = None,
    columns: options.Columns = None,
    jobs: options.Jobs = None,
) -> None:
    """Describe a store, a model or a table, or validate a dataset.

    \b
    Example:
      asctool info data/
    """
    from asctool.datasets.labels.reader import LabelOptions
    from asctool.stages.info import describe_path

    description = describe_path(
        path, LabelOptions.from_arguments(labels, group_by, label_regex, label_column, columns), jobs
    )
    print(json.dumps(description) if as_json else "\n".join(_format_description(description)))
