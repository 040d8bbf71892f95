"""Cross-entropy that leaves void out, and its class weights."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seg_uncertainty.core.classes import VOID


def median_frequency_weights(pixels: np.ndarray, pixels_where_present: np.ndarray, power: float) -> Tensor:
    """`(median frequency / frequency) ** power` for each class (Eigen and Fergus, arXiv 1411.4734).

    A class's frequency is its pixels over the labelled pixels of the images that hold it. Both arguments
    and the result are `(K,)`. A class with no pixels gets 1.
    """
    present = pixels > 0
    frequency = pixels[present] / pixels_where_present[present]
    weights = np.ones(len(pixels))
    weights[present] = (np.median(frequency) / frequency) ** power
    return torch.from_numpy(weights).float()


def cross_entropy(logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean in nats, from logits `(B, K, *spatial)` and labels `(B, *spatial)`; 0 if all void."""
    # One row for each pixel: free for channels-last logits, and softmax is fastest along the last axis.
    rows = logits.movedim(1, -1).flatten(end_dim=-2).float()
    labels = target.flatten()
    total = functional.cross_entropy(rows, labels, weights, ignore_index=VOID, reduction="sum")
    return total / (weights[labels] * (labels != VOID)).sum().clamp_min(1e-12)
