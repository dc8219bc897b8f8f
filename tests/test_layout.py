"""The package layout matches docs/architecture.md, and the public API is documented."""

import ast
import doctest
import graphlib
import inspect
import re
import shutil
import sys

import pytest
import soundfile
from helpers import ROOT, run_process

import asctool
from asctool.cli.program.app import build_app
from asctool.features.synthetic import synthesize_scene

PACKAGE = ROOT / "asctool"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
LAYERS = re.findall(r"^\| `(\w+)/` \|", ARCHITECTURE, re.MULTILINE)
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
PUBLIC_FUNCTIONS = [name for name in asctool.__all__ if name.islower()]


def find_imports(module):
    """Return the package's modules that `module` imports, including imports inside functions."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names.update([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
    return names & MODULES.keys()


def get_layer_index(module):
    """Return the index of `module`'s package in `LAYERS`. Top-level modules form the lowest layer."""
    components = module.split(".")
    return LAYERS.index(components[1]) if len(components) > 2 else len(LAYERS)


def test_modules_do_not_import_from_higher_layers():
    entry_points = "asctool.__init__", "asctool.__main__"
    pairs = [
        (module, imported) for module in MODULES if module not in entry_points for imported in find_imports(module)
    ]
    assert len(pairs) > len(MODULES)
    assert [
        (module, imported) for module, imported in pairs if get_layer_index(imported) < get_layer_index(module)
    ] == []


def test_import_graph_is_acyclic():
    order = graphlib.TopologicalSorter({module: find_imports(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def test_cli_and_stages_have_one_module_per_command():
    commands = {command.name for command in build_app().registered_commands}
    for package_name in "cli", "stages":
        assert {path.stem for path in (PACKAGE / package_name).glob("[!_]*.py")} == commands


def test_architecture_page_references_existing_definitions():
    references = re.findall(r"`([\w.]+)` in `([\w/]+\.py)`", ARCHITECTURE)
    assert len(references) > 20
    for name, path in references:
        source = (PACKAGE / path).read_text()
        assert all(
            re.search(rf"^ *(def |class )?{identifier}\b", source, re.MULTILINE) for identifier in name.split(".")
        ), name


def test_every_class_has_docstring():
    nodes = [node for path in MODULES.values() for node in ast.walk(ast.parse(path.read_text()))]
    assert [node.name for node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)] == []


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_functions_document_every_argument(name):
    function = getattr(asctool, name)
    arguments = inspect.getdoc(function).partition("Args:")[2].partition("Returns:")[0]
    assert sorted(re.findall(r"^    (\w+): ", arguments, re.MULTILINE)) == sorted(
        inspect.signature(function).parameters
    )


def test_public_function_examples_run(dataset):
    shutil.copytree(dataset, "data")
    soundfile.write("clip.wav", synthesize_scene("bus", 4, 0), 44100)
    for name in sorted(PUBLIC_FUNCTIONS, key=lambda name: (name != "extract", name != "train")):
        (example,) = doctest.DocTestFinder().find(getattr(asctool, name), name, globs={"asctool": asctool})
        result = doctest.DocTestRunner().run(example)
        assert (result.failed, result.attempted > 0) == (0, True), name


def test_small_jobs_avoid_slow_imports(dataset, store):
    script = f"""
import sys
from asctool.cli.program.main import run_command
assert not run_command(["predict", {str(dataset)!r}, "-o", "clips.parquet"])
assert not run_command(["ensemble", "clips.parquet", "clips.parquet"])
assert not {{"torch", "pandas"}} & sys.modules.keys()
assert not run_command(["train", {str(store)!r}, "--labels", {str(dataset)!r}, "--epochs", "1", "-o", "model"])
assert "torch._dynamo" not in sys.modules
"""
    run_process([sys.executable, "-c", script])
