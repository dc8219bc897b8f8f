"""The review form of a report, in which the user confirms or corrects labels. `review.js` handles its events."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from itertools import chain
from typing import Any

import xxhash

from asctool.datasets.labels.label_set import REVIEW_COLUMN
from asctool.features.mel import compute_band_edges_hz
from asctool.files.tables.schema import PROBABILITY_PREFIX
from asctool.reports.canvas import Palette, compute_frequency_ticks
from asctool.reports.pages.excerpts import EXCERPT_FRONTEND, Excerpt
from asctool.reports.pages.page import encode_data_url, render_audio_player, render_swatch
from asctool.reports.pages.rows import FILE_INDEX_COLUMN, ReportRows

_CHOICE_COUNT = 3
_AUDIO_KEY_LENGTH = 12
_CONTROLS_HTML = """
<p>The saved CSV file contains only the rows that you confirm or change. Pass it to <code>asctool train --labels</code>.
This browser preserves your answers when you reload the page or create the report again.</p>
<p><kbd>j</kbd> next, <kbd>k</kbd> previous, <kbd>Space</kbd> play, <kbd>Enter</kbd> confirm,
<kbd>1</kbd> to <kbd>3</kbd> select a class, <kbd>e</kbd> type a class, <kbd>Esc</kbd> cancel typing,
<kbd>u</kbd> undo, <kbd>s</kbd> save.</p>
<div class="toolbar"><button id="save">Save CSV</button><button id="undo">Undo</button>
<span id="progress" role="status"></span>
<span id="storage-warning" hidden>Browser storage is unavailable. Save the CSV file before you close the page.</span>
</div>
<noscript><p>The review form requires JavaScript.</p></noscript><datalist id="classes"></datalist>
"""


@dataclass(frozen=True)
class Review:
    """The rows selected for review."""

    rows: ReportRows
    indices_by_heading: dict[str, list[int]]

    @property
    def row_indices(self) -> list[int]:
        """The indices of all selected rows, in display order."""
        return list(chain.from_iterable(self.indices_by_heading.values()))

    def render_html(self, excerpts: Mapping[int, Excerpt | None], palette: Palette) -> str:
        """Render the form as HTML, with the JSON data that `review.js` reads.

        `excerpts` has a key for each row index whose excerpt was requested. The value is None if it is unavailable.
        """
        records = {index: self.rows.read_row(index).table.to_pylist()[0] for index in self.row_indices}
        elements = [_CONTROLS_HTML]
        for heading, indices in self.indices_by_heading.items():
            cards = (self._render_card(index, records[index], excerpts, palette) for index in indices)
            elements += [f"<h3>{heading}</h3>", *cards] if indices else []
        time_columns = ["start_s", "end_s"] if self.rows.has_segments else []
        key_columns = ["file", *(["audio_id"] if any(self.rows.audio_ids) else []), *time_columns]
        audio_keys = list(map(_compute_audio_key, self.rows.audio_names))
        data = {
            "classes": self.rows.classes,
            "columns": [*key_columns, "label", *([REVIEW_COLUMN] if time_columns else [])],
            "rows": [
                {name: record[name] for name in key_columns}
                | {
                    "audioKey": audio_keys[record[FILE_INDEX_COLUMN]],
                    "prediction": record["label"] or "",
                    "choices": list(_get_top_classes(record)),
                }
                for record in records.values()
            ],
            "audioKeys": audio_keys,
        }
        data_json = json.dumps(data).replace("<", "\\u003c")  # A name must not be able to close the script element.
        return "\n".join([*elements, f'<script type="application/json" id="review-data">{data_json}</script>'])

    def _render_card(
        self, index: int, record: dict[str, Any], excerpts: Mapping[int, Excerpt | None], palette: Palette
    ) -> str:
        """Render the controls for the row `index`, whose column values are `record`."""
        time_range = f"{record['start_s']:.1f} to {record['end_s']:.1f} s" if self.rows.has_segments else ""
        location = ", ".join(filter(None, (record["file"], time_range, self.rows.format_time(index))))
        prediction = [
            *([f"<b>{render_swatch(label, palette[label])}</b>"] if (label := record["label"]) else []),
            *(f"{name} {record[name]:.2f}" for name in ("confidence", "similarity") if record.get(name) is not None),
            *(["uncertain"] if self.rows.is_uncertain[index] else []),
        ]
        choices = (
            f'<button class="choice" tabindex="-1">{escape(name)} <small>{probability:.0%}</small></button>'
            for name, probability in _get_top_classes(record).items()
        )
        excerpt = f'<div class="excerpt">{_render_excerpt(excerpts[index])}</div>' if index in excerpts else ""
        return (
            f'<div class="card" tabindex="0">{excerpt}<div><p>{escape(location)}</p>'
            f"<p>{', '.join(prediction)}</p>"
            f'<div>{"".join(choices)}</div><input list="classes" aria-label="Label" autocomplete="off">'
            '<button class="confirm">Confirm</button><button class="clear">Clear</button><output></output></div></div>'
        )


def _compute_audio_key(audio_name: str) -> str:
    """Return the short hash under which the browser stores the answers for one of `ReportRows.audio_names`."""
    return xxhash.xxh3_64_hexdigest(audio_name.encode())[:_AUDIO_KEY_LENGTH]


def _get_top_classes(record: dict[str, Any]) -> dict[str, float]:
    """Return the `_CHOICE_COUNT` most probable classes of a row, in descending order of their nonzero probabilities."""
    probabilities = {
        name.removeprefix(PROBABILITY_PREFIX): value
        for name, value in record.items()
        if name.startswith(PROBABILITY_PREFIX) and value
    }
    return dict(sorted(probabilities.items(), key=lambda item: -item[1])[:_CHOICE_COUNT])


def _render_excerpt(excerpt: Excerpt | None) -> str:
    """Render the spectrogram of `excerpt` with a frequency axis, followed by an audio player."""
    if excerpt is None:
        return "<p>No excerpt: the audio file is missing, changed or unreadable.</p>"
    positions = compute_frequency_ticks(compute_band_edges_hz(EXCERPT_FRONTEND)[1:-1])
    ticks = {f"{hz[:-1]} kHz" if hz.endswith("k") else f"{hz} Hz": position for hz, position in positions.items()}
    axis = "".join(f'<span style="bottom: {position:.0%}">{label}</span>' for label, position in ticks.items())
    image = f'<img alt="Spectrogram" src="{encode_data_url("image/jpeg", excerpt.spectrogram_jpeg)}">'
    return f'<div class="spectrogram">{image}{axis}</div>{render_audio_player(excerpt.mp3, is_tab_stop=False)}'
