"""Users' scripts can read and write every file format, and incompatible files are rejected."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    ROOT,
    get_probability_matrix,
    load_store_features,
    run_cli,
    run_expecting_error,
    write_rows,
    write_scene,
)

import asctool


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_train_and_predict_accept_custom_store(save):
    names = [f"{label}/{index}.wav" for label in ("high", "low") for index in range(6)]
    rng = np.random.default_rng(0)
    clips = {f"k{n}": rng.normal(size=(90, 12)) + np.linspace(-3, 3, 12) * (1 if n < 6 else -1) for n in range(12)}
    Path("custom").mkdir()
    save("custom/all.npz", **clips)
    pq.write_table(pa.table({"file": names, "shard": ["all.npz"] * 12, "key": list(clips)}), "custom/index.parquet")

    asctool.train("custom", "model", folds=3, recipe="instant")
    rows = run_cli("predict", "custom", "-m", "model", "--held-out").rows
    assert [(row["file"], row["label"], row["seen"]) for row in rows] == [(n, n.split("/")[0], "false") for n in names]
    assert "custom features" in run_expecting_error("predict", write_scene("a.wav"), "-m", "model")


def test_store_is_readable_with_numpy(store):
    row = pq.read_table(store / "index.parquet").to_pylist()[7]
    by_key = np.load(store / row["shard"], allow_pickle=False)[row["key"]]
    mapped = np.memmap(store / row["shard"], "<f4", "r", row["offset"], (row["channels"], row["frames"], row["bands"]))
    assert by_key.shape == (1, 87, 128)
    np.testing.assert_array_equal(by_key, mapped)


def test_rewritten_shard_is_read_by_key(store):
    shutil.copytree(store, "edited")
    (shard,) = Path("edited").glob("*.npz")
    np.savez(shard, **{key: 2 * value for key, value in reversed(list(np.load(shard).items()))})
    original = load_store_features(store)
    assert all(np.array_equal(value, 2 * original[key]) for key, value in load_store_features("edited").items())


def write_custom_model(path, **settings):
    """Write a model that predicts `quiet` if the mean of the log-mel is below -40 dB."""
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        custom (float[N, 1, 43, 128] x) => (float[N, 2] y) <float[1, 2] w = {-1, 1}, float[2] b = {-40, 40}> {
            mean = ReduceMean<axes = [1, 2, 3]>(x)
            flat = Flatten(mean)
            y = Gemm(flat, w, b)
        }""")
    settings = {"classes": ["quiet", "loud"], "window_s": 1.0} | settings
    np.savez(path, onnx=np.frombuffer(graph.SerializeToString(), np.uint8), settings=json.dumps(settings))
    return path


def test_predict_accepts_custom_model(dataset, store):
    rows = run_cli("predict", dataset, "-m", write_custom_model("custom.npz"), "--windows").rows
    name, features = next((key[0], value) for key, value in load_store_features(store).items())
    assert rows[0]["file"].endswith(name)
    assert float(rows[0]["p_loud"]) == pytest.approx(1 / (1 + np.exp(-2 * (features[0, :43].mean() + 40))), abs=1e-4)
    assert rows[0]["seen"] == ""


def test_aggregate_and_evaluate_accept_custom_table():
    pq.write_table(
        pa.table({"file": ["a", "a", "b"], "p_y": [0.2, 0.4, 0.9], "p_x": [0.8, 0.6, 0.1]}), "custom.parquet"
    )
    clips = run_cli("aggregate", "custom.parquet")
    np.testing.assert_allclose(get_probability_matrix(clips.rows), [[0.7, 0.3], [0.1, 0.9]])
    labels = write_rows("labels.csv", [["file", "label"], ["a", "x"], ["b", "x"]])
    assert run_cli("evaluate", "-", "--labels", labels, "--json", stdin=clips.stdout).json["accuracy"] == 0.5


def test_files_record_their_settings_and_contain_no_pickle(store, model):
    with np.load(model / "seed0.npz", allow_pickle=False) as saved:
        settings = json.loads(dict(saved)["settings"].item())
    assert (settings["format"], settings["chain"]["frontend"]["n_mels"], settings["chain"]["stretch_s"]) == (3, 128, 2)
    run_cli("predict", store, "-m", model, "-o", "out.parquet")
    for path, version in (store / "index.parquet", 3), ("out.parquet", 1):
        assert json.loads(pq.read_schema(path).metadata[b"asctool"])["format"] == version


def test_newer_formats_are_rejected(store, model):
    newer = {"asctool": json.dumps({"format": 99})}
    shutil.copytree(store, "newer")
    pq.write_table(pq.read_table("newer/index.parquet").replace_schema_metadata(newer), "newer/index.parquet")
    pq.write_table(pa.table({"file": ["a"], "label": ["x"]}, metadata=newer), "newer.parquet")
    commands = ("predict", "newer", "-m", model), ("aggregate", "newer.parquet")
    for command in *commands, ("predict", store, "-m", write_custom_model("newer.npz", format=99, novelty=1)):
        assert "format 99, but this release reads only up to format " in run_expecting_error(*command)


def test_incompatibility_errors_report_both_values(dataset, store, model):
    run_cli("extract", dataset, "--frontend", "gmm2016", "-o", "other")
    line = run_expecting_error("predict", "other", "-m", model)
    assert all(text in line for text in ("other", "n_mels 40", "seed0.npz", "n_mels 128"))
    line = run_expecting_error("predict", store, "-m", model, "-m", write_custom_model("custom.npz"))
    assert all(text in line for text in ("custom.npz", "quiet", "seed0.npz", "beach"))
    assert "(1, 43, 128)" in run_expecting_error("predict", store, "-m", write_custom_model("wide.npz", window_s=2.0))


def test_store_with_other_stretch_duration_is_accepted(dataset, model):
    run_cli("extract", dataset, "--stretch", 10, "-o", "longer")
    assert {row["seen"] for row in run_cli("predict", "longer", "-m", model).rows} == {"true"}


def test_damaged_files_produce_one_line_errors(store, model):
    Path("cut.npz").write_bytes((model / "seed0.npz").read_bytes()[:5000])
    np.savez(
        "garbled.npz", onnx=np.arange(50, dtype=np.uint8), settings=json.dumps({"classes": ["a", "b"], "window_s": 1})
    )
    shutil.copytree(store, "broken")
    next(Path("broken").glob("*.npz")).write_bytes(b"nothing")
    assert "cut.npz: not a usable model" in run_expecting_error("predict", store, "-m", "cut.npz")
    assert "garbled.npz: its graph cannot be loaded" in run_expecting_error("predict", store, "-m", "garbled.npz")
    assert "shard-000001.npz: is damaged" in run_expecting_error("predict", "broken", "-m", model)
    assert "contains no models" in run_expecting_error("predict", store, "-m", store)


def test_info_describes_each_format(store, fold_models):
    run_cli("predict", store, "-m", fold_models, "--held-out", "-o", "out.csv")
    assert run_cli("info", store, "--json").json["hours"] == pytest.approx(80 / 3600)
    assert [row["file"] for row in run_cli("info", fold_models, "--json").json["models"]][::3] == [
        "fold1-seed0.npz",
        "fold2-seed1.npz",
    ]
    assert run_cli("info", "out.csv", "--json").json["fold"] == {"1": 20, "2": 20}
    assert "classes: beach, bus, office, park, street" in run_cli("info", fold_models).stdout


def test_format_1_files_are_read_completely():
    """`format1/` was written by release 0.1.0, from synthetic scenes. Never regenerate it."""
    directory = ROOT / "tests/format1"
    expected = pq.read_table(directory / "windows.parquet")
    actual = asctool.predict(directory / "store", directory / "model", held_out=True, windows=True)
    columns = ["file", "start_s", "end_s", "label", "fold", "model", "seen"]
    assert actual.select(columns).to_pylist() == expected.select(columns).to_pylist()
    np.testing.assert_allclose(get_probability_matrix(actual), get_probability_matrix(expected), atol=1e-3)
    assert asctool.aggregate(directory / "windows.parquet")["label"].to_pylist() == expected["label"].to_pylist()
