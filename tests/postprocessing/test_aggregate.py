"""Pooling of windows into clips."""

from pathlib import Path

import hypothesis
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import get_probability_matrix, run_cli, run_expecting_error, run_shell, write_rows
from hypothesis import strategies as st

import asctool
from asctool.arrow_utils import factorize_column, factorize_sorted


def build_windows(values, pool="mean"):
    """Return a window table for `values` of shape (files, models, windows, variants, classes)."""
    file, model, window, variant = np.indices(values.shape[:4]).reshape(4, -1)
    columns = {"file": [f"{n:05}.wav" for n in file], "start_s": window * 1.0, "end_s": window + 1.0}
    columns |= {"model": [f"m{n}" for n in model], "variant": [f"v{n}" for n in variant], "pool": [pool] * len(file)}
    return pa.table(columns | {f"p_c{n}": values[..., n].ravel() for n in range(values.shape[4])})


def pool_naively(values, method):
    pooled = {
        "mean": values.mean(axis=(2, 3)),
        "folded": values.prod(axis=3).mean(axis=2),
        "product": values.prod(axis=(2, 3)),
        "vote": (values == values.max(axis=4, keepdims=True)).sum(axis=(2, 3)),
    }[method]
    return (pooled / pooled.sum(axis=2, keepdims=True)).mean(axis=1)


@pytest.mark.parametrize("method", ["mean", "folded", "product", "vote"])
@hypothesis.given(shape=st.tuples(*[st.integers(1, 4)] * 4), seed=st.integers(0, 99))
def test_each_method_matches_its_formula_in_any_row_order(method, shape, seed):
    rng = np.random.default_rng(seed)
    values = rng.dirichlet(np.ones(3), shape)
    table = build_windows(values, method)
    shuffled = table.take(rng.permutation(len(table))).select(table.column_names[::-1])
    result = asctool.aggregate(table)
    np.testing.assert_allclose(get_probability_matrix(result), pool_naively(values, method))
    np.testing.assert_allclose(
        get_probability_matrix(shuffled_result := asctool.aggregate(shuffled)), get_probability_matrix(result)
    )
    assert shuffled_result.select(["file", "label"]).equals(result.select(["file", "label"]))


@pytest.mark.parametrize("method", ["mean", "folded"])
def test_groups_are_merged_across_batches(method):
    values = np.random.default_rng(0).dirichlet(np.ones(2), (50, 2, 30, 3))
    table = build_windows(values)
    pq.write_table(table.take(np.random.default_rng(0).permutation(len(table))), "big.parquet", row_group_size=700)
    np.testing.assert_allclose(
        get_probability_matrix(asctool.aggregate("big.parquet", method=method)), pool_naively(values, method)
    )


def test_one_confident_variant_overrides_others_only_with_folded():
    """One variant with probability 0.001 for a class outweighs three with 0.8 in a product, but not in a mean."""
    pq.write_table(build_windows(np.array([[0.8, 0.2]] * 3 + [[0.001, 0.999]]).reshape(1, 1, 1, 4, 2)), "w.parquet")
    assert [run_cli("aggregate", "w.parquet", "--method", m).rows[0]["label"] for m in ("mean", "folded")] == [
        "c0",
        "c1",
    ]


def test_products_do_not_underflow():
    values = np.array([[1e-200, 1], [1, 1e-200], [1e-200, 1], [1, 3e-200]]).reshape(1, 1, 1, 4, 2)
    for method in "folded", "product":
        np.testing.assert_allclose(
            get_probability_matrix(asctool.aggregate(build_windows(values), method=method)), [[0.25, 0.75]]
        )


def test_folded_rejects_window_with_missing_variant():
    pq.write_table(build_windows(np.full((2, 1, 2, 3, 2), 0.5), "folded")[:-1], "w.parquet")
    assert "00001.wav at 1 s lacks the variant v2" in run_expecting_error("aggregate", "w.parquet")
    assert len(run_cli("aggregate", "w.parquet", "--method", "mean").rows) == 2


def test_keep_model_returns_one_row_per_model():
    values = np.random.default_rng(0).dirichlet(np.ones(2), (1, 2, 3, 1))
    result = asctool.aggregate(build_windows(values), keep="model")
    assert result["model"].to_pylist() == ["m0", "m1"]
    np.testing.assert_allclose(get_probability_matrix(result), values[0].mean(axis=(1, 2)))


def test_tied_vote_selects_more_confident_class():
    result = asctool.aggregate(build_windows(np.array([[0.6, 0.4], [0.1, 0.9]]).reshape(1, 1, 2, 1, 2)), method="vote")
    assert (result["label"].to_pylist(), get_probability_matrix(result).tolist()) == (["c1"], [[0.5, 0.5]])


@pytest.mark.parametrize(("rows", "merged"), [([False, False], False), ([False, None], None), ([None, True], True)])
def test_seen_is_reduced_with_three_valued_or(rows, merged):
    table = pa.table({"file": ["a", "a"], "seen": rows, "p_x": [1, 1], "p_y": [0, 0]})
    assert asctool.aggregate(table)["seen"].to_pylist() == [merged]


def test_label_only_table_is_pooled_by_vote():
    write_rows("w.csv", [["file", "label"], ["a", "01"], ["a", "NA"], ["a", "NA"], ["b", "01"]])
    assert [row["label"] for row in run_shell("asctool aggregate <(cat w.csv)", use_executable=True).rows] == [
        "NA",
        "01",
    ]
    assert "has no probabilities" in run_expecting_error("aggregate", "w.csv", "--method", "mean")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("file,label\n", "has no rows"),
        ("file,size\na.wav,3\n", "a table needs `file`, and `label`"),
        ("file,p_a,p_b\na.wav,80,20\n", "out of range in row 2"),
        ("file,p_a,p_b\na.wav,1,\n", "incomplete"),
        ("file,p_a,p_b\n\na.wav,high,0\n", "p_a is not a number in row 3 (high)"),
        ("file,p_a,p_b\na.wav,1,0\nb.wav,1\n", "row 3 has 2 cells, not 3"),
        ("file,p_a,p_a\na.wav,1,0\n", "two columns named p_a"),
        ("PK\3\4", "cannot be read as a workbook"),
        ("PAR1 and no more", "cannot be read"),
    ],
)
def test_invalid_table_is_rejected(text, cause):
    assert cause in run_expecting_error("aggregate", "-", stdin=text)


def test_output_is_overwritten_only_with_same_settings_or_force():
    write_rows("w.csv", [["file", "p_a", "p_b"], ["x", 1, 0]])
    for _ in range(2):
        run_cli("aggregate", "w.csv", "-o", "deep/out.csv")
    assert "other settings (method)" in run_expecting_error(
        "aggregate", "w.csv", "--method", "vote", "-o", "deep/out.csv"
    )
    assert "--force" in run_expecting_error("aggregate", "w.csv", "-o", "w.csv")
    assert "names no format" in run_expecting_error("aggregate", "w.csv", "-o", "out.xlsx", exit_code=2)
    run_cli("aggregate", "w.csv", "--method", "vote", "-o", "deep/out.csv", "--force")
    assert Path("deep/out.csv").read_text() == "file,level,label,confidence,status,p_a,p_b\nx,clip,a,1,ok,1,0\n"
    assert run_cli("aggregate", "w.csv", "-o", "/dev/stdout").rows[0]["label"] == "a"


@pytest.mark.parametrize("names", ["aabccc", "abc", "cab", "abab", "a", "", ["a", None, "b", None]])
def test_factorize_handles_sorted_and_unsorted_values(names):
    column = pa.array(list(names), pa.string())
    distinct = list(dict.fromkeys(names))
    codes, values = factorize_column(column)
    assert (codes.tolist(), values.to_pylist()) == ([distinct.index(name) for name in names], distinct)
    codes, values = factorize_sorted(column)
    assert values.to_pylist() == sorted(distinct, key=lambda name: name or "z")
    assert values.take(codes).to_pylist() == list(names)
