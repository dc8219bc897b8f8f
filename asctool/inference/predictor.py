"""Applies a model set to audio files or stores, and yields the window rows of each file in order."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain

from asctool.errors import AsctoolError, SkipCallback, format_count, format_truncated_list, logger
from asctool.execution.executor import Executor, create_progress_bar
from asctool.execution.job_array import JobPartition
from asctool.execution.scheduler import run_file_tasks
from asctool.files.audio.decoding import DecodeOptions
from asctool.files.sources import PathLike, Source, format_display_name, unescape_path
from asctool.files.store.index import Store
from asctool.files.store.shards import IndexEntry
from asctool.inference.model_set import ModelSet
from asctool.inference.tagging.model import ModelTagger
from asctool.inference.tasks import ModelsByIndex, PredictAudioTask, StoredInput, predict_stored_batch
from asctool.inference.window_rows import ROWS_VERSION, Familiarity, FileRows, concatenate_rows, deserialize_rows
from asctool.outputs.journal import Journal

_ROWS_PER_TABLE = 1 << 14
_STORED_BATCH_DURATION_S = 12.0  # Bounds the memory of a batch of stored stretches.
_MIN_STORED_BATCH_COUNT = 64  # Keeps all workers busy on a small store.


@dataclass(frozen=True)
class Predictor:
    """Assigns models to files, and runs them on `executor`."""

    model_set: ModelSet
    held_out: bool
    partition: JobPartition | None
    executor: Executor

    def predict_files(
        self,
        sources: list[Source],
        retained_sources: list[Source],
        decode_options: DecodeOptions,
        time_pattern: str | None,
        on_skip: SkipCallback,
        journal: Journal | None,
    ) -> Iterator[FileRows]:
        """Yield the rows of each chunk of the audio files `sources` and `retained_sources`.

        Chunks in `journal`, which include all of `retained_sources`, are not computed again. New ones are added to it.
        """
        models_by_file = self._assign_models([source.name for source in (*sources, *retained_sources)])
        tasks = [
            PredictAudioTask(
                source,
                decode_options,
                models_by_file[source.name],
                self.model_set.row_dtype,
                self.model_set.tagger,
                time_pattern=time_pattern,
            )
            for source in sources
            if source.name in models_by_file
        ]
        for chunk in run_file_tasks(
            tasks, retained_sources, self.executor, on_skip, journal.get_reusable_records if journal else None
        ):
            if chunk.cached_record:
                rows = deserialize_rows(
                    chunk.cached_record.payload, chunk.cached_record.version, self.model_set.row_dtype
                )
            else:
                rows = concatenate_rows(chunk.results, self.model_set.row_dtype)
                if journal and not chunk.has_failed:
                    journal.add(chunk.source, chunk.to_record(rows.tobytes(), ROWS_VERSION))
            yield FileRows(chunk.source.name, chunk.metadata, rows, chunk.is_last)

    def predict_stores(self, stores: list[Store], relative_to: PathLike | None) -> Iterator[FileRows]:
        """Yield the rows of each stretch in `stores`. With `relative_to`, file names are paths relative to it."""
        files = [file for store in stores for file in store.files]
        if len(set(files)) < len(files):
            raise AsctoolError(
                f"{format_truncated_list(store.path for store in stores)}: contain clips with the same names; "
                "predict on one store at a time"
            )
        models_by_file = self._assign_models(files)
        tagger = self.model_set.tagger
        assert tagger is None or isinstance(tagger, ModelTagger)  # `Tagger.validate_store` rejects the others
        inputs = [
            StoredInput(
                entries,
                store.shards,
                store.origin,
                store.feature_config,
                models_by_file[entries[0].file],
                overlap_s,
                tagger,
            )
            for store in stores
            for entries, overlap_s in _iter_stretches(store)
            if entries[0].file in models_by_file
        ]
        max_batch_size = int(_STORED_BATCH_DURATION_S / max(store.feature_config.stretch_s for store in stores))
        batches = batched(inputs, max(1, min(max_batch_size, len(inputs) // _MIN_STORED_BATCH_COUNT)), strict=False)
        results = self.executor.map(
            partial(predict_stored_batch, row_dtype=self.model_set.row_dtype),
            batches,
            get_task_name=lambda batch: format_truncated_list(
                dict.fromkeys(stored.entries[0].file for stored in batch)
            ),
        )
        entries = [stored.entries[0] for stored in inputs]
        next_files = [*(entry.file for entry in entries[1:]), None]
        with create_progress_bar(len(inputs), "stretch") as progress_bar:
            for rows, entry, next_file in zip(chain.from_iterable(results), entries, next_files):
                path = entry.path or entry.file
                name = entry.file if relative_to is None else format_display_name(unescape_path(path), relative_to)
                progress_bar.update()
                yield FileRows(name, entry.metadata, rows, next_file != entry.file, entry.file)

    def _assign_models(self, files: list[str]) -> dict[str, ModelsByIndex]:
        """Return the models for each of `files`. Files in other partitions of a job array are omitted."""
        return {
            file: models
            for file, models in self.model_set.assign_models(files, self.held_out).items()
            if not self.partition or self.partition.contains(file)
        }


def _iter_stretches(store: Store) -> Iterator[tuple[list[IndexEntry], float]]:
    """Yield the entries of each stretch in `store`, and its `StretchFeatures.overlap_s`."""
    for stretches in store.group_by_file():
        previous_end_s = 0.0
        for entries in stretches:
            overlap_s = max(0, previous_end_s - entries[0].start_s) if store.feature_config.tail == "overlap" else 0
            yield entries, overlap_s
            previous_end_s = entries[0].end_s


def batch_file_rows(
    files: Iterator[FileRows], can_split: Callable[[str], bool], interval_s: float
) -> Iterator[list[FileRows]]:
    """Group `files` into batches, because building a table costs about the same for one file as for thousands.

    A batch ends when it is full or `interval_s` has elapsed, but within a file only if `can_split` returns true for its
    name. If there are no rows at all, one batch without rows is yielded.
    """
    batch: list[FileRows] = []
    row_count = 0
    is_first_batch = True
    batch_start_time = time.monotonic()
    for file in files:
        batch.append(file)
        row_count += len(file.rows)
        should_flush = row_count >= _ROWS_PER_TABLE or time.monotonic() - batch_start_time >= interval_s
        if row_count and should_flush and (file.is_last or can_split(file.name)):
            yield batch
            batch = []
            row_count = 0
            is_first_batch = False
            batch_start_time = time.monotonic()
    if row_count or is_first_batch:
        yield batch


def warn_low_bandwidth_files(files: Iterator[FileRows], model_set: ModelSet) -> Iterator[FileRows]:
    """Yield `files` unchanged. Then log one warning that lists those whose bandwidth is below the minimum."""
    names: dict[str, None] = {}
    for file in files:
        if Familiarity.LOW_BANDWIDTH in file.rows["familiarity"]:
            names[file.name] = None
        yield file
    if names:
        required_hz = max(
            model.settings.uncertainty.min_bandwidth_hz for model in model_set.models if model.settings.uncertainty
        )
        logger.warning(
            f"Marked uncertain because the bandwidth is below the {required_hz / 1000:.1f} kHz that the model "
            f"requires: {format_count(len(names), 'file')} ({format_truncated_list(names)}). "
            "Record at a higher sample rate, or train on audio of this bandwidth."
        )
