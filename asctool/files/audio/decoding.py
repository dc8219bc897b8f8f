"""Decode audio into stretches, in bounded memory. Samples are counted, because a header's length can be wrong."""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import soundfile

from asctool.arrays import FloatArray
from asctool.errors import InvalidInputError, UsageError
from asctool.features.downmix import DEFAULT_DOWNMIX, ChannelSelector, DownmixRule
from asctool.features.feature_config import FeatureConfig
from asctool.features.stretch import Stretch, TailRule, group_blocks
from asctool.files.audio.headers import Header, read_header
from asctool.files.audio.second_hashes import SecondHasher
from asctool.files.audio.triggered import expand_triggered_recording
from asctool.files.audio.wav_stream import iter_stream_blocks
from asctool.files.sources import STDIN

if TYPE_CHECKING:
    from asctool.files.audio.ffmpeg import Track

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 768_000
MAX_CHANNELS = 64
_VALUES_PER_BLOCK = 1 << 20
_UNKNOWN_LENGTH = 1 << 60
_EXACT_SEEK_FORMATS = ("WAV", "WAVEX", "RF64", "W64", "AIFF", "FLAC")
_TRUNCATED_AIFF_PATTERN = re.compile(r"SSND : \d+ \(should be")  # in libsndfile's log
_AMBISONIC_PATTERN = re.compile(r"^ +format : \w+ \(Ambisonic B\)$", re.MULTILINE)  # in libsndfile's log
# For each channel of the standard order, its index in an Ogg Vorbis file, which libsndfile does not reorder.
_VORBIS_CHANNEL_INDICES = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}


class TruncatedAudioError(InvalidInputError):
    """The file is truncated or corrupt, but the stretches that were yielded before this error are valid."""


@dataclass(frozen=True)
class DecodeOptions:
    """The stretch duration and the channels to decode."""

    stretch_s: float
    channel: int | None = None
    """The 1-based number of the channel to use, or None for the downmix."""
    keep_stereo: bool = False
    """Whether a stretch contains the file's first two channels, even if the downmix uses others."""
    hash_seconds: bool = True
    """Whether to compute `Stretch.second_fingerprints`."""
    downmix: DownmixRule = DEFAULT_DOWNMIX
    tail: TailRule = "extend"

    @classmethod
    def from_feature_config(cls, config: FeatureConfig) -> Self:
        """Return the options that provide the audio that `config` requires."""
        return cls(config.stretch_s, config.channel, config.needs_stereo, downmix=config.downmix, tail=config.tail)


@dataclass(frozen=True)
class AudioInfo:
    """The properties of an audio file that can be read without decoding it."""

    sample_rate: int
    channel_count: int
    duration_s: float | None
    """The duration according to the header, if it has one."""
    sample_count: int | None = None
    """The sample count. It is set only if it was verified and the file supports exact seeking."""


def validate_channel(channel: int | None) -> None:
    """Raise a UsageError if `channel`, the value of `--channel`, is less than 1."""
    if channel is not None and channel < 1:
        raise UsageError(f"--channel counts from 1, so it cannot be {channel}")


def validate_audio_format(sample_rate: int, channel_count: int) -> None:
    """Raise `InvalidInputError` if `sample_rate` or `channel_count` is outside the supported range."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise InvalidInputError(
            f"has a sample rate of {sample_rate} Hz; resample it to between {MIN_SAMPLE_RATE} and {MAX_SAMPLE_RATE} Hz"
        )
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise InvalidInputError(f"has {channel_count} channels; convert it to between 1 and {MAX_CHANNELS} channels")


def require_finite(stretch: Stretch) -> Stretch:
    """Return `stretch`, or raise `InvalidInputError` if its downmix contains NaN or a magnitude of 1e12 or more."""
    # NaN and infinity count as clipped, so audio without clipping needs no further pass.
    if stretch.clipped_samples is not None and not -1e12 < stretch.mix.min() <= stretch.mix.max() < 1e12:
        raise InvalidInputError(f"has NaN or infinite samples before {stretch.end_s:.1f} s; repair or export it again")
    return stretch


def _open_soundfile(path: str, header: Header) -> Any:
    """Open `path` with libsndfile, or return None if FFmpeg must decode it.

    FFmpeg is used where libsndfile fails or returns wrong samples, and for Opus, which it decodes three times faster.
    """
    if header.has_excess_audio or path.lower().endswith((".mp3", ".m4a", ".aac")):
        return None
    try:
        file = soundfile.SoundFile(path.encode(errors="surrogateescape") if path[0] == "/" else path)
    except soundfile.SoundFileError:
        return None
    if file.format == "MP3" or file.subtype == "OPUS" or not 0 < file.frames < _UNKNOWN_LENGTH:
        file.close()
        return None
    return file


def _open_ffmpeg(path: str, header: Header) -> Track:
    from asctool.files.audio.ffmpeg import Track  # PyAV is slow to import

    return Track(path, ignore_length=header.has_excess_audio)


def probe_audio(path: str) -> AudioInfo:
    """Read the format and the duration of the file `path` without decoding it."""
    header = read_header(path)
    if (file := _open_soundfile(path, header)) is None:
        track = _open_ffmpeg(path, header)
        duration_s = track.duration_s and track.duration_s / header.time_expansion
        return AudioInfo(track.sample_rate * header.time_expansion, track.channel_count, duration_s)
    with file:
        sample_rate = file.samplerate * header.time_expansion
        if header.is_triggered:  # the expanded duration is unknown until the file is decoded
            return AudioInfo(sample_rate, file.channels, None)
        is_exact = file.format in _EXACT_SEEK_FORMATS and file.seekable() and _can_read_last_sample(file)
        return AudioInfo(sample_rate, file.channels, file.frames / sample_rate, file.frames if is_exact else None)


def _can_read_last_sample(file: Any) -> bool:
    try:
        file.seek(file.frames - 1)
        return len(file.read(1)) == 1
    except soundfile.SoundFileError:
        return False


@dataclass
class _Decoder:
    """Decodes one file or stream into blocks of shape (samples, channels)."""

    path: str
    downmix: DownmixRule
    sample_rate: int = 0
    """The rate at which the audio was recorded. Valid after the first block."""
    is_ambisonic: bool = False
    """Valid after the first block."""
    is_corrupt: bool = False
    """Valid after the last block."""
    unfilled_gap: tuple[float, float] | None = None
    """The value of `GapFiller.unfilled_gap`. Valid after the last block."""

    def _set_format(self, sample_rate: int, channel_count: int, is_ambisonic: bool) -> None:
        validate_audio_format(sample_rate, channel_count)
        self.sample_rate = sample_rate
        self.is_ambisonic = is_ambisonic

    def decode_stream(self) -> Generator[FloatArray]:
        """Yield blocks of at most 0.25 s from standard input or a pipe."""
        try:
            with (
                open(0 if self.path == STDIN else self.path, "rb", closefd=self.path != STDIN) as stream,
                soundfile.SoundFile(stream.fileno(), closefd=False) as file,
            ):
                self._set_format(file.samplerate, file.channels, _is_ambisonic(file))
                yield from iter_stream_blocks(file, stream)
        except soundfile.SoundFileError:
            raise InvalidInputError("is not a WAV stream; record with `arecord -t wav`, or convert it to WAV") from None

    def decode_file(self, start: int, stop: int | None) -> Generator[FloatArray]:
        """Yield the samples from `start` to `stop`. A triggered recording is expanded first."""
        header = read_header(self.path)
        if header.is_triggered and probe_audio(self.path).channel_count == 1:
            yield from _slice_blocks(expand_triggered_recording(self._decode_range(header, 0, None)), start, stop)
        else:
            yield from self._decode_range(header, start, stop)

    def _decode_range(self, header: Header, start: int, stop: int | None) -> Iterator[FloatArray]:
        """Yield the stored samples from `start` to `stop`. FFmpeg continues from wherever libsndfile fails."""
        position = start
        if (file := _open_soundfile(self.path, header)) is not None:
            with file:
                self._set_format(file.samplerate * header.time_expansion, file.channels, _is_ambisonic(file))
                # The rule `mean` includes the channel order of the releases that used it.
                is_reordered = file.subtype == "VORBIS" and self.downmix != "mean"
                channel_indices = _VORBIS_CHANNEL_INDICES.get(file.channels) if is_reordered else None
                self.is_corrupt = stop is None and (
                    header.is_truncated or bool(_TRUNCATED_AIFF_PATTERN.search(file.extra_info))
                )
                end = stop or file.frames
                try:
                    if start:
                        file.seek(start)
                    while position < end and len(block := _read_block(file, end - position)):
                        position += len(block)
                        yield block.take(channel_indices, axis=1) if channel_indices else block
                    self.is_corrupt |= position < end
                    return
                except soundfile.SoundFileError:
                    self.is_corrupt = True  # libsndfile discards the whole block, but FFmpeg can recover some of it
        track = _open_ffmpeg(self.path, header)
        self._set_format(track.sample_rate * header.time_expansion, track.channel_count, track.is_ambisonic)
        for block in _slice_blocks(track.iter_blocks(), position, stop):
            position += len(block)
            yield block
        if stop is None or position < stop:
            self.is_corrupt |= header.is_truncated or track.is_corrupt
            self.unfilled_gap = track.unfilled_gap


def _is_ambisonic(file: Any) -> bool:
    return file.channels > 2 and bool(_AMBISONIC_PATTERN.search(file.extra_info))


def _slice_blocks(blocks: Iterator[FloatArray], start: int, stop: int | None) -> Iterator[FloatArray]:
    """Yield the samples from `start` to `stop` of `blocks`, for sources that cannot seek."""
    position = 0
    for block in blocks:
        if len(selected := block[max(0, start - position) : None if stop is None else stop - position]):
            yield selected
        position += len(block)
        if stop is not None and position >= stop:
            return


def _read_block(file: Any, max_sample_count: int) -> FloatArray:
    """Read the next block, (samples, channels), as float32."""
    sample_count = min(_VALUES_PER_BLOCK // file.channels, max_sample_count)
    if file.subtype == "PCM_16":  # libsndfile copies integers several times faster than it converts them
        return np.asarray(file.read(sample_count, "int16", always_2d=True) * np.float32(2**-15))
    return np.asarray(file.read(sample_count, "float32", always_2d=True))


def build_stretches(
    blocks: Iterable[FloatArray], sample_rate: int, options: DecodeOptions, start: int = 0, is_ambisonic: bool = False
) -> Iterator[Stretch]:
    """Yield the stretches of `blocks`, (samples, channels), which begin at sample `start` of a file."""
    selector = ChannelSelector(options.downmix, options.channel, options.keep_stereo, is_ambisonic)
    hasher = SecondHasher(sample_rate, start)
    blocks = hasher.hash_blocks(blocks) if options.hash_seconds else blocks
    stretch_length = round(options.stretch_s * sample_rate)
    previous_end = start
    for offset, group in group_blocks(blocks, stretch_length, options.tail, selector.drop_unused_channels):
        stretch = selector.build_stretch(group, sample_rate, start + offset)
        stretch = replace(
            stretch,
            second_fingerprints=hasher.pop_fingerprints(stretch.end_sample),
            overlap_sample_count=previous_end - stretch.start_sample,
        )
        previous_end = stretch.end_sample
        yield require_finite(stretch)


def read_stretches(
    path: str, options: DecodeOptions, start: int = 0, stop: int | None = None, is_stream: bool = False
) -> Iterator[Stretch]:
    """Yield the stretches of `path` from sample `start` to sample `stop`.

    If the file is truncated or corrupt, `TruncatedAudioError` is raised after the last stretch. A stream always has the
    tail rule `overlap`, because `extend` would delay each stretch.
    """
    options = replace(options, tail="overlap") if is_stream else options
    decoder = _Decoder(path, options.downmix)
    with closing(decoder.decode_stream() if is_stream else decoder.decode_file(start, stop)) as remaining_blocks:
        if (first_block := next(remaining_blocks, None)) is None:
            raise InvalidInputError("contains no samples; check the recorder, or copy the file again")
        blocks = chain([first_block], remaining_blocks)
        for stretch in build_stretches(blocks, decoder.sample_rate, options, start, decoder.is_ambisonic):
            yield stretch
    if decoder.unfilled_gap:
        position_s, duration_s = decoder.unfilled_gap
        raise TruncatedAudioError(
            f"its timestamps jump by {duration_s:.0f} s at {position_s:.2f} s, which is too long for a gap; "
            "the later audio was used without it, so split the file there"
        )
    if decoder.is_corrupt:
        raise TruncatedAudioError(f"is truncated or corrupt; the decodable audio up to {stretch.end_s:.2f} s was used")
