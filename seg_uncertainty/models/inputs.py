"""What a network's layers say about its input and output, without running it."""

from typing import Any, TypeVar

from torch import nn

from seg_uncertainty.core.errors import ModelError

Network = TypeVar("Network", bound=nn.Module)

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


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
