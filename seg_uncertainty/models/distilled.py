"""A small head that gives, from one ordinary pass, the variance and mutual information of endless samples.

It reads a few of the network's layers, and shifts and scales the logits towards the mean of the samples. That
mean's Gini impurity bounds the variance, as its entropy does the mutual information, and the head gives the
share of each bound that is reached. All that is learnt works at half the resolution, which keeps it cheap.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seg_uncertainty.models import methods
from seg_uncertainty.models.inspection import uncompiled, unwrap

DISTILLED_MAPS = ("variance", "mutual_information")
STRIDES = (1, 2, 4, 8, 16)
GRID = 2
_WIDTH = 32
_SHARES = 3 * len(DISTILLED_MAPS)
_ATTRIBUTE = "_distilled_head"


class Tap(NamedTuple):
    """A layer whose output the head reads, and that output's stride along each axis."""

    layer: str
    channels: int
    stride: tuple[int, ...]


@dataclass(frozen=True)
class HeadRecord:
    """What a checkpoint says of its head.

    `weights` is the SHA-256 of the network that it was fitted to. `error` is the relative L1 distance of its
    variance from the teacher's on held-out images.
    """

    taps: tuple[Tap, ...]
    classes: int
    dims: int
    weights: str
    error: float | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"taps": [tap._asdict() for tap in self.taps]}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "HeadRecord":
        taps = tuple(
            Tap(str(t["layer"]), int(t["channels"]), (*map(int, t["stride"]),)) for t in stored["taps"]
        )
        dims, error = int(stored["dims"]), stored["error"]
        if dims not in (2, 3) or any(len(t.stride) != dims or not {*t.stride} <= {*STRIDES} for t in taps):
            raise ValueError("no head has these strides")
        error = None if error is None else float(error)
        return cls(taps, int(stored["classes"]), dims, str(stored["weights"]), error)

    @property
    def notice(self) -> str:
        """For whoever sees its maps."""
        measured = (
            "" if self.error is None else f" On its held-out images the variance was {self.error:.0%} off."
        )
        return (
            f"Variance and mutual information are distilled: estimated from one pass, not sampled.{measured}"
        )


class Convolution(nn.Module):
    """In two or three dimensions, with its weights as a matrix, which is how Muon takes them."""

    def __init__(self, inputs: int, outputs: int, kernel: Sequence[int], **options: Any) -> None:
        super().__init__()
        self._kernel, self._options = tuple(kernel), options
        self.weight = nn.Parameter(torch.zeros(outputs, math.prod(kernel) * inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, values: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        weight = (self.weight * scale).unflatten(1, (*self._kernel, -1)).movedim(-1, 1)
        return (F.conv2d if len(self._kernel) == 2 else F.conv3d)(values, weight, self.bias, **self._options)


class DistilledHead(nn.Module):
    """Run the network under `reading`, then call `maps` with its logits and what was read."""

    scales: Tensor  # bring each tap's values near 1

    def __init__(self, record: HeadRecord) -> None:
        super().__init__()
        self.record, point, box = record, (1,) * record.dims, (3,) * record.dims
        patches = [[max(1, GRID // step) for step in tap.stride] for tap in record.taps]
        self.taps = nn.ModuleList(
            Convolution(tap.channels, _WIDTH, patch, stride=patch)
            for tap, patch in zip(record.taps, patches, strict=True)
        )
        self.register_buffer("scales", torch.ones(len(record.taps)))
        self.logits = Convolution(2 * record.classes, _WIDTH, point)
        self.context = nn.ModuleList(Convolution(_WIDTH, _WIDTH, box, padding=1) for _ in range(2))
        self.out = Convolution(_WIDTH, _SHARES + 1 + record.classes, point)

    def project(self, index: int, features: Tensor) -> Tensor:
        return self.taps[index](features.float(), self.scales[index]).float()

    def reading(self, network: nn.Module) -> AbstractContextManager[list[Tensor]]:
        """A context that gives a list, which each pass of the network fills for `maps`."""
        return tapped(network, self.record.taps, self.project)

    def maps(self, logits: Tensor, projected: Sequence[Tensor]) -> dict[str, Tensor]:
        """Each `(B, *spatial)`, for `(B, K, *spatial)` logits. The network may have seen a padded image."""
        return dict(zip(DISTILLED_MAPS, self(logits, projected)[0].unbind(1), strict=True))

    def forward(self, logits: Tensor, projected: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The maps `(B, 2, *spatial)`, and the logarithm of the samples' mean probabilities."""
        # Logits that come from probabilities may be endless.
        logits = (logits - logits.amax(dim=1, keepdim=True)).clamp_min(-30)
        coarse = _halved(logits)
        centred = coarse - coarse.mean(dim=1, keepdim=True)
        hidden = self.logits(channels_last(torch.cat([centred / 4, coarse.softmax(dim=1) * 2], dim=1)))
        for tap, features in zip(self.record.taps, projected, strict=True):
            factors = [max(1, step // GRID) for step in tap.stride]
            hidden += _enlarged(channels_last(features), factors, coarse.shape[2:])
        for convolution in self.context:
            hidden = convolution(F.silu(hidden)).add_(hidden)
        fine = _enlarged(self.out(F.silu(hidden)).contiguous(), [GRID] * self.record.dims, logits.shape[2:])
        offset, power, slope, gain, shift = fine.split([2, 2, 2, 1, self.record.classes], dim=1)

        log_mean = torch.addcmul(shift, logits, 1 + gain / 2).log_softmax(dim=1)
        mean = log_mean.exp()
        gini = (1 - (mean * mean).sum(dim=1, keepdim=True)).clamp_min(1e-6)
        entropy = -(mean * log_mean).sum(dim=1, keepdim=True)
        share = (offset + 0.3 * (1 + power) * gini.log() + slope * gini).sigmoid()
        return share * torch.cat([gini, entropy], dim=1), log_mean


def fit_to(values: Tensor, size: Sequence[int]) -> Tensor:
    """`(B, C, *spatial)` cut off, or filled with zeros, at the end of each axis."""
    extra = [wanted - found for wanted, found in zip(size, values.shape[2:], strict=True)]
    # An exported graph serves every size, so it cannot take the short way.
    if not torch.compiler.is_exporting() and max(extra) <= 0:
        return values[:, :, *map(slice, size)]
    return F.pad(values, [amount for end in reversed(extra) for amount in (0, end)])


def channels_last(values: Tensor) -> Tensor:
    """The layout in which convolutions are fastest. An exported graph leaves that to its runtime."""
    return values if torch.compiler.is_exporting() else values.movedim(1, -1).contiguous().movedim(-1, 1)


def _halved(values: Tensor) -> Tensor:
    """The mean of each cell of the grid. torch's own pooling takes several times as long on a CPU."""
    if torch.compiler.is_exporting() or any(side % GRID for side in values.shape[2:]):
        return (F.avg_pool2d if values.ndim == 4 else F.avg_pool3d)(values, GRID, ceil_mode=True)
    for axis in range(2, values.ndim):
        even, odd = values.unflatten(axis, (-1, GRID)).unbind(axis + 1)
        values = even.lerp(odd, 0.5)
    return values


def _enlarged(values: Tensor, factors: Sequence[int], size: Sequence[int]) -> Tensor:
    if max(factors) > 1:
        mode = "bilinear" if len(factors) == 2 else "trilinear"
        values = F.interpolate(values, scale_factor=[*map(float, factors)], mode=mode)
    return fit_to(values, size)


@contextmanager
def tapped(
    network: nn.Module, taps: Sequence[Tap], take: Callable[[int, Tensor], Tensor]
) -> Iterator[list[Tensor]]:
    """`take` gets each tap's number and output at once, since a later layer may overwrite that."""
    taken = [torch.empty(0)] * len(taps)
    layers = named_layers(network)

    def keep(index: int, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        taken[index] = take(index, output)

    with ExitStack() as hooks:
        for index, tap in enumerate(taps):
            hooks.enter_context(layers[tap.layer].register_forward_hook(partial(keep, index)))
        yield taken


def named_layers(network: nn.Module) -> dict[str, nn.Module]:
    """Those that take hooks, by the names that a checkpoint gives them."""
    found = methods.call(network, "named_modules")
    return {uncompiled(name): m for name, m in found if name and not isinstance(m, torch.jit.ScriptModule)}


def head_of(network: object) -> DistilledHead | None:
    return vars(unwrap(network)).get(_ATTRIBUTE) if isinstance(network, nn.Module) else None


def set_head(network: nn.Module, head: DistilledHead | None) -> None:
    """It travels with the network and its copies, but is no layer of it, so the network runs as before."""
    vars(unwrap(network)).pop(_ATTRIBUTE, None)
    if head is not None:
        vars(unwrap(network))[_ATTRIBUTE] = head
