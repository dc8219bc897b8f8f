"""The rule for the columns of label tables, and the option `--columns`."""

import json
import re
import shlex
import subprocess
import zipfile
from pathlib import Path

import pytest
import xlsxwriter
from helpers import run_cli, run_expecting_error, write_rows, write_scene

import asctool
from asctool.datasets.labels.reader import LabelOptions
from asctool.errors import AsctoolError
from asctool.files.model import read_model

INFINITY = float("inf")
WHOLE_CLIPS = [("a", 0, INFINITY, "bus"), ("b", 0, INFINITY, "park")]
SEGMENTS = [("a", 0, 2.5, "bus"), ("a", 2.5, 6, "park")]


def write_text(text, path="a.csv"):
    Path(path).write_text(text, encoding="utf-8")
    return path


def read_spans(*paths, **options):
    """Return the sorted (clip stem, start_s, end_s, class) tuples of the label files at `paths`."""
    labels = LabelOptions.from_arguments(paths, **options).read()
    stems = [name.removesuffix(".wav") for name in labels.clips["file"].to_pylist()]
    spans = labels.spans
    rows = zip(spans.clip, spans.start_s, spans.end_s, spans.label)
    return sorted((stems[clip], start_s, end_s, labels.classes[label]) for clip, start_s, end_s, label in rows)


def get_suggestions(path, **options):
    """Return the shell text of each value of `--columns` in the error for the label file `path`."""
    with pytest.raises(AsctoolError, match="the columns are") as error_info:
        read_spans(path, **options)
    return str(error_info.value).partition("pass --columns ")[2].split(" or else --columns ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.wav,train,bus\nb.wav,test,park\n", WHOLE_CLIPS),
        ("a.wav,north,bus\nb.wav,north,park\n", WHOLE_CLIPS),
        ("Datei,Ort,Klasse\na.wav,north,bus\nb.wav,south,park\n", WHOLE_CLIPS),
        ("Datei,Ort,Klasse\na.wav,site1,bus\nb.wav,site2,park\n", WHOLE_CLIPS),
        ("file,label,category\na.wav,bus,city\nb.wav,park,city\n", WHOLE_CLIPS),
        *(
            (f"file,{headers},label\na.wav,0,2.5,bus\na.wav,2.5,6,park\n", SEGMENTS)
            for headers in ("t0,t1", "xmin,xmax", "in,out", "Anfang,Ende", "seg_start,seg_end")
        ),
        ("file,a,b,label\na.wav,0:00,0:02.5,bus\na.wav,0:02.5,0:06,park\n", SEGMENTS),
        ("file,timestamp,duration,label\na.wav,0,2.5,bus\na.wav,2.5,3.5,park\n", SEGMENTS),
        ("Datei;Anfang;Ende;Klasse\na.wav;0;2,5;bus\na.wav;2,5;6;park\n", SEGMENTS),
        ("file,start,end,onset,offset,label\na.wav,0,2.5,1,2,bus\na.wav,2.5,6,3,4,park\n", SEGMENTS),
        ("segment_id\tstart_time_seconds\tend_time_seconds\tlabel\na\t0\t2.5\tbus\na\t2.5\t6\tpark\n", SEGMENTS),
        (
            '{"id": "a-0", "recording_id": "a", "start": 0, "duration": 2.5, "channel": 0, "text": "bus"}\n'
            '{"id": "a-1", "recording_id": "a", "start": 2.5, "duration": 3.5, "channel": 0, "text": "park"}\n',
            SEGMENTS,
        ),
        ("0.000000000,0,2.500000000,bus\n2.500000000,1,3.500000000,park\n", SEGMENTS),
        ("TIME,VALUE,DURATION,LABEL\n0.0,0,2.5,bus\n2.5,1,3.5,park\n", SEGMENTS),
        (
            "INDIR,IN FILE,OUT FILE FS,OFFSET,DURATION,TIME,AUTO ID*\n"
            "D:,a.wav,,0,2.5,22:00:00,bus\nD:,a.wav,,2.5,3.5,22:00:02,park\n",
            SEGMENTS,
        ),
        ("file,label,state\na.wav,bus,PRESENT\na.wav,car,NOT_PRESENT\nb.wav,park,PRESENT\n", WHOLE_CLIPS),
    ],
)
def test_ambiguous_table_is_rejected_with_option_that_reads_it(text, expected):
    (columns,) = shlex.split(get_suggestions(write_text(text))[0])
    assert read_spans("a.csv", columns=columns) == expected


@pytest.mark.parametrize(
    "text",
    [
        "file,label,min_temp,max_temp\na.wav,bus,3,9\nb.wav,park,4,12\n",
        "file,label,from,to\na.wav,bus,Oslo,Rome\nb.wav,park,Rome,Rome\n",
        "file,label,start,end\na.wav,bus,2024-05-01 06:30,2024-05-01 06:31\nb.wav,park,,\n",
        "file,label,offset\na.wav,bus,3\nb.wav,park,4\n",
    ],
)
def test_suggestion_can_ignore_columns_that_look_like_times(text):
    assert read_spans("a.csv", columns=get_suggestions(write_text(text))[-1]) == WHOLE_CLIPS


@pytest.mark.parametrize(
    "text",
    [
        "a.wav,bus,r1\nb.wav,park,r2\n",
        "bus,a.wav\npark,b.wav\n",
        "id,label\na,bus\nb,park\n",
        "Datei,Ort,label\na.wav,north,bus\nb.wav,north,park\n",
        "file,label,duration,sample_rate,lat,lon\na.wav,bus,10,44100,37,127\nb.wav,park,9,44100,37,127\n",
        "file,label,start_time,time\na.wav,bus,2024-05-01 06:30,06:30\nb.wav,park,2024-05-01 07:30,07:30\n",
        "file,label,present\na.wav,bus,PRESENT\na.wav,car,NOT_PRESENT\nb.wav,park,PRESENT\nc.wav,car,0\n",
        "file,label\nc.wav,\na.wav,bus\nb.wav,park\n",
        '[{"file": "a.wav", "label": "bus"}, {"file": "b.wav", "label": "park"}]',
    ],
)
def test_table_with_one_reading_needs_no_option(text):
    assert read_spans(write_text(text)) == WHOLE_CLIPS


@pytest.mark.parametrize("header", ["$(touch x) `touch x`", 'it\'s "a" class; !', "a,b=c", "two\nlines", "?,", "2"])
def test_suggestion_can_be_pasted_into_shell(header):
    write_rows("a.csv", [["file", "site", header], ["a.wav", "x", "bus"], ["b.wav", "x", "park"]])
    command = "printf %s " + get_suggestions("a.csv")[0]
    columns = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True).stdout
    assert read_spans("a.csv", columns=columns) == WHOLE_CLIPS
    assert not Path("x").exists()


def test_columns_apply_only_to_tables_that_they_fit():
    paths = (
        write_text("a.wav,north,bus\n", "headerless.csv"),
        write_text("Datei,Klasse,Ort\nb.wav,park,south\n", "german.csv"),
        write_text("file,label,site\nc.wav,car,west\n", "standard.csv"),
    )
    spans = read_spans(*paths, columns=["file=1,label=3", "file=Datei,label=Klasse"])
    assert spans == [*WHOLE_CLIPS, ("c", 0, INFINITY, "car")]
    assert read_spans("standard.csv", columns={"label": 3})[0][-1] == "west"


@pytest.mark.parametrize(
    ("columns", "exit_code", "message"),
    [
        ("label=biome", 1, "no label file has all these columns; a.csv has file (a.wav), label (bus)"),
        ("label=9", 1, "no label file has all these columns"),
        ("class=2", 2, "expected ROLE=COLUMN"),
        ("label", 2, "expected ROLE=COLUMN"),
        ("label=1,label=2", 2, "has label twice"),
        ("file=1,label=1", 2, "assigns two roles"),
    ],
)
def test_invalid_columns_option_is_rejected(columns, exit_code, message):
    write_text("file,label\na.wav,bus\n")
    assert message in run_expecting_error("info", "a.csv", "--columns", columns, exit_code=exit_code)


def test_all_commands_accept_columns_option():
    clips = [(f"{scene}{index}.wav", scene) for scene in ("bus", "park") for index in range(2)]
    for index, (name, scene) in enumerate(clips):
        write_scene(f"d/{name}", scene, 0.3, index)
    asctool.extract("d", "store")
    write_rows("l.csv", [["Datei", "Klasse", "Ort"], *([name, scene, "north"] for name, scene in clips)])
    write_rows("p.csv", [["file", "p_bus", "p_park"], *([name, 0.9, 0.1] for name, _ in clips)])
    options = "--labels", "l.csv", "--columns", "file=Datei,label=Klasse"
    run_cli("train", "store", *options, "--recipe", "instant", "--set", "window_s=0.2", "-o", "model")
    assert read_model("model/seed0.npz").settings.classes == ("bus", "park")
    assert [row["clips"] for row in run_cli("info", "d", *options, "--json").json["classes"]] == [2, 2]
    assert run_cli("evaluate", "p.csv", *options, "--by", "Ort", "--json").json["accuracy"] == 0.5
    assert len(run_cli("ensemble", "p.csv", "--method", "select", "--in-sample", *options).rows) == 4
    run_cli("plot", "p.csv", *options, "--figure", "confusion", "-o", "confusion.svg")
    assert "park" in Path("confusion.svg").read_text()


@pytest.mark.parametrize(
    ("header", "values", "unknown_value"),
    [("split", "train test holdout", "holdout"), ("fold", "train tset", "tset"), ("subset", "tr te", "tr")],
)
def test_unknown_split_is_rejected(header, values, unknown_value):
    write_rows("l.csv", [["file", "label", header], *([f"{value}.wav", "bus", value] for value in values.split())])
    assert re.search(rf"the split is unknown in rows? \d \({unknown_value}\)", run_expecting_error("info", "l.csv"))


def test_label_studio_exports_are_read_without_options():
    upload = "/data/upload/1/8f3a1c2b-a.wav"
    regions = [{"start": 0, "end": 2.5, "labels": ["bus"]}, {"start": 2.5, "end": 6, "labels": ["park"]}]
    header = ["annotation_id", "annotator", "audio", "id", "label", "lead_time"]
    local_file = "/data/local-files/?d=%62.wav"
    write_rows("choices.csv", [header, [1, 1, upload, 1, "bus", 4.2], [2, 1, local_file, 2, "park", 5]])
    assert read_spans("choices.csv") == WHOLE_CLIPS
    assert read_spans(write_rows("regions.csv", [header, [1, 1, upload, 1, json.dumps(regions), 4.2]])) == SEGMENTS
    assert (
        read_spans(write_text(json.dumps([dict(zip(header, [1, 1, upload, 1, regions, 4.2]))]), "min.json")) == SEGMENTS
    )
    annotations = [
        {"result": [{"from_name": "label", "value": region} for region in regions]},
        {"was_cancelled": True, "result": [{"from_name": "label", "value": regions[0] | {"labels": ["car"]}}]},
    ]
    tasks = [{"data": {"audio": upload}, "annotations": annotations}, {"data": {"audio": "c.wav"}, "annotations": []}]
    assert read_spans(write_text(json.dumps(tasks), "full.json")) == SEGMENTS


def test_legacy_encoding_is_reported_once():
    Path("labels.csv").write_text("file,label\na.wav,парк\n", encoding="cp1251")
    assert run_cli("info", "labels.csv").stderr.count("is read as Windows-1252") == 1


def test_formatted_blank_cell_does_not_count_towards_workbook_limit():
    with xlsxwriter.Workbook("l.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate([["file", "label"], ["a.wav", "bus"], ["b.wav", "park"]]):
            sheet.write_row(row_index, 0, row)
        sheet.write_blank("AO1048576", None, workbook.add_format({"bold": True}))
    assert read_spans("l.xlsx") == WHOLE_CLIPS


def test_info_identifies_zip_archive():
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("data/bus/a.wav", "")
    assert "is a ZIP archive; extract it" in run_expecting_error("info", "data.zip")
