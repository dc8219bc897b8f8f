"""The embedding view: one vector per stretch, from a pretrained model."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol, Self

from asctool.arrays import FloatArray
from asctool.features.views.base import Signals, View
from asctool.features.views.embeddings.bundled import (
    BUNDLED_EMBEDDINGS,
    find_bundled_model,
    get_stored_name,
    is_bundled_embedding,
    read_bundled_settings,
)
from asctool.features.views.embeddings.onnx_embedder import is_onnx_embedding, is_tflite, load_onnx_embedder
from asctool.pretrained import BUILTIN_MODEL, BUNDLED_MODEL_PATHS, compute_sha256

EMBEDDING_PREFIX = "embedding:"
_load_lock = threading.Lock()  # without it, concurrent threads would each miss the cache and load the model


def find_bundled_view(view_names: Iterable[str]) -> str | None:
    """Return the first of `view_names` that is the embedding of a bundled model, or None."""
    embedding_views = (EmbeddingView(name) for name in view_names if name.startswith(EMBEDDING_PREFIX))
    return next((view.name for view in embedding_views if is_bundled_embedding(view.model)), None)


class Embedder(Protocol):
    """A loaded pretrained model."""

    sample_rate: int

    def embed(self, signal: FloatArray) -> FloatArray:
        """Return the embedding vector of `signal`, (samples,) at `sample_rate`."""


class EmbeddingView(View):
    """The view `embedding:MODEL`, where MODEL is a model name, a directory or YAMNet's TFLite file."""

    is_spectrogram = False
    is_heavy = True
    max_frequency_hz = 8000.0  # all supported models take audio at 16 kHz

    @classmethod
    def from_model(cls, model: str, existing_views: Iterable[str] = ()) -> Self:
        """Return the view for `model`. A path is made absolute, so that `predict` works in any directory.

        `builtin` selects the first bundled embedding in `existing_views`, so that a store keeps its network.
        """
        if model == BUILTIN_MODEL and (existing_view := find_bundled_view(existing_views)):
            return cls(existing_view)
        if model in BUNDLED_EMBEDDINGS:
            model = get_stored_name(BUNDLED_MODEL_PATHS[model])
        elif is_tflite(model):
            model = os.path.abspath(model)  # not resolved, because a symlink's target can have another extension
        elif Path(model).is_dir() and not is_onnx_embedding(model):
            model = str(Path(model).resolve())
        return cls(EMBEDDING_PREFIX + model)

    @property
    def model(self) -> str:
        """The name or path of the pretrained model."""
        return self.name.removeprefix(EMBEDDING_PREFIX)

    def compute(self, signals: Signals) -> FloatArray:
        embedder = self._load_embedder(signals.device)
        return embedder.embed(signals.resample_mono(embedder.sample_rate)[0])[None, None]

    def get_frame_rate(self, frontend_rate: float, stretch_s: float) -> float:
        return 1 / stretch_s

    def prepare(self, device: str) -> None:
        self._load_embedder(device)

    def get_notice(self) -> str | None:
        return read_bundled_settings(self.model)["notice"] if is_bundled_embedding(self.model) else None

    def compute_network_hash(self) -> str:
        if is_bundled_embedding(self.model):
            return compute_sha256(find_bundled_model(self.model))
        if self.model == "yamnet":
            from asctool.features.views.embeddings.yamnet import YAMNET  # onnx is slow to import

            return YAMNET.sha256  # loading verifies it
        self.prepare("cpu")  # downloads missing files, and reports unreadable ones
        if is_tflite(self.model):
            return compute_sha256(Path(self.model))
        from asctool.features.views.embeddings.transformer import find_weight_files

        return compute_sha256(*find_weight_files(self.model))

    def _load_embedder(self, device: str) -> Embedder:
        with _load_lock:
            if is_onnx_embedding(self.model):
                return load_onnx_embedder(self.model, device)
            from asctool.features.views.embeddings.transformer import load_transformer  # torch is slow to import

            return load_transformer(self.model, device)
