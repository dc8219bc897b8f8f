"""With default options, neither data leakage nor confounds can bias a score upwards."""

import json
import shutil
from pathlib import Path

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
import soundfile
import soxr
from helpers import get_probability_matrix, run_cli, run_expecting_error, write_rows, write_scene
from hypothesis import strategies as st

import asctool
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE
from asctool.files.model import read_model

TRAINING_ARGUMENTS = {"recipe": "instant", "overrides": {"window_s": 0.5}}


def write_audio(path, samples, sample_rate=SYNTHETIC_SAMPLE_RATE, file_sample_rate=None):
    """Write `samples` to `path`, resampled from `sample_rate` to `file_sample_rate`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file_sample_rate = file_sample_rate or sample_rate
    soundfile.write(path, soxr.resample(samples, sample_rate, file_sample_rate), file_sample_rate)


def generate_noise(seed, duration_s=1.0, sample_rate=44100, envelope_seed=0):
    """Return amplitude-modulated stereo noise. Clips with the same `envelope_seed` share their spectral envelope."""
    sample_count = round(duration_s * sample_rate)
    gains = np.random.default_rng(envelope_seed).uniform(0.3, 1, 12)
    spectrum = np.fft.rfft(np.random.default_rng(seed).normal(size=(2, sample_count)))
    envelope = np.interp(np.linspace(0, 1, spectrum.shape[1]) ** 0.4, np.linspace(0, 1, 12), gains)
    noise = np.fft.irfft(spectrum * envelope, sample_count)
    return (0.1 * noise * (1.5 + np.sin(9 * np.arange(sample_count) / sample_rate + seed))).T


def predict_seen_values(*arguments, **options):
    return set(asctool.predict(*arguments, **options)["seen"].to_pylist())


def compute_held_out_accuracy(store, models, labels, **options):
    return asctool.evaluate(asctool.predict(store, models, held_out=True), labels, **options)["accuracy"][0].as_py()


def test_seen_does_not_depend_on_stretch_duration_or_channel(model):
    for index, scene in enumerate(["bus", "park"] * 2):
        write_scene(f"in/{scene}/{index}.wav", scene, 7.3, 200 + index)
    new_clip = write_scene("new.wav", "bus", 7.3, 300)
    asctool.extract("in", "store", stretch_s=2.5)
    asctool.train("store", "short", **TRAINING_ARGUMENTS)
    asctool.extract("in", "longer", stretch_s=3.3, channel=2)
    asctool.train("longer", "long", **TRAINING_ARGUMENTS)
    for options in {}, {"channel": 1}, {"channel": 2, "windows": True}:
        assert predict_seen_values("in", "short", **options) == {True}
        assert predict_seen_values(new_clip, "short", **options) == {False}
    assert predict_seen_values("in", ["short", "long"], channel=2, windows=True) == {True}
    assert predict_seen_values("longer", "short") == {True}
    assert predict_seen_values(new_clip, ["short", "long"], channel=2) == {False}
    assert asctool.predict_array(*soundfile.read("in/bus/0.wav"), "long")["seen"][0].as_py()


def test_weights_identify_selection_clips_by_fingerprint(dataset, fold_models):
    clips = asctool.predict(dataset, fold_models, held_out=True)
    asctool.ensemble([clips, clips], method="select", labels=dataset, save_weights="weights.json")
    test_clip = Path(clips.filter(np.array(clips["fold"]) == 1)["file"][0].as_py())
    shutil.copy(test_clip, "renamed.wav")
    same_name_clip = write_scene(f"audio/{test_clip.name}")
    rows = asctool.predict([same_name_clip, "renamed.wav"], fold_models / "fold1-seed0.npz", weights="weights.json")
    assert rows["seen"].to_pylist() == [False, True]


def test_weights_without_fingerprints_identify_clips_by_path():
    Path("weights.json").write_text(json.dumps({"weights": {"m": 1}, "selected_on": ["dev/1.wav"]}))
    for file, expected in ("eval/1.wav", False), ("data/dev/1.wav", True):
        table = pa.table({"file": [file], "model": ["m"], "seen": [False], "p_a": [1], "p_b": [0]})
        assert asctool.aggregate(table, weights="weights.json")["seen"].to_pylist() == [expected]


@pytest.fixture(scope="module")
def uploader_directory(build_shared_directory):
    """Six recordings of four clips, with predictions from training without --group-by, with it, and with leaks."""

    def build(directory):
        rows = [["file", "label", "uploader", "part"]]
        for uploader, clip in np.ndindex(6, 4):
            rows.append([f"{'uvwxyz'[uploader]}{'klmn'[clip]}.wav", "ab"[uploader % 2], uploader, 1 + clip % 2])
            write_audio(
                directory / "in" / rows[-1][0], generate_noise(4 * uploader + clip, envelope_seed=1 + uploader), 44100
            )
        labels = write_rows(directory / "labels.csv", rows)
        labels_with_folds = write_rows(directory / "folds.csv", [["file", "label", "uploader", "fold"], *rows[1:]])
        asctool.extract(directory / "in", directory / "store")
        for name, options in {
            "ungrouped": {"labels": labels, "folds": 3},
            "grouped": {"labels": labels, "folds": 3, "group_by": "uploader"},
            "keep_leaks": {"labels": labels_with_folds, "cv": True, "group_by": "uploader", "keep_leaks": True},
        }.items():
            asctool.train(directory / "store", directory / name, **options, **TRAINING_ARGUMENTS)
            windows = asctool.predict(directory / "store", directory / name, held_out=True, windows=True)
            asctool.aggregate(windows, output=directory / f"{name}.csv")

    return build_shared_directory("uploaders", build)


def test_evaluate_rejects_folds_that_split_recording(uploader_directory):
    labels = "--labels", uploader_directory / "labels.csv"
    assert "the folds split the recordings of 24 clips" in run_expecting_error(
        "evaluate", uploader_directory / "ungrouped.csv", *labels, "--group-by", "uploader"
    )
    assert "--allow-leaks" in run_expecting_error("evaluate", uploader_directory / "keep_leaks.csv", *labels)
    assert "ungrouped.csv: the folds split" in run_expecting_error(
        "evaluate", uploader_directory / "ungrouped.csv", *labels, "--against", uploader_directory / "grouped.csv"
    )
    run_cli("ensemble", uploader_directory / "keep_leaks.csv", uploader_directory / "keep_leaks.csv", "-o", "both.csv")
    assert "--allow-leaks" in run_expecting_error("evaluate", "both.csv", *labels)
    scores = run_cli("evaluate", uploader_directory / "keep_leaks.csv", *labels, "--allow-leaks", "--json").json
    assert "--keep-leaks" in scores["caveats"].pop("training")[0]
    assert scores["caveats"] == {"seen": 0, "seen_unknown": 0, "leaked": 24, "leaked_unknown": 0}


def test_train_rejects_teacher_trained_on_leaking_clips(uploader_directory):
    rows = [line.split(",") for line in (uploader_directory / "labels.csv").read_text().splitlines()[1:]]
    folds = ([file, label, uploader, 1 if file[:2] in ("uk", "vk") else ""] for file, label, uploader, _ in rows)
    options = {"labels": write_rows("l.csv", [["file", "label", "recording", "fold"], *folds]), "cv": True}
    asctool.train(uploader_directory / "store", "teacher", keep_leaks=True, **options, **TRAINING_ARGUMENTS)
    with pytest.raises(asctool.AsctoolError, match=r"^teacher: .*fold 1.*train the teacher with --cv"):
        asctool.train(uploader_directory / "store", "student", recipe="tiny", teachers=["teacher"], **options)


def test_held_out_tables_preserve_recording_ids(uploader_directory):
    expected = asctool.evaluate(
        uploader_directory / "grouped.csv", uploader_directory / "labels.csv", group_by="uploader"
    )
    for table in uploader_directory / "grouped.csv", asctool.ensemble([uploader_directory / "grouped.csv"] * 2):
        actual = asctool.evaluate(table, uploader_directory / "labels.csv")
        assert actual.select(["recordings", "intervals"]).equals(expected.select(["recordings", "intervals"]))
    assert expected["recordings"][0].as_py() == 6


def test_predefined_folds_with_few_leaks_are_scored_with_warning():
    rows = [
        [f"{index}.wav", "ab"[index % 2], 1 + index // 50, "shared" if index in (0, 50) else index]
        for index in range(100)
    ]
    write_rows("labels.csv", [["file", "label", "fold", "recording"], *rows])
    output = run_cli(
        "evaluate", write_rows("p.csv", [["file", "label"], *(row[:2] for row in rows)]), "--labels", "labels.csv"
    ).stdout
    assert "may have trained on the recordings of 2 clips" in output
    assert "may have seen 100 clips: `seen` is unknown" in output


def test_against_requires_same_clips_but_not_same_folds():
    files = [f"{index}.wav" for index in range(8)]
    write_rows("labels.csv", [["file", "label"], *([file, "ab"[index % 2]] for index, file in enumerate(files))])
    system = pa.table({"file": files, "label": list("abababab"), "fold": [1] * 4 + [2] * 4})
    baseline = pa.table({"file": files, "label": list("aaaaaaaa"), "fold": [1, 2] * 4})
    comparison = asctool.evaluate(system, "labels.csv", against=baseline)["comparisons"][0][0].as_py()
    assert (comparison["clips"], comparison["difference"]) == (8, 0.5)
    write_rows("folds.csv", [["file", "label", "fold"], *zip(files, "abababab", "11112222")])
    with pytest.raises(asctool.AsctoolError, match="has no rows for fold 2"):
        asctool.evaluate(system, "folds.csv", against=system[:4])


def test_allow_seen_is_recorded_in_json_and_report(dataset, store, model):
    asctool.predict(store, model, output="clips.csv")
    command = "evaluate", "clips.csv", "--labels", dataset / "meta.txt", "--allow-seen"
    assert run_cli(*command, "--json", "--report", "report.html").json["caveats"]["seen"] == 40
    assert "had already seen 40 clips" in Path("report.html").read_text()


@pytest.mark.parametrize("recipe", ["instant", "gmm2016", "compact"])
def test_class_without_training_clips_has_zero_probability(dataset, store, recipe):
    rows = [line.split("\t") for line in (dataset / "meta.txt").read_text().splitlines()]
    folds = ([file, label, 1 if label == "bus" else 1 + index // 2 % 2] for index, (file, label, _) in enumerate(rows))
    write_rows("labels.csv", [["file", "label", "fold"], *folds])
    asctool.train(store, "model", labels="labels.csv", fold=1, recipe=recipe, overrides={"epochs": 1, "steps": 3})
    table = asctool.predict(store, "model", held_out=True)
    assert set(table["p_bus"].to_pylist()) == {0}
    np.testing.assert_allclose(get_probability_matrix(table).sum(axis=1), 1)


@pytest.mark.parametrize(("low_rate", "file_sample_rate"), [(16000, 16000), (16000, 44100), (48000, 48000)])
def test_train_excludes_bands_that_reveal_sample_rate(low_rate, file_sample_rate):
    for index in range(40):
        samples = generate_noise(index, sample_rate=96000)
        if index % 2:
            write_audio(f"in/b/{index}.wav", soxr.resample(samples, 96000, low_rate), low_rate, file_sample_rate)
        else:
            write_audio(f"in/a/{index}.wav", samples, 96000, 44100)
    asctool.extract("in", "store")
    messages = run_cli("train", "store", "--folds", 2, "--recipe", "instant", "-o", "model").stderr
    assert "which all training clips have" in messages
    assert ("The sample rate alone predicts a, b" in messages) == (file_sample_rate != 44100)
    assert compute_held_out_accuracy("store", "model", "in") < 0.75


def test_train_and_info_report_duration_and_file_type_confounds():
    for index in range(8):
        write_audio(
            f"in/{'ab'[index % 2]}/{index}.{('wav', 'flac')[index % 2]}",
            generate_noise(index, 1 + index % 2, 8000),
            8000,
        )
    asctool.extract("in", "store")
    for output in run_cli("train", "store", "--recipe", "instant", "-o", "model").stderr, run_cli("info", "in").stdout:
        assert "Length alone predicts a, b" in output
        assert "The file type alone predicts a, b" in output


def test_low_rate_model_predicts_equally_at_higher_sample_rate():
    for index in range(12):
        write_audio(
            f"in/{'ab'[index % 2]}/{index}.wav", generate_noise(index, envelope_seed=1 + index % 2), 44100, 16000
        )
    asctool.extract("in", "store")
    asctool.train("store", "model", recipe="instant")
    for index in range(50, 54):
        samples = generate_noise(index, envelope_seed=1 + index % 2)
        high_rate_table = asctool.predict_array(samples, 44100, "model")
        low_rate_table = asctool.predict_array(soxr.resample(samples, 44100, 16000), 16000, "model")
        np.testing.assert_allclose(
            get_probability_matrix(high_rate_table), get_probability_matrix(low_rate_table), atol=1e-3
        )


def test_train_excludes_and_reports_narrowband_outliers():
    for index in range(12):
        write_audio(f"in/{'ab'[index % 2]}/{index}.wav", generate_noise(index), 44100, 44100 if index else 8000)
    asctool.extract("in", "store")
    messages = run_cli("train", "store", "--recipe", "instant", "-o", "model").stderr
    assert "1 clip (in/a/0.wav)" in messages
    assert "Using the" not in messages
    asctool.train("store", "narrow", recipe="instant", overrides={"top_hz": 3500})
    assert [read_model(f"{name}/seed0.npz").training["clips"] for name in ("model", "narrow")] == [11, 12]


def test_augment_excludes_dataset_clips_from_noise(dataset, store):
    write_scene("noise/hum.wav", "street", recording_index=400)
    clip = next(dataset.glob("audio/*.wav"))
    soundfile.write("noise/copy.flac", *soundfile.read(clip, dtype="int16"))
    assert "1 file (noise/copy.flac)" in run_cli("augment", store, "--noise", "noise", "--snr", 5, "-o", "noisy").stderr
    asctool.train("noisy", "model", labels=dataset, recipe="instant")
    assert predict_seen_values("noise/hum.wav", "model") == {True}
    assert "from outside the data set" in run_expecting_error("augment", store, "--noise", dataset, "-o", "leaky")


@pytest.mark.parametrize("recipe", ["instant", "head", "gmm2016"])
def test_train_rejects_teacher_for_recipe_without_distillable_member(dataset, store, model, recipe):
    line = run_expecting_error(
        "train", store, "--labels", dataset, "--recipe", recipe, "--teacher", model, "-o", "model", exit_code=2
    )
    assert "no network or perceptron" in line


@hypothesis.settings(max_examples=6, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    seed=st.integers(0, 99),
    layout=st.sampled_from(["directories", "table", "recording column", "series"]),
    rates=st.sampled_from([(8000, 8000), (8000, 16000), (22050, 11025)]),
    stretches=st.tuples(*[st.sampled_from([None, 0.7, 1.0])] * 2),
    channels=st.tuples(*[st.sampled_from([None, 1, 2])] * 2),
)
def test_random_labels_do_not_reach_high_accuracy(
    tmp_path_factory, monkeypatch, seed, layout, rates, stretches, channels
):
    """The label correlates only with the sample rate, and with the recording in the layouts that identify it."""
    monkeypatch.chdir(tmp_path_factory.mktemp("case"))
    rng = np.random.default_rng(seed)
    rows = [["file", "label", "recording"]]
    clips_per_recording = 2 if layout in ("recording column", "series") else 1
    for recording, label in enumerate(rng.permutation(24) % 2):
        for clip in range(clips_per_recording):
            stem = f"walk{recording}_{clip:03}" if layout == "series" else rng.bytes(6).hex()
            name = f"{'ab'[label]}/{stem}.wav" if layout in ("directories", "series") else f"{stem}.wav"
            samples = generate_noise(
                1000 * seed + 3 * recording + clip, 1.6, 22050, envelope_seed=100 * seed + recording + 1
            )
            write_audio(f"in/{name}", samples, 22050, rates[label])
            rows.append([name, "ab"[label], recording])
    if layout in ("table", "recording column"):
        write_rows("in/labels.csv", [row[:2] for row in rows] if layout == "table" else rows)
    frontend = Path("small.json")
    frontend.write_text('{"sample_rate": 22050, "n_fft": 512, "hop_length": 512, "n_mels": 24}')
    asctool.extract("in", "store", frontend=frontend, stretch_s=stretches[0], channel=channels[0], jobs=1)
    asctool.extract("in", "other", like="store", stretch_s=stretches[1], channel=channels[1], jobs=1)
    asctool.train("store", "folds", labels="in", folds=2, **TRAINING_ARGUMENTS)
    for inputs, options in ("other", {}), ("in", {"channel": channels[1]}):
        assert (
            asctool.evaluate(asctool.predict(inputs, "folds", held_out=True, **options), "in")["accuracy"][0].as_py()
            < 0.85
        )
        with pytest.raises(asctool.AsctoolError, match="already seen"):
            asctool.evaluate(asctool.predict(inputs, "folds", **options), "in")
