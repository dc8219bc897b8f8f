"""The built-in model's modules: a feature extractor, and the heads that classify their features.

The names of submodules and buffers are serialized as the names of the ONNX graph's initializers.
"""

import torch
from corpus import SCENES
from distillation import LOGIT_MEAN, LOGIT_SCALE, SCENE_TAGS, TAG_COUNT, TAGS_BY_SCENE
from sources import SOURCES
from torch import Tensor, nn
from windows import WINDOW_FRAMES

from asctool.training.networks.layers import InputSpec
from asctool.training.networks.student import BAND_COUNT, EMBEDDING_SIZE, Student, normalize_loudness

INPUT_SPEC = InputSpec(channels=1, frames=WINDOW_FRAMES, bands=BAND_COUNT, classes=len(SCENES) + 1)
_EARLY_LAYER = 2  # it describes the spectrum, which helps the gate and the adaptation to one recorder
_EARLY_LAYER_SIZE = 96 * 6  # channels and bands
_MODULATION_LAGS = 1, 4, 16  # in frames
_TEXTURE_SIZE = (2 + len(_MODULATION_LAGS)) * BAND_COUNT
_TEXTURE_WEIGHT = 1.5  # in the embedding, where the student's features far outnumber the texture statistics
# A feature vector has the tag scores, the last layer's maximum and mean, an early layer's mean and texture statistics.
TAG_SCORE_COLUMNS = slice(len(SCENES))
LAST_LAYER_COLUMNS = slice(len(SCENES), len(SCENES) + 2 * EMBEDDING_SIZE)
EMBEDDING_COLUMNS = slice(len(SCENES) + EMBEDDING_SIZE, LAST_LAYER_COLUMNS.stop + _EARLY_LAYER_SIZE + _TEXTURE_SIZE)
_MAX_Z_SCORE = 6.0


def pool_logits(logits: Tensor) -> Tensor:
    """Return the logarithm of the mean odds over the patches of `logits`, (batch, patches, tags).

    It is close to the maximum, so a short sound is not averaged out, and an offset of `logits` shifts it equally.
    """
    return logits.clamp(-30, 30).exp().mean(1).log()


def compute_texture_statistics(logmel: Tensor) -> Tensor:
    """Return each band's mean level, and the logarithms of its mean absolute deviation and modulation at each lag."""
    levels = normalize_loudness(logmel)[:, 0]
    means = levels.mean(1, keepdim=True)
    differences = [levels - means, *(levels[:, lag:] - levels[:, :-lag] for lag in _MODULATION_LAGS)]
    variations = torch.cat([difference.abs().mean(1) for difference in differences], 1)
    return torch.cat([means[:, 0], (variations + 0.1).log()], 1)


class StudentFeatures(nn.Module):
    """Maps log-mels, (batch, 1, frames, bands), to feature vectors and to source logits.

    A scene's tag score is the logarithm of the weighted sum of the probabilities of its tags in tags.toml.
    """

    def __init__(self, student: Student, tags: list[str]) -> None:
        """Copy the weights of the scene tags and the sources from `student`, whose first outputs `tags` names."""
        super().__init__()
        self.student = student
        rows = [*map(tags.index, SCENE_TAGS), *range(TAG_COUNT, TAG_COUNT + len(SOURCES))]
        self.tagger = nn.Linear(EMBEDDING_SIZE, len(rows))
        self.tagger.weight.data = student.output.weight.data[rows] * LOGIT_SCALE
        self.tagger.bias.data = student.output.bias.data[rows] * LOGIT_SCALE + LOGIT_MEAN
        tag_weights = [[tag in TAGS_BY_SCENE[scene] for scene in SCENES] for tag in SCENE_TAGS]
        self.register_buffer("tag_weights", torch.tensor(tag_weights).float())

    def forward(self, logmel: Tensor) -> tuple[Tensor, Tensor]:
        tag_probabilities, embedding, source_logits = self.compute_outputs(logmel)
        return self.build_features(tag_probabilities, embedding), source_logits

    def compute_outputs(self, logmel: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scene tags' probabilities, the embedding and the sources' logits, for any frame count."""
        activations = self.student.compute_activations(logmel)
        last_layer = activations[-1].flatten(2)
        # One of the teacher's patches spans three time steps of the student.
        logits = self.tagger(nn.functional.avg_pool1d(last_layer, 3, 1).transpose(1, 2))
        tag_logits, source_logits = logits.split([len(SCENE_TAGS), len(SOURCES)], 2)
        # ONNX Runtime's Sigmoid is imprecise near 0, where most tag probabilities are.
        tag_probabilities = (1 / (1 + torch.exp(-tag_logits.clamp(min=-30)))).mean(1)
        early_means = activations[_EARLY_LAYER].mean(3).flatten(1).sqrt()
        embedding = torch.cat(
            [last_layer.amax(2), last_layer.mean(2), early_means, compute_texture_statistics(logmel)], 1
        )
        return tag_probabilities, embedding, pool_logits(source_logits)

    def build_features(self, tag_probabilities: Tensor, embedding: Tensor) -> Tensor:
        return torch.cat([(tag_probabilities @ self.tag_weights).log(), embedding], 1)

    def fit_tag_weights(self, tag_probabilities: Tensor) -> None:
        """Divide each tag's weight by its mean in `tag_probabilities`, so that frequent tags do not dominate."""
        self.tag_weights /= tag_probabilities.mean(0)[:, None]

    def subtract_source_thresholds(self, thresholds: Tensor) -> None:
        """Shift the sources' logits, so that a logit that equalled its value in `thresholds` becomes 0."""
        self.tagger.bias.data[len(SCENE_TAGS) :] -= thresholds


class Standardizer(nn.Module):
    """Converts features to clipped z-scores."""

    def __init__(self, features: Tensor) -> None:
        """Estimate the means and standard deviations from `features`, (windows, features)."""
        super().__init__()
        std = features.std(0)
        self.register_buffer("mean", features.mean(0))
        # The second term limits the amplification of nearly constant features.
        self.register_buffer("scale", 1 / (std + 0.05 * std.median()))

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) * self.scale).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE)


def select_scene_features(features: Tensor) -> Tensor:
    """Return the tag scores of the standardized `features`, and their last layer scaled to an RMS of 1.

    Without the scaling, unusual audio would have large z-scores, and therefore overconfident predictions.
    """
    last_layer = features[:, LAST_LAYER_COLUMNS]
    return torch.cat([features[:, TAG_SCORE_COLUMNS], last_layer / last_layer.square().mean(1, True).sqrt()], 1)


class Heads(nn.Module):
    """Maps standardized features to the log probabilities of the scenes and of `other`.

    `scene_head` outputs one logit per scene. `gate` outputs logits for scene, sound event and synthetic signal.
    """

    def __init__(self, scene_head: nn.Linear, gate: nn.Module) -> None:
        super().__init__()
        self.scenes = scene_head
        self.gate = gate

    def forward(self, features: Tensor) -> Tensor:
        gate_log_probabilities = self.gate(features).log_softmax(1)
        scene_logits = self.scenes(select_scene_features(features))
        scene_log_probabilities = scene_logits.log_softmax(1) + gate_log_probabilities[:, :1]
        return torch.cat([scene_log_probabilities, gate_log_probabilities[:, 1:].logsumexp(1, True)], 1)


class SceneClassifier(nn.Module):
    """Maps log-mels to the scene logits for short and for full-length windows, the source logits and the embedding."""

    def __init__(
        self, student: StudentFeatures, standardizer: Standardizer, short_heads: Heads, whole_heads: Heads
    ) -> None:
        super().__init__()
        self.student = student
        self.standardizer = standardizer
        self.short = short_heads
        self.whole = whole_heads
        self.register_buffer("embedding_weights", torch.ones(EMBEDDING_COLUMNS.stop - EMBEDDING_COLUMNS.start))
        self.embedding_weights[-_TEXTURE_SIZE:] = _TEXTURE_WEIGHT

    def forward(self, logmel: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        features, source_logits = self.student(logmel)
        features = self.standardizer(features)
        embedding = features[:, EMBEDDING_COLUMNS] * self.embedding_weights
        return self.short(features), self.whole(features), source_logits, embedding
