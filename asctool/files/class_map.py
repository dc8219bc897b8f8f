"""Class maps: tables of two columns that merge, rename or drop classes. See docs/class-maps.md."""

import csv
import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self, override

from asctool.errors import AsctoolError, format_truncated_list
from asctool.files.names import match_classes, normalize_class_name
from asctool.files.sources import PathLike
from asctool.files.tables.layout import detect_layout, normalize_column_name
from asctool.files.tables.raw_reader import RawTableReader
from asctool.files.tables.row_errors import ROW_NUMBER_COLUMN
from asctool.files.tables.schema import DROPPED_CLASS

_BUILTIN_MAP_NAME = "coarse"
_COARSE_CLASSES = {
    "indoor": ("cafe", "home", "office", "shop", "station"),
    "transport": ("car", "train"),
    "outdoor": ("beach", "construction", "forest", "night", "park", "rain", "river", "street"),
}
_DROP_KEYWORDS = ("", "-", "drop")
_TARGET_WORDS = {"to", "target", "new", "mapped", "output", "group", "coarse"}
_HEADER_WORDS = {
    *_TARGET_WORDS,
    *("from", "source", "old", "original", "input", "fine", "model", "class", "label", "scene", "category", "name"),
}
_MIN_SIMILARITY = 0.75

type ClassMapSource = PathLike | Mapping[str, str | None]
type ClassMapArgument = ClassMapSource | Sequence[ClassMapSource] | None
type _Row = tuple[int, list[str]]
"""A row number and the row's cells."""


@dataclass(frozen=True)
class _Rules:
    """The rows of one class map."""

    origin: str
    targets: dict[str, str]
    """The new name of each listed class, or `DROPPED_CLASS`."""
    is_builtin: bool = False

    @classmethod
    def from_pairs(cls, origin: str, pairs: Iterable[tuple[str, str | None]]) -> Self:
        """Validate `pairs` of a class and its new name. Each name gets the spelling of its first occurrence."""
        source_spellings: dict[str, str] = {}
        target_spellings = dict.fromkeys(_DROP_KEYWORDS, DROPPED_CLASS)
        targets: dict[str, str] = {}
        for source, target in pairs:
            source = source_spellings.setdefault(normalize_class_name(source), source)
            target = target_spellings.setdefault(normalize_class_name(target or ""), target or "")
            if targets.setdefault(source, target) != target:
                raise AsctoolError(
                    f"{origin}: maps {source} both to {targets[source] or 'nothing'} and to {target or 'nothing'}; "
                    "list each class once"
                )
        if not targets:
            raise AsctoolError(f"{origin}: lists no classes; write one row per class, such as cafe,indoor")
        for source, target in targets.items():
            chained_source = source_spellings.get(normalize_class_name(target))
            if chained_source and targets[chained_source] != target:
                raise AsctoolError(
                    f"{origin}: maps {source} to {target}, and {chained_source} to "
                    f"{targets[chained_source] or 'nothing'}; write the final name in each row, or pass two class maps"
                )
        return cls(origin, targets)

    def map_names(self, names: Sequence[str]) -> list[str]:
        """Return the new name of each of `names`. A class that is merged into an unlisted one takes its spelling."""
        sources = match_classes(list(names), list(self.targets))
        unlisted = [name for name, source in zip(names, sources) if source not in self.targets]
        targets = dict(zip(self.targets, match_classes(list(self.targets.values()), unlisted)))
        return [targets.get(source, name) for name, source in zip(names, sources)]

    def validate_sources(self, classes: Collection[str], label_classes: Collection[str], owner: str) -> None:
        """Raise `AsctoolError` if a listed class is unknown, unless `classes` are already the result of this map."""
        names = {normalize_class_name(name): name for name in (*label_classes, *classes) if name != DROPPED_CLASS}
        sources = {normalize_class_name(source): source for source in self.targets}
        unknown = [key for key in sources if key not in names]
        if not unknown:
            return
        new_names = set(map(normalize_class_name, self.targets.values()))
        if self.is_builtin and names.keys() & (sources.keys() | new_names):
            return
        matches = {key: get_close_matches(key, names.keys() - sources.keys(), 1, _MIN_SIMILARITY) for key in unknown}
        is_applied = new_names <= set(map(normalize_class_name, classes)) and not any(
            key in sources and key not in new_names for key in map(normalize_class_name, classes)
        )
        if is_applied and not all(matches.values()):
            return
        key = max(unknown, key=lambda key: bool(matches[key]))
        remedy = f"choose from {format_truncated_list(sorted(names.values()), 20)}"
        if matches[key]:
            remedy = f"did you mean {names[matches[key][0]]}?"
        elif key == next(iter(sources)) and not self.is_builtin:
            remedy += ", or write a header as from,to"
        raise AsctoolError(f"{self.origin}: {sources[key]!r} is not a class of {owner}; {remedy}")


@dataclass(frozen=True)
class ClassMap:
    """The values of `--class-map`, which are applied in order."""

    _steps: tuple[_Rules, ...]

    def to_receipt(self) -> list[dict[str, str]]:
        """Return the content of the maps, for a receipt."""
        return [dict(sorted(step.targets.items())) for step in self._steps]

    def map_names(self, names: Sequence[str]) -> list[str]:
        """Return the new name of each of `names`, which is `DROPPED_CLASS` for a dropped class."""
        for step in self._steps:
            names = step.map_names(names)
        return list(names)

    def map_classes(self, classes: Sequence[str]) -> list[str]:
        """Return the sorted new names of `classes`, followed by `DROPPED_CLASS` if any class is dropped."""
        return sorted(set(self.map_names(classes)), key=lambda name: (name == DROPPED_CLASS, name))

    def validate_classes(self, classes: Sequence[str], owner: str, label_classes: Sequence[str] = ()) -> None:
        """Raise `AsctoolError` if a map lists a class that is in neither `classes` nor `label_classes`, or drops all.

        `owner` is the source of these classes, for the error message.
        """
        names = classes
        for step in self._steps:
            step.validate_sources(names, label_classes, owner)
            names = step.map_names(names)
            label_classes = step.map_names(label_classes)
        self.validate_retained_classes(classes, owner)

    def validate_retained_classes(self, classes: Sequence[str], owner: str) -> None:
        """Raise `AsctoolError` if all `classes` of `owner` are dropped."""
        if set(self.map_names(classes)) == {DROPPED_CLASS}:
            raise AsctoolError(f"--class-map drops every class of {owner}; retain at least one")


def read_class_map(argument: ClassMapArgument) -> ClassMap | None:
    """Read one or more class maps: files, mappings or the name `coarse`. Return None if there is none."""
    sources = [argument] if isinstance(argument, str | os.PathLike | Mapping) else argument
    return ClassMap(tuple(map(_read_rules, sources))) if sources else None


def _read_rules(source: ClassMapSource) -> _Rules:
    if isinstance(source, Mapping):
        return _Rules.from_pairs("the class map", source.items())
    if source == _BUILTIN_MAP_NAME:
        targets = {name: target for target, names in _COARSE_CLASSES.items() for name in names}
        return _Rules(f"--class-map {source}", targets, is_builtin=True)
    reader = _CellReader(source)
    return _Rules.from_pairs(reader.name, _parse_pairs(reader.read_rows(), reader.name))


class _CellReader(RawTableReader):
    """Reads every row of a small table. The base class would skip a first row with an empty cell as a title."""

    @override
    def _initialize_layout(self, head: str, delimiters: str, header_hints: Collection[str]) -> None:
        layout = detect_layout(head, delimiters.strip(" "))  # a header such as `class,new name` contains a space
        self._delimiter = layout.delimiter
        if len(layout.columns) == 1:  # most rows may lack their empty second cell
            self._delimiter = next((delimiter for delimiter in delimiters if delimiter in head), layout.delimiter)

    def read_rows(self) -> list[_Row]:
        """Return the rows that are neither empty nor comments. Parquet and JSON start with the row `from`, `to`."""
        if self._format != "text":
            records = self.read().drop_columns(ROW_NUMBER_COLUMN).to_pylist()
            return [
                (0, ["from", "to"]),
                *enumerate((["" if cell is None else str(cell) for cell in row.values()] for row in records), 1),
            ]
        text = io.StringIO((self._content or b"").decode(), newline="")
        reader = csv.reader(text, delimiter=self._delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise AsctoolError(f"{self.name}: cannot be read ({error}); correct the file") from None
        return [(number, cells) for number, cells in rows if any(cells) and not cells[0].startswith(("#", "sep="))]


def _split_words(cell: str) -> set[str]:
    return set(normalize_column_name(cell).split("_"))


def _split_header(rows: list[_Row]) -> tuple[list[str], list[_Row]]:
    """Return the header, which is empty if there is none, and the rows below it. Titles above it are omitted."""
    for index, (_, cells) in enumerate(rows):
        if len(filled_cells := list(filter(None, cells))) > 1:
            if _split_words(filled_cells[0]) <= _HEADER_WORDS:
                return cells, [row for row in rows[index:] if row[1] != cells]  # concatenated files repeat the header
            break
    return [], rows


def _select_columns(header: list[str], rows: list[_Row], origin: str) -> list[int]:
    """Return the indices of the class column and of the column of new names. A header can add others, such as notes."""
    if not header and all(len(cells) == 1 for _, cells in rows):
        raise AsctoolError(f"{origin}: has one column; write rows such as cafe,indoor, or other,- to drop a class")
    words = {index: _split_words(cell) for index, cell in enumerate(header) if cell}
    filled_indices = {index for _, cells in rows for index, cell in enumerate(cells) if cell}
    indices = sorted(filled_indices | words.keys())
    if len(words) > 2:
        indices = [index for index in indices if words.get(index, set()) <= _HEADER_WORDS]
    if len(indices) > 2 or (header and len(indices) < 2):
        raise AsctoolError(
            f"{origin}: has more than two columns; write a class and its new name in each row, "
            "or name these two columns from and to"
        )
    if len(indices) < 2:  # every row drops its class
        indices.append(indices[0] + 1)
    return sorted(indices, key=lambda index: bool(words.get(index, set()) & _TARGET_WORDS))


def _parse_pairs(rows: list[_Row], origin: str) -> Iterator[tuple[str, str]]:
    """Yield the class and the new name in each of `rows`."""
    header, rows = _split_header(rows)
    indices = _select_columns(header, rows, origin)
    for row_number, cells in rows:
        source, target = (cells[index] if index < len(cells) else "" for index in indices)
        if not source:
            raise AsctoolError(f"{origin}: row {row_number} has no class; fill it in or remove the row")
        yield source, target
