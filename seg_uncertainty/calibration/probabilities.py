"""Calibrated probabilities, and label sets made from them.

The probabilities are scaled by a temperature (Guo et al., arXiv 1706.04599). The sets come from conformal
risk control (Angelopoulos et al., arXiv 2208.02814). An image's loss is the share of its labelled pixels
whose true class is outside their set. If n images that fitted nothing else have losses that sum to at most
α(n + 1) − 1, a further image that is exchangeable with them has an expected loss of at most α.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Pixels that are all right would drive the temperature to 0, and pixels that are all wrong to infinity.
LOWEST, HIGHEST = 0.05, 20.0


def _log(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(torch.float32).tiny).log_()


def apply_temperature(probs: Tensor, temperature: float) -> Tensor:
    """softmax(log p / temperature) over axis 1."""
    return _log(probs).div_(temperature).softmax(dim=1)


def fit_temperature(probs: Tensor, truth: Tensor) -> float:
    """The temperature with the least NLL, for `(N, K)` probabilities and `(N,)` true classes.

    The NLL is convex in 1 / temperature, so bisection on the sign of its slope finds the minimum.
    """
    logits = _log(probs)
    logits -= logits.gather(1, truth[:, None])
    low, high = LOWEST, HIGHEST
    for _ in range(18):
        middle = math.sqrt(low * high)
        slope = (logits / middle).softmax(dim=1).mul_(logits).sum(dtype=torch.float64)
        low, high = (middle, high) if slope > 0 else (low, middle)
    return math.sqrt(low * high)


def images_needed(risk: float) -> int:
    """1/α − 1, rounded up, and at least 1. The allowance is for rounding: 1 / (1 / 49) exceeds 49."""
    return max(math.ceil(1 / risk - 1 - 1e-9), 1)


def fit_threshold(scores: Sequence[Tensor], error_rates: Sequence[float], risk: float) -> float:
    """The highest threshold that keeps the bound.

    Args:
        scores: For each image, the true class's probability at its wrong pixels. A uniform sample of them
            will do: it gives an unbiased loss in [0, 1], which is all that the guarantee needs.
        error_rates: For each image, the share of its labelled pixels that are wrong. No other can be missed.
    """
    weights = [
        torch.full((len(some),), rate / max(len(some), 1), dtype=torch.float64)
        for some, rate in zip(scores, error_rates, strict=True)
    ]
    ordered, order = torch.cat(list(scores)).sort()
    allowed = max(risk * (len(scores) + 1) - 1, 0.0)
    missed = int((torch.cat(weights)[order].cumsum(dim=0) <= allowed).sum())
    # A softmax rounds differently in another layout or on another device, and ties must stay inside.
    return float(ordered[missed]) * (1 - 1e-4) if missed < len(ordered) else 1.0


def label_sets(probs: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Bool `(B, K, *spatial)`: the classes at or above the threshold, and always the predicted one."""
    return (probs >= threshold).scatter_(1, labels.clamp_min(0).unsqueeze(1), True)
