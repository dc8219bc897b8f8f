"""speed.py [SECTION...]: time asctool and the fastest alternative in the same run, and print Markdown tables.

Some rows require an environment variable:
  FIRST_RELEASE          the `asctool` executable of release 0.1.0
  SECOND_RELEASE         the `asctool` executable of release 0.2.0
  TUT2016                the directory of TUT Acoustic Scenes 2016, as audio or as log-mels with a frontend.json
  OPENSOUNDSCAPE_PYTHON  the Python interpreter of an environment that has OpenSoundscape
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import inputs
import librosa
from distributed import LocalCluster
from measure import (
    compile_package,
    measure_asctool,
    measure_baseline,
    measure_call,
    measure_command,
    measure_interleaved,
    print_heading,
    print_row,
)
from scipy import ndimage
from threadpoolctl import threadpool_limits

import asctool
from asctool.execution.executor import Executor, count_available_cores
from asctool.features import mel
from asctool.features.frontend import FRONTENDS
from asctool.features.views.hpss import separate_by_median
from asctool.features.views.nmf import separate_by_nmf
from asctool.features.views.registry import get_view

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
import oracles

BACKGROUND_KERNELS = {f"bs:{frames}x{bands}": (frames, bands) for frames in (21, 43, 87) for bands in (1, 11)}
LABEL_REGEX = "^[a-z]+"  # the scene in the file names of `inputs.make_clips`
WHISPER_MODEL = "openai/whisper-tiny"


def print_second_release_row(job, *arguments):
    """Measure `asctool ARGUMENTS`, side by side with release 0.2.0 if `SECOND_RELEASE` is set."""
    if old_executable := os.environ.get("SECOND_RELEASE"):
        old_arguments = [argument for argument in arguments if argument != "--review"]  # its reports always have one
        measurement, baseline = measure_interleaved(
            partial(measure_asctool, *arguments), partial(measure_command, old_executable, *old_arguments)
        )
        print_row(job, measurement, "0.2.0", baseline)
    else:
        print_row(job, measure_asctool(*arguments))


def run_startup_benchmark():
    print_heading("Start-up and small inputs")
    clip_table = inputs.make_table(600, 1)
    dcase_directory = inputs.make_dcase_files()
    print_row("`--help`", measure_asctool("--help"))
    print_row("`aggregate`, 1,000 windows", measure_asctool("aggregate", inputs.make_table(100, 10, "tsv")))
    print_row("`ensemble`, 2 tables of 600 clips", measure_asctool("ensemble", clip_table, clip_table))
    print_row(
        "`evaluate`, four folds of 1,170 clips",
        measure_asctool("evaluate", dcase_directory / "predictions", "--labels", dcase_directory / "labels"),
    )


def run_release_benchmark():
    print_heading("Comparison with release 0.1.0")
    if not (old_executable := os.environ.get("FIRST_RELEASE")):
        return

    def compare_releases(job, *arguments, pair_count=3):
        measurement, baseline = measure_interleaved(
            partial(measure_asctool, *arguments), partial(measure_command, old_executable, *arguments), pair_count
        )
        print_row(job, measurement, "0.1.0", baseline)

    clips = inputs.make_clips(20_000, 1)
    compare_releases("`extract`, 20,000 clips of 1 s", "extract", clips, "-o", "OUT/store")
    compare_releases("`predict` with each release's built-in model", "predict", clips, "-o", "OUT/scenes.parquet")
    if data_directory := os.environ.get("TUT2016"):
        store = inputs.make_store_with_release(Path(data_directory), old_executable)
        arguments = "train", store, "--labels", data_directory, "--cv", "-o", "OUT/model"
        compare_releases("`train --cv`, TUT 2016", *arguments, pair_count=1)


def run_clip_benchmark():
    print_heading("Stereo clips, with each release's built-in model")
    for clip_count, duration_s in (1, 10), (600, 10), (20_000, 1):
        clips = inputs.make_clips(clip_count, duration_s)
        size = f"{clip_count:,} x {duration_s} s"
        print_second_release_row(f"`predict`, {size}", "predict", clips, "-o", "OUT/scenes.parquet")
        print_second_release_row(f"`extract`, {size}", "extract", clips, "-o", "OUT/store")


def run_prediction_benchmark():
    print_heading("`predict`, stereo clips of 10 s")
    models = {
        "2016 network": inputs.make_model("han2016"),
        "default": inputs.make_model("default"),
        "built-in": "builtin",
    }
    for clip_count in 1, 200:
        clips = inputs.make_clips(clip_count)
        baseline = measure_baseline("predict", clips)
        for name, model in models.items():
            print_row(f"{name}, {clip_count}", measure_asctool("predict", clips, "-m", model), "plain script", baseline)
    if interpreter := os.environ.get("OPENSOUNDSCAPE_PYTHON"):
        clips = inputs.make_clips(100)
        baseline = measure_baseline("opensoundscape_predict", clips, interpreter=interpreter)
        measurement = measure_asctool("predict", clips, "-m", models["default"])
        print_row("default, 100", measurement, "OpenSoundscape", baseline)


def compare_extraction(job, input_path, *views):
    measurement = measure_asctool("extract", input_path, "-o", "OUT/store", *(f"--view={view}" for view in views))
    print_row(job, measurement, "librosa, SciPy, joblib", measure_baseline("extract", input_path, "OUT/arrays", *views))


def run_extraction_benchmark():
    print_heading("`extract` and `augment`, stereo clips of 10 s")
    for clip_count in 10, 1000:
        compare_extraction(f"`mono`, {clip_count:,}", inputs.make_clips(clip_count), "mono")
    compare_extraction("`lr`, `ms` and six `bs` views, 20", inputs.make_clips(20), "lr", "ms", *BACKGROUND_KERNELS)
    compare_extraction("`hpss-median`, 20", inputs.make_clips(20), "hpss-median")
    print_row(
        "`augment --speed --pitch`, 200",
        measure_asctool("augment", inputs.make_store(200), "--speed", 1.1, "--pitch", 2, "-o", "OUT/store"),
        "librosa, joblib",
        measure_baseline("augment", inputs.make_clips(200), "OUT/arrays"),
    )


def run_format_benchmark():
    print_heading("`extract`, 200 stereo clips of 10 s in other formats")
    compare_extraction("WAV, 48 kHz, 24 bits", inputs.make_clips(200, 10, 48000, "wav", "PCM_24"), "mono")
    for extension, sample_rate in ("flac", 44100), ("aiff", 44100), ("ogg", 44100), ("mp3", 44100), ("opus", 48000):
        compare_extraction(extension.upper(), inputs.make_clips(200, 10, sample_rate, extension), "mono")
    compare_extraction("WAV, 5,000 clips of 1 s", inputs.make_clips(5000, 1), "mono")
    for extension in "wav", "mp3":
        recording = inputs.make_recording(1, extension)
        compare_extraction(f"{extension.upper()}, one mono file of 1 h at 48 kHz", recording, "mono")


def run_view_benchmark():
    print_heading("Views of a clip of 10 s, as function calls")
    signal = inputs.synthesize_audio(0, 10, 44100)[:, 0].copy()
    frontend = FRONTENDS["papers"]
    logmel = mel.compute_logmel(signal[None], frontend)
    magnitudes = mel.compute_magnitudes(signal, frontend)
    with threadpool_limits(1):
        print_row(
            "Log-mel, one core",
            measure_call(lambda: mel.compute_logmel(signal[None], frontend)),
            "librosa",
            measure_call(lambda: oracles.compute_logmel(signal)),
        )
        print_row(
            "Six `bs` views, one core",
            measure_call(lambda: [get_view(name).derive_from_logmel(logmel) for name in BACKGROUND_KERNELS]),
            "SciPy",
            measure_call(lambda: [ndimage.median_filter(logmel[0], size) for size in BACKGROUND_KERNELS.values()]),
        )
        print_row(
            "`hpss-median`, one core",
            measure_call(lambda: separate_by_median(magnitudes)),
            "librosa",
            measure_call(lambda: librosa.decompose.hpss(magnitudes.T)),
        )
        print_row(
            "`hpss`, one core",
            measure_call(lambda: separate_by_nmf(signal)),
            "NumPy in float64",
            measure_call(lambda: oracles.separate_by_nmf(signal)),
        )
    signals = [signal] * count_available_cores()
    print_row(
        "`hpss`, one clip per core",
        measure_call(lambda: list(Executor().map(separate_by_nmf, signals))),
        "NumPy in float64",
        measure_call(lambda: list(map(oracles.separate_by_nmf, signals))),
    )


def run_embedding_benchmark():
    print_heading("`extract --embedding`, clips of 5 s")
    clips = inputs.make_clips(100, 5)
    print_row(
        "whisper-tiny, 100",
        measure_asctool("extract", clips, "--embedding", WHISPER_MODEL, "-o", "OUT/store"),
        "plain transformers loop",
        measure_baseline("embed", clips, WHISPER_MODEL),
    )


def run_epoch_benchmark():
    print_heading("One epoch of 2,560 windows")
    store = inputs.make_store(256)
    for recipe in "han2016", "han2017":
        options = "--label-regex", LABEL_REGEX, "--recipe", recipe, "--epochs", 1, "--set", "validation=0"
        measurement = measure_asctool("train", store, *options, "-o", "OUT/model")
        print_row(f"`{recipe}`", measurement, "plain PyTorch loop", measure_baseline("train", store, recipe, 43))


def run_table_benchmark():
    print_heading("Large tables")
    for clip_count, windows_per_clip, table_format in (
        (50_000, 10, "parquet"),
        (50_000, 100, "parquet"),
        (500_000, 10, "parquet"),
        (50_000, 100, "tsv"),
    ):
        table = inputs.make_table(clip_count, windows_per_clip, table_format)
        print_row(
            f"`aggregate`, {clip_count:,} clips of {windows_per_clip} windows, {table_format}",
            measure_asctool("aggregate", table, "-o", "OUT/clips.parquet"),
            "pandas",
            measure_baseline("aggregate", table, "OUT/clips.parquet"),
        )
    for clip_count, table_format in (50_000, "parquet"), (500_000, "tsv"):
        table = inputs.make_table(clip_count, 1, table_format)
        labels = inputs.make_labels(clip_count)
        print_row(
            f"`evaluate`, {clip_count:,} clips, {table_format}",
            measure_asctool("evaluate", table, "--labels", labels),
            "pandas, scikit-learn",
            measure_baseline("evaluate", table, labels),
        )
    for clip_count in 50_000, 500_000:
        members = [inputs.make_table(clip_count, 1)] * 3
        print_row(
            f"`ensemble`, 3 tables of {clip_count:,} clips",
            measure_asctool("ensemble", *members, "-o", "OUT/clips.parquet"),
            "pandas",
            measure_baseline("ensemble", "OUT/clips.parquet", *members),
        )


def run_selection_benchmark():
    print_heading("`ensemble --method select`")
    members = [inputs.make_member_table(20_000, index) for index in range(9)]
    options = "--method", "select", "--labels", inputs.make_labels(20_000), "-o", "OUT/clips.parquet"
    print_second_release_row("9 members of 20,000 clips", "ensemble", *members, *options)


def run_scaling_benchmark():
    print_heading("Scaling with the input size, with the built-in model")
    for hours in 1, 10:
        measurement = measure_asctool("predict", inputs.make_recording(hours), "--timeline")
        print_row(f"`predict --timeline`, {hours} h at 48 kHz", measurement)
    for clip_count in 5000, 50_000:
        measurement = measure_asctool("predict", inputs.make_clips(clip_count, 1), "-o", "OUT/scenes.parquet")
        print_row(f"`predict -o`, {clip_count:,} files of 1 s", measurement)


def run_level_benchmark():
    print_heading("`predict` with the built-in model, with and without A-weighted levels")
    jobs = {"600 stereo clips of 10 s": inputs.make_clips(600), "1 h of mono at 48 kHz": inputs.make_recording(1)}
    for job, path in jobs.items():
        measurement, baseline = measure_interleaved(
            partial(measure_asctool, "predict", path), partial(measure_baseline, "without_levels", "predict", path)
        )
        print_row(job, measurement, "asctool without levels", baseline)


def run_survey_benchmark():
    print_heading("One week of windows from ten sites")
    table = inputs.make_survey_table(10)
    dense_table = inputs.make_survey_table(10, 10)
    jobs = {
        "`aggregate --every 1h`": ("aggregate", "--every", "1h"),
        "`report`": ("report", "-o", "OUT/report.html"),
        "`report --review`": ("report", "--review", "-o", "OUT/report.html"),
    }
    for job, arguments in jobs.items():
        print_second_release_row(f"{job}, 1.2 million windows", *arguments, table)
        print_row(f"{job}, 12 million windows in the same periods", measure_asctool(*arguments, dense_table))
    day_directory = inputs.make_survey_audio(10) / "site0/20240506"
    print_row("`predict` on one day of audio from one site", measure_asctool("predict", day_directory))


def run_memory_benchmark():
    print_heading("`train`, default recipe, 300 classes, clips of 2 s")
    print_row("20,000 clips", measure_asctool("train", inputs.make_large_store(20_000, 300), "-o", "OUT/model"))
    store = inputs.make_large_store(200_000, 300)
    store_size_mb = sum(shard.stat().st_size for shard in store.glob("*.npz")) / 1e6
    print_row(
        f"200,000 clips ({store_size_mb:.0f} MB), with memory limited to {store_size_mb / 4:.0f} MB",
        measure_asctool("train", store, "-o", "OUT/model", memory_limit_mb=store_size_mb / 4),
    )


def run_cluster_benchmark():
    print_heading("`predict` on a local Dask cluster with one worker per core")
    jobs = {"10 h at 48 kHz": inputs.make_recording(10), "20,000 files of 1 s": inputs.make_clips(20_000, 1)}
    worker_count = count_available_cores()
    with LocalCluster(n_workers=worker_count, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster:
        for job, path in jobs.items():
            measurement = measure_asctool("predict", path, "--cluster", cluster.scheduler_address)
            print_row(job, measurement, "asctool without Dask", measure_asctool("predict", path))


def run_api_benchmark():
    print_heading("Python API, after the libraries are imported; 200 clips of 10 s")

    def call_with_temporary_output(stage, *arguments, **options):
        with tempfile.TemporaryDirectory() as directory:
            stage(*arguments, f"{directory}/output", **options)

    clips = inputs.make_clips(200)
    store = inputs.make_store(200)
    labels = inputs.make_labels(200)
    window_table = inputs.make_table(200, 10)
    clip_table = inputs.make_table(200, 1)
    functions_and_commands = [
        (partial(call_with_temporary_output, asctool.extract, clips), ["extract", clips, "-o", "OUT/store"]),
        (
            partial(call_with_temporary_output, asctool.train, store, recipe="instant", label_regex=LABEL_REGEX),
            ["train", store, "--label-regex", LABEL_REGEX, "--recipe", "instant", "-o", "OUT/model"],
        ),
        (partial(asctool.predict, clips), ["predict", clips]),
        (partial(asctool.aggregate, window_table), ["aggregate", window_table]),
        (partial(asctool.ensemble, [clip_table] * 3), ["ensemble", *[clip_table] * 3]),
        (partial(asctool.evaluate, clip_table, labels), ["evaluate", clip_table, "--labels", labels]),
    ]
    for function, command in functions_and_commands:
        print_row(f"`{command[0]}`", measure_call(function), "equivalent command", measure_asctool(*command))
    print_row(
        "`predict_array`, one clip",
        measure_call(partial(asctool.predict_array, inputs.synthesize_audio(0, 10, 44100), 44100)),
        "equivalent command",
        measure_asctool("predict", inputs.make_clips(1)),
    )


SECTIONS = {
    "start": run_startup_benchmark,
    "predict": run_prediction_benchmark,
    "extract": run_extraction_benchmark,
    "formats": run_format_benchmark,
    "views": run_view_benchmark,
    "embedding": run_embedding_benchmark,
    "epochs": run_epoch_benchmark,
    "release": run_release_benchmark,
    "clips": run_clip_benchmark,
    "tables": run_table_benchmark,
    "select": run_selection_benchmark,
    "growth": run_scaling_benchmark,
    "levels": run_level_benchmark,
    "surveys": run_survey_benchmark,
    "memory": run_memory_benchmark,
    "cluster": run_cluster_benchmark,
    "python": run_api_benchmark,
}

if __name__ == "__main__":
    if unknown_names := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"{min(unknown_names)} is not a section; choose from {', '.join(SECTIONS)}")
    compile_package()
    for section_name in sys.argv[1:] or SECTIONS:
        SECTIONS[section_name]()
