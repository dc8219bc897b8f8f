"""Runs a model's graph in ONNX Runtime. This module must not import torch."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from asctool.arrays import FloatArray
from asctool.device import CUDA_PROVIDER, open_session, parse_device
from asctool.errors import AsctoolError, UsageError
from asctool.execution.executor import raise_if_cancelled
from asctool.features.windows import compute_window_starts, take_windows
from asctool.files.model import Activation, Model, OutputSpec, read_model
from asctool.postprocessing.probabilities import compute_softmax

_FRAMES_PER_CPU_BATCH = 256  # Small batches keep a network's activations in the CPU cache.
_ACTIVATIONS: dict[Activation, Callable[[FloatArray], FloatArray]] = {
    "softmax": compute_softmax,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),  # This form cannot overflow.
    "identity": lambda values: values,
}

_load_lock = threading.Lock()


@dataclass(frozen=True)
class WindowOutputs:
    """A model's outputs for the windows of one stretch, or of consecutive stretches."""

    by_name: dict[str, FloatArray]
    """Each output after its activation, as (windows, labels), in the order of `LoadedModel.outputs`."""

    @property
    def probabilities(self) -> FloatArray:
        """The scene probabilities, as (windows, classes) in the order of `ModelSettings.classes`."""
        return next(iter(self.by_name.values()))


class LoadedModel:
    """A model and the ONNX Runtime session of its graph. `name` identifies it in error messages."""

    def __init__(self, model: Model, name: str, device: str) -> None:
        self.model = model
        self.settings = model.settings
        self.name = name
        try:
            self._session = open_session(model.graph, device)
        except UsageError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no more specific base class.
            raise AsctoolError(
                f"{name}: its graph cannot be loaded ({error}); copy the file again, or train a new model"
            ) from None
        inputs = self._session.get_inputs()
        self._input_names = [spec.name for spec in inputs]
        self._input_shape = tuple(inputs[0].shape) if inputs else ()
        self._uses_gpu = CUDA_PROVIDER in self._session.get_providers()
        graph_outputs = [output.name for output in self._session.get_outputs()]
        self.outputs = self.settings.resolve_outputs(graph_outputs)
        self._output_names = [output.name for output in self.outputs]
        if self._output_names[0] != graph_outputs[0] or not set(self._output_names) <= set(graph_outputs):
            raise AsctoolError(
                f"{name}: declares the outputs {', '.join(self._output_names)}, but its graph has "
                f"{', '.join(graph_outputs)}; declare only outputs of the graph, starting with its first"
            )

    def predict_windows(self, features: FloatArray, variant_index: int) -> WindowOutputs:
        """Cut `features` (channels, frames, bands) into windows, and return every output for each window."""
        return self.predict_stretches([features], variant_index)

    def predict_stretches(self, stretches: Sequence[FloatArray], variant_index: int) -> WindowOutputs:
        """Return the concatenated results of `predict_windows` for `stretches`, whose features have equal shapes.

        Windows of different stretches never share a call to ONNX Runtime, whose rounding can depend on the batch. The
        results are therefore independent of the other files in a run.
        """
        channel_count, frame_count, band_count = stretches[0].shape
        window_frames = self.settings.get_window_frames(frame_count)
        actual_shape = (channel_count, window_frames, band_count)
        expected_shape = self._input_shape[1:]
        if len(expected_shape) != 3 or any(
            isinstance(expected, int) and expected != actual for expected, actual in zip(expected_shape, actual_shape)
        ):
            raise AsctoolError(
                f"{self.name}: expects windows of shape {expected_shape} (channels x frames x bands), but the features "
                f"have {actual_shape}; extract the features with the settings that were used for training"
            )
        starts = compute_window_starts(frame_count, window_frames)
        if self._input_shape[0] == 1:
            batch_size = 1
        else:
            batch_size = len(starts) if self._uses_gpu else max(2, _FRAMES_PER_CPU_BATCH // window_frames)
        batch_outputs = []
        for features in stretches:
            raise_if_cancelled()
            for offset in range(0, len(starts), batch_size):
                windows = take_windows(features, starts[offset : offset + batch_size], window_frames)
                batch_outputs.append(self._run_graph(windows, variant_index))
        window_count = len(stretches) * len(starts)
        return WindowOutputs(
            {
                output.name: self._apply_activation(output, np.concatenate(batches, dtype=np.float64), window_count)
                for output, batches in zip(self.outputs, zip(*batch_outputs))
            }
        )

    def _run_graph(self, windows: FloatArray, variant_index: int) -> list[FloatArray]:
        feeds = dict(zip(self._input_names, (windows, np.full(len(windows), variant_index))))
        try:
            return list(map(np.atleast_1d, self._session.run(self._output_names, feeds)))
        except Exception as error:
            raise AsctoolError(
                f"{self.name}: its graph failed to run ({error}); docs/formats.md describes the inputs that it receives"
            ) from None

    def _apply_activation(self, output: OutputSpec, values: FloatArray, window_count: int) -> FloatArray:
        """Validate the raw `values` of `output`, and return them after its activation, as (windows, labels)."""
        expected_shape = (window_count, len(output.labels))
        if len(output.labels) == 1:
            values = values.reshape(-1, 1)  # The graph may omit the label axis.
        if values.shape != expected_shape:
            raise AsctoolError(
                f"{self.name}: its output {output.name!r} has shape {values.shape}, but must have {expected_shape} "
                "(windows x labels); correct the graph or the labels in its settings"
            )
        if output.activation != "identity" and not np.isfinite(values.max(axis=1)).all():
            raise AsctoolError(
                f"{self.name}: its output {output.name!r} contains NaN or infinite logits; train the model again"
            )
        return _ACTIVATIONS[output.activation](values)


@dataclass(frozen=True)
class ModelHandle:
    """A picklable reference to a model file. Each process loads the model once."""

    path: str
    mtime_ns: int
    device: str = "cpu"

    @classmethod
    def from_path(cls, path: os.PathLike[str], device: str = "cpu") -> ModelHandle:
        """Return a handle for the current version of the file at `path`."""
        return cls(os.path.abspath(path), os.stat(path).st_mtime_ns, device)

    def load(self) -> LoadedModel:
        """Return the loaded model, from this process's cache if possible."""
        with _load_lock:
            return _load_model(self)

    def validate(self, on_cluster: bool) -> Model:
        """Load and return the model, so that errors are raised before any work starts.

        With `on_cluster`, the graph is loaded on the CPU, because only the cluster's workers need to have a GPU.
        """
        parse_device(self.device)
        return (replace(self, device="cpu") if on_cluster else self).load().model


@lru_cache(maxsize=512)
def _load_model(handle: ModelHandle) -> LoadedModel:
    return LoadedModel(read_model(handle.path), handle.path, handle.device)
