"""The `train` stage, end to end."""

import resource
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
from helpers import get_probability_matrix, run_cli, run_expecting_error, run_shell, write_rows, write_scene
from threadpoolctl import threadpool_limits

import asctool
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.model import find_model_files, read_model
from asctool.training.learners import window_statistics

SMALL_NETWORK = {"width": 0.125, "epochs": 1, "threads": "one"}
# han2017's batch normalization has a momentum of 0.01, so its accuracy is near chance before 300 steps.
MANY_STEPS = {"epochs": 15, "batch": 4, "window_s": 0.5, "learning_rate": 0.003, "validation": 0}


def evaluate_accuracy(store, models, labels, **options):
    """Return the accuracy on the folds that have a model. Most tests train only one."""
    predictions = asctool.predict(store, models, held_out=True)
    return asctool.evaluate(predictions, labels, partial=True, **options)["accuracy"][0].as_py()


def test_mwfd_pipeline_trains_and_piped_commands_match_predict(dataset, store):
    run_cli("augment", store, "--mwfd", "3,11,19", "-o", "mwfd/")
    flags = "--epochs", 6, "--set", "width=0.125", "--set", "batch=16", "--set", "threads=one"
    run_cli("train", "mwfd/", "--labels", dataset, "--fold", 1, "--recipe", "han2016", *flags, "-o", "runs/")
    result = run_shell(
        f"""
        asctool predict mwfd/ -m runs/ --held-out --windows | tee windows.tsv |
          asctool aggregate - --method folded |
          asctool evaluate - --labels {dataset} --partial --json
        """,
        use_executable=True,
    )
    assert (result.json["clips"], result.json["absent_folds"]) == (20, [2])
    history = read_model("runs/fold1-seed0.npz").training["history"]
    assert history[-1]["loss"] < history[0]["loss"]
    from_audio = run_cli("predict", dataset, "-m", "runs", "--held-out")
    assert from_audio.stdout == run_cli("aggregate", "windows.tsv").stdout


def test_default_recipe_is_accurate_and_independent_of_job_count(dataset, store):
    for jobs in 1, 2:
        asctool.train(store, f"jobs{jobs}", labels=dataset, fold=1, epochs=2, overrides={"steps": 10}, jobs=jobs)
    assert Path("jobs1/fold1-seed0.npz").read_bytes() == Path("jobs2/fold1-seed0.npz").read_bytes()
    assert evaluate_accuracy(store, "jobs1", dataset) > 0.9


@pytest.mark.parametrize(
    ("recipe", "frontend", "view", "overrides", "min_accuracy"),
    [
        ("gmm2016", "gmm2016", "mono", {}, 0.4),
        ("gmm2016", "papers", "mono", {}, 0.4),
        ("mlp2017", "mlp2017", "mono", {"epochs": 20, "batch": 32, "validation": 0}, 0.4),
        ("dnn", "papers", "mono", SMALL_NETWORK | {"epochs": 10, "batch": 8, "learning_rate": 0.01}, 0.5),
        ("han2017", "papers", "hpss-median", SMALL_NETWORK | MANY_STEPS, 0.5),
        ("compact", "papers", "ms", {"epochs": 3}, 0.4),
        ("default", "papers", "ms", {"epochs": 1, "steps": 5}, 0.8),
    ],
)
def test_recipe_predictions_are_equal_from_audio_and_store(dataset, recipe, frontend, view, overrides, min_accuracy):
    asctool.extract(dataset, "store", frontend=frontend, views=[view])
    asctool.train("store", "model", labels=dataset, fold=1, recipe=recipe, overrides=overrides)
    from_audio, from_store = (asctool.predict(source, "model", held_out=True) for source in (dataset, "store"))
    assert from_audio.equals(from_store)
    assert evaluate_accuracy("store", "model", dataset) >= min_accuracy


def test_only_stereo_views_classify_source_direction():
    for index in range(90):
        source = synthesize_scene("beach", 1, index).mean(axis=1)
        direction = ("left", "center", "diffuse")[index % 3]
        side = synthesize_scene("beach", 1, index, clip=1).mean(axis=1) * 0.7
        stereo_signals = {
            "left": [1.7 * source, 0.3 * source],
            "center": [source, source],
            "diffuse": [source + side, source - side],
        }
        Path("data", direction).mkdir(parents=True, exist_ok=True)
        soundfile.write(
            f"data/{direction}/{index}.wav", np.transpose(stereo_signals[direction]) / 3, SYNTHETIC_SAMPLE_RATE, "FLOAT"
        )
    asctool.extract("data", "store", views=["mono", "lr", "ms"])
    accuracies = {}
    for view in "mono", "lr", "ms":
        asctool.train("store", view, view=view, folds=2, recipe="instant")
        accuracies[view] = evaluate_accuracy("store", view, "data")
    assert accuracies["mono"] < 0.5 < 0.9 < min(accuracies["lr"], accuracies["ms"])


@pytest.mark.parametrize("recipe", ["default", "gmm2016"])
def test_fold_model_is_independent_of_test_clips(dataset, store, recipe):
    """Replacing the audio of the test clips leaves the graph bit-identical."""
    shutil.copytree(dataset, "changed")
    for index, line in enumerate((dataset / "evaluation_setup/fold1_evaluate.txt").read_text().splitlines()):
        write_scene(Path("changed", line.split("\t")[0]), "office", recording_index=index + 500)
    asctool.extract("changed", "store")
    for name, features in ("before", store), ("after", "store"):
        asctool.train(features, name, labels=dataset, fold=1, recipe=recipe, overrides={"epochs": 1, "steps": 5})
    assert read_model("before/fold1-seed0.npz").graph == read_model("after/fold1-seed0.npz").graph


def test_train_drops_leaking_clips_and_keeps_test_set():
    rows = [["file", "label", "fold", "recording"]]
    for index in range(12):
        scene = ("bus", "park")[index % 2]
        rows.append([write_scene(f"in/{index}.wav", scene, 1, index).name, scene, 1 + index // 6, f"r{index}"])
    rows[7][3] = "r0"  # the same recording in both folds
    shutil.copy("in/1.wav", "in/7.wav")  # identical audio in two files
    write_rows("labels.csv", rows)
    asctool.extract("in", "store")
    stderr = run_cli("train", "store", "--labels", "labels.csv", "--cv", "--recipe", "instant", "-o", "clean").stderr
    assert "Fold 1: dropped 2 training clips" in stderr
    assert "the column recording" in stderr
    asctool.train("store", "leaky", labels="labels.csv", cv=True, recipe="instant", keep_leaks=True)
    clean_model = read_model("clean/fold1-seed0.npz")
    leaky_model = read_model("leaky/fold1-seed0.npz")
    assert (clean_model.training["clips"], leaky_model.training["clips"], len(clean_model.held_out)) == (4, 6, 6)
    assert evaluate_accuracy("store", "clean", "labels.csv") > 0.9
    with pytest.raises(asctool.AsctoolError, match="already seen 2 clips"):
        evaluate_accuracy("store", "leaky", "labels.csv")
    summary = run_cli("info", "in", "--labels", "labels.csv", "--json").json
    assert (summary["duplicates"], [fold["leaking_clips"] for fold in summary["folds"]]) == (["1.wav = 7.wav"], [2, 2])


def test_generated_folds_group_recordings_and_ignore_seed(dataset, store):
    held_out_by_seed = []
    for seed in 0, 5:
        asctool.train(store, f"s{seed}", labels=dataset / "meta.txt", folds=4, seed=seed, recipe="instant")
        held_out_by_seed.append([read_model(file).held_out for file in find_model_files(f"s{seed}")])
    recordings = [{Path(name).name[:4] for name in names} for names in held_out_by_seed[0]]
    assert held_out_by_seed[0] == held_out_by_seed[1]
    assert (list(map(len, recordings)), len(set.union(*recordings))) == ([5] * 4, 20)


def test_manifest_accumulates_folds_and_excludes_unrequested_seeds(dataset, store):
    options = {"labels": dataset, "recipe": "instant"}
    asctool.train(store, "runs", fold=1, seeds=2, **options)
    asctool.train(store, "runs", fold=2, seeds=1, **options)
    assert [file.stem for file in find_model_files("runs")] == ["fold1-seed0", "fold2-seed0"]
    with pytest.raises(asctool.AsctoolError, match=r"other settings \(recipe\)"):
        asctool.train(store, "runs", fold=2, overrides={"shrinkage": 0.5}, **options)


def test_sharded_training_matches_single_run(dataset, store, fold_models):
    options = {"labels": dataset, "cv": True, "seeds": 2, "recipe": "instant", "overrides": {"window_s": 1}}
    asctool.train(store, "runs", shard="1/2", **options)
    with pytest.raises(asctool.AsctoolError, match=r"is missing fold1-seed1\.npz"):
        find_model_files("runs")
    with threadpool_limits(2, "blas"):  # the caller's thread count must not affect floating-point rounding
        asctool.train(store, "runs", shard="2/2", **options)
    assert [file.read_bytes() for file in find_model_files("runs")] == [
        file.read_bytes() for file in find_model_files(fold_models)
    ]


def test_folds_share_cached_statistics_without_changing_models(dataset, store, monkeypatch):
    options = {"labels": dataset, "recipe": "instant"}
    asctool.train(store, "single-fold", fold=2, **options)
    monkeypatch.setattr(
        window_statistics,
        "_compute_statistics",
        compute_statistics := Mock(wraps=window_statistics._compute_statistics),
    )
    asctool.train(store, "all-folds", cv=True, seeds=2, **options)
    assert compute_statistics.call_count == 2  # once per cohort
    assert Path("single-fold/fold2-seed0.npz").read_bytes() == Path("all-folds/fold2-seed0.npz").read_bytes()


def test_training_from_disk_matches_training_from_memory(dataset, store, monkeypatch):
    options = {"labels": dataset, "overrides": {"epochs": 1, "steps": 5, "statistics": ["moments"]}}
    asctool.train(store, "memory", **options)
    monkeypatch.setattr("asctool.training.window_tensors._RESIDENT_BYTES", 0)
    asctool.train(store, "disk", **options)
    assert Path("memory/seed0.npz").read_bytes() == Path("disk/seed0.npz").read_bytes()


def test_train_uses_directory_names_as_classes_with_few_short_imbalanced_clips():
    for index in range(7):
        write_scene(f"in/{'bus' if index else 'park'}/{index}.wav", "bus" if index else "park", 0.1 + index / 20, index)
    soundfile.write("in/bus/silent.wav", np.zeros(9000), SYNTHETIC_SAMPLE_RATE)
    asctool.extract("in", "store")
    assert (
        "directory names are used as classes: bus, park"
        in run_cli("train", "store", "--epochs", 1, "-o", "model").stderr
    )
    assert asctool.predict("in", "model")["label"].to_pylist() == [*["bus"] * 6, None, "park"]


def test_train_reads_segments_from_audacity_labels():
    scenes = ["bus", "park", "office", "park", "bus"]
    soundfile.write(
        "walk.wav",
        np.vstack([synthesize_scene(scene, 8, index) for index, scene in enumerate(scenes)]),
        SYNTHETIC_SAMPLE_RATE,
    )
    Path("walk.txt").write_text("0\t8\tbus\n\\\t100\t900\n8.0\t16.0\tpark\n24,0\t32,1\tpark\n32\t40\tbus\n")
    asctool.extract("walk.wav", "store")
    asctool.train("store", "model", labels="walk.txt", recipe="instant", overrides={"window_s": 1})
    rows = asctool.predict("walk.wav", "model", windows=True)
    assert get_probability_matrix(rows).shape[1] == 2
    result = asctool.evaluate(rows, "walk.txt", allow_seen=True).to_pylist()[0]
    assert (result["unit"], result["support"]) == ("seconds", pytest.approx(32))
    assert result["accuracy"] > 0.95


def test_recipe_file_inherits_from_base_and_flags_override_it(dataset, store):
    Path("custom.toml").write_text('base = "compact"\nwindow_s = 0.5\nepochs = 9\nsteps = 3\n')
    run_cli(
        "train", store, "--labels", dataset, "--recipe", "custom.toml", "--epochs", 2, "--device", "auto", "-o", "model"
    )
    model = read_model("model/seed0.npz")
    assert (model.settings.member, model.settings.window_frames, len(model.training["history"])) == (
        "mono+custom",
        22,
        2,
    )


def test_distillation_uses_only_teachers_not_trained_on_test_clips(dataset, store, model, fold_models):
    options = {"labels": dataset, "cv": True, "recipe": "tiny", "overrides": {"epochs": 1, "steps": 5}}
    with pytest.raises(asctool.AsctoolError, match="its 1 model may have been trained on test clips of fold 1"):
        asctool.train(store, "leaky", teachers=[model], **options)
    asctool.train(store, "distilled", teachers=[model, fold_models], **options)
    asctool.train(store, "baseline", **options)
    assert read_model("distilled/fold1-seed0.npz").graph != read_model("baseline/fold1-seed0.npz").graph
    # `evaluate` also rejects clips that were seen in training.
    assert evaluate_accuracy(store, "distilled", dataset) > 0.8


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"cv": True, "labels": "{data}/meta.txt"}, "defines no folds; add --folds N"),
        ({"fold": 7, "labels": "{data}"}, "the folds are 1, 2"),
        ({"folds": 3, "labels": "{data}"}, "already defines 2"),
        ({"folds": 30, "labels": "{data}/meta.txt"}, "the number of recordings, which is 20"),
        ({"labels": "other.csv"}, "names none of the clips"),
        ({"view": "lr"}, "has no view lr"),
        ({"recipe": "fast"}, "--recipe fast: no such file or built-in recipe"),
        ({"device": "cuda:99", "labels": "{data}"}, "no such GPU"),
        ({"folds": 3}, "already defines 2"),
    ],
)
def test_train_rejects_invalid_options_before_writing_output(dataset, store, options, expected_message):
    write_rows("other.csv", [["file", "label"], ["x.wav", "a"], ["y.wav", "b"]])
    with pytest.raises(asctool.AsctoolError, match=expected_message):
        asctool.train(
            store,
            "model",
            **{key: value.format(data=dataset) if key == "labels" else value for key, value in options.items()},
        )
    assert not Path("model").exists()


def test_train_rejects_audio_directory_as_store(dataset):
    assert "create a store with `asctool extract`" in run_expecting_error("train", dataset, "-o", "model")


def test_out_of_memory_is_reported_in_one_line(dataset, store):
    def limit_memory_to_4_gib():
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))

    flags = "--recipe", "tiny", "--set", "hidden=10000000"
    assert "out of memory" in run_expecting_error(
        "train", store, "--labels", dataset, *flags, "-o", "m", preexec_fn=limit_memory_to_4_gib
    )


def test_train_warns_that_model_without_validation_is_not_calibrated(dataset, store):
    flags = "--recipe", "compact", "--epochs", 1, "--set", "steps=1", "--set", "validation=0", "-o", "model"
    assert (
        "is not calibrated because no recording was held out"
        in run_cli("train", store, "--labels", dataset, *flags).stderr
    )
