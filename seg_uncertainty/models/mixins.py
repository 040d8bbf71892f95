"""Changing what a module does in place, so that its name, hooks, keys and every reference to it survive."""

import functools
from typing import Any

from torch import nn


def mix_in(module: nn.Module, mixin: type) -> None:
    """Make `module` an instance of a class that puts `mixin` before its present class."""
    present: type = type(module)
    module.__class__ = _combined(mixin, present)


@functools.cache
def _combined(*bases: type) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle finds classes by name and this one has none, so record how to make it again.
        return _blank, (_importable_bases(type(self)),), self.__getstate__()

    name = bases[0].__name__ + bases[1].__name__
    return type(name, bases, {"__reduce_ex__": reduce, "__module__": __name__})


def _importable_bases(cls: type) -> tuple[type, ...]:
    if cls.__module__ != __name__:
        return (cls,)
    mixin, base = cls.__bases__
    return (mixin, *_importable_bases(base))


def _blank(bases: tuple[Any, ...]) -> nn.Module:
    cls = bases[-1]
    for mixin in reversed(bases[:-1]):
        cls = _combined(mixin, cls)
    return cls.__new__(cls)
