"""Writers for Audacity label tracks, Raven selection tables and WebVTT subtitles."""

import html
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from asctool.arrow_utils import get_column_or_nulls, list_unique_values, to_float_array
from asctool.errors import AsctoolError, format_truncated_list
from asctool.files.tables.tags import FILE_DURATION_COLUMN

_RAVEN_HIGH_FREQUENCY_HZ = 22050
_SEPARATORS_TO_SPACES = str.maketrans("\t\r\n", "   ")


def _select_labeled_rows(batch: pa.Table, output_format: str) -> pa.Table:
    if "end_s" not in batch.column_names or batch["end_s"].null_count:
        raise AsctoolError(f"--format {output_format} needs start_s and end_s in every row; use --format tsv")
    return batch.filter(batch["label"].is_valid())


def _encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode `rows` as tab-separated lines. Neither program supports quoting, so tabs and line breaks become spaces."""
    cell_rows = (("" if cell is None else str(cell).translate(_SEPARATORS_TO_SPACES) for cell in row) for row in rows)
    return "".join("\t".join(cells) + "\n" for cells in cell_rows).encode()


def _require_single_file(batches: Iterable[pa.Table], track_name: str) -> Iterator[pa.Table]:
    """Yield `batches`, and raise as soon as they contain a second file. `track_name` describes the output."""
    files: set[str] = set()
    for batch in batches:
        files.update(list_unique_values(batch["file"]))
        if len(files) > 1:
            raise AsctoolError(
                f"{track_name} belongs to one file, but the table has {format_truncated_list(sorted(files))}; "
                "pass one file at a time, or use --format raven"
            )
        yield batch


def encode_audacity(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    """Yield an Audacity label track. Silent rows are omitted, so that a corrected track is a valid label file."""
    for batch in _require_single_file(batches, "an Audacity track"):
        rows = _select_labeled_rows(batch, "audacity")
        starts, ends = ([f"{time:.6f}" for time in to_float_array(rows[name])] for name in ("start_s", "end_s"))
        yield _encode_rows(zip(starts, ends, rows["label"].to_pylist()))


def encode_vtt(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    """Yield WebVTT subtitles with one cue per row. An uncertain label ends with `?`, and silent rows are omitted."""
    for batch_index, batch in enumerate(_require_single_file(batches, "a WebVTT track")):
        rows = _select_labeled_rows(batch, "vtt")
        columns = (get_column_or_nulls(rows, name).to_pylist() for name in ("start_s", "end_s", "label", "status"))
        cues = (
            _format_cue(start_s, end_s, f"{label}?" if status == "uncertain" else label)
            for start_s, end_s, label, status in zip(*columns)
        )
        yield (("" if batch_index else "WEBVTT\n") + "".join(cues)).encode()


def _format_cue(start_s: float, end_s: float, text: str) -> str:
    escaped_text = html.escape(text.translate(_SEPARATORS_TO_SPACES), quote=False)
    return f"\n{_format_cue_time(start_s)} --> {_format_cue_time(end_s)}\n{escaped_text}\n"


def _format_cue_time(time_s: float) -> str:
    minutes, milliseconds = divmod(round(1000 * time_s), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def encode_raven(batches: Iterable[pa.Table]) -> Iterator[bytes]:
    """Yield a Raven selection table. A selection is in its row's `channel`, or in channel 1 for a downmix."""
    for batch_index, table in enumerate(_build_selections(batches)):
        if batch_index == 0:
            yield _encode_rows([table.column_names])
        yield _encode_rows(zip(*(column.cast(pa.string()).to_pylist() for column in table.columns)))


def _build_selections(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield each batch with Raven's columns.

    Raven opens several files as one sequence, so times continue across files, and `File Offset` is the time in a file.
    """
    selection_count = 0
    file_start_s = file_duration_s = 0.0
    current_file = None
    for batch in batches:
        rows = _select_labeled_rows(batch, "raven")
        file_starts_s = []
        recorded_durations_s = to_float_array(get_column_or_nulls(batch, FILE_DURATION_COLUMN, pa.float64()))
        ends_s = np.fmax(to_float_array(batch["end_s"]), recorded_durations_s)
        for file, end_s in zip(batch["file"].to_pylist(), ends_s):
            if file != current_file:
                file_start_s += file_duration_s
                file_duration_s = 0.0
                current_file = file
            file_duration_s = max(file_duration_s, end_s)
            file_starts_s.append(file_start_s)
        offsets_s = to_float_array(pa.array(file_starts_s, pa.float64()).filter(batch["label"].is_valid()))
        yield pa.table(
            {
                "Selection": selection_count + 1 + np.arange(len(rows)),
                "View": pa.repeat("Spectrogram 1", len(rows)),
                "Channel": get_column_or_nulls(rows, "channel", pa.int64()).fill_null(1),
                "Begin Time (s)": offsets_s + to_float_array(rows["start_s"]),
                "End Time (s)": offsets_s + to_float_array(rows["end_s"]),
                "Low Freq (Hz)": pa.repeat(0, len(rows)),
                "High Freq (Hz)": pa.repeat(_RAVEN_HIGH_FREQUENCY_HZ, len(rows)),
                "Begin Path": rows["file"],
                "File Offset (s)": rows["start_s"],
                "Annotation": rows["label"],
                "Confidence": get_column_or_nulls(rows, "confidence"),
                "Status": get_column_or_nulls(rows, "status"),
            }
        )
        selection_count += len(rows)
