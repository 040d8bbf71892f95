"""The user's own network: running the function that `--model-factory` names, and a checksum of its code.

Only options lead here, never a checkpoint. The checksum keeps a run from being resumed after an edit.
"""

import ast
import copy
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from torch import nn

from seg_uncertainty.checkpoints.metadata import Metadata
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.models.inspection import unwrap, weights_sha256

# A file is imported under a name of ours, since its own, such as `code` or `model`, may be taken.
_FILE_MODULE = "_seg_uncertainty_model_factory"
_LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
# For each imported module: its spec, which a reload replaces, and its code when we first met it.
_FIRST_SEEN: dict[str, tuple[ModuleSpec, str]] = {}


class GivenNetwork:
    """A network that a Python caller gave, standing where `--model-factory` names a function.

    It makes copies, so the caller's own is never changed. As text it tells one network from another.
    The network of a `Checkpoint` comes with the `metadata` that its file would have.
    """

    def __init__(self, model: nn.Module, metadata: Metadata | None = None) -> None:
        self._model, self.metadata = unwrap(model), metadata
        digest = hashlib.sha256(f"{digest_layers(self._model)}{weights_sha256([self._model])}".encode())
        self._name = f"{type(self._model).__name__} {digest.hexdigest()[:16]}"

    def __call__(self) -> nn.Module:
        try:
            return copy.deepcopy(self._model)
        except (RuntimeError, TypeError) as error:
            raise ModelError(f"model= cannot be copied ({_one_line(error)}); use model_factory=") from error

    def __str__(self) -> str:
        return self._name


def digest_layers(model: nn.Module) -> str:
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(model)).encode()).hexdigest()


def factory_code(model: nn.Module, spec: str | GivenNetwork | None) -> str | None:
    """A checksum of the user's code that made `model`, just now, or None if there is none."""
    if not isinstance(spec, str):
        return None if spec is None else code_digest(model, None)
    where = spec.rpartition(":")[0]
    return code_digest(model, _FILE_MODULE if where.endswith(".py") else where)


def call_factory(spec: str | GivenNetwork, known: Mapping[str, int | None]) -> nn.Module:
    """Call `package.module:function` or `file.py:function`.

    Each parameter that it requires is filled by name from `known`, such as `num_classes`.
    """
    if isinstance(spec, GivenNetwork):
        return spec()
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise InputError(f"--model-factory takes package.module:function or file.py:function, not {spec!r}")
    file = Path(os.path.expanduser(where)).resolve() if where.endswith(".py") else None
    with _first_on_path(file.parent if file else Path.cwd()):
        try:
            factory = attrgetter(name)(_import_file(file) if file else importlib.import_module(where))
        except Exception as error:  # importing runs the user's code
            hint = "; modules are sought in the current folder and on the Python path"
            raise ModelError(
                f"cannot import --model-factory {spec}: {_one_line(error)}"
                + (hint if isinstance(error, ModuleNotFoundError) else "")
            ) from error
        if isinstance(factory, nn.Module) or not callable(factory):
            raise ModelError(f"--model-factory {spec} must be a function or class that makes a new network")
        arguments = {parameter: known.get(parameter) for parameter in _required(factory)}
        if unfilled := [parameter for parameter, value in arguments.items() if value is None]:
            raise ModelError(
                f"--model-factory {spec} needs {', '.join(unfilled)}; only num_classes (from --classes) and "
                "in_channels (from --in-channels) can be filled in, so give any other a default"
            )
        try:
            model = factory(**arguments)
        except Exception as error:
            raise ModelError(f"--model-factory {spec} failed: {_one_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise ModelError(f"--model-factory {spec} returned a {type(model).__name__}, not a torch.nn.Module")
    return model


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_FILE_MODULE, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _first_on_path(folder: Path) -> Iterator[None]:
    """Afterwards the folder goes last: the network can still import from it, but it shadows no library."""
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _required(factory: object) -> list[str]:
    assert callable(factory)
    return [
        name
        for name, parameter in inspect.signature(factory).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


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
