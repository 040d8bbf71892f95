"""Finding a model that is named as on the Hugging Face hub. Only its configs and weights are fetched."""

import os
import re
from contextlib import suppress
from pathlib import Path

from seg_uncertainty.checkpoints.foreign import saved_architecture, weights_file
from seg_uncertainty.checkpoints.processor import PREPROCESSOR
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError, about
from seg_uncertainty.models.hugging_face import HUGGING_FACE, checked_config

_NAME = re.compile(r"[A-Za-z0-9][\w-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = re.compile(
    r"\.(pt2?|pth|ckpt|bin|safetensors|onnx|ts|jit|torchscript|pkl|tar|zip|h5|json)", re.I
)
_CONFIGS = ["config.json", PREPROCESSOR]
# A pickle is fetched only from a model that has no safetensors.
_WEIGHTS = (
    ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"],
    ["pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"],
)


def on_disk(path: Path) -> Path:
    """`path`, or for a hub name the model's folder in the hub's cache. It is downloaded if it is missing."""
    if not _is_hub_name(path):
        return path
    name = path.as_posix()
    for weights in _WEIGHTS:
        with suppress(OSError, InputError):
            folder = _snapshot(name, [*_CONFIGS, *weights], local_files_only=True)
            if _is_whole(folder):
                return folder
    note(f"there is no file or folder {path}, so it is sought on the Hugging Face hub")
    _check_kind(_download(name, _CONFIGS), name)
    for weights in _WEIGHTS:
        folder = _download(name, [*_CONFIGS, *weights])
        if (folder / weights[0]).is_file() or (folder / weights[-1]).is_file():
            return folder
    raise InputError(f"the hub's {name} has no PyTorch weights; download its file, and give that")


def _is_hub_name(path: Path) -> bool:
    """`owner/model`. A path into a folder that exists, or to a file of weights, was only mistyped."""
    if not _NAME.fullmatch(path.as_posix()) or _FILE_ENDINGS.fullmatch(path.suffix):
        return False
    return not os.path.lexists(path.parent)


def _is_whole(folder: Path) -> bool:
    """A program that loaded only the model has cached no processor, which says how the model is fed."""
    architecture = saved_architecture(weights_file(folder))
    return bool(architecture and (architecture.name != HUGGING_FACE or (folder / PREPROCESSOR).is_file()))


def _snapshot(name: str, files: list[str], *, local_files_only: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=files, local_files_only=local_files_only))


def _download(name: str, files: list[str]) -> Path:
    try:
        return _snapshot(name, files)
    except Exception as error:  # the hub's client raises many types
        reason = str(error).strip().partition("\n")[0][:160]
        raise InputError(
            f"there is no file or folder {name}, and the Hugging Face hub gave no model of that name "
            f"({reason}); check the path, or run `hf download {name} --local-dir DIR` where that works, "
            "and give DIR"
        ) from error


def _check_kind(folder: Path, name: str) -> None:
    """Before the weights are fetched, which may take long."""
    with about(f"the hub's {name}", ModelError):
        architecture = saved_architecture(folder / _WEIGHTS[0][0])
        if architecture is None:
            raise ModelError("it is no model of Transformers or smp; download its weights, and give those")
        if architecture.name == HUGGING_FACE:
            checked_config(architecture.options)
