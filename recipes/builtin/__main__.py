"""Train the built-in model. An interrupted run resumes when repeated. docs/model-card.md describes the method."""

import argparse
import json
import logging
from pathlib import Path

import torch
from corpus import CLASSES, OTHER, Clip, read_corpus
from cross_validation import choose_threshold, cross_validate
from distillation import OUTPUT_COUNT, distill_student
from feature_dataset import build_dataset, fit_features
from graph import SCENE_OUTPUT, TAG_OUTPUT, build_model_graph
from heads import fit_heads
from mixtures import Teacher, prepare_distillation_data, split_clips
from model import SceneClassifier, StudentFeatures
from sizes import SMOKE_TEST_SIZES, Sizes
from sources import SOURCES
from threadpoolctl import threadpool_limits
from thresholds import fit_source_thresholds
from windows import (
    SHORT_WINDOW_S,
    WINDOW_S,
    iter_clip_windows,
    iter_event_windows,
    iter_mixed_windows,
    iter_short_windows,
    iter_signal_windows,
)

from asctool.features.feature_config import FeatureConfig
from asctool.files.model import Model, ModelSettings, OutputSpec, UncertaintyConfig, write_model
from asctool.training.networks.layers import call_with_seed
from asctool.training.networks.pretrained import save_student
from asctool.training.networks.student import FRONTEND, Student

_MIN_BANDWIDTH_HZ = 5000.0  # audio sampled at 11,025 Hz covers 90% of the bands
_CALIBRATION_STRIDE = 20  # every 20th open window determines the quantization ranges


def train_student(teacher: Teacher, clips: list[Clip], sizes: Sizes, work_directory: Path) -> Student:
    """Distil `teacher` into a new student, on mixtures of `clips`."""
    student = call_with_seed(lambda: Student(OUTPUT_COUNT), (0,))
    data = prepare_distillation_data(
        teacher, clips, range(sizes.shard_count), sizes.mixtures_per_shard, work_directory / "mixtures"
    )
    distill_student(
        student,
        teacher.tags,
        data,
        epochs=sizes.distillation_epochs,
        steps_per_epoch=sizes.steps_per_epoch,
        checkpoint_path=work_directory / "distillation.npz",
    )
    return student


def train_model(student: StudentFeatures, clips: list[Clip], sizes: Sizes) -> tuple[bytes, float, dict[str, float]]:
    """Fit the heads on `student`. Return the graph, the confidence threshold and the cross-validated metrics."""
    examples = [
        *iter_clip_windows(clips, sizes.max_augmented_copies),
        *iter_mixed_windows(clips, sizes.mixed_windows_per_scene),
        *iter_event_windows(sizes.event_count),
        *iter_signal_windows(sizes.signal_count),
    ]
    standardizer, dataset = fit_features(student, examples)
    threshold, metrics = choose_threshold(*cross_validate(dataset, clips, sizes.gate_epochs))
    short_heads = fit_heads(build_dataset(student, standardizer, iter_short_windows(examples)), sizes.gate_epochs)
    classifier = SceneClassifier(student, standardizer, short_heads, fit_heads(dataset, sizes.gate_epochs))
    open_logmels = [logmel for window, logmel in examples if window.is_open]
    return build_model_graph(classifier, open_logmels[::_CALIBRATION_STRIDE]), threshold, metrics


def build_settings(min_confidence: float) -> ModelSettings:
    return ModelSettings(
        classes=CLASSES,
        window_s=WINDOW_S,
        short_window_s=SHORT_WINDOW_S,
        # With one window per stretch, a stream and a file give equal rows.
        feature_config=FeatureConfig(FRONTEND, stretch_s=WINDOW_S, tail="overlap"),
        recipe="places",
        seed=0,
        uncertainty=UncertaintyConfig(min_confidence, _MIN_BANDWIDTH_HZ, steady_classes=(OTHER,)),
        outputs=(OutputSpec(SCENE_OUTPUT, CLASSES, "softmax"), OutputSpec(TAG_OUTPUT, SOURCES, "sigmoid")),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python recipes/builtin", description=__doc__)
    parser.add_argument("places", type=Path, help="the directory that contains train/, extra/ and unlabelled/")
    parser.add_argument("yamnet", type=Path, help="YAMNet's TFLite file")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="the directory for open-places.npz and student.npz"
    )
    parser.add_argument(
        "--work", type=Path, default=Path("work/builtin"), help="the directory for 2 GB of mixtures and checkpoints"
    )
    parser.add_argument(
        "--smoke-test",
        action="store_true",
        help="run every step with minimal data and training, in WORK/smoke-test; the model is inaccurate",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_num_threads(1)
    threadpool_limits(1)

    sizes = SMOKE_TEST_SIZES if arguments.smoke_test else Sizes()
    # A full run must not resume from the shards and checkpoints of a smoke test.
    work_directory = arguments.work / "smoke-test" if arguments.smoke_test else arguments.work
    work_directory.mkdir(parents=True, exist_ok=True)
    arguments.output.mkdir(parents=True, exist_ok=True)
    clips = read_corpus(arguments.places, work_directory)
    distillation_clips, held_out_clips = split_clips(clips)
    teacher = Teacher(arguments.yamnet)
    student = train_student(teacher, distillation_clips, sizes, work_directory)
    save_student(student, arguments.output / "student.npz")

    student.transpose_convolutions()
    student_features = StudentFeatures(student, teacher.tags).eval()
    agreements = fit_source_thresholds(student_features, teacher, held_out_clips, sizes.threshold_mixture_count)
    graph, threshold, metrics = train_model(student_features, clips, sizes)
    training = {"cross_validation": metrics, "agreement_with_yamnet": agreements}
    write_model(arguments.output / "open-places.npz", Model(build_settings(threshold), graph, training=training))
    print(json.dumps({"min_confidence": threshold, **training}))


if __name__ == "__main__":
    main()
