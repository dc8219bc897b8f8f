"""Recipes: training configurations that are stored as TOML. docs/recipes.md describes each key."""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from asctool.errors import AsctoolError, UsageError, logger
from asctool.files.sources import PathLike
from asctool.settings import (
    PoolMethod,
    define_optional_field,
    parse_settings,
    require_valid_setting,
    serialize_settings,
)

_RECIPE_DIRECTORY = Path(__file__).with_name("recipes")

NEURAL_NETWORKS = {
    "compact": "compact:CompactNetwork",
    "han2016": "papers:build_han2016",
    "han2017": "papers:build_han2017",
    "dnn": "papers:build_dnn",
    "mlp2017": "papers:build_mlp2017",
}
"""The built-in neural networks. To add one, add an entry here.

Each value is `module:callable` in the package `networks`, and the callable maps (InputSpec, MemberConfig) to an
`nn.Module`. The values are strings because those modules import this one.
"""
_STATISTICAL_NETWORKS = ("statistics", "pretrained")
_NETWORK_NAMES = (*NEURAL_NETWORKS, *_STATISTICAL_NETWORKS, "gmm")

Statistic = Literal["mean", "moments", "modulation", "detail", "correlation", "gabor", "gabor-loudness"]

_RANGE_CONSTRAINTS: tuple[tuple[str, Callable[[float], bool], str], ...] = (
    (
        "weight width most_windows copies crop_s epochs steps patience batch micro_batch learning_rate shrinkage "
        "emphasis",
        lambda value: value > 0,
        "must be above 0",
    ),
    ("dropout shrinkage lowpass reverse time_mask", lambda value: 0 <= value < 1, "must be at least 0 and below 1"),
    ("hidden weight_decay decay mixup gain_db response_db", lambda value: value >= 0, "must not be negative"),
    ("window_s", lambda value: 0 < value <= 600, "must be above 0 and at most 600"),
    ("validation unfamiliar_share", lambda value: 0 <= value <= 0.5, "must be from 0 to 0.5"),
    ("dropout_scale min_confidence", lambda value: 0 <= value <= 1, "must be from 0 to 1"),
)
"""Tuples of space-separated recipe keys, a predicate on their values, and its description for error messages."""


def _validate_ranges(settings: Mapping[str, Any]) -> None:
    """Raise ValueError if a value in `settings` violates `_RANGE_CONSTRAINTS`. None is always valid."""
    for keys, is_valid, requirement in _RANGE_CONSTRAINTS:
        for key in keys.split():
            value = settings.get(key)
            require_valid_setting(value is None or is_valid(value), f"{key} is {value}, but {requirement}")


@dataclass(frozen=True)
class MemberConfig:
    """One `[[members]]` table of a recipe: a neural network or a statistical classifier.

    The field names are recipe keys, and are serialized in models and receipts. Do not rename them.
    """

    network: str = "compact"
    """The name of a built-in network, or a custom network as `FILE.py:CLASS` or `MODULE:CLASS`."""
    weight: float = 1.0
    level: bool = False

    width: float = 1.0
    filters: tuple[int, ...] = (16, 32, 64, 64, 96)
    dropout: float = 0.2
    statistics: tuple[Statistic, ...] = ("moments", "modulation")
    hidden: int = 0
    shrinkage: float = 0.2
    emphasis: float = 5.0
    most_windows: int = 24_000
    copies: int = 1

    crop_s: float | None = None
    epochs: int = 10
    steps: int | None = None
    patience: int | None = None
    batch: int = 32
    micro_batch: int | None = None
    optimizer: Literal["sgd", "adamw", "muon"] = "adamw"
    learning_rate: float = 0.003
    weight_decay: float = 0.0
    schedule: Literal["constant", "one-cycle", "inverse", "linear"] = "one-cycle"
    decay: float = 0.0
    mixup: float = 0.0

    gain_db: float = 0.0
    response_db: float = 0.0
    lowpass: float = 0.0
    reverse: float = define_optional_field(0.0)
    time_mask: float = define_optional_field(0.0)
    dropout_scale: float = define_optional_field(1.0)
    lift_input: bool = define_optional_field(False)
    precision: Literal["auto", "float32", "bfloat16"] = define_optional_field("auto")

    @property
    def is_custom(self) -> bool:
        """Whether the user's code defines the network."""
        return ":" in self.network

    @property
    def is_statistical(self) -> bool:
        """Whether the member classifies fixed statistics of each window."""
        return self.network in _STATISTICAL_NETWORKS

    @property
    def simulates_recorders(self) -> bool:
        """Whether training applies a random gain, frequency response or low-pass filter."""
        return bool(self.gain_db or self.response_db or self.lowpass)

    def scale_width(self, unit_count: int) -> int:
        """Return a layer's `unit_count` multiplied by `width`, rounded, and at least 1."""
        return max(1, round(unit_count * self.width))

    def __post_init__(self) -> None:
        require_valid_setting(
            self.is_custom or self.network in _NETWORK_NAMES,
            f"network is {self.network!r}, but must be one of {', '.join(_NETWORK_NAMES)}, "
            "or a custom network as FILE.py:CLASS",
        )
        _validate_ranges(vars(self))
        require_valid_setting(
            min(self.filters, default=0) > 0,
            f"filters is {list(self.filters)}, but must be a non-empty list of positive integers",
        )
        require_valid_setting(bool(self.statistics), "statistics is empty, but must list at least one statistic")


@dataclass(frozen=True)
class Recipe:
    """The training configuration of one model, whose logits are the weighted mean of its members' logits.

    The field names are recipe keys, and are serialized in models and receipts. Do not rename them.
    """

    name: str = "custom"
    window_s: float = 1.0
    fit_window: bool = False
    pool: PoolMethod = "mean"
    validation: float = 0.15
    calibrate: bool = False
    fit_weights: bool = define_optional_field(False)
    top_hz: float | None = None
    threads: Literal["one", "all"] = "one"
    notice: str | None = None
    min_confidence: float | None = define_optional_field(None)
    unfamiliar_share: float = define_optional_field(0.05)
    members: tuple[MemberConfig, ...] = ()

    def __post_init__(self) -> None:
        _validate_ranges(vars(self))
        require_valid_setting(bool(self.members), "members is empty; add at least one [[members]] table")


def list_recipe_names() -> list[str]:
    """Return the sorted names of the built-in recipes."""
    return sorted(path.stem for path in _RECIPE_DIRECTORY.glob("*.toml"))


def load_recipe(name: PathLike, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load the built-in recipe or TOML file `name`, and apply `overrides`.

    A member key at the top level of the file, or in `overrides`, applies to every member.
    """
    try:
        return parse_settings(
            Recipe, _merge_settings(_read_settings(name), _resolve_network_paths(overrides or {}, Path()))
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise AsctoolError(f"recipe {name}: {error}") from None


def load_resumed_recipe(name: PathLike, overrides: Mapping[str, Any] | None, stored_recipe: object) -> Recipe:
    """Load the recipe for an output directory whose receipt contains `stored_recipe`, which is None for a new one.

    In release 0.2.0, `default` named the recipe that is now `from-scratch`. Its directories keep that recipe.
    """
    recipe = load_recipe(name, overrides)
    if name != "default" or stored_recipe is None:
        return recipe
    previous_default = replace(load_recipe("from-scratch", overrides), name=recipe.name)
    if serialize_recipe(previous_default) != stored_recipe:
        return recipe
    logger.info("The output keeps the default recipe of release 0.2.0; pass --force to train the current one.")
    return previous_default


def _read_settings(name: PathLike) -> dict[str, Any]:
    """Read a recipe's TOML file, merged with the recipe that its key `base` names."""
    path = _RECIPE_DIRECTORY / f"{name}.toml" if str(name) in list_recipe_names() else Path(name)
    if not path.is_file():
        raise UsageError(
            f"--recipe {name}: no such file or built-in recipe; "
            f"pass a TOML file or one of {', '.join(list_recipe_names())}"
        )
    settings = _resolve_network_paths({"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig")), path.parent)
    return _merge_settings(_read_settings(settings.pop("base")) if "base" in settings else {}, settings)


def _resolve_network_paths(settings: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Make the paths of custom networks, which are relative to `directory`, absolute, so that workers can find them."""
    resolved = dict(settings)
    source, _, attribute = str(settings.get("network")).rpartition(":")
    if source.lower().endswith(".py"):
        resolved["network"] = f"{os.path.abspath(directory / os.path.expanduser(source))}:{attribute}"
    if "members" in settings:
        resolved["members"] = [_resolve_network_paths(member, directory) for member in settings["members"]]
    return resolved


def serialize_recipe(recipe: Recipe) -> Any:
    """Serialize `recipe` for a model or receipt. A custom network's directory is omitted, so that its file can move."""
    members = tuple(replace(member, network=os.path.basename(member.network)) for member in recipe.members)
    return serialize_settings(replace(recipe, members=members))


def _merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`, whose member keys are applied to every member."""
    member_overrides = {field.name: overrides[field.name] for field in fields(MemberConfig) if field.name in overrides}
    recipe_keys = [field.name for field in fields(Recipe)]
    if unknown_keys := [key for key in overrides if key not in recipe_keys and key not in member_overrides]:
        raise ValueError(
            f"unknown setting {unknown_keys[0]!r}; the recipe keys are {', '.join(recipe_keys)}, "
            f"and the member keys are {', '.join(field.name for field in fields(MemberConfig))}"
        )
    merged = {**base, **{key: value for key, value in overrides.items() if key not in member_overrides}}
    return merged | {"members": [{**member, **member_overrides} for member in merged.get("members", [{}])]}
