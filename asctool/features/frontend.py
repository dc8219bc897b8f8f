"""The settings that convert a waveform into a log-mel spectrogram."""

from dataclasses import dataclass
from typing import Literal

from asctool.settings import define_optional_field, require_valid_setting


@dataclass(frozen=True)
class Frontend:
    """Log-mel parameters. The field names are keys in stores, models and front-end files.

    The defaults are those of Han and Lee (2016) and of Han, Park and Lee (2017).
    """

    sample_rate: int = 44100
    n_fft: int = 2048
    win_length: int | None = None
    hop_length: int = 1024
    window: Literal["hann", "hamming"] = "hann"
    n_mels: int = 128
    f_min: float = 0.0
    f_max: float | None = None
    mel_scale: Literal["slaney", "htk"] = "slaney"
    mel_norm: Literal["slaney"] | None = "slaney"
    power: Literal[1, 2] = 2
    log: Literal["db", "natural"] = "db"
    peak_normalize: bool = True
    top_db: float | None = 80.0
    remove_dc: bool = define_optional_field(False)

    def __post_init__(self) -> None:
        # Resolve the defaults, so that equivalent front ends compare equal.
        object.__setattr__(self, "win_length", self.window_samples)
        object.__setattr__(self, "f_max", self.max_frequency_hz)
        require_valid_setting(
            1000 <= self.sample_rate <= 768_000, f"sample_rate must be between 1000 and 768000, got {self.sample_rate}"
        )
        require_valid_setting(
            16 <= self.window_samples <= self.n_fft <= 65536,
            f"expected 16 <= win_length <= n_fft <= 65536, got win_length {self.win_length} and n_fft {self.n_fft}",
        )
        require_valid_setting(
            self.hop_length >= 1 and self.frame_rate <= 4000,
            f"hop_length must be positive and result in at most 4000 frames per second, got {self.hop_length}",
        )
        require_valid_setting(1 <= self.n_mels <= 1024, f"n_mels must be between 1 and 1024, got {self.n_mels}")
        require_valid_setting(
            0 <= self.f_min < self.max_frequency_hz <= self.sample_rate / 2,
            f"expected 0 <= f_min < f_max <= sample_rate/2, got f_min {self.f_min}, f_max {self.f_max} "
            f"and sample_rate {self.sample_rate}",
        )
        require_valid_setting(
            self.top_db is None or self.top_db > 0, f"top_db must be positive or null, got {self.top_db}"
        )

    @property
    def window_samples(self) -> int:
        """`win_length`, which defaults to `n_fft`."""
        return self.n_fft if self.win_length is None else self.win_length

    @property
    def max_frequency_hz(self) -> float:
        """`f_max`, which defaults to the Nyquist frequency."""
        return self.sample_rate / 2 if self.f_max is None else self.f_max

    @property
    def frame_rate(self) -> float:
        """Frames per second."""
        return self.sample_rate / self.hop_length


FRONTENDS = {
    "papers": Frontend(remove_dc=True),
    "gmm2016": Frontend(hop_length=882, window="hamming", n_mels=40, peak_normalize=False, remove_dc=True),
    "mlp2017": Frontend(
        win_length=1764,
        hop_length=882,
        window="hamming",
        n_mels=40,
        power=1,
        log="natural",
        peak_normalize=False,
        top_db=None,
        remove_dc=True,
    ),
}
