"""Normalization and validation of class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, factorize_column, to_bool_array, to_string_array
from asctool.errors import AsctoolError, logger
from asctool.files.names import normalize_class_name
from asctool.files.tables.row_errors import describe_rows, reject_rows

_LIST_LITERAL = re.compile(r"""\[\s*(["'{].*|.*,.*|)\]|\{\s*["'].*\}|c?\(\s*["'].*\)""", re.DOTALL)
_LIST_SEPARATOR = re.compile(r"[,;|]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|(REF|VALUE|DIV/0|NUM|NULL|SPILL|CALC)!|NAME\?)")


def merge_unicode_variants(labels: Column) -> Column:
    """Convert `labels` to NFC if some of them differ only in their Unicode normalization form.

    macOS and Windows encode `café` differently, and users can neither see nor correct the difference.
    """
    codes, names = factorize_column(labels)
    nfc_names = [unicodedata.normalize("NFC", name) for name in names.to_pylist()]
    return labels if len(set(nfc_names)) == len(nfc_names) else to_string_array(nfc_names).take(codes)


def validate_class_spelling(classes: Sequence[str], origin: str, table: pa.Table | None = None) -> None:
    """Reject `classes` such as `Park` and `park`, which could be one class or two.

    If the label rows are passed as `table`, the error includes their row numbers.
    """
    spellings: dict[str, str] = {}
    for name in classes:
        if (previous_name := spellings.setdefault(normalize_class_name(name), name)) != name:
            cause = "labels differ only in letter case or spelling"
            if table is None:
                raise AsctoolError(f"{origin}: {cause} ({previous_name}, {name}); use one spelling")
            indices = [pc.index(table["label"], spelling).as_py() for spelling in (previous_name, name)]
            reject_rows(table, np.isin(np.arange(len(table)), indices), cause, "use one spelling", table["label"])


def validate_single_labels(table: pa.Table, has_plural_header: bool, is_annotation: bool) -> None:
    """Reject labels that are lists or spreadsheet error values.

    Audacity and Raven allow any text as a label, so with `is_annotation` they cause only a warning.
    """
    names = pc.unique(table["label"]).to_pylist()
    invalid_labels_by_cause = {
        "the label is a spreadsheet error value": [name for name in names if _SPREADSHEET_ERROR.fullmatch(name)],
        "the label is a list": _find_list_labels(names, has_plural_header),
    }
    for cause, invalid_labels in invalid_labels_by_cause.items():
        if invalid_labels:
            mask = to_bool_array(pc.is_in(table["label"], to_string_array(invalid_labels)))
            if not is_annotation:
                remedy = "use one class per row and one row per segment, and replace commas in class names with /"
                reject_rows(table, mask, cause, remedy, table["label"])
            logger.warning(f"{describe_rows(table, mask, cause, table['label'])}; it is read as one class.")


def _find_list_labels(names: list[str], has_plural_header: bool) -> list[str]:
    """Return the `names` that are lists of classes.

    A separator alone is not sufficient, because `Inside, small room` and `Inside, public space` are classes. A name
    with a separator is a list if the column header is a plural, if its first item is also a class, or if another name
    contains one of its items (not counting a prefix that is followed by a comma and a space).
    """
    items = {name: [normalize_class_name(item.strip()) for item in _LIST_SEPARATOR.split(name)] for name in names}
    names_by_item: dict[str, set[str]] = defaultdict(set)
    for name in names:
        for item in items[name]:
            names_by_item[item].add(name)

    def is_list(name: str) -> bool:
        compared_items = items[name][1:] if ", " in name else items[name]
        shares_item = any(len(names_by_item[item]) > 1 for item in compared_items)
        starts_with_class = any(len(items[other_name]) == 1 for other_name in names_by_item[items[name][0]])
        return len(items[name]) > 1 and (has_plural_header or shares_item or starts_with_class)

    return [name for name in names if _LIST_LITERAL.fullmatch(name) or is_list(name)]
