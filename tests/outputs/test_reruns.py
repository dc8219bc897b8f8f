"""A rerun adds to its output and recomputes changed files, but never loses results."""

import csv
import os
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import xxhash
from helpers import ROOT, load_store_features, run_cli, run_expecting_error, write_rows, write_scene

from asctool.errors import InvalidInputError
from asctool.files.model import read_model
from asctool.files.store.index import open_store
from asctool.outputs.locking import OutputFile, lock_output_directory


@pytest.fixture(params=["predict", "extract"])
def run_stage(request, model):
    """A function that runs `predict` or `extract`, and returns its standard error and the files in its output."""

    def run_with_output(*arguments, code=0):
        flags = ["-m", model, "-o", "out.parquet"] if request.param == "predict" else ["-o", "out"]
        errors = run_cli(request.param, *arguments, *flags, exit_code=code).stderr
        table = pq.read_table("out.parquet" if request.param == "predict" else "out/index.parquet")
        return errors, table["file"].to_pylist()

    return run_with_output


def write_card(directory, scene, count=2):
    for index in range(count):
        write_scene(f"{directory}/ZOOM{index}.wav", scene, 1, index)


def test_results_of_missing_files_are_retained_until_pruned(run_stage):
    write_card("A", "bus")
    write_card("B", "park")
    all_files = run_stage("A", "B")[1]
    Path("B").rename("away")
    Path("B").mkdir()
    errors, files = run_stage("A", "B")
    assert files == all_files
    assert "2 files that cannot be found (B/ZOOM0.wav, B/ZOOM1.wav); --prune drops them" in errors
    assert run_stage("A", "B", "--prune")[1] == all_files[:2]


def test_prune_retains_existing_files_that_are_not_inputs(run_stage):
    write_card("B", "park", 1)
    write_card("A", "bus", 1)
    run_stage("B")
    assert run_stage("A")[1] == run_stage("A", "--prune")[1] == ["A/ZOOM0.wav", "B/ZOOM0.wav"]


@pytest.mark.parametrize("count", [1, 2])
def test_second_card_at_same_mount_point_is_rejected(run_stage, count):
    write_card("card", "bus", count)
    previous_files = run_stage("card")[1]
    Path("card").rename("first")
    write_card("card", "park", count)
    errors, files = run_stage("card", code=1)
    assert ("possibly from another memory card" in errors, files) == (True, previous_files)
    assert "recomputing" in run_stage("card", "--prune")[0]


def test_second_card_is_detected_despite_equal_sizes_and_mtimes(run_stage):
    write_card("card", "bus")
    run_stage("card")
    stats = {path: path.stat() for path in Path("card").iterdir()}
    write_card("card", "park")
    for path, stat in stats.items():
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "possibly from another memory card" in run_stage("card", code=1)[0]


def write_noise(path, sample_count, seed=0, subtype=None):
    """Write noise at 8 kHz. With the same `seed`, a longer file starts with the samples of a shorter one."""
    Path(path).parent.mkdir(exist_ok=True)
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, sample_count), 8000, subtype)


def read_output(column):
    path = "out.parquet" if Path("out.parquet").exists() else "out/index.parquet"
    return pq.read_table(path)[column].to_pylist()


def test_audio_id_is_the_hash_of_the_file_in_every_chunk_and_stage(model):
    write_noise("in/long.wav", 8000 * 125, subtype="DOUBLE")
    Path("in/long.wav").rename("in/long.w64")  # Only a small file named .wav is never split into chunks.
    expected = {"x" + xxhash.xxh3_64_hexdigest(Path("in/long.w64").read_bytes())}
    run_cli("extract", "in", "--like", model, "-o", "store")
    assert {entry.audio_id for entry in open_store("store").entries} == expected
    for arguments in ["in", "--windows"], ["store"]:
        assert {row["audio_id"] for row in run_cli("predict", *arguments, "-m", model).rows} == expected
    stream = write_scene("a.wav").read_bytes()
    assert not run_cli("predict", "-", "-m", model, stdin=stream).rows[0]["audio_id"]
    assert "audio_id" not in run_cli("predict", "a.wav", "-m", model, "--format", "table").stdout


def test_partly_overwritten_card_is_rejected(run_stage):
    write_card("card", "bus", 3)
    run_stage("card")
    audio_ids = read_output("audio_id")
    write_scene("card/ZOOM0.wav", "park", 2)
    assert "other audio at the paths of 1 file (card/ZOOM0.wav)" in run_stage("card", code=1)[0]
    assert read_output("audio_id") == audio_ids


@pytest.mark.parametrize("size", [0, 20, 44])
def test_file_without_audio_keeps_its_results(run_stage, size):
    write_card("card", "bus")
    files = run_stage("card")[1]
    content = Path("card/ZOOM0.wav").read_bytes()
    Path("card/ZOOM0.wav").write_bytes(content[:size])
    for options in [], ["--prune"]:
        errors, actual_files = run_stage("card", *options, code=3)
        assert (errors.count("card/ZOOM0.wav"), actual_files) == (1, files)
    Path("card/ZOOM0.wav").write_bytes(content)
    assert "recomputing" not in run_stage("card")[0]


def test_file_that_failed_is_added_once_it_is_readable(run_stage):
    write_card("card", "bus")
    Path("card/ZOOM0.wav").write_text("not audio")
    assert run_stage("card", code=3)[1] == ["card/ZOOM1.wav"]
    write_card("card", "bus")
    assert run_stage("card")[1] == ["card/ZOOM0.wav", "card/ZOOM1.wav"]


@pytest.mark.parametrize("name", ["card/a.wav", "card/a.flac", "card/a.aiff"])
def test_growing_recording_is_recomputed(run_stage, name):
    write_noise(name, 4096 * 2)  # A whole number of FLAC frames.
    run_stage("card")
    write_noise(name, 12_000)
    assert "recomputing 1 file" in run_stage("card")[0]
    assert max(read_output("end_s")) == 1.5


def test_longer_recording_does_not_replace_digital_silence(run_stage):
    soundfile.write("a.wav", np.zeros(8000), 8000)
    run_stage("a.wav")
    soundfile.write("a.wav", np.zeros(9000), 8000)
    assert "other audio" in run_stage("a.wav", code=1)[0]


def test_grown_recording_keeps_its_results_if_it_cannot_be_recomputed(run_stage, monkeypatch):
    def fail_to_read(*_):
        raise InvalidInputError("is damaged")

    write_noise("A/a.wav", 8000)
    write_noise("B/b.wav", 8000, seed=1)
    run_stage("A", "B")
    write_noise("A/a.wav", 12_000)
    monkeypatch.setattr("asctool.execution.file_task.read_stretches", fail_to_read)
    assert "1 changed file could not be read completely (A/a.wav)" in run_stage("A", "B", code=1)[0]
    shutil.rmtree("A")
    assert (run_stage("B")[1], read_output("end_s")) == (["A/a.wav", "B/b.wav"], [1, 1])


def test_files_that_differ_between_the_sampled_blocks_are_distinguished(model):
    for seed, directory in enumerate("AB"):
        samples = np.zeros(400_000)
        samples[40_000:80_000] = np.random.default_rng(seed).normal(0, 0.1, 40_000)
        Path(directory).mkdir()
        soundfile.write(f"{directory}/r.wav", samples, 44100)
        os.utime(f"{directory}/r.wav", (0, 0))
    run_cli("predict", "A", "--relative-to", "A", "-m", model, "-o", "out.csv")
    assert "other audio" in run_expecting_error("predict", "B", "--relative-to", "B", "-m", model, "-o", "out.csv")
    shutil.copy("B/r.wav", "A/r.wav")
    assert "other audio" in run_expecting_error("predict", "A", "--relative-to", "A", "-m", model, "-o", "out.csv")


def test_touched_file_is_hashed_once_and_not_recomputed(run_stage, monkeypatch):
    write_card("card", "bus", 1)
    run_stage("card")
    os.utime("card/ZOOM0.wav", (0, 0))
    monkeypatch.delattr("asctool.execution.file_task.read_stretches")
    run_stage("card")
    monkeypatch.delattr("asctool.outputs.resume_policy.compute_audio_id")
    assert run_stage("card")[1] == ["card/ZOOM0.wav"]


def test_icloud_placeholder_is_reported_and_keeps_its_results(run_stage):
    write_card("card", "bus")
    files = run_stage("card")[1]
    Path("card/ZOOM0.wav").rename("card/.ZOOM0.wav.icloud")
    Path("card/.notes.txt.icloud").touch()
    errors, actual_files = run_stage("card", "--prune", code=3)
    assert "card/ZOOM0.wav: skipped: is not downloaded from iCloud Drive" in errors
    assert ("notes" in errors, actual_files) == (False, files)


def test_system_directories_are_ignored(run_stage):
    for directory in "bus", "$RECYCLE.BIN", "System Volume Information":
        write_card(f"drive/{directory}", "bus", 1)
    assert run_stage("drive")[1] == ["drive/bus/ZOOM0.wav"]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_piped_input_may_add_a_column(output):
    run_cli("aggregate", "-", "-o", output, stdin="file,p_a,p_b\nx,1,0\n")
    run_cli("aggregate", "-", "-o", output, stdin="file,audio_id,p_a,p_b\nx,x1,1,0\ny,x2,1,0\n")
    assert "--force" in run_expecting_error("aggregate", "-", "-o", output, stdin="file,p_a,p_b\nx,1,0\ny,1,0\n")


@pytest.mark.parametrize("network", ["own/network.py:Net", "own.network:Net"])
def test_edited_module_that_a_custom_network_imports_is_detected(dataset, store, network, monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("own").mkdir()
    is_file = ".py" in network
    Path("own/network.py").write_text(
        f"from torch import nn\nfrom {'own_layers' if is_file else '.own_layers'} import build_layers\n"
        "def Net(channels, frames, bands, classes):\n    return nn.Sequential(*build_layers(classes))\n"
    )
    Path("own/own_layers.py").write_text(
        f"from torch import nn\ndef build_layers(classes):\n    {'' if is_file else 'from . '}import own_sizes\n"
        "    return nn.Flatten(), nn.LazyLinear(own_sizes.HIDDEN), nn.LazyLinear(classes)\n"
    )
    Path("own/own_sizes.py").write_text("HIDDEN = 2")
    Path("recipe.toml").write_text(f'base = "compact"\nnetwork = "{network}"\nwindow_s = 0.2\nepochs = 1\nsteps = 1\n')
    command = "train", store, "--labels", dataset, "--recipe", "recipe.toml", "-o", "model"
    run_cli(*command)
    run_cli(*command)
    graph_size = len(read_model("model/seed0.npz").graph)
    Path("own/own_sizes.py").write_text("HIDDEN = 16")
    assert "other settings (network_imports)" in run_cli(*command, exit_code=1).stderr
    run_cli(*command, "--force")
    assert len(read_model("model/seed0.npz").graph) > graph_size


def test_files_with_colliding_names_are_neither_replaced_nor_averaged(model):
    for directory, scene in ("A", "bus"), ("B", "park"):
        write_card(directory, scene)
        run_cli("predict", directory, "--relative-to", directory, "-m", model, "--windows", "-o", f"{directory}.csv")
    line = run_expecting_error("predict", "B", "--relative-to", "B", "-m", model, "--windows", "-o", "A.csv")
    assert "2 files with the same name but other audio" in line
    Path("both.csv").write_text(Path("A.csv").read_text() + Path("B.csv").read_text())
    for arguments in ["A.csv", "B.csv"], ["both.csv", "--timeline"], ["both.csv", "--method", "folded"]:
        assert "more than one row for the same time of 2 files" in run_expecting_error("aggregate", *arguments)


def test_moved_project_and_equivalent_input_paths_are_not_recomputed(model):
    write_card("project/in", "bus")
    with chdir("project"):
        run_cli("extract", "in", "-o", "store")
    Path("project").rename("moved")
    with chdir("moved"):
        run_cli("extract", "in", "-o", "store")
    run_cli("extract", "moved/in", "-o", "moved/store")
    assert [(entry.file, entry.shard) for entry in open_store("moved/store").entries] == [
        (f"moved/in/ZOOM{index}.wav", "shard-000001.npz") for index in range(2)
    ]


def test_clip_moved_to_another_class_is_trained_on_once():
    write_card("in/bus", "bus", 3)
    write_card("in/park", "park", 2)
    run_cli("extract", "in", "-o", "store")
    Path("in/bus/ZOOM2.wav").rename("in/park/ZOOM2.wav")
    run_cli("extract", "in", "-o", "store")
    assert (
        "new names: 1 clip (in/bus/ZOOM2.wav)" in run_cli("train", "store", "--recipe", "instant", "-o", "model").stderr
    )
    assert run_cli("info", "model", "--json").json["models"][0]["clips"] == 5


def test_deleted_table_is_recreated_without_previous_results(model):
    write_card("A", "bus", 1)
    run_cli("predict", "A", "-m", model, "-o", "out.csv")
    Path("out.csv").unlink()
    run_cli("predict", write_scene("b.wav"), "-m", model, "-o", "out.csv")
    assert [row["file"] for row in run_cli("aggregate", "out.csv").rows] == ["b.wav"]


def test_stream_input_does_not_overwrite_other_results(model):
    write_card("A", "bus")
    first_windows, second_windows = (
        run_cli("predict", clip, "-m", model, "--windows").stdout for clip in ("A/ZOOM0.wav", "A/ZOOM1.wav")
    )
    run_cli("predict", "A", "-m", model, "-o", "out.csv")
    for _ in range(2):
        run_cli("aggregate", "-", "-o", "clips.csv", stdin=first_windows)
    saved = [Path(name).read_text() for name in ("out.csv", "clips.csv")]
    stream = Path("A/ZOOM0.wav").read_bytes()
    assert "--force" in run_expecting_error("predict", "-", "-m", model, "-o", "out.csv", stdin=stream)
    assert "--force" in run_expecting_error("aggregate", "-", "-o", "clips.csv", stdin=second_windows)
    assert "--force" in run_expecting_error(
        "aggregate", "-", "-o", "clips.csv", stdin=second_windows.replace("ZOOM1", "ZOOM0")
    )
    assert [Path(name).read_text() for name in ("out.csv", "clips.csv")] == saved
    run_cli("aggregate", "-", "-o", "clips.csv", stdin=first_windows + second_windows)
    run_cli("predict", "-", "-m", model, "-o", "out.csv", "--force", stdin=stream)
    assert "no journal" in run_expecting_error("predict", "A", "-m", model, "-o", "out.csv")


def test_rewritten_table_drops_clips_only_with_prune():
    header = ["file", "p_a", "p_b"]
    command = "aggregate", "w.csv", "-o", "out.csv"
    write_rows("w.csv", [header, ["x", 1, 0], ["y", 1, 0]])
    run_cli(*command)
    write_rows("w.csv", [header, ["x", 0, 1], ["z", 1, 0]])
    message = run_expecting_error(*command)
    assert all(text in message for text in ("out.csv: ", "no longer", "(y)", "--prune"))
    run_cli(*command, "--prune")
    assert [(row["file"], row["label"]) for row in run_cli("aggregate", "out.csv").rows] == [("x", "b"), ("z", "a")]


@pytest.mark.parametrize("damage", ["delete", "swap", "overwrite"])
def test_damaged_shard_is_detected_and_recomputed(monkeypatch, damage):
    monkeypatch.setattr("asctool.extraction.store_writer._MAX_SHARD_CHUNK_COUNT", 2)
    write_card("in/b", "bus")
    write_card("in/c", "park")
    run_cli("extract", "in", "-o", "store")
    first_shard, second_shard = sorted(Path("store").glob("*.npz"))
    if damage == "delete":
        second_shard.unlink()
    elif damage == "swap":
        shutil.copy2(first_shard, second_shard)
        assert "shard-000002.npz: does not match its checksum in the index" in run_expecting_error("info", "store")
    else:
        second_shard.write_bytes(second_shard.read_bytes()[:5000] + bytes(100) + second_shard.read_bytes()[5100:])
    write_card("in/a", "office")
    run_cli("extract", "in", "-o", "store")
    run_cli("extract", "in", "-o", "fresh")
    repaired = open_store("store")
    fresh = open_store("fresh")
    for actual, expected in zip(repaired.entries, fresh.entries, strict=True):
        np.testing.assert_array_equal(repaired.shards.read_features(actual), fresh.shards.read_features(expected))


def test_locked_output_rejects_concurrent_runs(dataset, store, model):
    train_command = "train", store, "--labels", dataset, "--recipe", "instant", "-o", "runs"
    with lock_output_directory(Path("runs"), {"command": "train", "recipe": "another"}, False, (), ["seed0"]):
        assert "another run is writing it" in run_expecting_error(*train_command)
        assert "another run is writing it" in run_expecting_error(*train_command, "--force")
    run_cli(*train_command)
    with OutputFile(Path("out.csv"), {"command": "predict"}, False):
        assert "another run is writing it" in run_expecting_error("predict", store, "-m", model, "-o", "out.csv")


def test_changed_noise_invalidates_augmented_store_and_models(dataset, store):
    train_command = "train", "noisy", "--labels", dataset, "--recipe", "instant", "-o", "model"
    augment_command = "augment", store, "--noise", "noise", "--snr", 0, "-o", "noisy"
    write_scene("noise/a.wav", "street", recording_index=300)
    run_cli(*augment_command)
    run_cli(*train_command)
    write_scene("noise/a.wav", "beach", recording_index=301)
    assert "other settings (digests, audio_ids)" in run_expecting_error(*augment_command)
    run_cli(*augment_command, "--force")
    assert "other settings (store)" in run_expecting_error(*train_command)


def test_repeated_output_option_is_rejected():
    assert "--output was passed 2 times" in run_expecting_error(
        "aggregate", "w.csv", "-o", "a.csv", "-o", "b.csv", exit_code=2
    )


def test_format_1_outputs_can_be_extended():
    """`format1/begun` was written by release 0.1.0, from two synthetic clips that are not in the repository."""
    shutil.copytree(ROOT / "tests/format1/begun", ".", dirs_exist_ok=True)
    model = ROOT / "tests/format1/model"
    previous_lines = Path("scenes.csv").read_text().splitlines()
    features = load_store_features("store")
    write_scene("card/new.wav", "office", 1)
    run_cli("predict", "card", "-m", model, "-o", "scenes.csv")
    rows = list(csv.DictReader(Path("scenes.csv").read_text().splitlines()))
    previous_rows = list(csv.DictReader(previous_lines))
    assert [{name: row[name] for name in previous_rows[0]} for row in rows if not row["audio_id"]] == previous_rows
    run_cli("extract", "card", "--like", model, "-o", "store")
    extended_features = load_store_features("store")
    assert (len(extended_features), open_store("store").feature_config.frontend.remove_dc) == (len(features) + 1, False)
    assert all(np.array_equal(extended_features[key], features[key]) for key in features)


def test_overwrite_error_suggests_only_options_of_the_command():
    Path("report.html").write_text("mine")
    table = write_rows("t.csv", [["file", "label"], ["a", "x"]])
    line = run_expecting_error("evaluate", table, "--labels", table, "--report", "report.html")
    assert ("--force" in line, "-o" in line, Path("report.html").read_text()) == (True, False, "mine")
