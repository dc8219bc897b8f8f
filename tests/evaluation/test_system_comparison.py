"""`evaluate --against` and `evaluate --errors`: comparison tables and misclassified rows."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import run_cli, run_expecting_error, write_rows


@pytest.fixture
def evaluate_command():
    """The `evaluate` command for three systems that classify 36, 30 and 20 of 40 clips in two folds correctly."""
    clips = [(f"{index}.wav", "ab"[index % 2], index // 20 + 1) for index in range(40)]
    write_rows("labels.csv", [["file", "label", "fold"], *clips])

    def write_predictions(path, correct_count, subset=clips):
        rows = ([file, label if int(file[:-4]) < correct_count else "ba"[label == "b"]] for file, label, _ in subset)
        return write_rows(path, [["file", "label"], *rows])

    fold_paths = write_predictions("c/fold1.csv", 20, clips[:20]), write_predictions("c/fold2.csv", 20, clips[20:])
    baseline_paths = write_predictions("b_2.csv", 30), *fold_paths
    return (
        "evaluate",
        write_predictions("a.csv", 36),
        "--labels",
        "labels.csv",
        *(f"--against={path}" for path in baseline_paths),
    )


def test_evaluate_against_reports_one_row_per_system_and_merges_fold_files(evaluate_command):
    result = run_cli(*evaluate_command, "--json").json
    assert [(row["accuracy"], round(row["difference"], 9)) for row in result["comparisons"]] == [
        (0.75, 0.15),
        (0.5, 0.4),
    ]
    standalone_result = run_cli("evaluate", "b_2.csv", "--labels", "labels.csv", "--json").json
    assert all(
        result["comparisons"][0][key] == standalone_result[key]
        for key in ("intervals", "macro_f1", "fold_mean_accuracy")
    )
    rows = [
        line.split("|")[1:-1]
        for line in run_cli(*evaluate_command, "--format", "markdown").stdout.splitlines()
        if line[:1] == "|"
    ]
    assert [(row[0].strip(), row[1].strip(), row[6].strip()) for row in rows[2:4]] == [
        ("a", "0.900", ""),
        (r"b\_2", "0.750", "+0.150"),
    ]
    assert "for 3 systems" in run_expecting_error(*evaluate_command, "--name", "proposed", exit_code=2)


def test_system_names_are_escaped_in_markdown_and_latex(evaluate_command):
    names = [f"--name={name}" for name in (r"\input{x} 50% & $5_a^b~#", "[1|2] <b>*x*</b>", "--\n`")]
    markdown, latex = (
        run_cli(*evaluate_command, *names, "--format", output_format).stdout for output_format in ("markdown", "latex")
    )
    assert r"| \[1\|2\] \<b\>\*x\*\</b\> " in markdown
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()[:5]} == {10}
    assert r"\textbackslash{}input\{x\} 50\% \& \$5\_a\textasciicircum{}b\textasciitilde{}\#" in latex
    assert {len(re.findall(r"(?<!\\)&", line)) for line in latex.splitlines()[4:7]} == {8}
    if shutil.which("pdflatex"):
        Path("paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{latex}\end{{document}}")
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)


def test_evaluate_errors_writes_misclassified_rows_with_true_labels(evaluate_command):
    run_cli(*evaluate_command, "--errors", "errors.csv")
    assert Path("errors.csv").read_text().split() == [
        "file,label,true_label,fold",
        *("36.wav,b,a,2", "37.wav,a,b,2", "38.wav,b,a,2", "39.wav,a,b,2"),
    ]
    run_cli("evaluate", "labels.csv", "--labels", "labels.csv", "--errors", "empty.csv")
    assert Path("empty.csv").read_text() == "file,label,true_label,fold\n"
    assert "--force" in run_expecting_error(*evaluate_command, "--errors", "labels.csv")
    write_rows("timeline.csv", [["file", "start_s", "end_s", "label"], ["x.wav", 0, 10, "a"], ["x.wav", 10, 12, "b"]])
    write_rows("segments.csv", [["file", "start_s", "end_s", "label"], ["x.wav", 0, 7, "a"], ["x.wav", 7, 12, "b"]])
    run_cli("evaluate", "timeline.csv", "--labels", "segments.csv", "--errors", "errors.jsonl")
    expected = {"file": "x.wav", "start_s": 0, "end_s": 10, "label": "a", "true_label": "b", "wrong_s": 3}
    assert json.loads(Path("errors.jsonl").read_text()) == expected
