"""The settings that convert audio into a model's input. Every store and model contains them."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from asctool.arrays import FloatArray
from asctool.errors import AsctoolError, format_truncated_list
from asctool.features.a_weighting import ALevels
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.delta import STATIC, get_mwfd_variant_names
from asctool.features.downmix import LEGACY_DOWNMIX, DownmixRule
from asctool.features.frontend import FRONTENDS, Frontend
from asctool.features.stretch import MAX_STRETCH_S, Stretch, TailRule
from asctool.features.views.base import Signals
from asctool.features.views.registry import get_view
from asctool.pretrained import PretrainedNetwork
from asctool.settings import define_optional_field, require_valid_setting, serialize_settings


@dataclass(frozen=True)
class StretchFeatures:
    """The features and measurements of one stretch, without its audio."""

    start_s: float
    end_s: float
    fingerprint: int | None
    power: FloatArray
    """The mean square of each 10 ms block."""
    arrays: dict[tuple[str, str], FloatArray]
    """The features, (channels, frames, bands), by (view, variant)."""
    sample_rate: int | None = None
    bandwidth_hz: float | None = None
    second_fingerprints: tuple[int, ...] = ()
    is_pure_tone: bool = False
    a_levels: ALevels | None = None
    """None if the sound level is unknown."""
    acoustic_fingerprint: AcousticFingerprint | None = None
    """None if it is unknown, or was not requested."""
    clipped: FloatArray | None = None
    """The value of `Stretch.clipped`, or None if it is unknown."""
    channel: int | None = None
    """The value of `Stretch.channel`."""
    overlap_s: float = 0.0
    """The duration at the start that the previous stretch also contains."""

    @property
    def fingerprints(self) -> tuple[int, ...]:
        """The stretch's fingerprint and its per-second fingerprints, to compare with a model's training audio."""
        return (self.fingerprint, *self.second_fingerprints) if self.fingerprint else ()


@dataclass(frozen=True)
class FeatureConfig:
    """The settings that convert audio into a model's input. The field names are keys in stores and models."""

    frontend: Frontend | None = None
    """None for features from a user's script, which asctool cannot recompute from audio."""
    views: tuple[str, ...] = ("mono",)
    stretch_s: float = MAX_STRETCH_S
    channel: int | None = None
    """The 1-based number of the channel to use, or None for the downmix."""
    mwfd: tuple[int, ...] = ()
    """The widths of the frequency deltas."""
    layout: Literal["spread", "stack"] = "spread"
    frame_rate: float | None = None
    """Frames per second. Used only if `frontend` is None."""
    networks: tuple[PretrainedNetwork, ...] = define_optional_field(())
    """The network of each embedding view. Stores that were created before format 3 do not record it."""
    downmix: DownmixRule = define_optional_field(LEGACY_DOWNMIX)
    tail: TailRule = define_optional_field("extend")

    def __post_init__(self) -> None:
        require_valid_setting(
            0.1 <= self.stretch_s <= 600, f"the stretch must be between 0.1 and 600 seconds, got {self.stretch_s}"
        )
        require_valid_setting(
            self.channel is None or self.channel >= 1, f"channel must be at least 1, got {self.channel}"
        )
        require_valid_setting(
            self.frame_rate is None or self.frame_rate > 0, f"frame_rate must be positive, got {self.frame_rate}"
        )
        require_valid_setting(
            all(width % 2 and 3 <= width <= 255 for width in self.mwfd),
            f"MWFD widths must be odd and between 3 and 255, got {list(self.mwfd)}",
        )
        require_valid_setting(
            len(set(self.mwfd)) == len(self.mwfd), f"MWFD widths must be unique, got {list(self.mwfd)}"
        )

    @property
    def variants(self) -> tuple[str, ...]:
        """The names of the variants that are scored at prediction time."""
        return get_mwfd_variant_names(self.mwfd, self.layout)

    @property
    def needs_stereo(self) -> bool:
        """Whether any view requires the left and right channels."""
        return any(get_view(name).needs_stereo for name in self.views)

    @property
    def is_heavy(self) -> bool:
        """Whether any view loads torch or a pretrained model."""
        return any(get_view(name).is_heavy for name in self.views)

    @property
    def notices(self) -> list[str]:
        """The licence notices that apply to the features."""
        return [notice for name in self.views if (notice := get_view(name).get_notice())]

    def select_view(self, view: str) -> FeatureConfig:
        """Return the settings of `view` alone."""
        return replace(
            self, views=(view,), networks=tuple(network for network in self.networks if network.name == view)
        )

    def record_networks(self) -> FeatureConfig:
        """Return the settings with the current hash of each view's network."""
        hashes = {name: get_view(name).compute_network_hash() for name in self.views}
        return replace(
            self, networks=tuple(PretrainedNetwork(name, sha256) for name, sha256 in hashes.items() if sha256)
        )

    def validate_networks(self) -> None:
        """Raise AsctoolError if the network of a view differs from the recorded one."""
        for network in self.networks:
            if network.name in self.views and get_view(network.name).compute_network_hash() != network.sha256:
                raise AsctoolError(
                    f"{network.name}: its weights have changed since the features were extracted (their SHA-256 was "
                    f"{network.sha256}); restore them, or extract and train again"
                )

    def get_frame_rate(self, view: str) -> float:
        """Return the frames per second of `view`."""
        frontend_rate = self.frontend.frame_rate if self.frontend else self.frame_rate or FRONTENDS["papers"].frame_rate
        return get_view(view).get_frame_rate(frontend_rate, self.stretch_s)

    def compute_features(
        self,
        stretch: Stretch,
        device: str = "cpu",
        *,
        with_fingerprint: bool = True,
        with_acoustic_fingerprint: bool = False,
    ) -> StretchFeatures:
        """Compute the static variant of each view. `extract` and `predict` both call this, so their features match."""
        signals = Signals(stretch, self.frontend or FRONTENDS["papers"], device)
        return StretchFeatures(
            arrays={(name, STATIC): get_view(name).compute(signals) for name in self.views},
            start_s=stretch.start_s,
            end_s=stretch.end_s,
            fingerprint=stretch.compute_fingerprint() if with_fingerprint else None,
            power=stretch.power,
            sample_rate=stretch.sample_rate,
            bandwidth_hz=stretch.spectrum.bandwidth_hz,
            is_pure_tone=stretch.spectrum.is_pure_tone,
            second_fingerprints=stretch.second_fingerprints,
            a_levels=stretch.a_levels,
            acoustic_fingerprint=stretch.acoustic_fingerprint if with_acoustic_fingerprint else None,
            clipped=stretch.clipped,
            channel=stretch.channel,
            overlap_s=stretch.overlap_sample_count / stretch.sample_rate,
        )

    def describe_differences(self, other: FeatureConfig) -> tuple[str, str] | None:
        """Return the incompatible settings of `self` and of `other` as text, or None if the features are compatible.

        The views, the stretch duration, the channel, `downmix`, `tail` and `remove_dc` are not compared.
        """
        for network, other_network in product(self.networks, other.networks):
            if network.name == other_network.name and network != other_network:
                return f"{network.name} with the SHA-256 {network.sha256}", f"the SHA-256 {other_network.sha256}"
        own_settings, other_settings = self._get_compared_settings(), other._get_compared_settings()
        compared_keys = own_settings if (self.frontend is None) == (other.frontend is None) else ["front end"]
        keys = [key for key in compared_keys if own_settings[key] != other_settings[key]]
        if not keys:
            return None
        return (
            ", ".join(f"{key} {own_settings[key]}" for key in keys),
            ", ".join(f"{key} {other_settings[key]}" for key in keys),
        )

    def describe_missing_features(self, model_config: FeatureConfig) -> tuple[str, str] | None:
        """Return the result of `describe_differences` for a model's settings, and also compare the model's view."""
        if (view := model_config.views[0]) not in self.views:
            return f"the view {format_truncated_list(self.views, 12)}", f"the view {view}"
        return self.describe_differences(model_config)

    def _get_compared_settings(self) -> dict[str, object]:
        deltas = {"MWFD": f"{','.join(map(str, self.mwfd))} {self.layout}" if self.mwfd else "none"}
        if self.frontend is None:
            return {"front end": "of a user's script", "frame rate": self.get_frame_rate("mono"), **deltas}
        return {"front end": "of asctool", **serialize_settings(replace(self.frontend, remove_dc=False)), **deltas}
