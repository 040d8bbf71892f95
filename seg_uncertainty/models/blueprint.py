"""All that a checkpoint must say, beside the weights, for a network to be made again."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from seg_uncertainty.core.errors import SegUncertaintyError
from seg_uncertainty.models.architectures import Architecture, build, describe
from seg_uncertainty.models.bayesian import bayesian_spec, restore_bayesian
from seg_uncertainty.models.dropout import add_dropout, added_dropout, remove_dropout
from seg_uncertainty.models.hugging_face import HuggingFaceNetwork
from seg_uncertainty.models.inspection import uncompiled
from seg_uncertainty.models.noise import add_noise_head, has_noise_head

# Attributes that do not change what a trained network computes.
_HARMLESS = {"training", "momentum", "inplace", "_is_encoder_frozen", "_is_full_backward_hook"}


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """An architecture, or None where only the user's code can build it, and what we added to it."""

    architecture: Architecture | None = None
    dropout: list[dict[str, Any]] = field(default_factory=list)
    bayesian: dict[str, Any] | None = None
    noise_head: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> "Blueprint":
        """The architecture is recorded only if building it again gives the same layers and settings."""
        blueprint = cls(
            architecture=describe(model),
            dropout=added_dropout(model),
            bayesian=bayesian_spec(model),
            noise_head=has_noise_head(model),
        )
        if blueprint.architecture is not None:
            try:
                twin = blueprint.complete(build_quietly(blueprint.architecture))
            except SegUncertaintyError:
                twin = None
            if twin is None or not _same_network(twin, model):
                return replace(blueprint, architecture=None)
        return blueprint

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Blueprint":
        """The inverse of `dataclasses.asdict`."""
        named = stored["architecture"]
        return cls(
            architecture=None if named is None else Architecture(named["name"], dict(named["options"])),
            dropout=[_dropout_entry(entry) for entry in stored["dropout"]],
            bayesian=stored["bayesian"],
            noise_head=bool(stored["noise_head"]),
        )

    def complete(self, model: nn.Module) -> nn.Module:
        """Give the bare architecture the recorded additions, in place. Those that it has are not doubled."""
        if self.noise_head:
            add_noise_head(model)
        if self.bayesian is not None:
            restore_bayesian(model, self.bayesian)
        if self.dropout:
            remove_dropout(model)
        for entry in self.dropout:
            add_dropout(model, entry["p"], where=entry["site"], kind=entry["kind"])
        return model


def _dropout_entry(stored: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(stored["site"], str):
        raise TypeError("a dropout site is the name of one layer")
    return {key: stored[key] for key in ("site", "p", "kind")}


def build_quietly(architecture: Architecture) -> nn.Module:
    """Build a network whose first weights will be thrown away, and leave the global generator as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return build(architecture)


def _same_network(twin: nn.Module, model: nn.Module) -> bool:
    ours, theirs = (
        {uncompiled(name): layer for name, layer in net.named_modules(remove_duplicate=False)}
        for net in (twin, model)
    )
    # Transformers adds hooks and attributes of its own to a network as it loads and runs it.
    same = _same_kind if isinstance(model, HuggingFaceNetwork) else _same_layer
    return ours.keys() == theirs.keys() and all(same(ours[name], theirs[name]) for name in ours)


def _same_kind(twin: nn.Module, layer: nn.Module) -> bool:
    return _outline(twin)[:2] == _outline(layer)[:2]


def _same_layer(twin: nn.Module, layer: nn.Module) -> bool:
    if _outline(twin) != _outline(layer):
        return False
    for name in twin._non_persistent_buffers_set:
        # These are not stored, so they must come out of the constructor as they are now.
        built, present = twin._buffers[name], layer._buffers.get(name)
        if built is not None and (present is None or not torch.allclose(built, present.to(built))):
            return False
    missing = object()
    for name, value in vars(twin).items():
        if name in _HARMLESS or not _is_plain(value):
            continue
        other = vars(layer).get(name, missing)
        if not _is_plain(other) or _listed(other) != _listed(value):
            return False
    return True


def _outline(layer: nn.Module) -> tuple[Any, ...]:
    tensors = {**layer._parameters, **layer._buffers}
    return (
        [(kind.__module__, kind.__qualname__) for kind in type(layer).__mro__],
        {name: tensor.shape for name, tensor in tensors.items() if tensor is not None},
        "forward" in vars(layer),
        list(layer._modules) if isinstance(layer, nn.Sequential) else None,
        len(layer._forward_hooks),
        len(layer._forward_pre_hooks),
    )


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _listed(value: object) -> object:
    """JSON turns tuples into lists."""
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value
