"""`predict` on audio files, stores, streams and arrays."""

import io
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import EXECUTABLE, get_probability_matrix, run_cli, run_expecting_error, run_shell, write_scene

import asctool
from asctool.features import mel
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.model import BUILTIN_MODEL_PATH


def test_predict_equals_aggregate_of_windows(dataset, fold_models):
    for flags in [], ["--held-out"]:
        windows = run_cli("predict", dataset, "-m", fold_models, "--windows", *flags)
        assert (
            run_cli("aggregate", "-", stdin=windows.stdout).stdout
            == run_cli("predict", dataset, "-m", fold_models, *flags).stdout
        )
    assert list(windows.rows[0]) == [
        *("file", "level", "start_s", "end_s", "label", "confidence", "status", "fold", "model", "variant", "pool"),
        *("seen", "level_db", "laeq_db", "unfamiliar", "min_confidence", "recording", "leaked", "fingerprint"),
        *("audio_id", "clipped", "calibration_db", "channel", "la_levels"),
        *("p_beach", "p_bus", "p_office", "p_park", "p_street"),
    ]


def test_held_out_applies_only_the_models_of_each_fold(dataset, store, fold_models):
    rows = run_cli("predict", store, "-m", fold_models, "--held-out", "--windows", "--relative-to", dataset).rows
    test_clips = {
        line.split("\t")[0] for line in (dataset / "evaluation_setup/fold2_evaluate.txt").read_text().splitlines()
    }
    assert {row["file"] for row in rows if row["fold"] == "2"} == test_clips
    assert {row["model"] for row in rows if row["fold"] == "2"} == {
        "mono+instant@fold2-seed0",
        "mono+instant@fold2-seed1",
    }
    assert {row["seen"] for row in rows} == {"false"}


def test_held_out_requires_fold_models_and_their_test_clips(store, model, fold_models):
    assert "train with --cv" in run_expecting_error("predict", store, "-m", model, "--held-out")
    assert "none of its test clips" in run_expecting_error(
        "predict", write_scene("new.wav"), "-m", fold_models, "--held-out"
    )


def test_seen_depends_on_content_not_file_name(dataset, model):
    clip = next(dataset.glob("audio/*.wav"))
    soundfile.write("renamed.flac", *soundfile.read(clip, dtype="int16"))
    write_scene(clip.name)
    assert [row["seen"] for row in run_cli("predict", ".", "-m", model).rows] == ["false", "true"]


@pytest.mark.parametrize("command", ["predict a.wav", "aggregate w.tsv", "--help"])
def test_command_does_not_import_heavy_libraries(command):
    Path("w.tsv").write_text(run_cli("predict", write_scene("a.wav"), "--windows").stdout)
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "asctool", *command.split()],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "scipy", "numba", "matplotlib", "sklearn"}
    assert command != "--help" or "numpy" not in imported


def test_builtin_model_is_default_and_has_no_notice():
    result = run_cli("predict", write_scene("a.wav", duration_s=6))
    assert get_probability_matrix(result.rows).shape == (1, 16)
    assert (result.rows[0]["seen"], result.stderr) == ("", "")
    assert BUILTIN_MODEL_PATH.stat().st_size <= 6_000_000


def test_builtin_model_is_invariant_to_gain():
    clip = synthesize_scene("street", 6, 0)
    loud_probabilities, quiet_probabilities = (
        get_probability_matrix(asctool.predict_array(clip * gain, SYNTHETIC_SAMPLE_RATE)) for gain in (1, 0.05)
    )
    np.testing.assert_allclose(loud_probabilities, quiet_probabilities, atol=0.01)


def test_ensemble_of_views_computes_spectrogram_once(dataset, monkeypatch):
    asctool.extract(dataset, "store", views=["mono", "bs:5x1", "lr"])
    weights = {"mono+instant": 1, "bs:5x1+instant": 3, "lr+instant": 0}
    for index, member in enumerate(weights):
        asctool.train(
            "store", f"m{index}", labels=dataset, view=member.partition("+")[0], recipe="instant", seeds=1 + index % 2
        )
    Path("weights.json").write_text(json.dumps(weights))
    clip = write_scene("new.wav")
    models = ["m0", "m1", "m2"]
    individual_tables = [asctool.predict(clip, model) for model in models]
    calls = []
    original = mel.compute_magnitudes
    monkeypatch.setattr(mel, "compute_magnitudes", lambda *arguments: calls.append(1) or original(*arguments))
    ensemble_table = asctool.predict(clip, models, weights="weights.json")
    assert len(calls) == 1
    np.testing.assert_allclose(
        get_probability_matrix(ensemble_table),
        0.25 * get_probability_matrix(individual_tables[0]) + 0.75 * get_probability_matrix(individual_tables[1]),
    )
    np.testing.assert_allclose(
        get_probability_matrix(ensemble_table),
        get_probability_matrix(asctool.ensemble(individual_tables, weights="weights.json")),
    )
    assert "has weights for" in run_expecting_error("predict", clip, "-m", "m0", "--weights", "weights.json")
    soundfile.write("single.wav", np.ones(9000) / 2, SYNTHETIC_SAMPLE_RATE)
    assert "single.wav: skipped: is mono" in run_cli("predict", "single.wav", clip, "-m", "m2", exit_code=3).stderr


def test_predict_array_equals_predict_on_file(model):
    path = write_scene("a.wav", duration_s=7)
    for dtype in "float64", "int16":
        np.testing.assert_array_equal(
            get_probability_matrix(asctool.predict_array(*soundfile.read(path, dtype=dtype), model)),
            get_probability_matrix(asctool.predict(path, model)),
        )
    with pytest.raises(asctool.AsctoolError, match="has 9000 channels"):
        asctool.predict_array(np.ones((2, 9000)), SYNTHETIC_SAMPLE_RATE, model)


def test_predict_writes_rows_before_stream_ends(model):
    file = io.BytesIO()
    soundfile.write(file, synthesize_scene("bus", 8, 100), SYNTHETIC_SAMPLE_RATE, format="WAV")
    Path("same.wav").write_bytes(wav := file.getvalue())
    unbounded_wav = wav[:4] + struct.pack("<I", 0x7FFFFFFF) + wav[8:40] + struct.pack("<I", 0x7FFFFFDB) + wav[44:]
    with subprocess.Popen(
        [EXECUTABLE, "predict", "-", "-m", model, "--windows"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdin.write(unbounded_wav[: len(unbounded_wav) // 2])
        process.stdin.flush()
        first_lines = [process.stdout.readline() for _ in range(3)]
        process.stdin.write(unbounded_wav[len(unbounded_wav) // 2 :])
        process.stdin.close()
        text = b"".join(first_lines) + process.stdout.read()
    expected = run_cli("predict", "same.wav", "-m", model, "--windows")
    assert text.decode() == expected.stdout.replace("same.wav", "-").replace(expected.rows[0]["audio_id"], "")


def test_predict_applies_files_from_top_k_and_min_confidence(model):
    write_scene("a b.wav")
    write_scene("c.wav", "bus")
    result = run_cli(
        "predict",
        "--files-from",
        "-",
        "-m",
        model,
        "--top-k",
        3,
        "--min-confidence",
        1,
        stdin="c.wav\r\n\r\na b.wav\r\n",
    )
    assert [(row["file"], row["status"]) for row in result.rows] == [("a b.wav", "uncertain"), ("c.wav", "uncertain")]
    confidences = [float(result.rows[0][f"confidence{suffix}"]) for suffix in ("", "_2", "_3")]
    assert confidences == sorted(get_probability_matrix(result.rows)[0], reverse=True)[:3]
    assert result.rows[0]["confidence_2"] == result.rows[0]["p_" + result.rows[0]["label_2"]]


def test_level_is_dbfs_before_normalization(model):
    soundfile.write("tone.wav", 0.1 * np.sin(np.arange(2 * SYNTHETIC_SAMPLE_RATE)), SYNTHETIC_SAMPLE_RATE)
    assert float(run_cli("predict", "tone.wav", "-m", model).rows[0]["level_db"]) == pytest.approx(-23.01, abs=0.01)


def test_predict_exits_silently_on_closed_pipe(dataset, fold_models):
    result = run_shell(f"asctool predict {dataset}/audio -m {fold_models} --windows | head -n 1", use_executable=True)
    assert (result.stdout.count("\n"), result.stderr) == (1, "")


def test_aggregate_reads_partitioned_prediction_as_one_table(dataset, model):
    run_cli("predict", dataset, "-m", model, "--windows", "--shard", "0/2", "-o", "parts")
    assert "1 finished part of 2" in run_expecting_error("aggregate", "parts")
    run_cli("predict", dataset, "-m", model, "--windows", "--shard", "1/2", "-o", "parts")
    assert run_cli("aggregate", "parts").stdout == run_cli("predict", dataset, "-m", model).stdout


def test_copies_of_one_model_get_distinct_names(model):
    shutil.copytree(model, "copy")
    rows = run_cli("predict", write_scene("a.wav", duration_s=1), "-m", model, "-m", "copy", "--windows").rows
    assert [row["model"] for row in rows] == ["mono+instant:model@seed0", "mono+instant:copy@seed0"]


def test_onnx_runtime_writes_no_telemetry_files(model):
    Path("home").mkdir()
    run_cli("predict", write_scene("clip.wav"), "-m", model, env={"HOME": str(Path("home").absolute())})
    assert list(Path("home").iterdir()) == []
