"""The rule that decides whether fingerprints can be compared with a model's."""

import numpy as np
import pytest

from asctool.features.feature_config import FeatureConfig
from asctool.files.model import Model, ModelSettings
from asctool.inference.seen import can_compare_fingerprints


@pytest.mark.parametrize(
    ("seen_by", "origin", "config", "has_seconds", "end_s", "expected"),
    [
        ("stretch", "audio", {"stretch_s": 2}, False, 60, True),
        ("stretch", "features", {"stretch_s": 2}, False, 60, False),
        ("part", "audio", {"stretch_s": 2}, True, 60, False),
        ("stretch", "audio", {"stretch_s": 2, "channel": 1}, True, 60, False),
        ("stretch", "audio", {"stretch_s": 10}, True, 2.9, True),
        ("stretch", "audio", {"stretch_s": 10}, True, 3, False),
        ("stretch", "audio", {"stretch_s": 1}, True, 1, False),
        ("second", "audio", {"stretch_s": 10, "channel": 1}, True, 60, True),
        ("second", "audio", {"stretch_s": 10}, False, 60, False),
    ],
)
def test_can_compare_fingerprints(seen_by, origin, config, has_seconds, end_s, expected):
    settings = ModelSettings(("a", "b"), 1.0, FeatureConfig(stretch_s=2), seen_by=seen_by)
    arguments = origin, FeatureConfig(**config), has_seconds, end_s
    assert can_compare_fingerprints(Model(settings, b"", np.array([1])), *arguments) == expected
    assert not can_compare_fingerprints(Model(settings, b"", None), *arguments)
