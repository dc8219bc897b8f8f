"""Evaluate the built-in model on held-out scenes, sound events and synthetic signals."""

import argparse
import csv
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

import asctool

EVENT_CLASSES = "Dog bark", "Baby cry", "Clock tick", "Person sneeze", "Rooster", "Chainsaw"
SIGNAL_TYPES = "White noise", "Tones", "Hum", "Sweeps", "Pink noise", "Brown noise", "Quiet brown noise"
COARSE_CLASS_BY_SCENE = {
    **dict.fromkeys(["cafe", "home", "office", "shop", "station"], "indoor"),
    **dict.fromkeys(["car", "train"], "transport"),
}
SCENE_BY_DCASE2013_CLASS = {
    "bus": "car",
    "busystreet": "street",
    "office": "office",
    "openairmarket": "shop",
    "park": "park",
    "quietstreet": "street",
    "restaurant": "cafe",
    "supermarket": "shop",
    "tube": "train",
    "tubestation": "station",
}


def predict_directory(directory: Path, model: str) -> dict[str, dict]:
    """Return the prediction row of each file, by its path relative to `directory`."""
    rows = asctool.predict(directory, model).to_pylist()
    return {Path(row["file"]).relative_to(directory).as_posix(): row for row in rows}


def read_labels(directory: Path, file_column: str) -> dict[str, str]:
    with (directory / "labels.csv").open(encoding="utf-8") as file:
        return {row[file_column]: row["label"] for row in csv.DictReader(file)}


def get_scene_probabilities(row: dict) -> dict[str, float]:
    return {name[2:]: value or 0 for name, value in row.items() if name.startswith("p_") and name != "p_other"}


def get_top_scene(row: dict) -> str:
    """Return the most probable class of `row`, ignoring `other`."""
    probabilities = get_scene_probabilities(row)
    return max(probabilities, key=probabilities.get)


def get_coarse_class(scene: str) -> str:
    return COARSE_CLASS_BY_SCENE.get(scene, "outdoor")


def get_top_coarse_class(row: dict) -> str:
    """Return the coarse class whose scenes have the largest total probability in `row`."""
    totals = Counter()
    for scene, probability in get_scene_probabilities(row).items():
        totals[get_coarse_class(scene)] += probability
    return max(totals, key=totals.get)


def is_accepted(row: dict) -> bool:
    """Return whether `row` predicts a scene with the status `ok`."""
    return row["status"] == "ok" and row["label"] != "other"


def print_rate(title: str, outcomes: list[bool]) -> None:
    print(f"| {title} | {sum(outcomes)} of {len(outcomes)} | {sum(outcomes) / max(1, len(outcomes)):.3f} |", flush=True)


def print_accuracy(title: str, rows: dict[str, dict], labels: dict[str, str]) -> None:
    is_correct = {name: get_top_scene(rows[name]) == label for name, label in labels.items()}
    print_rate(f"{title}: accuracy of the most probable scene", list(is_correct.values()))
    is_coarse_correct = [get_top_coarse_class(rows[name]) == get_coarse_class(label) for name, label in labels.items()]
    print_rate(f"{title}: accuracy among indoor, outdoor and transport", is_coarse_correct)
    print_rate(f"{title}: accepted (a scene with the status `ok`)", [is_accepted(rows[name]) for name in labels])
    print_rate(f"{title}: accuracy when accepted", [is_correct[name] for name in labels if is_accepted(rows[name])])


def evaluate_clips(directory: Path, model: str) -> None:
    rows = predict_directory(directory, model)
    labels = read_labels(directory, "file")
    print_accuracy("Whole clips", rows, labels)
    print_recalls(rows, labels)


def evaluate_dcase2013(directory: Path, model: str) -> None:
    rows = predict_directory(directory, model)
    labels = {name: SCENE_BY_DCASE2013_CLASS[Path(name).stem.rstrip("0123456789")] for name in rows}
    print_accuracy("DCASE 2013", rows, labels)
    print_recalls(rows, labels)


def print_recalls(rows: dict[str, dict], labels: dict[str, str]) -> None:
    for scene in sorted(set(labels.values())):
        outcomes = [get_top_scene(rows[name]) == scene for name, label in labels.items() if label == scene]
        print_rate(f"Recall of {scene}", outcomes)


def evaluate_short_clips(directory: Path, model: str) -> None:
    """Evaluate on the first five seconds of each clip, cut into separate files of 1 s."""
    with tempfile.TemporaryDirectory() as excerpt_directory:
        labels = {}
        for clip_index, (name, label) in enumerate(read_labels(directory, "file").items()):
            samples, sample_rate = soundfile.read(directory / name)
            for start_s in range(min(5, len(samples) // sample_rate)):
                path = Path(excerpt_directory, f"{clip_index}-{start_s}.wav")
                labels[path.name] = label
                excerpt = samples[start_s * sample_rate : (start_s + 1) * sample_rate]
                soundfile.write(path, excerpt, sample_rate, "FLOAT")
        rows = predict_directory(Path(excerpt_directory), model)
    print_accuracy("Clips of 1 s", rows, labels)


def evaluate_events(directory: Path, model: str) -> None:
    rows = predict_directory(directory, model)
    labels = read_labels(directory, "filename")
    for title, classes in ("All six events", EVENT_CLASSES), *((event, [event]) for event in EVENT_CLASSES):
        outcomes = [is_accepted(rows[name]) for name, label in labels.items() if label in classes]
        print_rate(f"{title}: false acceptances", outcomes)


def generate_signal(signal_type: str, times: np.ndarray, sample_rate: int, rng: np.random.Generator) -> np.ndarray:
    if signal_type == "White noise":
        return rng.normal(size=len(times)) if rng.random() < 0.5 else rng.uniform(-1, 1, len(times))
    if signal_type == "Tones":
        return np.sin(2 * np.pi * 20 * (sample_rate / 42) ** rng.random() * times)
    if signal_type == "Hum":
        mains_hz = rng.choice([50, 60])
        harmonics = np.arange(1, rng.integers(2, 15))
        hum = np.sin(2 * np.pi * mains_hz * times[:, None] * harmonics) @ (rng.random(len(harmonics)) / harmonics)
        return hum + rng.normal(0, 10 ** rng.uniform(-5, -1.5), len(times))
    if signal_type == "Sweeps":
        start_hz, end_hz = rng.permutation([rng.uniform(20, 200), rng.uniform(2000, sample_rate / 2)])
        return signal.chirp(times, start_hz, times[-1], end_hz, rng.choice(["linear", "logarithmic"]))
    if signal_type == "Quiet brown noise":
        random_walk = np.cumsum(rng.normal(size=len(times)))
        return signal.lfilter([1, -1], [1, 10 ** rng.uniform(-6, -2) - 1], random_walk)
    spectrum = np.fft.rfft(rng.normal(size=len(times)))
    bin_hz = np.maximum(np.fft.rfftfreq(len(times), 1 / sample_rate), rng.uniform(1, 20))
    return np.fft.irfft(spectrum / bin_hz ** {"Pink noise": 0.5, "Brown noise": 1}[signal_type], len(times))


def evaluate_signals(model: str) -> None:
    """Evaluate on 16-bit signals of 1 to 20 s, at 8 to 96 kHz, with peaks of -60 to 0 dBFS, or 1 to 5 bits if quiet."""
    rng = np.random.default_rng(0)
    for signal_type in SIGNAL_TYPES:
        with tempfile.TemporaryDirectory() as directory:
            for index in range(100):
                sample_rate = int(rng.choice([8000, 16000, 22050, 44100, 48000, 96000]))
                times = np.arange(sample_rate * rng.choice([1, 3, 5, 10, 20])) / sample_rate
                samples = generate_signal(signal_type, times, sample_rate, rng)
                peak = 2 ** rng.uniform(-14, -10) if signal_type == "Quiet brown noise" else 10 ** rng.uniform(-3, 0)
                samples *= peak / np.abs(samples).max()
                soundfile.write(f"{directory}/{index}.wav", samples, sample_rate)
            rows = predict_directory(Path(directory), model).values()
            print_rate(f"{signal_type}: false acceptances", [is_accepted(row) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=Path, help="the directory places/check")
    parser.add_argument("--dcase2013", type=Path, help="the directory of the DCASE 2013 scenes, named like bus01.opus")
    parser.add_argument("--esc10", type=Path, help="the directory of ESC-10")
    parser.add_argument("-m", "--model", default="builtin")
    arguments = parser.parse_args()
    if arguments.check:
        evaluate_clips(arguments.check, arguments.model)
        evaluate_short_clips(arguments.check, arguments.model)
    if arguments.dcase2013:
        evaluate_dcase2013(arguments.dcase2013, arguments.model)
    if arguments.esc10:
        evaluate_events(arguments.esc10, arguments.model)
    evaluate_signals(arguments.model)


if __name__ == "__main__":
    main()
