"""The worker tasks of `extract`, which compute the features of each stretch of a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, override

from asctool.errors import InvalidInputError
from asctool.execution.chunks import Chunk
from asctool.execution.executor import raise_if_cancelled
from asctool.execution.file_task import AudioTask, FileTask
from asctool.features.delta import STATIC
from asctool.features.feature_config import FeatureConfig, StretchFeatures
from asctool.features.stretch import SILENT_FINGERPRINT, Stretch, compute_stretch_bounds, hash_array, measure_stretches
from asctool.features.views.registry import get_view
from asctool.features.windows import estimate_logmel_power
from asctool.files import npz
from asctool.files.audio.second_hashes import SecondHasher


@dataclass(frozen=True)
class ExtractAudioTask(AudioTask[StretchFeatures]):
    """Decodes an audio file, and computes its views."""

    feature_config: FeatureConfig
    device: str

    @property
    @override
    def is_lightweight(self) -> bool:
        return not self.feature_config.is_heavy

    @classmethod
    @override
    def process_batch(cls, batch: list[tuple[Self, Stretch]]) -> list[StretchFeatures]:
        measure_stretches([stretch for _, stretch in batch], with_acoustic_fingerprint=True)
        features = []
        for task, stretch in batch:
            raise_if_cancelled()
            features.append(task.feature_config.compute_features(stretch, task.device, with_acoustic_fingerprint=True))
        return features


@dataclass(frozen=True)
class ExtractPrecomputedTask(FileTask[StretchFeatures, StretchFeatures]):
    """Splits a precomputed log-mel into stretches, and derives their views while reading it."""

    feature_config: FeatureConfig

    @override
    def iter_chunks(self) -> Iterator[Chunk]:
        yield Chunk()

    @override
    def read_inputs(self, chunk: Chunk) -> Iterator[StretchFeatures]:
        config = self.feature_config
        views = [get_view(name) for name in config.views]
        logmel = npz.read_logmel(self.source.path)
        frame_rate = config.get_frame_rate("mono")
        channel_count = max(len(view.channel_names) for view in views)
        if config.frontend and (len(logmel), logmel.shape[2]) != (channel_count, config.frontend.n_mels):
            raise InvalidInputError(
                f"has shape {' x '.join(map(str, logmel.shape))} (channels x frames x bands), but the view "
                f"{config.views[0]} with this front end requires {channel_count} x frames x {config.frontend.n_mels}; "
                "check --frontend, --view and the order of the axes"
            )
        hasher = SecondHasher.from_array(logmel.transpose(1, 0, 2), max(1, round(frame_rate)))
        stretch_frames = max(1, round(config.stretch_s * frame_rate))
        for start, stop in compute_stretch_bounds(logmel.shape[1], stretch_frames, config.tail):
            frames = logmel[:, start:stop]
            power = estimate_logmel_power(frames)
            yield StretchFeatures(
                start_s=start / frame_rate,
                end_s=stop / frame_rate,
                fingerprint=hash_array(frames) if power.any() else SILENT_FINGERPRINT,
                power=power,
                arrays={(view.name, STATIC): view.derive_from_logmel(frames) for view in views},
                second_fingerprints=hasher.pop_fingerprints(stop),
            )

    @classmethod
    @override
    def process_batch(cls, batch: list[tuple[Self, StretchFeatures]]) -> list[StretchFeatures]:
        return [features for _, features in batch]
