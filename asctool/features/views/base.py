"""The base class of the views, and the intermediate signals that they share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from asctool.arrays import FloatArray
from asctool.errors import AsctoolError, InvalidInputError
from asctool.features import mel
from asctool.features.frontend import Frontend
from asctool.features.resampling import resample
from asctool.features.signal_quality import remove_dc_offset
from asctool.features.stretch import Stretch


@dataclass(frozen=True, eq=False)
class Signals:
    """The intermediate signals of one stretch. They are cached, because several views can use the same one."""

    stretch: Stretch
    frontend: Frontend
    device: str = "cpu"

    def normalize_peak(self, signals: FloatArray) -> FloatArray:
        """Scale `signals` to a peak amplitude of 1 if `frontend.peak_normalize` is set."""
        if not self.frontend.peak_normalize:
            return signals
        peak = max(signals.max(), -signals.min())
        return signals / peak if peak > 0 else signals

    def resample_mono(self, sample_rate: int) -> FloatArray:
        """Return the mono signal, (1, samples), at `sample_rate` and with peak normalization."""
        if self.frontend.remove_dc:
            return self.normalize_peak(self.stretch.resample_dc_removed(sample_rate)[None])
        return self.normalize_peak(resample(self.stretch.mono[None], self.stretch.sample_rate, sample_rate))

    @cached_property
    def mono(self) -> FloatArray:
        """The mono signal, (1, samples), at the front end's sample rate and with peak normalization."""
        return self.resample_mono(self.frontend.sample_rate)

    @cached_property
    def left_right(self) -> FloatArray:
        """The first two channels, (2, samples), at the front end's sample rate and without peak normalization."""
        if not len(self.stretch.left_right):
            raise InvalidInputError(
                "is mono, but the lr and ms views require two channels; use a stereo recording or a mono view"
            )
        channels = np.ascontiguousarray(self.stretch.left_right)
        if self.frontend.remove_dc:
            channels = np.stack([remove_dc_offset(channel, self.stretch.sample_rate) for channel in channels])
        return resample(channels, self.stretch.sample_rate, self.frontend.sample_rate)

    @cached_property
    def mono_logmel(self) -> FloatArray:
        """The log-mel of `mono`, (1, frames, bands)."""
        return mel.compute_logmel(self.mono, self.frontend)


@dataclass(frozen=True)
class View(ABC):
    """One representation of a stretch, with the shape (channels, frames, bands)."""

    name: str

    channel_names: ClassVar[tuple[str, ...]] = ("",)
    needs_stereo: ClassVar[bool] = False
    is_spectrogram: ClassVar[bool] = True
    """Whether the last two axes are time and frequency."""
    max_frequency_hz: ClassVar[float] = math.inf
    """The highest frequency that the view uses, if the front end does not determine it."""
    is_derived: ClassVar[bool] = False
    """Whether `derive_from_logmel` can compute the view from the mono log-mel, without audio."""
    is_heavy: ClassVar[bool] = False
    """Whether the view loads torch or a pretrained model."""

    @abstractmethod
    def compute(self, signals: Signals) -> FloatArray:
        """Return the features, (channels, frames, bands), of the stretch in `signals`."""

    def derive_from_logmel(self, logmel: FloatArray) -> FloatArray:
        """Return the features for a precomputed `logmel`, (channels, frames, bands)."""
        return logmel

    def get_frame_rate(self, frontend_rate: float, stretch_s: float) -> float:
        """Return the view's frames per second. `frontend_rate` is the frame rate of the front end."""
        return frontend_rate

    def prepare(self, device: str) -> None:  # noqa: B027
        """Load the view's dependencies on `device`, so that any failure occurs before output is written."""

    def get_notice(self) -> str | None:
        """Return the licence notice that applies to the view's features, and to models that are trained on them."""
        return None

    def compute_network_hash(self) -> str | None:
        """Return the SHA-256 of the pretrained network that computes the view, or None if there is none."""
        return None


class CustomView(View):
    """A view that a user's script wrote to a store."""

    def compute(self, signals: Signals) -> FloatArray:
        raise AsctoolError(f"the view {self.name} was created by a user's script, so asctool cannot compute it")
