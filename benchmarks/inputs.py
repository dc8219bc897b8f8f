"""Synthetic inputs for the benchmarks.

Each `make_*` function returns a path in `$WORK` (default `work/benchmarks`), and creates it only if it does not exist.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import cache, partial
from itertools import batched, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import soundfile
import soxr

import asctool
from asctool.features.feature_config import FeatureConfig, StretchFeatures
from asctool.features.frontend import FRONTENDS
from asctool.features.synthetic import SCENES, SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.store.index import write_index
from asctool.files.store.shards import IndexEntry, ShardWriter
from asctool.files.tables.schema import build_prediction_table
from asctool.files.tables.writer import write_batches
from asctool.postprocessing.probabilities import compute_softmax

WORK_DIRECTORY = Path(os.environ.get("WORK", "work/benchmarks")).absolute()
CLASSES = [f"scene_{index:02}" for index in range(15)]
_SCENE_NAMES = list(SCENES)
_DISTINCT_CLIP_COUNT = 20
_ROWS_PER_BATCH = 100_000


def _create_cached(name: str, write: Callable[[Path], object]) -> Path:
    """Return the path of `name`. If it does not exist, call `write` with a temporary path, and rename that."""
    path = WORK_DIRECTORY / name
    if not path.exists():
        WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = WORK_DIRECTORY / f"unfinished-{name}"
        write(temporary_path)
        temporary_path.rename(path)
    return path


@cache
def synthesize_audio(seed: int, duration_s: float, sample_rate: int) -> np.ndarray:
    """Return a synthetic scene with a noise floor, (samples, 2). `seed` also selects the scene."""
    samples = synthesize_scene(_SCENE_NAMES[seed % len(SCENES)], duration_s, seed)
    samples = soxr.resample(samples, SYNTHETIC_SAMPLE_RATE, sample_rate)
    return (samples + np.random.default_rng(seed).normal(0, 0.003, samples.shape)).astype(np.float32)


def _write_audio(path: Path, samples: np.ndarray, sample_rate: int, subtype: str | None) -> None:
    codec = {".m4a": "aac", ".opus": "libopus"}.get(path.suffix)
    if codec is None:
        with soundfile.SoundFile(path, "w", sample_rate, 2, subtype) as file:
            for start in range(0, len(samples), sample_rate):
                file.write(samples[start : start + sample_rate])
        return
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, sample_rate)
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), "fltp", "stereo")
        frame.rate = sample_rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


def make_clips(
    count: int, duration_s: float = 10, sample_rate: int = 44100, extension: str = "wav", subtype: str | None = None
) -> Path:
    """Make a directory of `count` stereo clips. The first 20 are distinct, and the others are hard links to them."""

    def write_clips(directory: Path) -> None:
        directory.mkdir()
        paths = [directory / f"{_SCENE_NAMES[index % len(SCENES)]}{index:05}.{extension}" for index in range(count)]
        for index, path in enumerate(paths):
            if index < _DISTINCT_CLIP_COUNT:
                _write_audio(path, synthesize_audio(index, duration_s, sample_rate), sample_rate, subtype)
            else:
                os.link(paths[index % _DISTINCT_CLIP_COUNT], path)

    return _create_cached(f"{count}x{duration_s}s-{sample_rate}-{subtype}-{extension}", write_clips)


def make_recording(hours: int, extension: str = "wav") -> Path:
    """Make a mono file at 48 kHz, the format of an AudioMoth. The scene changes every 5 minutes."""

    def write_recording(path: Path) -> None:
        with soundfile.SoundFile(path, "w", 48000, 1, format="RF64" if extension == "wav" else None) as file:
            for block_index in range(hours * 360):
                file.write(synthesize_audio(block_index // 30 % 5, 10, 48000)[:, 0])

    return _create_cached(f"{hours}h.{extension}", write_recording)


def make_store(clip_count: int) -> Path:
    """Make a store with the features of `make_clips(clip_count)`."""
    return _create_cached(f"store{clip_count}", lambda path: asctool.extract(make_clips(clip_count), path))


def make_large_store(clip_count: int, class_count: int) -> Path:
    """Make a store of distinct clips of 2 s. Each log-mel is uniform noise plus a small offset per class and band."""

    def write_store(directory: Path) -> None:
        directory.mkdir()
        rng = np.random.default_rng(0)
        class_spectra = rng.normal(-40, 1, (class_count, 128)).astype(np.float32)
        power = np.ones(200, np.float32)
        entries = []
        for clip_indices in batched(range(clip_count), 500, strict=False):
            with ShardWriter(directory, clip_indices[0] + 1) as shard:
                shard_entries = []
                for index in clip_indices:
                    logmel = class_spectra[index % class_count] + 20 * rng.random((1, 87, 128), np.float32)
                    stretch = StretchFeatures(0, 2, index + 1, power, {("mono", "static"): logmel})
                    shard_entries += shard.add(IndexEntry(f"class{index % class_count:03}/{index:06}.wav"), stretch)
            entries += shard.attach_shard_size(shard_entries)
        write_index(directory, FeatureConfig(FRONTENDS["papers"], stretch_s=2), "audio", entries)

    return _create_cached(f"store{clip_count}x{class_count}", write_store)


def make_model(recipe: str) -> Path:
    """Make a model of 15 classes. It is trained for only one epoch, because its weights do not affect its speed."""

    def train_model(path: Path) -> None:
        names = sorted(os.listdir(make_clips(20)))
        lines = (f"{name},{CLASSES[index % 15]}\n" for index, name in enumerate(names))
        labels_path = WORK_DIRECTORY / "labels.csv"
        labels_path.write_text("file,label\n" + "".join(lines))
        asctool.train(make_store(20), path, labels=labels_path, recipe=recipe, epochs=1)

    return _create_cached(f"model-{recipe}", train_model)


def make_table(file_count: int, rows_per_file: int, table_format: str = "parquet") -> Path:
    """Make a table with the columns of `predict`. It has clip rows if `rows_per_file` is 1, otherwise window rows."""
    row_count = file_count * rows_per_file
    constants = {"level": "clip", "status": "ok", "model": "mono+default@seed0"}
    if rows_per_file > 1:
        constants |= {"level": "window", "variant": "static", "pool": "mean"}

    def iter_batches() -> Iterator[pa.Table]:
        rng = np.random.default_rng(0)
        for start_row in range(0, row_count, _ROWS_PER_BATCH):
            rows = np.arange(start_row, min(start_row + _ROWS_PER_BATCH, row_count))
            file_indices, window_indices = np.divmod(rows, rows_per_file)
            probabilities = rng.dirichlet(np.full(15, 0.3), len(rows))
            probabilities[np.arange(len(rows)), file_indices % 15] += 0.3
            probabilities /= 1.3
            yield pa.table(
                {
                    "file": [f"data/audio/{index:07}.wav" for index in file_indices],
                    "start_s": window_indices * 1.0,
                    "end_s": window_indices + 1.0,
                    "label": pa.array(CLASSES).take(probabilities.argmax(axis=1)),
                    "confidence": probabilities.max(axis=1),
                    **{name: pa.repeat(value, len(rows)) for name, value in constants.items()},
                    "seen": pa.repeat(False, len(rows)),
                    "level_db": rng.normal(-40, 5, len(rows)),
                    **{f"p_{name}": values for name, values in zip(CLASSES, probabilities.T)},
                }
            )

    def write_table(path: Path) -> None:
        with path.open("wb") as file:
            write_batches(iter_batches(), file, table_format, {})

    return _create_cached(f"{file_count}x{rows_per_file}.{table_format}", write_table)


def make_member_table(file_count: int, member_index: int) -> Path:
    """Make the clip table of an ensemble member. Like real members, they share a part of their errors."""

    def write_table(path: Path) -> None:
        shape = file_count, len(CLASSES)
        logits = np.random.default_rng(0).normal(size=shape) + np.random.default_rng(1 + member_index).normal(
            size=shape
        )
        logits[np.arange(file_count), np.arange(file_count) % len(CLASSES)] += 3.5
        columns = {
            "file": [f"data/audio/{index:07}.wav" for index in range(file_count)],
            "level": pa.repeat("clip", file_count),
            "model": pa.repeat(f"member{member_index}", file_count),
        }
        with path.open("wb") as file:
            write_batches([build_prediction_table(columns, CLASSES, compute_softmax(logits))], file, "parquet", {})

    return _create_cached(f"member{member_index}-{file_count}.parquet", write_table)


def make_labels(file_count: int) -> Path:
    """Make a label file, with four folds and recording IDs, for the files of `make_table`."""
    lines = (
        f"data/audio/{index:07}.wav,{CLASSES[index % 15]},{index // 150 % 4 + 1},r{index // 150}-{index % 15}\n"
        for index in range(file_count)
    )
    return _create_cached(
        f"labels{file_count}.csv", lambda path: path.write_text("file,label,fold,recording\n" + "".join(lines))
    )


def _make_survey_recording(scene_index: int) -> Path:
    """Make a mono recording of 10 minutes."""

    def write_recording(path: Path) -> None:
        soundfile.write(path, np.tile(synthesize_audio(scene_index, 60, 48000)[:, 0], 10), 48000)

    return _create_cached(f"ten-minutes-{scene_index}.wav", write_recording)


def _iter_survey_files(site_count: int) -> Iterator[tuple[str, datetime, int]]:
    """Yield the name, the start time and the scene index of each file of a survey.

    The sites start 1 s apart, because simultaneous files with the same audio would be omitted as copies.
    """
    for site_index, file_index in product(range(site_count), range(7 * 144)):
        start_time = datetime(2024, 5, 6) + timedelta(minutes=10 * file_index, seconds=site_index)
        scene_index = (site_index + file_index // 20) % len(SCENES)
        yield f"site{site_index}/{start_time:%Y%m%d/%Y%m%d_%H%M%S}.wav", start_time, scene_index


def make_survey_audio(site_count: int) -> Path:
    """Make a directory with one week of 10-minute files per site. They are hard links to one recording per scene."""

    def link_files(directory: Path) -> None:
        for name, _, scene_index in _iter_survey_files(site_count):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(_make_survey_recording(scene_index), directory / name)

    return _create_cached(f"survey{site_count}", link_files)


def _subdivide_windows(windows: pa.Table, factor: int) -> pa.Table:
    """Replace each of `windows` by `factor` shorter ones, which share its 125 ms levels and repeat its other values."""
    table = windows.take(np.repeat(np.arange(len(windows)), factor))
    edges_s = np.linspace(windows["start_s"], windows["end_s"], factor + 1, axis=1)
    levels = [" ".join(part) for cell in windows["la_levels"] for part in np.split(np.array(str(cell).split()), factor)]
    columns = {"start_s": edges_s[:, :-1].ravel(), "end_s": edges_s[:, 1:].ravel(), "la_levels": levels}
    return pa.table(dict(zip(table.column_names, table.columns)) | columns)


def make_survey_table(site_count: int, factor: int = 1) -> Path:
    """Make the windows of `make_survey_audio(site_count)`, each of which is divided into `factor` shorter ones."""

    def read_windows(scene_index: int) -> pa.Table:
        predict = partial(asctool.predict, _make_survey_recording(scene_index), windows=True)
        path = _create_cached(f"ten-minutes-{scene_index}.parquet", lambda path: pq.write_table(predict(), path))
        return _subdivide_windows(pq.read_table(path), factor).combine_chunks()

    def iter_batches() -> Iterator[pa.Table]:
        window_tables = list(map(read_windows, range(len(SCENES))))
        directory_name = make_survey_audio(site_count).name
        for name, start_time, scene_index in _iter_survey_files(site_count):
            table = window_tables[scene_index]
            times = np.datetime64(start_time, "ms") + (1000 * table["start_s"].to_numpy()).astype("timedelta64[ms]")
            table = table.set_column(0, "file", pa.repeat(f"{directory_name}/{name}", len(table)))
            yield table.append_column("start_time", pc.replace_substring(pa.array(times).cast(pa.string()), " ", "T"))

    def write_table(path: Path) -> None:
        with path.open("wb") as file:
            write_batches(map(pa.concat_tables, batched(iter_batches(), 100, strict=False)), file, "parquet", {})

    return _create_cached(f"survey{site_count}x{factor}.parquet", write_table)


def make_dcase_files() -> Path:
    """Make a directory with `labels/`, in the layout and size of TUT Acoustic Scenes 2017, and `predictions/`."""

    def write_files(directory: Path) -> None:
        setup_directory = directory / "labels/evaluation_setup"
        setup_directory.mkdir(parents=True)
        (directory / "predictions").mkdir()
        clips = [(f"audio/a{index // 26:03}_{index % 26 * 10}.wav", index // 26) for index in range(4680)]
        lines = {file: f"{file}\t{CLASSES[recording % 15]}" for file, recording in clips}
        (directory / "labels/meta.txt").write_text(
            "".join(f"{lines[file]}\ta{recording:03}\n" for file, recording in clips)
        )
        for fold in range(1, 5):
            test_files = [file for file, recording in clips if recording % 4 + 1 == fold]
            for split, files in ("evaluate", test_files), ("train", sorted(lines.keys() - set(test_files))):
                (setup_directory / f"fold{fold}_{split}.txt").write_text("".join(f"{lines[file]}\n" for file in files))
            predictions = (lines[file] if row % 5 else f"{file}\t{CLASSES[0]}" for row, file in enumerate(test_files))
            (directory / f"predictions/fold{fold}.txt").write_text("\n".join(predictions) + "\n")

    return _create_cached("dcase-files", write_files)


def make_store_with_release(data_directory: Path, executable: str) -> Path:
    """Make a store of `data_directory` with the `executable` of an older release, so that both releases can read it."""
    frontend_path = data_directory / "frontend.json"
    options = ["--precomputed", "--frontend", frontend_path] if frontend_path.exists() else []
    return _create_cached(
        f"store-{data_directory.name}",
        lambda path: subprocess.run([executable, "extract", data_directory, *options, "-o", path], check=True),
    )
