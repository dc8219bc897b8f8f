"""Outputs of release 0.2.0 (format 2) open, resume and can be extended, and new outputs keep their values.

`format2/` contains the output of each of `COMMANDS`, written by that release from the audio of `write_audio`. It must
never be regenerated. The commands whose output is named `interrupted-*` were stopped before they finished.
"""

import csv
import json
import os
import random
import shutil
import sqlite3
import wave
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import run_cli

FIXTURE_DIRECTORY = Path(__file__).parent / "format2"
RECORDED_DIRECTORY = "/tmp/format2"  # the working directory in the fixtures' absolute paths
SAMPLE_RATE = 44100
AUDIO_MTIME_NS = 1_700_000_000 * 10**9
LONG_RECORDING = "card/20240501_063000.wav"
NOISE_RECORDING = "noise/noise.wav"

EXTRACT = "extract clips --frontend frontend.json"
AUGMENT = "augment small-store --mwfd 3 --speed 1.1 --noise noise --snr 10"
EVALUATE = "evaluate folds.csv --labels labels.csv --against ensemble.parquet --by device"

# Output path: (command without the output option, options that conflict with the output's receipt).
COMMANDS = {
    "store": (EXTRACT, "--channel 1"),
    "small-store": ("extract pair --frontend frontend.json", "--view ms"),
    "embeddings": ("extract pair --embedding places-research", "--view mono"),
    "store-parts": (f"{EXTRACT} --shard 1/2", "--stretch 2"),
    "augmented": (AUGMENT, "--seed 1"),
    "model": ("train store --labels labels.csv --recipe instant", "--set shrinkage=0.5"),
    "fold-models": ("train store --labels labels.csv --recipe instant --cv", "--keep-leaks"),
    "student": ("train store --labels labels.csv --recipe student.toml --teacher model", "--teacher fold-models"),
    "clips.csv": ("predict clips -m model", "--top-k 2"),
    "builtin.parquet": ("predict clips -m places-research", "--top-k 2"),
    "windows.parquet": ("predict card -m model --windows", "--timezone UTC"),
    "timeline.csv": ("predict card --timeline -m places-research", "--smooth 3"),
    "table-parts": ("predict clips -m model --shard 1/2", "--min-confidence 0.9"),
    "folds.csv": ("predict store -m fold-models --held-out", "--top-k 2"),
    "survey.csv": ("aggregate windows.parquet --every 1min --timezone UTC", "--calibration 94"),
    "ensemble.parquet": ("ensemble folds.csv folds.csv --labels labels.csv --method select", "--in-sample"),
    "weighted.csv": ("predict clips -m model --weights weights.json", "--channel 1"),
    "errors.csv": (EVALUATE, "--allow-seen"),
    "model.onnx": ("export model", "--int8"),
    "confusion.png": ("plot folds.csv --labels labels.csv --figure confusion", "--partial"),
    "interrupted-store": (EXTRACT, "--channel 1"),
    "interrupted-augmented": (AUGMENT, "--layout stack"),
    "interrupted-model": ("train store --labels labels.csv --recipe networks.toml", "--epochs 3"),
    "interrupted-windows.csv": ("predict card -m model --windows", "--channel 1"),
    "interrupted-timeline.parquet": ("predict card --timeline -m places-research", "--smooth 3"),
}
FINISHED_OUTPUTS = [output for output in COMMANDS if not output.startswith("interrupted-")]

# These depend on how arrays are distributed over shards, or on the last bit of a float.
UNCOMPARED_COLUMNS = {"shard", "shard_bytes", "key", "offset", "power_key", "power_offset", "checksum", "la_counts"}
# Outputs of release 0.2.0 lack these columns and keys, or have no values in them.
ADDED_NAMES = {
    "networks",
    "calibration_db",
    "channel",
    "clipped",
    "clipped_key",
    "downmix",
    "sources",
    "timezone",
    "acoustic_key",
    "acoustic_offset",
    "acoustic_length",
    "mixed_in_acoustic",
    "seen_acoustic",
    "caveats",
    "audio_ids",
    "audio_id",
    "metadata",
}


def drop_added_names(value):
    """Return `value` without the keys and list items in `ADDED_NAMES`, at any depth, and without format numbers."""
    if isinstance(value, dict):
        return {
            key: drop_added_names(item)
            for key, item in value.items()
            if key not in ADDED_NAMES and not (key == "format" and isinstance(item, int))
        }
    if isinstance(value, list | tuple):
        return [drop_added_names(item) for item in value if not (isinstance(item, str) and item in ADDED_NAMES)]
    return value


def write_audio(path, seed, tap_count, duration_s=1):
    """Write noise through a moving average of `tap_count` samples. Integer arithmetic keeps the bytes portable."""
    noise = np.frombuffer(random.Random(seed).randbytes(SAMPLE_RATE + tap_count - 1), np.int8).astype(np.int64)
    one_second = np.convolve(noise, np.ones(tap_count, np.int64), "valid")
    samples = np.outer(8 + (seed + np.arange(duration_s)) % 7, one_second)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    os.utime(path, ns=(AUDIO_MTIME_NS, AUDIO_MTIME_NS))


def write_inputs(command):
    for seed, tap_count in enumerate([1, 2, 1, 3, 5, 2, 4, 4, 6, 5, 3, 6]):
        write_audio(f"clips/{seed:02}.wav", seed, tap_count)
    write_audio("pair/00.wav", 18, 1)
    write_audio("pair/01.wav", 19, 2)
    write_audio(NOISE_RECORDING, 20, 8)
    if "card" in command.split():
        write_audio(LONG_RECORDING, 21, 2, duration_s=130)  # two chunks, split at 120 s


def build_arguments(output):
    command = COMMANDS[output][0]
    return [*command.split(), "--errors" if command == EVALUATE else "-o", output]


def restore_fixtures(output):
    """Copy the fixtures to the working directory, and write the inputs of `output`."""
    command = COMMANDS[output][0]
    shutil.copytree(FIXTURE_DIRECTORY, ".", dirs_exist_ok=True)
    write_inputs(command)
    for path in Path().rglob("receipt.json"):
        path.write_text(relocate_paths(path.read_text()))
    if command == AUGMENT:
        run_cli(*build_arguments("small-store"))  # updates the audio paths in the index


def relocate_paths(text):
    return text.replace(f'"{RECORDED_DIRECTORY}/', json.dumps(f"{Path.cwd()}/")[:-1])


def remove_output(output):
    if Path(output).is_dir():
        shutil.rmtree(output)
    else:
        Path(output).unlink(missing_ok=True)
        shutil.rmtree(Path(".asctool", output))


def corrupt_audio(path):
    """Change samples that the content digest does not cover, so that only decoding the file again detects it."""
    with open(path, "r+b") as file:
        file.seek(17_000)
        file.write(b"\x7f" * 6000)
    os.utime(path, ns=(AUDIO_MTIME_NS, AUDIO_MTIME_NS))


def list_files(output):
    """Return the files of `output`, including its receipts and journals."""
    paths = [Path(output), *Path(output).rglob("*"), *Path(".asctool", output).glob("*")]
    return sorted(path for path in paths if path.is_file() and not path.name.endswith(("lock", "-journal")))


def read_schemas(output):
    """Return everything about `output` that must be exactly equal on every platform, by file."""
    schemas = {}
    for path in list_files(output):
        if path.name == "receipt.json":
            receipt = json.loads(path.read_text())
            schemas[path] = {key: value if key != "digests" else None for key, value in receipt.items()}
        elif path.name == "manifest.json":
            schemas[path] = json.loads(path.read_text())
        elif path.suffix == ".sqlite":
            schemas[path] = read_journal_schema(path)
        elif path.suffix == ".parquet":
            schema = pq.read_schema(path)
            metadata = json.loads(relocate_paths(schema.metadata[b"asctool"].decode()))
            schemas[path] = schema.names, dict(zip(schema.names, schema.types)), metadata
        elif path.suffix == ".csv":
            schemas[path] = path.read_text().splitlines()[0].split(",")
        elif path.match("*seed?.npz"):
            with np.load(path) as model:
                recipe = json.loads(model["training"].item())["recipe"]
                schemas[path] = sorted(model.files), json.loads(model["settings"].item()), recipe
        elif path.match("shard-*.json"):
            record = json.loads(path.read_text())
            schemas[path] = sorted(record), sorted(record["entries"][0])
    return drop_added_names(schemas)


def read_journal_schema(path):
    with closing(sqlite3.connect(path)) as database:
        columns = database.execute(
            "SELECT c.name, c.type, c.dflt_value, c.pk FROM pragma_table_info('pieces') c"
        ).fetchall()
        rows = database.execute("SELECT file, number, last, digest, payload FROM pieces ORDER BY 1, 2")
        is_store = (path.parent.parent / "index.parquet").exists()
        return {name: rest for name, *rest in columns}, [
            (*row, is_store and sorted(json.loads(data)[0])) for *row, data in rows
        ]


def read_results(output):
    """Return the rows of the tables in `output`, with a store's features, and a model's predictions."""
    results = {}
    for path in list_files(output):
        if path.suffix == ".csv":
            results[path] = list(csv.DictReader(path.read_text().splitlines()))
        elif path.suffix == ".parquet":
            results[path] = pq.read_table(path).to_pylist()
        if path.name == "index.parquet":
            for row in results[path]:
                with np.load(path.with_name(row["shard"])) as shard:
                    row |= {"features": shard[row["key"]], "power": shard[row["power_key"]]}
                row["path"] = Path(row["path"]).name
                row["a_levels"] = np.frombuffer(bytes.fromhex(row["a_levels"] or ""), ">i2") / 100
        elif path.name == "manifest.json":
            results[path] = run_cli("predict", "store", "-m", output, "--windows").rows
    return drop_added_names(results)


def assert_close(actual, expected, key=None):
    """Compare nested values. Numbers have a tolerance, because the fixtures come from another processor."""
    tolerance = 0.11 if str(key).startswith(("a_levels", "la_", "la10", "la90", "lamax")) else 1e-3
    if isinstance(expected, dict):
        assert list(actual) == list(expected), key
        for name in expected.keys() - UNCOMPARED_COLUMNS:
            assert_close(actual[name], expected[name], name)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), key
        for actual_item, expected_item in zip(actual, expected):
            assert_close(actual_item, expected_item, key)
    elif isinstance(expected, float | np.ndarray):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=1e-4, err_msg=key)
    elif isinstance(expected, str) and actual != expected:  # numbers in a text table
        assert_close(np.array(actual.split(), float), np.array(expected.split(), float), key)
    else:
        assert actual == expected, key


def assert_equals_fresh_run(output, *options):
    schemas, results = read_schemas(output), read_results(output)
    remove_output(output)
    write_inputs(COMMANDS[output][0])
    run_cli(*build_arguments(output), *options)
    assert schemas == read_schemas(output)
    assert_close(results, read_results(output))


def get_array_mtimes(output):
    return {path: path.stat().st_mtime_ns for path in list_files(output) if path.suffix == ".npz"}


@pytest.mark.parametrize("output", FINISHED_OUTPUTS)
def test_finished_output_equals_fresh_run(output):
    restore_fixtures(output)
    assert_equals_fresh_run(output)


@pytest.mark.parametrize("output", FINISHED_OUTPUTS)
def test_rerun_reuses_finished_output(output):
    restore_fixtures(output)
    results, mtimes = read_results(output), get_array_mtimes(output)
    for path in set(Path().glob("*/*.wav")) - {Path(NOISE_RECORDING)}:
        corrupt_audio(path)
    run_cli(*build_arguments(output))
    assert_close(read_results(output), results)
    assert get_array_mtimes(output) == mtimes


def test_embedding_builtin_selects_the_network_of_the_existing_store():
    restore_fixtures("embeddings")
    write_audio("pair/02.wav", 22, 2)
    run_cli("extract", "pair", "--embedding", "builtin", "-o", "embeddings")
    description = run_cli("info", "embeddings", "--json").json
    assert (description["clips"], description["views"]) == (3, ["embedding:builtin"])
    assert "non-commercial" in description["notice"]


@pytest.mark.parametrize("output", COMMANDS)
def test_changed_option_is_rejected(output):
    restore_fixtures(output)
    contents = {path: path.read_bytes() for path in list_files(output)}
    result = run_cli(*build_arguments(output), *COMMANDS[output][1].split(), exit_code=1)
    assert "--force" in result.stderr
    assert {path: path.read_bytes() for path in list_files(output)} == contents


@pytest.mark.parametrize(
    ("output", "finished_audio"),
    [
        ("interrupted-store", "clips/00.wav"),
        ("interrupted-augmented", "pair/00.wav"),
        ("interrupted-windows.csv", LONG_RECORDING),
        ("interrupted-timeline.parquet", LONG_RECORDING),
    ],
)
def test_interrupted_output_resumes_after_finished_chunks(output, finished_audio):
    restore_fixtures(output)
    mtimes = get_array_mtimes(output)
    corrupt_audio(finished_audio)
    run_cli(*build_arguments(output))
    assert mtimes.items() <= get_array_mtimes(output).items()
    assert_equals_fresh_run(output)


def test_interrupted_training_resumes_from_checkpoints():
    """A sentinel loss in each checkpoint's first epoch shows that the epoch is not repeated."""
    output, sentinel_loss = "interrupted-model", 99.0
    restore_fixtures(output)
    checkpoint_paths = list(Path(output).glob(".asctool/*.checkpoint.npz"))
    for path in checkpoint_paths:
        with np.load(path) as checkpoint:
            arrays = dict(checkpoint)
        (first_epoch,) = json.loads(arrays["history"].item())
        np.savez(path, **arrays | {"history": json.dumps([first_epoch | {"loss": sentinel_loss}])})
    run_cli(*build_arguments(output))

    history_path = Path(output, "seed0.history.csv")
    schemas, results = read_schemas(output), read_results(output)
    resumed_losses = [float(row["loss"]) for row in results[history_path] if row["epoch"] == "1"]
    assert resumed_losses == [sentinel_loss] * len(checkpoint_paths) == [sentinel_loss] * 5
    remove_output(output)
    run_cli(*build_arguments(output))
    expected = read_results(output)
    for row in expected[history_path]:
        if row["epoch"] == "1":
            row["loss"] = str(sentinel_loss)
    assert schemas == read_schemas(output)
    assert_close(results, expected)


@pytest.mark.parametrize(
    "output", ["store", "embeddings", "clips.csv", "builtin.parquet", "windows.parquet", "timeline.csv"]
)
def test_new_audio_is_added(output):
    restore_fixtures(output)
    directory = build_arguments(output)[1]
    corrupt_audio(min(Path(directory).iterdir()))
    write_audio(f"{directory}/20240502_063000.wav", 30, 3)
    run_cli(*build_arguments(output))
    (rows,) = read_results(output).values()
    assert rows[-1]["file"] == f"{directory}/20240502_063000.wav"
    assert_equals_fresh_run(output)


def test_new_seed_is_added():
    restore_fixtures("fold-models")
    mtimes = get_array_mtimes("fold-models")
    run_cli(*build_arguments("fold-models"), "--seeds", 2)
    assert mtimes.items() < get_array_mtimes("fold-models").items()
    assert_equals_fresh_run("fold-models", "--seeds", 2)


def test_job_arrays_are_completed():
    restore_fixtures("store-parts")
    run_cli(*EXTRACT.split(), "--shard", "2/2", "-o", "store-parts")
    run_cli("predict", "clips", "-m", "model", "--shard", "2/2", "-o", "table-parts")
    expected = {row["file"]: float(row["p_low"]) for row in read_results("clips.csv")[Path("clips.csv")]}
    for rows in run_cli("predict", "store-parts", "-m", "model").rows, run_cli("aggregate", "table-parts").rows:
        assert {row["file"]: float(row["p_low"]) for row in rows} == pytest.approx(expected, abs=1e-3)


def test_evaluate_json_has_same_keys_and_values():
    restore_fixtures("errors.csv")
    actual, expected = run_cli(*EVALUATE.split(), "--json").json, json.loads(Path("evaluate.json").read_text())
    for scores in actual, expected:
        scores.pop("against", None)  # in release 0.2.0, a copy of `comparisons[0]`
    for comparison in actual["comparisons"]:
        del comparison["by"]  # added after release 0.2.0
    for scores, expected_scores in zip([actual, *actual["comparisons"]], [expected, *expected["comparisons"]]):
        assert scores["caveats"] == expected_scores.pop("caveats") | {"training": []}
    assert_close(drop_added_names(actual), expected)
