"""copies.py DATA: measure how well and how fast the acoustic fingerprint finds copies.

DATA contains `places/train`, `places/check`, `esc10` and `dcase2013`. Times are CPU times on one thread.
"""

import io
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path
from unittest import mock

import av
import numpy as np
import soundfile
import soxr
from threadpoolctl import threadpool_limits

import asctool
from asctool.arrays import FloatArray
from asctool.features.acoustic_fingerprint import (
    AcousticFingerprint,
    compute_acoustic_fingerprint,
    compute_acoustic_fingerprints,
)
from asctool.features.fingerprint_index import FingerprintIndex, find_matching_pairs
from asctool.files.audio.decoding import DecodeOptions, read_stretches

CUT_DURATION_S = 5
BIT_RATE = 48000
SEARCH_RUN_COUNT = 4
CODECS = [("mp3", "libmp3lame", [16000, 22050, 44100, 48000]), ("ogg", "libopus", [16000, 48000])]
"""The container, the encoder and the sample rates of each kind of copy."""


def list_audio(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.suffix in (".opus", ".ogg", ".wav", ".flac"))


def read_first_stretch(path: Path) -> tuple[FloatArray, int]:
    """Return about the first 30 s of `path` in mono, and the sample rate."""
    stretch = next(read_stretches(str(path), DecodeOptions(30)))
    return stretch.dc_removed, stretch.sample_rate


def transcode(samples: FloatArray, sample_rate: int, container: str, codec: str) -> tuple[FloatArray, int]:
    """Encode `samples` at `BIT_RATE`, and return the decoded samples and their sample rate."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as output:
        stream = output.add_stream(codec, sample_rate, layout="mono", bit_rate=BIT_RATE)
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.rate = sample_rate
        output.mux([*stream.encode(frame), *stream.encode(None)])
    buffer.seek(0)
    with av.open(buffer, "r") as file:
        frames = list(file.decode(audio=0))
    return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].rate


def measure_recall(directory: Path) -> None:
    """Print the fraction of re-encoded cuts, with a random offset, gain and rate, that match their original."""
    rng = np.random.default_rng(0)
    originals = []
    copies = []
    for path in list_audio(directory):
        samples, sample_rate = read_first_stretch(path)
        originals.append(compute_acoustic_fingerprint(samples, sample_rate))
        for container, codec, sample_rates in CODECS:
            start = rng.integers(max(len(samples) - CUT_DURATION_S * sample_rate, sample_rate // 30))
            cut = samples[start:][: CUT_DURATION_S * sample_rate] * 10 ** (rng.uniform(-20, 3) / 20)
            copy_rate = int(rng.choice(sample_rates))
            cut = np.round(np.clip(soxr.resample(cut, sample_rate, copy_rate), -1, 1) * 32767) / 32768
            copies.append(compute_acoustic_fingerprint(*transcode(cut, copy_rate, container, codec)))
    pairs = FingerprintIndex.from_fingerprints(originals).find_matches(copies)
    found_count = int((pairs[:, 0] // len(CODECS) == pairs[:, 1]).sum())
    print(f"{directory}: found {found_count} of {len(copies)} copies ({found_count / len(copies):.1%})")


def measure_false_matches(directories: list[Path]) -> None:
    """Print the pairs of files that match. `directories` contain only distinct recordings."""
    paths = [path for directory in directories for path in list_audio(directory)]
    pairs = find_matching_pairs([compute_acoustic_fingerprint(*read_first_stretch(path)) for path in paths])
    print(f"Matches among {len(paths)} distinct recordings: {[(paths[left], paths[right]) for left, right in pairs]}")


def measure_cpu_time(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_scaling() -> None:
    """Print the mean time to search 10,000 and 100,000 clips of noise, of which 1% are copies."""
    rng = np.random.default_rng(0)
    sample_rate = 2400
    fingerprints: list[AcousticFingerprint] = []
    while len(fingerprints) < 100_000:
        noises = rng.random((99, CUT_DURATION_S * sample_rate), np.float32) - 0.5
        fingerprints += [compute_acoustic_fingerprint(noise, sample_rate) for noise in (*noises, noises[0, 100:])]
    small_s = large_s = 0.0
    for _ in range(SEARCH_RUN_COUNT):
        for subset in batched(fingerprints[:100_000], 10_000, strict=True):
            small_s += measure_cpu_time(partial(find_matching_pairs, subset)) / (10 * SEARCH_RUN_COUNT)
        large_s += measure_cpu_time(partial(find_matching_pairs, fingerprints[:100_000])) / SEARCH_RUN_COUNT
    print(f"Search: {small_s:.2f} s for 10,000 clips, {large_s:.2f} s for 100,000 ({large_s / small_s:.1f} times)")
    pairs = np.unique(np.sort(find_matching_pairs(fingerprints[:100_000])), axis=0)
    print(f"Pairs among 100,000 clips with 1,000 copies: {len(pairs)}")


def measure_extraction_overhead(duration_s: int, clip_count: int) -> None:
    """Print the time that `extract` needs to compute and store the fingerprints of mono WAV files."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        (audio_directory := Path(directory, "audio")).mkdir()
        for index in range(clip_count):
            soundfile.write(audio_directory / f"{index}.wav", rng.normal(size=44100 * duration_s) / 10, 44100)
        extract = partial(asctool.extract, audio_directory, Path(directory, "store"), jobs=1)
        extract()  # loads the modules and fills the caches
        times_s = {True: 0.0, False: 0.0}
        for has_fingerprints in [True, False, False, True] * 15:
            shutil.rmtree(Path(directory, "store"))
            function = compute_acoustic_fingerprints if has_fingerprints else lambda signals, _: [None] * len(signals)
            with mock.patch("asctool.features.stretch.compute_acoustic_fingerprints", function):
                times_s[has_fingerprints] += measure_cpu_time(extract)
    print(f"Added to extract on {duration_s} s clips: {times_s[True] / times_s[False] - 1:.1%}")


if __name__ == "__main__":
    data_directory = Path(sys.argv[1])
    with threadpool_limits(1):
        measure_recall(data_directory / "places/train")
        measure_recall(data_directory / "esc10")
        measure_false_matches([data_directory / "dcase2013", data_directory / "places/check"])
        measure_scaling()
        measure_extraction_overhead(duration_s=10, clip_count=30)
        measure_extraction_overhead(duration_s=1, clip_count=200)
