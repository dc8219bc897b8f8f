"""Validate a custom network before training, so that no time is spent on one that cannot be exported."""

import numpy as np
import torch
from torch import Tensor

from asctool.device import open_session
from asctool.errors import AsctoolError
from asctool.exporting.custom_graph import export_custom_network
from asctool.training.input_spec import InputSpec
from asctool.training.networks.custom import CustomNetwork, wrap_user_code_errors
from asctool.training.networks.layers import call_with_seed
from asctool.training.recipe import MemberConfig

_BATCH_SIZES = 1, 3  # the graph is captured with a batch size of 2
_TOLERANCE = 1e-3


def validate_custom_network(member: MemberConfig, spec: InputSpec) -> None:
    """Raise `AsctoolError` unless the network returns finite logits, has gradients and matches its ONNX graph."""
    network = call_with_seed(lambda: CustomNetwork(spec, member), (0,))
    rng = torch.Generator().manual_seed(0)
    batches = [torch.randn(size, spec.channels, spec.frames, spec.bands, generator=rng) for size in _BATCH_SIZES]
    logits = _require_valid_logits(
        member.network, call_with_seed(lambda: network.train()(batches[-1]), (0,)), (len(batches[-1]), spec.classes)
    )
    with wrap_user_code_errors(member.network, "has no gradient"):
        logits.sum().backward()
    expected_logits = [
        _require_valid_logits(member.network, network.eval()(batch), (len(batch), spec.classes)) for batch in batches
    ]
    for actual, expected in zip(_run_exported_network(network, batches), expected_logits):
        if actual.shape != expected.shape or not torch.allclose(actual, expected.float(), _TOLERANCE, _TOLERANCE):
            raise AsctoolError(
                f"{member.network}: its exported graph returns different logits; remove what torch.export cannot "
                "capture, such as randomness or changes of state outside training"
            )


def _require_valid_logits(name: str, logits: object, expected_shape: tuple[int, int]) -> Tensor:
    """Return `logits`, or raise `AsctoolError` unless it is a finite tensor of `expected_shape`."""
    if not isinstance(logits, Tensor) or logits.shape != expected_shape:
        actual = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise AsctoolError(
            f"{name}: returns {actual}, not logits of {expected_shape}; return one tensor of shape (batch, classes)"
        )
    if not logits.isfinite().all():
        raise AsctoolError(
            f"{name}: returns logits that are not finite; handle negative inputs, because the features are standardized"
        )
    return logits


def _run_exported_network(network: CustomNetwork, batches: list[Tensor]) -> list[Tensor]:
    """Export `network` and return the logits that ONNX Runtime computes for each of `batches`."""
    with wrap_user_code_errors(network.name, "cannot be exported", "use layers that ONNX Runtime supports"):
        session = open_session(export_custom_network(network))
    input_name = session.get_inputs()[0].name
    remedy = "read the batch size from x.shape[0], without len() or int()"
    with wrap_user_code_errors(network.name, "its exported graph fails on a batch of another size", remedy):
        return [torch.from_numpy(np.array(session.run(None, {input_name: batch.numpy()})[0])) for batch in batches]
