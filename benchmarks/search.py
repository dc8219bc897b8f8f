"""Measures the precision and the speed of `asctool search`.

python benchmarks/search.py precision DATASET EMBEDDING
    DATASET has a `labels.csv` with the columns `filename`, `label` and `recording`, as ESC-10 does.
python benchmarks/search.py speed DIRECTORY EMBEDDING [STRETCH_COUNT]
    Writes a temporary store in DIRECTORY. A million stretches need up to 15 GB.
"""

import csv
import io
import logging
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

import asctool
from asctool.features.stretch import hash_array
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene

_RESULT_COUNT = 5
_STRETCH_S = 5
_STRETCHES_PER_FILE = 720
_STRETCHES_PER_SHARD = 2000
_PAIR_COUNT = 3
_READ_SCRIPT = """
import glob, sys
buffer = bytearray(1 << 19)
for path in sorted(glob.glob(sys.argv[1] + "/*.npz")):
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""


def measure_precision(dataset: Path, embedding: str) -> None:
    """Print the fraction of each clip's first results that have its label. Clips of its own recording are ignored."""
    with (dataset / "labels.csv").open() as file:
        clips = {row["filename"]: row for row in csv.DictReader(file)}
    hits: list[bool] = []
    with tempfile.TemporaryDirectory() as store:
        asctool.extract([dataset / name for name in clips], store, embedding=embedding)
        for name, query in clips.items():
            matches = asctool.search(dataset / name, store, limit=50, relative_to=dataset)
            assert matches is not None
            results = (clips[file] for file in matches["file"].to_pylist())
            labels = [clip["label"] for clip in results if clip["recording"] != query["recording"]]
            hits += (labels[rank] == query["label"] for rank in range(_RESULT_COUNT))
    print(f"{embedding}: precision at {_RESULT_COUNT} is {np.mean(hits):.4f} over {len(clips)} queries")


def write_shard(path: Path, vectors: np.ndarray) -> list[int]:
    """Write `vectors` as the arrays `a0`, `a1`, ... of an NPZ file, and return the byte offset of each."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(vectors[:1, None]))
    offsets = []
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for index, vector in enumerate(vectors):
            archive.writestr(f"a{index}.npy", header.getvalue() + vector.tobytes())
            offsets.append(file.tell() - vector.nbytes)
    return offsets


def generate_shards(store: Path, template: pa.Table, stretch_count: int) -> Iterator[pa.Table]:
    """Write shards of random vectors, and yield their index rows. Other values are those of `template`'s only row."""
    rng = np.random.default_rng(0)
    vector_length = template["bands"][0].as_py()
    base_vectors = rng.random((_STRETCHES_PER_SHARD, vector_length), np.float32)
    for start in range(0, stretch_count, _STRETCHES_PER_SHARD):
        vectors = base_vectors[: stretch_count - start] * rng.random(vector_length, np.float32)
        path = store / f"shard-{start // _STRETCHES_PER_SHARD:06}.npz"
        offsets = write_shard(path, vectors)
        file_indices, positions = np.divmod(start + np.arange(len(vectors)), _STRETCHES_PER_FILE)
        checksums = [hash_array(vector) for vector in vectors]
        columns = {
            "file": [f"card/{index:06}.wav" for index in file_indices],
            "path": [f"/archive/card/{index:06}.wav" for index in file_indices],
            "audio_id": [f"x{index:016x}" for index in file_indices],
            "start_s": positions * _STRETCH_S,
            "end_s": (positions + 1) * _STRETCH_S,
            "shard": [path.name] * len(vectors),
            "key": [f"a{index}" for index in range(len(vectors))],
            "offset": offsets,
            "shard_bytes": [path.stat().st_size] * len(vectors),
            "fingerprint": checksums,
            "checksum": checksums,
        }
        rows = template.take(np.zeros(len(vectors), int))
        yield pa.table(dict(zip(rows.column_names, rows.columns)) | columns, template.schema)


@dataclass(frozen=True)
class Usage:
    """The resources that a command used."""

    elapsed_s: float
    cpu_s: float
    peak_memory_mb: float


def measure_usage(command: list[object], uncached_paths: list[Path]) -> Usage:
    """Run `command` once, after evicting `uncached_paths` from the page cache."""
    for path in uncached_paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    meter_command = [sys.executable, "-S", Path(__file__).with_name("meter.py"), *command]
    elapsed_s, peak_memory_mb, cpu_s = map(float, subprocess.check_output(list(map(str, meter_command))).split())
    return Usage(elapsed_s, cpu_s, peak_memory_mb)


def measure_speed(directory: Path, embedding: str, stretch_count: int) -> None:
    """Print the usage of the command, and of a process that only reads the shards, with and without cache eviction."""
    query = directory / "20240501_063000.wav"
    soundfile.write(query, synthesize_scene("park", _STRETCH_S, 0), SYNTHETIC_SAMPLE_RATE)
    template = asctool.extract(query, directory / "template", embedding=embedding)
    template = template.drop_columns([name for name in template.column_names if name.startswith(("power", "acoustic"))])
    store = directory / "store"
    store.mkdir()
    pq.write_table(pa.concat_tables(generate_shards(store, template, stretch_count)), store / "index.parquet")
    print(f"{embedding}: {stretch_count} vectors of {template['bands'][0]} values")
    search_command: list[object] = [sys.executable, "-m", "asctool", "search", query, "--store", store]
    read_command: list[object] = [sys.executable, "-S", "-c", _READ_SCRIPT, store]
    for name, uncached_paths in [("disk", list(store.iterdir()))] + [("no eviction", [])] * _PAIR_COUNT:
        search, read = (measure_usage(command, uncached_paths) for command in (search_command, read_command))
        print(
            f"{name}: search {search.elapsed_s:.1f} s ({search.cpu_s:.1f} s CPU, {search.peak_memory_mb:.0f} MB), "
            f"read {read.elapsed_s:.1f} s ({read.cpu_s:.1f} s CPU), "
            f"ratio {search.elapsed_s / read.elapsed_s:.2f} ({search.cpu_s / read.cpu_s:.2f} CPU)",
            flush=True,
        )


def main() -> None:
    """Run the measurement that the command line names."""
    logging.getLogger("asctool").setLevel(logging.WARNING)
    match sys.argv[1:]:
        case ["precision", dataset, embedding]:
            measure_precision(Path(dataset), embedding)
        case ["speed", parent_directory, embedding, *counts] if len(counts) <= 1:
            with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
                measure_speed(Path(directory), embedding, int(counts[0]) if counts else 1_000_000)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
