"""Detects tables that may come from different systems, but whose models belong to a member with the same name."""

from collections.abc import Sequence
from itertools import chain

from asctool.arrow_utils import list_unique_values
from asctool.errors import format_truncated_list, logger
from asctool.execution.table_scan import scan_table
from asctool.files.tables.reader import TableReader
from asctool.files.weights import get_member_name


def warn_shared_members(readers: Sequence[TableReader]) -> None:
    """Warn about each member that has different models in different tables, because they share its weight.

    A table does not record whether such models are other seeds and folds of one system, or another system.
    """
    if len(readers := [reader for reader in readers if "model" in reader.column_names]) < 2:
        return
    tables_by_member: dict[str, dict[frozenset[str], str]] = {}
    for reader in readers:
        batches = scan_table(reader, lambda batch: list_unique_values(batch["model"]), ["file", "model"])
        models = set(chain.from_iterable(batches))
        for member in sorted(set(map(get_member_name, models))):
            member_models = frozenset(model for model in models if get_member_name(model) == member)
            tables_by_member.setdefault(member, {}).setdefault(member_models, reader.name)
    for member, tables in tables_by_member.items():
        if len(tables) > 1:
            logger.warning(
                f"{format_truncated_list(tables.values())}: contain different models of the member {member}, which "
                "share its weight; if they are different systems, give each its own `train --name`."
            )
