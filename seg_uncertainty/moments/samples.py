"""A prediction from sampled probabilities that come from elsewhere."""

from collections.abc import Iterable

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import Prediction, mark_void
from seg_uncertainty.moments.streaming import Moments


def reduce_probabilities(chunks: Iterable[Tensor], backend: str = "auto") -> Prediction:
    """Of float32 `(t, B, K, *spatial)` chunks, which it changes. A pixel with a NaN in any sample is void."""
    moments = None
    for chunk in chunks:
        if moments is None:
            shape, void = chunk.shape[1:], torch.zeros_like(chunk[0, :, 0], dtype=torch.bool)
            moments = Moments(shape[1:], chunk.device, backend, images=shape[0])
        if chunk.shape[1:] != shape:
            raise InputError(f"the samples differ in shape: {tuple(shape)} and {tuple(chunk.shape[1:])}")
        void |= chunk.isnan().any(dim=2).any(dim=0)
        moments.update(chunk.nan_to_num_(1.0).clamp_min_(1e-37).log_().flatten(0, 1))
    if moments is None or moments.count < 2:
        raise InputError("one sample has no variance: give at least two, or use Prediction.from_probs")
    return mark_void(moments.compute(), void)
