"""Plans and computes augmented copies of the audio in a store."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from asctool.arrays import FloatArray
from asctool.errors import (
    AsctoolError,
    InvalidInputError,
    SkipCallback,
    UsageError,
    format_count,
    format_truncated_list,
    logger,
)
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.feature_config import FeatureConfig
from asctool.features.fingerprint_index import FingerprintIndex
from asctool.features.resampling import resample
from asctool.features.stretch import SILENT_FINGERPRINT, Stretch
from asctool.files.audio.decoding import DecodeOptions, TruncatedAudioError, read_stretches
from asctool.files.sources import AUDIO_EXTENSIONS, PathLike, find_sources, unescape_path
from asctool.files.store.index import MixedInAudio, Store, StoredFile
from asctool.files.store.shards import COPY_PREFIX
from asctool.outputs.cache_key import compute_sampled_digest

_SIGNAL_STRETCH_S = 60.0
"""Only the first stretch of a noise or an impulse response is used. It can be up to 1.5 times this long."""


@lru_cache(maxsize=32)
def _load_signal(path: str, digest: str, sample_rate: int | None) -> FloatArray:
    """Return the start of a noise or an impulse response in mono, at `sample_rate` or else at the file's own rate.

    `digest` is only part of the cache key, so that a modified file is read again.
    """
    stretch = next(read_stretches(path, DecodeOptions(_SIGNAL_STRETCH_S)))
    if not stretch.mono.any():
        raise InvalidInputError("is silent; remove it")
    return resample(stretch.mono[None], stretch.sample_rate, sample_rate or stretch.sample_rate).ravel()


@dataclass(frozen=True)
class AugmentationConfig:
    """The augmented copies to compute for each clip. The instance is false if there are none."""

    speed_factors: tuple[float, ...]
    pitch_semitones: tuple[float, ...]
    snr_db: tuple[float, ...]
    noise_paths: tuple[str, ...]
    impulse_response_paths: tuple[str, ...]
    seed: int
    digests: dict[str, str]
    """The content digest of each noise and impulse response, by path."""

    def __bool__(self) -> bool:
        return bool(self.speed_factors or self.pitch_semitones or self.noise_paths or self.impulse_response_paths)

    def augment_file(
        self, stored_stretches: StoredFile, feature_config: FeatureConfig
    ) -> Iterator[dict[tuple[str, str], FloatArray]]:
        """Decode a stored file again, and yield the features of each stretch's copies, by view and variant."""
        if not self:
            return
        path = unescape_path(stored_stretches[0][0].path or "")
        stretches = read_stretches(path, DecodeOptions.from_feature_config(feature_config))
        for (entry, *_), stretch in zip(stored_stretches, stretches):
            if not entry.fingerprint:  # Silent stretches are not augmented.
                yield {}
                continue
            if stretch.compute_fingerprint() != entry.fingerprint:
                raise InvalidInputError("its audio has changed; run `asctool extract` again")
            rng = np.random.default_rng((self.seed, entry.fingerprint))
            yield {
                (view, COPY_PREFIX + name): array
                for name, samples in self._generate_copies(_select_signals(stretch, feature_config), rng)
                for (view, _), array in feature_config.compute_features(
                    replace(stretch, samples=samples)
                ).arrays.items()
            }

    def _choose_signal(self, paths: tuple[str, ...], sample_rate: int, rng: np.random.Generator) -> FloatArray:
        path = str(rng.choice(paths))
        return _load_signal(path, self.digests[path], sample_rate)

    def _generate_copies(self, stretch: Stretch, rng: np.random.Generator) -> Iterator[tuple[str, FloatArray]]:
        """Yield the name and the samples of each augmented copy of `stretch`."""
        from asctool.features import waveform

        for factor in self.speed_factors:
            yield f"speed={factor:g}", waveform.apply_speed_change(stretch.samples, factor)
        for semitones in self.pitch_semitones:
            yield f"pitch={semitones:g}", waveform.shift_pitch(stretch.samples, semitones)
        for snr_db in self.snr_db:
            noise = self._choose_signal(self.noise_paths, stretch.sample_rate, rng)
            yield f"noise={snr_db:g}", waveform.add_noise(stretch.samples, noise, snr_db, rng)
        if self.impulse_response_paths:
            impulse_response = self._choose_signal(self.impulse_response_paths, stretch.sample_rate, rng)
            yield "ir", waveform.convolve(stretch.samples, impulse_response)


def _select_signals(stretch: Stretch, config: FeatureConfig) -> Stretch:
    """Return `stretch` with the mono signal, which sets the noise level, followed by left and right if required."""
    mono = stretch.dc_removed if config.frontend and config.frontend.remove_dc else stretch.mono
    return replace(stretch, samples=np.vstack([mono, *(stretch.left_right if config.needs_stereo else ())]))


def plan_augmentation(
    store: Store,
    speed_factors: Sequence[float],
    pitch_semitones: Sequence[float],
    noise_directory: PathLike | None,
    snr_db: Sequence[float],
    impulse_response_directory: PathLike | None,
    seed: int,
    on_skip: SkipCallback,
) -> tuple[AugmentationConfig, MixedInAudio]:
    """Validate the options of `augment`, and find the noises and impulse responses.

    Return the configuration, and the fingerprints of those noises and impulse responses.
    """
    for option, values, minimum, maximum in (
        ("--speed", speed_factors, 0.5, 2),
        ("--pitch", pitch_semitones, -12, 12),
        ("--snr", snr_db, -30, 90),
    ):
        if invalid_values := [value for value in values if not minimum <= value <= maximum]:
            raise UsageError(f"{option} accepts values from {minimum} to {maximum}, not {invalid_values[0]:g}")
    noises, impulse_responses = (
        _find_usable_signals(directory, store, on_skip) if directory else {}
        for directory in (noise_directory, impulse_response_directory)
    )
    config = AugmentationConfig(
        speed_factors=tuple(speed_factors),
        pitch_semitones=tuple(pitch_semitones),
        snr_db=tuple(snr_db) if noises else (),
        noise_paths=tuple(noises),
        impulse_response_paths=tuple(impulse_responses),
        seed=seed,
        digests={path: compute_sampled_digest(path) for path in noises | impulse_responses},
    )
    if config and store.origin != "audio":
        raise AsctoolError(
            f"{store.path}: was not extracted from audio, so it has no waveforms to augment; pass only --mwfd"
        )
    if config and any(entry.is_copy for entry in store.entries):
        raise AsctoolError(f"{store.path}: already contains augmented copies; augment the store that `extract` wrote")
    signals = (noises | impulse_responses).values()
    index = FingerprintIndex.from_fingerprints([words for signal in signals for words in signal.acoustic])
    hashes = sorted({value for signal in signals for value in signal.hashes})
    return config, MixedInAudio(tuple(hashes), index.words if signals else None)


@dataclass(frozen=True)
class _SignalFingerprints:
    """The fingerprints of a noise or an impulse response."""

    hashes: list[int]
    """The stretch and per-second fingerprints."""
    acoustic: list[AcousticFingerprint]
    """The acoustic fingerprint of each stretch."""


def _find_usable_signals(directory: PathLike, store: Store, on_skip: SkipCallback) -> dict[str, _SignalFingerprints]:
    """Return the fingerprints of each usable audio file in `directory`, by path.

    Audio that is also in `store`, even as a copy, is excluded, because it could leak test clips into the training set.
    """
    store_hashes = {value for entry in store.entries for value in entry.fingerprints}
    stored_words = (store.shards.read_acoustic_fingerprint(entries[0]) for entries in store.group_by_stretch())
    store_index = FingerprintIndex.from_fingerprints([words for words in stored_words if words is not None])
    fingerprints_by_path = {}
    excluded_names = []
    for source in find_sources([str(directory)], AUDIO_EXTENSIONS, on_skip):
        try:
            _load_signal(source.path, compute_sampled_digest(source.path), None)
            fingerprints = _compute_fingerprints(source.path, store.feature_config.stretch_s)
        except (InvalidInputError, OSError) as error:
            on_skip(f"{source.name}: skipped: {error}")
            continue
        if store_hashes.isdisjoint(fingerprints.hashes) and not store_index.contains(fingerprints.acoustic).any():
            fingerprints_by_path[source.path] = fingerprints
        else:
            excluded_names.append(source.name)
    if excluded_names:
        logger.warning(
            f"Not used for augmentation, because {store.path} contains the same audio: "
            f"{format_count(len(excluded_names), 'file')} ({format_truncated_list(excluded_names)})."
        )
    if not fingerprints_by_path:
        raise AsctoolError(f"{directory}: contains no usable file; pass a directory of audio from outside the data set")
    return fingerprints_by_path


def _compute_fingerprints(path: str, stretch_s: float) -> _SignalFingerprints:
    """Return the fingerprints of the portion of a file that `_load_signal` can return."""
    hashes = []
    acoustic_fingerprints = []
    with suppress(TruncatedAudioError):
        for stretch in read_stretches(path, DecodeOptions(stretch_s)):
            if stretch.start_s >= 1.5 * _SIGNAL_STRETCH_S:
                break
            hashes += [stretch.compute_fingerprint(), *stretch.second_fingerprints]
            acoustic_fingerprints.append(stretch.acoustic_fingerprint)
    return _SignalFingerprints([value for value in hashes if value != SILENT_FINGERPRINT], acoustic_fingerprints)
