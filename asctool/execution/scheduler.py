"""Distributes the chunks of per-file tasks to workers, and skips the chunks that previous runs completed."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from asctool.errors import SkipCallback, format_count, format_truncated_list, logger
from asctool.execution.executor import Executor, batch_by_size, create_progress_bar
from asctool.execution.file_task import ChunkResult, ChunkTask, FileTask, process_chunks
from asctool.files.audio.metadata import FileMetadata
from asctool.files.sources import Source
from asctool.outputs.journal import ChunkRecord

_MAX_GROUP_BYTES = 8 << 20
_MAX_GROUP_SIZE = 64
_MIN_GROUP_COUNT = 64
_SMALL_FILE_BYTES = 1 << 20
_MIN_FILE_COUNT_FOR_PROCESSES = 500

CacheLookup = Callable[[Source], list[ChunkRecord]]
"""Returns the chunks of a file that previous runs completed."""


def run_file_tasks[Result](
    tasks: Sequence[FileTask[Any, Result]],
    retained_sources: Sequence[Source],
    executor: Executor,
    on_skip: SkipCallback,
    get_cached_records: CacheLookup | None,
) -> Iterator[ChunkResult[Result]]:
    """Yield the outcome of every chunk, ordered by file name and time. Pass each file's first warning to `on_skip`.

    Cached chunks are not computed again. Of `retained_sources`, only those are yielded, even if one has a task.
    """
    retained_names = {source.name for source in retained_sources}
    tasks = [task for task in tasks if task.source.name not in retained_names]
    reported_names: set[str] = set()
    metadata_by_name: dict[str, FileMetadata] = {}
    names_by_notice: dict[str, set[str]] = {}
    with create_progress_bar(len(tasks) + len(retained_sources), "file") as progress_bar:
        for outcome in _iter_outcomes(tasks, retained_sources, executor, get_cached_records):
            outcome.metadata = metadata_by_name.setdefault(outcome.source.name, outcome.metadata)
            if outcome.is_last:
                del metadata_by_name[outcome.source.name]
            if outcome.warning and outcome.source.name not in reported_names:
                reported_names.add(outcome.source.name)
                on_skip(f"{outcome.source.name}: {outcome.warning}")
            for notice in outcome.notices:
                names_by_notice.setdefault(notice, set()).add(outcome.source.name)
            if outcome.chunk_index:
                progress_bar.set_postfix_str(f"chunk {outcome.chunk_index + 1}", refresh=False)
            progress_bar.update(outcome.is_last)
            yield outcome
    for notice, names in sorted(names_by_notice.items()):
        logger.warning(f"{notice}: {format_count(len(names), 'file')} ({format_truncated_list(sorted(names))}).")


def _iter_outcomes[Result](
    tasks: Sequence[FileTask[Any, Result]],
    retained_sources: Sequence[Source],
    executor: Executor,
    get_cached_records: CacheLookup | None,
) -> Iterator[ChunkResult[Result]]:
    """Merge the cached chunks with those that the workers compute, in order."""
    files = [*((task.source, task) for task in tasks), *((source, None) for source in retained_sources)]
    queue: deque[ChunkResult[Result] | None] = deque()  # None is a placeholder for a chunk that a worker computes.

    def iter_pending_chunks() -> Iterator[ChunkTask[Result]]:
        for source, task in sorted(files, key=lambda file: file[0].name):
            records = get_cached_records(source) if get_cached_records else []
            cached = {record.chunk_index: ChunkResult[Result].from_record(source, record) for record in records}
            if task is None:
                # A previous run reported the warnings. If it did not finish the file, the last cached chunk ends it.
                queue.extend(
                    replace(outcome, warning=None, is_last=index == max(cached)) for index, outcome in cached.items()
                )
            elif records and records[-1].is_last and records[-1].chunk_index == len(records) - 1:
                queue.extend(cached.values())
            else:
                for chunk_index, chunk in enumerate(task.iter_chunks()):
                    queue.append(cached.get(chunk_index))
                    if chunk_index not in cached:
                        yield ChunkTask(task, chunk, chunk_index)

    # Small files are sent in groups, because dispatching one costs about as much as processing it.
    max_group_size = min(_MAX_GROUP_SIZE, len(tasks) // _MIN_GROUP_COUNT + 1)
    groups = batch_by_size(iter_pending_chunks(), _get_chunk_size, _MAX_GROUP_BYTES, max_group_size)
    results = executor.map(process_chunks, groups, _should_use_processes(tasks), _format_file_names)
    for outcome in chain.from_iterable(results):
        yield from iter(queue.popleft, None)
        yield outcome
    yield from filter(None, queue)


def _format_file_names(tasks: list[ChunkTask[Any]]) -> str:
    return format_truncated_list(dict.fromkeys(task.file_task.source.name for task in tasks))


def _get_chunk_size(task: ChunkTask[Any]) -> int:
    """Return the size in bytes of the file of `task`. A decoded chunk counts as a full group, to be sent at once."""
    return task.file_task.source.size if task.chunk.decoded_stretches is None else _MAX_GROUP_BYTES


def _should_use_processes(tasks: Sequence[FileTask[Any, Any]]) -> bool:
    """Return whether there are enough small files to justify worker processes, which take 0.5 s to start.

    Threads are sufficient for long files, because most of their time is spent in NumPy, without the GIL.
    """
    small_tasks = [task for task in tasks if 0 < task.source.size < _SMALL_FILE_BYTES]
    return len(small_tasks) >= max(_MIN_FILE_COUNT_FOR_PROCESSES, len(tasks) / 2) and small_tasks[0].is_lightweight
