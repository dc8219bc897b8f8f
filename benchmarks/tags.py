"""tags.py PLACES ESC10 [MODEL]: evaluate the built-in tagger on audio outside its training data, beside YAMNet."""

import csv
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile
import soxr
from sklearn.metrics import average_precision_score

from asctool.files.tables.tags import TAG_THRESHOLD
from asctool.inference.tagging.base import Tagger
from asctool.inference.tagging.loading import load_tagger
from asctool.inference.tagging.model import find_tag_output

YAMNET_TAG_BY_CLASS = {
    "urban/air_conditioner": "Air conditioning",
    "urban/car_horn": "Vehicle horn, car horn, honking",
    "urban/children_playing": "Children playing",
    "urban/dog_bark": "Bark",
    "urban/drilling": "Drill",
    "urban/engine_idling": "Idling",
    "urban/gun_shot": "Gunshot, gunfire",
    "urban/jackhammer": "Jackhammer",
    "urban/siren": "Siren",
    "urban/street_music": "Music",
    "esc10/Dog bark": "Bark",
    "esc10/Rain": "Rain",
    "esc10/Sea waves": "Waves, surf",
    "esc10/Helicopter": "Helicopter",
}
NATURE_CLASSES = "check/beach", "check/forest", "check/night", "check/rain", "check/river"
# The recipe omits these five speakers, because their licence is not known to be open.
UNSEEN_SPEECH_SOURCE = "github.com/voxserv/audio_quality_testing_samples"
WINDOW_S = 5


@dataclass(frozen=True)
class SourceLabels:
    """The classes that contain a source, and those that may contain it and are therefore ignored."""

    yamnet_tag: str
    positive: tuple[str, ...]
    ignored: tuple[str, ...] = ()


LABELS_BY_SOURCE = {
    "music": SourceLabels("Music", ("urban/street_music",), ("check/cafe", "check/shop")),
    "birds": SourceLabels("Bird", ("check/forest",), ("esc10/Rooster", "check/park", "check/night", "check/river")),
    "insects": SourceLabels("Insect", ("check/night",), ("check/forest", "check/park")),
    "dog": SourceLabels("Dog", ("urban/dog_bark", "esc10/Dog bark")),
    "road_traffic": SourceLabels(
        "Motor vehicle (road)",
        ("check/street",),
        ("check/car", "check/park", "check/station", "urban/car_horn", "urban/engine_idling", "urban/siren"),
    ),
    "siren": SourceLabels("Siren", ("urban/siren",), ("check/street",)),
    "aircraft": SourceLabels("Aircraft", ("esc10/Helicopter",)),
    "rail": SourceLabels("Rail transport", ("check/train",), ("check/station",)),
    "construction": SourceLabels("Tools", ("urban/drilling", "urban/jackhammer"), ("esc10/Chainsaw",)),
    "rain": SourceLabels("Rain", ("esc10/Rain", "check/rain")),
    "wind": SourceLabels("Wind", ()),
    "water": SourceLabels("Water", ("esc10/Sea waves", "check/beach", "check/river"), ("esc10/Rain", "check/rain")),
}

type Scores = dict[str, np.ndarray]
"""Each tag's highest score in each clip."""


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def list_clips(places: Path, esc10: Path) -> dict[Path, str]:
    """Return the class of each clip, as `set/class`."""
    return {
        **{path: f"urban/{path.parent.name}" for path in sorted(places.glob("unlabelled/urban/*/*"))},
        **{esc10 / row["filename"]: f"esc10/{row['label']}" for row in read_rows(esc10 / "labels.csv")},
        **{places / "check" / row["file"]: f"check/{row['label']}" for row in read_rows(places / "check/labels.csv")},
    }


def read_mono(path: Path) -> tuple[np.ndarray, int]:
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return samples.mean(axis=1), sample_rate


def load_model_tagger(model: str) -> Tagger:
    """Return the tagger of `model` with all its outputs, including those that `predict` omits."""
    tagger = load_tagger(model)
    tags = find_tag_output(tagger.settings).labels
    return replace(tagger, tags=tags, output_indices=tuple(range(len(tags))))


def score_clips(taggers: list[Tagger], paths: list[Path]) -> list[Scores]:
    scores = [[tagger.tag_samples(*audio).scores.max(axis=0) for tagger in taggers] for audio in map(read_mono, paths)]
    return [dict(zip(tagger.tags, np.transpose(values))) for tagger, values in zip(taggers, zip(*scores))]


def print_top1_accuracy(yamnet_scores: Scores, classes: np.ndarray) -> None:
    candidates = np.array([name for name in YAMNET_TAG_BY_CLASS if name.startswith("urban/")])
    predictions = candidates[np.argmax([yamnet_scores[YAMNET_TAG_BY_CLASS[name]] for name in candidates], axis=0)]
    is_correct = (predictions == classes)[np.isin(classes, candidates)]
    print(f"YAMNet's top-1 accuracy on `urban`: {is_correct.sum()} of {len(is_correct)}, {is_correct.mean():.3f}")


def print_class_precisions(scores: Scores, yamnet_scores: Scores, classes: np.ndarray) -> None:
    """Print the average precision of each class that a source covers, against the other classes of its set."""
    print("\n| Class | Source | Average precision | YAMNet's |\n|---|---|---|---|")
    results = []
    for source, labels in LABELS_BY_SOURCE.items():
        for name in (name for name in labels.positive if name in YAMNET_TAG_BY_CLASS):
            is_in_set = np.char.startswith(classes, name.partition("/")[0])
            mask = (classes == name) | (is_in_set & ~np.isin(classes, labels.positive))
            pair = [
                average_precision_score(classes[mask] == name, values[mask])
                for values in (scores[source], yamnet_scores[YAMNET_TAG_BY_CLASS[name]])
            ]
            results.append(pair)
            print(f"| {name} | {source} | {pair[0]:.2f} | {pair[1]:.2f} |")
    mean, yamnet_mean = np.mean(results, axis=0)
    print(f"| Mean | | {mean:.3f} ({mean / yamnet_mean:.1%}) | {yamnet_mean:.3f} |")


def print_source_row(source: str, scores: np.ndarray, yamnet_scores: np.ndarray, targets: np.ndarray) -> None:
    is_flagged = scores >= TAG_THRESHOLD
    precision = targets[is_flagged].sum() / max(1, is_flagged.sum())
    print(
        f"| {source} | {targets.sum()} of {len(targets)} | {precision:.2f} | {is_flagged[targets].mean():.2f} "
        f"| {is_flagged[~targets].mean():.3f} | {average_precision_score(targets, scores):.2f} "
        f"| {average_precision_score(targets, yamnet_scores):.2f} |"
    )


def print_sources(scores: Scores, yamnet_scores: Scores, classes: np.ndarray) -> None:
    """Print the metrics of each source. For a source without labelled clips, the targets are YAMNet's tags."""
    print("\n| Source | Positives | Precision | Recall | False positive rate | Average precision | YAMNet's |")
    print("|---" * 7 + "|")
    for source, labels in LABELS_BY_SOURCE.items():
        reference = yamnet_scores[labels.yamnet_tag]
        targets = np.isin(classes, labels.positive) if labels.positive else reference >= TAG_THRESHOLD
        mask = ~np.isin(classes, labels.ignored)
        print_source_row(source, scores[source][mask], reference[mask], targets[mask])


def print_speech(taggers: list[Tagger], clips: dict[Path, str], places: Path) -> None:
    """Mix a random excerpt of speech into each window of `check` at equal power, and tag the nature windows alone."""
    speeches = [
        read_mono(places / "unlabelled" / row["file"])
        for row in read_rows(places / "unlabelled/sources.csv")
        if row["source"] == UNSEEN_SPEECH_SOURCE
    ]
    rng = np.random.default_rng(0)
    scores = []
    targets = []
    for path in (path for path, name in clips.items() if name.startswith("check/")):
        samples, sample_rate = read_mono(path)
        length = WINDOW_S * sample_rate
        for window in samples[: len(samples) // length * length].reshape(-1, length):
            speech = soxr.resample(*speeches[rng.integers(len(speeches))], sample_rate)
            excerpt = np.resize(speech[rng.integers(max(1, len(speech) - length)) :], length)
            mixture = window + excerpt * (window.std() / excerpt.std())
            for signal in [mixture, window] if clips[path] in NATURE_CLASSES else [mixture]:
                results = [tagger.tag_samples(signal, sample_rate) for tagger in taggers]
                scores.append([result.scores[:, 0].max() for result in results])  # The first tag of both is speech.
                targets.append(signal is mixture)
    print_source_row("speech", *np.transpose(scores), targets := np.array(targets))
    for tagger, is_flagged in zip(taggers, np.transpose(scores) >= TAG_THRESHOLD):
        print(
            f"\n{tagger.name}: `{tagger.tags[0]}` in {is_flagged[targets].sum()} of {targets.sum()} mixed windows, "
            f"and in {is_flagged[~targets].sum()} of {(~targets).sum()} unmixed nature windows"
        )


def main(places_directory: str, esc10_directory: str, model: str = "builtin") -> None:
    clips = list_clips(Path(places_directory), Path(esc10_directory))
    classes = np.array(list(clips.values()))
    taggers = [load_model_tagger(model), load_tagger("yamnet")]
    scores, yamnet_scores = score_clips(taggers, list(clips))
    print_top1_accuracy(yamnet_scores, classes)
    print_class_precisions(scores, yamnet_scores, classes)
    print_sources(scores, yamnet_scores, classes)
    print_speech(taggers, clips, Path(places_directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
