"""The `ensemble` stage."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import get_probability_matrix, run_cli, run_expecting_error, write_rows

import asctool

TRUE_LABELS = np.arange(90) % 3
FOLDS = np.arange(90) // 30 + 1
FILES = [f"{index:02}.wav" for index in range(90)]


def build_member(skill, seed, name=None):
    logits = np.random.default_rng(seed).normal(size=(90, 3)) + skill * np.eye(3)[TRUE_LABELS]
    values = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    columns = {"file": FILES, "fold": FOLDS, "model": [name or f"m{seed}"] * 90, "seen": [False] * 90}
    return pa.table(columns | {f"p_{label}": values[:, index] for index, label in enumerate("abc")})


def write_labels(truth=TRUE_LABELS):
    return write_rows("labels.csv", [["file", "label", "fold"], *zip(FILES, ("abc"[label] for label in truth), FOLDS)])


def select_weights_naively(values, rows, start=None):
    def score_members(selected_members):
        mean = np.mean([values[index] for index in selected_members], axis=0)
        accuracies = [(mean.argmax(axis=1) == TRUE_LABELS)[rows & (fold == FOLDS)].mean() for fold in set(FOLDS[rows])]
        return round(np.mean(accuracies), 10), np.log(mean[np.arange(90), TRUE_LABELS][rows]).mean()

    selected_members = start or sorted(range(len(values)), key=lambda index: score_members([index]))[-3:]
    for _ in range(200):
        selected_members.append(max(range(len(values)), key=lambda index: score_members([*selected_members, index])))
    return np.bincount(selected_members, minlength=len(values)) / 203


def test_mean_product_and_vote_match_classes_and_clips_by_name():
    members = [build_member(1, seed) for seed in range(3)]
    values = np.array([get_probability_matrix(table) for table in members])
    renamed = members[1].set_column(0, "file", [[f"audio\\{name[:-4]}" for name in FILES]])
    members[1] = renamed.take(np.arange(90)[::-1]).select(renamed.column_names[::-1])
    products = values.prod(axis=0)
    expected = {
        "mean": values.mean(axis=0),
        "product": products / products.sum(axis=1, keepdims=True),
        "vote": np.eye(3)[values.argmax(axis=2)].mean(axis=0),
    }
    for method, probabilities in expected.items():
        np.testing.assert_allclose(get_probability_matrix(asctool.ensemble(members, method=method)), probabilities)


def test_selection_is_cross_validated_and_saves_weights_from_all_folds():
    members = [build_member(skill, seed) for seed, skill in enumerate([0, 1, 1.5, 0.5, 1])]
    values = np.array([get_probability_matrix(table) for table in members])
    result = asctool.ensemble(members, method="select", labels=write_labels(), save_weights="weights.json")
    cross_validated = np.tensordot(select_weights_naively(values, FOLDS != 2), values, 1)
    np.testing.assert_allclose(get_probability_matrix(result)[FOLDS == 2], cross_validated[FOLDS == 2])
    assert set(result["seen"].to_pylist()) == {False}
    saved = json.loads(Path("weights.json").read_text())["weights"]
    np.testing.assert_allclose(list(saved.values()), select_weights_naively(values, FOLDS > 0))

    in_sample = asctool.ensemble(members, method="select", labels="labels.csv", in_sample=True)
    applied = asctool.ensemble(members[::-1], weights="weights.json")
    np.testing.assert_allclose(get_probability_matrix(applied), get_probability_matrix(in_sample))
    assert set(in_sample["seen"].to_pylist()) == set(applied["seen"].to_pylist()) == {True}
    new_clips = [table.set_column(0, "file", [[f"new{name}" for name in FILES]]) for table in members]
    assert set(asctool.ensemble(new_clips, weights="weights.json")["seen"].to_pylist()) == {False}


def test_selection_starts_from_lr_ms_and_hpss():
    members = [
        build_member(skill, n, f"{view}+han2017")
        for n, (view, skill) in enumerate({"bs:21x1": 9, "lr": 0, "ms": 0, "hpss": -9}.items())
    ]
    asctool.ensemble(members, method="select", labels=write_labels(), save_weights="weights.json")
    saved = json.loads(Path("weights.json").read_text())["weights"]
    np.testing.assert_allclose(list(saved.values()), np.array([200, 1, 1, 1]) / 203)


def test_directories_of_label_only_fold_files_use_vote():
    for system, labels in {"one": "aab", "two": "abb", "three": "cab"}.items():
        write_rows(f"{system}/fold1.txt", [["x.wav", labels[0]], ["y.wav", labels[1]]], "\t")
        write_rows(f"{system}/fold2.txt", [["y.wav", labels[2]]], "\t")
    rows = run_cli("ensemble", "one", "two", "three").rows
    assert [(row["file"], row["fold"], row["label"]) for row in rows] == [
        ("x.wav", "1", "a"),
        ("y.wav", "1", "a"),
        ("y.wav", "2", "b"),
    ]
    assert "has no probabilities" in run_expecting_error("ensemble", "one", "two", "--method", "mean")


def test_dcase_submissions_are_read_averaged_and_written():
    write_rows("one.csv", [["filename", "scene_label", "bus", "park"], ["0.wav", "bus", 0.75, 0.25]], "\t")
    write_rows("two.csv", [["filename", "scene_label", "park", "bus"], ["0.wav", "park", 1, 0]], "\t")
    assert (
        run_cli("ensemble", "one.csv", "two.csv", "--format", "dcase").stdout
        == "filename\tscene_label\tbus\tpark\n0.wav\tpark\t0.375\t0.625\n"
    )
    assert run_cli("ensemble", "one.csv", "two.csv", "--format", "dcase2017").stdout == "0.wav\tpark\n"


def test_silent_member_is_ignored():
    tables = [pa.table({"file": ["x", "y"], "p_a": [p, None], "p_b": [p and 1 - p, None]}) for p in (0.2, None)]
    for method in "mean", "product", "vote":
        assert asctool.ensemble(tables, method=method)["label"].to_pylist() == ["b", None]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table[:88], "two.parquet: is missing 2 clips (88.wav, 89.wav) of one.parquet"),
        (lambda table: pa.concat_tables([table, table[:1]]), "has duplicated rows for 1 clip (00.wav)"),
        (
            lambda table: table.rename_columns({"p_c": "p_d"}),
            "other classes than one.parquet (unexpected: d; missing: c)",
        ),
        (lambda table: table.append_column("level", [["window"] * 90]), "`asctool aggregate` first"),
        (lambda table: table.set_column(1, "fold", [FOLDS[::-1]]), "or has other folds"),
    ],
)
def test_incompatible_members_are_rejected(change, cause):
    pq.write_table(build_member(1, 0), "one.parquet")
    pq.write_table(change(build_member(1, 1)), "two.parquet")
    assert cause in run_expecting_error("ensemble", "one.parquet", "two.parquet")


def test_multi_batch_members_are_aligned_in_any_row_order():
    rng = np.random.default_rng(0)
    files = np.array([f"{index:05}.wav" for index in range(20_000)])
    values = rng.dirichlet(np.ones(3), (3, len(files)))
    members = [pa.table({"file": files} | dict(zip(("p_a", "p_b", "p_c"), member.T))) for member in values]
    shuffled = rng.permutation(len(files))
    for orders in [None, None, None], [shuffled, shuffled, None], [None, shuffled, shuffled[::-1]]:
        result = asctool.ensemble(
            [table if order is None else table.take(order) for table, order in zip(members, orders)]
        )
        assert result["file"].to_pylist() == files.tolist()
        np.testing.assert_allclose(get_probability_matrix(result), values.mean(axis=0))
