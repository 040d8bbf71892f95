"""A small network that gives the chance that a pixel's label is wrong."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.calibration.features import NUM_FEATURES, Features, box_widths

_HIDDEN = 32
_BATCH = 1024
_STEPS = (200, 2000)
_EPOCHS = 5
_PENALTY = 1e-4
# What fits a CPU's cache, and what keeps a GPU busy.
_PIXELS_AT_ONCE = {"cpu": 2**14, "cuda": 2**19}


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """Predicts errors by one hidden layer over a pixel's features and its two most probable classes."""

    center: Tensor  # (F,)
    spread: Tensor  # (F,)
    hidden: Tensor  # (F, H)
    hidden_bias: Tensor  # (H,)
    embedding: Tensor  # (2, K, H), or 3 with a second opinion
    output: Tensor  # (H,)
    output_bias: Tensor  # ()

    def logits(self, rows: Tensor, classes: Tensor) -> Tensor:
        """Rows of `Features` to the `(N,)` log odds of an error."""
        return self.units(rows, classes) @ self.output + self.output_bias

    def units(self, rows: Tensor, classes: Tensor) -> Tensor:
        """`(N, H)`. A model that was fitted without a second opinion passes over its columns."""
        scaled = (rows[:, : len(self.center)] - self.center) / self.spread
        hidden = torch.addmm(self.hidden_bias, scaled, self.hidden)
        for table, index in zip(self.embedding, classes.T, strict=False):
            hidden = hidden + F.embedding(index, table)
        return hidden.relu()

    def probability(self, features: Features) -> Tensor:
        """`(N,)`, on the features' device."""
        device = features.classes.device
        model = ErrorModel(
            **{name: value.to(device, non_blocking=True) for name, value in vars(self).items()}
        )
        result = torch.empty_like(features.columns[0])
        step = _PIXELS_AT_ONCE[device.type]
        for start in range(0, len(result), step):
            some = slice(start, start + step)
            result[some] = model.logits(*features.rows(some))
        return result.sigmoid_()


def fit_error_models(
    rows: Tensor,
    classes: Tensor,
    wrong: Tensor,
    seen: Tensor,
    num_classes: int,
    generator: torch.Generator,
    *,
    opinion: bool,
    widest: float,
) -> list[ErrorModel]:
    """Minimise the cross-entropy against `wrong`, bool `(N,)`. Draws only from `generator`.

    Several models are fitted side by side, each on the rows in its column of `seen`, bool `(N, models)`.
    They are blind to the boxes that are wider than `widest`.
    """
    if not opinion:
        rows, classes = rows[:, :NUM_FEATURES], classes[:, :2]
    with torch.inference_mode(False), torch.enable_grad():
        seen = seen.float()
        count, errors = seen.shape[1], wrong.float() @ seen
        width = count * _HIDDEN
        weights = {
            "hidden": torch.randn(rows.shape[1], width, generator=generator) / math.sqrt(rows.shape[1]),
            "hidden_bias": torch.zeros(width),
            "embedding": torch.zeros(classes.shape[1], num_classes, width),
            "output": torch.zeros(width),
            "output_bias": ((errors + 1) / (seen.sum(dim=0) - errors + 1)).log(),
        }
        weights = {name: value.float().requires_grad_() for name, value in weights.items()}
        spread = rows.std(dim=0, correction=0).clamp_min(0.01)
        spread[box_widths(opinion) > max(3, widest)] = torch.inf
        joint = ErrorModel(rows.mean(dim=0), spread, **weights)
        optimizer = torch.optim.Adam(weights.values(), fused=True)
        steps = min(max(_EPOCHS * len(rows) // _BATCH, _STEPS[0]), _STEPS[1])
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
            some = torch.randint(len(rows), (_BATCH,), generator=generator)
            votes = (joint.units(rows[some], classes[some]) * joint.output).view(_BATCH, count, _HIDDEN)
            logits, shares = (
                votes.sum(dim=2) + joint.output_bias,
                seen[some] / seen[some].sum(dim=0).clamp_min(1),
            )
            truth = wrong[some, None].float().expand_as(logits)
            loss = F.binary_cross_entropy_with_logits(logits, truth, shares, reduction="sum")
            penalty = sum(weights[name].square().sum() for name in ("hidden", "embedding", "output"))
            optimizer.zero_grad()
            (loss + _PENALTY * penalty).backward()
            optimizer.step()
    parts = {name: value.detach().chunk(count, dim=-1) for name, value in weights.items()}
    parts["output_bias"] = weights["output_bias"].detach().unbind()
    return [
        ErrorModel(joint.center, joint.spread, **{name: part[index].clone() for name, part in parts.items()})
        for index in range(count)
    ]
