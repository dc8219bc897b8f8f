"""Streams: rows and segments are written without waiting for later audio, and equal those of a file."""

import io
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import get_probability_matrix, run_cli
from hypothesis import strategies as st

import asctool
from asctool.features.stretch import Stretch, compute_stretch_bounds
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.audio.decoding import DecodeOptions, build_stretches
from asctool.files.model import BUILTIN_MODEL_PATH, read_model, write_model
from asctool.files.tables.schema import build_prediction_table
from asctool.postprocessing.aggregate.aggregation import Aggregation
from asctool.postprocessing.aggregate.window_tables import WindowsInMemory

TIMEOUT_S = 30


def write_live_model(model_directory, stretch_s):
    """Write a copy of a model whose windows are 1 s long, with `stretch_s` and the tail rule `overlap`."""
    model = read_model(model_directory / "seed0.npz")
    config = replace(model.settings.feature_config, stretch_s=stretch_s, tail="overlap")
    write_model(Path("live.npz"), replace(model, settings=replace(model.settings, feature_config=config)))
    return "live.npz"


def write_scenes(durations_by_scene, sample_rate=SYNTHETIC_SAMPLE_RATE):
    """Write the scenes one after another to clip.wav, and return its bytes."""
    samples = np.vstack([synthesize_scene(*item, 100) for item in durations_by_scene.items()])
    soundfile.write("clip.wav", samples, sample_rate)
    return Path("clip.wav").read_bytes()


def assert_same_rows(actual, expected):
    """Assert that two results of `run_cli` are equal, except for the file's identity and for rounding."""
    assert len(actual.rows) == len(expected.rows)
    for actual_row, expected_row in zip(actual.rows, expected.rows):
        assert list(actual_row) == list(expected_row)
        for name in actual_row.keys() - {"file", "audio_id"}:
            if actual_row[name] != expected_row[name]:
                assert float(actual_row[name]) == pytest.approx(float(expected_row[name]), abs=1e-8), name


def test_builtin_model_whose_stretch_is_its_window_has_overlapping_tail():
    settings = read_model(BUILTIN_MODEL_PATH).settings
    assert (settings.feature_config.tail == "overlap") == (settings.feature_config.stretch_s == settings.window_s)


@hypothesis.given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 9))
@hypothesis.example([4, 4, 1], 4)
def test_overlapping_stretches_are_yielded_when_complete_for_any_block_sizes(block_sizes, stretch_length):
    samples = np.arange(sum(block_sizes), dtype=np.float32)[:, None]
    consumed_sizes = []

    def iter_blocks():
        for block in np.split(samples, np.cumsum(block_sizes)[:-1]):
            consumed_sizes.append(len(block))
            yield block

    stretches = []
    for stretch in build_stretches(iter_blocks(), 1, DecodeOptions(stretch_length, tail="overlap")):
        assert sum(consumed_sizes[:-1]) < stretch.end_sample
        assert stretch.mono.tolist() == list(range(stretch.start_sample, stretch.end_sample))
        stretches.append(stretch)
    bounds = compute_stretch_bounds(len(samples), stretch_length, "overlap")
    for actual in stretches, Stretch(samples.T, 1).split(stretch_length, "overlap"):
        assert [(stretch.start_sample, stretch.end_sample) for stretch in actual] == bounds
        new_samples = np.concatenate([stretch.mono[stretch.overlap_sample_count :] for stretch in actual])
        assert new_samples.tolist() == samples.ravel().tolist()


@pytest.mark.parametrize(("stretch_s", "duration_s"), [(1, 0.3), (1, 2.001), (1, 2.3), (1, 2.7), (4, 5.25)])
def test_stream_file_and_store_give_same_rows_and_count_each_level_once(model, stretch_s, duration_s):
    live_model = write_live_model(model, stretch_s)
    wav = write_scenes({"bus": duration_s})
    run_cli("extract", "clip.wav", "--like", live_model, "-o", "store")
    expected = run_cli("predict", "clip.wav", "-m", live_model, "--windows")
    assert_same_rows(run_cli("predict", "-", "-m", live_model, "--windows", stdin=wav), expected)
    assert_same_rows(run_cli("predict", "store", "-m", live_model, "--windows"), expected)
    (period,) = run_cli("aggregate", "-", "--every", 60, stdin=expected.stdout).rows
    assert float(period["recorded_s"]) == pytest.approx(duration_s, abs=1e-4)
    assert sum(int(item.split(":")[1]) for item in period["la_counts"].split()) == round(8 * duration_s)


class NotifyingOutput(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.has_row = threading.Event()

    def flush(self):
        if self.getvalue().count(b"\n") > 1:
            self.has_row.set()


@pytest.mark.parametrize(("options", "sent_s"), [({"windows": True}, 2), ({"timeline": True, "smooth_s": 1}, 8)])
def test_first_row_is_written_while_stream_is_open(model, options, sent_s):
    sample_rate = SYNTHETIC_SAMPLE_RATE + 2  # a stretch is no multiple of a quarter of a second
    wav = write_scenes({"bus": 4, "park": 5}, sample_rate)
    sent_size = 44 + 4 * sent_s * sample_rate
    os.mkfifo("pipe")
    output = NotifyingOutput()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(asctool.predict, "pipe", model, output=output, **options)
        with open("pipe", "wb") as pipe:
            pipe.write(wav[:sent_size])
            pipe.flush()
            assert output.has_row.wait(TIMEOUT_S)
        future.result()


def test_timeline_of_stream_equals_that_of_file(model):
    wav = write_scenes({"bus": 4, "park": 1, "street": 4.3})
    options = "-m", write_live_model(model, 1), "--timeline", "--smooth", 2
    expected = run_cli("predict", "clip.wav", *options)
    assert len(expected.rows) > 1
    assert_same_rows(run_cli("predict", "-", *options, stdin=wav), expected)


def iter_window_tables(probabilities):
    """Yield a table with one window of 5 s for each row of `probabilities`."""
    for index, row in enumerate(probabilities):
        columns = {"file": ["-"], "level": ["window"], "start_s": [5.0 * index], "end_s": [5.0 * index + 5]}
        yield build_prediction_table(columns, ["a", "b", "c"], np.array([row]))


def test_live_timeline_has_bounded_delay_even_if_paths_never_converge():
    probabilities = [[0.9, 0.05, 0.05]] * 4 + [[0, 0.5, 0.5]] * 16 + [[np.nan] * 3] * 16 + [[0.9, 0.05, 0.05]] * 2
    consumed_tables = []
    stretches = (consumed_tables.append(table) or table for table in iter_window_tables(probabilities))
    aggregation = Aggregation(timeline=True, smooth_s=10)
    tables = []
    for table in aggregation.iter_live_timeline(stretches):
        assert 5 * len(consumed_tables) - table["end_s"][0].as_py() <= 6 * 10 + 5
        tables.append(table)
    actual = pa.concat_tables(tables)
    expected = aggregation.apply(WindowsInMemory(pa.concat_tables(consumed_tables)))
    assert actual["label"].to_pylist() == ["a", "b", None, "a"]
    assert actual["end_s"].equals(expected["end_s"])
    np.testing.assert_allclose(get_probability_matrix(actual), get_probability_matrix(expected))


def test_live_timeline_retains_no_rows_of_open_segment_and_writes_it_when_interrupted():
    allocated_bytes = []

    def iter_stretches():
        for table in iter_window_tables(itertools.repeat([0.8, 0.1, 0.1], 60)):
            allocated_bytes.append(pa.total_allocated_bytes())
            yield table
        raise KeyboardInterrupt

    segments = Aggregation(timeline=True).iter_live_timeline(iter_stretches())
    assert next(segments)["end_s"].to_pylist() == [300]
    assert allocated_bytes[-1] <= allocated_bytes[20]
    with pytest.raises(KeyboardInterrupt):
        next(segments)
