"""Following one forward pass, operator by operator, to see where each tensor comes from."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SPREADS = {"var", "std", "var_mean", "std_mean", "linalg_vector_norm"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "aminmax", "median", "logsumexp", *_SPREADS}
# A pooling of at most this many values is local, even where it covers all of a small probe's map.
_LOCAL = 27
_ACTIVATIONS = {"sigmoid": "sigmoid", "sigmoid_": "sigmoid", "_softmax": "softmax"}
# Probabilities are still probabilities after these.
_KEEP_RANGE = ("upsample", "clone", "_to_copy", "clamp", "flip", "cat", "stack")
# And they may be after these, which average, complement or pad them.
_COMBINE = {"add", "rsub", "mul", "div", "mean", "sum", "maximum", "amax", "constant_pad_nd", "avg_pool2d"}
_READ_VALUES = ("_local_scalar_dense", "is_nonzero", "equal")


class Statistic(IntEnum):
    """A statistic of the whole image, which padding would move, by how strongly the output follows it."""

    NONE = 0
    POOLING = 1
    NORMALISATION = 2


def _statistic_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> Statistic:
    """What this call takes from its first argument, which is made from one image."""
    name = operator.overloadpacket.__name__
    if not (name in _REDUCTIONS or "norm" in name or "pool" in name):
        return Statistic.NONE
    names = (argument.name for argument in operator._schema.arguments)
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    # Instance norm arrives as batch norm in training mode. Layer norm of one axis is that of a pixel.
    by_batch = "batch_norm" in name and given.get("training")
    if by_batch or "group_norm" in name or len(given.get("normalized_shape", ())) > 1:
        return Statistic.NORMALISATION
    values = args[0]
    if "adaptive" in name and result.shape != values.shape:
        return Statistic.POOLING
    one_for_each_channel = sum(size > 1 for size in result.shape) <= 1 and result.numel() < values.numel()
    if name in _REDUCTIONS and one_for_each_channel:
        if values.ndim < 4 or given.get("dim") not in (1, [1], -values.ndim + 1, [-values.ndim + 1]):
            return Statistic.NORMALISATION if name in _SPREADS else Statistic.POOLING
    elif "pool" in name and one_for_each_channel and values.numel() > _LOCAL * result.numel():
        return Statistic.POOLING
    return Statistic.NONE


@dataclass
class Origin:
    layers: frozenset[str] = frozenset()  # the random layers that reach the tensor
    activation: str | None = None  # "sigmoid", "softmax" or "clamp", if it was made from their results alone
    of_image: bool = False  # the image's values reach the tensor
    statistic: Statistic = Statistic.NONE  # the strongest of the whole image's that reaches it


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)


class Provenance(TorchDispatchMode):
    """Records each storage's `Origin`, the layers that used a generator, and the peak of live memory."""

    def __init__(self, current_layer: Callable[[], str], device: torch.device) -> None:
        super().__init__()
        self._current_layer, self._device = current_layer, device
        self._origins: dict[int, Origin] = {}
        self._live = 0
        self.drawing: set[str] = set()
        self.peak_bytes = 0
        self.largest = 0  # the elements of the largest tensor made from the image
        self.drawn: list[torch.Size] = []  # the shape of each draw from a generator
        self.reads_random_values = self.reads_image_values = self.unpools = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spares us the import of the compiler, which takes a second."""
        return False

    def origin(self, tensor: Tensor) -> Origin:
        return self._origins.get(id(tensor.untyped_storage()), Origin())

    def mark(self, tensor: Tensor, origin: Origin, *, fresh: bool = False) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._origins:
            size = storage.nbytes() if fresh else 0
            self._live += size
            self.peak_bytes = max(self.peak_bytes, self._live)
            weakref.finalize(storage, _forget, weakref.ref(self), id(storage), size)
        self._origins[id(storage)] = origin

    def forget(self, storage: int, size: int) -> None:
        del self._origins[storage]
        self._live -= size

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        inputs = list(tensors_in((args, kwargs)))
        layers = frozenset[str]().union(*(self.origin(tensor).layers for tensor in inputs))
        self.reads_random_values |= bool(layers) and name in _READ_VALUES
        of_image = any(self.origin(tensor).of_image for tensor in inputs)
        self.reads_image_values |= of_image and name in _READ_VALUES
        self.unpools |= name.startswith("max_unpool")

        # The tag alone is not enough: attention carries it even when its dropout is off.
        before = self._generators() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **kwargs)
        if before is not None and (kwargs.get("generator") is not None or before != self._generators()):
            self.drawing.add(self._current_layer())
            self.drawn += [tensor.shape for tensor in tensors_in(result)]
            layers |= {self._current_layer()}

        activation = self._activation(name, inputs)
        if activation is None and _clamps_to_unit(name, args):
            activation = "clamp"
        statistic = max((self.origin(tensor).statistic for tensor in inputs), default=Statistic.NONE)
        if inputs and self.origin(inputs[0]).of_image and args and args[0] is inputs[0]:
            statistic = max(statistic, _statistic_of(func, args, kwargs, next(tensors_in(result), inputs[0])))
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in tensors_in(result):
            fresh = id(tensor.untyped_storage()) not in given
            if fresh or func._schema.is_mutable:
                self.mark(tensor, Origin(layers, activation, of_image, statistic), fresh=fresh)
                if of_image:
                    self.largest = max(self.largest, tensor.numel())
        return result

    def _activation(self, operator: str, inputs: list[Tensor]) -> str | None:
        if inputs and operator.startswith(_KEEP_RANGE):
            return self.origin(inputs[0]).activation
        if operator.rstrip("_") in _COMBINE:
            found = [self.origin(tensor).activation for tensor in inputs if tensor.numel() > 1]
            return found[0] if found and all(found) else None
        return _ACTIVATIONS.get(operator)

    def _generators(self) -> list[bytes]:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state(self._device))
        return [state.numpy().tobytes() for state in states]


def _clamps_to_unit(name: str, args: tuple[Any, ...]) -> bool:
    limits = [limit for limit in args[1:3] if isinstance(limit, int | float) and 0 <= limit <= 1]
    name = name.rstrip("_")
    return name == "hardsigmoid" or (name in ("clamp", "hardtanh") and len(limits) == 2)


def _forget(owner: "weakref.ref[Provenance]", storage: int, size: int) -> None:
    provenance = owner()
    if provenance is not None:
        provenance.forget(storage, size)
