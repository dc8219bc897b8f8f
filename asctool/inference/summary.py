"""The summary line that `predict` prints on a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from asctool.errors import format_count, format_truncated_list

_MAX_LISTED_CLASS_COUNT = 4


@dataclass
class PredictionSummary:
    """Running counts of the files, statuses and labels in prediction tables."""

    files: set[str] = field(default_factory=set)
    status_counts: Counter[str] = field(default_factory=Counter)
    label_counts: Counter[str] = field(default_factory=Counter)
    """Only rows with the status `ok` are counted."""

    def count_rows(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yield `tables` unchanged, and add their rows to the counts."""
        for table in tables:
            self.files.update(pc.unique(table["file"]).to_pylist())
            self.status_counts.update(table["status"].to_pylist())
            self.label_counts.update(table["label"].filter(pc.equal(table["status"], "ok")).to_pylist())
            yield table

    def format_line(self, level: str) -> str:
        """Return a line such as `3 clips: 2 ok (2 park), 1 silent.` `level` is `clip`, `window` or `segment`."""
        total = format_count(self.status_counts.total(), level)
        if level != "clip":
            total += f" of {format_count(len(self.files), 'file')}"
        ranking = sorted(self.label_counts.items(), key=lambda item: (-item[1], item[0]))
        labels = format_truncated_list((f"{count} {label}" for label, count in ranking), _MAX_LISTED_CLASS_COUNT)
        descriptions = [
            f"{self.status_counts['ok']} ok" + (f" ({labels})" if labels else ""),
            *(f"{count} {status}" for status in ("uncertain", "silent") if (count := self.status_counts[status])),
        ]
        return f"{total}: {', '.join(descriptions)}."
