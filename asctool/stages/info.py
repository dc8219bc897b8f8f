"""The `info` stage: describe a store, a model, a table or a data set with JSON-serializable values."""

import os
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from asctool.arrow_utils import get_column_or_nulls
from asctool.datasets.inspection import describe_labels, inspect_dataset
from asctool.datasets.labels.discovery import is_prediction_table
from asctool.datasets.labels.reader import LabelOptions
from asctool.errors import AsctoolError
from asctool.execution.table_scan import scan_table
from asctool.files.model import find_model_files, is_model, read_model
from asctool.files.sources import AUDIO_EXTENSIONS, PathLike, is_audio
from asctool.files.store.index import is_store, open_store
from asctool.files.tables.raw_reader import RawTableReader
from asctool.files.tables.reader import TableReader


def describe_path(path: PathLike, label_options: LabelOptions, jobs: int | None = None) -> dict[str, Any]:
    """Return the object that `asctool info --json` prints for `path`."""
    if is_store(path):
        return _describe_store(path)
    if is_model(path):
        return _describe_models(path)
    if Path(path).is_dir() or Path(path).suffix[1:].lower() in AUDIO_EXTENSIONS or is_audio(path):
        return inspect_dataset(Path(path), label_options, jobs)
    # Predictions in Raven's format can serve as labels, and are described as labels.
    if not Path(path).is_file() or (
        label_options == LabelOptions()
        and is_prediction_table(reader := RawTableReader(path, quiet=True))
        and not reader.is_annotation
    ):
        return _describe_prediction_table(path)
    return describe_labels(replace(label_options, paths=(os.fspath(path), *label_options.paths)).read())


def _describe_store(path: PathLike) -> dict[str, Any]:
    store = open_store(path)
    stretch_counts = Counter((entry.view, entry.variant, entry.channels, entry.bands) for entry in store.entries)
    return {
        "kind": "store",
        "format": store.format,
        "clips": len(store.files),
        "hours": sum(entries[0].end_s - entries[0].start_s for entries in store.group_by_stretch()) / 3600,
        "bytes": sum((store.path / shard).stat().st_size for shard in {entry.shard for entry in store.entries}),
        **asdict(store.feature_config),
        "notice": "\n".join(store.feature_config.notices) or None,
        "arrays": [
            {"view": view, "variant": variant, "channels": channels, "bands": bands, "stretches": count}
            for (view, variant, channels, bands), count in stretch_counts.items()
        ],
    }


def _describe_models(path: PathLike) -> dict[str, Any]:
    """Return one row per model file at `path`, and the settings that the models share, read from the last one."""
    rows = []
    for file in find_model_files(path):
        model = read_model(file)
        settings = model.settings
        rows.append(
            {
                "file": file.name,
                "member": settings.member,
                "fold": settings.fold,
                "seed": settings.seed,
                "clips": model.training.get("clips"),
                "epochs": max((row["epoch"] for row in model.training.get("history", [])), default=None),
                "bytes": file.stat().st_size,
            }
        )
    return {
        "kind": "model",
        **{key: getattr(settings, key) for key in ("format", "recipe", "classes", "window_s", "pool")},
        "notice": "\n".join(settings.notices) or None,
        **(asdict(settings.uncertainty) if settings.uncertainty else {}),
        **asdict(settings.feature_config),
        "networks": [asdict(network) for network in (*settings.feature_config.networks, *settings.networks)],
        "models": rows,
    }


def _describe_prediction_table(path: PathLike) -> dict[str, Any]:
    reader = TableReader(path, allow_matches=True)
    counts = {name: Counter[Any]() for name in ("file", "level", "status", "fold", "model", "variant", "seen", "label")}
    row_count = 0
    for batch in scan_table(reader, lambda batch: batch):
        row_count += len(batch)
        for name, counter in counts.items():
            value_counts = pc.value_counts(get_column_or_nulls(batch, name).drop_null())
            counter.update(dict(zip(value_counts.field(0).to_pylist(), value_counts.field(1).to_pylist())))
    if not row_count:
        raise AsctoolError(f"{reader.name}: has no rows; check the step that created it")
    clip_count = len(counts.pop("file"))
    return {
        "kind": "table",
        "rows": row_count,
        "clips": clip_count,
        "classes": reader.classes or sorted(counts["label"]),
        **{name: {str(key): counter[key] for key in sorted(counter)} for name, counter in counts.items() if counter},
    }
