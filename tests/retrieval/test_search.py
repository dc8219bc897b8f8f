"""`asctool search` ranks the stretches of an embedding store by their similarity to example audio."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import ROOT, run_cli, run_expecting_error, run_process, write_scene
from scipy.spatial.distance import cosine

import asctool
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.audio.audio_id import compute_audio_id
from asctool.files.store import vectors
from asctool.files.store.index import open_store
from asctool.retrieval import similarity

EXTRACT_OPTIONS = "--embedding", "builtin", "--stretch", 1
RECORDING = "card/20240501_063000.wav"
RECORDING_SCENES = "bus", "park", None, "bus", "park"
"""The scene in each second of `RECORDING`. None is silence."""


def build_archive(directory):
    (directory / "card").mkdir(parents=True)
    seconds = [synthesize_scene(scene or "bus", 1, index) * bool(scene) for index, scene in enumerate(RECORDING_SCENES)]
    soundfile.write(directory / RECORDING, np.concatenate(seconds), SYNTHETIC_SAMPLE_RATE)
    for index, scene in enumerate(["bus", "park"], start=10):
        write_scene(directory / f"card/{scene}.wav", scene, 1, index)
        write_scene(directory / f"{scene}-query.wav", scene, 1, index + 10)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        run_cli("extract", "card", *EXTRACT_OPTIONS, "-o", "store")
        run_cli("extract", "bus-query.wav", "park-query.wav", *EXTRACT_OPTIONS, "-o", "queries")


@pytest.fixture(autouse=True)
def _copy_archive(build_shared_directory, tmp_path):
    shutil.copytree(build_shared_directory("archive", build_archive), tmp_path, dirs_exist_ok=True)


def run_search(*arguments, store="store"):
    """Return the similarity of each result by file and start time, in the order of the rows."""
    rows = run_cli("search", *arguments, "--store", store).rows
    return {(row["file"], float(row["start_s"])): float(row["similarity"]) for row in rows}


def load_vectors(path):
    """Return the vectors of the store at `path` by file and start time, without the silent second of `RECORDING`."""
    store = open_store(path)
    entries = (entry for entry in store.entries if entry.start_s != RECORDING_SCENES.index(None))
    return {
        (entry.file, entry.start_s): store.shards.read_array(entry, entry.key).ravel().astype(float)
        for entry in entries
    }


def rewrite_index(**columns):
    """Replace `columns` in the index of the store. None deletes a column."""
    index = pq.read_table("store/index.parquet")
    values = index.to_pydict() | columns
    table = pa.table({name: column for name, column in values.items() if column is not None})
    pq.write_table(table.replace_schema_metadata(index.schema.metadata), "store/index.parquet")


@pytest.mark.parametrize("queries", [["bus-query.wav"], ["bus-query.wav", "park-query.wav"]])
def test_similarity_is_centred_cosine_with_mean_query(queries):
    store_vectors = load_vectors("store")
    centre = sum(store_vectors.values()) / (len(store_vectors) + 1)
    centred_queries = [load_vectors("queries")[query, 0] - centre for query in queries]
    mean_query = sum(vector / np.linalg.norm(vector) for vector in centred_queries)
    expected = {key: 1 - cosine(vector - centre, mean_query) for key, vector in store_vectors.items()}
    actual = run_search(*queries)
    assert actual == pytest.approx(expected, abs=1e-5)
    assert list(actual) == sorted(expected, key=expected.get, reverse=True)


def test_best_matches_have_the_scene_of_the_query():
    assert set(run_search("bus-query.wav", "--limit", 3)) == {("card/bus.wav", 0), (RECORDING, 0), (RECORDING, 3)}


def test_rows_have_clock_times_and_audio_ids():
    rows = {(row["file"], row["start_s"]): row for row in asctool.search("bus-query.wav", "store").to_pylist()}
    row = rows[RECORDING, 3]
    assert (row["start_time"], row["end_time"]) == ("2024-05-01T06:30:03.000", "2024-05-01T06:30:04.000")
    assert (row["end_s"], row["audio_id"]) == (4, compute_audio_id(RECORDING))
    assert rows["card/bus.wav", 0]["start_time"] is None


@pytest.mark.parametrize("time_range", ["3-4", "0:03-0:00:04.0"])
def test_range_equals_the_stored_stretch(time_range):
    results = run_search(RECORDING, "--range", time_range, "--include-query", "--limit", 1)
    assert results == pytest.approx({(RECORDING, 3): 1}, abs=1e-5)


@pytest.mark.parametrize("time_range", ["4-", "4-60"])
@pytest.mark.parametrize("query", ["a@1-2 #3:4.flac", "a.mp3"])
def test_range_can_last_to_the_end_of_the_file(query, time_range):
    soundfile.write(query, *soundfile.read(RECORDING))
    result = run_cli("search", query, "--range", time_range, "--store", "store", "--include-query")
    assert (result.rows[0]["file"], result.rows[0]["start_s"]) == (RECORDING, "4")
    assert "truncated" not in result.stderr


def test_ranges_apply_to_queries_in_order_or_to_a_single_query():
    soundfile.write("second.wav", soundfile.read(RECORDING)[0][:SYNTHETIC_SAMPLE_RATE], SYNTHETIC_SAMPLE_RATE)
    expected = run_search(RECORDING, "--range", "0-1", "--range", "3-4")
    assert run_search("second.wav", RECORDING, "--range", "0-", "--range", "3-4") == pytest.approx(expected, abs=1e-5)
    assert set(expected) == set(load_vectors("store")) - {(RECORDING, 0), (RECORDING, 3)}


def test_own_audio_is_omitted_under_another_name():
    shutil.copy(RECORDING, "copy.wav")
    results = run_search("copy.wav", "--range", "0.5-1.5")
    assert {start_s for file, start_s in results if file == RECORDING} == {3, 4}
    assert {file for file, _ in run_search("copy.wav")} == {"card/bus.wav", "card/park.wav"}


def test_own_audio_is_omitted_from_a_store_without_audio_ids():
    rewrite_index(audio_id=None)
    results = run_search(RECORDING, "--range", "0.5-1.5")
    assert {start_s for file, start_s in results if file == RECORDING} == {3, 4}


def test_limit_is_reached_when_many_copies_of_the_query_rank_first():
    for index in range(20):
        shutil.copy("bus-query.wav", f"card/copy{index}.wav")
    run_cli("extract", "card", *EXTRACT_OPTIONS, "-o", "copies")
    ((file, _),) = run_search("bus-query.wav", "--limit", 1, store="copies")
    assert file in (RECORDING, "card/bus.wav")


def test_moved_file_is_listed_only_under_its_new_name():
    run_cli("extract", "card", *EXTRACT_OPTIONS, "-o", "growing")
    Path("card/bus.wav").rename("card/moved.wav")
    run_cli("extract", "card", *EXTRACT_OPTIONS, "-o", "growing")
    assert {file for file, _ in run_search("bus-query.wav", store="growing")} == {
        RECORDING,
        "card/moved.wav",
        "card/park.wav",
    }


def test_augmented_copies_and_other_views_do_not_change_the_results():
    run_cli("extract", "card", *EXTRACT_OPTIONS, "--view", "mono", "-o", "views")
    run_cli("augment", "views", "--speed", "1.1", "-o", "augmented")
    assert run_search("bus-query.wav", store="augmented") == run_search("bus-query.wav")


def test_job_array_store_equals_single_store_when_the_centre_is_sampled(monkeypatch):
    monkeypatch.setattr(similarity, "CENTRE_SAMPLE_SIZE", 3)
    monkeypatch.setattr(vectors, "_INDEX_BATCH_ROW_COUNT", 2)
    for index in range(1, 5):  # At least one partition is empty.
        run_cli("extract", "card", *EXTRACT_OPTIONS, "--shard", f"{index}/4", "-o", "parts")
    assert asctool.search("bus-query.wav", "parts") == asctool.search("bus-query.wav", "store")


def test_store_in_minimal_form_is_read_by_key():
    expected = run_search("bus-query.wav")
    store_vectors = load_vectors("store")
    (view,) = run_cli("info", "store", "--json").json["views"]
    Path("mine").mkdir()
    np.savez_compressed("mine/all.npz", *(vector[None] for vector in store_vectors.values()))
    rows = [
        {"file": file, "start_s": start_s, "view": view, "shard": "all.npz", "key": f"arr_{index}"}
        for index, (file, start_s) in enumerate(store_vectors)
    ]
    metadata = {"asctool": json.dumps({"chain": {"stretch_s": 1}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), "mine/index.parquet")
    assert run_search("bus-query.wav", store="mine") == pytest.approx(expected, abs=1e-5)


def test_store_of_one_stretch_matches_its_own_audio():
    run_cli("extract", "bus-query.wav", *EXTRACT_OPTIONS, "-o", "single")
    assert run_search("bus-query.wav", "--include-query", store="single") == {("bus-query.wav", 0): 1}
    assert "--include-query" in run_expecting_error("search", "bus-query.wav", "--store", "single")


def test_query_uses_the_channel_of_the_store_if_it_has_it():
    channels = [synthesize_scene(scene, 1, 0)[:, 0] for scene in ("bus", "park")]
    soundfile.write("stereo.wav", np.stack(channels, axis=1), SYNTHETIC_SAMPLE_RATE)
    soundfile.write("mono.wav", channels[1], SYNTHETIC_SAMPLE_RATE)
    run_cli("extract", "stereo.wav", "card/bus.wav", *EXTRACT_OPTIONS, "--channel", 2, "-o", "right")
    for query in "stereo.wav", "mono.wav":
        row = asctool.search(query, "right", include_query=True).to_pylist()[0]
        assert (row["file"], row["channel"], row["similarity"]) == ("stereo.wav", 2, 1)


def test_store_of_format_2_is_searched_with_its_own_network():
    shutil.copytree(ROOT / "tests/format2/embeddings", "old")
    run_cli("extract", "bus-query.wav", "--embedding", "places-research", "--stretch", 1, "-o", "old-query")
    store_vectors = load_vectors("old")
    centre = sum(store_vectors.values()) / (len(store_vectors) + 1)
    (query,) = load_vectors("old-query").values()
    expected = {key: 1 - cosine(vector - centre, query - centre) for key, vector in store_vectors.items()}
    assert run_search("bus-query.wav", store="old") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["matches.parquet", "matches.csv", "matches.jsonl"])
def test_saved_table_is_recognized_as_search_results(name):
    for _ in range(2):
        run_cli("search", "bus-query.wav", "--store", "store", "-o", name)
    assert "report --review" in run_expecting_error("aggregate", name)
    assert run_cli("info", name, "--json").json["rows"] == 6
    assert "--force" in run_expecting_error("search", "park-query.wav", "--store", "store", "-o", name)


def test_review_plays_piped_results():
    table = run_cli("search", "bus-query.wav", "--store", "store", "--limit", 2).stdout
    run_cli("report", "-", "--review", "-o", "matches.html", stdin=table.encode())
    assert Path("matches.html").read_text().count("<audio") == 2


def test_terminal_table_shows_times_and_similarity():
    lines = run_cli("search", "bus-query.wav", "--store", "store", "--format", "table").stdout.splitlines()
    assert lines[0].split() == ["file", "start_s", "end_s", "similarity", "start_time", "end_time"]
    assert len(lines) == 7


def test_audacity_track_is_in_time_order():
    run_cli("extract", RECORDING, *EXTRACT_OPTIONS, "-o", "single")
    results = run_search("park-query.wav", store="single")
    track = run_cli("search", "park-query.wav", "--store", "single", "--format", "audacity").stdout
    assert track.splitlines() == [
        f"{start_s:.6f}\t{start_s + 1:.6f}\t{results[RECORDING, start_s]:.3f}" for start_s in (0, 1, 3, 4)
    ]


@pytest.mark.parametrize("store_path", ["logmels", "my card"])
def test_store_without_embeddings_gets_a_command_that_works(store_path):
    Path("card").rename("my card")
    run_cli("extract", "my card", "-o", "logmels")
    error = run_expecting_error("search", "bus-query.wav", "--store", store_path)
    _, *arguments = shlex.split(error.split("`")[1])
    run_cli(*arguments)
    assert len({file for file, _ in run_search("bus-query.wav", store=arguments[-1])}) == 3


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ([RECORDING, "--range", "2-3"], 1, "from 2 s to 3 s: is silent"),
        ([RECORDING, "--range", "9-12"], 1, "the file ends at 5.00 s"),
        ([RECORDING, "--range", "3-1"], 2, "a later end"),
        ([RECORDING, "--range", "3"], 2, "is not START-END"),
        ([RECORDING, "bus-query.wav", "--range", "0-1"], 2, "once for each query"),
        ([RECORDING, "--limit", "0"], 2, "at least 1"),
        ([RECORDING, "--format", "dcase"], 2, "choose from"),
        ([RECORDING, "--view", "mono"], 1, "choose --view from embedding:builtin"),
        (["missing.wav", RECORDING], 1, "missing.wav: no such file"),
        (["store/index.parquet"], 1, "store/index.parquet: "),
        (["-"], 2, "not streams"),
    ],
)
def test_invalid_query_is_rejected(arguments, exit_code, message):
    assert message in run_expecting_error("search", *arguments, "--store", "store", exit_code=exit_code)


def test_damaged_store_is_rejected():
    command = "search", "bus-query.wav", "--store", "store"
    shard = Path("store/shard-000001.npz")
    shard.write_bytes(b"\xff" * shard.stat().st_size)
    assert "does not match its checksum" in run_expecting_error(*command)
    rewrite_index(checksum=None)
    assert "NaN or infinite" in run_expecting_error(*command)
    shard.unlink()
    assert "is missing" in run_expecting_error(*command)
    Path("store/index.parquet").write_text("text")
    assert "is damaged" in run_expecting_error(*command)


def test_search_does_not_import_torch():
    script = (
        "import asctool, sys; assert len(asctool.search('bus-query.wav', 'store')); assert 'torch' not in sys.modules"
    )
    run_process([sys.executable, "-c", script])
