"""The DCASE 2016 baseline: MFCCs with deltas, and one diagonal Gaussian mixture per class."""

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor, nn

from asctool.training.input_spec import InputSpec

_COEFFICIENT_COUNT = 20
_DELTA_RADIUS = 4  # frames
COMPONENT_COUNT = 16


class Mfcc(nn.Module):
    """Maps log-mels, (batch, channels, frames, bands), to (batch, frames, features).

    The features are the MFCCs including c0, their deltas and their delta-deltas.
    """

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        orders = torch.arange(min(_COEFFICIENT_COUNT, spec.bands))
        dct = torch.cos(np.pi / spec.bands * (torch.arange(spec.bands)[:, None] + 0.5) * orders)
        self.dct = nn.Buffer(dct / dct.norm(dim=0))
        self.frame_count = spec.frames

    def forward(self, inputs: Tensor) -> Tensor:
        static = (inputs @ self.dct).transpose(1, 2).flatten(2)
        delta = self._compute_delta(static)
        return torch.cat([static, delta, self._compute_delta(delta)], 2)

    def _compute_delta(self, features: Tensor) -> Tensor:
        """Return the regression slope along the time axis, with edge padding."""
        padded = torch.cat([*[features[:, :1]] * _DELTA_RADIUS, features, *[features[:, -1:]] * _DELTA_RADIUS], 1)
        lags = range(-_DELTA_RADIUS, _DELTA_RADIUS + 1)
        terms = [lag * padded[:, start : start + self.frame_count] for start, lag in enumerate(lags) if lag]
        return torch.stack(terms).sum(0) / sum(lag * lag for lag in lags)


class GmmClassifier(nn.Module):
    """Computes, for each class, the mean log-likelihood of a window's standardized MFCC frames."""

    def __init__(self, mfcc: Mfcc, mean: Tensor, std: Tensor, mixtures: list[GaussianMixture]) -> None:
        super().__init__()
        self.cepstra = mfcc
        self.class_count = len(mixtures)
        self.mean = nn.Buffer(mean)
        self.deviation = nn.Buffer(std)
        # A Gaussian's log density is linear in x and x ** 2. The bias of -1e9 disables unused components.
        weight = np.zeros((len(mixtures), COMPONENT_COUNT, 2 * len(mean)))
        bias = np.full((len(mixtures), COMPONENT_COUNT), -1e9)
        for label, gmm in enumerate(mixtures):
            weight[label, : gmm.n_components] = np.hstack([gmm.means_ / gmm.covariances_, -0.5 / gmm.covariances_])
            constants = (gmm.means_**2 / gmm.covariances_ + np.log(2 * np.pi * gmm.covariances_)).sum(1)
            bias[label, : gmm.n_components] = np.log(gmm.weights_) - 0.5 * constants
        self.weight = nn.Parameter(torch.from_numpy(weight).float().flatten(0, 1).T.contiguous())
        self.bias = nn.Parameter(torch.from_numpy(bias).float().flatten())

    def forward(self, inputs: Tensor, variant: Tensor) -> Tensor:
        frames = (self.cepstra(inputs) - self.mean) / self.deviation
        log_densities = torch.cat([frames, frames * frames], 2) @ self.weight + self.bias
        return (
            log_densities.reshape(-1, self.cepstra.frame_count, self.class_count, COMPONENT_COUNT).logsumexp(3).mean(1)
        )
