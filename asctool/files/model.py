"""Model files (NPZ archives with an ONNX graph), and model directories with their manifest. See docs/formats.md."""

import csv
import json
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from asctool.arrays import FloatArray, IntArray
from asctool.errors import (
    AsctoolError,
    InvalidInputError,
    UsageError,
    format_count,
    format_truncated_list,
    require_version,
)
from asctool.features.acoustic_fingerprint import AcousticFingerprint
from asctool.features.downmix import DEFAULT_DOWNMIX
from asctool.features.feature_config import FeatureConfig
from asctool.features.fingerprint_index import FingerprintIndex
from asctool.features.frontend import Frontend
from asctool.features.windows import compute_window_starts, compute_window_times
from asctool.files import npz
from asctool.files.atomic import read_json, write_atomically, write_json
from asctool.files.member_names import is_valid_member_name
from asctool.files.run_metadata import METADATA_DIRECTORY, read_directory_receipt
from asctool.files.sources import PathLike
from asctool.files.staging import StagingArea
from asctool.pretrained import BUILTIN_MODEL, BUNDLED_MODEL_PATHS, PretrainedNetwork
from asctool.settings import (
    PoolMethod,
    define_optional_field,
    parse_settings,
    require_valid_setting,
    serialize_settings,
)

MODEL_FORMAT = 3
MANIFEST_FILE_NAME = "manifest.json"
MODEL_DIRECTORY_PATTERNS = (
    MANIFEST_FILE_NAME,
    "seed[0-9]*.npz",
    "fold*-seed[0-9]*.npz",
    "*seed[0-9]*.history.csv",
    f"{METADATA_DIRECTORY}/*.checkpoint.*",
)
NOVELTY_OUTPUT = "novelty"
_HISTORY_COLUMNS = ("member", "epoch", "loss", "validation_loss", "validation_accuracy")
BUILTIN_MODEL_PATH = BUNDLED_MODEL_PATHS[BUILTIN_MODEL]


Activation = Literal["softmax", "sigmoid", "identity"]
SeenBy = Literal["stretch", "second", "acoustic", "part"]


@dataclass(frozen=True)
class OutputSpec:
    """One output of a model's graph. The field names are keys in model files."""

    name: str = ""
    """The name of the output in the ONNX graph."""
    labels: tuple[str, ...] = ()
    """The name of each value that the output has per window."""
    activation: Activation = "identity"
    """The function that prediction applies to those values."""

    def __post_init__(self) -> None:
        require_valid_setting(bool(self.name), "each output must have a name")
        require_valid_setting(
            len(set(self.labels)) == len(self.labels) >= 1,
            f"the labels of the output {self.name!r} must list one or more distinct names",
        )
        require_valid_setting(
            self.name != NOVELTY_OUTPUT or (len(self.labels), self.activation) == (1, "identity"),
            f"the output {NOVELTY_OUTPUT!r} must have one label and the activation 'identity'",
        )


@dataclass(frozen=True)
class UncertaintyConfig:
    """The thresholds for the status `uncertain`. The field names are keys in model files.

    A graph can also mark a window as unfamiliar, with a positive value in its `novelty` output.
    """

    min_confidence: float = 0.0
    min_bandwidth_hz: float = 0.0
    steady_classes: tuple[str, ...] = ()
    """The classes whose audio can be as stationary as a pure tone or white noise."""

    def __post_init__(self) -> None:
        require_valid_setting(0 <= self.min_confidence <= 1, "min_confidence must be from 0 to 1")


@dataclass(frozen=True)
class ModelSettings:
    """The settings that prediction needs in addition to the graph. Field names, or their `key`, are stored in files."""

    classes: tuple[str, ...] = ()
    """The scene names, in the order of the logits in the graph's first output."""
    window_s: float = 0.0
    feature_config: FeatureConfig = field(default_factory=lambda: FeatureConfig(Frontend()), metadata={"key": "chain"})
    pool: PoolMethod = "mean"
    recipe: str = "custom"
    fold: int | None = None
    seed: int | None = None
    origin: Literal["audio", "features"] = "audio"
    """What the fingerprints in `Model.seen` were computed from."""
    notice: str | None = None
    """A message that is logged once per command that uses the model."""
    format: int = MODEL_FORMAT
    uncertainty: UncertaintyConfig | None = define_optional_field(None, key="doubt")
    seen_by: SeenBy = define_optional_field("stretch")
    """`stretch` if `Model.seen` covers every training stretch, `second` if it also covers every second, `acoustic` if
    `Model.seen_acoustic` is complete too, or `part` if a teacher's training data is unknown."""
    short_window_s: float | None = define_optional_field(None)
    """A second window duration that the graph accepts, for stretches shorter than half of `window_s`."""
    outputs: tuple[OutputSpec, ...] = define_optional_field(())
    """The graph outputs that prediction computes, starting with the scenes. `resolve_outputs` has the default."""
    networks: tuple[PretrainedNetwork, ...] = define_optional_field(())
    """The networks that training depended on, in addition to that of `feature_config`."""
    name: str | None = define_optional_field(None)
    """The ensemble member name that `train --name` has set."""

    def __post_init__(self) -> None:
        require_valid_setting(self.name is None or is_valid_member_name(self.name), f"name cannot be {self.name!r}")
        require_valid_setting(
            len(set(self.classes)) == len(self.classes) >= 2, "classes must list two or more distinct names"
        )
        require_valid_setting(0 < self.window_s <= 600, "window_s must be above 0 and at most 600")
        require_valid_setting(
            self.short_window_s is None or 0 < self.short_window_s < self.window_s,
            "short_window_s must be above 0 and below window_s",
        )
        require_valid_setting(len(self.feature_config.views) == 1, "a model must have exactly one view")
        require_valid_setting(
            len({output.name for output in self.outputs}) == len(self.outputs), "outputs must have distinct names"
        )
        require_valid_setting(
            not self.outputs or (self.outputs[0].labels, self.outputs[0].activation) == (self.classes, "softmax"),
            "the first of outputs must have the classes as its labels, and the activation 'softmax'",
        )

    def resolve_outputs(self, graph_output_names: Sequence[str]) -> tuple[OutputSpec, ...]:
        """Return the declared outputs. The default is the graph's first output as scenes, and `novelty` if present."""
        if self.outputs:
            return self.outputs
        scenes = OutputSpec(graph_output_names[0], self.classes, "softmax")
        has_novelty = NOVELTY_OUTPUT in graph_output_names[1:]
        return (scenes, OutputSpec(NOVELTY_OUTPUT, (NOVELTY_OUTPUT,))) if has_novelty else (scenes,)

    def add_dependencies(
        self, networks: Iterable[PretrainedNetwork], sources: Sequence[ModelSettings]
    ) -> ModelSettings:
        """Return the settings with `networks`, and with the networks and notices of the models `sources`."""
        inherited_networks = (network for source in sources for network in source.networks)
        notices = dict.fromkeys(notice for settings in (self, *sources) for notice in settings.notices)
        return replace(
            self,
            networks=tuple(dict.fromkeys((*self.networks, *networks, *inherited_networks))),
            notice="\n".join(notices) or None,
        )

    @property
    def notices(self) -> list[str]:
        """The distinct lines of `notice`, and the notice of the view, which files before format 3 do not contain."""
        return list(dict.fromkeys([*(self.notice or "").splitlines(), *self.feature_config.notices]))

    @property
    def view(self) -> str:
        return self.feature_config.views[0]

    @property
    def frame_rate(self) -> float:
        return self.feature_config.get_frame_rate(self.view)

    @property
    def window_frames(self) -> int:
        return max(1, round(self.window_s * self.frame_rate))

    @property
    def short_window_frames(self) -> int:
        return max(1, round((self.short_window_s or self.window_s) * self.frame_rate))

    def get_window_frames(self, stretch_frames: int) -> int:
        """Return the window length in frames for a stretch of `stretch_frames` frames."""
        return self.short_window_frames if 2 * stretch_frames < self.window_frames else self.window_frames

    def compute_window_times(self, stretch_frames: int, duration_s: float) -> tuple[FloatArray, FloatArray]:
        """Return the start and end of each window in seconds within a stretch of `stretch_frames` frames."""
        window_frames = self.get_window_frames(stretch_frames)
        starts = compute_window_starts(stretch_frames, window_frames)
        return compute_window_times(starts, window_frames, self.frame_rate, duration_s)

    @property
    def member(self) -> str:
        """The ensemble member name, which the models of all folds and seeds share, such as `ms+han2017`."""
        layout_suffix = f"-{self.feature_config.layout}" if self.feature_config.mwfd else ""
        return self.name or f"{self.view}{layout_suffix}+{self.recipe}"


def format_model_stem(fold: int | None, seed: int | None) -> str:
    """Return the file name of a model without its extension, such as `seed0` or `fold1-seed0`."""
    return ("" if fold is None else f"fold{fold}-") + f"seed{seed or 0}"


@dataclass(frozen=True)
class Model:
    """The content of a model file."""

    settings: ModelSettings
    graph: bytes
    seen: IntArray | None = None
    """The sorted fingerprints of the training, validation and calibration audio, or None if they are unknown."""
    held_out: tuple[str, ...] = ()
    """The test clips of the model's fold."""
    training: dict[str, Any] = field(default_factory=dict)
    """The recipe, the history and other metadata that prediction does not need."""
    held_out_recordings: tuple[str, ...] = ()
    """The recording of each test clip, as determined during training."""
    leaked_recordings: tuple[str, ...] = ()
    """The test recordings that also occur in the training set."""
    seen_acoustic: AcousticFingerprint | None = None
    """The `words` of a `FingerprintIndex` of the same audio as `seen`, or None if they are unknown."""
    caveats: tuple[str, ...] = ()
    """The findings of `train` that a reader of the model's scores must know."""

    @cached_property
    def fingerprint_index(self) -> FingerprintIndex | None:
        """The index of `seen_acoustic`, which is built on first use."""
        return None if self.seen_acoustic is None else FingerprintIndex(self.seen_acoustic)


def write_model(path: Path, model: Model) -> None:
    """Write `model` to `path` atomically."""
    json_values = {
        "settings": serialize_settings(model.settings),
        "held_out": model.held_out,
        "training": model.training,
        "held_out_recordings": model.held_out_recordings,
        "leaked_recordings": model.leaked_recordings,
        "caveats": model.caveats,
    }
    arrays = {key: np.array(json.dumps(value).encode()) for key, value in json_values.items()}
    arrays["onnx"] = np.frombuffer(model.graph, np.uint8)
    if model.seen is not None:
        arrays["seen"] = model.seen
    if model.seen_acoustic is not None:
        arrays["seen_acoustic"] = model.seen_acoustic
    compression = zipfile.ZIP_DEFLATED if len(model.graph) < 4 << 20 else zipfile.ZIP_STORED
    # `ZipFile.open` writes a constant timestamp, so equal models have equal bytes.
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w", compression) as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w") as file:
                np.save(file, array)


def read_model(path: PathLike) -> Model:
    """Read the model file `path`. Raise AsctoolError if it is damaged or in a newer format."""
    try:
        with npz.translate_numpy_errors(), zipfile.ZipFile(path) as archive:
            keys = {name.removesuffix(".npy") for name in archive.namelist()}

            def read_json_array(key: str) -> Any:
                return json.loads(npz.read_npz_array(archive, key).item())

            values = read_json_array("settings")
            require_version(path, values.get("format", MODEL_FORMAT), MODEL_FORMAT)
            try:
                settings = parse_settings(ModelSettings, {"format": 1} | values)
            except ValueError as error:
                raise InvalidInputError(f"has invalid settings: {error}") from None
            if Path(path) in BUNDLED_MODEL_PATHS.values():
                # Both rules agree on their training audio. The files cannot record the rule: outputs have their hashes.
                settings = replace(settings, feature_config=replace(settings.feature_config, downmix=DEFAULT_DOWNMIX))
            return Model(
                settings,
                npz.read_npz_array(archive, "onnx").tobytes(),
                np.sort(npz.read_npz_array(archive, "seen")) if "seen" in keys else None,
                tuple(read_json_array("held_out")) if "held_out" in keys else (),
                read_json_array("training") if "training" in keys else {},
                tuple(read_json_array("held_out_recordings")) if "held_out_recordings" in keys else (),
                tuple(read_json_array("leaked_recordings")) if "leaked_recordings" in keys else (),
                npz.read_npz_array(archive, "seen_acoustic").astype(np.uint32) if "seen_acoustic" in keys else None,
                tuple(map(str, read_json_array("caveats"))) if "caveats" in keys else (),
            )
    except (InvalidInputError, TypeError, AttributeError) as error:
        raise AsctoolError(f"{path}: not a usable model: {error}; copy it again, or train a new model") from None


def write_manifest(directory: Path, file_names: list[str], relative_store_path: str) -> None:
    """Write the manifest of `directory`, with its model files and the relative path of their training store."""
    write_json(
        directory / MANIFEST_FILE_NAME,
        {"format": MODEL_FORMAT, "models": file_names, "store": relative_store_path},
    )


def find_training_store(model_file: Path) -> Path | None:
    """Return the store that the manifest next to `model_file` refers to, or None if it no longer exists."""
    manifest_path = model_file.with_name(MANIFEST_FILE_NAME)
    store = read_json(manifest_path).get("store") if manifest_path.is_file() else None
    return model_file.parent / store if store and (model_file.parent / store).is_dir() else None


def find_model_files(model: PathLike) -> list[Path]:
    """Return the model files that `model` refers to: a file, the name of a bundled model, or a directory.

    For a directory, they are the files in its manifest or, if it has none, all of its NPZ files.
    """
    path = Path(model)
    if not path.exists():
        if str(model) in BUNDLED_MODEL_PATHS:
            return [BUNDLED_MODEL_PATHS[str(model)]]
        raise AsctoolError(f"{model}: no such model; pass a directory that `asctool train` wrote, or a file in it")
    if not path.is_dir():
        if path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
            raise AsctoolError(f"{model}: is not a model; pass a directory that `asctool train` wrote, or its NPZ file")
        return [path]
    StagingArea.for_directory(path).finish_commit()
    if (manifest_path := path / MANIFEST_FILE_NAME).is_file():
        manifest = read_json(manifest_path)
        if not isinstance(manifest, dict) or not isinstance(manifest.get("models"), list) or not manifest["models"]:
            raise AsctoolError(f"{manifest_path}: lists no models; run the same `asctool train` command again")
        require_version(manifest_path, manifest.get("format", MODEL_FORMAT), MODEL_FORMAT)
        files = [path / str(name) for name in manifest["models"]]
        if missing_names := [file.name for file in files if not file.is_file()]:
            raise AsctoolError(
                f"{path}: is missing {format_truncated_list(missing_names)}; "
                "run the same `asctool train` command to completion"
            )
        return files
    if read_directory_receipt(path).get("command") == "train":
        raise AsctoolError(f"{path}: its training is unfinished; run the same `asctool train` command again")
    if (path / "index.parquet").exists() or not (files := sorted(path.glob("[!.]*.npz"))):
        raise AsctoolError(f"{path}: contains no models; pass a directory that `asctool train` wrote")
    return files


def find_single_model_file(model: PathLike) -> Path:
    """Return the model file that `model` refers to. Raise UsageError if it is a directory with several models."""
    if len(paths := find_model_files(model)) > 1:
        raise UsageError(f"{model}: contains {format_count(len(paths), 'model')}; pass one of them, such as {paths[0]}")
    return paths[0]


def is_model(model: PathLike) -> bool:
    """Return whether `model` is an NPZ path, a directory that `train` wrote, or the name of a bundled model."""
    path = Path(model)
    if path.is_dir():
        return (path / MANIFEST_FILE_NAME).is_file() or read_directory_receipt(path).get("command") == "train"
    return path.suffix.lower() == ".npz" or (str(model) in BUNDLED_MODEL_PATHS and not path.exists())


def write_history(path: Path, history: list[dict[str, Any]]) -> None:
    """Write `history` to `path` as CSV, with one row per recipe member and epoch."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, _HISTORY_COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
