"""Text widths, and the tables that commands print to a terminal."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from contextlib import suppress

import pyarrow as pa
import pytest
import soundfile
from helpers import EXECUTABLE, run_cli, write_rows, write_scene

from asctool.files.tables.terminal import encode_terminal_table
from asctool.text_layout import format_table, measure_width, truncate_to_width


def run_in_terminal(width, *arguments, include_stderr=False):
    """Run asctool in a pseudoterminal of `width` columns and return the output lines."""
    master_fd, slave_fd = pty.openpty()
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 24, width, 0, 0))
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    with subprocess.Popen(
        [EXECUTABLE, *map(str, arguments)],
        stdout=slave_fd,
        stderr=slave_fd if include_stderr else None,
        env=environment,
    ) as process:
        os.close(slave_fd)
        output = b""
        with suppress(OSError):  # Linux raises EIO at the end of a pseudoterminal's output
            while chunk := os.read(master_fd, 9999):
                output += chunk
    os.close(master_fd)
    assert process.returncode == 0
    return output.decode().splitlines()


@pytest.mark.parametrize(
    ("text", "expected_width"),
    [
        pytest.param("park", 4, id="ascii"),
        pytest.param("公園", 4, id="cjk"),
        pytest.param("cafe\u0301", 4, id="combining accent"),
        pytest.param("ที่นี่", 2, id="thai vowel and tone marks"),
        pytest.param("👨\u200d👩\u200d👧", 2, id="emoji zwj sequence"),
        pytest.param("👍🏽", 2, id="emoji modifier"),
        pytest.param("☀\ufe0f", 2, id="emoji variation selector"),
    ],
)
def test_measure_width_counts_terminal_cells(text, expected_width):
    assert measure_width(text) == expected_width


def test_truncate_to_width_keeps_graphemes_intact():
    assert truncate_to_width("ที่นี่ที่นี่", 3) == "…ที่นี่"
    assert truncate_to_width("abc👍🏽d", 4) == "…👍🏽d"
    assert truncate_to_width("abc👍🏽d", 3) == "…d"


def test_format_table_aligns_cells_by_display_width():
    rows = [["scene", "n"], ["ที่นี่", "10"], ["👍🏽\n", "2"], ["a\tb", ""]]
    assert format_table(rows, indent=" ").splitlines() == [" scene   n", " ที่นี่     10", " 👍🏽      2", " a\\tb"]


def test_predict_drops_columns_and_truncates_paths_to_fit_terminal(model):
    clip = write_scene("a directory with a long name/and a subdirectory in it/20240501_063000.wav")
    header, row = run_in_terminal(200, "predict", clip, "-m", model)
    expected_columns = ["file", "start_s", "end_s", "label", "confidence", "status", "level_db", "laeq_db"]
    assert header.split() == [*expected_columns, "start_time", "clipped"]
    assert (header.index("label"), row.index(str(clip))) == (row.index("park"), 0)
    header, row = run_in_terminal(80, "predict", clip, "-m", model)
    assert max(len(header), len(row)) <= 80
    assert header.index("label") == row.index("park")
    assert row.startswith("…") and clip.name in row
    assert run_in_terminal(80, "predict", write_scene("a.wav"), "-m", model)[0].split()[-4:] == expected_columns[4:]


def test_columns_stay_aligned_across_batches():
    def build_batch(file, end_s, label, status):
        row = {"file": file, "end_s": end_s, "label": label, "status": status, "level_db": -5.0}
        return pa.Table.from_pylist([row | {"p_a": 0.5, "p_公園の音": 0.5}])

    batches = [
        build_batch("a.wav", 5.0, "a", "ok"),
        build_batch("駅/a much longer name.wav", 36000.0, "公園の音", "uncertain"),
    ]
    for terminal_width, file_width in (None, 25), (70, 25), (70, 0):
        lines = b"".join(encode_terminal_table(batches, terminal_width, file_width)).decode().splitlines()
        assert len({measure_width(re.split("status|ok|uncertain", line)[0]) for line in lines}) == 1


def test_evaluate_wraps_wide_confusion_matrix_into_blocks():
    classes = [f"a scene with the number {index}" for index in range(20)]
    rows = [["file", "label"], *([f"{index}.wav", label] for index, label in enumerate(classes))]
    lines = run_in_terminal(60, "evaluate", write_rows("t.csv", rows), "--labels", "t.csv")
    headers = [line.split()[3:] for line in lines if line.startswith("Truth")]
    assert max(map(len, lines)) <= 60
    assert [title for header in headers for title in header] == [str(index + 1) for index in range(20)]


def test_predict_prints_summary_only_in_terminal(model):
    for name, scene in ("1", "park"), ("2", "park"), ("3", "bus"):
        write_scene(f"clips/{name}.wav", scene, recording_index=0)
    soundfile.write("clips/4.wav", [0.0] * 44100, 44100)
    command = "predict", "clips", "-m", model, "--min-confidence", 0
    assert run_in_terminal(200, *command, include_stderr=True)[-1] == "4 clips: 3 ok (2 park, 1 bus), 1 silent."
    assert run_cli(*command).stderr == ""
