"""The moments of a stream of samples, in a state whose size does not depend on their number."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.moments import einsum
from seg_uncertainty.moments.backends import fused_kernels


class Moments:
    """The float32 mean, squared deviations and mean entropy of one image's sampled probabilities."""

    def __init__(self, shape: Sequence[int], device: torch.device, backend: str = "auto") -> None:
        """`shape` is `(K, *spatial)`."""
        self.count = 0
        self._shape = tuple(shape)
        self._mean = torch.zeros(self._shape, dtype=torch.float32, device=device).view(shape[0], -1)
        self._squares = torch.zeros_like(self._mean)
        self._entropy = torch.zeros_like(self._mean[0])
        self._noise: Tensor | None = None
        self._kernels = fused_kernels(backend, device, self._mean.numel()) or einsum

    def update(self, logits: Tensor, noise: Tensor | None = None) -> None:
        """Add `(t, K, *spatial)` logits and, from a data-noise head, their `(t, 1, *spatial)` variance."""
        self._kernels.accumulate(logits.flatten(2), self.count, self._mean, self._squares, self._entropy)
        self.count += len(logits)
        if noise is not None:
            self._noise = noise.sum(dim=0) if self._noise is None else self._noise + noise.sum(dim=0)

    def is_finite(self) -> bool:
        """False once any logit was NaN or infinite. It waits for the device, so ask after the loop."""
        total = self._entropy.sum() if self._noise is None else self._entropy.sum() + self._noise.max()
        return bool(total.isfinite())

    def compute(self) -> Prediction:
        """The prediction, with a batch of one. Its `probs` share this object's memory."""
        return derive_prediction(
            self._mean.view(1, *self._shape),
            (self._squares / self.count).view(1, *self._shape),
            expected_entropy=self._entropy.view(1, *self._shape[1:]),
            aleatoric=None if self._noise is None else self._noise / self.count,
        )
