"""Choosing the size at which a network sees an image, padding to it, and cropping back."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.errors import warn
from seg_uncertainty.core.options.sampling import USUAL_SIZE_MULTIPLE
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.plain import PlainLoop
from seg_uncertainty.sampling.provenance import Statistic
from seg_uncertainty.sampling.switch import isolated, preserved

# The sides that a small image is padded to, in turn, until the network accepts it.
_MINIMUM_SIDES = {3: (32, 64, 128)}
_MINIMUM_SIDES_2D = (64, 128, 256, 512)
STEPS = (1, 2, 4, 8, 16, 32)
# The share of padding above which the user is told.
_NOTABLE = {Statistic.NORMALISATION: 0.1, Statistic.POOLING: 0.25}


def padded_sizes(spatial: Sequence[int], multiple: int) -> Iterator[tuple[int, ...]]:
    """The sizes to try: the next multiple, then larger ones for a network with a minimum."""
    sides = (1, *_MINIMUM_SIDES.get(len(spatial), _MINIMUM_SIDES_2D))
    sizes = (tuple(-(-max(size, side) // multiple) * multiple for size in spatial) for side in sides)
    return iter(dict.fromkeys(sizes))


def pad_to(image: Tensor, size: Sequence[int]) -> Tensor:
    """Repeat the last row and column of `(B, C, *spatial)` up to `size`."""
    extra = [wanted - found for wanted, found in zip(size, image.shape[2:], strict=True)]
    if not any(extra):
        return image
    return F.pad(image, [amount for end in reversed(extra) for amount in (0, end)], mode="replicate")


def crop_to(tensor: Tensor, spatial: Sequence[int]) -> Tensor:
    return tensor[(slice(None), slice(None), *(slice(size) for size in spatial))]


def warn_of_padding(statistic: Statistic, spatial: Sequence[int], size: Sequence[int]) -> bool:
    """Warn if padding to `size` moves a network's whole-image statistic much, and say whether it does."""
    share = 1 - math.prod(spatial) / math.prod(size)
    notable = share > _NOTABLE.get(statistic, 1.0)
    if notable:
        warn(
            f"an input of {tuple(spatial)} is padded to {tuple(size)}, so padding is {share:.0%} of what "
            f"the network's whole-image {statistic.name.lower()} sees, and may move the "
            "maps everywhere; resize or tile it to a size that the network takes"
        )
    return notable


class Padding:
    """Pads to `multiple`. Without one, a network with whole-image statistics gets the least it takes."""

    def __init__(self, loop: PlainLoop, example: Tensor, multiple: int | None) -> None:
        self._loop, self.example, self._multiple = loop, example, multiple or USUAL_SIZE_MULTIPLE
        self._sparing = bool(loop.probe.statistic) and multiple is None
        self._warned = False

    def sizes(self, spatial: Sequence[int]) -> list[tuple[int, ...]]:
        """The sizes to try, in turn."""
        usual = list(padded_sizes(spatial, self._multiple))
        if not self._sparing or usual[0] == tuple(spatial):
            return usual
        steps = ([max(step, least) for least in self._least_steps] for step in STEPS)
        smaller = (tuple(size + -size % m for size, m in zip(spatial, each, strict=True)) for each in steps)
        return list(dict.fromkeys([*smaller, *usual]))

    @property
    def steps(self) -> list[int]:
        """What each side of the first size to try is a multiple of."""
        return self._least_steps if self._sparing else [self._multiple] * (self.example.ndim - 2)

    def accepted(self, spatial: Sequence[int], size: Sequence[int]) -> None:
        """The network took an image at this size. Warns, once, if that moves its statistics much."""
        self._warned = self._warned or warn_of_padding(self._loop.probe.statistic, spatial, size)

    @cached_property
    def _least_steps(self) -> list[int]:
        """What each side must be a multiple of. It is found on the small example, so no image decides it."""
        return [self._least_step(axis) for axis in range(self.example.ndim - 2)]

    def _least_step(self, axis: int) -> int:
        *smaller, largest = STEPS
        for step in smaller:
            if self._takes(axis, step) and self._takes(axis, largest - step):
                return step
        return largest

    def _takes(self, axis: int, extra: int) -> bool:
        """Whether the network runs on a longer side, with an output that covers it at the usual stride."""
        probed = self.example.shape[2:]
        size = list(probed)
        size[axis] += extra
        try:
            with isolated(self._loop.device), preserved(self._loop.root):
                output = main_output(self._loop.run(pad_to(self.example, size), None))[0]
        except Exception:  # networks refuse a size with errors of every kind
            return False
        back = axis - len(probed)
        return output.shape[back] * probed[axis] == self._loop.probe.output.shape[back] * size[axis]
