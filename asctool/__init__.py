"""Acoustic scene classification. docs/python.md documents the Python API."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asctool.errors import AsctoolError
    from asctool.stages.aggregate import aggregate
    from asctool.stages.augment import augment
    from asctool.stages.ensemble import ensemble
    from asctool.stages.evaluate import evaluate
    from asctool.stages.export import export
    from asctool.stages.extract import extract
    from asctool.stages.predict import predict, predict_array
    from asctool.stages.report import report
    from asctool.stages.search import search
    from asctool.stages.train import train

# Unless this is set before its import, ONNX Runtime stores a device identifier and sends telemetry to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.2.0"
__all__ = [
    "AsctoolError",
    "aggregate",
    "augment",
    "ensemble",
    "evaluate",
    "export",
    "extract",
    "predict",
    "predict_array",
    "report",
    "search",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import the public object `name` lazily, because some stages import torch."""
    if name not in __all__:
        raise AttributeError(f"module 'asctool' has no attribute {name!r}")
    if name == "AsctoolError":  # An eager import would load `logging` before the CLI installs its SIGINT handler.
        return import_module("asctool.errors").AsctoolError
    return getattr(import_module(f"asctool.stages.{name.partition('_')[0]}"), name)
