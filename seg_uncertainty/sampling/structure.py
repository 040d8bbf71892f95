"""Noticing when a network has changed in a way that its probe and its plan cannot follow."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from seg_uncertainty.models import methods

_PLAIN = (bool, int, float, str, type(None))
_SETTINGS = (bool, float, str)


def structure_of(model: nn.Module, inspected: Collection[nn.Module]) -> list[object]:
    """A value that changes with the modules, their hooks, and the attributes of the `inspected` ones.

    It ignores the values of parameters and buffers, which are read afresh at every call.
    """
    structure: list[object] = []
    for module in methods.modules(model):
        state = vars(module)
        own = module in inspected
        tensors = [*module._parameters.items(), *module._buffers.items()]
        structure.append(
            (
                module,
                type(module),
                list(module._modules.keys()),
                [*module._forward_hooks, *module._forward_pre_hooks],
                [(name, t.shape, t.dtype, t.device) for name, t in tensors if t is not None],
                # Any module's setting may turn on a dropout or a softmax. Its integers may be counters.
                {
                    name: _frozen(state[name])
                    for name in state.keys() - _OF_EVERY_MODULE
                    if own or type(state[name]) in _SETTINGS
                },
            )
        )
    return structure


_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _frozen(value: Any) -> object:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple | list):
        return [_frozen(item) for item in value]
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    return id(value), _plain_entries(value if isinstance(value, dict) else getattr(value, "__dict__", {}))


def _plain_entries(config: Mapping[Any, Any], depth: int = 3) -> list[object]:
    """The numbers and names in a config. Its tensors are more likely to be stored results."""
    return [
        (key, repr(value) if isinstance(value, _PLAIN) else _plain_entries(value, depth - 1))
        for key, value in list(config.items())
        if isinstance(value, _PLAIN) or (depth and isinstance(value, dict))
    ]
