"""Running the function that `--model-factory` names. Only settings lead here, never a checkpoint."""

import copy
import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from torch import nn

from seg_uncertainty.checkpoints.user_code import code_digest
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.models.inspection import unwrap, weights_sha256

# A file is imported under a name of ours, since its own, such as `code` or `model`, may be taken.
_FILE_MODULE = "_seg_uncertainty_model_factory"


class GivenNetwork:
    """A network that a Python caller gave, standing where `--model-factory` names a function.

    It makes copies, so the caller's own is never changed. As text it tells one network from another.
    """

    def __init__(self, model: nn.Module, orientation: tuple[str, ...] = (), mpp: float | None = None) -> None:
        self._model, self.orientation, self.mpp = unwrap(model), orientation, mpp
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
