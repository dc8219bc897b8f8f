"""extract.py INPUT OUTPUT VIEW...: save the views of a file or directory as .npy, with librosa and SciPy."""

import sys
from pathlib import Path

import librosa
import numpy as np
from joblib import Parallel, delayed
from scipy.ndimage import median_filter


def compute_logmel(signal):
    mel = librosa.feature.melspectrogram(y=signal / np.abs(signal).max(), sr=44100, n_fft=2048, hop_length=1024)
    return librosa.power_to_db(mel)


def extract_file(path, output_directory, views):
    audio, _ = librosa.load(path, sr=44100, mono=not {"lr", "ms"} & set(views))
    mono = compute_logmel(librosa.to_mono(audio))
    for view in views:
        if view == "lr":
            features = compute_logmel(audio)
        elif view == "ms":
            features = compute_logmel(np.array([audio[0] + audio[1], audio[0] - audio[1]]))
        elif view == "hpss-median":
            components = librosa.decompose.hpss(np.abs(librosa.stft(librosa.to_mono(audio), hop_length=1024)))
            features = librosa.power_to_db(librosa.feature.melspectrogram(S=np.square(components), sr=44100))
        elif view.startswith("bs:"):
            frames, bands = map(int, view[3:].split("x"))
            features = mono - median_filter(mono, (bands, frames))
        else:
            features = mono
        np.save(output_directory / f"{path.stem}-{view.replace(':', '')}.npy", features)


if __name__ == "__main__":
    output_directory = Path(sys.argv[2])
    output_directory.mkdir()
    input_path = Path(sys.argv[1])
    paths = sorted(input_path.iterdir()) if input_path.is_dir() else [input_path]
    Parallel(-1)(delayed(extract_file)(path, output_directory, sys.argv[3:]) for path in paths)
