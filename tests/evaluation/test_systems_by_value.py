"""`evaluate --by COLUMN --against ...`: the table of systems by values."""

import re
from pathlib import Path

import pytest
from helpers import run_cli, run_expecting_error, write_rows

import asctool

DEVICES = ["<b>|a", "50%_&", ""]


@pytest.fixture
def command():
    """`evaluate` for two systems, on four clips from each of the `DEVICES`."""
    write_rows(
        "labels.csv", [["file", "label", "device"], *([f"{i}.wav", "ab"[i % 2], DEVICES[i // 4]] for i in range(12))]
    )
    for name, wrong_clips in ("ours", {0, 4, 5}), ("theirs", {1, 2, 3, 8, 9, 10, 11}):
        rows = ([f"{i}.wav", "ab"[(i + (i in wrong_clips)) % 2], name] for i in range(12))
        write_rows(f"{name}.csv", [["file", "label", "model"], *rows])
    return "evaluate", "ours.csv", "--labels", "labels.csv", "--against", "theirs.csv"


def test_json_has_the_breakdown_that_each_system_has_alone(command):
    result = run_cli(*command, "--by", "device", "--json").json
    for name, breakdown in ("ours", result["by"]), ("theirs", result["comparisons"][0]["by"]):
        assert breakdown == run_cli("evaluate", f"{name}.csv", *command[2:4], "--by", "device", "--json").json["by"]
    assert asctool.evaluate("ours.csv", "labels.csv", by="device", against="theirs.csv").to_pylist() == [result]


@pytest.mark.parametrize(
    ("output_format", "separator", "headers", "name"),
    [
        ("text", r"  +", ["50%_&", "<b>|a"], "*x*"),
        ("markdown", r"(?:^| )\|(?: |$)", [r"50%\_\&", r"\<b\>\|a"], r"\*x\*"),
        ("latex", r" & | \\\\$", [r"50\%\_\&", r"\textless{}b\textgreater{}\textbar{}a"], "{*}x{*}"),
    ],
)
def test_table_has_one_row_per_system_and_one_escaped_column_per_value(
    command, output_format, separator, headers, name
):
    output = run_cli(*command, "--by", "device", "--name", "ours", "--name", "*x*", "--format", output_format).stdout
    (table,) = [block for block in output.split("\n\n") if "Overall" in block]
    rows = [[cell.strip() for cell in re.split(separator, line) if cell] for line in table.splitlines()]
    assert [row for row in rows if len(row) > 1 and not row[0].startswith("-")] == [
        ["Accuracy", *headers, "(empty)", "Overall"],
        ["ours", "0.500", "0.750", "1.000", "0.750"],
        [name, "1.000", "0.250", "0.000", "0.417"],
    ]


def test_report_has_the_table_with_escaped_values(command):
    run_cli(*command, "--by", "device", "--report", "report.html")
    section = Path("report.html").read_text().partition("Systems by device")[2]
    assert "&lt;b&gt;|a</th>" in section
    assert ">0.250</td>" in section


def test_table_is_omitted_if_systems_share_no_value(command):
    assert "Overall" not in run_cli(*command, "--by", "model").stdout
    write_rows("theirs.csv", [["file", "label"], *([f"{index}.wav", "a"] for index in range(12))])
    assert run_cli(*command, "--by", "model", "--json").json["comparisons"][0]["by"] is None
    assert "neither labels.csv nor ours.csv has" in run_expecting_error(*command, "--by", "city", exit_code=2)
