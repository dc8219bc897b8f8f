"""Selection of the files and directories that provide labels, splits and recording IDs."""

import contextlib
import random
import shlex
from pathlib import Path

import pytest
from helpers import run_cli, run_expecting_error, write_rows, write_scene

import asctool
from asctool.datasets.labels.reader import LabelOptions
from asctool.files.model import read_model
from asctool.files.store.index import open_store
from asctool.training.dataset import load_dataset

TRAINING_OPTIONS = "--recipe", "instant", "--set", "window_s=0.2"


def create_empty_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def write_clips(*names):
    for index, name in enumerate(names):
        write_scene(name, "bus" if "bus" in name.lower() else "park", 0.3, index)


def read_clip_classes(*paths, **options):
    labels = LabelOptions.from_arguments(paths, **options).read()
    files = labels.clips["file"].to_pylist()
    return {files[clip]: labels.classes[label] for clip, label in zip(labels.spans.clip, labels.spans.label)}


def test_later_label_file_overrides_earlier():
    header = ["file", "label", "fold", "recording"]
    write_rows("all.csv", [header, ["bus/1.wav", "bus", 1, "x"], ["bus/2.wav", "tram", 2, "x"]])
    write_rows("fixes.csv", [["file", "label"], ["2.wav", "bus"], ["park/1.wav", "park"]])
    labels = LabelOptions.from_arguments(["all.csv", "fixes.csv"]).read()
    assert read_clip_classes("all.csv", "fixes.csv") == {"bus/1.wav": "bus", "bus/2.wav": "bus", "park/1.wav": "park"}
    assert (labels.classes, labels.clips["recording"].to_pylist()) == (["bus", "park"], ["x", "x", "park/1.wav"])
    assert [(fold.train.tolist(), fold.test.tolist()) for fold in labels.folds.values()] == [
        ([1, 2], [0]),
        ([0, 2], [1]),
    ]
    assert read_clip_classes("fixes.csv", "all.csv")["bus/2.wav"] == "tram"
    write_rows("other.csv", [["file", "label"], ["Park/3.wav", "Park"]])
    assert "(Park, park)" in run_expecting_error("info", "fixes.csv", "--labels", "other.csv")


def test_track_overrides_whole_clip_label():
    write_rows("all.csv", [["file", "label"], ["a.wav", "bus"], ["b.wav", "bus"]])
    Path("b.txt").write_text("0\t4\tpark\n")
    rows = [["file", "level", "start_s", "end_s", "label"], *([f"{n}.wav", "segment", 0, 6, "bus"] for n in "ab")]
    scores = run_cli("evaluate", write_rows("p.csv", rows), "--labels", "all.csv", "--labels", "b.txt", "--json").json
    assert (scores["support"], scores["accuracy"]) == (10, 0.6)


def test_train_distinguishes_equal_file_names_in_two_datasets():
    write_clips(*(f"{root}/{scene}/1.wav" for root in "AB" for scene in ("bus", "park")))
    asctool.extract(["A", "B"], "store")
    run_cli("train", "store", "--labels", "A", "--labels", "B", *TRAINING_OPTIONS, "-o", "named")
    run_cli("train", "store", *TRAINING_OPTIONS, "-o", "unnamed")
    for model in read_model("named/seed0.npz"), read_model("unnamed/seed0.npz"):
        assert (model.training["clips"], model.settings.classes) == (4, ("bus", "park"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("scenes.csv", "file,level,label\nbus/1.wav,clip,park\npark/1.wav,clip,bus\n"),
        ("labels.csv", "file,label,p_bus,p_park\nbus/1.wav,park,0,1\npark/1.wav,bus,1,0\n"),
        ("results.csv", "File,Common name,Confidence\nbus/1.wav,park,0.8\npark/1.wav,bus,0.6\n"),
        ("results.csv", "file,class,top_score\nbus/1.wav,park,0.8\npark/1.wav,bus,0.6\n"),
        ("dcase.tsv", "filename\tscene_label\tbus\tpark\nbus/1.wav\tpark\t0\t1\npark/1.wav\tbus\t1\t0\n"),
    ],
)
def test_prediction_table_is_read_as_labels_only_if_passed_explicitly(name, content):
    create_empty_files("d/bus/1.wav", "d/park/1.wav")
    (table := Path("d", name)).write_text(content)
    result = run_cli("evaluate", table, "--labels", "d", "--json")
    assert result.json["accuracy"] == 0
    assert f"passed to --labels: {table}" in result.stderr
    assert run_cli("evaluate", table, "--labels", table, "--json").json["accuracy"] == 1


def test_standard_table_with_confidence_must_be_passed_explicitly():
    create_empty_files("d/north/1.wav", "d/south/2.wav")
    table = write_rows("d/labels.csv", [["file", "label", "confidence"], ["1.wav", "bus", 5], ["2.wav", "park", 3]])
    assert "pass it to --labels" in run_expecting_error("evaluate", table, "--labels", "d")


def load_training_dataset():
    """Return the data set that `train` loads from `store` without `--labels`."""
    return load_dataset(open_store("store"), "mono", LabelOptions())


@pytest.mark.parametrize(
    ("clip_directory", "table", "relative_to"),
    [
        ("d", "labels.csv", None),
        ("d", "mine.csv", "d"),
        ("d/audio", "meta/esc50.csv", "d"),
        ("d/wav", "mine.csv", None),
    ],
)
def test_train_discovers_label_table_of_dataset(clip_directory, table, relative_to):
    write_clips(f"{clip_directory}/north/bus.wav", f"{clip_directory}/south/park.wav")
    write_rows(f"d/{table}", [["file", "label"], ["bus.wav", "bus"], ["park.wav", "park"]])
    with contextlib.chdir(relative_to or "."):
        asctool.extract("." if relative_to else "d", "../store" if relative_to else "store")
    assert load_training_dataset().classes == ["bus", "park"]


def test_train_discovers_tracks_and_tables_of_several_datasets():
    write_clips("A/north/1.wav", "A/south/2.wav", "B/1.wav")
    Path("A/north/1.txt").write_text("0\t0.3\tbus\n")
    Path("A/south/2.txt").write_text("0\t0.3\tpark\n")
    asctool.extract("A", "store")
    assert load_training_dataset().classes == ["bus", "park"]
    write_rows("B/labels.csv", [["file", "label"], ["1.wav", "car"]])
    asctool.extract(["A", "B"], "store")
    assert load_training_dataset().classes == ["bus", "car", "park"]


def test_train_rejects_label_table_beside_dataset_only_if_it_names_its_clips():
    write_clips("d/north/a.wav", "d/south/b.wav")
    asctool.extract("d", "store")
    write_rows("labels.csv", [["file", "label"], ["other.wav", "bus"]])
    assert load_training_dataset().classes == ["north", "south"]
    write_rows("labels.csv", [["file", "label"], ["a.wav", "bus"]])
    assert "to use it, or else --labels" in run_expecting_error("train", "store", "-o", "model")


@pytest.mark.parametrize("template", ["d/{}/metadata.csv", "d/{}.csv", "d/{}_labels.csv"])
def test_table_per_split_defines_one_fold(template):
    splits = "train", "validation", "test"
    write_clips(*(f"d/{split}/{site}/1.wav" for split in splits for site in ("north", "south")))
    rows = [["file_name", "label"], ["north/1.wav", "bus"], ["south/1.wav", "park"]]
    tables = [write_rows(template.format(split), rows) for split in splits]
    for options in (), [argument for table in tables for argument in ("--labels", table)]:
        summary = run_cli("info", "d", *options, "--json").json
        assert [(row["class"], row["clips"]) for row in summary["classes"]] == [("bus", 3), ("park", 3)]
        assert [(row["clips"], row["training_clips"]) for row in summary["folds"]] == [(2, 4)]
    asctool.extract("d", "store")
    dataset = load_training_dataset()
    assert [dataset.files[clip] for clip in dataset.predefined_folds[1].test] == [
        "d/test/north/1.wav",
        "d/test/south/1.wav",
    ]


def test_output_without_prediction_columns_is_recognized_by_receipt():
    create_empty_files("d/bus/1.wav", "d/park/1.wav")
    write_rows("p.csv", [["file", "p_bus", "p_park"], ["bus/1.wav", 0, 1], ["park/1.wav", 1, 0]])
    run_cli("aggregate", "p.csv", "--format", "dcase2017", "-o", "d/submission.tsv")
    assert run_cli("evaluate", "p.csv", "--labels", "d", "--json").json["accuracy"] == 0


def test_evaluate_reports_selected_and_unused_label_files():
    for name in "labels.csv", "older.csv":
        write_rows(f"d/{name}", [["file", "label"], ["a.wav", "bus"]])
    messages = run_cli("evaluate", "d/older.csv", "--labels", "d").stderr
    assert "Labels are read from d/labels.csv" in messages
    assert "Not read as labels: d/older.csv" in messages


def test_unused_label_files_are_reported_when_directories_define_classes():
    write_clips("d/bus/1.wav", "d/park/1.wav")
    write_rows("d/bus/notes.csv", [["file", "label"], ["1.wav", "tram"]])
    assert "d/bus/notes.csv" in run_cli("info", "d").stderr
    asctool.extract("d", "store")
    assert "notes.csv. To use one" in run_cli("train", "store", *TRAINING_OPTIONS, "-o", "model").stderr


@pytest.mark.parametrize(
    ("bus_stems", "park_stems", "expected_count"),
    [
        ("extra a001_0_10 a001_10_20", "a002_0_10 a002_10_20", 3),
        ("walk1_000 walk1_001 walk2_000", "walk3_000 walk3_001", 3),
        ("walk1_000 walk1_001", "walk2_000 walk2_001", 2),
        ("walk1_000 walk1_001 walk2_000", "walk1_002 walk2_001", 2),
        ("take1_0 take1_1 take2_0 take2_1", "take1_0 take1_1 take2_0 take2_1", 4),
        ("oslo-part1 oslo-part2 rome-part1 rome-part2", "x", 3),
        ("walk1_0_10 walk1_10_20 walk2_0_10", "x", 3),
        ("20240501_063000_1 20240501_063000_2 20240501_070000_1", "x", 3),
        ("bus_001 bus_002 bus_003", "park_001 park_002", 5),
        ("clip_001 clip_002 extra_1", "clip_003 clip_004", 5),
        ("0_001 0_002", "1_001 1_002", 4),
        ("20240501_063000 20240501_070000 20240502_063000", "S4_20240501_0630 S4_20240501_0700 S4_20240502_0630", 6),
        ("2024-05-01_06-30-00 2024-05-01_06-30-10 2024-05-01_07-30-00", "2024-05-01 2024-05-02 2024-06-01", 6),
        ("ch01 ch02 ch03", "ch01 ch02 ch03", 2),
        ("a_ch1 a_ch2 b_ch1 b_ch2", "ZOOM0001_Tr1 ZOOM0001_Tr2", 3),
        ("walk1_000_ch1 walk1_000_ch2 walk1_001_ch1 walk2_000_ch1 walk2_000_ch2", "x", 3),
        ("ch01_000 ch01_001 ch02_000 ch02_001", "x", 2),
        ("beach1 beach2 a_ch1", "track01 track02", 5),
        ("ZOOM0001 ZOOM0002", "ZOOM0003 ZOOM0004", 4),
    ],
)
def test_recordings_inferred_from_names_do_not_depend_on_row_order(bus_stems, park_stems, expected_count):
    stems_by_scene = {"bus": bus_stems.split(), "park": park_stems.split()}
    rows = [[f"{scene}/{stem}.wav", scene] for scene, stems in stems_by_scene.items() for stem in stems]
    groupings = []
    for ordered_rows in rows, rows[::-1], random.Random(0).sample(rows, len(rows)):
        labels = LabelOptions.from_arguments(write_rows("l.csv", [["file", "label"], *ordered_rows])).read()
        groupings.append({row["file"]: row["recording"] for row in labels.clips.to_pylist()})
        assert len(set(groupings[-1].values())) == expected_count
        assert labels.has_recording_ids == (expected_count < len(rows))
    assert groupings[0] == groupings[1] == groupings[2]


def test_recording_id_is_read_from_any_row_of_clip():
    rows = [["file", "start", "end", "label", "recording"], ["a.wav", 0, 1, "bus", ""], ["a.wav", 1, 2, "car", "x"]]
    assert LabelOptions.from_arguments(write_rows("l.csv", rows)).read().clips["recording"].to_pylist() == ["x"]
    assert "two recordings in rows 3 (x), 4 (y)" in run_expecting_error(
        "info", write_rows("l.csv", [*rows, ["a.wav", 2, 3, "car", "y"]])
    )


def test_nested_directories_are_rejected_with_options_for_each_level():
    write_clips(*(f"d/{scene}/{scene}{user}/{n}.wav" for scene in ("bus", "park") for user in "AB" for n in range(2)))
    asctool.extract("d", "store")
    for label_options in (), ("--labels", "d"):
        line = run_expecting_error("train", "store", *label_options, *TRAINING_OPTIONS, "-o", "model")
        outer_options, inner_options = (
            shlex.split(text.partition(", and for")[0]) for text in line.split(" pass ")[1:]
        )
    rows = run_cli("info", "d", *outer_options, "--json").json["classes"]
    assert [(row["class"], row["recordings"]) for row in rows] == [("bus", 2), ("park", 2)]
    assert len(run_cli("info", "d", *inner_options, "--json").json["classes"]) == 4
    run_cli(
        "train", "store", *outer_options, *TRAINING_OPTIONS, "-o", "model"
    )  # the pattern is applied to the same paths as in `info`
    assert read_model("model/seed0.npz").settings.classes == ("bus", "park")


@pytest.mark.parametrize("layout", ["Train/{}", "audio/{}/Train", "Train/{}/wav"])
def test_train_and_test_directories_define_split(layout):
    directories = [
        layout.format(scene).replace("Train", split) for split in ("Test", "Train") for scene in ("bus", "train")
    ]
    write_clips(*(f"d/{directory}/1.wav" for directory in directories))
    asctool.extract("d", "d/store")
    for label_options in (), ("--labels", "d"):
        assert (
            "directories Test, Train define the split"
            in run_cli("train", "d/store", *label_options, "--cv", *TRAINING_OPTIONS, "-o", "model").stderr
        )
        model = read_model("model/fold1-seed0.npz")
        assert (model.settings.classes, model.training["clips"]) == (("bus", "train"), 2)
        assert ["Test" in name for name in model.held_out] == [True, True]


def test_train_directory_without_test_directory_is_class():
    create_empty_files("d/train/1.wav", "d/bus/1.wav")
    assert read_clip_classes("d") == {"bus/1.wav": "bus", "train/1.wav": "train"}


def test_all_commands_reject_classes_that_differ_in_case():
    write_clips("d/Park/1.wav", "d/park/2.wav")
    asctool.extract("d", "store")
    table = write_rows("l.csv", [["file", "label"], ["1.wav", "Park"], ["2.wav", "park"]])
    for command in (
        ("train", "store", "-o", "model"),
        ("evaluate", table, "--labels", "d"),
        ("info", "d", "--label-regex", "(?i)park"),
        ("info", table),
        ("evaluate", table, "--labels", table),
        ("ensemble", table, table, "--method", "select", "--labels", table),
    ):
        assert "labels differ only in letter case" in run_expecting_error(*command)
