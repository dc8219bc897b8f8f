"""Every parameter that affects the result of a stage must be part of its receipt."""

import inspect
import json
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, run_cli, write_rows, write_scene

import asctool
from asctool.datasets.labels.reader import LabelOptions
from asctool.outputs import cache_key
from asctool.outputs.cache_key import find_changed_keys

STAGES_WITHOUT_SETTINGS = {"demo", "info"}
EXEMPT_IN_EVERY_STAGE = {"output", "force", "prune", "jobs", "cluster", "device", "on_skip"}
"""These determine where and how a stage runs, but not its result."""
EXEMPT_PARAMETERS = {
    "ensemble": {"save_weights": "names an output"},
    "evaluate": {"report": "names an output", "errors": "names an output", "names": "only labels the systems"}
    | dict.fromkeys(["excerpts", "include_speech"], "a rerun renders the report from scratch"),
    "export": {"dcase": "only adds to the returned summary"},
    "extract": {"paths": "the journal tracks the inputs", "shard": "selects a subdirectory with its own receipt"},
    "predict": {"relative_to": "the journal tracks renamed files"},
    "report": dict.fromkeys(
        [
            "review",
            "include_speech",
            "site",
            "timezone",
            "calibration_db",
            "excerpts",
            "audio",
            "time_pattern",
            "lden_periods",
        ],
        "a rerun renders the same tables from scratch",
    ),
    "search": {"view": "is recorded, but a store that `extract` wrote has only one embedding"},
    "train": dict.fromkeys(["fold", "seed", "seeds", "shard"], "selects the model files to add to the directory"),
}

BASE_ARGUMENTS = {
    "aggregate": {"tables": "a.csv"},
    "augment": {"store": "store", "noise": "noise"},
    "ensemble": {"tables": ["a.csv", "b.csv"], "labels": "labels.csv"},
    "evaluate": {"tables": "a.csv", "labels": "labels.csv", "report": "out.html"},
    "export": {"model": "model"},
    "extract": {"paths": "audio", "stretch_s": 1},
    "plot": {"path": "a.csv", "label_options": LabelOptions.from_arguments(None, None, None, None)},
    "predict": {"paths": "audio", "models": "model"},
    "report": {"tables": "a.csv"},
    "search": {"queries": "noise/a.wav", "store": "embeddings"},
    "train": {"store": "store", "labels": "labels.csv", "view": "mono", "recipe": "tiny"},
}
_TABLE_VALUES = {"top_k": 2, "min_confidence": 0.5, "format": "jsonl", "weights": "weights.json"}
_TIMELINE_VALUES = {"timeline": True, "smooth_s": 1.5, "timezone": "+02:00", "time_pattern": "%d%m%y"}
_LABEL_VALUES = {"labels": "swapped.csv", "group_by": "site", "label_regex": r"/([xy])\d", "label_column": "site"}
_LABEL_VALUES |= {"columns": "file=file,label=site"}
_CLASS_MAP_VALUES = {"class_map": {"bus": "vehicle"}}
_OVERRIDE_VALUES = {"partial": True, "allow_seen": True, "allow_leaks": True}
CHANGED_VALUES = {
    "aggregate": _TABLE_VALUES
    | _CLASS_MAP_VALUES
    | _TIMELINE_VALUES
    | {"tags": ["speech"]}
    | {"tables": "b.csv", "method": "vote", "keep": "model", "every_s": 60, "site": "(a)", "calibration_db": 90},
    "augment": {"store": "small_store", "mwfd": [3], "layout": "stack", "speed": [1.1], "pitch": [1], "seed": 1}
    | {"noise": "other_noise", "snr_db": [5], "ir": "other_noise"},
    "ensemble": _TABLE_VALUES | _LABEL_VALUES | {"tables": ["b.csv", "a.csv"], "method": "vote", "in_sample": True},
    "evaluate": _LABEL_VALUES
    | _CLASS_MAP_VALUES
    | _OVERRIDE_VALUES
    | {"tables": "b.csv", "by": "site", "against": "b.csv"},
    "export": _CLASS_MAP_VALUES | {"model": "builtin", "int8": True, "store": "store", "sample_rate": 48000},
    "extract": {"views": ["lr"], "frontend": "gmm2016", "precomputed": True, "embedding": "builtin", "like": "store"}
    | {"stretch_s": 2, "channel": 1, "time_pattern": "%d%m%y"},
    "plot": _OVERRIDE_VALUES
    | {"path": "b.csv", "clip": "a", "tsne": "store", "figure": "confusion"}
    | {"label_options": LabelOptions.from_arguments("labels.csv", None, None, None)},
    "predict": _TABLE_VALUES
    | _CLASS_MAP_VALUES
    | _TIMELINE_VALUES
    | {"tagger": "builtin", "tags": ["speech"]}
    | {"paths": "store", "models": "builtin", "windows": True, "held_out": True, "channel": 1, "shard": "1/2"},
    "report": {"tables": "b.csv"},
    "search": {"queries": "other_noise/a.wav", "store": "other_embeddings", "ranges": ["0-0.5"], "limit": 1}
    | {"include_query": True, "relative_to": "audio", "format": "jsonl"},
    "train": _LABEL_VALUES
    | {"store": "small_store", "cv": True, "folds": 2, "keep_leaks": True, "view": "lr", "recipe": "instant"}
    | {"overrides": {"window_s": 0.5}, "epochs": 3, "teachers": ["model"], "init": "builtin"}
    | {"name": "system", "train_list": "subset.csv"},
}
"""For each parameter that is not exempt, a value that must change the receipt."""
PREREQUISITES = {
    ("ensemble", "in_sample"): {"method": "select"},
    ("train", "label_regex"): {"labels": None},
    ("train", "init"): {"store": "builtin_store", "recipe": None},
    ("aggregate", "tags"): {"timeline": True},
    ("train", "cv"): {"labels": "folds.csv"},
}
"""Arguments that both calls need, so that a changed value is valid."""

STAGE_MODULES = {stage: import_module(f"asctool.stages.{stage}") for stage in BASE_ARGUMENTS}


class ReceiptBuilt(Exception):
    """Stops a stage before it writes anything. Its argument is the receipt."""


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with the files that `BASE_ARGUMENTS` and `CHANGED_VALUES` refer to."""
    with chdir(directory := tmp_path_factory.mktemp("receipts")):
        clips = [
            (f"audio/{scene}/{site}{index}.wav", scene, site)
            for scene in ("bus", "park")
            for site in "xy"
            for index in range(3)
        ]
        for recording, (path, scene, _) in enumerate(clips):
            write_scene(path, scene, 1, recording)
        header = ["file", "label", "site"]
        write_rows("labels.csv", [header, *clips])
        write_rows("subset.csv", [header, *clips[1:]])
        write_rows("folds.csv", [[*header, "fold"], *((*clip, 1 + index % 2) for index, clip in enumerate(clips))])
        write_rows("swapped.csv", [header, *((path, site, scene) for path, scene, site in clips)])
        write_scene("noise/a.wav", "street", 1)
        write_scene("other_noise/a.wav", "beach", 1)
        np.save("audio/precomputed.npy", np.zeros((50, 128)))
        asctool.extract("audio", "store", views=["mono", "lr"])
        asctool.extract("audio", "small_store")
        asctool.extract("audio", "builtin_store", like="builtin")
        for name in "embeddings", "other_embeddings":
            asctool.extract("noise", name, embedding="builtin")
        asctool.train("store", "model", labels="labels.csv", view="mono", recipe="instant")
        Path("weights.json").write_text(json.dumps({"mono+instant": 1}))
        for name in "a.csv", "b.csv":
            write_rows(name, [["file", "p_bus", "p_park"], [clips[0][0], 1, 0]])
    return directory


def test_every_stage_is_listed():
    stages = {path.stem for path in (ROOT / "asctool/stages").glob("[!_]*.py")}
    assert stages == BASE_ARGUMENTS.keys() | STAGES_WITHOUT_SETTINGS


@pytest.mark.parametrize("stage", BASE_ARGUMENTS)
def test_every_parameter_changes_the_receipt_or_is_exempt(stage, input_directory, monkeypatch):
    function = getattr(STAGE_MODULES[stage], stage)
    parameters = inspect.signature(function).parameters.keys()
    assert parameters - EXEMPT_IN_EVERY_STAGE == CHANGED_VALUES[stage].keys() | EXEMPT_PARAMETERS.get(stage, {}).keys()

    build_receipt_settings = cache_key.build_receipt_settings

    def raise_receipt(*arguments):
        raise ReceiptBuilt(build_receipt_settings(*arguments))

    def capture_receipt(arguments):
        with pytest.raises(ReceiptBuilt) as raised:
            function(
                **arguments, **({"output": "out.png" if stage == "plot" else "out"} if "output" in parameters else {})
            )
        return raised.value.args[0]

    monkeypatch.chdir(input_directory)
    for module in cache_key, STAGE_MODULES[stage]:
        monkeypatch.setattr(module, "build_receipt_settings", raise_receipt, raising=False)
    for name, value in CHANGED_VALUES[stage].items():
        arguments = BASE_ARGUMENTS[stage] | PREREQUISITES.get((stage, name), {})
        assert find_changed_keys(capture_receipt(arguments), capture_receipt(arguments | {name: value})), name


def test_ensemble_output_of_release_0_1_is_accepted():
    """That release recorded its only label file as a string."""
    for name in "a.csv", "b.csv":
        write_rows(name, [["file", "p_bus", "p_park"], ["x", 0.8, 0.2], ["y", 0.3, 0.7]])
    for name in "labels.csv", "other.csv":
        write_rows(name, [["file", "label"], ["x", "bus"], ["y", "park"]])
    command = "ensemble", "a.csv", "b.csv", "--method", "select", "--in-sample", "-o", "out.csv", "--labels"
    run_cli(*command, "labels.csv")
    receipt_path = Path(".asctool/out.csv/receipt.json")
    receipt = json.loads(receipt_path.read_text())
    receipt["settings"]["labels"] = "labels.csv"
    receipt_path.write_text(json.dumps(receipt))
    assert "other settings (labels)" in run_cli(*command, "other.csv", exit_code=1).stderr
    run_cli(*command, "labels.csv")


@pytest.mark.parametrize("value", [1, None])
def test_key_in_only_one_receipt_counts_as_changed(value):
    receipt = {"command": "predict", "channel": 1}
    assert find_changed_keys(receipt, receipt) == []
    assert find_changed_keys(receipt, receipt | {"new_option": value}) == ["new_option"]
    assert find_changed_keys(receipt | {"old_option": value}, receipt) == ["old_option"]


@pytest.mark.parametrize(("command", "keys"), cache_key._KEYS_CHANGED_SINCE_FORMAT_1.items())
def test_format_1_key_may_be_missing_but_must_not_differ(command, keys):
    receipt = {"command": command}
    for key in keys:
        assert find_changed_keys(receipt, receipt | {key: 1}) == find_changed_keys(receipt | {key: 1}, receipt) == []
        assert find_changed_keys(receipt | {key: 1}, receipt | {key: 2}) == [key]
        assert find_changed_keys({"command": "report"}, {"command": "report", key: 1}) == [key]
