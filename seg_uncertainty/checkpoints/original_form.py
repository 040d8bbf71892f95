"""Writing a network's weights in the form of the file that it came from, for the user's own code."""

import io
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.file import CheckpointFile
from seg_uncertainty.checkpoints.foreign import INDEX_FILES
from seg_uncertainty.checkpoints.keys import network_tensors, tensors_under
from seg_uncertainty.checkpoints.processor import PREPROCESSOR
from seg_uncertainty.checkpoints.tensors import is_safetensors, read_pickle, read_tensors, write_tensors
from seg_uncertainty.core.atomic import PARTIAL_PREFIX, write_bytes
from seg_uncertainty.core.console import note
from seg_uncertainty.models import methods
from seg_uncertainty.models.hugging_face import HUGGING_FACE, HuggingFaceNetwork, quietly


def write_in_original_form(model: nn.Module, source: Path | None, key: str | None, out: Path) -> Path | None:
    """Make the folder `out`, unless it exists, and return the file or folder to load.

    `source` is the file or folder that the network was loaded from, with its `--weights-key`. Without one,
    a plain state dict is written. A checkpoint of ours has no other form, and gives None.
    """
    file = CheckpointFile.read(source) if source else None
    if file and file.metadata:
        return None
    name = "state_dict.pt" if file is None else "" if file.architecture() else file.path.name
    if not out.exists():
        partial = out.with_name(PARTIAL_PREFIX + out.name)
        partial.mkdir()
        if file is None:
            _save_pickle(methods.call(model, "state_dict"), partial / name)
        else:
            _write_like(file, model, key, partial)
        partial.rename(out)
    return out / name


def _write_like(file: CheckpointFile, model: nn.Module, key: str | None, folder: Path) -> None:
    architecture = file.architecture()
    for name in ("config.json", PREPROCESSOR) if architecture else ():
        if (config := file.path.with_name(name)).is_file():
            shutil.copyfile(config, folder / name)
    network: Any = model.network if isinstance(model, HuggingFaceNetwork) else model
    if architecture and architecture.name == HUGGING_FACE and hasattr(network, "save_pretrained"):
        # Only the library knows the older names under which it stores some tensors.
        with quietly():
            network.save_pretrained(folder)
    elif file.path.name in INDEX_FILES:
        _fill(file.tensors, model, key, file.path)
        write_tensors(folder / "model.safetensors", file.tensors, {"format": "pt"})
    elif is_safetensors(file.path):
        tensors, metadata, _ = read_tensors(file.path)
        _fill(tensors, model, key, file.path)
        write_tensors(folder / file.path.name, tensors, metadata)
    else:
        stored, tensors, left_out = read_pickle(file.path)
        if left_out:
            note(f"the new file lacks {', '.join(left_out):.200}, as Python objects are never loaded")
        _fill(tensors, model, key, file.path)
        _save_pickle(stored, folder / file.path.name)


def _fill(tensors: Mapping[str, Tensor], model: nn.Module, key: str | None, path: Path) -> None:
    """Overwrite the network's tensors among a file's. Each keeps its name and dtype, and the others stay."""
    state = methods.call(model, "state_dict")
    chosen = tensors if key is None else tensors_under(key, tensors, path)
    with torch.no_grad():
        for name, tensor in network_tensors(model, chosen, path).items():
            tensor.copy_(state[name])


def _save_pickle(content: object, path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getvalue())
