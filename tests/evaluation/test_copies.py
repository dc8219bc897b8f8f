"""Re-encoded, louder and trimmed copies are one recording for `train` and `info`, and are `seen`."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows, write_scene

import asctool
from asctool.features.fingerprint_index import FingerprintIndex
from asctool.files.model import read_model
from asctool.files.store.index import open_store

SAMPLE_RATE = 16000
CLIP_COUNT = 8
ACOUSTIC_COLUMNS = ["acoustic_key", "acoustic_offset", "acoustic_length"]


def generate_noise(seed, duration_s=2):
    return np.random.default_rng(seed).normal(size=round(duration_s * SAMPLE_RATE)) / 10


def write_audio(path, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, SAMPLE_RATE)


def predict_seen_values(*arguments, **options):
    return asctool.predict(*arguments, **options)["seen"].to_pylist()


def copy_without_acoustic_fingerprints(source, destination, row_count):
    """Copy a store, as if an earlier release had extracted its first `row_count` entries."""
    index = pq.read_table(shutil.copytree(source, destination) / "index.parquet")
    rows = index.to_pylist()
    rows[:row_count] = [row | dict.fromkeys(ACOUSTIC_COLUMNS) for row in rows[:row_count]]
    pq.write_table(pa.Table.from_pylist(rows, index.schema), destination / "index.parquet")
    return destination


@pytest.fixture(scope="module")
def directory(build_shared_directory):
    """Clips with arbitrary classes, a trimmed copy and an MP3 copy of each, and a model of the originals."""

    def build(directory):
        for index in range(CLIP_COUNT):
            samples = generate_noise(index)
            stem = f"{'ab'[index % 2]}/{'klmnopqr'[index]}"
            write_audio(directory / f"originals/{stem}.wav", samples)
            write_audio(directory / f"trimmed/{stem}.wav", samples[1611:])
            write_audio(directory / f"both/{stem}.wav", samples)
            write_audio(directory / f"both/{stem}x.mp3", 1.5 * samples)
        for name in "originals", "trimmed", "both":
            asctool.extract(directory / name, directory / f"{name}-store")
        asctool.train(directory / "originals-store", directory / "model", recipe="instant", jobs=1)

    return build_shared_directory("copies", build)


def test_folds_keep_copies_together(directory):
    messages = run_cli(
        "train", directory / "both-store", "--folds", 2, "--recipe", "instant", "--jobs", 1, "-o", "folds"
    ).stderr
    assert "merges 16 recordings into 8" in messages
    table = asctool.predict(directory / "both-store", "folds", held_out=True)
    assert table["fold"].to_pylist()[::2] == table["fold"].to_pylist()[1::2]
    (scores,) = asctool.evaluate(table, directory / "both").to_pylist()
    assert scores["recordings"] == CLIP_COUNT
    assert not any(scores["caveats"].values())


def test_train_drops_copies_of_predefined_test_clips(directory):
    paths = sorted(directory.glob("both/*/*"))
    is_test = [path.suffix == ".mp3" and path.stem in ("kx", "lx") for path in paths]
    rows = [[path, path.parent.name, "test" if value else "train"] for path, value in zip(paths, is_test)]
    options = (
        "--labels",
        write_rows("labels.csv", [["file", "label", "fold"], *rows]),
        "--cv",
        "--recipe",
        "instant",
        "--jobs",
        1,
    )
    assert "dropped 2 training clips" in run_cli("train", directory / "both-store", *options, "-o", "model").stderr
    table = asctool.predict(directory / "both-store", "model", held_out=True)
    assert not any(asctool.evaluate(table, "labels.csv")["caveats"][0].as_py().values())
    run_cli("train", directory / "both-store", *options, "--keep-leaks", "-o", "leaky")
    assert predict_seen_values(directory / "both-store", "leaky", held_out=True) == [True, True]


def test_many_overlapping_cuts_get_short_recording_name_and_can_be_scored():
    rows = [["file", "label", "fold"]]
    for recording, cut in np.ndindex(3, 12):
        if recording == 0 or cut == 0:
            rows.append([f"{'lkjihgfedcba'[cut]}{'xyz'[recording]}.wav", "aab"[recording], "train"])
            write_audio(f"in/{rows[-1][0]}", generate_noise(recording, 5)[3001 * cut :][: 2 * SAMPLE_RATE])
    rows[1][2] = rows[2][2] = "test"
    asctool.extract("in", "store")
    asctool.train("store", "model", labels=write_rows("labels.csv", rows), cv=True, recipe="instant", jobs=1)
    table = asctool.predict("store", "model", held_out=True)
    assert {name.count(" = ") for name in table["recording"].to_pylist()} == {10}
    grouped_rows = [[*row, row[0][1]] for row in rows[1:]]
    for labels in "labels.csv", write_rows("grouped.csv", [[*rows[0], "recording"], *grouped_rows]):
        assert asctool.evaluate(table, labels)["caveats"][0]["leaked"].as_py() == 0


def test_copies_are_seen_in_audio_stores_and_arrays(directory):
    model = directory / "model"
    for name in "trimmed", "trimmed-store", "both":
        assert set(predict_seen_values(directory / name, model)) == {True}
    assert asctool.predict_array(generate_noise(0)[777:] / 3, SAMPLE_RATE, model)["seen"].to_pylist() == [True]
    assert asctool.predict_array(generate_noise(99), SAMPLE_RATE, model)["seen"].to_pylist() == [False]


def test_seen_is_null_if_copy_could_not_be_recognized(directory):
    store = copy_without_acoustic_fingerprints(directory / "trimmed-store", Path("store"), 3)
    assert predict_seen_values(store, directory / "model") == [None] * 3 + [True] * 5
    assert asctool.predict_array(generate_noise(0)[100:8000], SAMPLE_RATE, directory / "model")["seen"].null_count


def test_partly_fingerprinted_store_trains_with_caveat(directory):
    store = copy_without_acoustic_fingerprints(directory / "originals-store", Path("store"), 3)
    messages = run_cli("train", store, "--recipe", "instant", "--jobs", 1, "-o", "model").stderr
    assert "no acoustic fingerprints for 3 clips" in messages
    assert set(predict_seen_values(store, "model")) == {True}
    table = asctool.predict(directory / "trimmed", "model")
    assert table["seen"].to_pylist() == [False] * 3 + [True] * 5
    assert table["caveats"][0].as_py() == ["The store was not checked for re-encoded or trimmed copies"]


def test_minimal_store_with_copied_metadata_makes_seen_null(directory):
    index_path = shutil.copytree(directory / "originals-store", Path("minimal")) / "index.parquet"
    pq.write_table(pq.read_table(index_path).select(["file", "shard", "key"]), index_path)
    asctool.train("minimal", "model", recipe="instant", jobs=1)
    table = asctool.predict(directory / "originals", "model")
    assert asctool.evaluate(table, directory / "originals")["caveats"][0]["seen_unknown"].as_py() == CLIP_COUNT
    assert set(predict_seen_values("minimal", "model")) == {True}
    assert set(predict_seen_values("minimal", directory / "model")) == {None}


def test_fingerprints_are_read_by_key_from_rewritten_shard(directory):
    (shard,) = shutil.copytree(directory / "trimmed-store", Path("store")).glob("*.npz")
    with np.load(shard) as arrays:
        arrays = dict(arrays)
    np.savez_compressed(shard, **arrays)
    assert set(predict_seen_values("store", directory / "model")) == {True}


def test_model_stores_only_index_words_of_its_audio(directory):
    store = open_store(directory / "originals-store")
    words = FingerprintIndex.from_fingerprints(list(map(store.shards.read_acoustic_fingerprint, store.entries))).words
    assert sorted(read_model(directory / "model/seed0.npz").seen_acoustic) == sorted(words)


def test_predict_computes_no_acoustic_fingerprint_for_builtin_model(monkeypatch):
    monkeypatch.setattr("asctool.features.stretch.compute_acoustic_fingerprints", None)
    assert len(asctool.predict(write_scene("a.wav"), jobs=1)) == 1


def test_teacher_of_copies_is_rejected_for_folds_and_passes_on_its_fingerprints(directory):
    arguments = "train", directory / "trimmed-store", "--recipe", "tiny", "--jobs", 1, "--teacher", directory / "model"
    assert "may have been trained on test clips" in run_expecting_error(*arguments, "--folds", 2, "-o", "folds")
    write_rows("list.txt", [["a/k.wav"], ["b/l.wav"]])
    run_cli(*arguments, "--train-list", "list.txt", "--epochs", 1, "--set", "steps=2", "-o", "student")
    assert set(predict_seen_values(directory / "trimmed-store", "student")) == {True}


def test_augment_excludes_copies_from_noise_and_records_other_noise(directory):
    write_audio("noise/copy.mp3", generate_noise(0)[999:])
    write_audio("noise/other.wav", generate_noise(99))
    messages = run_cli("augment", directory / "originals-store", "--noise", "noise", "--snr", 5, "-o", "store").stderr
    assert "1 file (noise/copy.mp3)" in messages
    asctool.train("store", "model", recipe="instant", jobs=1)
    for seed, expected in (0, True), (99, True), (98, False):
        assert asctool.predict_array(generate_noise(seed)[555:], SAMPLE_RATE, "model")["seen"][0].as_py() is expected


def test_info_lists_copies_apart_from_duplicates(directory):
    shutil.copytree(directory / "originals", "in")
    shutil.copy("in/a/k.wav", "in/a/duplicate.wav")
    shutil.copy(directory / "both/b/lx.mp3", "in/b")
    description = run_cli("info", "in", "--json").json
    assert description["duplicates"] == ["a/duplicate.wav = a/k.wav"]
    assert description["copies"] == ["b/l.wav ~ b/lx.mp3"]
    assert [row["recordings"] for row in description["classes"]] == [4, 4]


def test_error_names_jingle_that_merges_all_recordings():
    for index in range(6):
        samples = np.concatenate([generate_noise(100, 2.5) * (1 + index / 10), generate_noise(index, 1)])
        write_audio(f"in/{'ab'[index % 2]}/{'uvwxyz'[index]}.wav", samples)
    asctool.extract("in", "store")
    rows = [[path, path.parent.name, 1 + index % 2] for index, path in enumerate(sorted(Path().glob("in/*/*")))]
    labels = write_rows("labels.csv", [["file", "label", "fold"], *rows])
    for options, exit_code in (["--labels", "in", "--folds", 2], 2), (["--labels", labels, "--cv"], 1):
        line = run_expecting_error("train", "store", *options, "-o", "model", exit_code=exit_code)
        assert "such as a jingle) merges 6 recordings into 1" in line
