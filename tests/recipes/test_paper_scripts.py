"""The scripts that reproduce the papers.

The networks are too small to be accurate, so the printed scores are compared with the saved predictions.
"""

from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest
import soundfile
from helpers import ROOT, run_shell, write_scene

import asctool
from asctool.features.synthetic import SCENES
from asctool.stages.demo import write_dataset

SMOKE_TEST_ENVIRONMENT = {
    "SEEDS": "1",
    "BUDGET": "--epochs 1 --set unfamiliar_share=0 --set width=0.03 --set steps=3",
    "CUDA_VISIBLE_DEVICES": "",
}
BACKGROUND_NAMES = [f"bs-{frames}x{bands}" for bands in (1, 11) for frames in (21, 43, 87)]
SYSTEMS_2016 = {  # title: (name of the window table, pooling method)
    "MFCC + GMM": ("gmm", "product"),
    "DNN": ("dnn", "mean"),
    "Static": ("static", "mean"),
    "MWFD stack, S1": ("stack", "mean"),
    "MWFD spread, S1": ("spread", "mean"),
    "MWFD spread, S2": ("spread", "folded"),
}


def parse_rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def parse_titles(text):
    return [row[0] for row in parse_rows(text)]


def parse_cells(text):
    return {title: cells for title, *cells in parse_rows(text)}


def format_accuracy(clips, true_labels):
    """Format the accuracy of `clips` as the scripts do. The folds have equal sizes, so it equals the fold mean."""
    predicted_labels = {Path(row["file"]).name: row["label"] for row in clips.to_pylist()}
    return f"{fmean(predicted_labels[name] == scene for name, scene in true_labels.items()):.3f}"


def assert_2016_scores_match_predictions(text, true_labels):
    clips = {
        title: asctool.aggregate(f"work/han2016-fast/windows/{name}.parquet", method=method)
        for title, (name, method) in SYSTEMS_2016.items()
    }
    for title in SYSTEMS_2016:
        single, _, _, ensemble, _, _ = parse_cells(text)[title]
        assert single == ensemble == format_accuracy(clips[title], true_labels), title  # an ensemble of one seed
    for scene in set(true_labels.values()):
        scene_labels = {name: label for name, label in true_labels.items() if label == scene}
        recalls = [format_accuracy(clips[title], scene_labels) for title in ("MFCC + GMM", "Static", "MWFD spread, S2")]
        assert parse_cells(text)[scene][::2] == recalls, scene


def write_dcase2013_layout():
    """Write mono clips that are named after their scenes to `data`, and return the scene of each file name."""
    true_labels = {f"{scene}{index:02}.wav": scene for index, scene in enumerate(["bus", "park"] * 5)}
    for index, (name, scene) in enumerate(true_labels.items()):
        samples, sample_rate = soundfile.read(write_scene(f"data/{name}", scene, 1, index), always_2d=True)
        soundfile.write(f"data/{name}", samples[:, 0], sample_rate)
    return true_labels


def assert_2017_scores_match_predictions(text, true_labels, non_members, members, **label_options):
    names = [*non_members, *members]
    clips = [asctool.aggregate(f"work/han2017-fast/windows/{name}.parquet") for name in names]
    member_clips = clips[len(non_members) :]
    clips += [
        asctool.ensemble(member_clips),
        asctool.ensemble(member_clips, method="select", labels="data", **label_options),
        asctool.ensemble(member_clips, method="select", labels="data", in_sample=True, **label_options),
    ]
    rows = parse_rows(text)[2 : 2 + len(clips)]
    assert [row[1] for row in rows] == [format_accuracy(table, true_labels) for table in clips]
    for title, accuracy, interval, _ in rows:
        lower_bound, upper_bound = map(float, interval.split(" to "))
        assert lower_bound <= float(accuracy) <= upper_bound, title


@pytest.fixture
def true_labels():
    """Write the data set `data`, and return the scene of each file name."""
    write_dataset(Path("data"), recordings_per_scene=2, fold_count=2, clip_duration_s=1)
    return {Path(line.split()[0]).name: line.split()[1] for line in Path("data/meta.txt").read_text().splitlines()}


def test_han2016_prints_tables_and_resumes(true_labels):
    text = run_shell(f"{ROOT}/recipes/han2016.sh data", **SMOKE_TEST_ENVIRONMENT).stdout
    assert parse_titles(text)[2:8] == list(SYSTEMS_2016)
    assert parse_cells(text)["MWFD spread, S2"][2::3] == ["0.820", "0.831"]  # the paper's accuracies
    assert_2016_scores_match_predictions(text, true_labels)
    assert float(parse_cells(text)["MFCC + GMM"][0]) >= 0.4  # twice the chance level
    assert text.startswith("Recipe: han2016-fast.")
    s2, s1 = (float(parse_cells(text)[f"MWFD spread, {name}"][0]) for name in ("S2", "S1"))
    assert float(parse_cells(text)["S2 over S1"][0]) == pytest.approx(s2 - s1, abs=0.0015)
    assert Path("work/han2016-fast/tsne.png").read_bytes().startswith(b"\x89PNG")
    model_mtime_ns = Path("work/han2016-fast/models/spread/fold2-seed0.npz").stat().st_mtime_ns
    assert run_shell(f"{ROOT}/recipes/han2016.sh data", **SMOKE_TEST_ENVIRONMENT).stdout == text
    assert Path("work/han2016-fast/models/spread/fold2-seed0.npz").stat().st_mtime_ns == model_mtime_ns


def test_han2016_reads_dcase2013_labels_from_file_names():
    true_labels = write_dcase2013_layout()
    text = run_shell(f"{ROOT}/recipes/han2016.sh data", **SMOKE_TEST_ENVIRONMENT).stdout
    assert parse_titles(text)[10:12] == ["bus", "park"]
    assert parse_cells(text)["Static"][2::3] == ["0.690", ""]  # the paper's accuracies
    assert_2016_scores_match_predictions(text, true_labels)
    assert float(parse_cells(text)["MFCC + GMM"][0]) >= 0.8
    assert len(list(Path("work/han2016-fast/models/static").glob("*.npz"))) == 5


def test_han2016_widths_compares_narrow_deltas_using_two_processes(true_labels):
    text = run_shell(f"{ROOT}/recipes/han2016-widths.sh data", PROCESSES="2", **SMOKE_TEST_ENVIRONMENT).stdout
    cells = parse_cells(text)
    for title, name, method in ("Static", "static", "mean"), ("Narrow spread, S2", "narrow", "folded"):
        clips = asctool.aggregate(f"work/han2016-fast/windows/{name}.parquet", method=method)
        assert cells[title][0] == format_accuracy(clips, true_labels), title
    expected_difference = float(cells["Narrow spread, S2"][0]) - float(cells["Static"][0])
    assert float(cells["Narrow spread with S2 over static"][0]) == pytest.approx(expected_difference, abs=0.0015)
    variants = pq.read_table("work/han2016-fast/windows/narrow.parquet")["variant"].to_pylist()
    assert set(variants) == {"static", "delta3", "delta5", "delta9"}


def test_han2017_replaces_stereo_views_for_mono_audio():
    true_labels = write_dcase2013_layout()
    text = run_shell(f"{ROOT}/recipes/han2017.sh data", **SMOKE_TEST_ENVIRONMENT).stdout
    assert parse_titles(text)[2:6] == ["Baseline", "Mono", "HPSS", "BS 0.5 s x 1 (bs-21x1)"]
    members = ["mono", "hpss", *BACKGROUND_NAMES]
    assert_2017_scores_match_predictions(text, true_labels, ["baseline"], members, label_regex="^[a-z]+")


def test_han2017_prints_table_and_writes_four_submissions(true_labels):
    write_scene("new/audio/1.wav", duration_s=1)
    text = run_shell(f"{ROOT}/recipes/han2017.sh data new", **SMOKE_TEST_ENVIRONMENT).stdout
    assert parse_titles(text)[2:8] == ["Baseline", "Mono", "LR", "MS", "HPSS", "BS 0.5 s x 1 (bs-21x1)"]
    assert len(parse_titles(text)) == 2 + 14 + 2 + 3 + 10  # the systems, and the claims
    members = ["lr", "ms", "hpss", *BACKGROUND_NAMES]
    assert_2017_scores_match_predictions(text, true_labels, ["baseline", "mono"], members)
    submissions = [path.read_text().split() for path in Path("work/han2017-fast").glob("submission[1-4].txt")]
    assert [(file, label in SCENES) for file, label in submissions] == [("audio/1.wav", True)] * 4


@pytest.mark.parametrize(
    ("gpu_list", "environment", "expected"),
    [
        ("", {}, "han2016-fast work/han2016-fast --seeds 3"),
        ("GPU 0: Any", {}, "han2016 work/han2016 --seeds 3 --device cuda"),
        ("GPU 0: Any", {"RECIPES": "fast"}, "han2016-fast work/han2016-fast --seeds 3"),
        ("", {"RECIPES": "exact"}, "han2016 work/han2016 --seeds 3"),
    ],
)
def test_choose_recipes_defaults_to_exact_only_with_gpu(gpu_list, environment, expected):
    script = f"""nvidia-smi() {{ echo {gpu_list}; }}; unset CUDA_VISIBLE_DEVICES; source {ROOT}/recipes/common.sh data
        choose_recipes han2016; echo "han2016$recipe_suffix $WORK ${{train_options[*]}}" """
    message, settings = run_shell(script, **environment).stdout.splitlines()
    assert (message.split()[1].strip(".,"), settings) == (expected.split()[0], expected)
