"""Cutting labelled crops, and scoring one placement of dropout on them, with the error of each figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from scipy.special import stdtrit
from torch import Tensor, nn

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.resize_rule import Resize, fixed_sides, sides_at
from seg_uncertainty.core.windows import Window, part_of
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.inference.crops import CropReader
from seg_uncertainty.metrics.detection import ErrorDetection
from seg_uncertainty.metrics.metric import Metric, ScoredBatch
from seg_uncertainty.metrics.overlap import Overlap
from seg_uncertainty.models.dropout import add_dropout, remove_dropout
from seg_uncertainty.moments.streaming import Moments
from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.training.placement.trace import Trace

_SIDE = {2: 224, 3: 64}
_FEWEST, _MOST = 8, 24
_PIXELS = _MOST * _SIDE[2] ** 2
_FOLDS = 8
_CONFIDENCE = 0.9


class LabelledCrop(NamedTuple):
    image: Tensor  # `(1, C, *spatial)`, as the network takes it
    target: Tensor  # `(1, *spatial)`, channel indices or VOID


class LabelledCropReader(CropReader):
    """Cuts the labelled crops. An image that is resized stays whole, but for `tile`."""

    def __init__(self, dims: int, tile: tuple[int, ...], resize: Resize | None, seed: int) -> None:
        super().__init__(dims, tile or fixed_sides(resize) or (_SIDE[dims],), resize, seed)
        self.count = min(max(_PIXELS // math.prod(self.sides), _FEWEST), _MOST)

    def cut(self, image: OpenItem, count: int) -> list[LabelledCrop]:
        """Up to `count` crops with labels. Those of several classes come first, since structures are rare."""
        windows, plain = list[Window](), list[Window]()
        for window in self.windows(image):
            target = self._target(image, window)
            present = target[target != VOID].unique()
            if len(present) > 1:
                windows.append(window)
            elif len(present) == 1:
                plain.append(window)
            if len(windows) == count:
                break
        crops = (self._read(image, window) for window in sorted((windows + plain)[:count], key=_position))
        return [crop for crop in crops if (crop.target != VOID).any()]

    def _target(self, image: OpenItem, window: Window) -> Tensor:
        target = image.target(self._source(image, window))
        assert target is not None
        return self._flat(target, window)

    def _read(self, image: OpenItem, window: Window) -> LabelledCrop:
        pixels, void = self.pixels(image, window)
        target = self._target(image, window)
        target = target if void is None else target.masked_fill(void, VOID)
        if self._resize:
            sides = sides_at(self._resize, image.shape)
            target = F.interpolate(target[None].float(), sides, mode="nearest-exact")[0].long()
            target = part_of(target, window[: len(self.sides)])
        return LabelledCrop(pixels, target.clone())  # a view would keep the whole image alive


def _position(window: Window) -> list[int]:
    return [part.start for part in reversed(window)]


class Site(NamedTuple):
    name: str
    p: float
    kind: str = "element"


Placement = tuple[Site, ...]


def place(model: nn.Module, placement: Placement) -> None:
    """Make this the network's only added dropout."""
    remove_dropout(model)
    for site in placement:
        add_dropout(model, site.p, where=site.name, kind=site.kind)


@dataclass(frozen=True, eq=False)
class Jackknifed:
    """A figure pooled over the crops, and what it is without each fold of neighbouring crops."""

    value: float
    without: np.ndarray

    def __sub__(self, other: "Jackknifed") -> "Jackknifed":
        return Jackknifed(self.value - other.value, self.without - other.without)

    @property
    def margin(self) -> float:
        """From the jackknife: on such crops, the true figure is below `value + margin` 9 times in 10."""
        freedom = len(self.without) - 1
        return float(stdtrit(freedom, _CONFIDENCE) * math.sqrt(freedom * self.without.var()))


@dataclass(frozen=True, eq=False)
class PlacementTrial:
    placement: Placement
    ap: Jackknifed  # of the variance, at finding the ordinary pass's errors
    loss: Jackknifed  # of mIoU, against the ordinary pass
    cost: float  # the share of a pass that each sample repeats


class Trials:
    """Tries placements on one network, whose added dropout it changes. `void` is its channel for void."""

    def __init__(
        self,
        model: nn.Module,
        crops: Sequence[LabelledCrop],
        options: SamplingOptions,
        classes: int,
        void: int | None,
    ) -> None:
        self._model = remove_dropout(model)
        self._options = options
        self._void = void
        self.crops = [LabelledCrop(*(part.to(options.device) for part in crop)) for crop in crops]
        network = NetworkSampler(model, 0, options.replace(plan=False), self.crops[0].image)
        if (found := network.output_reader.classes) != classes:
            raise InputError(f"the network predicts {found} classes, and {classes} are listed; see --classes")
        self.classes, self._own_layers = classes, tuple(network.loop.probe.layers)
        self.trace = Trace(network, self.crops[0].image)
        self._ordinary = [_labels(network.single_pass(crop.image).logits) for crop in self.crops]

    def is_random(self, placement: Placement) -> bool:
        """Whether samples would differ, with the randomness in the network's own code."""
        return bool(self._own_layers) or any(s.p and self.trace.reaches_output(s.name) for s in placement)

    def has_errors(self, index: int) -> bool:
        target = self.crops[index].target
        return bool(((self._ordinary[index] != target) & (target != VOID)).any())

    def run(self, placement: Placement, chosen: Sequence[int], samples: int) -> PlacementTrial:
        """Score it on the `chosen` crops, of which there must be two.

        The variance is scored on the errors of the ordinary pass. Those are the same for every placement,
        so none gains by making errors of its own, which are easy to find.
        """
        place(self._model, placement)
        network = NetworkSampler(self._model, 0, self._options, self.crops[0].image)
        folds = []
        for fold in np.array_split(chosen, min(_FOLDS, len(chosen))):
            found, sampled, ordinary = ErrorDetection("variance"), *map(Overlap, [self.classes] * 2)
            for index in fold.tolist():
                image, target = self.crops[index]
                moments = Moments((self.classes, *image.shape[2:]), image.device)
                # A crop has the same draws in every trial, and no two crops share any: no seed is favoured.
                for logits, _ in network.chunks(image, range(index * samples, (index + 1) * samples)):
                    moments.update(logits)
                _check(moments.finite())
                prediction = moments.compute()
                sampled.update(ScoredBatch(prediction, target))
                batch = ScoredBatch(replace(prediction, labels=self._ordinary[index]), target)
                found.update(batch)
                ordinary.update(batch)
            folds.append((found, sampled, ordinary))
        ap, after, before = (self._pooled(metrics) for metrics in zip(*folds, strict=True))
        cost = self.trace.cost([*self._own_layers, *(site.name for site in placement)])
        return PlacementTrial(placement, ap, before - after, cost)

    def _pooled(self, folds: Sequence[Metric]) -> Jackknifed:
        def figure(left_out: Metric | None) -> float:
            total = Overlap(self.classes) if isinstance(folds[0], Overlap) else ErrorDetection("variance")
            for fold in folds:
                if fold is not left_out:
                    total.merge(fold)
            found = total.compute(self._void)["miou"] if isinstance(total, Overlap) else total.compute()["ap"]
            return found or 0.0

        return Jackknifed(figure(None), np.array([figure(fold) for fold in folds]))


def _labels(logits: Tensor) -> Tensor:
    _check(logits.isfinite())
    return logits.max(dim=1).indices


def _check(finite: Tensor) -> None:
    if not finite.all():
        raise InputError(
            "the network gives NaN or infinite logits: check the images, their normalisation and the weights"
        )
