"""Fitting the head to the teacher's examples.

The teacher's maps are noisy. Tweedie's deviance has its minimum at their mean, and at a power between 1 and 2
it heeds both the peaks, which make up most of the variance, and the quiet places, which rank the errors.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.core.prediction import entropy_of
from seg_uncertainty.models.distilled import STRIDES, DistilledHead, HeadRecord, channels_last, fit_to
from seg_uncertainty.training.distillation.teacher import TeacherExample

BATCH_PIXELS = 12 * 64**2
_SIDE = {2: 64, 3: 32}
_CELL = max(STRIDES)  # windows start where a cell of every tap does
_POWER, _FLOOR = 1.3, 1e-5
_RATE, _WARM_UP = 6e-3, 0.1


def deviance(predicted: Tensor, noisy: Tensor) -> Tensor:
    """Without the terms that do not depend on the prediction."""
    predicted, noisy = predicted + _FLOOR, noisy + _FLOOR
    return predicted ** (1 - _POWER) * (noisy / (_POWER - 1) + predicted / (2 - _POWER))


class HeadFit:
    """Each step depends only on the state and its number, so a fit that resumes ends as an unbroken one."""

    def __init__(
        self,
        record: HeadRecord,
        examples: Sequence[TeacherExample],
        steps: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.done, self._steps, self._seed, self._device = 0, steps, seed, device
        self._examples = examples
        sizes = torch.tensor([example["maps"].shape[2:] for example in examples]).median(dim=0).values
        self._sides = [min(_SIDE[record.dims], side + -side % _CELL) for side in sizes.tolist()]
        # There is more to learn where the ordinary pass doubts. Going by the noisy maps would bias the fit.
        doubts = [_cells(example["doubt"]) for example in examples]
        self._grids = [doubt.shape for doubt in doubts]
        self._starts = torch.tensor([0, *(doubt.numel() for doubt in doubts)]).cumsum(0)
        weights = torch.cat([doubt.flatten() for doubt in doubts]).double()
        self._weights = (weights + weights.mean() + 1e-12).cumsum(0)

        self.head = _new_head(record, examples, seed).to(device)
        matrices = [layer.weight for layer in (*self.head.taps, self.head.logits, *self.head.context)]
        others = [each for each in self.head.parameters() if not any(each is matrix for matrix in matrices)]
        self._optimizers = [
            torch.optim.Muon(matrices, _RATE, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, _RATE, betas=(0.9, 0.98), weight_decay=0.01),
        ]

    def step(self) -> None:
        logits, maps, mean, inside, *features = self._batch()
        projected = [self.head.project(index, each) for index, each in enumerate(features)]
        predicted, log_mean = self.head(logits, projected)
        loss = deviance(predicted, maps).mean(dim=1) - (mean * log_mean).sum(dim=1)
        self.head.zero_grad()
        (loss * inside[:, 0]).mean().backward()
        torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
        share = (self.done + 0.5) / self._steps
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = _RATE * min(share / _WARM_UP, (1 - share) / (1 - _WARM_UP))
            optimizer.step()
        self.done += 1

    def state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"done": self.done, "head": self.head.state_dict(), "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.head.load_state_dict(state["head"])
        for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)

    def _batch(self) -> list[Tensor]:
        generator = torch.Generator().manual_seed((self._seed + self.done) % 2**63)
        count = min(max(BATCH_PIXELS // math.prod(self._sides), 2), 12)
        draws = torch.rand(count, 1 + len(self._sides), generator=generator, dtype=torch.float64)
        windows = [self._window(draw) for draw in draws.tolist()]
        stacked = [torch.cat(each).to(self._device, torch.float32) for each in zip(*windows, strict=True)]
        return [each.contiguous() for each in stacked[:4]] + list(map(channels_last, stacked[4:]))

    def _window(self, draws: list[float]) -> list[Tensor]:
        """One that holds a cell, which is drawn by its weight."""
        cell = torch.searchsorted(self._weights, draws[0] * self._weights[-1])
        index = int(torch.searchsorted(self._starts, cell, right=True)) - 1
        example, grid = self._examples[index], self._grids[index]
        place = torch.unravel_index(cell - self._starts[index], grid)
        starts = [
            _CELL * max(0, min(int(at) - int(draw * side // _CELL), cells - side // _CELL))
            for at, draw, side, cells in zip(place, draws[1:], self._sides, grid, strict=True)
        ]

        def cut(values: Tensor, stride: Sequence[int] = (1, 1, 1)) -> Tensor:
            spans = [
                slice(a // s, (a + n) // s) for a, n, s in zip(starts, self._sides, stride, strict=False)
            ]
            return fit_to(values[:, :, *spans], [span.stop - span.start for span in spans])

        inside = torch.ones(()).expand(example["doubt"].shape)
        whole = [cut(each) for each in (example["logits"], example["maps"], example["mean"], inside)]
        taps = zip(example["features"], self.head.record.taps, strict=True)
        return whole + [cut(features, tap.stride) for features, tap in taps]


def _cells(values: Tensor) -> Tensor:
    padded = fit_to(values.float(), [side + -side % _CELL for side in values.shape[2:]])
    return (F.avg_pool2d if values.ndim == 4 else F.avg_pool3d)(padded, _CELL)[0, 0]


def _new_head(record: HeadRecord, examples: Sequence[TeacherExample], seed: int) -> DistilledHead:
    """It starts near the ordinary pass, and at the teacher's overall level."""
    head = DistilledHead(record)
    generator = torch.Generator().manual_seed(seed % 2**63)
    some = examples[:: max(1, len(examples) // 8)]
    with torch.no_grad():
        for matrix in (each for each in head.parameters() if each.ndim == 2):
            bound = matrix.shape[1] ** -0.5 * (0.1 if matrix is head.out.weight else 1)
            matrix.uniform_(-bound, bound, generator=generator)
        for index in range(len(record.taps)):
            squares = torch.stack([example["features"][index].float().square().mean() for example in some])
            head.scales[index] = squares.mean().clamp_min(1e-12).rsqrt()
        maps = torch.stack([example["maps"].movedim(1, 0).flatten(1).sum(dim=1) for example in some])
        entropy = sum(float(entropy_of(example["mean"].float()).sum()) for example in some)
        head.out.bias[:2] = (maps.sum(dim=0) / (entropy + 1e-9)).logit(1e-4).clamp_max(0) + 0.5
    return head
