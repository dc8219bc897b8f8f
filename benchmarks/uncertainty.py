"""uncertainty.py ESC10: measure the fraction of `uncertain` predictions on seen and unseen classes.

The default recipe is trained on five of the ten classes, for four choices of these classes.
"""

import csv
import os
import statistics
import sys
from pathlib import Path

import asctool

CLASS_SPLITS = {"first": slice(0, 5), "last": slice(5, 10), "odd": slice(0, 10, 2), "even": slice(1, 10, 2)}
data_directory = Path(sys.argv[1])
work_directory = Path(os.environ.get("WORK", "work/uncertainty"))
store_directory = work_directory / "features"

with (data_directory / "labels.csv").open() as file:
    clips = sorted(csv.DictReader(file), key=lambda clip: clip["filename"])
classes = list(dict.fromkeys(clip["label"] for clip in clips))


def write_labels(path: Path, train_classes: list[str]) -> Path:
    """Write the label rows of `train_classes` to `path`, and return `path`."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(clips[0]))
        writer.writeheader()
        writer.writerows(clip for clip in clips if clip["label"] in train_classes)
    return path


def format_uncertain_fraction(rows: list[dict]) -> str:
    return f"{statistics.fmean(row['status'] == 'uncertain' for row in rows):.3f}"


asctool.extract(data_directory, store_directory)
for split_name, class_slice in CLASS_SPLITS.items():
    train_classes = classes[class_slice]
    model_directory = work_directory / split_name
    labels_path = write_labels(work_directory / f"{split_name}.csv", train_classes)
    asctool.train(store_directory, model_directory, labels=labels_path, cv=True)
    held_out_rows = asctool.predict(store_directory, model_directory, held_out=True).to_pylist()
    labelled_files = {row["file"] for row in held_out_rows}
    unseen_class_rows = [
        row
        for model_path in sorted(model_directory.glob("*.npz"))
        for row in asctool.predict(store_directory, model_path).to_pylist()
        if row["file"] not in labelled_files
    ]
    cells = ", ".join(train_classes), *map(format_uncertain_fraction, (held_out_rows, unseen_class_rows))
    print("|", " | ".join(cells), "|", flush=True)
