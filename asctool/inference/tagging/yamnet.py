"""The tagger that uses YAMNet's 521 outputs."""

import math
import threading
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, override

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asctool.arrays import FloatArray
from asctool.device import open_session
from asctool.errors import AsctoolError
from asctool.features.mel import compute_spectra, frame_signal
from asctool.features.stretch import MAX_STRETCH_S, Stretch
from asctool.features.views.embeddings.download import fetch_cached_file
from asctool.features.views.embeddings.yamnet import YAMNET, read_yamnet
from asctool.features.views.embeddings.yamnet_weights import HOP_LENGTH, N_FFT, PATCH_FRAMES, read_tag_names
from asctool.files.audio.decoding import DecodeOptions
from asctool.inference.tagging.base import Tagger, TagScores
from asctool.inference.tagging.yamnet_graph import build_quantized_graph
from asctool.pretrained import compute_sha256

_SAMPLE_RATE = 16000
_ODDS_GAIN = 4.0  # YAMNet's probabilities are low even for clear sounds, so its 0.2 becomes the threshold of 0.5
_BATCH_SIZE = 10
_MAX_GAP_LENGTH = 800  # in samples; with gaps of 31 ms, 5 s need five patches instead of six
_load_lock = threading.Lock()


class _Network:
    """YAMNet's weights, its tag names and an ONNX Runtime session, from the TFLite file `path`."""

    def __init__(self, path: Path, device: str) -> None:
        self.weights = read_yamnet(path)
        try:
            self.tags = tuple(read_tag_names(path.read_bytes()))
        except zipfile.BadZipFile, FileNotFoundError:
            raise AsctoolError(f"{path}: contains no tag names; use the file from {YAMNET.url}") from None
        self._session = open_session(build_quantized_graph(self.weights), device)
        self._padded_window = np.pad(self.weights.window, (0, N_FFT - len(self.weights.window)))

    def compute_logits(self, patches: FloatArray) -> FloatArray:
        """Return the logits, (patches, tags), of the waveforms `patches`, (patches, samples)."""
        logmels = np.array([self._compute_logmel(patch) for patch in patches])[:, None]
        logits = [
            self._session.run(None, {"patches": logmels[offset : offset + _BATCH_SIZE]})[0]
            for offset in range(0, len(logmels), _BATCH_SIZE)
        ]
        return np.concatenate(logits, dtype=np.float64)

    def _compute_logmel(self, patch: FloatArray) -> FloatArray:
        """Return the log-mel, (frames, bands), of the waveform `patch`."""
        # NumPy uses SIMD only for frames of the transform's length. The window is 0 on the additional samples.
        padded = np.concatenate([patch, np.zeros(N_FFT - len(self.weights.window), np.float32)])
        magnitudes = np.abs(compute_spectra(frame_signal(padded, N_FFT, HOP_LENGTH), self._padded_window))
        return np.asarray(np.log(magnitudes @ self.weights.mel_weights + self.weights.mel_offset))


@cache
def _load_network(path: Path | None, device: str) -> _Network:
    return _Network(path or fetch_cached_file(YAMNET), device)


@dataclass(frozen=True)
class YamnetTagger(Tagger):
    """YAMNet, on evenly spaced patches of 0.975 s that are at most 50 ms apart."""

    path: Path | None
    """The TFLite file, or None for the cached download."""
    device: str

    @classmethod
    def load(cls, name: str, path: Path | None, device: str, on_cluster: bool) -> Self:
        """Return the tagger `name`, without score columns. With `on_cluster`, this process needs no GPU."""
        with _load_lock:
            return cls(name, _load_network(path, "cpu" if on_cluster else device).tags, (), path, device)

    @property
    @override
    def decode_options(self) -> DecodeOptions:
        return DecodeOptions(MAX_STRETCH_S, hash_seconds=False)

    @property
    @override
    def is_lightweight(self) -> bool:
        return self.device == "cpu"

    @override
    def compute_digest(self) -> str:
        return compute_sha256(self.path) if self.path else YAMNET.sha256

    @override
    def tag_stretch(self, stretch: Stretch) -> TagScores:
        with _load_lock:
            network = _load_network(self.path, self.device)
        signal = stretch.resample_dc_removed(_SAMPLE_RATE)
        patch_length = (PATCH_FRAMES - 1) * HOP_LENGTH + len(network.weights.window)
        if len(signal) < patch_length:
            signal = np.resize(signal, patch_length)  # tiles it
        patch_count = 1 + math.ceil((len(signal) - patch_length) / (patch_length + _MAX_GAP_LENGTH))
        starts = np.linspace(0, len(signal) - patch_length, patch_count).round().astype(int)
        patches = sliding_window_view(signal, patch_length)[starts]
        scores = np.zeros((len(starts), len(self.tags)))
        if (non_silent_mask := patches.any(axis=1)).any():
            logits = network.compute_logits(patches[non_silent_mask] / np.abs(signal).max())
            scores[non_silent_mask] = np.exp(-np.logaddexp(0, -logits - math.log(_ODDS_GAIN)))
        starts_s = stretch.start_s + starts / _SAMPLE_RATE
        return TagScores(self.tags, starts_s, np.minimum(starts_s + patch_length / _SAMPLE_RATE, stretch.end_s), scores)
