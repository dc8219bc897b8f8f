"""Runs `recipes/builtin --smoke-test` on a synthetic corpus, and predicts with the resulting model."""

import sys
import tomllib
import zipfile
from pathlib import Path
from statistics import fmean

import numpy as np
import small_yamnet
import soundfile
from helpers import ROOT, run_cli, run_process, write_rows

from asctool.device import open_session
from asctool.exporting.quantization import is_quantized
from asctool.files.model import read_model

RECIPE_DIRECTORY = ROOT / "recipes/builtin"
TAGS_BY_SCENE = tomllib.loads((RECIPE_DIRECTORY / "tags.toml").read_text())
SOURCE_DEFINITIONS = tomllib.loads((RECIPE_DIRECTORY / "sources.toml").read_text())
TAGS_BY_SOURCE = {source: definition["yamnet"] for source, definition in SOURCE_DEFINITIONS.items()}
RESTRICTED_LICENCES = (
    "CC BY-NC 3.0",
    "CC0, CC BY-NC",
    "http://creativecommons.org/licenses/by-nc/3.0/",
    "research or study only, not commercial",
    "Creative Commons",
    "Creative Commons (Freesound; variant not stated)",
    "",
)
CENTER_HZ_BY_SCENE = dict(zip(TAGS_BY_SCENE, np.geomspace(150, 6000, len(TAGS_BY_SCENE))))
SAMPLE_RATE = 16000
TAG_COUNT = 521
# These match each component pattern in names.toml. The patterns label the first as `car` and the second as `office`.
COMPONENT_CLIPS = {
    "sounds/engine_working_internal_1": "car",
    "sounds/keyboard": "office",
    **dict.fromkeys(["sounds/highway", "sounds/fan", "sounds/kitchen", "sounds/clock", "speech/voice"], "other"),
}
# The small YAMNet has only three outputs, so the recipe runs with a random output layer of YAMNet's size.
LAUNCHER = f"""
import dataclasses, runpy
import numpy as np
from asctool.features.views.embeddings import yamnet_weights

def parse_with_all_tags(content, parse_yamnet=yamnet_weights.parse_yamnet):
    yamnet = parse_yamnet(content)
    weights = np.random.default_rng(0).standard_normal((len(yamnet.tag_weights), {TAG_COUNT}), np.float32)
    return dataclasses.replace(yamnet, tag_weights=weights, tag_bias=np.full({TAG_COUNT}, -10, np.float32))

yamnet_weights.parse_yamnet = parse_with_all_tags
runpy.run_path({str(RECIPE_DIRECTORY)!r}, run_name="__main__")
"""


def write_clip(path, label, duration_s, rng):
    """Write noise with a spectral peak near the scene's center frequency or, for `other`, a pulsed tone."""
    times = np.arange(duration_s * SAMPLE_RATE) / SAMPLE_RATE
    samples = rng.normal(size=len(times))
    if label == "other":
        samples = 1e-3 * samples + np.sin(2 * np.pi * rng.uniform(300, 3000) * times) * (times % 0.5 < 0.25)
    else:
        peak_hz = CENTER_HZ_BY_SCENE[label] * rng.uniform(0.95, 1.05)
        octaves = np.log2((np.fft.rfftfreq(len(times), 1 / SAMPLE_RATE) + 1) / peak_hz)
        samples = np.fft.irfft(np.fft.rfft(samples) * (1 + 30 * np.exp(-((octaves / 0.2) ** 2))))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.5 * samples / np.abs(samples).max(), SAMPLE_RATE)


def write_corpus(rng):
    """Write `places/`, with three clips per scene from eight sources, and some clips whose terms are not open."""
    header = "file", "label", "source", "path", "licence"
    rows = [header]
    for index, scene in enumerate(3 * list(TAGS_BY_SCENE)):
        write_clip(f"places/train/{index}.wav", scene, 9, rng)
        rows.append((f"{index}.wav", scene, f"source{index % 8}", f"{index}.wav", "CC0"))
    write_clip("places/train/ride.wav", "train", 9, rng)
    rows.append(("ride.wav", "station", "source0", "metro_cabin.wav", "CC0"))
    write_clip("places/train/restricted.wav", "rain", 9, rng)
    rows.append(("restricted.wav", "rain", "source0", "restricted.wav", "CC BY-NC 4.0"))
    write_rows("places/train/labels.csv", rows)

    write_clip("places/extra/crowd.wav", "cafe", 9, rng)
    write_rows("places/extra/labels.csv", [header, ("crowd.wav", "", "source1", "crowd.wav", "CC BY-SA 3.0")])

    rows = [("file", "source", "path", "licence")]
    for index, (name, label) in enumerate(COMPONENT_CLIPS.items()):
        write_clip(f"places/unlabelled/{name}.wav", label, 5, rng)
        rows.append((f"{name}.wav", f"source{index}", f"{name}.wav", "CC0"))
    # The hash of its name holds this event out of distillation, like the scene `crowd`.
    write_clip("places/unlabelled/sounds/effect.wav", "other", 5, rng)
    rows.append(("sounds/effect.wav", "source0", "effect6.wav", "CC0"))
    # These files do not exist, so the recipe fails if it reads one.
    rows += [("missing.wav", "source0", "missing.wav", licence) for licence in RESTRICTED_LICENCES]
    write_rows("places/unlabelled/sources.csv", rows)


def write_teacher(path):
    """Write the small YAMNet, followed by a ZIP archive of tag names, as in the original file."""
    tags = sorted({tag for tags in (*TAGS_BY_SCENE.values(), *TAGS_BY_SOURCE.values()) for tag in tags})
    tags += [f"tag{index}" for index in range(len(tags), TAG_COUNT)]
    Path(path).write_bytes(small_yamnet.build_tflite_file())
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("yamnet_label_list.txt", "\n".join(tags))


def run_recipe(name):
    """Train a model into the directory `name`, and return the printed metrics."""
    arguments = "places", "yamnet.tflite", "--smoke-test", "-o", name, "--work", f"{name}-work"
    return run_process([sys.executable, "-c", LAUNCHER, *arguments]).json


def test_recipe_trains_model_that_classifies_new_clips_and_ignores_restricted_clips():
    rng = np.random.default_rng(0)
    write_corpus(rng)
    write_teacher("yamnet.tflite")
    metrics = run_recipe("model")
    accuracy = metrics["cross_validation"]["accuracy"]
    assert accuracy >= 0.8  # the chance level is 1/15
    assert metrics["cross_validation"]["accuracy_with_original_labels"] < accuracy  # they differ in the metro ride
    assert [path.name for path in Path("model-work").iterdir()] == ["smoke-test"]
    model = read_model(Path("model/open-places.npz"))
    assert model.settings.uncertainty.min_confidence == metrics["min_confidence"]
    assert model.settings.feature_config.stretch_s == model.settings.window_s
    assert model.settings.outputs[1].labels == tuple(TAGS_BY_SOURCE)
    assert is_quantized(model.graph)
    for frame_count in 250, 50:
        features = rng.normal(size=(3, 1, frame_count, 42)).astype(np.float32)
        tags, embedding = open_session(model.graph).run(["tags", "embedding"], {"features": features})
        assert (tags.shape, embedding.shape) == ((3, len(TAGS_BY_SOURCE)), (3, 1298))

    for duration_s in 5, 1:  # the graph has separate heads for each window length
        for label in *TAGS_BY_SCENE, "other":
            write_clip(f"test{duration_s}/{label}.wav", label, duration_s, rng)
        result = run_cli("predict", f"test{duration_s}", "-m", "model/open-places.npz")
        predicted_labels = {Path(row["file"]).stem: row["label"] for row in result.rows}
        assert fmean(predicted_labels[scene] == scene for scene in TAGS_BY_SCENE) >= 0.8, predicted_labels
        assert predicted_labels["other"] == "other"

    write_clip("places/train/restricted.wav", "other", 9, rng)
    run_recipe("retrained")
    retrained_model = read_model(Path("retrained/open-places.npz"))
    assert (retrained_model.graph, retrained_model.settings) == (model.graph, model.settings)
    assert Path("retrained/student.npz").read_bytes() == Path("model/student.npz").read_bytes()
