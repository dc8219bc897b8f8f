"""The amounts of generated data and of training, which determine the run time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of the built-in model."""

    mixtures_per_shard: int = 4000
    shard_count: int = 20
    distillation_epochs: int = 100
    steps_per_epoch: int = 100
    signal_count: int = 4000
    event_count: int = 800
    threshold_mixture_count: int = 3000
    mixed_windows_per_scene: int = 120
    max_augmented_copies: int = 20
    gate_epochs: int = 12


SMOKE_TEST_SIZES = Sizes(
    mixtures_per_shard=4,
    shard_count=32,
    distillation_epochs=3,
    steps_per_epoch=4,
    signal_count=60,
    event_count=10,
    threshold_mixture_count=40,
    mixed_windows_per_scene=2,
    max_augmented_copies=1,
    gate_epochs=1,
)
