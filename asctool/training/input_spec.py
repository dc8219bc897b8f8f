"""The description of a member's input."""

from dataclasses import dataclass

from asctool.features.frontend import Frontend


@dataclass(frozen=True)
class InputSpec:
    """The dimensions and properties of the data that a network is built for."""

    channels: int
    frames: int
    bands: int
    classes: int
    variants: int = 1
    is_paired: bool = False
    """Whether the two channels form a pair, such as left and right."""
    keeps_level: bool = False
    """Whether the mean level is a feature. Otherwise it is treated as the recorder's gain, and removed."""
    normalizes_peak: bool = False
    """Whether each window's levels are made relative to its maximum."""
    frontend: Frontend | None = None
    """The front end if the inputs are its plain log-mels, and None for other features."""

    @property
    def window_shape(self) -> tuple[int, int, int]:
        """The shape of one example: (channels, frames, bands)."""
        return self.channels, self.frames, self.bands
