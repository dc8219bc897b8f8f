"""A WAV stream is read to its end, whatever size its header states."""

import io
import os
import struct
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import run_cli

from asctool.errors import InvalidInputError
from asctool.files.audio.decoding import DecodeOptions, read_stretches

SAMPLE_RATE = 8000
SAMPLES = np.random.default_rng(0).normal(0, 0.1, (9001, 2))


def encode_wav(samples=SAMPLES, subtype="PCM_16", file_format="WAV", sample_rate=SAMPLE_RATE):
    """Return the bytes of a file, and the samples that libsndfile reads from it."""
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, sample_rate, subtype, format=file_format)
    return buffer.getvalue(), soundfile.read(io.BytesIO(buffer.getvalue()), dtype="float32", always_2d=True)[0]


def set_data_size(content, size):
    offset = content.index(b"data") + 4
    return content[:offset] + struct.pack("<I", size) + content[offset + 4 :]


def read_pipe(content):
    """Return the samples, (samples, channels), that are decoded from a named pipe with `content`."""
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_bytes, args=[content])
    writer.start()
    try:
        stretches = read_stretches("pipe", DecodeOptions(0.5), is_stream=True)
        return np.hstack([stretch.samples[:, stretch.overlap_sample_count :] for stretch in stretches]).T
    finally:
        writer.join()
        os.unlink("pipe")


@pytest.mark.parametrize("subtype", ["PCM_U8", "ULAW", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_stream_is_read_past_declared_size(subtype):
    content, expected = encode_wav(subtype=subtype)
    for size in 0, 4800, 4801, 0x7FFFFFFF, 0xFFFFFFFF:
        np.testing.assert_array_equal(read_pipe(set_data_size(content, size)), expected, err_msg=f"size {size}")


@pytest.mark.parametrize("file_format", ["WAVEX", "AU", "AIFF"])
def test_stream_of_other_format_is_read(file_format):
    content, expected = encode_wav(file_format=file_format)
    np.testing.assert_array_equal(read_pipe(content), expected)


@pytest.mark.parametrize("channel_count", [1, 2])
def test_metadata_and_repeated_headers_are_not_decoded(channel_count):
    """With one channel, the size of the audio is odd, so a padding byte follows it."""
    content, expected = encode_wav(SAMPLES[:, :channel_count], "PCM_24")
    chunks = b"LIST\5\0\0\0INFOa\0guan\4\0\0\0text"
    for trailer in b"", chunks, b"ID3\3\0\0\0\0\0\x10" + bytes(16):
        np.testing.assert_array_equal(read_pipe(content + trailer), expected)
    np.testing.assert_array_equal(read_pipe(content + chunks + content + content), np.tile(expected, (3, 1)))


def test_change_of_format_is_rejected():
    with pytest.raises(InvalidInputError, match="another format"):
        read_pipe(encode_wav()[0] + encode_wav(SAMPLES[:100], sample_rate=16000)[0])


def test_predict_reads_standard_input_past_declared_size(model):
    content = set_data_size(encode_wav()[0], 0)
    (row,) = run_cli("predict", "-", "-m", model, stdin=content, timeout=120).rows
    assert float(row["end_s"]) == len(SAMPLES) / SAMPLE_RATE
