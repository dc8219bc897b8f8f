"""predict.py DIRECTORY: a typical librosa and PyTorch script. Its random weights do not affect the run time."""

import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the fastest setting, because NumPy's threads contend with torch's

import librosa
import torch
from networks import build_han2016

network = build_han2016().eval()
for path in sorted(Path(sys.argv[1]).iterdir()):
    signal, sample_rate = librosa.load(path, sr=44100)
    mel = librosa.feature.melspectrogram(y=librosa.util.normalize(signal), sr=sample_rate, n_fft=2048, hop_length=1024)
    logmel = torch.from_numpy(librosa.power_to_db(mel).T)
    windows = logmel[: len(logmel) // 43 * 43].reshape(-1, 1, 43, 128)
    with torch.no_grad():
        print(path, network(windows).softmax(1).mean(0).argmax().item())
