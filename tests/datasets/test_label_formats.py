"""Reading of segments, workbooks, Audacity tracks and Raven tables, and rejection of ambiguous label files."""

import datetime
import json
from itertools import accumulate
from pathlib import Path

import hypothesis
import pyarrow as pa
import pytest
import xlsxwriter
from helpers import run_cli, run_expecting_error, write_rows, write_scene
from hypothesis import strategies as st

import asctool
from asctool.datasets.labels.reader import LabelOptions
from asctool.files.names import normalize_class_name
from asctool.files.tables.writer import write_batches

RAVEN_HEADER = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\t"
RAVEN_VIEW = "\tSpectrogram 1\t1\t"
TWO_SEGMENTS = [("a", 0, 10, "hum"), ("a", 10, 20, "hiss")]


def write_text_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return path


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "default_date_format": "h:mm:ss"}) as workbook:
        for title, rows in sheets.items():
            sheet = workbook.add_worksheet(title)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    return path


def read_segments(*paths, **options):
    """Return the sorted (clip stem, start_s, end_s, class) tuples of the label files at `paths`."""
    labels = LabelOptions.from_arguments(paths, **options).read()
    files = [name.removesuffix(".wav") for name in labels.clips["file"].to_pylist()]
    spans = labels.spans
    rows = zip(spans.clip, spans.start_s.round(6), spans.end_s.round(6), spans.label)
    return sorted((files[clip], start, end, labels.classes[label]) for clip, start, end, label in rows)


@pytest.mark.parametrize(
    "text",
    [
        "file,onset_s,offset_s,label\na.wav,0,10,hum\na.wav,10,20,hiss\n",
        "file,start_seconds,stop_seconds,label\na.wav,0,10,hum\na.wav,10,20,hiss\n",
        "file,onset,duration,label\na.wav,0,10,hum\na.wav,10,10,hiss\n",
        "file,offset,duration,label\na.wav,0,10,hum\na.wav,10,10,hiss\n",
        "Aufnahme,StartTime,EndTime,label\na.wav,0:00,0:10,hum\na.wav,0:10,20,hiss\n",
        "file,Start (ms),End (ms),label\na.wav,0,10000,hum\na.wav,10000,20000,hiss\n",
        'file,start,end,label\na.wav,"0,000","10,000",hum\na.wav,"10,000","20,000",hiss\n',
        "filename\tonset\toffset\tevent_label\na.wav\t0\t10\thum\na.wav\t10\t20\thiss\n",
        "0.00E+00\t1.00E+01\thum\n1.00E+01\t2.00E+01\thiss\n",
        "0:00:00\t0:00:10\thum\n0:00:10\t0:00:20\thiss\n",
        "0.000000\t10.000000\thum\n\\\t100.0\t900.0\n4.000000\t4.000000\n10.000000\t20.000000\thiss\n",
        f"{RAVEN_HEADER}Species\n1{RAVEN_VIEW}0\t10\thum\n2{RAVEN_VIEW}10\t20\thiss\n",
        f"{RAVEN_HEADER}Annotation\tHabitat\tNotes\n1{RAVEN_VIEW}0\t10\t\thum\tfaint\n2{RAVEN_VIEW}10\t20\t\thiss\n",
        f'{RAVEN_HEADER}Annotation\tNotes\n1{RAVEN_VIEW}0\t10\thum\t"loud\n2{RAVEN_VIEW}10\t20\thiss\n',
        f"{RAVEN_HEADER}Annotation\n1\tWaveform 1\t1\t0\t10\thum\n1{RAVEN_VIEW}0\t10\thum\n2{RAVEN_VIEW}10\t20\thiss\n",
        (
            f"{RAVEN_HEADER}Begin File\tFile Offset (s)\tTag\n"
            f"1{RAVEN_VIEW}60\t70\ta.wav\t0\thum\n2{RAVEN_VIEW}70\t80\ta.wav\t10\thiss\n"
        ),
    ],
)
def test_reader_parses_each_segment_layout(text):
    assert read_segments(write_text_file("a.txt", text)) == TWO_SEGMENTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "file,start,label\na.wav,3,hum\n",
            "add a start and an end, or pass --columns file=file,label=label,ignore=start",
        ),
        ("file,start_sample,end_sample,label\na.wav,0,8000,hum\n", "start_sample has the unit sample"),
        (
            'file,start,end,label\na.wav,0,"1,001",hum\n',
            "end has an ambiguous thousands or decimal separator in row 2 (1,001)",
        ),
        (
            "file;start;end;label\na.wav;0;1.001;hum\nb.wav;0;2,5;hum\n",
            "thousands or decimal separator in row 2 (1.001)",
        ),
        ('file\tlabel\tnotes\na.wav\tbus\t"loud\nb.wav\tcar\tok\n', "is not closed in row 2"),
        ('file,label,notes\na.wav,bus,\nb.wav,bus,"loud\nc.wav,car,"soft\n', "is not closed in row 3"),
        ('file,notes,label\na.wav,",bus\nb.wav,",car\n', "is not closed in row 2"),
        ('file,label\n"a.wav,bus\nb.wav,car\n', "is not closed in row 2"),
        ('fname,labels\na,"Hum,Machine"\nb,Hiss\n', "the label is a list in row 2 (Hum,Machine)"),
        ("file,label\na,Hum;Machine\nb,Hiss;Machine\n", "the label is a list in rows 2"),
        ('file,label\na,"bus, rain"\nb,bus\n', "the label is a list in row 2"),
        ('id,audio,label\n1,a.wav,"[{""start"":0,""labels"":[""hum""]}]"\n', "the label is a list in row 2"),
        ("file,label\na,['hum']\n", "the label is a list in row 2"),
        ('{"file":"a.wav","label":["hum"]}\n', "the column label contains lists"),
        ("file,label\na.wav,bus\nb.wav,#N/A\n", "spreadsheet error value in row 3 (#N/A)"),
        (
            f"{RAVEN_HEADER}Begin File\tTag\n1{RAVEN_VIEW}0\t10\ta.wav\thum\n2{RAVEN_VIEW}10\t20\tb.wav\thiss\n",
            "no column File Offset",
        ),
        (f"{RAVEN_HEADER}File Offset (s)\tTag\n1{RAVEN_VIEW}60\t70\t0\thum\n", "no column Begin File"),
        (
            f"{RAVEN_HEADER}Begin File\tEnd File\tTag\n1{RAVEN_VIEW}0\t70\ta.wav\tb.wav\thum\n",
            "extends into another file in row 2 (b.wav)",
        ),
        (f"{RAVEN_HEADER}Habitat\tWeather\n1{RAVEN_VIEW}0\t10\tpark\train\n", "no column is recognized as the label"),
        ("0\t5\tbus\nn/a\t9\tcar\n", "start is not a number in row 2 (n/a)"),
        ('# May\n{"file":"a.wav","label":"hum","fold":1}\n', "cannot be read (JSON"),
        ("3\t3\tbus\n", "labels no clip or time interval"),
        pytest.param("file,label,n\na.wav,bus," + "x" * (520 << 10), "row 2 is longer than 256 KiB", id="long row"),
    ],
)
def test_info_rejects_ambiguous_label_file(text, message):
    assert message in run_expecting_error("info", write_text_file("a.txt", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.wav,bus\nb.wav, \nc.wav,\n", "the label is empty in rows 3, 4; ignored 2 rows as unlabelled"),
        ("0\t3\tbus\n4\t4\thorn\n", "ignored a point label (zero duration) in row 2"),
        ("file,class,tag\na.wav,bus,loud\n", "from the column class"),
    ],
)
def test_info_reports_ignored_columns_and_rows(text, message):
    assert message in run_cli("info", write_text_file("a.txt", text)).stderr


def test_quoted_cells_can_contain_commas_and_line_breaks():
    rows = [["file", "label", "notes"], ["a", "Inside, small room", "wind,\nrain"], ["b", "Inside, hall", 'a 5" bell']]
    assert LabelOptions.from_arguments(write_rows("l.csv", rows)).read().classes == [
        "Inside, hall",
        "Inside, small room",
    ]


@pytest.mark.parametrize(("labels", "expected"), [(["caf\xe9", "cafe\u0301"], "caf\xe9"), (["\u0391"], "\u0391")])
def test_reader_merges_unicode_variants_and_preserves_non_ascii_classes(labels, expected):
    assert {
        row[-1] for row in read_segments(write_text_file("a.txt", "".join(f"0\t1\t{label}\n" for label in labels)))
    } == {expected}


def test_label_column_option_selects_class_column():
    for text in "file,label,Habitat type\na.wav,x,marsh\n", "Datei;Ort;Habitat type\na.wav;x;marsh\n":
        assert LabelOptions.from_arguments(
            write_text_file("l.csv", text), label_column="habitat type"
        ).read().classes == ["marsh"]
    assert "label=biome: no label file has all these columns" in run_expecting_error(
        "info", "l.csv", "--label-column", "biome"
    )


def test_all_commands_reject_segments_past_end_of_file():
    write_scene("d/a.wav", duration_s=2)
    asctool.extract("d", "store")
    predictions = write_rows("p.csv", [["file", "level", "start_s", "end_s", "label"], ["a.wav", "segment", 0, 2, "x"]])
    commands = ("info", "d"), ("train", "store", "--recipe", "instant", "-o", "m"), ("evaluate", predictions)
    write_text_file("ms.csv", "file,start,end,label\na.wav,0,1000,x\na.wav,1000,2000,y\n")
    write_text_file("rounded.csv", "file,start,end,label\na.wav,0,1,x\na.wav,1,2.9,y\n")
    for command in commands:
        assert "in rows 2 (a.wav: 1000 s of 2 s), 3 (a.wav: 2000 s of 2 s)" in run_expecting_error(
            *command, "--labels", "ms.csv"
        )
        run_cli(*command, "--labels", "rounded.csv")


def test_raven_table_labels_clip_in_same_directory():
    for site in "north", "south":
        write_scene(f"d/{site}/a.wav", duration_s=0.1)
        write_text_file(
            f"d/{site}/a.Table.1.selections.txt", f"{RAVEN_HEADER}Annotation\n1{RAVEN_VIEW}0\t10\t{site[0]}\n"
        )
    assert read_segments("d") == [("north/a", 0, 10, "n"), ("south/a", 0, 10, "s")]
    write_text_file("d/south/a.txt", "10\t20\tS\n")
    assert "(s), 1 of d/south/a.txt (S)" in run_expecting_error("info", "d", "--labels", "d")


def test_timeline_is_read_as_labels_only_from_directory_without_clips():
    timeline = write_rows("p.csv", [["file", "start_s", "end_s", "p_x", "p_y"], ["a.wav", 0, 9, 1, 0]])
    run_cli("aggregate", timeline, "--timeline", "--format", "raven", "-o", "d/a.txt")
    assert read_segments("d") == [("a", 0, 9, "x")]
    write_text_file("d/a.wav", "")
    assert "passed to --labels: d/a.txt" in run_cli("evaluate", timeline, "--labels", "d", exit_code=1).stderr


def test_reader_selects_workbook_sheet_and_rejects_invalid_workbooks():
    rows = [["Survey"], [], ["File", "Start", "End", "Label"], ["a.wav", 0, datetime.time(0, 0, 10), "hum"]]
    rows.append(["a.wav", "10", 20.0, "hiss"])
    write_scene("d/day1/a.wav", duration_s=0.1)
    write_workbook("d/labels.xlsx", Notes=[["Recorded in May"]], Labels=rows, Empty=[])
    assert read_segments("d") == TWO_SEGMENTS
    assert "several sheets (May, June)" in run_expecting_error("info", write_workbook("two.xlsx", May=rows, June=rows))
    assert "empty in row 6" in run_cli("info", write_workbook("gap.xlsx", A=[*rows, ["a.wav", 20, 30]])).stderr
    assert "cannot be read as a workbook" in run_expecting_error("info", write_text_file("d/labels.xlsx", "PK\3\4"))


def test_evaluate_reads_workbooks_and_expands_merged_cells():
    with xlsxwriter.Workbook("l.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["file", "a.wav", "b.wav"])
        sheet.write("B1", "label")
        sheet.merge_range("B2:B3", 7)
    write_workbook("p.xlsx", A=[["file", "p_7", "p_8"], ["a.wav", 0.9, 0.1], ["b.wav", 0, 1]])
    assert run_cli("evaluate", "p.xlsx", "--labels", "l.xlsx", "--json").json["accuracy"] == 0.5


def test_json_dates_remain_strings():
    rows = [{"file": "a.wav", "label": None}, {"file": "b.wav", "label": "2024-05-01"}]
    for start_index in 0, 1:
        write_text_file("p.jsonl", "".join(json.dumps(row) + "\n" for row in rows[start_index:]))
        assert run_cli("ensemble", "p.jsonl", "p.jsonl").rows[-1]["label"] == "2024-05-01"
    assert LabelOptions.from_arguments("p.jsonl").read().classes == ["2024-05-01"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_large_table_must_be_utf8(encoding, monkeypatch):
    monkeypatch.setattr("asctool.files.tables.raw_reader._MAX_DECODED_BYTES", 10)
    Path("l.csv").write_text("file,label\na.wav,café\n", encoding=encoding)
    assert "save it as UTF-8" in run_expecting_error("info", "l.csv")


@pytest.mark.parametrize("start", ["", "NaN"])
def test_prediction_row_with_end_but_no_start_is_rejected(start):
    write_rows("p.csv", [["file", "start_s", "end_s", "label"], ["a.wav", 0, 5, "bus"], ["a.wav", start, 9, "car"]])
    assert "the start is empty in row 3" in run_expecting_error("aggregate", "p.csv", "--method", "vote")


def test_plot_rejects_audio_file_as_table():
    assert "clip.mp3: is a clip, not a table; run `asctool predict`" in run_expecting_error(
        "plot", write_scene("clip.mp3", duration_s=0.1), "-o", "a.png"
    )


def test_raven_output_contains_selected_channel(model):
    arguments = "predict", write_scene("a.wav"), "-m", model, "--timeline", "--format", "raven"
    assert [run_cli(*arguments, *options).rows[0]["Channel"] for options in ((), ("--channel", 2))] == ["1", "2"]


@st.composite
def generate_segments(draw, names):
    """Generate sorted segments with gaps for up to three files, with millisecond precision."""
    classes = draw(st.lists(names, min_size=1, max_size=4, unique_by=normalize_class_name))
    rows = []
    for file in "abc"[: draw(st.integers(1, 3))]:
        steps = draw(st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 4_000_000)), min_size=1, max_size=4))
        edges = [edge / 1000 for edge in accumulate(length for step in steps for length in step)]
        rows += [(file, start, end, draw(st.sampled_from(classes))) for start, end in zip(edges[::2], edges[1::2])]
    return rows


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    generate_segments(st.sampled_from(["bus", "01", "NA", "7", "café", "city centre", 'a 5" bell', "=x", "a/b"]))
)
def test_all_label_formats_yield_equal_segments(rows):
    table = [["file", "start", "end", "label"], *([f"{file}.wav", *rest] for file, *rest in rows)]
    files = sorted({file for file, *_ in rows})
    tracks = dict.fromkeys(files, "")
    tables = dict.fromkeys(files, f"{RAVEN_HEADER}Annotation\n")
    multi_file_rows = ""
    for selection_id, (file, start, end, label) in enumerate(rows, 1):
        tracks[file] += f"{start:.6f}\t{end:.6f}\t{label}\n"
        tables[file] += f"{selection_id}{RAVEN_VIEW}{start}\t{end}\t{label}\n"
        offset_s = 20_000.123 * files.index(file)
        multi_file_rows += (
            f"{selection_id}{RAVEN_VIEW}{offset_s + start}\t{offset_s + end}\t{file}.wav\t{start}\t{label}\n"
        )
    assert read_segments(write_rows("l.csv", table)) == rows
    assert read_segments(write_workbook("l.xlsx", Labels=table)) == rows
    assert read_segments(*(write_text_file(f"{file}.txt", text) for file, text in tracks.items())) == rows
    assert (
        read_segments(*(write_text_file(f"{file}.Table.1.selections.txt", text) for file, text in tables.items()))
        == rows
    )
    assert (
        read_segments(
            write_text_file("all.txt", f"{RAVEN_HEADER}Begin File\tFile Offset (s)\tAnnotation\n{multi_file_rows}")
        )
        == rows
    )


SPECIAL_LABELS = [
    '"',
    '"hi"',
    'say "hi"',
    "a,b",
    "a",
    "['a']",
    "#N/A",
    "'=1",
    "\\",
    "file",
    "Annotation",
    "x.wav",
    "1,001",
]
PRINTABLE_TEXT = st.text(st.characters(exclude_categories=["C", "Z"], include_characters=" "), min_size=1, max_size=8)


@hypothesis.given(generate_segments(st.sampled_from(SPECIAL_LABELS) | PRINTABLE_TEXT.map(str.strip).filter(bool)))
def test_raven_and_audacity_outputs_round_trip(rows):
    for output_format, name, expected in (
        ("raven", "all.txt", rows),
        ("audacity", "a.txt", [row for row in rows if row[0] == "a"]),
    ):
        columns = dict(zip(("file", "start_s", "end_s", "label"), zip(*expected)))
        with open(name, "wb") as file:
            write_batches([pa.table(columns)], file, output_format, {})
        assert read_segments(name) == expected
        assert all(f"\t{label}" in Path(name).read_text(encoding="utf-8") for *_, label in expected)


def test_info_rejects_workbook_that_exceeds_cell_limit():
    with xlsxwriter.Workbook("labels.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["file", "label"])
        sheet.write(1_000_000, 16_000, "oops")
    assert "exceeds the limit of 30,000,000 cells" in run_expecting_error("info", "labels.xlsx")
