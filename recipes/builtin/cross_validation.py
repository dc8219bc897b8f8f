"""Cross-validation by source. Sources share recordings, so duplicates of a test clip are excluded from training."""

from collections import Counter

import numpy as np
from corpus import CLASSES, MIN_SCENE_DURATION_S, OTHER, SCENES, Clip
from feature_dataset import FeatureDataset
from heads import fit_heads
from scipy import fft
from windows import compute_clip_logmel

from asctool.arrays import FloatArray, IntArray
from asctool.training.networks.student import FRONTEND

_FOLD_COUNT = 8
_FFT_FRAMES = 12288  # twice the frame count of the longest clip
_DUPLICATE_CORRELATION_THRESHOLD = 0.2


def _assign_folds(clips: list[Clip]) -> IntArray:
    """Return each clip's fold index. Each source, largest first, goes to the fold with the fewest clips of `train`."""
    train_counts = Counter(clip.source for clip in clips if clip.subset == "train")
    fold_sizes = np.zeros(_FOLD_COUNT)
    fold_by_source = {}
    for source in sorted({clip.source for clip in clips}, key=lambda source: (-train_counts[source], source)):
        fold_by_source[source] = int(fold_sizes.argmin())
        fold_sizes[fold_by_source[source]] += max(train_counts[source], 1)
    return np.array([fold_by_source[clip.source] for clip in clips])


def _find_duplicates(clips: list[Clip]) -> list[tuple[int, int]]:
    """Return the index pairs of scene `clips` that contain the same audio at some time lag."""
    clip_indices = [
        index
        for index, clip in enumerate(clips)
        if clip.label in SCENES or (clip.label is None and clip.duration_s > MIN_SCENE_DURATION_S)
    ]
    spectra = np.stack([_compute_fingerprint_spectrum(clips[index]) for index in clip_indices])
    frame_counts = np.array([clips[index].duration_s * FRONTEND.frame_rate for index in clip_indices])
    pairs = []
    for row, clip_index in enumerate(clip_indices):
        peaks = fft.irfft((spectra[:row] * spectra[row].conj()).mean(1)).max(1)
        correlations = peaks / np.minimum(frame_counts[:row], frame_counts[row]).clip(min=500)
        matching_rows = np.flatnonzero(correlations > _DUPLICATE_CORRELATION_THRESHOLD)
        pairs += [(clip_indices[matching_row], clip_index) for matching_row in matching_rows]
    return pairs


def _compute_fingerprint_spectrum(clip: Clip) -> FloatArray:
    """Return the FFT over time of the signs of the frame-to-frame differences in eight bands of `clip`."""
    differences = np.diff(compute_clip_logmel(clip)[0, :, 6:38:4], axis=0).T
    return fft.rfft(np.sign(differences), _FFT_FRAMES)  # with signs, a few loud events cannot dominate the correlation


def cross_validate(dataset: FeatureDataset, clips: list[Clip], gate_epochs: int) -> tuple[list[Clip], FloatArray]:
    """Return the labelled `clips`, and their class probabilities from heads that were fitted on other sources."""
    fold_indices = _assign_folds(clips)
    duplicate_pairs = _find_duplicates(clips)
    windows = dataset.windows
    probability_sums = np.zeros((len(clips), len(CLASSES)))
    for fold_index in range(_FOLD_COUNT):
        test_clips = set(np.flatnonzero(fold_indices == fold_index))
        test_rows = [
            row
            for row, window in enumerate(windows)
            if window.origin == "original" and window.clip_indices[0] in test_clips
        ]
        excluded_clips = test_clips.union(*(pair for pair in duplicate_pairs if test_clips.intersection(pair)))
        train_mask = np.array([excluded_clips.isdisjoint(window.clip_indices) for window in windows])
        heads = fit_heads(dataset, gate_epochs, train_mask)
        probabilities = heads(dataset.features[test_rows]).detach().exp().numpy()
        np.add.at(probability_sums, [windows[row].clip_indices[0] for row in test_rows], probabilities)
    labelled_sums = probability_sums[[clip.label is not None for clip in clips]]
    return [clip for clip in clips if clip.label], labelled_sums / labelled_sums.sum(1, keepdims=True)


def choose_threshold(clips: list[Clip], probabilities: FloatArray) -> tuple[float, dict[str, float]]:
    """Return the median scene confidence of the open clips of `train`, and the metrics on all clips of `train`.

    `clips` and `probabilities` are the result of `cross_validate`. A clip that is predicted as `other` has a scene
    confidence of 0. The metrics' keys are stored in the model file.
    """
    labels = np.array([CLASSES.index(clip.label) for clip in clips])
    is_train = np.array([clip.subset == "train" for clip in clips])
    is_open = np.array([clip.is_open for clip in clips])
    scene_probabilities = probabilities[:, : len(SCENES)]
    is_correct = scene_probabilities.argmax(1) == labels
    is_original_label = np.array(SCENES)[scene_probabilities.argmax(1)] == [str(clip.original_label) for clip in clips]
    confidence = np.where(probabilities.argmax(1) < len(SCENES), scene_probabilities.max(1), 0)
    threshold = min(round(float(np.median(confidence[is_train & is_open])), 2), 0.99)  # 1 would reject every clip
    is_accepted = confidence >= threshold
    likelihoods = scene_probabilities[is_train, labels[is_train]] / scene_probabilities[is_train].sum(1)
    metrics = {
        "accuracy": is_correct[is_train].mean(),
        "accuracy_with_original_labels": is_original_label[is_train].mean(),
        "macro_accuracy": np.mean([is_correct[is_train & (labels == label)].mean() for label in range(len(SCENES))]),
        "log_loss": -np.log(likelihoods).mean(),
        "called_other": (confidence[is_train] == 0).mean(),
        "ok": is_accepted[is_train].mean(),
        "right_when_ok": is_correct[is_train & is_accepted].mean(),
        "other_ok_with_a_scene": is_accepted[labels == CLASSES.index(OTHER)].mean(),
    }
    return threshold, {name: round(float(value), 3) for name, value in metrics.items()}
