"""Temperature scaling of the pooled probabilities (Guo et al., arXiv 1706.04599)."""

import math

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
