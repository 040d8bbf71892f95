"""Learning about a network of unknown design: from its layers, its weights, or one trial pass."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.models import methods
from seg_uncertainty.models.outputs import OutputKey, chosen_output, main_output

Network = TypeVar("Network", bound=nn.Module)

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_SIGMOIDS = "_seg_uncertainty_sigmoids"


def check_network(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(f"the model must be one torch.nn.Module, not a {type(model).__name__}")


def convolutions(model: nn.Module) -> dict[str, Any]:
    """The convolutions by dotted name, in the order in which they were declared."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, CONVOLUTIONS)}


def spatial_dims(model: nn.Module) -> int:
    """3 for a network with any 3D convolution, otherwise 2."""
    return 3 if any(len(layer.kernel_size) == 3 for layer in convolutions(model).values()) else 2


def input_channels(model: nn.Module) -> int | None:
    """The channels that the first convolution takes; None where there is none, or it is still lazy."""
    first = next(iter(convolutions(model).values()), None)
    return None if first is None else first.in_channels or None


def class_names(module: nn.Module) -> list[str]:
    """`library.Class` for a module's class and its bases: recognises a network without importing it."""
    return [f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(module).__mro__]


def uncompiled(name: str) -> str:
    """A dotted name as it would be had no part of the network gone through `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def unwrap(model: nn.Module) -> nn.Module:
    """The network inside any `torch.compile`, `DataParallel` and `DistributedDataParallel` wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if "torch.OptimizedModule" in class_names(model):
        return unwrap(model.get_submodule("_orig_mod"))
    return model


def named_weights(models: Sequence[nn.Module]) -> list[tuple[str, Tensor]]:
    entries = (entry for model in models for entry in sorted(methods.call(model, "state_dict").items()))
    return [(name, tensor) for name, tensor in entries if isinstance(tensor, Tensor)]


def weights_sha256(models: Sequence[nn.Module]) -> str:
    digest = hashlib.sha256()
    for name, tensor in named_weights(models):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(bytes_of(tensor))
    return digest.hexdigest()


def bytes_of(tensor: Tensor) -> memoryview:
    dense = tensor.detach().cpu().contiguous()
    # With one element or none, any stride counts as contiguous, and a change of dtype needs a stride of 1.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class TrialPass:
    in_channels: int
    logits: int | None  # None where the output is not a map
    layers: list[nn.Module]  # the convolutions and linear layers, in the order in which they ran


@contextmanager
def on_trial(model: nn.Module) -> Iterator[list[Any]]:
    """Eval mode and a forked generator, both undone afterwards.

    Yields a list that receives the convolutions and linear layers as they run.
    """
    layers: list[nn.Module] = []
    gpus = {weight.device for weight in methods.parameters(model) if weight.is_cuda}
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(list(gpus)):
        for module in methods.modules(model):
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if isinstance(module, (*CONVOLUTIONS, nn.Linear)):
                stack.enter_context(module.register_forward_hook(lambda layer, *_: layers.append(layer)))
        yield layers


def trial_pass(model: nn.Module, in_channels: int | None = None, key: OutputKey = None) -> TrialPass | None:
    """None for a network that needs some other input."""
    model = unwrap(model)
    if any(map(nn.parameter.is_lazy, methods.parameters(model))):
        return None  # a pass would fix their sizes
    side = (32, 32, 32) if spatial_dims(model) == 3 else (64, 64)
    weight = next(methods.parameters(model), torch.zeros(0))
    # The convolution that is declared first need not be the one that sees the image.
    guesses = [in_channels] if in_channels else [input_channels(model) or 3, 3, 1]
    with on_trial(model) as layers:
        for channels in dict.fromkeys(guesses):
            layers.clear()
            try:
                returned = model(weight.new_zeros(1, channels, *side))
                output, _ = main_output(chosen_output(returned, key))
            except Exception:  # the sampler reports real faults, on real images
                continue
            logits = {2: output.shape[1:2].numel(), 1: 1}.get(output.ndim - len(side))
            return TrialPass(channels, logits, list(dict.fromkeys(layers)))
    return None


def mark_sigmoids(model: nn.Module, sigmoids: bool) -> None:
    """Record whether each output has a sigmoid of its own, which its logits cannot show.

    The mark goes wherever the network or a copy of it goes, so nothing takes a softmax of them by mistake.
    """
    if sigmoids or has_sigmoids(model):
        vars(unwrap(model))[_SIGMOIDS] = sigmoids


def has_sigmoids(model: nn.Module) -> bool:
    return bool(vars(unwrap(model)).get(_SIGMOIDS, False))


def refuse_sigmoids(model: nn.Module, user: str) -> None:
    """For what takes only one class for each pixel."""
    if has_sigmoids(model):
        raise ModelError(
            f"this network's classes overlap (--multilabel), and {user} takes one class for each pixel; "
            "train, calibrate, predict and evaluate take such a network"
        )
