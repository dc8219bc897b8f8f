"""Loads a custom network, `Net(channels, frames, bands, classes)`, from `FILE.py:Net` or `package.module:Net`."""

import importlib
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import cast

import torch
import xxhash
from torch import Tensor, nn

from asctool.errors import AsctoolError
from asctool.training.input_spec import InputSpec
from asctool.training.networks.imports import hash_source_files, unload_edited_modules
from asctool.training.networks.layers import StochasticLayer, call_with_seed
from asctool.training.recipe import MemberConfig

_LIBRARY_DIRECTORIES = (
    str(Path(torch.__file__).parents[1]),  # site-packages
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[2]),
)
_loaded_digests: dict[tuple[str, str], dict[Path, str]] = {}
"""By directory and module name or file: the digests that a network's source files had when it was imported."""


@contextmanager
def wrap_user_code_errors(network: str, failure: str, remedy: str = "fix the code and train again") -> Iterator[None]:
    """Convert an exception from user code into a one-line `AsctoolError` that names the innermost line of user code."""
    try:
        yield
    except AsctoolError, MemoryError:
        raise
    except (Exception, SystemExit) as error:
        locations = [
            f", in line {frame.lineno} of {Path(frame.filename).name}"
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((*_LIBRARY_DIRECTORIES, "<"))
        ]
        cause = str(error).strip().partition("\n")[0] + (locations[-1] if locations else "")
        raise AsctoolError(f"{network}: {failure} ({type(error).__name__}: {cause}); {remedy}") from error


def _import_network_module(network: str) -> ModuleType:
    """Import the file or module that `network` names before its colon.

    The file's directory, or the working directory for a module, is added to `sys.path`, as Python does for a script.
    """
    source = network.rpartition(":")[0]
    is_file = source.lower().endswith(".py")
    if is_file and not Path(source).is_file():
        raise AsctoolError(f"{source}: no such file; in a recipe, the path is relative to the recipe's directory")
    directory = str(Path(source).parent if is_file else Path.cwd())
    if directory not in sys.path:
        sys.path.append(directory)  # at the end, so that a user's `random.py` does not shadow a library
    with wrap_user_code_errors(network, "cannot be imported"):
        if unload_edited_modules(_loaded_digests.get((directory, source), {})):
            del _loaded_digests[directory, source]
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
        if (directory, source) not in _loaded_digests:
            _loaded_digests[directory, source] = hash_source_files(module)
        return module


def _import_file(path: Path) -> ModuleType:
    """Import `path` under a name derived from its content, so that edits are reloaded and file names cannot collide."""
    code = path.read_bytes()
    name = f"asctool_network_{xxhash.xxh3_64_hexdigest(code)}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(code, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def compute_code_digest(network: str) -> str:
    """Hash the file that defines the custom `network`, so that a rerun detects changes to the code."""
    file = _import_network_module(network).__file__
    return xxhash.xxh3_64_hexdigest(Path(file).read_bytes() if file else b"")


def compute_import_digests(network: str) -> list[str]:
    """Hash each file of the user's own code that the custom `network` imports, directly or indirectly."""
    return list(hash_source_files(_import_network_module(network)).values())[1:]


class CustomNetwork(StochasticLayer):
    """Wraps the user's network, and provides it with contiguous inputs and reproducible random numbers."""

    def __init__(self, spec: InputSpec, member: MemberConfig) -> None:
        super().__init__()
        self.name = member.network
        source, _, class_name = self.name.rpartition(":")
        module = _import_network_module(self.name)
        try:
            constructor = attrgetter(class_name)(module)
        except AttributeError:
            raise AsctoolError(
                f"{source}: does not define {class_name!r}; pass the class name after the colon"
            ) from None
        self.input_shape = spec.window_shape
        sizes = (*self.input_shape, spec.classes)
        with wrap_user_code_errors(
            self.name, f"cannot be constructed with (channels, frames, bands, classes) = {sizes}"
        ):
            self.network = constructor(*sizes)
        if not isinstance(self.network, nn.Module):
            raise AsctoolError(
                f"{self.name}: constructs an object of type {type(self.network).__name__}; "
                "derive the class from torch.nn.Module"
            )
        with torch.no_grad():
            self.eval()(torch.zeros(2, *self.input_shape))  # initializes lazy layers

    def forward(self, inputs: Tensor) -> Tensor:
        # Convolutions preserve the channels-last memory format, on which the commonly used `Tensor.view` fails.
        inputs = inputs.clone(memory_format=torch.contiguous_format)
        with wrap_user_code_errors(self.name, f"failed on an input of shape {tuple(inputs.shape)}"):
            if self.generator is None:
                return cast(Tensor, self.network(inputs))
            # torch's dropout layers use the global generator, which all threads share.
            seed = int(torch.randint(2**62, (), generator=self.generator, device=inputs.device))
            return cast(Tensor, call_with_seed(lambda: self.network(inputs), (seed,), inputs.device))
