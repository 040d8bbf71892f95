"""Reading the tensors out of a weights file without running any of it, and writing them."""

import hashlib
import io
import os
import pickle
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from seg_uncertainty.core.atomic import parse_safetensors, write_bytes
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.limits import MAX_NESTING

_CONVERT = (
    "if you trust the file, convert it once in Python: load it with torch.load(FILE, weights_only=False), "
    "and write only its state dict with torch.save"
)
# ONNX has no signature, but its first field is a small version number.
ONNX_START = rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]"
EXPORTED_PROGRAM = "torch.export"
# A program is a zip archive, as a pickle of weights is, and only a program has one of these in it.
_PROGRAMS = {
    "constants.pkl": "TorchScript",
    "archive_format": EXPORTED_PROGRAM,
    "serialized_exported_program.json": EXPORTED_PROGRAM,
}
# How files of other frameworks start.
_OTHER_FORMATS = {
    rb"\x89HDF": "a Keras or other HDF5 file",
    rb"(?s)....TFL3": "a TensorFlow Lite model",
}
# Training code stores these beside its weights. They are never built: a stand-in takes the place of each.
_VALUES = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "bool bytes dict float frozenset int list object range slice str tuple",
    "typing": "Any",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "uuid": "UUID",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "torch.torch_version": "TorchVersion",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
}
_MAPPINGS = {
    "collections": "defaultdict",
    "easydict": "EasyDict",
    "lightning.fabric.utilities.data": "AttributeDict",
    "lightning_fabric.utilities.data": "AttributeDict",
    "pytorch_lightning.utilities.parsing": "AttributeDict",
}
# torch has one list of allowed names for the whole process.
_LOCK = threading.Lock()


def read_weights(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror or error}") from error
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    return content


def program_kind(file: Path | BinaryIO) -> str | None:
    """Which kind of program a file is, if any. Only its names are read."""
    if isinstance(file, Path) and not os.path.isfile(file):  # a pipe can be read only once
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.split("/", 1)[-1] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return None
    return next((kind for name, kind in _PROGRAMS.items() if name in names), None)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str], str]:
    """A file's tensors on the CPU by dotted name, any safetensors metadata, and the SHA-256 of what was read.

    Content tells the kind. The file is read once, since training may replace it at any moment.
    """
    content = read_weights(path)
    if _starts_as_safetensors(content):
        try:
            tensors, metadata = parse_safetensors(content)
        except ValueError as error:
            raise _damaged(path) from error
    else:
        tensors, metadata = _read_pickle(content, path), {}
    if not tensors:
        raise InputError(f"{path} holds no named tensors; save the network's state_dict()")
    return tensors, metadata, hashlib.sha256(content).hexdigest()


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return _starts_as_safetensors(file.read(9))


def _starts_as_safetensors(content: bytes) -> bool:
    """With the length of its JSON header, in 8 bytes."""
    return content[8:9] == b"{"


def read_pickle(path: Path) -> tuple[object, dict[str, Tensor], list[str]]:
    """What a pickle of weights holds, those same tensors by dotted name, and the entries that are left out.

    Those held Python objects, which are never built.
    """
    stored = _unpickle(read_weights(path))
    assert isinstance(stored, dict)
    tensors: dict[str, Tensor] = {}
    _flatten(stored, (), tensors, set())
    left_out = [key for key, value in stored.items() if _has_stand_in(value, set())]
    for key in left_out:
        del stored[key]
    return stored, tensors, list(map(str, left_out))


def _has_stand_in(value: object, seen: set[int]) -> bool:
    if not isinstance(value, dict | list | tuple | set) or id(value) in seen:
        return isinstance(value, _Value) or value is _Value or value is _Mapping
    seen.add(id(value))
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return any(_has_stand_in(part, seen) for part in parts)


def write_tensors(path: Path, state: Mapping[str, object], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically."""
    tensors = {}
    for name, value in state.items():
        if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value) or value.is_meta:
            raise ModelError(f"cannot save {path}: the network's {name} is not a tensor with values in it")
        # The format takes neither shared nor strided storage, and a copy has neither.
        tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def _read_pickle(content: bytes, path: Path) -> dict[str, Tensor]:
    if re.match(ONNX_START, content):
        raise InputError(
            f"{path} is an ONNX model, which holds no PyTorch network; give it as --checkpoint to predict, "
            "evaluate or calibrate (checkpoint= in Python), and give PyTorch weights here"
        )
    if program := program_kind(io.BytesIO(content)):
        raise InputError(
            f"{path} is a {program} program, whose layers cannot be changed or sampled; give it to predict, "
            "evaluate or calibrate with --trust-code (trust_code=True in Python), or convert it to a state "
            "dict, and give that here with its architecture"
        )
    for start, kind in _OTHER_FORMATS.items():
        if re.match(start, content):
            raise InputError(
                f"{path} is {kind}, which is not supported; give PyTorch weights, as a state dict or a "
                "safetensors file, with --model or --model-factory (model= in Python)"
            )
    try:
        stored = _unpickle(content)
    except Exception as error:  # a cut-off pickle can fail in almost any way
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            cause = f"{path} holds a Python object ({found[1][:80]}), and loading that could run code"
            raise InputError(f"{cause}; {_CONVERT}") from error
        if isinstance(error, pickle.UnpicklingError):
            raise InputError(
                f"{path} is damaged, is not a checkpoint, or is a pickle of more than weights; {_CONVERT}"
            ) from error
        raise _damaged(path) from error
    tensors: dict[str, Tensor] = {}
    _flatten(stored, (), tensors, set())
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


class _Value:
    """Takes any arguments and state, and keeps none."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Mapping:
    """Gives the one kind of mapping that the loader fills and sets attributes on. It may hold the weights."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _unpickle(content: bytes) -> object:
    """With torch's `weights_only` loader, past the plain values beside the weights."""
    stand_ins: list[Any] = [
        (kind, f"{module}.{name}")
        for kind, table in ((_Value, _VALUES), (_Mapping, _MAPPINGS))
        for module, names in table.items()
        for name in names.split()
    ]
    with _LOCK, torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
