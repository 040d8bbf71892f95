"""What other programs save beside their weights, and the network that those belong to."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.keys import network_tensors
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.limits import MAX_TEXT_BYTES
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.models import methods
from seg_uncertainty.models.architectures import (
    SMP,
    Architecture,
    classifier_name,
    logit_channels,
    named_architecture,
)
from seg_uncertainty.models.blueprint import build_quietly
from seg_uncertainty.models.inspection import class_names, convolutions, input_channels, trial_pass

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_PREPROCESSOR = "preprocessor_config.json"


def weights_file(path: Path) -> Path:
    """`path` itself, or the weights in a training run's folder or a `save_pretrained` folder."""
    if not path.is_dir():
        return path
    for name in _WEIGHT_FILES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"the folder {path} has no {' or '.join(_WEIGHT_FILES)}; give the weights file itself")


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


def saved_architecture(weights: Path) -> Architecture | None:
    """The architecture in smp's `config.json`."""
    config = config_beside(weights, "config.json") or {}
    kind = str(config.get("_model_class"))
    return Architecture(kind.lower(), config) if kind in SMP.values() else None


def with_current_names(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Transformers saves some networks' tensors under older names, which only its own loader can map."""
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


def saved_preprocessing(weights: Path) -> InputSpec:
    """What a Hugging Face folder's processor does to the images."""
    config = config_beside(weights, _PREPROCESSOR) or {}
    try:
        return InputSpec(normalization=_normalization(config), resize=_size(config))
    except (TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{weights.with_name(_PREPROCESSOR)} holds no usable normalisation; give --normalization, or "
            "--mean and --std (normalization= in Python)"
        ) from error


def reduces_labels(weights: Path) -> bool:
    """Whether that processor takes 1 from the masks' values, and makes 0 void."""
    with suppress(InputError):  # then `saved_preprocessing` reports it, if it is needed
        config = config_beside(weights, _PREPROCESSOR) or {}
        return any(config.get(key) is True for key in ("do_reduce_labels", "reduce_labels"))
    return False


def _normalization(config: dict[str, Any]) -> Normalization | None:
    # MobileViT's processor takes blue first, and has no mean.
    if config.get("do_normalize", "do_flip_channel_order" not in config):
        if config.get("image_mean") is None or config.get("image_std") is None:
            return None
        scaling = Normalization.of((config["image_mean"], config["image_std"]))
    else:
        scaling = Normalization()
    full = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    scaling = replace(scaling, max_value=None if abs(full - 255) < 0.01 else full)
    return scaling.blue_first() if config.get("do_flip_channel_order") else scaling


def _size(config: dict[str, Any]) -> tuple[int, ...] | None:
    size = config.get("size") if config.get("do_resize", True) else None
    sides: Any = (size.get("height"), size.get("width")) if isinstance(size, dict) else (size, size)
    return sides if all(isinstance(side, int) and side > 0 for side in sides) else None
