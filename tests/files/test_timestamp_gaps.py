"""Audio is placed at its container's timestamps."""

import av
import numpy as np
import pytest
from helpers import run_cli
from media import encode_media

from asctool.files.audio.decoding import DecodeOptions, read_stretches
from asctool.files.audio.gaps import GapFiller


def copy_with_gap(source, destination, start_s, gap_s):
    """Copy the audio packets of `source`, and delay those from `start_s` by `gap_s`."""
    with av.open(source) as input_file, av.open(destination, "w") as output_file:
        stream = output_file.add_stream_from_template(input_file.streams.audio[0])
        for packet in input_file.demux(audio=0):
            if packet.size:
                if packet.pts * packet.time_base >= start_s:
                    packet.pts = packet.dts = packet.pts + round(gap_s / packet.time_base)
                packet.stream = stream
                output_file.mux(packet)


def read_samples(path):
    return np.concatenate([stretch.mono for stretch in read_stretches(path, DecodeOptions(30))])


@pytest.mark.parametrize(
    ("extension", "codec"), [("mp4", "aac"), ("mkv", "aac"), ("ts", "aac"), ("ts", "mp2"), ("webm", "libopus")]
)
def test_gap_is_decoded_as_silence(extension, codec):
    """The gaps are in the first, a middle and the last block of the decoder."""
    encode_media(f"source.{extension}", codec)
    expected = read_samples(f"source.{extension}")
    for start_s in 0.5, 2, 3.8:
        copy_with_gap(f"source.{extension}", f"gap.{extension}", start_s, 3)
        samples = read_samples(f"gap.{extension}")
        assert len(samples) - len(expected) == pytest.approx(3 * 48000, abs=1100)
        before, after = round((start_s - 0.1) * 48000), round((start_s + 0.1) * 48000)
        np.testing.assert_allclose(samples[:before], expected[:before], atol=1e-3)
        assert not samples[after : before + 3 * 48000].any()
        assert samples[after + 3 * 48000 :][:2400].std() == pytest.approx(expected[after:][:2400].std(), rel=0.2)


def test_predict_reports_gap_as_silent_and_warns_of_implausible_jump(model):
    encode_media("source.mkv", "aac")
    copy_with_gap("source.mkv", "gap.mkv", 1.5, 3)
    result = run_cli("predict", "gap.mkv", "-m", model, "--windows")
    assert [index for index, row in enumerate(result.rows) if row["status"] == "silent"] == [2, 3]
    copy_with_gap("source.mkv", "jump.mkv", 1.5, 10**7)
    result = run_cli("predict", "jump.mkv", "-m", model, exit_code=3)
    assert "jump.mkv: its timestamps jump by 10000000 s at 1.5" in result.stderr
    assert float(result.rows[0]["end_s"]) == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize(
    ("times_s", "expected_silence_s"),
    [
        ([5, 6.1, 6.9, None, 9], 0),  # jitter
        ([0, 1, 500, 3, 4], 0),  # one wrong timestamp
        ([0, 1, -500, 3, 4], 0),
        ([70, 71, 0, 1, 12, 13], 10),  # the timestamps restart
        ([0, 3001, 3002, 6003, 6004, 9005, 9006], 3000),  # the limit applies to the sum of the gaps
    ],
)
def test_only_confirmed_gaps_within_limit_are_filled(times_s, expected_silence_s):
    frames = [(time_s, np.ones((10, 1), np.float32)) for time_s in times_s]
    samples = np.concatenate(list(GapFiller(10).fill_gaps(frames)))
    assert (samples.sum(), (samples == 0).sum()) == (10 * len(frames), 10 * expected_silence_s)
