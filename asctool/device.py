"""Device selection (`--device`) for torch and ONNX Runtime."""

import sys
import warnings
from contextlib import nullcontext, redirect_stdout
from functools import cache
from typing import TYPE_CHECKING, Any

from asctool.errors import AsctoolError, UsageError, logger

if TYPE_CHECKING:
    import torch

CUDA_PROVIDER = "CUDAExecutionProvider"


def parse_device(name: str) -> tuple[str, int]:
    """Parse a `--device` value into the device type (`auto`, `cpu` or `cuda`) and the GPU index."""
    device_type, _, index_text = name.partition(":")
    if device_type == "mps":
        raise UsageError(f"--device {name} is not supported: on a Mac, asctool uses the CPU cores; omit --device")
    if device_type not in ("auto", "cpu", "cuda") or (
        index_text and not (device_type == "cuda" and index_text.isdecimal())
    ):
        raise UsageError(f"--device {name!r} is unknown; choose from auto, cpu, cuda, cuda:N")
    return device_type, int(index_text or 0)


@cache
def resolve_device(name: str) -> torch.device:
    """Return the torch device for a `--device` value. `auto` selects the GPU if it is usable, and else the CPU."""
    import torch

    device_type, gpu_index = parse_device(name)
    if device_type == "cpu" or (device_type == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available() or gpu_index >= torch.cuda.device_count():
        raise AsctoolError(f"--device {name}: torch detects no such GPU; use --device cpu")
    gpu = torch.device("cuda", gpu_index)
    # `is_available` is true even if torch has no kernels for the GPU's architecture, so run one.
    try:
        with warnings.catch_warnings(action="ignore"):  # torch reports the same failure in a multi-line warning.
            torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        failure = f"torch cannot compute on GPU {gpu_index} ({str(error).partition('\n')[0]})"
        if device_type == "cuda":
            raise AsctoolError(
                f"--device {name}: {failure}; install a torch build that supports this GPU, or use --device cpu"
            ) from None
        logger.warning(f"Using the CPU, because {failure}. Install a torch build that supports this GPU to use it.")
        return torch.device("cpu")
    return gpu


def open_session(graph: bytes, device: str = "cpu") -> Any:
    """Create a single-threaded ONNX Runtime session for the serialized model `graph`.

    Processing files in parallel is faster than threading one session, and the result does not depend on `--jobs`.
    """
    import onnxruntime

    device_type, gpu_index = parse_device(device)
    providers: list[Any] = ["CPUExecutionProvider"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    should_try_gpu = device_type != "cpu" and CUDA_PROVIDER in onnxruntime.get_available_providers()
    # ONNX Runtime prints provider errors on standard output, where they would corrupt the prediction table.
    with redirect_stdout(sys.stderr) if should_try_gpu else nullcontext():
        if should_try_gpu:
            onnxruntime.preload_dlls()  # Loads the CUDA libraries that pip installed for torch.
            # TF32 has too little precision for the texture statistics.
            cuda_options = {"device_id": gpu_index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
            providers.insert(0, (CUDA_PROVIDER, cuda_options))
        session = onnxruntime.InferenceSession(graph, options, providers)
    session.disable_fallback()  # Otherwise a failed run prints on standard output too, and retries on the CPU.
    # If the CUDA provider fails to load, ONNX Runtime falls back to the CPU without raising an exception.
    if device_type == "cuda" and CUDA_PROVIDER not in session.get_providers():
        raise UsageError(
            "--device cuda requires a GPU and onnxruntime-gpu; install it instead of onnxruntime, or use --device cpu"
        )
    return session
