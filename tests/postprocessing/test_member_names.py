"""Different systems never share an ensemble member's name or weight silently."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import get_probability_matrix, run_cli, run_expecting_error

import asctool


def write_weights(weights):
    Path("weights.json").write_text(json.dumps(weights))
    return "weights.json"


def build_table(model, probability):
    return pa.table({"file": ["a.wav"], "model": [model], "p_a": [probability], "p_b": [1 - probability]})


def test_two_runs_of_one_recipe_get_separate_weights_in_any_order(dataset, store):
    for name, overrides in ("full", {}), ("narrow", {"top_hz": 150}):
        asctool.train(store, name, labels=dataset, cv=True, recipe="instant", jobs=1, overrides=overrides)
        asctool.predict(store, name, held_out=True, output=f"{name}.tsv")
    options = "--method", "select", "--labels", dataset, "--in-sample", "--save-weights", "weights.json"
    selected = run_cli("ensemble", "full.tsv", "narrow.tsv", *options)
    assert "Several systems are named mono+instant" in selected.stderr
    weights = json.loads(Path("weights.json").read_text())["weights"]
    assert weights["mono+instant:full"] != weights["mono+instant:narrow"]
    predict_command = "predict", store, "--held-out", "-m", "narrow", "-m", "full"
    run_cli(*predict_command, "--windows", "-o", "windows.parquet")
    for command in ("ensemble", "narrow.tsv", "full.tsv"), predict_command, ("aggregate", "windows.parquet"):
        actual = get_probability_matrix(run_cli(*command, "--weights", "weights.json").rows)
        np.testing.assert_allclose(actual, get_probability_matrix(selected.rows), atol=1e-9)
        assert "train --name" in run_expecting_error(*command, "--weights", write_weights({"mono+instant": 1}))
        write_weights(weights)
    only_narrow = write_weights({"mono+instant:full": 0, "mono+instant:narrow": 1})
    assert run_cli(*predict_command, "--weights", only_narrow).rows[0]["model"] == "mono+instant:narrow"


def test_name_is_member_name_and_part_of_settings(dataset, store):
    command = "train", store, "--labels", dataset, "--recipe", "instant", "--jobs", 1, "-o", "model"
    run_cli(*command, "--name", "Our system")
    assert asctool.predict(store, "model", weights=write_weights({"Our system": 1}))["model"][0].as_py() == "Our system"
    assert "--force" in run_expecting_error(*command, "--name", "other")
    for name in "", "a@b", "a\tb", "ensemble":
        assert "--name" in run_expecting_error(*command, "--name", name, exit_code=2)


def test_tables_with_equal_stems_and_tables_in_memory_get_distinct_names():
    tables = [build_table("m", 1.0), build_table("m", 0.0)]
    for directory, table in zip("xy", tables):
        Path(directory).mkdir()
        asctool.aggregate(table, output=f"{directory}/t.csv")
    for sources, names in (["x/t.csv", "y/t.csv"], ["m:x/t", "m:y/t"]), (tables, ["m:the table 1", "m:the table 2"]):
        combined = asctool.ensemble(sources, weights=write_weights(dict(zip(names, [3, 1]))))
        assert combined["p_a"][0].as_py() == pytest.approx(0.75)


def test_aggregate_reports_member_that_spans_tables():
    tables = [build_table("m@seed0", 1.0), build_table("m@seed1", 0.0)]
    for table, path in zip(tables, ["first.parquet", "second.parquet"]):
        pq.write_table(table, path)
    result = run_cli("aggregate", "first.parquet", "second.parquet", "--weights", write_weights({"m": 1}))
    assert "different models of the member m" in result.stderr
    with pytest.raises(asctool.AsctoolError, match="the members are m, m#2"):  # as written by release 0.2.0
        asctool.aggregate([tables[0], build_table("m@seed0#2", 0.0)], weights="weights.json")
