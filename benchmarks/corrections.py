"""corrections.py DCASE2013 CHECK [MODEL]: measure `train --init MODEL` with a few labelled clips per class.

Each draw labels random clips of one data set, and is scored on the remaining clips of that data set. The prediction is
the most probable scene, ignoring `other`. The base model runs once per clip, and the draws share its outputs. The first
draw of each data set is repeated with the `asctool` command, whose probabilities must agree.
"""

import csv
import logging
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from places import SCENE_BY_DCASE2013_CLASS
from threadpoolctl import threadpool_limits

import asctool
from asctool.arrays import BoolArray, FloatArray, IntArray
from asctool.datasets.labels.reader import LabelOptions
from asctool.execution.executor import Executor
from asctool.files.store.index import open_store
from asctool.postprocessing.probabilities import compute_softmax, normalize_rows
from asctool.training.adaptation.base_model import BaseModel
from asctool.training.adaptation.examples import Examples, compute_examples
from asctool.training.adaptation.head import fit_head
from asctool.training.dataset import Dataset, load_dataset

CLIPS_PER_CLASS = 1, 2, 5
DRAW_COUNT = 20
PROBABILITY_TOLERANCE = 0.01


@dataclass(frozen=True)
class Benchmark:
    """A labelled store, and the base model's outputs for all of its windows."""

    model_name: str
    store_directory: Path
    dataset: Dataset
    classes: tuple[str, ...]
    examples: Examples
    source_classes: np.ndarray
    """The class of each clip in the data set's own terms, by which clips are drawn."""

    @property
    def labels(self) -> IntArray:
        return np.array([self.classes.index(self.dataset.classes[label]) for label in self.dataset.main_labels])

    def draw_clips(self, clips_per_class: int, scene_count: int | None, seed: int) -> IntArray:
        """Draw clips of `scene_count` scenes, or of all scenes if it is None. One clip of each class is never drawn."""
        rng = np.random.default_rng(seed)
        is_selected = np.isin(self.labels, rng.permutation(np.unique(self.labels))[:scene_count])
        classes = np.unique(self.source_classes[is_selected])
        return np.concatenate(
            [rng.permutation(np.flatnonzero(self.source_classes == name))[1:][:clips_per_class] for name in classes]
        )

    def pool_windows(self, probabilities: FloatArray) -> FloatArray:
        """Return the mean of the windows' `probabilities` for each clip."""
        sums = np.zeros((len(self.dataset.files), len(self.classes)))
        np.add.at(sums, self.examples.clip, probabilities)
        return normalize_rows(sums)

    def predict_adapted(self, clips: IntArray) -> FloatArray:
        """Return the probabilities of all clips after adapting to `clips`, from the cached outputs."""
        examples = self.examples[np.isin(self.examples.clip, clips)]
        head = fit_head(examples, self.dataset.recordings, len(self.classes), seed=0)
        return self.pool_windows(compute_softmax(head.compute_logits(self.examples)))

    def predict_with_command(self, clips: IntArray) -> FloatArray:
        """Return the same as `predict_adapted`, from `asctool train --init` and `asctool predict`."""
        with tempfile.TemporaryDirectory() as directory:
            labels_path = Path(directory, "corrections.csv")
            model_directory = Path(directory, "model")
            write_labels(labels_path, {self.dataset.files[clip]: self.classes[self.labels[clip]] for clip in clips})
            options = "--init", self.model_name, "--labels", labels_path, "-o", model_directory
            run_asctool("train", self.store_directory, *options)
            table = run_asctool("predict", self.store_directory, "-m", model_directory, "--format", "csv")
        rows = {row["file"]: row for row in csv.DictReader(table.splitlines())}
        return np.array([[rows[file][f"p_{name}"] for name in self.classes] for file in self.dataset.files], float)

    def score(self, probabilities: FloatArray) -> BoolArray:
        """Return whether each clip's most probable scene is its label."""
        return np.where(np.array(self.classes) == "other", 0, probabilities).argmax(axis=1) == self.labels


def run_asctool(*arguments: object) -> str:
    """Run the `asctool` command on the PATH, and return its standard output."""
    result = subprocess.run(["asctool", *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def write_labels(path: Path, label_by_file: dict[str, str]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file", "label"), *label_by_file.items()])


def load_benchmark(audio_directory: Path, is_dcase: bool, model_name: str, work_directory: Path) -> Benchmark:
    """Extract `audio_directory`, and run the model. A class is in the file's name (DCASE) or is its directory."""
    store_directory = work_directory / Path(model_name).stem / audio_directory.name
    asctool.extract(audio_directory, store_directory, like=model_name)
    store = open_store(store_directory)
    if is_dcase:
        source_classes = [re.sub(r"\d+$", "", Path(file).stem) for file in store.files]
        scenes = [SCENE_BY_DCASE2013_CLASS[name] for name in source_classes]
    else:
        source_classes = scenes = [Path(file).parent.name for file in store.files]
    labels_path = store_directory.with_name(f"{store_directory.name}.csv")
    write_labels(labels_path, dict(zip(store.files, scenes)))
    model = BaseModel.load(model_name, store).model
    dataset = load_dataset(store, model.settings.view, LabelOptions.from_arguments(labels_path))
    classes = model.settings.classes
    examples = compute_examples(model, dataset, store.shards, classes, Executor())
    return Benchmark(model_name, store_directory, dataset, classes, examples, np.array(source_classes))


def measure_accuracies(benchmark: Benchmark, clips_per_class: int, scene_count: int | None) -> FloatArray:
    """Return the mean accuracies on undrawn clips, as (corrected scenes, other scenes) x (base, adapted).

    A draw without clips of other scenes does not count for them.
    """
    is_base_correct = benchmark.score(benchmark.pool_windows(benchmark.examples.probabilities))
    accuracies = np.ma.masked_all((DRAW_COUNT, 2, 2))
    for seed in range(DRAW_COUNT):
        clips = benchmark.draw_clips(clips_per_class, scene_count, seed)
        is_correct = np.column_stack([is_base_correct, benchmark.score(benchmark.predict_adapted(clips))])
        is_undrawn = ~np.isin(np.arange(len(is_correct)), clips)
        is_corrected_scene = np.isin(benchmark.labels, benchmark.labels[clips])
        for index, mask in enumerate((is_undrawn & is_corrected_scene, is_undrawn & ~is_corrected_scene)):
            if mask.any():
                accuracies[seed, index] = is_correct[mask].mean(axis=0)
    return accuracies.mean(axis=0)


def verify_command(benchmark: Benchmark, clips_per_class: int) -> None:
    """Exit unless the command reproduces the probabilities of the first draw."""
    clips = benchmark.draw_clips(clips_per_class, None, seed=0)
    difference = np.abs(benchmark.predict_adapted(clips) - benchmark.predict_with_command(clips)).max()
    print(f"{benchmark.store_directory.name}: the command's probabilities differ by {difference:.1e}", file=sys.stderr)
    if not difference <= PROBABILITY_TOLERANCE:
        sys.exit(f"the difference exceeds the tolerance of {PROBABILITY_TOLERANCE}")


def print_rows(benchmark: Benchmark) -> None:
    """Print the accuracies of the base model and of the adapted model for each of `CLIPS_PER_CLASS`."""
    title = f"`{benchmark.store_directory.name}`, {len(np.unique(benchmark.source_classes))} classes"
    for count in CLIPS_PER_CLASS:
        pairs = measure_accuracies(benchmark, count, None)[0], *measure_accuracies(benchmark, count, 2)
        cells = " | ".join(f"{base:.1%} to {adapted:.1%}" for base, adapted in pairs)
        print(f"| {title} | {count} | {cells} |", flush=True)


def main() -> None:
    logging.getLogger("asctool").setLevel(logging.ERROR)
    threadpool_limits(1, "blas")
    model_name = sys.argv[3] if len(sys.argv) > 3 else "builtin"
    work_directory = Path(os.environ.get("WORK", "work/corrections"))
    print(
        "| Data set | Clips per class | All scenes corrected | Two corrected: those two | Two corrected: the others |"
    )
    print("|---|---|---|---|---|")
    for directory, is_dcase in (Path(sys.argv[1]), True), (Path(sys.argv[2]), False):
        benchmark = load_benchmark(directory.resolve(), is_dcase, model_name, work_directory)
        verify_command(benchmark, CLIPS_PER_CLASS[-1])
        print_rows(benchmark)
        if is_dcase:  # Its ten classes map to eight scenes, so "per class" has two meanings.
            print_rows(replace(benchmark, source_classes=benchmark.labels))


if __name__ == "__main__":
    main()
