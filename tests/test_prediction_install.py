"""The prediction-only install of docs/install.md, as a virtual environment with links to only its packages."""

import os
import shutil
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from helpers import ROOT, extract_examples, run_process, write_example_inputs
from packaging.requirements import Requirement

from asctool.cli.program.main import TRAINING_PACKAGE_BY_MODULE

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PREDICT_GROUP = PYPROJECT["dependency-groups"]["predict"]


def find_distributions(requirements):
    """Return the installed distributions that `requirements` need, directly or indirectly, by name."""
    distributions = {}
    pending = list(requirements)
    while pending:
        requirement = Requirement(pending.pop())
        if requirement.name not in distributions and (not requirement.marker or requirement.marker.evaluate()):
            distributions[requirement.name] = metadata.distribution(requirement.name)
            pending += distributions[requirement.name].requires or []
    return distributions


@pytest.fixture
def run_in_install(tmp_path):
    """Return a function that runs a bash script whose `asctool` has only the packages of the group `predict`."""
    directory = tmp_path / "venv"
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    distributions = find_distributions(PREDICT_GROUP).values()
    paths = {Path(item.locate_file(file.parts[0])) for item in distributions for file in item.files}
    for path in {*paths, ROOT / "asctool"}:
        if path.name != "..":  # the scripts' directory
            (site_packages / path.name).symlink_to(path)

    def run_script(script, exit_code=0):
        function = f'asctool() {{ {directory}/bin/python -m asctool "$@"; }}\n'
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return run_process(["bash", "-euo", "pipefail", "-c", function + script], exit_code, env=environment)

    return run_script


def test_group_is_the_dependencies_without_the_training_packages():
    training_packages = set(TRAINING_PACKAGE_BY_MODULE.values())
    dependencies = PYPROJECT["project"]["dependencies"]
    assert [item for item in dependencies if Requirement(item).name not in training_packages] == PREDICT_GROUP
    assert training_packages <= {Requirement(item).name for item in dependencies}
    assert training_packages.isdisjoint(find_distributions(PREDICT_GROUP))


def test_documented_commands_run(run_in_install, dataset, store, fold_models):
    write_example_inputs(dataset)
    shutil.copy("recordings/a001_0_2.wav", "recordings/copy.wav")
    ((_, script),) = extract_examples(ROOT / "docs/install.md")
    run_in_install(script)
    assert "garden" in Path("adapted.csv").read_text()
    result = run_in_install(
        f"asctool predict {store} -m {fold_models} --held-out -o held-out.parquet\n"
        "asctool ensemble held-out.parquet | asctool evaluate - --labels data --report scores.html --json"
    )
    assert result.json["accuracy"] > 0.9


def test_command_that_needs_a_training_package_names_it(run_in_install, dataset, store):
    commands = {
        "torch": f"train {store} --labels {dataset} -o model",
        "numba": f"extract {dataset} --view hpss-median -o features",
    }
    for package, command in commands.items():
        line = run_in_install(f"asctool {command}", exit_code=1).stderr.splitlines()[-1]
        assert f"requires {package}" in line
        assert line.endswith("pip install .")
