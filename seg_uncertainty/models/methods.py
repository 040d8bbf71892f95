"""nn.Module's methods, for networks that hide one behind an attribute, such as `self.modules = []`."""

from collections.abc import Iterator
from typing import Any

from torch import nn

# What torch's own methods call on every submodule.
_CALLED_INSIDE = ("children", "train", "parameters", "apply")


def modules(model: nn.Module) -> Iterator[nn.Module]:
    return (module for _, module in model.named_modules())


def children(model: nn.Module) -> Iterator[nn.Module]:
    return (child for _, child in model.named_children())


def parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    return (parameter for _, parameter in model.named_parameters())


def call(model: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    """Call a method that does not run the network, with the attributes that would hide it set aside."""
    hidden = [
        (state, name, state.pop(name))
        for state in map(vars, modules(model))
        for name in {method, *_CALLED_INSIDE}
        if name in state and not callable(state[name])
    ]
    try:
        return getattr(model, method)(*args, **kwargs)
    finally:
        for state, name, value in hidden:
            state[name] = value
