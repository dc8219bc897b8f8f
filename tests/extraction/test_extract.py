"""The `extract` stage."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import assert_same_stores, load_store_features, run_cli, run_expecting_error, write_scene
from scipy import ndimage

import asctool
from asctool.features import mel
from asctool.files.store.index import open_store


def test_store_is_byte_identical_for_any_job_count(dataset, store):
    run_cli("extract", dataset, "-o", "serial", "--jobs", 1)
    assert all(path.read_bytes() == (store / path.name).read_bytes() for path in Path("serial").glob("[!.]*"))


def test_views_share_one_spectrogram(monkeypatch):
    calls = []
    original = mel.compute_magnitudes
    monkeypatch.setattr(mel, "compute_magnitudes", lambda *arguments: calls.append(1) or original(*arguments))
    index = asctool.extract(write_scene("a.wav"), "store", views=["mono", "bs:21x1", "bs:21x11"])
    assert (index["view"].to_pylist(), len(calls)) == (["mono", "bs:21x1", "bs:21x11"], 1)


def test_mono_file_is_skipped_for_stereo_view():
    write_scene("in/stereo.wav")
    soundfile.write("in/single.wav", np.ones(9000) / 2, 44100)
    assert (
        "in/single.wav: skipped: is mono" in run_cli("extract", "in", "--view", "ms", "-o", "store", exit_code=3).stderr
    )
    assert open_store("store").files == ["in/stereo.wav"]


def test_extract_reads_precomputed_arrays_and_skips_invalid_ones():
    logmel = np.random.default_rng(0).integers(-80, 0, (100, 40)).astype(np.int8)
    Path("in").mkdir()
    np.savez_compressed("in/a.npz", logmel=logmel, other=[1])
    np.save("in/b.npy", logmel.astype(float))
    np.save("in/transposed.npy", logmel.T)
    np.save("in/pickled.npy", np.array([{}]))
    Path("front.json").write_text(json.dumps({"n_mels": 40, "hop_length": 882}))
    flags = "--precomputed", "--frontend", "front.json", "--view", "mono", "--view", "bs:5x3"
    errors = run_cli("extract", "in", *flags, "-o", "store", exit_code=3).stderr
    assert "transposed.npy: skipped: has shape 1 x 40 x 100" in errors
    assert "pickled.npy: skipped" in errors
    stored = load_store_features("store")
    values = logmel.astype(np.float32)
    np.testing.assert_array_equal(stored["a.npz", "mono", "static", 0][0], values)
    np.testing.assert_array_equal(
        stored["b.npy", "bs:5x3", "static", 0][0], values - ndimage.median_filter(values, (5, 3))
    )


def test_oversized_array_is_rejected_before_allocation():
    with open("huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 128)})
    assert (
        "over the limit of 1 GiB" in run_cli("extract", "huge.npy", "--precomputed", "-o", "store", exit_code=1).stderr
    )


def test_stretch_duration_is_median_clip_or_copied_from_model(model):
    for name, seconds in ("a", 3), ("b", 3), ("c", 10):
        write_scene(f"in/{name}.wav", duration_s=seconds)
    spans = [(row["start_s"], row["end_s"]) for row in asctool.extract("in", "store").to_pylist()]
    assert spans == [(0, 3), (0, 3), (0, 3), (3, 6), (6, 10)]
    assert len(asctool.extract("in/c.wav", "like", like=model)) == 5


def test_rerun_extracts_only_changed_files():
    for index in range(3):
        write_scene(f"in/{index}.wav", recording_index=index)
    run_cli("extract", "in", "-o", "store")
    first_shard_mtime_ns = Path("store/shard-000001.npz").stat().st_mtime_ns
    write_scene("in/1.wav", "bus")
    write_scene("in/3.wav", "beach")
    Path("in/0.wav").unlink()
    run_cli("extract", "in", "-o", "store", "--prune")
    assert Path("store/shard-000001.npz").stat().st_mtime_ns == first_shard_mtime_ns
    assert [entry.shard[-5] for entry in open_store("store").entries] == ["2", "1", "2"]
    Path("store/shard-000001.npz").unlink()
    run_cli("extract", "in", "-o", "store")
    run_cli("extract", "in", "-o", "fresh")
    assert_same_stores("store", "fresh")


def test_existing_output_is_replaced_only_with_force():
    write_scene("in/a.wav")
    write_scene("other/b.wav")
    run_cli("extract", "in", "-o", "store")
    assert "other settings (views)" in run_expecting_error("extract", "in", "--view", "lr", "-o", "store")
    assert "1 file that this command does not include" in run_cli("extract", "other", "-o", "store").stderr
    assert "other: already exists, and is not an unmodified output of `asctool extract`" in run_expecting_error(
        "extract", "in", "-o", "other"
    )
    assert open_store("store").files == ["in/a.wav", "other/b.wav"]
    run_cli("extract", "in", "--view", "lr", "-o", "store", "--force")
    run_cli("extract", "in", "-o", "other", "--force")
    assert open_store("store").feature_config.views == ("lr",)
    assert Path("other/b.wav").exists()


def test_partitions_are_read_as_one_store(dataset, store):
    run_cli("extract", dataset, "-o", "parts", "--shard", "1/2")
    assert "parts: contains 1 finished part of 2" in run_expecting_error("info", "parts")
    run_cli("extract", dataset, "-o", "parts", "--shard", "2/2")
    assert_same_stores("parts", store)


def test_store_is_readable_after_being_moved(store):
    assert_same_stores(shutil.copytree(store, "elsewhere"), store)


@pytest.mark.parametrize(
    ("flags", "cause", "code"),
    [
        (["--view", "bs:0x1"], "--view 'bs:0x1' is unknown", 2),
        (["--frontend", "nope"], "no such file or name", 2),
        (["--frontend", "front.json"], "unknown setting 'n_mel'", 1),
        (["--jobs", "0"], "--jobs must be at least 1", 2),
        (["--shard", "3/2"], "is not I/N", 2),
    ],
)
def test_extract_rejects_invalid_options(flags, cause, code):
    Path("front.json").write_text('{"n_mel": 40}')
    assert cause in run_expecting_error("extract", write_scene("a.wav"), *flags, "-o", "store", exit_code=code)
    assert not Path("store").exists()
