"""Finds the source files of a custom network by following its import statements, without executing them."""

import ast
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

import xxhash

_LIBRARY_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[2]),
    )
]


def hash_source_files(module: ModuleType) -> dict[Path, str]:
    """Return the digest of the file of `module`, then those of the files that it imports, directly or indirectly.

    Installed libraries are omitted, except the package of `module` itself.
    """
    digests: dict[Path, str] = {}
    paths = [Path(module.__file__)] if module.__file__ else []
    for path in paths:
        if path not in digests:
            digests[path] = _hash_file(path)
            paths += _find_imported_files(path, own_package=module.__name__.partition(".")[0])
    return digests


def unload_edited_modules(digests: Mapping[Path, str]) -> bool:
    """If a file no longer matches `digests`, make Python import all of them again. Return whether that is the case."""
    if all(path.is_file() and _hash_file(path) == digest for path, digest in digests.items()):
        return False
    files = set(map(str, digests))
    for name, module in list(sys.modules.items()):
        if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]
            package, _, attribute = name.rpartition(".")
            if package in sys.modules:  # `from package import module` would return the attribute.
                vars(sys.modules[package]).pop(attribute, None)
    importlib.invalidate_caches()
    return True


def _hash_file(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def _find_imported_files(path: Path, own_package: str) -> Iterator[Path]:
    """Yield the files that the import statements in `path` refer to, including statements inside functions."""
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except SyntaxError:
        return  # It is a compiled extension, or a module that is never imported.
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _resolve_absolute_name(alias.name.split("."), own_package)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:  # Each name may be a submodule.
                parts = [*(node.module.split(".") if node.module else ()), alias.name]
                if node.level:
                    yield from _resolve_submodules(path.absolute().parents[node.level - 1], parts)
                else:
                    yield from _resolve_absolute_name(parts, own_package)


def _resolve_absolute_name(parts: list[str], own_package: str) -> Iterator[Path]:
    """Yield the file of each package and module in the dotted name `parts`, unless it belongs to a library."""
    try:
        spec = importlib.util.find_spec(parts[0])
    except ValueError:
        return  # The module was not created from a file.
    if spec is None:
        return
    for location in spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else []):
        if parts[0] == own_package or not any(map(Path(location).resolve().is_relative_to, _LIBRARY_DIRECTORIES)):
            if spec.submodule_search_locations:
                yield from _resolve_submodules(Path(location), parts[1:])
            else:
                yield Path(location)


def _resolve_submodules(package_directory: Path, parts: list[str]) -> Iterator[Path]:
    """Yield the file of the package in `package_directory`, and of each part of the relative name `parts`."""
    for depth in range(len(parts) + 1):
        base = package_directory.joinpath(*parts[:depth])
        candidates = [base / "__init__.py", *([base.with_name(f"{base.name}.py")] if depth else ())]
        yield from filter(Path.is_file, candidates)
