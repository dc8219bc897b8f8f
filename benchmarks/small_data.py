"""small_data.py ESC10 SYSTEM...: measure the accuracy after training on all clips, and on five clips per class.

A SYSTEM is `default`, `altered` (the default recipe with augmented copies) or the name of an embedding. Each embedding
that is listed after `default` is also evaluated in a mean ensemble with it.
"""

import csv
import os
import sys
from pathlib import Path

import pyarrow as pa

import asctool

data_directory = Path(sys.argv[1])
work_directory = Path(os.environ.get("WORK", "work/accuracy"))


def write_few_shot_labels() -> Path:
    """Write a label directory with the official test folds and five training clips per class, and return its path.

    The training clips are the first clips of five recordings from two of the other folds.
    """
    with (data_directory / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    setup_directory = work_directory / "five" / "evaluation_setup"
    setup_directory.mkdir(parents=True, exist_ok=True)
    (setup_directory.parent / "labels.csv").write_bytes((data_directory / "labels.csv").read_bytes())
    for fold in range(1, 6):
        first_clips: dict[str, dict[str, str]] = {}  # by label and recording
        for row in rows:
            if int(row["fold"]) in (fold % 5 + 1, (fold + 1) % 5 + 1):
                first_clips.setdefault(row["label"], {}).setdefault(row["recording"], row["filename"])
        splits = {
            "train": [(name, label) for label, clips in first_clips.items() for name in list(clips.values())[:5]],
            "evaluate": [(row["filename"], row["label"]) for row in rows if int(row["fold"]) == fold],
        }
        for split, pairs in splits.items():
            text = "".join(f"{name}\t{label}\n" for name, label in pairs)
            (setup_directory / f"fold{fold}_{split}.txt").write_text(text)
    return setup_directory.parent


def cross_validate(model_name: str, store_directory: Path, labels_path: Path) -> pa.Table:
    """Train a model for each fold, and return the held-out predictions."""
    asctool.train(store_directory, work_directory / model_name, labels=labels_path, cv=True)
    return asctool.predict(store_directory, work_directory / model_name, held_out=True)


def print_accuracy(title: str, predictions: pa.Table) -> None:
    scores = asctool.evaluate(predictions, data_directory).to_pylist()[0]
    print(f"| {title} | {scores['fold_mean_accuracy']:.4f} | {scores['intervals']['fold_mean_accuracy']} |", flush=True)


def extract_features(system: str) -> Path:
    """Write the feature store of `system`, and return its path."""
    store_directory = work_directory / "features" / Path(system).name
    if system == "altered":
        asctool.augment(extract_features("default"), store_directory, speed=[0.9, 1.1], pitch=[-2, 2])
    else:
        asctool.extract(data_directory, store_directory, embedding=None if system == "default" else system)
    return store_directory


for subset, labels_path in {"all": data_directory, "five": write_few_shot_labels()}.items():
    tables = {}
    for system in sys.argv[2:]:
        tables[system] = cross_validate(f"{Path(system).name}-{subset}", extract_features(system), labels_path)
        print_accuracy(f"{system}, {subset} clips", tables[system])
        if "default" in tables and system not in ("default", "altered"):
            ensemble_table = asctool.ensemble([tables["default"], tables[system]])
            print_accuracy(f"{system} and default, {subset} clips", ensemble_table)
