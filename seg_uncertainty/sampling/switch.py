"""Borrowing the caller's network, handing it back as it was, and noticing when the caller has changed it."""

import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn

from seg_uncertainty.core.input_spec import OutputKey
from seg_uncertainty.models import methods
from seg_uncertainty.models.outputs import chosen_output

_PLAIN = (bool, int, float, str, type(None))
_SETTINGS = (bool, float, str)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Root(nn.Module):
    """A parent for the network, so that even a scripted one has a module that takes hooks."""

    def __init__(self, model: nn.Module, key: OutputKey = None) -> None:
        super().__init__()
        self.model, self.key = model, key

    def forward(self, images: torch.Tensor) -> Any:
        output = self.model(images)
        if self.key is not None and isinstance(output, fx.Proxy):  # its parts show only when the graph runs
            return output.tracer.create_proxy("call_function", chosen_output, (output, self.key), {})
        return chosen_output(output, self.key)


def is_dropout(module: nn.Module) -> bool:
    scripted_as = module.original_name if isinstance(module, torch.jit.ScriptModule) else ""
    return isinstance(module, nn.modules.dropout._DropoutNd) or "Dropout" in scripted_as


@contextmanager
def switched(modules: Collection[nn.Module], training: Collection[nn.Module]) -> Iterator[None]:
    """Put `training` in training mode and all other `modules` in eval mode, without touching children."""
    changed = [module for module in modules if module.training != (module in training)]
    try:
        for module in changed:
            module.training = module in training
        yield
    finally:
        for module in changed:
            module.training = module not in training


@contextmanager
def watched(
    names: Mapping[nn.Module, str], enter: Callable[[str], None], leave: Callable[[str], None]
) -> Iterator[None]:
    """Report each call of these modules, their own hooks included."""
    with ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, _: enter(names[m]), prepend=True)
                )
                hooks.enter_context(module.register_forward_hook(lambda m, *_: leave(names[m])))
        yield


@contextmanager
def preserved(model: nn.Module, *, copy_buffers: bool = False) -> Iterator[None]:
    """Undo whatever a trial pass stores in the modules: attributes, list items and buffers."""
    # A lazy layer changes its class in its first pass.
    classes = {module: type(module) for module in methods.modules(model)}
    states = [vars(module) for module in classes]
    inner = [value for state in states for value in state.values() if isinstance(value, list | dict)]
    saved = [(container, _contents(container)) for container in states + inner]
    try:
        for module in classes:
            if copy_buffers and not isinstance(module, torch.jit.ScriptModule):
                for name, buffer in list(module._buffers.items()):
                    module._buffers[name] = None if buffer is None else buffer.clone()
        yield
    finally:
        for container, contents in saved:
            _restore(container, contents)
        for module, kind in classes.items():
            if type(module) is not kind:
                module.__class__ = kind


def _built_in(container: object) -> Any:
    """Subclasses, such as frozen configs, may refuse or redefine the methods that we need."""
    return next(kind for kind in (OrderedDict, dict, list) if isinstance(container, kind))


def _contents(container: list[Any] | dict[Any, Any]) -> list[Any]:
    """A list's items, or a dict's keys and values in turn."""
    if isinstance(container, list):
        return list.copy(container)
    return list(itertools.chain.from_iterable(_built_in(container).items(container))) if container else []


def _restore(container: list[Any] | dict[Any, Any], contents: list[Any]) -> None:
    present = _contents(container)
    if len(present) == len(contents) and all(map(operator.is_, present, contents)):
        return
    kind = _built_in(container)
    kind.clear(container)
    if isinstance(container, list):
        list.extend(container, contents)
    else:
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            kind.__setitem__(container, key, value)


@contextmanager
def isolated(device: torch.device, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """No gradients, a forked generator, and our precision in place of the caller's autocast."""
    reduced = dtype != torch.float32
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        # The cache of cast weights would outlive a change to them inside a caller's own autocast.
        torch.autocast(device.type, dtype if reduced else None, enabled=reduced, cache_enabled=False),
        _eager(),
    ):
        yield


def _eager() -> AbstractContextManager[object]:
    """Compiled parts would hide their dropout from us. Asking imports the compiler, which takes a second."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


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
