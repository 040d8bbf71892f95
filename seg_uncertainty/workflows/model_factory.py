"""Running the function that `--model-factory` names. Only the user's settings lead here, never a checkpoint."""

import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from torch import nn

from seg_uncertainty.core.errors import InputError, ModelError


def call_factory(spec: str, known: Mapping[str, int | None]) -> nn.Module:
    """Call `package.module:function` or `file.py:function`.

    Each parameter that it requires is filled by name from `known`, such as `num_classes`.
    """
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise InputError(f"--model-factory takes package.module:function or file.py:function, not {spec!r}")
    folder, module = (Path(where).parent, Path(where).stem) if where.endswith(".py") else (Path(), where)
    with _first_on_path(folder.expanduser().resolve()):
        try:
            factory = attrgetter(name)(importlib.import_module(module))
        except Exception as error:  # importing runs the user's code
            raise ModelError(
                f"cannot import --model-factory {spec}: {_one_line(error)}; "
                "the module must be in the current folder or on the Python path"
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
