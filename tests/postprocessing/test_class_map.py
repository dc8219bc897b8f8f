"""`--class-map` in `predict`, `aggregate` and `evaluate`, and the formats of its file."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import get_probability_matrix, run_cli, run_expecting_error, write_rows

import asctool
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.class_map import read_class_map
from asctool.files.model import BUILTIN_MODEL_PATH, read_model

CLASSES = ["cafe", "home", "other", "park"]
CLASS_MAP = {"cafe": "indoor", "home": "indoor", "other": None}


@pytest.fixture(autouse=True)
def _write_class_map(_use_empty_working_directory):
    write_rows("map.csv", CLASS_MAP.items())


def build_windows(probabilities_by_file):
    """Return windows of 1 s with the probabilities of `CLASSES`. A row of NaN is silent."""
    rows = [
        {"file": file, "level": "window", "start_s": float(index), "end_s": index + 1.0, "min_confidence": 0.6}
        | {f"p_{name}": None if np.isnan(value) else float(value) for name, value in zip(CLASSES, values)}
        for file, windows in probabilities_by_file.items()
        for index, values in enumerate(windows)
    ]
    return pa.Table.from_pylist(rows)


def select_values(table, *names):
    return [tuple(row[name] for name in names) for row in table.to_pylist()]


def test_class_map_sums_probabilities_and_recomputes_status():
    windows = build_windows(
        {
            "dropped": [[0.01, 0.01, 0.9, 0.08], [0, 0, 0.5, 0.5]],
            "merged": [[0.3, 0.3, 0.05, 0.35]],
            "only_dropped": [[0, 0, 1, 0]],
            "silent": [[np.nan] * 4],
        }
    )
    clips = asctool.aggregate(windows, class_map="map.csv", top_k=2)
    assert select_values(clips, "label", "label_2", "status") == [
        ("park", "indoor", "uncertain"),
        ("indoor", "park", "ok"),
        ("indoor", "park", "uncertain"),
        (None, None, "silent"),
    ]
    expected = [[0.01 / 0.3, 0.29 / 0.3], [0.6 / 0.95, 0.35 / 0.95], [0.5, 0.5], [np.nan] * 2]
    np.testing.assert_allclose(get_probability_matrix(clips), expected)
    np.testing.assert_allclose(clips["dropped_probability"], [0.7, 0.05, 1, np.nan])


def test_dropped_class_remains_uncertain_in_every_later_command():
    windows = build_windows({"a_20240501_060000.wav": [[0, 0.01, 0.8, 0.19]] * 30 + [[0, 0.1, 0, 0.9]] * 20})
    asctool.aggregate(windows, class_map=CLASS_MAP, timeline=True, output="timeline.csv")
    segments = run_cli("aggregate", "timeline.csv", "--timeline", "--min-confidence", 0).rows
    assert [(row["label"], row["status"], row["end_s"]) for row in segments] == [
        ("park", "uncertain", "30"),
        ("park", "ok", "50"),
    ]
    for method in "mean", "vote":
        assert run_cli("aggregate", "timeline.csv", "--method", method).rows[0]["status"] == "uncertain"
    assert "uncertain: dropped" in run_cli("aggregate", "timeline.csv", "--format", "table").stdout
    run_cli("aggregate", "timeline.csv", "--every", 10, "-o", "survey.csv")
    (period,) = run_cli("aggregate", "survey.csv", "--every", "1h").rows
    seconds = {name: value for name, value in period.items() if name.startswith(("seconds", "uncertain"))}
    assert seconds == {"uncertain_s": "30", "seconds_indoor": "0", "seconds_park": "20"}
    run_cli("aggregate", "timeline.csv", "-o", "clips.csv")
    assert run_cli("ensemble", "clips.csv").rows[0]["status"] == "uncertain"
    assert "contains periods" in run_expecting_error("aggregate", "survey.csv", "--class-map", "coarse")


def test_class_map_gives_same_rows_on_either_side_of_aggregate(model):
    scenes = read_model(model / "seed0.npz").settings.classes
    samples = np.vstack([np.zeros((2 * SYNTHETIC_SAMPLE_RATE, 2)), *(synthesize_scene(s, 2, 100) for s in scenes)])
    soundfile.write("clip.wav", samples, SYNTHETIC_SAMPLE_RATE, subtype="DOUBLE")
    class_map = {scenes[0]: "merged", scenes[1]: "merged", scenes[2]: None}
    asctool.predict("clip.wav", model, windows=True, output="plain.tsv")
    asctool.predict("clip.wav", model, windows=True, class_map=class_map, output="mapped.tsv")
    for options in {}, {"timeline": True, "smooth_s": 1}:
        expected = asctool.predict("clip.wav", model, class_map=class_map, **options)
        assert asctool.aggregate("mapped.tsv", **options).equals(expected)
        assert asctool.aggregate("plain.tsv", class_map=class_map, **options).equals(expected)
        from_array = asctool.predict_array(samples, SYNTHETIC_SAMPLE_RATE, model, class_map=class_map, **options)
        np.testing.assert_allclose(get_probability_matrix(from_array), get_probability_matrix(expected))
    for options in *({"method": name} for name in ("mean", "product", "folded", "vote")), {"every_s": 3}:
        expected = asctool.aggregate("mapped.tsv", **options)
        assert asctool.aggregate("plain.tsv", class_map=class_map, **options).equals(expected)
        assert asctool.aggregate(["plain.tsv"] * 2, class_map=class_map, **options).equals(expected)


def test_table_without_probabilities_is_mapped_by_label():
    write_rows("labels.csv", [("file", "label"), ("a", "home"), ("b", "park"), ("c", "park")])
    write_rows("votes.csv", [("file", "label"), ("a", "cafe"), ("b", "other"), ("c", "park")])
    scores = run_cli("evaluate", "votes.csv", "--labels", "labels.csv", "--class-map", "map.csv", "--json").json
    assert (scores["correct"], list(scores["classes"])) == (2, ["indoor", "park"])
    write_rows("map.csv", [("cafe", "indoor"), ("other", "-")])
    rows = run_cli("aggregate", "votes.csv", "--class-map", "map.csv").rows
    assert [row["status"] for row in rows] == ["ok", "uncertain", "ok"]


def test_evaluate_maps_labels_and_omits_clips_with_dropped_label():
    probabilities = {"a": [[0.3, 0.3, 0, 0.4]], "b": [[0, 0.1, 0.6, 0.3]], "c": [[0, 0, 0, 1]], "d": [[0, 0, 0, 1]]}
    asctool.aggregate(build_windows(probabilities), output="plain.csv")
    asctool.aggregate(build_windows(probabilities), class_map="map.csv", output="mapped.csv")
    labels = [("file", "label"), ("unscored", "other"), ("a", "Home"), ("b", "forest"), ("c", "other"), ("d", "Home")]
    write_rows("labels.csv", labels)
    write_rows("names.csv", [("forest", "park")])
    options = "--labels", "labels.csv", "--class-map", "names.csv", "--class-map", "map.csv", "--json"
    for table in "plain.csv", "mapped.csv":
        result = run_cli("evaluate", table, "--against", "plain.csv", "--errors", f"errors-{table}", *options)
        assert "Omitted 2 clips" in result.stderr
        scores = result.json
        assert (scores["clips"], scores["coverage"], scores["confusion"]) == (3, 1, [[1, 1], [0, 1]])
        assert (scores["ok_share"], scores["comparisons"][0]["difference"]) == (pytest.approx(2 / 3), 0)


def test_evaluate_omits_segments_with_dropped_label():
    windows = build_windows({"a.wav": [[0.6, 0, 0, 0.4]] * 6})
    rows = [("a.wav", 0, 1, "home"), ("a.wav", 1, 3, "other"), ("a.wav", 3, 6, "park")]
    write_rows("labels.csv", [("file", "start", "end", "label"), *rows])
    (scores,) = asctool.evaluate(windows, "labels.csv", class_map=CLASS_MAP).to_pylist()
    assert (scores["correct"], scores["support"]) == (1, 4)


def test_coarse_map_covers_every_builtin_scene():
    classes = read_model(BUILTIN_MODEL_PATH).settings.classes
    assert read_class_map("coarse").map_classes(classes) == ["indoor", "other", "outdoor", "transport"]
    assert read_class_map(["coarse", {"other": None}]).map_names(["station", "train", "other"]) == [
        "indoor",
        "transport",
        "",
    ]


def test_receipt_records_content_of_class_map():
    asctool.aggregate(build_windows({"a": [[0.3, 0.3, 0, 0.4]]}), output="table.csv")
    command = "aggregate", "table.csv", "-o", "mapped.csv", "--class-map"
    run_cli(*command, "map.csv")
    receipt = json.loads(Path(".asctool/mapped.csv/receipt.json").read_text())
    assert receipt["settings"]["class_map"] == [{"cafe": "indoor", "home": "indoor", "other": ""}]
    run_cli(*command, write_rows("same.tsv", reversed(CLASS_MAP.items()), "\t"))
    assert "class" in run_expecting_error(*command, write_rows("map.csv", [("cafe", "home")]))


@pytest.mark.parametrize(
    "text",
    [
        "other,\ncafe,indoor\nhome,indoor",
        "other\ncafe\tindoor\nhome\tindoor\n",
        "other -\ncafe   indoor\nhome   indoor\n",
        "\ufeffFrom;To\r\nCAFE ; indoor\r\n;\r\nHome;Indoor\r\nother;drop\r\ncafe;indoor\r\n",
        'My classes\n\nclass,name\n# comment\n"cafe",indoor\nhome,indoor\nother,\npark,park\n',
        "class,note,new name\ncafe,loud,indoor\nhome,,indoor\nother,unused,\n",
        "new class|old class\nindoor|cafe\nindoor|home\n|other\n",
        '[{"a": "cafe", "b": "indoor"}, {"a": "home", "b": "indoor"}, {"a": "other", "b": null}]',
    ],
)
def test_class_map_file_is_read_in_any_layout(text):
    Path("map.txt").write_text(text)
    class_map = read_class_map("map.txt")
    class_map.validate_classes(CLASSES, "the model")
    assert class_map.map_names(CLASSES) == ["indoor", "indoor", "", "park"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("caffe,home", "'caffe' is not a class of table.csv; did you mean cafe?"),
        ("cafe,home\nbus,park", "'bus' is not a class of table.csv; choose from cafe, home, other, park"),
        ("Klasse,Gruppe\ncafe,indoor", "write a header as from,to"),
        ("cafe,indoor\nCafe,", "maps cafe both to indoor and to nothing"),
        ("cafe,home\nhome,indoor", "maps cafe to home, and home to indoor"),
        ("cafe,\nhome,\nother,\npark,", "drops every class"),
        ("cafe\nhome", "has one column"),
        ("cafe,indoor,note", "more than two columns"),
        ("from,to\ncafe,in,door", "more than two columns"),
        ("cafe,indoor\n,indoor", "row 2 has no class"),
        ("from,to", "lists no classes"),
    ],
)
def test_invalid_class_map_is_rejected(text, expected):
    asctool.aggregate(build_windows({"a": [[0.3, 0.3, 0, 0.4]]}), output="table.csv")
    Path("map.csv").write_text(text)
    assert expected in run_expecting_error("aggregate", "table.csv", "--class-map", "map.csv")
