"""robustness.py DATA STORE MODELS: measure the cross-validated accuracy on perturbed log-mels of the test clips."""

import sys
import tempfile
from pathlib import Path

import numpy as np

import asctool
from asctool.features.mel import compute_band_edges_hz
from asctool.files import npz
from asctool.files.store.index import open_store

data_directory, store_directory, model_directory = map(Path, sys.argv[1:])
frontend = open_store(store_directory).feature_config.frontend
upper_edges_hz = compute_band_edges_hz(frontend)[2:]
tilt_db = np.linspace(-3, 3, frontend.n_mels)
rng = np.random.default_rng(0)


def add_resonances(logmel):
    """Add six random peaks or notches to `logmel`, each of up to 10 dB and 2 to 9 bands wide."""
    centers, widths, gains_db = rng.uniform((0, 1, -10), (frontend.n_mels, 4, 10), (6, 3)).T[..., None]
    return logmel + (gains_db * np.exp(-0.5 * ((np.arange(frontend.n_mels) - centers) / widths) ** 2)).sum(axis=0)


PERTURBATIONS = {
    "None": lambda logmel: logmel,
    "Gain of +20 dB": lambda logmel: logmel + 20,
    "Gain of -20 dB": lambda logmel: np.maximum(logmel - 20, -100),
    "Spectral tilt of +6 dB": lambda logmel: logmel + tilt_db,
    "Spectral tilt of -6 dB": lambda logmel: logmel - tilt_db,
    "Six random peaks or notches of up to 10 dB": add_resonances,
    "No signal above 8 kHz": lambda logmel: np.where(upper_edges_hz > 8000, -100, logmel),
    "No signal above 4 kHz": lambda logmel: np.where(upper_edges_hz > 4000, -100, logmel),
}
for title, perturb in PERTURBATIONS.items():
    with tempfile.TemporaryDirectory() as directory:
        logmel_directory = Path(directory, "audio")
        logmel_directory.mkdir()
        for path in sorted(data_directory.glob("audio/*.npz")):
            np.save(logmel_directory / path.stem, perturb(npz.read_logmel(str(path))).astype(np.float32))
        asctool.extract(logmel_directory, Path(directory, "store"), precomputed=True, like=store_directory)
        predictions = asctool.predict(Path(directory, "store"), model_directory, held_out=True)
        scores = asctool.evaluate(predictions, data_directory).to_pylist()[0]
    print(f"| {title} | {scores['fold_mean_accuracy']:.3f} | {scores['calibration_error']:.3f} |", flush=True)
    if title == "None":
        print({label: round(metrics["recall"], 2) for label, metrics in scores["classes"].items()}, file=sys.stderr)
