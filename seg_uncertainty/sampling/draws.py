"""The randomness of one forward pass, made a function of the seed and the sample's number."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seg_uncertainty.sampling.dropout import KINDS, apply_dropout, dropout_arguments
from seg_uncertainty.sampling.masks import Masks, key_of
from seg_uncertainty.sampling.sampler import BatchRefused


@dataclass(frozen=True)
class Seed:
    """What all samples of one network have in common."""

    seed: int = 0
    member: int = 0
    strata: int | None = None  # T, for stratified draws
    share_rows: bool = False


class Draws(TorchFunctionMode):
    """Supplies dropout's masks while active: those of `samples` in `layers`, and none elsewhere.

    The `opaque` layers draw from torch's generator in ways that we cannot intercept, so it is seeded as each
    of them starts. Being a function mode also keeps transformer layers off their fused, dropout-free path.
    The batch holds each sample's `images` in turn, and they share its masks.
    """

    def __init__(
        self,
        seed: Seed,
        samples: range,
        layers: Collection[str],
        opaque: Collection[str],
        device: torch.device,
        images: int = 1,
    ) -> None:
        super().__init__()
        self._images = images
        self._seed, self._samples, self._device = seed, samples, device
        self._layers, self._opaque = layers, opaque
        self._calls: Counter[tuple[str, str]] = Counter()
        self.stack = [""]
        self.rows: list[tuple[str, int]] = []  # each dropout's layer, and the length of its input

    def enter(self, layer: str) -> None:
        self.stack.append(layer)
        if layer in self._opaque:
            on_gpu = self._device.type == "cuda"
            key = key_of(*self._next_call(layer, "generator"), self._samples.start)
            torch.default_generator.manual_seed(key)
            if on_gpu:
                torch.cuda.default_generators[self._device.index].manual_seed(key)

    def leave(self, layer: str) -> None:
        self.stack.pop()

    def drop(self, values: Tensor, layer: str, kind: str, p: float, inplace: bool) -> Tensor:
        if p == 0 or layer not in self._layers:
            return values
        self.rows.append((layer, len(values)))
        if self._images > 1 and len(values) != self._images * len(self._samples):
            raise BatchRefused(f"the first axis of the input of {layer} is not the batch")
        masks = Masks.draw(self._next_call(layer, "mask"), p, self._samples, self._seed.strata)
        result = apply_dropout(values, kind, p, masks, share_rows=self._seed.share_rows or self._images > 1)
        return values.copy_(result) if inplace else result

    def _next_call(self, layer: str, use: str) -> tuple[object, ...]:
        self._calls[layer, use] += 1
        return self._seed.seed, self._seed.member, layer, use, self._calls[layer, use]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in KINDS:
            values, p, inplace = dropout_arguments(*args, **kwargs)
            return self.drop(values, self.stack[-1], KINDS[func], p, inplace)
        if func is F.batch_norm and args[1] is not None:
            # A layer that is in training mode for its dropout may pass that flag to batch norm too.
            kwargs = {**kwargs, "training": False}
        return func(*args, **kwargs)
