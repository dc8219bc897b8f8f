"""yamnet.py DIRECTORY TFLITE HOP_S: print YAMNet's top tag for each file, with LiteRT in one process per core."""

import os
import sys
from functools import cache
from multiprocessing import get_context
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import soundfile
import soxr
from ai_edge_litert.interpreter import Interpreter

SAMPLE_RATE = 16000
PATCH_SAMPLES = 15600


@cache
def load_interpreter():
    """Return the interpreter, and the indices of its input and output tensors."""
    interpreter = Interpreter(sys.argv[2], num_threads=1)
    interpreter.allocate_tensors()
    return interpreter, interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]


def predict_top_tag(path):
    interpreter, input_index, output_index = load_interpreter()
    samples, sample_rate = soundfile.read(path, dtype="float32", always_2d=True)
    signal = soxr.resample(samples.mean(axis=1), sample_rate, SAMPLE_RATE)
    patch_scores = []
    for start in range(0, len(signal) - PATCH_SAMPLES + 1, round(float(sys.argv[3]) * SAMPLE_RATE)):
        interpreter.set_tensor(input_index, signal[start : start + PATCH_SAMPLES])
        interpreter.invoke()
        patch_scores.append(interpreter.get_tensor(output_index)[0])
    return path, np.mean(patch_scores, axis=0).argmax()


if __name__ == "__main__":
    # The CPU time of a fork server's workers would not be attributed to this process.
    with get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        for path, tag in pool.imap(predict_top_tag, sorted(Path(sys.argv[1]).iterdir()), chunksize=8):
            print(path, tag)
