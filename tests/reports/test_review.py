"""The review form of a report, in a real browser."""

import csv
import io
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from helpers import run_cli, run_expecting_error, write_rows, write_scene
from pages import decode_excerpts, open_review

from asctool.datasets.labels.reader import LabelOptions

INJECTION_LABEL = '=1+1,"</script><b>x'


@pytest.fixture
def windows(model):
    """The path of a table of windows for cards/, whose files have no start times."""
    for scene in "park", "bus":
        write_scene(f"cards/{scene}.wav", scene, duration_s=3)
    run_cli("predict", "cards", "-m", model, "--windows", "-o", "windows.parquet")
    return "windows.parquet"


def download_corrections(page, name="corrections.csv"):
    """Save the review with the `s` key as the file `name`, and return its rows."""
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(name)
    return list(csv.DictReader(io.StringIO(Path(name).read_text("utf-8-sig"), newline="")))


def write_clips(count=12, classes=("Beach", "park")):
    """Write clips.csv, whose least certain rows are 0.wav, 1.wav and so on, and return its path."""
    rows = [[f"{index}.wav", 0.51 + index / 100, 0.49 - index / 100] for index in range(count)]
    return write_rows("clips.csv", [["file", *(f"p_{name}" for name in classes)], *rows])


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def type_label(page, text):
    page.keyboard.press("e")
    page.keyboard.type(text)


def read_states(page):
    """Return the message of each card that has one, by the card's index."""
    messages = page.evaluate("[...document.querySelectorAll('.card output')].map(output => output.textContent)")
    return {index: message for index, message in enumerate(messages) if message}


def get_focused_index(page):
    return page.evaluate("[...document.querySelectorAll('.card')].indexOf(document.activeElement)")


def wait_for_playback(page, card_indices):
    """Wait until exactly the cards with `card_indices` are playing."""
    page.wait_for_function(
        """expected => [...document.querySelectorAll('.card audio')]
            .every((audio, index) => audio.paused !== expected.includes(index))""",
        arg=card_indices,
        timeout=5000,
    )


def test_corrected_labels_train_model(page, dataset):
    for index, scene in enumerate(["park", "park", "bus", "street"]):
        write_scene(f"new/{index}.wav", scene, recording_index=50 + index)
    run_cli("predict", "new", "-o", "scenes.csv")
    open_review(page, "scenes.csv")
    for name, label in ("new/0.wav", "Garden"), ("new/1.wav", "garden"):
        page.locator(".card", has_text=name).focus()
        page.keyboard.press("e")
        page.keyboard.type(f"{label}\n")
    assert page.inner_text("#progress") == "2 of 4 reviewed, 2 changed"
    assert {(row["file"], row["label"]) for row in download_corrections(page)} == {
        ("new/0.wav", "Garden"),
        ("new/1.wav", "Garden"),
    }

    park_files = [line.split()[0] for line in (dataset / "meta.txt").read_text().splitlines() if "\tpark" in line]
    shutil.copytree(dataset, "data", ignore=lambda *_: [Path(name).name for name in park_files])
    Path("new/0.wav").rename("new/renamed.wav")  # `train` finds the reviewed audio by its `audio_id`.
    run_cli("extract", "data", "new", "--embedding", "builtin", "-o", "feats")
    run_cli("train", "feats", "--labels", "data", "--labels", "corrections.csv", "-o", "model")
    assert (
        run_cli("predict", write_scene("later.wav", "park", recording_index=50), "-m", "model").rows[0]["label"]
        == "Garden"
    )


def test_keyboard_shortcuts_play_confirm_select_and_undo(page, windows):
    open_review(page, windows)
    for key in "j", " ":
        page.keyboard.press(key)
    page.wait_for_function("() => document.querySelector('.card audio').currentTime > 0")
    for key in "Enter", "2", "Enter", "k", "u":
        page.keyboard.press(key)
    confirmed_row, changed_row = download_corrections(page)
    assert (confirmed_row["review"], changed_row["review"]) == ("confirmed", "changed")
    assert list(confirmed_row) == ["file", "audio_id", "start_s", "end_s", "label", "review"]
    assert confirmed_row["file"] in ("cards/bus.wav", "cards/park.wav")
    assert LabelOptions.from_arguments("corrections.csv").read().has_segments
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_names_and_labels_are_escaped_in_page_and_csv(page):
    name = "@cmd/<img src=x onerror=alert(1)> 20240501_063000.wav"
    rows = [
        ["file", "start_s", "end_s", f"p_{INJECTION_LABEL}", "p_b"],
        [name, 0, 5, 0.6, 0.4],
        ["-b.wav", 0, 5, 0.1, 0.9],
    ]
    open_review(page, write_rows("<i>.tsv", rows, "\t"), "--site", "(.*)")
    assert page.locator("img[src=x], b > b, h1 i").count() == 0
    assert INJECTION_LABEL in page.inner_text(".card >> nth=0") and name in page.inner_text(".card >> nth=0")
    for key in "j", "Enter", "Enter":
        page.keyboard.press(key)
    assert [cell[0] for row in download_corrections(page) for cell in row.values()] == ["'", "'", "'", "b"]
    labels = LabelOptions.from_arguments("corrections.csv").read()
    assert (labels.classes, labels.clips["file"].to_pylist()) == ([INJECTION_LABEL, "b"], [name, "-b.wav"])


@pytest.mark.parametrize("page_fixture", ["page", "firefox_page"])
def test_answers_persist_across_reloads_and_reports(request, windows, page_fixture):
    page = request.getfixturevalue(page_fixture)
    open_review(page, windows, "--excerpts", 0)
    press_keys(page, "j", "Enter", "Enter")
    type_label(page, "garden\n")
    press_keys(page, "j", "Enter")
    states = read_states(page)
    page.reload()
    assert (read_states(page), get_focused_index(page)) == (states, 3)
    assert len(states) == 4 and states[2] == "changed to garden"
    saved_rows = download_corrections(page)

    open_review(page, windows, "--excerpts", 1)
    assert (
        page.evaluate("document.getElementById('progress').textContent")
        == "1 of 1 reviewed, 0 changed, and 3 from other reports"
    )
    assert sorted(map(str, download_corrections(page))) == sorted(map(str, saved_rows))


def test_answers_follow_audio_and_not_file_name(page, model):
    for path, scene in ("first/a.wav", "park"), ("second/a.wav", "bus"), ("second/renamed.wav", "park"):
        write_scene(path, scene)
    for card in "first", "second":
        run_cli("predict", card, "-m", model, "--relative-to", card, "-o", f"{card}.csv")
    open_review(page, "first.csv", "--excerpts", 0)
    press_keys(page, "j")
    type_label(page, "garden\n")
    open_review(page, "second.csv", "--excerpts", 0)
    assert [(row["file"], row["label"]) for row in download_corrections(page)] == [("renamed.wav", "garden")]


def test_saved_file_omits_unrelated_and_overlapped_answers(page):
    for file, ranges, label in (
        ("other.wav", [(5, 9)], "x"),
        ("a.wav", [(0, 5), (5, 10)], "x"),
        ("a.wav", [(7, 12)], "y"),
    ):
        rows = [[file, start_s, end_s, label] for start_s, end_s in ranges]
        open_review(page, write_rows("t.csv", [["file", "start_s", "end_s", "label"], *rows]), "--excerpts", 0)
        press_keys(page, "j", "Enter", "Enter")
    assert [list(row.values())[:4] for row in download_corrections(page)] == [
        ["a.wav", "7", "12", "y"],
        ["a.wav", "0", "5", "x"],
    ]


def test_double_click_at_bottom_edge_and_held_enter_each_answer_one_row(page):
    open_review(page, write_clips(), "--excerpts", 0)
    button = page.locator(".confirm").nth(6)
    button.evaluate("button => button.scrollIntoView({ block: 'end' })")
    box = button.bounding_box()
    page.mouse.dblclick(box["x"] + 5, box["y"] + 5, delay=20)
    assert (read_states(page), button.bounding_box()) == ({6: "confirmed"}, box)
    press_keys(page, "u")
    assert read_states(page) == {}
    for target in page.locator(".card").first, page.locator(".confirm").nth(3):
        target.focus()
        for _ in range(5):  # Each further `down` is an auto-repeat.
            page.keyboard.down("Enter")
        page.keyboard.up("Enter")
    assert read_states(page) == {0: "confirmed", 3: "confirmed"}


def test_escape_cancels_typing(page):
    open_review(page, write_clips(), "--excerpts", 0)
    press_keys(page, "j", "2", "k")
    type_label(page, "gard")
    press_keys(page, "Escape", "j")
    type_label(page, "fore")
    press_keys(page, "Escape")
    assert [field.input_value() for field in page.locator(".card input").all()[:2]] == ["park", "Beach"]
    page.reload()
    assert read_states(page) == {0: "changed to park"}


def test_undo_reverts_actions_in_reverse_order(page):
    open_review(page, write_clips(), "--excerpts", 0)
    press_keys(page, "j", "j")
    history = []
    for keys in ["2"], ["k", "k", "Enter"], ["1"]:
        history.append(read_states(page))
        press_keys(page, *keys)
    history.append(read_states(page))
    page.locator(".clear").first.click()
    assert read_states(page) == {1: "confirmed"}
    for expected_states, expected_index in zip(reversed(history), (0, 1, 0, 1)):
        press_keys(page, "u")
        assert (read_states(page), get_focused_index(page)) == (expected_states, expected_index)
    assert page.is_disabled("#undo")


def test_playback_follows_focus_and_keys_work_after_clicking_player(page):
    for index in range(3):
        write_scene(f"{index}.wav", duration_s=10)
    open_review(page, write_clips(3))
    page.locator(".card audio").first.click(position={"x": 24, "y": 15})
    wait_for_playback(page, [0])
    for key, playing_indices in ("Enter", [1]), ("k", [0]), (" ", []), ("j", []), (" ", [1]), ("2", [2]), ("1", []):
        press_keys(page, key)
        wait_for_playback(page, playing_indices)
    assert read_states(page) == {0: "confirmed", 1: "changed to park", 2: "confirmed"}


def test_page_saves_only_labels_that_train_reads(page):
    for index in range(4):
        write_scene(f"{index}.wav", recording_index=index)
    open_review(page, write_clips(4, ["Beach", "Inside, small room"]), "--excerpts", 0)
    press_keys(page, "j")
    for invalid_label in "cafe, outdoor", "park;bus", "#N/A", "[]", "inside", " ":
        type_label(page, f"{invalid_label}\n")
        assert page.locator(".card input:invalid").count() == 1 and page.is_disabled("#save")
        press_keys(page, "Escape")
    for label in "beach", "Große Straße", "GROSSE_strasse", "inside, small room":
        type_label(page, f"{label}\n")
    download_corrections(page)
    run_cli("extract", ".", "-o", "store")
    run_cli(
        "train", "store", "--labels", "corrections.csv", "--recipe", "instant", "--set", "window_s=1", "-o", "model"
    )
    columns = run_cli("predict", "0.wav", "-m", "model").rows[0]
    assert {name for name in columns if name.startswith("p_")} == {"p_Beach", "p_Große Straße", "p_Inside, small room"}


def test_each_round_downloads_under_new_name(isolated_page):
    page = isolated_page
    open_review(page, write_clips(), "--excerpts", 0)
    names = []
    for day in 1, 2:
        page.clock.set_fixed_time(datetime(2025, 3, day, 12, 30))
        press_keys(page, "j", "Enter")
        with page.expect_download() as download:
            press_keys(page, "s")
        names.append(download.value.suggested_filename)
    assert names == ["corrections-20250301-123000.csv", "corrections-20250302-123000.csv"]


def test_review_plays_whole_search_results_in_order_and_saves_typed_labels(page):
    write_scene("a.wav", duration_s=16)
    rows = [["a.wav", "segment", 14, 16, 0.9], ["a.wav", "segment", 0, 12, 0.8], ["b.wav", "segment", 0, 5, 0.7]]
    table = write_rows("matches.csv", [["file", "level", "start_s", "end_s", "similarity"], *rows])
    assert "pass --review" in run_expecting_error("report", table, "-o", "report.html")
    assert "separately" in run_expecting_error("report", table, write_clips(), "--review", "-o", "report.html")
    open_review(page, table, "--excerpts", 2)
    assert page.locator(".card p").all_inner_texts() == [
        *("a.wav, 14.0 to 16.0 s", "similarity 0.90", "a.wav, 0.0 to 12.0 s", "similarity 0.80")
    ]
    assert [round(len(samples) / rate) for samples, rate in decode_excerpts("report.html")] == [2, 12]
    assert "lists the first 2" in page.inner_text("body")
    press_keys(page, "j", "Enter")
    assert read_states(page) == {0: "Type a class."}
    type_label(page, "siren\n")
    assert [list(row.values())[:4] for row in download_corrections(page)] == [["a.wav", "14", "16", "siren"]]
