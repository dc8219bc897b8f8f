"""The figures of `plot`, and the HTML report of `evaluate`."""

import io
import re
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows, write_scene

import asctool
from asctool.datasets.labels.reader import LabelOptions
from asctool.stages.plot import plot


def extract_svg_texts(svg):
    return {element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")}


def plot_to_svg(path, labels=None, **options):
    """Plot `path` to out.svg, and return the set of text strings in the figure."""
    plot(path, "out.svg", LabelOptions.from_arguments(labels), force=True, **options)
    return extract_svg_texts(Path("out.svg").read_bytes())


def test_plot_store_shows_each_view_of_clip():
    asctool.extract([write_scene("a.wav"), write_scene("$b_$.wav")], "store", views=["ms", "bs:21x11"])
    assert {"ms, mid", "ms, side", "bs:21x11", "$b_$.wav", "Hz", "1k", "dB"} <= plot_to_svg("store", clip="$b_$")
    run_cli("plot", "store", "-o", "views.png")
    assert Path("views.png").read_bytes().startswith(b"\x89PNG")
    assert "choose from png, svg, pdf" in run_expecting_error("plot", "store", "-o", "views.bmp", exit_code=2)


def test_plot_model_shows_training_curves_and_five_tsne_panels(dataset, store):
    asctool.train(store, "model", labels=dataset, fold=1, recipe="han2016", epochs=2, overrides={"width": 0.125})
    assert {"Training loss", "Validation accuracy", "fold1-seed0"} <= plot_to_svg("model")
    assert {"Block 1", "Block 2", "Block 3", "Block 4", "Softmax", "beach"} <= plot_to_svg("model", dataset, tsne=store)


def test_plot_table_shows_timeline_or_scores(dataset, store, fold_models):
    asctool.predict(write_scene("20240501_063000.wav", "bus", 9), fold_models, windows=True, output="windows.csv")
    assert {"bus", "06:30:00", "2024-05-01", "confidence 0.6"} <= plot_to_svg("windows.csv")
    asctool.predict(store, fold_models, held_out=True, output="clips.csv")
    assert {"Confusion (clips)", "Recall", "Fold", "office"} <= plot_to_svg("clips.csv", dataset)
    assert "Fold" not in plot_to_svg("clips.csv", dataset, figure="reliability")


def test_evaluation_report_embeds_media_and_escapes_names():
    html_label = '<script>alert("$x")</script>'
    write_scene("set/<b>1.wav")
    write_rows("set/labels.csv", [["file", "label"], ["<b>1.wav", html_label], ["2.wav", "park"], ["3.wav", "park"]])
    rows = [["file", f"p_{html_label}", "p_park"], ["<b>1.wav", 0.3, 0.7], ["2.wav", 0.9, 0.1], ["3.wav", 0, 1]]
    run_cli("evaluate", write_rows("table.csv", rows), "--labels", "set", "--include-speech", "--report", "report.html")
    page = Path("report.html").read_text()
    assert not re.search(r"<script|<b>", page)
    assert page.index("2.wav") < page.index("&lt;b&gt;1.wav")
    sources = re.findall(r'src="([^,"]*),([^"]*)"', page)
    assert [media_type for media_type, _ in sources] == ["data:audio/mpeg;base64"]
    figures = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    assert len(figures) == 4 and html_label in extract_svg_texts(figures[1])
    assert soundfile.info(io.BytesIO(b64decode(sources[0][1]))).duration == pytest.approx(2, abs=0.1)


def test_timeline_separates_hours_that_daylight_saving_time_repeats():
    header = ["file", "start_s", "end_s", "start_time", "timezone", "label"]
    times = "02:00:00+03:00", "03:00:00+03:00", "03:00:00+02:00", "04:00:00+02:00"
    rows = [
        ["a.wav", 3600 * hour, 3600 * (hour + 1), f"2024-10-27T{time}", "Europe/Helsinki", "park"]
        for hour, time in enumerate(times)
    ]
    assert "Time (Europe/Helsinki)" in plot_to_svg(write_rows("table.csv", [header, *rows]))
    assert re.findall(r">(\d\d:00)<", Path("out.svg").read_text()) == ["02:00", "03:00", "03:00", "04:00", "05:00"]


def test_class_color_is_independent_of_other_plotted_classes():
    def get_fill_colors(labels):
        rows = [
            ["x", 5 * index, 5 * index + 5, *(int(label == name) for name in "abc")]
            for index, label in enumerate(labels)
        ]
        plot_to_svg(write_rows("table.csv", [["file", "start_s", "end_s", "p_a", "p_b", "p_c"], *rows]))
        return set(re.findall(r"fill: (#\w+)", Path("out.svg").read_text()))

    assert get_fill_colors("c") < get_fill_colors("bc") < get_fill_colors("abc")


def test_tiny_p_value_is_not_shown_as_zero():
    files = [f"{index}.wav" for index in range(40)]
    labels = write_rows("labels.csv", [["file", "label"], *zip(files, "ab" * 20)])
    baseline = write_rows("baseline.csv", [["file", "label"], *zip(files, "ba" * 20)])
    assert re.search(
        r"baseline.* <0\.001\n", run_cli("evaluate", labels, "--labels", labels, "--against", baseline).stdout
    )
