"""Reading the tensors out of a weights file without running any of it, and writing them."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from seg_uncertainty.core.atomic import write_bytes
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.limits import MAX_NESTING

_CONVERT = (
    "if you trust the file, convert it once in Python: load it with torch.load(FILE, weights_only=False), "
    "and write only its state dict with torch.save"
)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors on the CPU by dotted name, and any safetensors metadata. Content tells the kind."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
        # A safetensors file starts with the length of its JSON header, in 8 bytes.
        tensors, metadata = _read_safetensors(path) if start[8:9] == b"{" else (_read_pickle(path), {})
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror or error}") from error
    if not tensors:
        raise InputError(f"{path} holds no named tensors; save the network's state_dict()")
    return tensors, metadata


def write_tensors(path: Path, state: Mapping[str, object], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically."""
    tensors = {}
    for name, value in state.items():
        if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value) or value.is_meta:
            raise ModelError(f"cannot save {path}: the network's {name} is not a tensor with values in it")
        # The format takes neither shared nor strided storage, and a copy has neither.
        tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise _damaged(path) from error


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        # Given a path, torch would choose its reader by the extension.
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a cut-off pickle can fail in almost any way
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            cause = f"{path} holds a Python object ({found[1][:80]}), and loading that could run code"
            raise InputError(f"{cause}; {_CONVERT}") from error
        if "TorchScript" in str(error):
            raise InputError(
                f"{path} is a TorchScript program, which is code; if you trust it, convert it once in "
                "Python: torch.save(torch.jit.load(FILE).state_dict(), 'weights.pt')"
            ) from error
        if isinstance(error, pickle.UnpicklingError):
            raise InputError(
                f"{path} is damaged, is not a checkpoint, or is a pickle of more than weights; {_CONVERT}"
            ) from error
        raise _damaged(path) from error
    tensors: dict[str, Tensor] = {}
    _flatten(content, (), tensors, set())
    return tensors


def _flatten(content: object, keys: tuple[str, ...], tensors: dict[str, Tensor], seen: set[int]) -> None:
    """`{"state_dict": {"conv.weight": w}}` becomes `{"state_dict.conv.weight": w}`."""
    if isinstance(content, Tensor) and keys:
        tensors[".".join(keys)] = content
    elif isinstance(content, Mapping) and len(keys) < MAX_NESTING and id(content) not in seen:
        seen.add(id(content))  # a pickle can hold a mapping that holds itself
        for key, value in content.items():
            if isinstance(key, str):
                _flatten(value, (*keys, key), tensors, seen)


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged or cut short, or is not a checkpoint; copy or save it again")
