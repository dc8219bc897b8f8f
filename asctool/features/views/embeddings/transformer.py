"""Embeddings from a pretrained Whisper encoder or Audio Spectrogram Transformer (AST)."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu

from asctool.arrays import FloatArray
from asctool.device import resolve_device
from asctool.errors import AsctoolError, format_count, format_truncated_list

_MODEL_TYPES = ("whisper", "audio-spectrogram-transformer")
_FRAME_S = 0.01  # the hop length of both model types
_MIN_DURATION_S = 1.0


class TransformerEmbedder:
    """Embeds audio as the mean and standard deviation over time of every layer.

    All layers are used, because the early ones describe sounds better than the late ones.
    """

    def __init__(self, model: Any, extractor: Any, device: torch.device) -> None:
        self._is_whisper = model.config.model_type == "whisper"
        self._model = (model.get_encoder() if self._is_whisper else model).eval().to(device)
        self._extractor = extractor
        self.sample_rate = int(extractor.sampling_rate)
        if self._is_whisper:
            max_frame_count = min(2 * model.config.max_source_positions, extractor.nb_max_frames)
        else:
            max_frame_count = extractor.max_length = model.config.max_length
        self._max_sample_count = round(max_frame_count * _FRAME_S * self.sample_rate)

    @torch.inference_mode()
    def embed(self, signal: FloatArray) -> FloatArray:
        """Return the embedding vector of `signal`, (samples,) at `sample_rate`."""
        torch.set_num_threads(1)  # clips are processed in parallel
        signal = np.resize(signal, max(len(signal), round(_MIN_DURATION_S * self.sample_rate)))
        compute_states = self._iter_whisper_states if self._is_whisper else self._compute_ast_states
        chunks = np.array_split(signal, math.ceil(len(signal) / self._max_sample_count))
        moments = [
            torch.std_mean(torch.cat(layer), 0, correction=0)
            for layer in zip(*(list(compute_states(chunk)) for chunk in chunks))
        ]
        return torch.cat([moment for std, mean in moments for moment in (mean, std)]).cpu().numpy()

    def _iter_whisper_states(self, signal: FloatArray) -> Iterator[Tensor]:
        """Yield each layer's hidden states. The encoder's `forward` is bypassed, because it requires 30 s of input."""
        inputs = self._extractor(signal, sampling_rate=self.sample_rate, padding="longest", return_tensors="pt")
        encoder = self._model
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(inputs.input_features.to(encoder.device))))).transpose(1, 2)
        yield hidden[0]
        hidden = hidden + encoder.embed_positions.weight[: hidden.shape[1]]
        for layer in encoder.layers:
            hidden = layer(hidden, None)
            hidden = hidden[0] if isinstance(hidden, tuple) else hidden
            yield hidden[0]

    def _compute_ast_states(self, signal: FloatArray) -> list[Tensor]:
        """Return each layer's hidden states. AST has a fixed input length, so a shorter `signal` is tiled."""
        tiled = np.resize(signal, self._max_sample_count + self.sample_rate // 10)
        inputs = self._extractor(tiled, sampling_rate=self.sample_rate, return_tensors="pt").input_values
        output = self._model(inputs.to(self._model.device), output_hidden_states=True)
        # The last entry is the two classification tokens, after the final normalization.
        return [hidden[0] for hidden in (*output.hidden_states, output.last_hidden_state[:, :2])]


@cache
def load_transformer(name: str, device: str = "cpu") -> TransformerEmbedder:
    """Return the cached embedder for `name`, a Hugging Face model ID or a directory. Remote code is never executed."""
    try:
        import transformers
    except ImportError:
        raise AsctoolError(
            "this embedding requires transformers; in asctool's source directory, run: pip install '.[pretrained]'"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in _MODEL_TYPES:
            raise AsctoolError(f"{name}: is a {config.model_type} model; use a Whisper or an AST model")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        model, loading_info = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    except AsctoolError:
        raise
    except Exception as error:  # the hub, its client and the weight readers raise unrelated exception types
        cause = str(error).strip().partition("\n")[0][:160]
        raise AsctoolError(
            f"{name}: cannot be loaded ({cause}); check the name, or download the model and pass its directory"
        ) from None
    # transformers initializes missing weights randomly. Whisper's decoder is not used.
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.startswith("decoder.")):
        raise AsctoolError(
            f"{name}: is missing {format_count(len(missing_keys), 'weight')} "
            f"({format_truncated_list(missing_keys, 2)}); download the complete model again"
        )
    return TransformerEmbedder(model, extractor, resolve_device(device))


def find_weight_files(name: str) -> list[Path]:
    """Return the local weight files of `name`, a model that `load_transformer` has loaded."""
    from transformers.utils.hub import cached_file

    directory = Path(str(cached_file(name, "config.json", local_files_only=True))).parent
    return sorted(directory.glob("*.safetensors")) or sorted(directory.glob("pytorch_model*.bin"))
