"""The destination of a stage's table: the return value, an open file, or an output path."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Self

import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import Column, find_run_starts, to_contiguous_array
from asctool.errors import AsctoolError, SkipCallback, UsageError, format_truncated_list
from asctool.files.atomic import write_atomically
from asctool.files.sources import PathLike, Source
from asctool.files.tables.levels import format_level_columns
from asctool.files.tables.periods import PeriodTable
from asctool.files.tables.writer import apply_output_options, choose_format, write_batches
from asctool.outputs.cache_key import UNNAMED_INPUT, ReceiptSettings
from asctool.outputs.journal import Journal, has_journal, open_journal
from asctool.outputs.locking import OutputFile

Output = PathLike | IO[bytes] | None


class TableOutput(ExitStack):
    """Locks and writes a table's destination. Enter it before computing, so that an unusable output fails early."""

    def __init__(
        self, output: Output, settings: ReceiptSettings, force: bool, prune: bool = False, is_partition: bool = False
    ) -> None:
        """`settings` must contain the stage's `format`, `top_k` and `min_confidence`."""
        super().__init__()
        if (top_k := settings["top_k"]) is not None and top_k < 1:
            raise UsageError(f"--top-k must be at least 1, not {top_k}")
        if not 0 <= (settings["min_confidence"] or 0) <= 1:
            raise UsageError(f"--min-confidence must be from 0 to 1, not {settings['min_confidence']}")
        self._settings = settings
        self._prune = prune
        self._journal: Journal | None = None
        self._stream = self._file = None
        if isinstance(output, str | os.PathLike):
            self._format = choose_format(settings["format"], Path(output))
            self._file = OutputFile(Path(output), settings | {"format": self._format}, force, is_partition)
        else:
            self._stream = output
            is_terminal = output is not None and output.isatty()
            self._format = choose_format(settings["format"], None, "table" if is_terminal else "tsv")

    def __enter__(self) -> Self:
        if self._file:
            self.enter_context(self._file)
        return self

    def resume(self, sources: Sequence[Source], on_skip: SkipCallback) -> tuple[Journal | None, list[Source]]:
        """Open the journal, and return it with the sources of previous runs whose results are retained.

        The journal is None unless the output is a regular file and none of the `sources` is a stream.
        """
        file = self._file
        if file is None or file.is_stream:
            return None, []
        is_live = any(source.is_stream for source in sources)
        if file.has_results and (is_live or not has_journal(file.metadata_directory)):
            cause = "that a stream would replace" if is_live else "that cannot be added to, as they have no journal"
            raise AsctoolError(f"{file.name}: contains results {cause}; choose another -o, or replace it with --force")
        if is_live:
            return None, []
        # Imported lazily: it loads the audio libraries, which only `predict` needs.
        from asctool.outputs.resume_policy import ResumePolicy

        self._journal = self.enter_context(open_journal(file.metadata_directory))
        policy = ResumePolicy(file.name, on_skip, self._prune, protect_results=not (file.was_deleted or file.is_staged))
        retained_sources = policy.reconcile(self._journal, sources)
        file.write_receipt()
        return self._journal, retained_sources

    def write(self, batches: Iterable[pa.Table], file_width: int = 0) -> pa.Table | None:
        """Write `batches`, or return them as one table if there is no output. `file_width` is for `write_batches`."""
        settings = self._settings
        batches = (apply_output_options(batch, settings["top_k"], settings["min_confidence"]) for batch in batches)
        if self._file is not None:
            if self._journal:
                batches = self._finish_journal(batches, self._journal, self._file)
            # `OutputFile` compares the results of piped input row by row.
            elif not (self._file.is_stream or UNNAMED_INPUT in settings.get("tables", ())):
                batches = self._validate_no_results_dropped(batches, self._file)
            with self._file.write_atomically() as path, path.open("ab" if self._file.is_stream else "wb") as file:
                write_batches(batches, file, self._format, settings, file_width)
        elif self._stream is not None:
            write_batches(batches, self._stream, self._format, settings, file_width)
        else:
            return pa.concat_tables(map(format_level_columns, batches))
        return None

    def _finish_journal(self, batches: Iterable[pa.Table], journal: Journal, file: OutputFile) -> Iterator[pa.Table]:
        """Yield `batches`, then finish `journal`, so that the file never has results that the journal lacks."""
        yield from batches
        journal.finish(file.name)

    def _validate_no_results_dropped(self, batches: Iterable[pa.Table], file: OutputFile) -> Iterator[pa.Table]:
        """Yield `batches`, then raise unless they contain every clip and period of the previous version of `file`."""
        key_chunks = []
        for batch in batches:
            key_chunks.append(_get_result_keys(batch))
            yield batch
        keys = pa.table({"name": pa.chunked_array(key_chunks, pa.string())})
        keys_path = file.metadata_directory / "clips.arrow"
        if file.has_results and not self._prune and keys_path.exists():
            previous_keys = pa.ipc.open_file(keys_path.read_bytes()).read_all()["name"]
            if len(missing_keys := previous_keys.filter(pc.invert(pc.is_in(previous_keys, keys["name"])))):
                raise AsctoolError(
                    f"{file.name}: contains results that are no longer in its input "
                    f"({format_truncated_list(missing_keys[:4].to_pylist())}); "
                    "choose another -o, or drop them with --prune"
                )
        with (
            write_atomically(keys_path) as temporary_path,
            temporary_path.open("wb") as sink,
            pa.ipc.new_file(sink, keys.schema) as writer,
        ):
            writer.write_table(keys)


def _get_result_keys(batch: pa.Table) -> Column:
    """Return the clip names of `batch` or, for periods with clock times, each period's site and start time."""
    files = to_contiguous_array(batch["file"])
    if PeriodTable.matches(batch.column_names) and "start_time" in batch.column_names:
        return to_contiguous_array(pc.binary_join_element_wise(files, batch["start_time"].fill_null(""), " "))
    return files.take(find_run_starts([files], len(files)))
