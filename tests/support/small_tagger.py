"""Build a model whose output `tags` detects pure tones, and audio for it."""

import numpy as np

from asctool.features.feature_config import FeatureConfig
from asctool.features.frontend import Frontend
from asctool.features.mel import compute_band_edges_hz
from asctool.files.model import Model, ModelSettings, OutputSpec, write_model
from asctool.onnx_utils import GraphBuilder

SAMPLE_RATE = 16000
TONE_HZ = {"speech": 500, "siren": 1500, "birds": 4000}
"""The frequency of the tone that each tag detects."""
_FRONTEND = Frontend(sample_rate=SAMPLE_RATE, n_fft=512, win_length=512, hop_length=320, n_mels=32)
_MIN_CONTRAST_DB = 20.0


def write_tone_tagger(path, tags=tuple(TONE_HZ), window_s=5.0):
    """Write a model with the scenes `other` and `park`, and return `path`. `tags` names the tones of `TONE_HZ`.

    A tag is present if any frame has its tone 20 dB above the mean band. The scene is `other` if a tag is present.
    """
    centers_hz = compute_band_edges_hz(_FRONTEND)[1:-1]
    bands = [np.abs(centers_hz - frequency_hz).argmin() for frequency_hz in TONE_HZ.values()]
    graph = GraphBuilder()
    contrast_db = graph.add("MatMul", "features", np.eye(_FRONTEND.n_mels)[:, bands] - 1 / _FRONTEND.n_mels)
    peak_db = graph.add("ReduceMax", contrast_db, [1, 2], keepdims=0)
    tag_logits = graph.add("Mul", graph.add("Sub", peak_db, _MIN_CONTRAST_DB), 0.3)
    scene_logits = graph.add("Mul", graph.add("ReduceMax", tag_logits, [1]), [1.0, -1.0])
    content = graph.serialize(
        {"features": ["batch", 1, "frames", _FRONTEND.n_mels]}, {"logits": scene_logits, "tags": tag_logits}
    )
    classes = ("other", "park")
    settings = ModelSettings(
        classes,
        window_s,
        FeatureConfig(_FRONTEND, stretch_s=window_s),
        outputs=(OutputSpec("logits", classes, "softmax"), OutputSpec("tags", tuple(tags), "sigmoid")),
    )
    write_model(path, Model(settings, content))
    return path


def generate_tones(duration_s, *events):
    """Return quiet noise with a tone for each of `events`: a tag of `TONE_HZ`, and a start and an end in seconds."""
    time_s = np.arange(round(duration_s * SAMPLE_RATE)) / SAMPLE_RATE
    samples = np.random.default_rng(0).normal(0, 0.003, len(time_s))
    for tag, start_s, end_s in events:
        envelope = np.clip(np.minimum(time_s - start_s, end_s - time_s) / 0.05, 0, 1)
        samples += 0.2 * envelope * np.sin(2 * np.pi * TONE_HZ[tag] * time_s)
    return samples.astype(np.float32)
