"""The probe: a small network that turns the encoder's features into class logits, finer than its patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.adam import Adam
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.second_opinion.products import linear

# A patch gets this many labels along each axis.
CELLS = 4
_HIDDEN, _CROP, _CROPS = 128, 8, 12
_STEPS, _PATCHES_PER_STEP = (200, 1500), 80
_DROPOUT = 0.4
# This share of the crops goes to the classes in equal parts, so that rare ones are learnt.
_BALANCED = 0.25
# A wary fit halves the weight of a label at this loss, in nats, but not in its first steps.
_UNLIKELY, _TRUSTING_STEPS = 3, 150


@dataclass(frozen=True, eq=False)
class PatchProbe:
    """A hidden layer for each patch, one more over its 3×3 neighbours, and logits for each of its cells."""

    center: Tensor  # (F,)
    spread: Tensor  # (F,)
    hidden: Tensor  # (H, F)
    hidden_bias: Tensor  # (H,)
    around: Tensor  # (H, H, 3, 3)
    around_bias: Tensor  # (H,)
    output: Tensor  # (K × CELLS², H, 1, 1)
    output_bias: Tensor  # (K × CELLS²,)

    @property
    def classes(self) -> int:
        return len(self.output) // CELLS**2

    def to(self, place: torch.device | torch.dtype) -> "PatchProbe":
        return PatchProbe(**{name: value.to(place) for name, value in vars(self).items()})

    def logits(self, features: Tensor, kept: Tensor | float = 1.0) -> Tensor:
        """`(B, h, w, F)` to `(B, K, CELLS × h, CELLS × w)`. Each feature is weighed by `kept`."""
        scaled = (features - self.center).mul_(kept / self.spread)
        hidden = linear(scaled, self.hidden, self.hidden_bias).relu().permute(0, 3, 1, 2)
        hidden = hidden + F.conv2d(hidden, self.around, self.around_bias, padding=1).relu()
        return F.pixel_shuffle(F.conv2d(hidden, self.output, self.output_bias), CELLS)


def fit_probe(
    features: Sequence[Tensor],
    labels: Sequence[Tensor],
    classes: int,
    generator: torch.Generator,
    wary: bool = False,
    dtype: torch.dtype = torch.float32,
) -> PatchProbe:
    """Minimise the cross-entropy on crops of `(h, w, F)` features, with `(CELLS × h, CELLS × w)` labels.

    It is fitted where the features lie, with products in `dtype`, and returned on the CPU.
    Wrong labels are learnt last, so a `wary` fit, once under way, heeds little those that it finds unlikely.
    """
    sample = torch.cat([each.flatten(0, 1)[:: math.ceil(len(features) / 8)] for each in features]).float()
    device = sample.device
    count, width = sample.shape[1], min(_HIDDEN, sample.shape[1])
    shapes = {
        "hidden": (width, count),
        "around": (width, width, 3, 3),
        "output": (classes * CELLS**2, width, 1, 1),
    }
    crops = _CropSampler(features, labels, classes, generator)
    steps = min(max(crops.patches // _PATCHES_PER_STEP, _STEPS[0]), _STEPS[1])
    with torch.inference_mode(False), torch.enable_grad():
        weights = {}
        for name, shape in shapes.items():
            weights[name] = torch.randn(shape, generator=generator) / math.sqrt(3 * math.prod(shape[1:]))
            weights[f"{name}_bias"] = torch.zeros(shape[0])
        trained = {name: value.to(device).requires_grad_() for name, value in weights.items()}
        center = sample.mean(dim=0).to(dtype).float()
        probe = PatchProbe(center, sample.std(dim=0, correction=0).clamp_min(1e-3), **trained)
        optimizer = Adam(trained.values(), weight_decay=0.05)
        for step in range(steps):
            inputs, truth = crops.draw(dtype)
            kept = (torch.rand(_CROPS, 1, 1, count, generator=generator) > _DROPOUT) / (1 - _DROPOUT)
            logits = probe.to(dtype).logits(inputs, kept.to(device, dtype)).float()
            loss = F.cross_entropy(logits, truth.to(device), ignore_index=VOID, reduction="none")
            if wary and step >= max(steps // 4, _TRUSTING_STEPS):
                loss = loss * torch.sigmoid(_UNLIKELY - loss.detach())
            optimizer.step(loss.mean(), 3e-3 * min((step + 1) / 20, 1 - step / steps))
    return PatchProbe(**{name: value.detach().cpu() for name, value in vars(probe).items()})


class _CropSampler:
    """Draws batches of crops, each around a labelled patch."""

    def __init__(
        self, features: Sequence[Tensor], labels: Sequence[Tensor], classes: int, generator: torch.Generator
    ) -> None:
        self._features, self._labels, self._generator = features, labels, generator
        places = []
        for index, cells in enumerate(labels):
            rows, columns = (cells != VOID).nonzero().T
            found = (torch.full_like(rows, index), rows // CELLS, columns // CELLS, cells[rows, columns])
            places.append(torch.stack([each.int() for each in found], dim=1))
        self._places = torch.cat(places)
        sizes = torch.bincount(self._places[:, 3], minlength=classes).double()
        chances = (1 - _BALANCED) / sizes.sum() + _BALANCED / (sizes.count_nonzero() * sizes)
        self._cumulative = chances[self._places[:, 3]].cumsum(0)
        self.patches = len(self._places) // CELLS**2

    def draw(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        chosen = torch.searchsorted(self._cumulative, torch.rand(_CROPS, generator=self._generator).double())
        offsets = torch.randint(_CROP, (_CROPS, 2), generator=self._generator).tolist()
        # torch turns float16 into bf16 far more quickly by way of float32.
        inputs = torch.zeros(
            _CROPS, _CROP, _CROP, self._features[0].shape[-1], device=self._features[0].device
        )
        truth = torch.full((_CROPS, CELLS * _CROP, CELLS * _CROP), VOID)
        places = self._places[chosen.clamp_max(len(self._places) - 1)].tolist()
        for crop, (index, *place, _) in enumerate(places):
            features = self._features[index]
            starts = zip(place, offsets[crop], features.shape, strict=False)
            top, left = (max(0, min(at - offset, size - _CROP)) for at, offset, size in starts)
            part = features[top : top + _CROP, left : left + _CROP]
            height, width = part.shape[:2]
            inputs[crop, :height, :width] = part
            cells = self._labels[index][CELLS * top :, CELLS * left :]
            truth[crop, : CELLS * height, : CELLS * width] = cells[: CELLS * height, : CELLS * width]
        return inputs.to(dtype), truth
