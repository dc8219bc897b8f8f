"""The queries of a search: audio files or time ranges of them, and their embeddings."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from asctool.arrays import FloatArray
from asctool.errors import AsctoolError, InvalidInputError, UsageError, format_count, logger
from asctool.features.feature_config import FeatureConfig
from asctool.features.stretch import Stretch
from asctool.files.audio.audio_id import compute_audio_id
from asctool.files.audio.decoding import DecodeOptions, TruncatedAudioError, probe_audio, read_stretches
from asctool.files.sources import AUDIO_EXTENSIONS, Source, find_sources, unescape_path
from asctool.files.store.shards import IndexEntry

type TimeRange = str | tuple[float, float | None]
"""`START-END` as on the command line, or the start and the end in seconds. Without an end, it lasts to the file's."""

_TIME_PATTERN = r"\d+(?::[0-5]\d){0,2}(?:\.\d+)?"
_RANGE_PATTERN = re.compile(rf"({_TIME_PATTERN})-({_TIME_PATTERN})?")
_MIN_OVERLAP_S = 0.001  # Times are rounded to samples, so adjacent ranges can overlap by less than this.


@dataclass(frozen=True)
class Query:
    """The audio of `source` from `start_s` to `end_s`."""

    source: Source
    audio_id: str
    start_s: float
    end_s: float
    """Infinite if the query lasts to the end of the file."""

    @property
    def name(self) -> str:
        """The file and any time range, for messages."""
        end = f"{self.end_s:g} s" if math.isfinite(self.end_s) else "its end"
        is_range = self.start_s or math.isfinite(self.end_s)
        return f"{self.source.name} from {self.start_s:g} s to {end}" if is_range else self.source.name

    def overlaps(self, entry: IndexEntry) -> bool:
        """Return whether the stretch of `entry` overlaps the query in the same file, or in a copy of that file."""
        if min(self.end_s, entry.end_s) - max(self.start_s, entry.start_s) < _MIN_OVERLAP_S:
            return False
        if entry.audio_id:
            return entry.audio_id == self.audio_id
        # Stores have audio IDs since format 3.
        paths = (os.path.realpath(unescape_path(path)) for path in (entry.path, entry.file) if path)
        return os.path.realpath(self.source.path) in paths


@dataclass(frozen=True)
class EmbeddedQuery:
    """The embeddings of the stretches of `query` that are not silent."""

    query: Query
    vectors: FloatArray
    """(stretches, values)"""
    durations_s: FloatArray
    fingerprints: frozenset[int]

    def shares_audio(self, entry: IndexEntry) -> bool:
        """Return whether the stretch of `entry` contains audio of the query."""
        return entry.fingerprint in self.fingerprints or self.query.overlaps(entry)


def find_queries(paths: Sequence[str], ranges: Sequence[TimeRange]) -> list[Query]:
    """Return a query for each file in `paths`. The `ranges` apply to `paths` in order, or all to a single path."""
    if not paths:
        raise UsageError("no query was specified; pass an audio file")
    if ranges and len(paths) not in (1, len(ranges)):
        raise UsageError(
            f"--range was passed {format_count(len(ranges), 'time')} for {len(paths)} queries; "
            "pass it once for each query, in order, with 0- for a whole file"
        )
    bounds_s = [_parse_range(time_range) for time_range in ranges] or [(0.0, math.inf)] * len(paths)
    queries = []
    for path, (start_s, end_s) in zip(paths if len(paths) > 1 else [paths[0]] * len(bounds_s), bounds_s):
        for source in find_sources([path], AUDIO_EXTENSIONS, logger.warning):
            if source.is_stream:
                raise UsageError(f"{source.name}: search reads files, not streams; save the audio first")
            queries.append(Query(source, compute_audio_id(source.path), start_s, end_s))
    if not queries:
        raise AsctoolError(f"{paths[0]}: cannot be read; check the path")
    return queries


def _parse_range(time_range: TimeRange) -> tuple[float, float]:
    """Return the start and the end of `time_range` in seconds. An omitted end is infinite."""
    if not isinstance(time_range, str):
        start_s = float(time_range[0])
        end_s = math.inf if time_range[1] is None else float(time_range[1])
    elif match := _RANGE_PATTERN.fullmatch(time_range):
        start_s, end_s = (_parse_time(text) if text else math.inf for text in match.groups())
    else:
        raise UsageError(f"--range {time_range!r} is not START-END; pass a value like 12.5-17, 1:30-1:35 or 90-")
    if not 0 <= start_s < end_s:
        raise UsageError(f"--range {time_range!r} is empty or negative; pass a start from 0, and a later end")
    return start_s, end_s


def _parse_time(text: str) -> float:
    """Convert seconds, `m:ss` or `h:mm:ss` to seconds."""
    return sum(float(component) * 60.0**exponent for exponent, component in enumerate(reversed(text.split(":"))))


def embed_query(query: Query, config: FeatureConfig) -> EmbeddedQuery:
    """Compute the only view of `config` for each stretch of `query`, as `extract` does for a file of that audio."""
    try:
        stretches = [
            config.compute_features(stretch) for stretch in _read_query_stretches(query, config) if stretch.power.any()
        ]
    except InvalidInputError as error:
        raise AsctoolError(f"{query.name}: {error}") from None
    if not stretches:
        raise AsctoolError(f"{query.name}: is silent; pass audio that contains the sound to search for")
    return EmbeddedQuery(
        query,
        np.stack([array.ravel() for stretch in stretches for array in stretch.arrays.values()]),
        np.array([stretch.end_s - stretch.start_s for stretch in stretches]),
        frozenset(stretch.fingerprint for stretch in stretches if stretch.fingerprint),
    )


def _read_query_stretches(query: Query, config: FeatureConfig) -> Iterator[Stretch]:
    """Yield the stretches of `query`. Its range may extend past the end of the file."""
    info = probe_audio(query.source.path)
    options = replace(DecodeOptions.from_feature_config(config), hash_seconds=False)
    if info.channel_count < (config.channel or 0):  # The query need not come from the store's recorder.
        options = replace(options, channel=None)
    duration_s = info.duration_s or math.inf
    start = round(query.start_s * info.sample_rate)
    stop = max(start + 1, round(query.end_s * info.sample_rate)) if math.isfinite(query.end_s) else None
    try:
        yield from read_stretches(query.source.path, options, start, stop)
    except TruncatedAudioError as error:
        if stop is None or query.end_s <= duration_s:
            logger.warning(f"{query.name}: {error}")
    except InvalidInputError:
        if query.start_s >= duration_s:
            raise InvalidInputError(f"the file ends at {duration_s:.2f} s; pass an earlier --range") from None
        raise
