"""Validation of labelled segments against the clip durations that a prediction table implies."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asctool.arrow_utils import get_column_or_nulls, to_float_array
from asctool.datasets.labels.label_set import Labels
from asctool.errors import AsctoolError, logger
from asctool.postprocessing.system import System


def clip_labels_to_predictions(system: System, labels: Labels, partial: bool) -> Labels:
    """Apply `Labels.clip_to_durations` with the end of each clip's last row, and reject segments that end later.

    A clip row always ends with its file. Window and segment rows can be missing, so with `partial` a later segment
    end causes only a warning.
    """
    is_labeled = system.clip_index >= 0
    ends_s = to_float_array(get_column_or_nulls(system.table, "end_s", pa.float64()))
    durations_s = np.full(len(labels.clips), np.nan)
    np.fmax.at(durations_s, system.clip_index[is_labeled], ends_s[is_labeled])
    if pc.all(pc.equal(get_column_or_nulls(system.table, "level"), "clip")).as_py():
        labels.validate_segment_ends(durations_s)
    elif overruns := labels.describe_overruns(durations_s, "its predictions"):
        cause = f"{overruns}, so {system.name} is missing part of the labelled time"
        if not partial:
            raise AsctoolError(f"{cause}; use seconds from the start of each file, or pass --partial")
        logger.warning(f"{cause}.")
    labels = labels.clip_to_durations(durations_s)
    if len(unbounded_clips := labels.spans.clip[np.isinf(labels.spans.end_s)]):
        raise AsctoolError(
            f"{labels.origin}: contains segments but labels {labels.clips['file'][int(unbounded_clips[0])]} as a whole "
            f"clip, and {system.name} does not contain its duration; add a start and an end to its label, or "
            "evaluate segments and whole clips separately"
        )
    return labels
