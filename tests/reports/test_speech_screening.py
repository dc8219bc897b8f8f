"""The screening of excerpts for speech, and tags in reports. Most tests use a tagger that detects pure tones."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import run_cli, run_expecting_error, write_rows
from pages import decode_excerpts, read_visible_text
from small_tagger import SAMPLE_RATE, TONE_HZ, generate_tones, write_tone_tagger

import asctool
from asctool.inference.tagging.base import Tagger
from asctool.inference.tagging.loading import load_tagger
from asctool.reports.pages import excerpt_set

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


@pytest.fixture
def tone_tagger(monkeypatch):
    """Replace the built-in tagger of the screening, and return the path of the replacement."""
    path = write_tone_tagger(Path("tagger.npz").resolve())
    monkeypatch.setattr(excerpt_set, "load_tagger", lambda: load_tagger(path))
    return path


def write_survey(signals, **columns):
    """Write `signals` as files that start 2 min apart, and a table with a row for each. Return the table's path."""
    rows = [["file", "level", "start_s", "end_s", "label", "p_bus", "p_park", *columns]]
    for index, (signal, *values) in enumerate(zip(signals, *columns.values())):
        name = f"20240501_06{2 * index:02}00.wav"
        soundfile.write(name, signal, SAMPLE_RATE)
        rows.append([name, "clip", 0, len(signal) / SAMPLE_RATE, "park", 0.01 * index, 1 - 0.01 * index, *values])
    write_rows("labels.csv", [["file", "label"], *([row[0], "bus"] for row in rows[1:])])
    return write_rows("table.csv", rows)


def render_page(command, table, *options):
    """Write page.html with `command`, and return its standard error."""
    output_options = ["--labels", "labels.csv", "--report"] if command == "evaluate" else ["-o"]
    return run_cli(command, table, *options, *output_options, "page.html").stderr


def detect_embedded_speech():
    """Return whether each excerpt of page.html contains the tone that represents speech."""
    spectra = [np.abs(np.fft.rfft(samples, 11 * rate)) for samples, rate in decode_excerpts("page.html")]
    return [bool(spectrum[11 * TONE_HZ["speech"]] > 20 * np.median(spectrum[:44_000])) for spectrum in spectra]


@pytest.mark.parametrize("command", ["report", "evaluate"])
def test_excerpts_with_speech_are_withheld_and_replaced(tone_tagger, command):
    utterances = (0, 0.2), (9.8, 10), (4.9, 5.1), (2, 8), (7, 8)
    table = write_survey([*(generate_tones(10, ("speech", *times)) for times in utterances), *[generate_tones(2)] * 2])
    message = render_page(command, table, "--excerpts", 3)
    assert detect_embedded_speech() == [False, False]
    for text in message, read_visible_text("page.html"):
        assert "contains 2 audio excerpts. Automatic screening for speech withheld 5 excerpts. " in text
        assert "can miss speech" in text
    assert "--excerpts 0" in message and "data:image/jpeg" not in Path("page.html").read_text()

    message = render_page(command, table, "--excerpts", 3, "--include-speech")
    assert len(detect_embedded_speech()) == 3 and any(detect_embedded_speech())
    assert all(
        "3 audio excerpts, not screened for speech" in text for text in (message, read_visible_text("page.html"))
    )

    assert "excerpt" not in render_page(command, table, "--excerpts", 0)
    assert "data:audio" not in Path("page.html").read_text()


def test_excerpt_next_to_speech_is_withheld(tone_tagger):
    table = write_survey([generate_tones(8, ("speech", 2.5, 3))])
    rows = [["20240501_060000.wav", start_s, start_s + 2, "park"] for start_s in (0, 4, 6)]
    render_page("report", write_rows(table, [["file", "start_s", "end_s", "label"], *rows]))
    assert read_visible_text("page.html").endswith("Excerpts park 2024-05-01 06:00:06 ")


def test_review_embeds_speech_and_says_so(tone_tagger):
    render_page("report", write_survey([generate_tones(2, ("speech", 0, 1))]), "--review", "--excerpts", 1)
    assert detect_embedded_speech() == [True]
    assert "1 audio excerpt, not screened for speech" in read_visible_text("page.html")


def test_python_functions_screen_by_default(tone_tagger, caplog):
    table = write_survey([generate_tones(2, ("speech", 0, 1))])
    with caplog.at_level(logging.INFO, "asctool"):
        asctool.report(table, "report.html")
        asctool.evaluate(table, "labels.csv", report="evaluation.html")
    assert decode_excerpts("report.html") == decode_excerpts("evaluation.html") == []
    assert caplog.text.count("withheld 1 excerpt. Pass --include-speech") == 2
    assert "Withheld: possible speech" in read_visible_text("evaluation.html")


def test_screening_fails_closed(tone_tagger, monkeypatch):
    table = write_survey([generate_tones(2)] * 2, tags=["Bird;Child speech, kid speaking", "Bird"])
    assert "1 audio excerpt. Automatic screening for speech withheld 1 excerpt." in render_page("report", table)

    tag_samples = Tagger.tag_samples
    monkeypatch.setattr(
        Tagger, "tag_samples", lambda *arguments: replace(tag_samples(*arguments), scores=np.full((1, 3), np.nan))
    )
    assert "contains 0 audio excerpts" in render_page("report", table)

    tone_tagger.write_text("damaged")
    run_expecting_error("report", table, "-o", "other.html")
    assert not Path("other.html").exists()


def test_loudest_events_have_calibrated_levels_tags_and_screened_excerpts(tone_tagger):
    signals = [generate_tones(2, (tag, 0, 1)) for tag in ("birds", "speech", "siren", *["birds"] * 3)]
    table = write_survey(signals, laeq_db=[-30, -20, -10, -40, -50, -60], tags=["Owl;Wind", *[""] * 5])
    with table.open("a") as file:  # the continuation of the loudest event
        file.write("20240501_060400.wav,clip,50,52,park,0,1,-11,\n")
    render_page("report", table, "--calibration", 94)
    assert re.search(
        "Loudest events Time Duration LAeq Tags Audio 2024-05-01 06:04:00 2 s 84.0 siren "
        "2024-05-01 06:02:00 2 s 74.0 speech Withheld: possible speech 2024-05-01 06:00:00 2 s 64.0 Owl, Wind "
        r"2024-05-01 06:06:00 2 s 54.0 birds 2024-05-01 06:08:00 2 s 44.0 birds These",
        read_visible_text("page.html"),
    )
    assert detect_embedded_speech() == [False] * 5
    render_page("report", table, "--include-speech")
    assert "-10.0 siren 2024-05-01 06:02:00 2 s -20.0 speech 2024" in read_visible_text("page.html")
    render_page("report", table, "--excerpts", 0)
    assert "Tags 2024-05-01 06:04:00 2 s -10.0 - 2024" in read_visible_text("page.html")


def test_site_shows_seconds_and_energy_of_sources_in_windows_and_surveys(tone_tagger):
    soundfile.write(
        "20240501_060000.wav", generate_tones(20, ("siren", 1, 4), ("birds", 2, 9), ("speech", 16, 19)), SAMPLE_RATE
    )
    soundfile.write("20240501_080000.wav", generate_tones(10, ("birds", 1, 2)) / 2, SAMPLE_RATE)
    windows = asctool.predict(".", tone_tagger, tagger=tone_tagger, windows=True).to_pylist()
    energy = np.array([10 ** (row["laeq_db"] / 10) for row in windows])
    birds, speech, siren = (energy[indices].sum() / energy.sum() for indices in ([0, 1, 4], [3], [0]))
    run_cli("predict", ".", "-m", tone_tagger, "--tagger", tone_tagger, "--windows", "-o", "windows.csv")
    run_cli("aggregate", "windows.csv", "--every", "1h", "-o", "hours.csv")
    for table in "windows.csv", "hours.csv":
        run_cli("report", table, "--excerpts", 0, "-o", "page.html", "--force")
        assert (
            f"energy birds 15 s 50% {birds:.0%} speech 5 s 17% {speech:.0%} siren 5 s 17% {siren:.0%}"
            in read_visible_text("page.html")
        )

    run_cli("aggregate", "windows.csv", "--timeline", "--tag", "birds", "--tag", "siren", "-o", "segments.csv")
    assert "is a timeline of tags" in run_cli("report", "segments.csv", "-o", "segments.html").stderr
    assert "Tag Segments Duration birds 2 15 s siren 1 5 s" in read_visible_text("segments.html")


def synthesize_speech(duration_s):
    """Return syllables of a source-filter voice: a fricative, then a vowel whose pitch and formants glide."""
    rng = np.random.default_rng(0)
    vowel_formants_hz = [(730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (570, 840, 2410), (300, 870, 2240)]
    syllables = []
    while sum(map(len, syllables)) < duration_s * SAMPLE_RATE:
        progress = np.linspace(0, 1, round(rng.uniform(0.12, 0.28) * SAMPLE_RATE))[:, None]
        pitch_hz = rng.uniform(105, 140) * (1 + rng.uniform(-0.25, 0.15) * progress)
        harmonics_hz = pitch_hz * np.arange(1, 40)
        amplitudes = 1 / np.arange(1, 40)
        for start_hz, end_hz in zip(*rng.choice(vowel_formants_hz, 2)):
            formant_hz = start_hz + (end_hz - start_hz) * progress
            amplitudes = amplitudes * formant_hz**2 / np.abs(formant_hz**2 - harmonics_hz**2 + 110j * harmonics_hz)
        vowel = (amplitudes * np.sin(2 * np.pi * harmonics_hz.cumsum(axis=0) / SAMPLE_RATE)).sum(axis=1)
        fricative = np.diff(rng.normal(0, rng.choice([0, 0.01]), 1000), 2)
        syllables += [fricative * np.hanning(len(fricative)), 0.1 * vowel / vowel.std() * np.hanning(len(vowel)) ** 0.5]
    return np.concatenate(syllables)[: duration_s * SAMPLE_RATE]


def test_builtin_tagger_withholds_synthetic_speech():
    noise = generate_tones(5)
    table = write_survey([noise + np.pad(synthesize_speech(2), (3 * SAMPLE_RATE, 0)), noise], laeq_db=[-20, -50])
    assert "1 audio excerpt. Automatic screening for speech withheld 1 excerpt." in render_page("report", table)
    assert re.search(r"-20.0 [a-z, ]*speech[a-z, ]* Withheld", read_visible_text("page.html"))
