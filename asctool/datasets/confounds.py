"""Detection of classes that can be predicted from a clip's duration or format, regardless of its content."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

from asctool.arrays import IntArray
from asctool.errors import format_truncated_list

_MIN_PURITY = 0.8
_MAX_CLASS_FRACTION = 0.7  # a larger class dominates nearly every category, even without a confound
_MIN_RECORDING_COUNT = 3


def quantize_to_third_octave(value: float | None) -> int | None:
    """Return the index of the third octave that contains a duration or a bandwidth, or None for 0 or None."""
    return round(3 * math.log2(value)) if value else None


def find_confounded_classes(categories: Sequence[Hashable], labels: IntArray, recordings: IntArray) -> list[int]:
    """Return the classes whose clips are mostly in categories that contain few clips of other classes.

    The arguments have one element per clip. A recording counts once per category and class. The category None is
    unknown, and predicts no class.
    """
    items = set(zip(categories, labels.tolist(), recordings.tolist()))
    class_sizes = Counter(label for _, label, _ in items)
    category_sizes = Counter(category for category, _, _ in items)
    predictable_counts = Counter[int]()
    for (category, label), count in Counter((category, label) for category, label, _ in items).items():
        if category is not None and count > 1 and count >= _MIN_PURITY * category_sizes[category]:
            predictable_counts[label] += count
    return [
        label
        for label, size in sorted(class_sizes.items())
        if _MIN_RECORDING_COUNT <= size <= _MAX_CLASS_FRACTION * len(items)
        and predictable_counts[label] >= _MIN_PURITY * size
    ]


def describe_confounds(
    files: Sequence[str],
    durations_s: Sequence[float],
    sample_rates: Sequence[float | None],
    labels: IntArray,
    recordings: IntArray,
    classes: list[str],
) -> list[str]:
    """Return one message for each of duration, sample rate and file type that alone predicts a class.

    `labels` contains indices into `classes`. All other arguments also have one element per clip.
    """
    categories_by_property: dict[str, Sequence[Hashable]] = {
        "Length": [quantize_to_third_octave(duration_s) for duration_s in durations_s],
        "The sample rate": sample_rates,
        "The file type": [Path(file).suffix.lower() for file in files],
    }
    return [
        f"{name} alone predicts {format_truncated_list([classes[label] for label in confounded_labels], 6)}"
        for name, categories in categories_by_property.items()
        if (confounded_labels := find_confounded_classes(categories, labels, recordings))
    ]
