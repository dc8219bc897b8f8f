"""augment.py DIRECTORY OUTPUT: save log-mels of a faster and a pitch-shifted copy of each clip, with librosa."""

import sys
from pathlib import Path

import librosa
import numpy as np
from extract import compute_logmel
from joblib import Parallel, delayed


def augment_file(path, output_directory):
    audio, sample_rate = librosa.load(path, sr=44100)
    faster_audio = librosa.resample(audio, orig_sr=sample_rate * 1.1, target_sr=sample_rate)
    np.save(output_directory / f"{path.stem}-speed.npy", compute_logmel(faster_audio))
    shifted_audio = librosa.effects.pitch_shift(audio, sr=sample_rate, n_steps=2)
    np.save(output_directory / f"{path.stem}-pitch.npy", compute_logmel(shifted_audio))


if __name__ == "__main__":
    output_directory = Path(sys.argv[2])
    output_directory.mkdir()
    Parallel(-1)(delayed(augment_file)(path, output_directory) for path in sorted(Path(sys.argv[1]).iterdir()))
