"""Write compressed audio and video files."""

import av
import numpy as np
import soxr

from asctool.features.synthetic import SYNTHETIC_SAMPLE_RATE, synthesize_scene


def encode_media(
    path, codec, seconds=4, options=None, *, tags=None, video_codec=None, sample_rate=48000, container=None
):
    """Encode a bus scene with the audio `codec`. If `codec` is None, the file has no audio stream.

    The second half is a sine tone, so that a variable bit rate changes. A video stream is 1 s longer than the audio.
    """
    scene = synthesize_scene("bus", seconds, 100)
    samples = soxr.resample(scene, SYNTHETIC_SAMPLE_RATE, sample_rate).astype(np.float32)
    samples[len(samples) // 2 :] = np.sin(np.arange(len(samples) - len(samples) // 2) / 9)[:, None] / 9
    with av.open(str(path), "w", container, options=options) as file:
        file.metadata.update(tags or {})
        codec_options = {"abr": "1", "b": "96k"} if codec == "libmp3lame" else {}
        video_stream = video_codec and file.add_stream(video_codec, 25, width=16, height=16)
        audio_stream = codec and file.add_stream(codec, sample_rate, codec_options)
        if video_stream:
            for frame_index in range(round(25 * seconds) + 25):
                video_frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                video_frame.pts = frame_index
                file.mux(video_stream.encode(video_frame))
            file.mux(video_stream.encode(None))
        if audio_stream:
            audio_frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), "fltp", "stereo")
            audio_frame.rate = sample_rate
            audio_frame.pts = 0
            file.mux([*audio_stream.encode(audio_frame), *audio_stream.encode(None)])
