"""The interface of a per-file task, and the worker-side loop that batches stretches across files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self, override

from asctool.errors import InvalidInputError
from asctool.execution.chunks import Chunk, split_audio
from asctool.execution.executor import raise_if_cancelled
from asctool.features.stretch import Stretch
from asctool.files.audio.audio_id import hash_file
from asctool.files.audio.decoding import DecodeOptions, TruncatedAudioError, read_stretches
from asctool.files.audio.headers import read_header
from asctool.files.audio.metadata import FileMetadata
from asctool.files.audio.start_times import resolve_start_time
from asctool.files.sources import Source
from asctool.outputs.journal import ChunkRecord

_MAX_BATCH_STRETCH_COUNT = 16
_FULL_BATCH_SAMPLE_COUNT = 1_400_000  # 16 s of stereo at 44.1 kHz; larger batches are no faster.
_TIME_CONFLICT_NOTICE = "The start time was taken from the file name, because the header states another"
_UNKNOWN_LAYOUT_NOTICE = "Only the first of more than two channels with a signal was used (--channel selects another)"


@dataclass(frozen=True)
class FileTask[Input, Result](ABC):
    """The computation for one file, with one `Input` and one `Result` per stretch.

    A task is sent to a worker with each chunk, so it must be small and picklable.
    """

    source: Source
    time_pattern: str | None = field(default=None, kw_only=True)
    """The value of `--time-pattern`."""

    @property
    def is_lightweight(self) -> bool:
        """Whether the task's dependencies are cheap enough to load in every worker process."""
        return True

    @abstractmethod
    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks of the file. This runs in the main process."""

    def read_metadata(self) -> tuple[FileMetadata, set[str]]:
        """Return the file's metadata and its notices. This runs once, on the worker that then reads the first chunk."""
        start = resolve_start_time(self.source, self.time_pattern)
        audio_id, body_digest = (None, None) if self.source.is_stream else hash_file(self.source.path)
        metadata = FileMetadata(
            start_time=start.time.isoformat() if start.time else None,
            calibration_db=None if self.source.is_stream else read_header(self.source.path).calibration_db,
            audio_id=audio_id,
            body_digest=body_digest,
        )
        return metadata, {_TIME_CONFLICT_NOTICE} if start.overrides_header else set()

    @abstractmethod
    def read_inputs(self, chunk: Chunk) -> Iterator[Input]:
        """Yield the input for each stretch of `chunk`. This runs on a worker."""

    def get_notices(self, stretch: Input) -> set[str]:
        """Return the messages about how `stretch` was read."""
        return set()

    def count_samples(self, stretch: Input) -> int:
        """Return how many samples `stretch` adds to its batch. By default, it fills the batch."""
        return _FULL_BATCH_SAMPLE_COUNT

    @classmethod
    @abstractmethod
    def process_batch(cls, batch: list[tuple[Self, Input]]) -> list[Result]:
        """Return the result for each (task, input) pair. This runs on a worker, and is retried after an input error."""


@dataclass(frozen=True)
class AudioTask[Result](FileTask[Stretch, Result]):
    """A task whose inputs are the decoded stretches of an audio file."""

    decode_options: DecodeOptions

    @override
    def iter_chunks(self) -> Iterator[Chunk]:
        return split_audio(self.source, self.decode_options)

    @override
    def read_inputs(self, chunk: Chunk) -> Iterator[Stretch]:
        if chunk.decoded_stretches is None:
            yield from read_stretches(self.source.path, self.decode_options, chunk.start_sample, chunk.stop_sample)
        else:
            yield from chunk.decoded_stretches
        if chunk.error is not None:
            raise chunk.error

    @override
    def get_notices(self, stretch: Stretch) -> set[str]:
        return {_UNKNOWN_LAYOUT_NOTICE} if stretch.omits_active_channels else set()

    @override
    def count_samples(self, stretch: Stretch) -> int:
        return stretch.samples.size


@dataclass(frozen=True)
class ChunkTask[Result]:
    """One chunk of a file, and the task to apply to it."""

    file_task: FileTask[Any, Result]
    chunk: Chunk
    chunk_index: int


@dataclass
class ChunkResult[Result]:
    """The results, the warning and the status of one chunk."""

    source: Source
    chunk_index: int
    is_last: bool
    warning: str | None = None
    """Why the chunk was skipped or is incomplete."""
    metadata: FileMetadata = field(default_factory=FileMetadata)
    """The worker sets it for the first chunk of a file, and `run_file_tasks` copies it to the others."""
    results: list[Result] = field(default_factory=list)
    cached_record: ChunkRecord | None = None
    """Replaces `results` if a previous run processed the chunk."""
    has_failed: bool = False
    notices: set[str] = field(default_factory=set)
    """Messages about how the chunk was read. Each is logged once per run, with the files that it applies to."""

    @classmethod
    def from_record(cls, source: Source, record: ChunkRecord) -> Self:
        """Return the outcome of a chunk that a previous run stored in the journal."""
        return cls(source, record.chunk_index, record.is_last, record.warning, record.metadata, cached_record=record)

    def to_record(self, payload: bytes, version: int) -> ChunkRecord:
        """Return the journal record. `payload` is `results`, serialized in the format `version`."""
        return ChunkRecord(self.chunk_index, self.is_last, self.warning, self.metadata, payload, version)

    def mark_failed(self, error: Exception) -> None:
        """Discard `results`, and describe `error` in `warning`."""
        cause = f"{error.strerror}; check the file and its permissions" if isinstance(error, OSError) else error
        is_whole_file = self.chunk_index == 0 and self.is_last
        self.warning = f"{'skipped' if is_whole_file else 'partly skipped'}: {cause}"
        self.results = []
        self.has_failed = True


type _PendingInput[Result] = tuple[ChunkResult[Result], FileTask[Any, Result], Any]


def process_chunks[Result](tasks: list[ChunkTask[Result]]) -> list[ChunkResult[Result]]:
    """Return the outcome of each of `tasks`, whose file tasks must all have the same class.

    Short stretches are processed in batches that span files. A batch shares its NumPy calls, and keeps each step's code
    and constants in the CPU cache. A limit on its sample count bounds memory.
    """
    outcomes: list[ChunkResult[Result]] = [
        ChunkResult(task.file_task.source, task.chunk_index, task.chunk.is_last) for task in tasks
    ]
    batch: list[_PendingInput[Result]] = []
    sample_count = 0
    for task, outcome in zip(tasks, outcomes):
        try:
            if task.chunk_index == 0:
                outcome.metadata, outcome.notices = task.file_task.read_metadata()
            for stretch in task.file_task.read_inputs(task.chunk):
                raise_if_cancelled()
                outcome.notices |= task.file_task.get_notices(stretch)
                batch.append((outcome, task.file_task, stretch))
                sample_count += task.file_task.count_samples(stretch)
                if len(batch) >= _MAX_BATCH_STRETCH_COUNT or sample_count >= _FULL_BATCH_SAMPLE_COUNT:
                    _process_batch(batch)
                    batch = []
                    sample_count = 0
                if outcome.has_failed:
                    break
        except TruncatedAudioError as error:
            outcome.warning = str(error)
        except (InvalidInputError, OSError) as error:
            outcome.mark_failed(error)
    _process_batch(batch)
    return outcomes


def _process_batch[Result](batch: list[_PendingInput[Result]]) -> None:
    """Append each input's result to its outcome. After an input error, retry each input to isolate it."""
    if not (batch := [pending for pending in batch if not pending[0].has_failed]):
        return
    outcomes, file_tasks, inputs = zip(*batch)
    try:
        results = file_tasks[0].process_batch(list(zip(file_tasks, inputs)))
    except (InvalidInputError, OSError) as error:
        if len(batch) == 1:
            outcomes[0].mark_failed(error)
        else:
            for pending in batch:
                _process_batch([pending])
    else:
        for outcome, result in zip(outcomes, results, strict=True):
            outcome.results.append(result)
