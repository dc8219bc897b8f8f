"""The embedding from Google's YAMNet, a tagger of 521 sound classes. Its weights are not distributed with asctool."""

import struct
from pathlib import Path

from asctool.errors import AsctoolError
from asctool.features.onnx_mel import MelConfig
from asctool.features.views.embeddings.download import RemoteFile, fetch_cached_file
from asctool.features.views.embeddings.patches import build_embedding_graph
from asctool.features.views.embeddings.yamnet_weights import HOP_LENGTH, N_FFT, PATCH_FRAMES, Yamnet, parse_yamnet
from asctool.onnx_utils import GraphBuilder

YAMNET = RemoteFile(
    name="yamnet.tflite",
    url=(
        "https://raw.githubusercontent.com/tensorflow/tflite-support/dd3362ea685bb7ab1f7268c81ec567d3b720ae57/"
        "tensorflow_lite_support/cc/test/testdata/task/audio/yamnet_audio_classifier_with_metadata.tflite"
    ),
    sha256="10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de",
)
_EMBEDDED_LAYERS = (12, 18, 22, 26)  # indices among 27 layers; the middle ones encode textures that have no tag


def read_yamnet(path: Path) -> Yamnet:
    """Read the TFLite file `path`. Raise AsctoolError if it is unreadable or does not contain YAMNet."""
    try:
        network = parse_yamnet(path.read_bytes())
        if len(network.convolutions) != _EMBEDDED_LAYERS[-1] + 1:
            raise ValueError("unexpected layer count")
    except OSError as error:
        raise AsctoolError(
            f"{path}: cannot be read ({error.strerror}); pass the path of YAMNet's TFLite file"
        ) from None
    except ValueError, TypeError, LookupError, AttributeError, struct.error:  # FlatBuffers does not validate
        raise AsctoolError(f"{path}: is not YAMNet; use the file from {YAMNET.url}") from None
    return network


def build_yamnet_graph(path: Path | None = None) -> bytes:
    """Return the ONNX graph from `signal` to `embedding`. `path` is the TFLite file, by default a cached download."""
    network = read_yamnet(path or fetch_cached_file(YAMNET))

    def add_layers(graph: GraphBuilder, patches: str) -> list[str]:
        layers = network.add_layers(graph, graph.add("Log", graph.add("Add", patches, network.mel_offset)))
        return [graph.add("Flatten", graph.add("GlobalAveragePool", layers[index])) for index in _EMBEDDED_LAYERS]

    config = MelConfig(network.window, N_FFT, HOP_LENGTH, power=1, filterbank=network.mel_weights)
    return build_embedding_graph(config, PATCH_FRAMES, add_layers)
