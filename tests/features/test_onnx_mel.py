"""Both DFT implementations of the ONNX mel spectrogram."""

import librosa
import numpy as np
import pytest

from asctool.device import open_session
from asctool.features.frontend import Frontend
from asctool.features.onnx_mel import MelConfig, add_mel_spectrogram
from asctool.onnx_utils import GraphBuilder


@pytest.mark.parametrize("precompute", [True, False])
@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("n_fft", [512, 400, 441, 401], ids=["power of two", "even", "odd", "prime"])
def test_mel_spectrogram_matches_librosa(n_fft, power, precompute):
    parameters = {"n_fft": n_fft, "win_length": 399, "hop_length": 160, "n_mels": 20, "power": power}
    config = MelConfig.from_frontend(Frontend(sample_rate=16000, **parameters), precompute=precompute)
    signal = np.random.default_rng(0).normal(size=2000 if precompute else (2000, 2)).astype(np.float32)
    graph = GraphBuilder()
    model = graph.serialize({"signal": list(signal.shape)}, {"mel": add_mel_spectrogram(graph, "signal", config)})
    (actual,) = open_session(model).run(None, {"signal": signal})
    expected = librosa.feature.melspectrogram(y=signal.T, sr=16000, center=False, **parameters)
    np.testing.assert_allclose(actual, np.moveaxis(expected, -1, 0).reshape(-1, 20), rtol=1e-4)
