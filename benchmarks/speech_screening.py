"""speech_screening.py CHECK SPEECH: measure how many excerpts the screening withholds, with and without added speech.

CHECK has a directory of recordings for each scene, and SPEECH is a directory of clean speech recordings.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile

from asctool.features.resampling import resample
from asctool.inference.tagging.loading import load_tagger
from asctool.reports.pages.excerpts import EXCERPT_FRONTEND, ExcerptSignal
from asctool.reports.pages.speech_screen import screen_signal

SAMPLE_RATE = EXCERPT_FRONTEND.sample_rate
EXCERPT_SAMPLE_COUNT = 5 * SAMPLE_RATE
NATURE_SCENES = "forest", "night", "rain", "river"
SPEECH_DURATIONS_S = 3, 1, 0.5
SPEECH_TO_NOISE_RATIOS_DB = 10, 0, -10


def read_signal(path: Path) -> np.ndarray:
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample(samples.mean(axis=1)[None], sample_rate, SAMPLE_RATE)[0]


def cut_loudest_range(signal: np.ndarray, duration_s: float) -> np.ndarray:
    sample_count = min(round(duration_s * SAMPLE_RATE), len(signal) - 1)
    energy = np.cumsum(signal.astype(float) ** 2)
    start = np.argmax(energy[sample_count:] - energy[:-sample_count])
    return signal[start : start + sample_count]


def mix_at_edge(background: np.ndarray, speech: np.ndarray, ratio_db: float, is_at_end: bool) -> np.ndarray:
    padding = len(background) - len(speech)
    speech = speech * background.std() / speech.std() * 10 ** (ratio_db / 20)
    return background + np.pad(speech, (padding, 0) if is_at_end else (0, padding))


def main(check_directory: Path, speech_directory: Path) -> None:
    tagger = load_tagger()

    def measure_withheld(signals: list[np.ndarray]) -> str:
        normalized = [0.7 * signal / np.abs(signal).max() for signal in signals]
        results = [screen_signal(tagger, ExcerptSignal(samples, context=samples)) for samples in normalized]
        return f"{np.mean([result.may_contain_speech for result in results]):.0%}"

    paths = [path for scene in NATURE_SCENES for path in sorted((check_directory / scene).iterdir())]
    backgrounds = [np.resize(read_signal(path), EXCERPT_SAMPLE_COUNT) for path in paths]
    speech_paths = sorted(speech_directory.iterdir())
    speeches = [read_signal(speech_paths[index % len(speech_paths)]) for index in range(len(backgrounds))]
    print(f"Withheld without added speech: {measure_withheld(backgrounds)} of {len(backgrounds)} excerpts\n")
    print("| Speech |", " | ".join(f"{ratio_db:+} dB" for ratio_db in SPEECH_TO_NOISE_RATIOS_DB), "|")
    for duration_s in SPEECH_DURATIONS_S:
        pairs = list(enumerate(zip(backgrounds, (cut_loudest_range(speech, duration_s) for speech in speeches))))
        cells = [
            measure_withheld([mix_at_edge(*pair, ratio_db, index % 2 == 1) for index, pair in pairs])
            for ratio_db in SPEECH_TO_NOISE_RATIOS_DB
        ]
        print(f"| {duration_s} s |", " | ".join(cells), "|")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
