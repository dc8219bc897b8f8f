"""Fits the Gaussian mixture models of the DCASE 2016 baseline."""

import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

from asctool.training.learners.task import TrainedMember, TrainingTask
from asctool.training.networks.gmm import COMPONENT_COUNT, GmmClassifier, Mfcc
from asctool.training.window_tensors import read_windows

_MAX_FRAME_COUNT = 4_000_000


def fit_gmm_member(task: TrainingTask) -> TrainedMember:
    """Fit one Gaussian mixture per class to the standardized MFCC frames of the training clips."""
    spec = task.dataset.input_spec
    windows = task.dataset.cut_windows(task.training_clips, spec.frames).sample_balanced(
        _MAX_FRAME_COUNT // spec.frames, np.random.default_rng(task.seed)
    )
    mfcc = Mfcc(spec)
    features = torch.cat(
        [
            mfcc(read_windows(task.dataset, batch, spec.frames, torch.device("cpu")))
            for batch in windows.iter_batches(16)
        ]
    )
    std, mean = torch.std_mean(features, (0, 1))
    std = torch.where(std > 1e-4, std, 1)
    # The baseline stops after 40 iterations, whether or not it has converged. The filter is global because
    # `catch_warnings` is not thread-safe: the first thread to finish would remove it.
    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn.mixture")
    frames_by_class = ((features[windows.label == label].flatten(0, 1) - mean) / std for label in range(spec.classes))
    with threadpool_limits(1, "openmp"):
        mixtures = [
            GaussianMixture(
                min(COMPONENT_COUNT, len(frames)),
                covariance_type="diag",
                reg_covar=1e-3,
                max_iter=40,
                random_state=task.seed,
            ).fit(frames.numpy())
            for frames in frames_by_class
        ]
    return TrainedMember(GmmClassifier(mfcc, mean, std, mixtures))
