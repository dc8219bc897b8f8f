"""The synthetic binaural dataset of `asctool demo`, in the directory layout of the TUT datasets."""

from pathlib import Path

import soundfile

from asctool.features.synthetic import SCENES, SYNTHETIC_SAMPLE_RATE, synthesize_scene
from asctool.files.atomic import write_atomically
from asctool.outputs.locking import lock_output_directory


def write_dataset(
    directory: Path, force: bool = False, recordings_per_scene: int = 6, fold_count: int = 3, clip_duration_s: int = 5
) -> None:
    """Write the audio files, `meta.txt` and the fold lists to `directory`.

    Args:
        directory: The output directory.
        force: Overwrite existing files.
        recordings_per_scene: The number of recordings of each scene. Each recording is cut into two clips.
        fold_count: The number of cross-validation folds.
        clip_duration_s: The duration of each clip in seconds.
    """
    with lock_output_directory(directory, {"command": "demo"}, force, ()) as directory:
        rows = []
        (directory / "audio").mkdir(exist_ok=True)
        for recording_index in range(len(SCENES) * recordings_per_scene):
            scene = list(SCENES)[recording_index // recordings_per_scene]
            recording_id = f"a{recording_index + 1:03}"
            for clip_index in range(2):
                name = f"audio/{recording_id}_{clip_index * clip_duration_s}_{(clip_index + 1) * clip_duration_s}.wav"
                rows.append((name, scene, recording_id, recording_index % recordings_per_scene % fold_count + 1))
                if force or not (directory / name).exists():
                    samples = synthesize_scene(scene, clip_duration_s, recording_index, clip_index)
                    with write_atomically(directory / name) as temporary_path, temporary_path.open("wb") as file:
                        soundfile.write(file, samples, SYNTHETIC_SAMPLE_RATE, "PCM_16", format="WAV")
        _write_label_files(directory, rows, fold_count, force)


def _write_label_files(directory: Path, rows: list[tuple[str, str, str, int]], fold_count: int, force: bool) -> None:
    """Write `meta.txt` and the fold lists. Each of `rows` is a clip's file name, scene, recording ID and test fold."""
    contents = {"meta.txt": "".join("\t".join(row[:3]) + "\n" for row in rows)}
    for fold in range(1, fold_count + 1):
        for split, is_test in ("train", False), ("evaluate", True):
            lines = (f"{name}\t{scene}\n" for name, scene, _, test_fold in rows if (test_fold == fold) == is_test)
            contents[f"evaluation_setup/fold{fold}_{split}.txt"] = "".join(lines)
    (directory / "evaluation_setup").mkdir(exist_ok=True)
    for name, content in contents.items():
        if force or not (directory / name).exists():
            with write_atomically(directory / name) as temporary_path:
                temporary_path.write_text(content, encoding="utf-8")
