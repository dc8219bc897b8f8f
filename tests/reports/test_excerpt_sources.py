"""The excerpts of both pages come from the audio and the channel that were scored."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import run_cli, write_rows
from pages import decode_excerpts

SAMPLE_RATE = 16000

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


def write_tones(path, *frequencies_hz):
    """Write 2 s of audio, with one channel for each of `frequencies_hz`."""
    Path(path).parent.mkdir(exist_ok=True)
    times_s = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    soundfile.write(path, 0.1 * np.sin(2 * np.pi * np.outer(times_s, frequencies_hz)), SAMPLE_RATE)


def render_and_detect_tones(command, table, *options):
    """Render the page of `command` for `table`, and return the tones of each excerpt, in Hz."""
    if command == "evaluate":
        write_rows("labels.csv", [["file", "label"], ["take.wav", "office"], ["other.wav", "bus"]])
        options = "--partial", "--include-speech", "--force"
        run_cli("evaluate", table, "--labels", "labels.csv", "--report", "page.html", *options)
    else:
        run_cli("report", table, "--review", *options, "-o", "page.html")
    spectra = (np.abs(np.fft.rfft(samples, rate)) for samples, rate in decode_excerpts("page.html"))
    return [[hz for hz in (500, 3000) if spectrum[hz] > spectrum.max() / 4] for spectrum in spectra]


@pytest.mark.parametrize("command", ["report", "evaluate"])
def test_excerpt_is_from_scored_file_and_channel(model, command):
    write_tones("first/take.wav", 3000, 500)
    write_tones("second/take.wav", 3000, 3000)
    with chdir("first"):
        run_cli("predict", "take.wav", "-m", model, "--channel", 2, "-o", "table.csv")
    with chdir("second"):
        assert render_and_detect_tones(command, "../first/table.csv") == [[500]]
        write_tones("../first/take.wav", 500, 3000)
        assert render_and_detect_tones(command, "../first/table.csv") == []


def test_ambiguous_file_without_audio_id_requires_audio_option():
    write_tones("first/take.wav", 500)
    write_tones("take.wav", 3000)
    table = write_rows("first/table.csv", [["file", "label"], ["take.wav", "bus"]])
    assert render_and_detect_tones("report", table) == []
    assert render_and_detect_tones("report", table, "--audio", "first") == [[500]]
