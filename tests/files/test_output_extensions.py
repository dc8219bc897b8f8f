"""Every command rejects an output whose extension does not match what it writes."""

import os

import pytest
from helpers import run_cli, run_expecting_error, write_rows


@pytest.fixture
def table(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("input") / "table.csv", [("file", "p_a", "p_b"), ("a.wav", 1, 0)])


@pytest.mark.parametrize(
    "command",
    [
        "export builtin -o f.tflite",
        "report TABLE -o r.pdf",
        "evaluate TABLE --labels TABLE --report r.pdf",
        "evaluate TABLE --labels TABLE --errors e.xlsx",
        "ensemble TABLE TABLE --method select --labels TABLE --save-weights w.csv",
        "ensemble TABLE TABLE --format parquet -o e.txt",
        "aggregate TABLE --format csv -o a.parquet",
        "aggregate TABLE --format csv -o a.tsv",
        "aggregate TABLE --format tsv -o a.tsv.gz",
        "predict DATA --format jsonl -o p.XLSX",
        "plot TABLE -o p.html",
        "extract DATA -o features.npz",
        "extract DATA --shard 1/2 --force -o features.npz",
        "augment STORE --mwfd 3 -o features.parquet",
        "train STORE --labels DATA --recipe instant -o model.onnx",
        "demo demo.zip",
    ],
)
def test_mismatched_extension_is_rejected_before_anything_is_written(command, table, dataset, store):
    paths = {"TABLE": table, "DATA": dataset, "STORE": store}
    message = run_expecting_error(*(paths.get(word, word) for word in command.split()), exit_code=2)
    assert "extension" in message
    assert command.split()[-1] in message
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("output_format", "name"), [("csv", "a.CSV"), ("csv", "a.txt"), ("dcase", "a.output.csv"), ("jsonl", "a.out")]
)
def test_compatible_extension_is_accepted(table, output_format, name):
    run_cli("aggregate", table, "--format", output_format, "-o", name)
    assert os.path.getsize(name) > 0
