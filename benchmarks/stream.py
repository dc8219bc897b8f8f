"""Measure the latency of `predict` on a stream that arrives in real time.

Usage: python benchmarks/stream.py [--model MODEL] [--timeline] [--seconds 60] [--rate 44100]

The audio is sent in blocks of 20 ms, each when its last sample would have been recorded. A row's latency is the time
from its `end_s` until it is read. The clock starts with the process, so the first row includes any remaining start-up.
"""

import argparse
import csv
import io
import subprocess
import sys
import threading
import time
from itertools import cycle, islice
from typing import IO

import numpy as np
import soundfile

from asctool.features.resampling import resample
from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene

BLOCKS_PER_SECOND = 50
SCENE_DURATION_S = 20
HEADER_BYTES = 44
FRAME_BYTES = 4


def synthesize_wav(duration_s: int, sample_rate: int) -> bytes:
    """Return a 16-bit stereo WAV file whose scene changes every `SCENE_DURATION_S` seconds."""
    scenes = islice(cycle(("park", "street", "bus")), duration_s // SCENE_DURATION_S + 1)
    samples = np.vstack([synthesize_scene(scene, SCENE_DURATION_S, seed) for seed, scene in enumerate(scenes)])
    samples = resample(samples.T, SYNTHETIC_SAMPLE_RATE, sample_rate).T[: duration_s * sample_rate]
    file = io.BytesIO()
    soundfile.write(file, samples, sample_rate, "PCM_16", format="WAV")
    return file.getvalue()


def send_in_real_time(wav: bytes, sample_rate: int, pipe: IO[bytes], start_time: float) -> None:
    """Write `wav` to `pipe` like a recorder that started at `start_time`, and close `pipe`."""
    block_bytes = sample_rate // BLOCKS_PER_SECOND * FRAME_BYTES
    with pipe:
        pipe.write(wav[:HEADER_BYTES])
        for offset in range(HEADER_BYTES, len(wav), block_bytes):
            block = wav[offset : offset + block_bytes]
            end_s = (offset + len(block) - HEADER_BYTES) / FRAME_BYTES / sample_rate
            time.sleep(max(0, start_time + end_s - time.monotonic()))
            pipe.write(block)
            pipe.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--timeline", action="store_true", help="measure segments instead of windows")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--rate", type=int, default=44100)
    arguments = parser.parse_args()
    wav = synthesize_wav(arguments.seconds, arguments.rate)
    mode = "--timeline" if arguments.timeline else "--windows"
    command = [sys.executable, "-m", "asctool", "predict", "-", "-m", arguments.model, mode]
    latencies_s = []
    start_time = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        sender_arguments = wav, arguments.rate, process.stdin, start_time
        threading.Thread(target=send_in_real_time, args=sender_arguments, daemon=True).start()
        print("end_s\tlabel\tlatency_s")
        for row in csv.DictReader(map(bytes.decode, process.stdout), delimiter="\t"):
            latencies_s.append(time.monotonic() - start_time - float(row["end_s"]))
            print(f"{row['end_s']}\t{row['label']}\t{latencies_s[-1]:.3f}", flush=True)
    if process.returncode:
        sys.exit(process.returncode)
    print(f"Median latency: {np.median(latencies_s):.3f} s. Maximum: {max(latencies_s):.3f} s.")


if __name__ == "__main__":
    main()
