"""The documentation's examples run, and its generated files and lists match the code."""

import dataclasses
import os
import re
import runpy
from pathlib import Path

import pytest
from helpers import ROOT, extract_examples, run_cli, run_shell, write_example_inputs

import asctool
from asctool.training.recipe import MemberConfig, Recipe, list_recipe_names

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = (
    "extract",
    "augment",
    "train",
    "predict",
    "aggregate",
    "ensemble",
    "evaluate",
    "report",
    "search",
    "info",
    "plot",
    "export",
    "demo",
)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_documentation_examples_run(page, dataset):
    write_example_inputs(dataset)
    for language, source in extract_examples(page):
        if language == "python":
            exec(source, {"__name__": "__main__"})
        else:
            run_shell(source)
    if page.name == "own-networks.md":
        rows = [line.split("&") for line in Path("table.tex").read_text().splitlines() if "&" in line]
        assert [row[0].strip() for row in rows] == ["System", "gru", "compact", "instant"]
        assert float(rows[1][1]) > 0.6
    if page.name == "teaching.md":
        assert len(list(Path("sorted").glob("*/*.wav"))) == len(list(Path("recordings").iterdir()))
    for output in sorted(set(Path().glob("mine*")) - {Path("mine.py")}):
        expected_type = {"": "store", ".npz": "model", ".parquet": "table"}[output.suffix]
        assert run_cli("info", output, "--json").json["kind"] == expected_type


def test_demo_runs_all_seven_stages():
    output = run_cli("demo", "demo").stdout
    assert set(re.findall(r"^\$ asctool (\w+)", output, re.MULTILINE)) == set(COMMANDS[:7])
    assert float(re.search(r"Accuracy \(pooled\) +(\S+)", output)[1]) > 0.9
    assert Path("demo/report.html").exists()


def test_command_reference_and_completions_are_up_to_date():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["render_files"]().items():
        assert path.read_text() == text, "run `make generated`"


def test_bash_completes_commands_and_options():
    def get_completions(*words):
        script = f"source {ROOT}/completions/asctool.bash; COMP_WORDS=({' '.join(words)}); COMP_CWORD={len(words) - 1}"
        return run_shell(script + '; _asctool; echo "${COMPREPLY[@]}"').stdout.split()

    assert get_completions("asctool", "ex") == ["extract", "export"]
    assert get_completions("asctool", "predict", "--he") == ["--held-out", "--help"]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_contains_example(command):
    assert re.search(rf"Example:\n.*asctool {command} ", run_cli(command, "--help").stdout)


def test_help_lists_commands_without_truncation_at_80_columns():
    lines = run_cli("--help", env=os.environ | {"COLUMNS": "80"}).stdout.partition("Commands:")[2].strip().splitlines()
    assert [line.split()[0] for line in lines] == list(COMMANDS)
    assert [line for line in lines if line.endswith("...") or len(line) > 80] == []


def test_version_option_prints_package_version():
    assert run_cli("--version").stdout == f"asctool {asctool.__version__}\n"


def test_every_recipe_and_recipe_key_is_documented():
    page = (ROOT / "docs/recipes.md").read_text()
    keys = [
        field.name
        for config_class in (Recipe, MemberConfig)
        for field in dataclasses.fields(config_class)
        if field.name != "members"
    ]
    assert [name for name in [*keys, *list_recipe_names()] if f"`{name}`" not in page] == []


def test_relative_links_point_to_existing_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
