"""A checksum of the user's own code behind a network, so that a run is not resumed after an edit."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from torch import nn

from seg_uncertainty.core.errors import warn

_LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
# For each imported module: its spec, which a reload replaces, and its code when we first met it.
_FIRST_SEEN: dict[str, tuple[ModuleSpec, str]] = {}


def code_digest(model: nn.Module, factory_module: str | None) -> str | None:
    """Of the modules that define the factory and the layers, and all that those import; None if none.

    Installed libraries are left out. Comments, layout and the files' places do not count.
    """
    kinds = {kind for layer in nn.Module.modules(model) for kind in type(layer).__mro__}
    names = {kind.__module__ for kind in kinds} | ({factory_module} if factory_module else set())
    # A script or notebook also holds the calls to us, whose arguments may change. Only its layers count.
    codes = [code for kind in kinds if kind.__module__ == "__main__" for code in _methods(kind)]
    waiting, seen = list(names), {"__main__"}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if (spec := _users_module(name)) is None:
            continue
        with suppress(OSError, SyntaxError, ValueError, RecursionError):  # then it cannot be imported either
            tree = ast.parse(Path(str(spec.origin)).read_bytes())
            codes += _versions(spec, ast.unparse(tree))
            waiting += [name.rpartition(".")[0], *_imports(tree, spec.parent)]
    return hashlib.sha256("\0".join(sorted(codes)).encode()).hexdigest() if codes else None


def _users_module(name: str) -> ModuleSpec | None:
    """Found without importing it, since `forward` may be the first to."""
    spec = _find(name)
    if spec is None or not str(spec.origin).endswith(".py"):
        return None
    file = Path(str(spec.origin)).resolve()
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return None if installed or any(map(file.is_relative_to, _LIBRARIES)) else spec


def _find(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not (parent := name.rpartition(".")[0]):
        return importlib.util.find_spec(name) if name else None
    folders = getattr(_find(parent), "submodule_search_locations", None)
    # By its last name alone: a folder without __init__.py would need its parent to have been imported.
    if folders and (spec := PathFinder.find_spec(name.rpartition(".")[2], list(folders))):
        if spec.origin:
            return importlib.util.spec_from_file_location(name, spec.origin)
        return spec
    return None


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Every name that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _versions(spec: ModuleSpec, code: str) -> list[str]:
    """Python runs a module as it first imported it. Such a run matches neither version."""
    if spec.name not in sys.modules:
        return [code]
    if _FIRST_SEEN.setdefault(spec.name, (spec, code))[0] is not spec:
        _FIRST_SEEN[spec.name] = (spec, code)
    if (first := _FIRST_SEEN[spec.name][1]) == code:
        return [code]
    warn(f"{spec.origin} has changed since Python imported it, and the old code still runs; restart Python")
    return [first, code]


def _methods(kind: type) -> Iterator[str]:
    for method in filter(inspect.isfunction, vars(kind).values()):
        with suppress(OSError):
            yield inspect.getsource(method)
