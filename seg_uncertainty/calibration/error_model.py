"""A small network that gives the chance that a pixel's label is wrong."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.calibration.features import NUM_FEATURES, Features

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

    center: Tensor  # (NUM_FEATURES,)
    spread: Tensor  # (NUM_FEATURES,)
    hidden: Tensor  # (NUM_FEATURES, H)
    hidden_bias: Tensor  # (H,)
    embedding: Tensor  # (2, K, H)
    output: Tensor  # (H,)
    output_bias: Tensor  # ()

    def logits(self, rows: Tensor, classes: Tensor) -> Tensor:
        """`(N, NUM_FEATURES)` and `(N, 2)` to the `(N,)` log odds of an error."""
        hidden = torch.addmm(self.hidden_bias, (rows - self.center) / self.spread, self.hidden)
        for table, index in zip(self.embedding, classes.T, strict=True):
            hidden = hidden + F.embedding(index, table)
        return hidden.relu() @ self.output + self.output_bias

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


def fit_error_model(
    rows: Tensor, classes: Tensor, wrong: Tensor, num_classes: int, generator: torch.Generator
) -> ErrorModel:
    """Minimise the cross-entropy against `wrong`, bool `(N,)`. Draws only from `generator`."""
    with torch.inference_mode(False), torch.enable_grad():
        errors = int(wrong.sum())
        weights = {
            "hidden": torch.randn(NUM_FEATURES, _HIDDEN, generator=generator) / math.sqrt(NUM_FEATURES),
            "hidden_bias": torch.zeros(_HIDDEN),
            "embedding": torch.zeros(2, num_classes, _HIDDEN),
            "output": torch.zeros(_HIDDEN),
            "output_bias": torch.tensor(math.log((errors + 1) / (len(wrong) - errors + 1))),
        }
        weights = {name: value.float().requires_grad_() for name, value in weights.items()}
        model = ErrorModel(rows.mean(dim=0), rows.std(dim=0, correction=0).clamp_min(0.01), **weights)
        optimizer = torch.optim.Adam(weights.values())
        steps = min(max(_EPOCHS * len(rows) // _BATCH, _STEPS[0]), _STEPS[1])
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
            some = torch.randint(len(rows), (_BATCH,), generator=generator)
            logits = model.logits(rows[some], classes[some])
            loss = F.binary_cross_entropy_with_logits(logits, wrong[some].float())
            penalty = sum(weights[name].square().sum() for name in ("hidden", "embedding", "output"))
            optimizer.zero_grad()
            (loss + _PENALTY * penalty).backward()
            optimizer.step()
    return ErrorModel(**{name: value.detach() for name, value in vars(model).items()})
