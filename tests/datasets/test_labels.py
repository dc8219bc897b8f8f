"""Reading of label and prediction files in the layouts of public data sets and spreadsheet programs."""

import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_rows

import asctool
from asctool.arrow_utils import to_string_array
from asctool.datasets.labels.reader import LabelOptions
from asctool.errors import AsctoolError
from asctool.files.names import match_names

LABELS = "file,label,fold\nin/été.wav,café,1\nin/b.wav,01,1\nin/c.wav,NA,2\nin/d.wav,café,2\n"
PREDICTIONS = (
    "file,label,p_café,p_01,p_NA\nin/été.wav,café,0.5,0.25,0.25\nin/b.wav,NA,0.1,0.2,0.7\n"
    "in/c.wav,NA,0.0,0.0,1.0\nin/d.wav,café,0.9,0.05,0.05\n"
)


def make_header_transform(transform):
    """Return a function that applies `transform` to the first line of a text."""
    return lambda text: transform(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


TEXT_TRANSFORMS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace("0.", "0,").replace("1.", "1,"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "title": lambda text: "Survey of May, by site\n\n" + text,
    "title in cells": lambda text: "Name,Survey,\n,,\n" + text,
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "empty rows": lambda text: text.replace("\n", "\n\n,,\n  \n"),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "spaces": lambda text: text.replace(",", " , ").replace("\n", " \n"),
    "quotes": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "upper-case header": make_header_transform(str.upper),
    "other names": make_header_transform(lambda line: line.replace("file", "File Name").replace("label", "Scene")),
    "backslashes": lambda text: text.replace("in/", ".\\in\\"),
    "longer paths": lambda text: text.replace("in/", "C:\\data\\in\\"),
    "no extensions": lambda text: text.replace(".wav", ""),
    "other extensions": lambda text: text.replace(".wav", ".FLAC"),
    "decomposed names": lambda text: text.replace("été", unicodedata.normalize("NFD", "été")),
    "decomposed classes": lambda text: unicodedata.normalize("NFD", text) if "p_" in text else text,
    "header in title case": make_header_transform(lambda line: line.replace("_", " ").title()),
    "repeated header": lambda text: text + text.partition("\n")[0] + "\n",
}


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_labels(path, **options):
    """Return the `Labels` at `path`, and a (file, class, recording) tuple for each span."""
    labels = LabelOptions.from_arguments(path, **options).read()
    clips = labels.clips.to_pylist()
    return labels, [
        (clips[clip]["file"], labels.classes[label], clips[clip]["recording"])
        for clip, label in zip(labels.spans.clip, labels.spans.label)
    ]


@pytest.mark.parametrize("transform_name", TEXT_TRANSFORMS)
def test_text_format_does_not_change_scores(transform_name):
    expected = asctool.evaluate(write_file("p.csv", PREDICTIONS), write_file("l.csv", LABELS))
    assert (expected["accuracy"][0].as_py(), list(expected["classes"][0])) == (0.75, ["01", "NA", "café"])
    assert asctool.evaluate("p.csv", write_file("saved.csv", TEXT_TRANSFORMS[transform_name](LABELS))).equals(expected)
    assert asctool.evaluate(write_file("saved.csv", TEXT_TRANSFORMS[transform_name](PREDICTIONS)), "l.csv").equals(
        expected
    )


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "meta.txt",
            "audio/a001_0_30.wav\tcafe/restaurant\ta001\r\n",
            ("audio/a001_0_30.wav", "cafe/restaurant", "a001"),
        ),
        ("meta.txt", "audio/b020_90_100.wav\tbeach\n", ("audio/b020_90_100.wav", "beach", "b020")),
        (
            "meta.csv",
            "filename\tscene_label\tidentifier\tsource_label\naudio/bus-oslo-7-12-a.wav\tbus\toslo-7\ta\n",
            ("audio/bus-oslo-7-12-a.wav", "bus", "oslo-7"),
        ),
        ("labels.tsv", "filename\tscene_label\nbus-oslo-7-12-s1.wav\tbus\n", ("bus-oslo-7-12-s1.wav", "bus", "oslo-7")),
        (
            "meta/esc50.csv",
            "filename,fold,target,category,esc10,src_file,take\n1-55-A-0.wav,1,0,dog,TRUE,55,A\n",
            ("1-55-A-0.wav", "dog", "55"),
        ),
        (
            "metadata/UrbanSound8K.csv",
            "slice_file_name,fsID,start,end,salience,fold,classID,class\n77-3-0-0.wav,77,58.5,62.5,1,5,3,dog_bark\n",
            ("77-3-0-0.wav", "dog_bark", "77"),
        ),
        ("mine.csv", "Datei;Szene\nmy walk.wav;city centre\n", ("my walk.wav", "city centre", "my walk.wav")),
        ("mine.csv", "walk,park\n", ("walk", "park", "walk")),
        ("labels.txt", "walk.wav park\n", ("walk.wav", "park", "walk.wav")),
    ],
)
def test_reader_recognizes_public_dataset_layouts(name, content, expected):
    write_file(f"set/{name}", content)
    labels, rows = read_labels("set")
    assert (rows, labels.has_segments) == ([expected], False)


def test_tau_layout_provides_devices_locations_and_folds():
    names = [f"audio/bus-oslo-{index}-1-{device}.wav" for index, device in enumerate("abc")]
    write_rows(
        "set/meta.csv",
        [
            ["filename", "scene_label", "identifier", "source_label"],
            *([name, "bus", name[10:16], name[-5]] for name in names),
        ],
        "\t",
    )
    write_rows("set/evaluation_setup/fold1_train.csv", [["filename", "scene_label"], [names[0], "bus"]], "\t")
    write_rows("set/evaluation_setup/fold1_test.csv", [["filename"], [names[2]]], "\t")
    labels, _ = read_labels("set")
    assert (labels.folds[1].train.tolist(), labels.folds[1].test.tolist()) == ([0], [2])
    assert labels.clips.select(["device", "location"]).to_pylist()[2] == {"device": "c", "location": "oslo-2"}
    assert read_labels("set/evaluation_setup/fold1_test.csv")[1] == [(names[2], "bus", "oslo-2")]


def test_labels_are_read_from_parquet_directories_and_patterns():
    pq.write_table(pa.table({"path": ["a.wav"], "class": [7], "site": ["x"]}), "labels.parquet")
    assert read_labels("labels.parquet", group_by="site")[1] == [("a.wav", "7", "x")]
    for name in "set/bus/bus01.wav", "set/park/tube01.wav":
        write_file(name, "")
    assert [row[1] for row in read_labels("set")[1]] == ["bus", "park"]
    assert [row[1:] for row in read_labels("set", label_regex="^[a-z]+", group_by=r"(\d+)\.wav")[1]] == [
        ("bus", "01"),
        ("tube", "01"),
    ]
    with pytest.raises(AsctoolError, match=r"finds nothing in park/tube01\.wav"):
        read_labels("set", label_regex="bus")


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("train,test,val", {1: [1]}),
        ("train,test,validate", {1: [1]}),
        ("fold2,,fold10", {2: [0], 10: [2]}),
        ("0,1.0,0", {0: [0, 2], 1: [1]}),
        ("B,A,B", {1: [1], 2: [0, 2]}),
    ],
)
def test_fold_column_defines_test_sets(column, expected):
    write_rows(
        "l.csv",
        [["file", "label", "fold"], *([f"{index}.wav", "a", fold] for index, fold in enumerate(column.split(",")))],
    )
    assert {fold_number: fold.test.tolist() for fold_number, fold in read_labels("l.csv")[0].folds.items()} == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "file,label\na.wav,Park\n\nb.wav,park\n",
            "labels differ only in letter case or spelling in rows 2 (Park), 4 (park)",
        ),
        ("Title\nfile,label\na.wav,bus\nb.wav,bus\na.wav,car\n", "a.wav has two labels in rows 3 (bus), 5 (car)"),
        ("file,label\na.wav,bus\n,car\n", "the file name is empty in row 3"),
        (
            "file,start,end,label\na.wav,0,9,bus\na.wav,5,20,car\n",
            "two labels at the same time in rows 2 (bus), 3 (car)",
        ),
        ("file,label,fold\na.wav,bus,1\nb.wav,car,#N/A\n", "the fold is not an integer in row 3 (#N/A)"),
        ("3\t2\tbus\n", "the segment times are invalid in row 1"),
        (
            "file,place\na.wav,bus\n",
            "the columns are file (a.wav), place (bus); check this reading, and pass --columns file=file,label=place",
        ),
        ("a.wav,bus,1\nb.wav,car,2\n", "no column is recognized as the label"),
    ],
)
def test_invalid_label_file_error_identifies_cause_and_rows(content, message):
    with pytest.raises(AsctoolError) as error_info:
        read_labels(write_file("l.csv", content))
    assert message in str(error_info.value)


@pytest.mark.parametrize(
    ("names", "clips", "expected"),
    [
        (["audio/a001_0_30.wav"], ["/data/TUT/audio/a001_0_30.flac"], [0]),
        (["park/001.wav", "bus/001.wav"], ["x/bus/001.wav", "x/park/001.wav"], [1, 0]),
        (["park/001.wav", "bus/002.wav"], ["bus/001.wav", "bus/002.wav"], [-1, 1]),
        (["park/001.wav"], ["bus/001.wav", "car/001.wav"], [-1]),
        (["ark/001.wav", "2.wav"], ["park/001.wav", "2.wav"], [-1, 1]),
        (["old/a.wav", "old/b.wav"], ["new/b.wav", "new/a.wav"], [1, 0]),
        (["a.wav", "a.flac"], ["x/a.flac", "x/a.wav"], [1, 0]),
        (["take.1", "take.2"], ["take.2.wav", "take.1.wav"], [1, 0]),
        (["001.wav", "park/001.wav"], ["d/park/001.wav", "d/001.wav"], [1, 0]),
    ],
)
def test_match_names_compares_whole_path_components(names, clips, expected):
    assert match_names(to_string_array(names), to_string_array(clips), "x").tolist() == expected


def test_match_names_rejects_name_that_matches_two_clips():
    with pytest.raises(AsctoolError, match=r"001\.wav matches several clips \(bus/001\.wav, park/001\.wav\)"):
        match_names(to_string_array(["001.wav"]), to_string_array(["bus/001.wav", "park/001.wav"]), "x")
