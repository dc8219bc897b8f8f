"""Window statistics from the activations of the pretrained student network that is included in asctool."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from asctool.arrays import FloatArray
from asctool.features import mel
from asctool.features.frontend import Frontend
from asctool.pretrained import STUDENT_PATH
from asctool.training.input_spec import InputSpec
from asctool.training.networks.layers import build_pooling_matrix, call_with_seed
from asctool.training.networks.student import DB_TO_LOG_LOUDNESS, FRONTEND, Student, normalize_loudness

_FIRST_POOLED_LAYER = 2
_FREQUENCY_GRID_SIZE = 8000
_LOUDNESS_EXPONENT = 1.5  # weights loud frames more, so that the silence around a short sound does not dominate
_MIN_POWER = 1e-12


def save_student(student: Student, path: Path) -> None:
    """Write the convolutional layers of `student` to an NPZ file in float16."""
    np.savez(
        path,
        allow_pickle=False,
        **{name: tensor.half().numpy() for name, tensor in student.layers.state_dict().items()},
    )


def _load_student() -> Student:
    """Load the included student, frozen and in the time-last layout."""
    student = call_with_seed(lambda: Student(output_count=1), (0,))
    with np.load(STUDENT_PATH) as archive:
        student.layers.load_state_dict({name: torch.from_numpy(array) for name, array in archive.items()})
    student.transpose_convolutions()
    return student.eval().requires_grad_(False)


def _build_band_mapping(source: Frontend, target: Frontend) -> FloatArray:
    """Return the (source bands, target bands) matrix that converts mel power between two front ends.

    It distributes each source band's power over its triangular filter, and applies the target's filters.
    """
    grid_hz = np.linspace(0, max(source.max_frequency_hz, target.max_frequency_hz), _FREQUENCY_GRID_SIZE)

    def build_filters(frontend: Frontend) -> FloatArray:
        edges_hz = mel.compute_band_edges_hz(frontend)
        return np.array([np.interp(grid_hz, edges_hz[band : band + 3], [0, 1, 0]) for band in range(frontend.n_mels)])

    source_filters = build_filters(source)
    overlaps = source_filters @ (build_filters(target) * mel.compute_band_gains(target)[:, None]).T
    return np.asarray(overlaps / (source_filters.sum(axis=1).clip(1e-9) * mel.compute_band_gains(source))[:, None])


class PretrainedStatistics(nn.Module):
    """Maps log-mels of any front end, (batch, channels, frames, bands), to gain-invariant (batch, statistics)."""

    def __init__(self, spec: InputSpec, frontend: Frontend) -> None:
        super().__init__()
        self.student = _load_student()
        self.log_power_scale = 2 / frontend.power / mel.get_log_scale(frontend)[1]
        self.to_student_bands = nn.Buffer(torch.tensor(_build_band_mapping(frontend, FRONTEND)[: spec.bands]).float())
        # The frame rate is converted by selecting frames, because interpolation would smooth the texture.
        frame_step = frontend.frame_rate / FRONTEND.frame_rate
        self.frame_count = max(1, int(spec.frames / frame_step))
        self.student_frames = nn.Buffer((torch.arange(self.frame_count) * frame_step).long())

    def forward(self, inputs: Tensor) -> Tensor:
        power = torch.exp((inputs - inputs.amax((1, 2, 3), keepdim=True)) * self.log_power_scale).mean(1, keepdim=True)
        logmel = 10 * torch.log10(power @ self.to_student_bands + _MIN_POWER).index_select(2, self.student_frames)
        loudness = torch.exp(normalize_loudness(logmel) * (DB_TO_LOG_LOUDNESS * _LOUDNESS_EXPONENT)).mean(3)
        feature_maps = self.student.compute_activations(logmel)[_FIRST_POOLED_LAYER:]
        means = []
        for feature_map in feature_maps:  # (batch, channels, bands, steps)
            weights = loudness @ build_pooling_matrix(self.frame_count, int(feature_map.shape[3]), inputs.device)
            means.append((feature_map.flatten(1, 2) * weights).sum(2) / weights.sum(2))
        # The square root reduces the skew of ReLU outputs, which benefits a linear classifier.
        return torch.cat([*means, feature_maps[-1].amax((2, 3))], 1).sqrt()
