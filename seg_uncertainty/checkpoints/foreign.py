"""What other programs save beside their weights, and the network that those belong to."""

import copy
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.keys import network_tensors
from seg_uncertainty.checkpoints.tensors import read_tensors
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.limits import MAX_TEXT_BYTES
from seg_uncertainty.models import methods
from seg_uncertainty.models.architectures import (
    SMP,
    Architecture,
    classifier_name,
    logit_channels,
    named_architecture,
)
from seg_uncertainty.models.blueprint import build_quietly
from seg_uncertainty.models.hugging_face import HUGGING_FACE, HuggingFaceNetwork
from seg_uncertainty.models.inspection import class_names, convolutions, input_channels, trial_pass

_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")
# A large model is saved in shards, which such a file lists.
INDEX_FILES = tuple(f"{name}.index.json" for name in _WHOLE_FILES)
_WEIGHT_FILES = (_WHOLE_FILES[0], INDEX_FILES[0], _WHOLE_FILES[1], INDEX_FILES[1])


def weights_file(path: Path) -> Path:
    """`path` itself, or the weights in a training run's folder or a `save_pretrained` folder."""
    if not path.is_dir():
        return path
    for name in _WEIGHT_FILES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"the folder {path} has no {' or '.join(_WHOLE_FILES)}; give the weights file itself")


def config_beside(weights: Path, name: str) -> dict[str, Any] | None:
    """A JSON file that `save_pretrained` writes beside the weights, if it is there."""
    path = weights.with_name(name)
    if weights.name not in (*_WEIGHT_FILES, "model.onnx") or not path.is_file():
        return None
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than {MAX_TEXT_BYTES} bytes, so it is not a network's config")
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object; save the network again") from error


def read_shards(index: Path) -> tuple[dict[str, Tensor], str]:
    """The tensors of all the files that an index lists, and a SHA-256 of them."""
    listed = (config_beside(index, index.name) or {}).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or any(name in ("", "..") or Path(name).name != name for name in names):
        raise InputError(f"{index} does not list files of its own folder; save the network again")
    tensors, digest = {}, hashlib.sha256()
    for name in names:
        shard, _, sha256 = read_tensors(index.with_name(name))
        tensors.update(shard)
        digest.update(sha256.encode())
    return tensors, digest.hexdigest()


def saved_classes(weights: Path) -> ClassTable | None:
    """The classes that a config of Transformers names. A name that repeats is given its number."""
    labels = (config_beside(weights, "config.json") or {}).get("id2label")
    if not isinstance(labels, dict) or len(labels) < 2:
        return None
    names: list[str] = []
    for index, key in enumerate(sorted(labels, key=int)):
        name = "".join(filter(str.isprintable, str(labels[key]))).strip()
        if name in ("", f"LABEL_{index}"):
            name = f"class_{index}"
        names.append(f"{name} ({index})" if name in names else name)
    return ClassTable.of(names)


def saved_architecture(weights: Path) -> Architecture | None:
    """The architecture in the `config.json` of smp or Transformers."""
    config = config_beside(weights, "config.json") or {}
    if "model_type" in config:
        return Architecture(HUGGING_FACE, config)
    kind = str(config.get("_model_class"))
    return Architecture(kind.lower(), config) if kind in SMP.values() else None


def with_current_names(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Transformers saves some networks' tensors under older names, which only its own loader can map."""
    if isinstance(model, HuggingFaceNetwork):
        inner = {key.removeprefix("network."): tensor for key, tensor in tensors.items()}
        return {f"network.{key}": tensor for key, tensor in with_current_names(inner, model.network).items()}
    if "transformers.PreTrainedModel" not in class_names(model):
        return tensors
    own = methods.call(model, "state_dict").keys()
    if own.isdisjoint(tensors) or own <= tensors.keys():
        return tensors
    # Whatever does not fit is left for the caller to report.
    with suppress(RuntimeError, ValueError), torch.random.fork_rng(devices=[]):
        twin, faults = type(model).from_pretrained(
            None, config=copy.deepcopy(model.config), state_dict=dict(tensors), output_loading_info=True
        )
        if not any(faults.values()):
            return methods.call(twin, "state_dict")
    return tensors


def build_to_fit(
    name: str, encoder: str | None, tensors: Mapping[str, Tensor], path: Path, *, noise_head: bool = False
) -> nn.Module:
    """Build a named architecture, with the numbers of channels and classes that the weights have."""
    architecture = named_architecture(name, encoder, 3, 2)
    model = build_quietly(architecture)
    means = {key: tensor for key, tensor in tensors.items() if not key.endswith("_rho")}
    found = network_tensors(model, means, path)
    first, head = (
        found[f"{layer}.weight"] for layer in (next(iter(convolutions(model))), classifier_name(model))
    )
    if first.ndim == head.ndim == 4:
        sizes = {"in_channels": first.shape[1], "classes": head.shape[0] - noise_head}
        if sizes != {"in_channels": 3, "classes": 2}:
            return build_quietly(replace(architecture, options={**architecture.options, **sizes}))
    return model


def channels_and_classes(model: nn.Module, spec: InputSpec) -> tuple[int | None, int | None]:
    """What a network takes and predicts; None where neither its layers nor a small pass say."""
    declared = spec.in_channels or input_channels(model)
    if (logits := logit_channels(model)) is not None:
        return declared, max(logits, 2)
    trial = trial_pass(model, spec.in_channels, spec.output_key)
    if trial is None:
        return declared, None
    return trial.in_channels, trial.logits and max(trial.logits, 2)
