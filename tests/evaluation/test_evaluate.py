"""The metrics, intervals and input validation of `evaluate`, and the data set checks of `info`."""

from pathlib import Path

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
from helpers import run_cli, run_expecting_error, write_rows
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

import asctool

LABEL_ROWS = [
    ["file", "label", "fold", "device"],
    *([f"{index}.wav", "ab"[index % 2], 1 + index // 4, "xy"[index // 6]] for index in range(8)),
]
CORRECT_ROWS = [["file", "label"], *(row[:2] for row in LABEL_ROWS[1:])]


def compute_scores(table, labels="labels.csv", **options):
    return asctool.evaluate(table, labels, **options).to_pylist()[0]


def generate_predictions(seed, class_count, clip_count):
    """Write random labels to labels.csv. Return the class names, true classes, probabilities, folds and table."""
    rng = np.random.default_rng(seed)
    names = [f"c{index}" for index in range(class_count)]
    files = [f"{index}.wav" for index in range(clip_count)]
    truth = np.append(np.arange(class_count), rng.integers(class_count, size=clip_count - class_count))
    probabilities = rng.dirichlet(np.ones(class_count), clip_count)
    folds = rng.integers(1, 4, clip_count)
    write_rows("labels.csv", [["file", "label", "fold"], *zip(files, np.array(names)[truth], folds)])
    table = pa.table({"file": files} | {f"p_{name}": column for name, column in zip(names, probabilities.T)})
    return names, truth, probabilities, folds, table


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture], max_examples=15)
@hypothesis.given(st.integers(0, 999), st.integers(2, 7), st.integers(30, 90))
def test_metrics_match_scikit_learn_for_any_row_order(seed, class_count, clip_count):
    names, truth, probabilities, folds, table = generate_predictions(seed, class_count, clip_count)
    result = compute_scores(table)
    predicted = probabilities.argmax(axis=1)
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    assert result["macro_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, predicted))
    assert result["fold_mean_accuracy"] == pytest.approx(
        np.mean([(truth == predicted)[folds == fold].mean() for fold in set(folds)])
    )
    assert result["log_loss"] == pytest.approx(metrics.log_loss(truth, probabilities))
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    assert result["confusion"] == metrics.confusion_matrix(truth, predicted).tolist()
    actual = [[result["classes"][name][key] or 0 for name in names] for key in ("precision", "recall", "f1", "support")]
    expected = metrics.precision_recall_fscore_support(truth, predicted, average=None, zero_division=0)
    np.testing.assert_allclose(actual, expected)
    bins = (probabilities.max(axis=1) * 15).astype(int)
    gaps = probabilities.max(axis=1) - (truth == predicted)
    assert result["calibration_error"] == pytest.approx(
        sum(abs(gaps[bins == index].sum()) for index in set(bins)) / clip_count
    )
    assert (
        compute_scores(table.take(np.random.default_rng(0).permutation(clip_count)).select(table.column_names[::-1]))
        == result
    )


def test_metrics_match_sed_eval():
    from sed_eval.scene import SceneClassificationMetrics

    names, truth, probabilities, _, table = generate_predictions(0, 5, 80)
    annotations = [
        [{"filename": f"{index}.wav", "scene_label": names[label]} for index, label in enumerate(classes)]
        for classes in (truth, probabilities.argmax(1))
    ]
    scorer = SceneClassificationMetrics(names)
    scorer.evaluate(*annotations)
    expected = scorer.results()
    actual = compute_scores(table)
    assert actual["accuracy"] == pytest.approx(expected["overall"]["accuracy"])
    assert actual["macro_accuracy"] == pytest.approx(expected["class_wise_average"]["accuracy"]["accuracy"])


def make_grouped_predictions(clips_per_recording, is_correct):
    """Write labels.csv, and return predictions that are correct for the recordings where `is_correct` is true."""
    files = [f"{index}.wav" for index in range(len(is_correct) * clips_per_recording)]
    write_rows(
        "labels.csv",
        [
            ["file", "label", "recording"],
            *([file, "a", index // clips_per_recording] for index, file in enumerate(files)),
        ],
    )
    return pa.table({"file": files, "label": np.where(np.repeat(is_correct, clips_per_recording), "a", "b")})


def test_intervals_resample_recordings_not_clips():
    is_correct = np.arange(50) < 35
    expected = np.array(stats.binom.interval(0.95, 50, 0.7)) / 50
    for clips_per_recording in 1, 20:
        np.testing.assert_allclose(
            compute_scores(make_grouped_predictions(clips_per_recording, is_correct))["intervals"]["accuracy"],
            expected,
            atol=0.021,
        )


def test_paired_comparison_matches_sign_test():
    system = make_grouped_predictions(5, np.arange(60) >= 3)
    baseline = make_grouped_predictions(5, np.arange(60) < 49)
    scores = compute_scores(system, against=baseline)
    assert "against" not in scores
    (result,) = scores["comparisons"]
    assert result["difference"] == pytest.approx(8 / 60)
    assert result["p_value"] == pytest.approx(stats.binomtest(3, 14).pvalue, abs=0.015)
    assert result["interval"][0] < 8 / 60 < result["interval"][1]
    assert compute_scores(system, against=system)["comparisons"][0]["p_value"] == 1


def test_table_without_fold_column_is_assigned_to_fold_that_it_covers():
    write_rows("set/meta.txt", [[f"audio/{index}.wav", "ab"[index % 2]] for index in range(6)], "\t")
    # Both folds test clip 2, and neither tests clips 4 and 5.
    for fold, test_clips, predictions in (1, [0, 1, 2], "aba"), (2, [2, 3], "bb"):
        write_rows(
            f"set/evaluation_setup/fold{fold}_evaluate.txt",
            [[f"audio/{index}.wav", "ab"[index % 2]] for index in test_clips],
            "\t",
        )
        write_rows(
            f"out/{'zy'[fold - 1]}.txt",
            [[f"{index}.wav", label] for index, label in zip(test_clips, predictions)],
            "\t",
        )
    result = run_cli("evaluate", "out/y.txt", "out/z.txt", "--labels", "set", "--json").json
    assert [(fold["fold"], fold["correct"], fold["support"]) for fold in result["folds"]] == [(1, 3, 3), (2, 1, 2)]
    assert [result[key] for key in ("accuracy", "fold_mean_accuracy", "log_loss", "clips")] == [0.8, 0.75, None, 5]
    assert "without fold 1" in run_cli("evaluate", "out/y.txt", "--labels", "set", "--partial").stdout


@pytest.mark.parametrize(
    ("rows", "cause", "flag", "clip_count"),
    [
        (CORRECT_ROWS[:-2], "is missing 2 test clips in labels.csv (6.wav, 7.wav)", "--partial", 6),
        ([*CORRECT_ROWS, ["9.wav", "a"]], "labels.csv has no label for 1 clip (9.wav)", "--partial", 8),
        ([*CORRECT_ROWS, CORRECT_ROWS[1]], "has duplicate rows for 1 clip (0.wav)", None, None),
        (
            [[*row, "seen" if index == 0 else index == 1] for index, row in enumerate(CORRECT_ROWS)],
            "already seen 1 clip (0.wav)",
            "--allow-seen",
            8,
        ),
        (
            [[*row, "level" if index == 0 else "window"] for index, row in enumerate(CORRECT_ROWS)],
            "labels whole clips",
            None,
            None,
        ),
        (
            [[*row, "fold" if index == 0 else 1] for index, row in enumerate(CORRECT_ROWS)],
            "4 clips (4.wav, 5.wav, 6.wav, ...) outside",
            "--partial",
            4,
        ),
        (
            [[file, label.replace("b", "z") if index else label] for index, (file, label) in enumerate(CORRECT_ROWS)],
            "unexpected: z; missing: b",
            "--partial",
            8,
        ),
        ([["file", "label"], ["q.wav", "a"]], "none of its clips (q.wav)", None, None),
    ],
)
def test_evaluate_rejects_biased_input_unless_overridden(rows, cause, flag, clip_count):
    command = "evaluate", write_rows("table.csv", rows), "--labels", write_rows("labels.csv", LABEL_ROWS)
    assert cause in run_expecting_error(*command)
    if flag:
        assert run_cli(*command, flag, "--json").json["clips"] == clip_count


def test_partial_prints_coverage():
    result = run_cli(
        "evaluate",
        write_rows("table.csv", CORRECT_ROWS[:-2]),
        "--labels",
        write_rows("labels.csv", LABEL_ROWS),
        "--partial",
    )
    assert "coverage 75.00%" in result.stdout


def test_row_without_prediction_counts_as_incorrect():
    write_rows("labels.csv", LABEL_ROWS[:3])
    result = compute_scores(pa.table({"file": ["0.wav", "1.wav"], "p_a": [1, None], "p_b": [0, None]}))
    assert (result["accuracy"], result["classes"]["b"]["no_label"]) == (0.5, 1)
    assert result["log_loss"] == pytest.approx(np.log(2) / 2)


def test_by_groups_scores_by_label_or_prediction_column():
    write_rows("labels.csv", LABEL_ROWS)
    files = [row[0] for row in LABEL_ROWS[1:]]
    table = pa.table({"file": files * 2, "label": list("abababbb" + "aaaaaaaa"), "model": list("m" * 8 + "n" * 8)})
    models = compute_scores(table, by="model")["by"]["groups"]
    assert [(group["value"], group["accuracy"]) for group in models] == [("m", 7 / 8), ("n", 0.5)]
    devices = compute_scores(table[:8], by="Device")["by"]["groups"]
    assert [(group["value"], group["accuracy"]) for group in devices] == [("x", 1), ("y", 0.5)]
    for by, cause in (None, "score each with --by model"), ("city", "duplicate rows for 8 clips"):
        with pytest.raises(asctool.AsctoolError, match=cause):
            compute_scores(table, by=by)
    with pytest.raises(asctool.AsctoolError, match="--by city: neither"):
        compute_scores(table[:8], by="city")


def test_segments_are_weighted_by_duration():
    write_rows("labels.csv", [["file", "start", "end", "label"], ["x.wav", 0, 12, "a"], ["x.wav", "0:14", "0:22", "b"]])
    rows = {"file": ["x.wav"] * 3, "start_s": [0, 10, 12], "end_s": [10, 20, 22], "label": ["a", "b", "a"]}
    result = compute_scores(pa.table(rows))
    assert (result["confusion"], result["accuracy"], result["clips"]) == ([[10, 2], [2, 6]], 0.8, 1)
    with pytest.raises(asctool.AsctoolError, match="missing part of the labelled time"):
        compute_scores(pa.table(rows)[:2])
    assert compute_scores(pa.table(rows)[:2], partial=True)["coverage"] == 0.9


def test_info_reports_dataset_sizes_and_invalid_files(dataset):
    summary = run_cli("info", dataset, "--json").json
    assert (summary["clips"], summary["rates"], summary["channels"]) == (40, {"22050": 40}, {"2": 40})
    assert summary["classes"][0] == {"class": "beach", "clips": 8, "recordings": 4, "hours": pytest.approx(16 / 3600)}
    Path("set").mkdir()
    Path("set/broken.wav").write_text("no")
    Path("set/extra.wav").write_bytes(next(dataset.glob("audio/*")).read_bytes())
    write_rows("set/labels.csv", [["file", "label"], ["broken.wav", "a"], ["missing.wav", "b"]])
    output = run_cli("info", "set").stdout
    assert all(
        line in output
        for line in ("unreadable: broken.wav: is not", "unlabelled: extra.wav", "labels without a file: missing.wav")
    )


def test_empty_label_column_falls_back_to_most_probable_class():
    write_rows("labels.csv", [["file", "label"], ["a.wav", "bus"], ["b.wav", "park"]])
    write_rows("clips.csv", [["file", "label", "p_bus", "p_park"], ["a.wav", "", 0.9, 0.1], ["b.wav", "", 0.6, 0.4]])
    assert run_cli("evaluate", "clips.csv", "--labels", "labels.csv", "--json").json["accuracy"] == 0.5
