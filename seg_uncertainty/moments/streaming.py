"""The moments of a stream of samples, in a state whose size does not depend on their number."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.moments import einsum
from seg_uncertainty.moments.backends import fused_kernels


class Moments:
    """The float32 mean, squared deviations and mean entropy of some images' sampled probabilities."""

    def __init__(
        self, shape: Sequence[int], device: torch.device, backend: str = "auto", images: int = 1
    ) -> None:
        """`shape` is `(K, *spatial)`."""
        self.count = 0
        # To the kernels, the images are one long row of pixels.
        self._shape = (shape[0], images, *shape[1:])
        self._mean = torch.zeros(self._shape, dtype=torch.float32, device=device).view(shape[0], -1)
        self._squares = torch.zeros_like(self._mean)
        self._entropy = torch.zeros_like(self._mean[0])
        self._noise: Tensor | None = None
        self._kernels = fused_kernels(backend, device, self._mean.numel()) or einsum

    def update(self, logits: Tensor, noise: Tensor | None = None) -> None:
        """Add `(t·B, K, *spatial)` logits, each sample's B images in turn.

        `noise` is their `(t·B, 1, *spatial)` variance, from a data-noise head.
        """
        by_sample = logits.unflatten(0, (-1, self._shape[1])).transpose(1, 2).flatten(2)
        self._kernels.accumulate(by_sample, self.count, self._mean, self._squares, self._entropy)
        self.count += len(by_sample)
        if noise is not None:
            total = noise.reshape(-1, *self._shape[1:]).sum(dim=0)
            self._noise = total if self._noise is None else self._noise + total

    def finite(self) -> Tensor:
        """Bool `(B,)`: false for an image once any of its logits was NaN or infinite."""
        total = self._entropy.view(self._shape[1], -1).sum(dim=1)
        return (total if self._noise is None else total + self._noise.flatten(1).amax(dim=1)).isfinite()

    def compute(self) -> Prediction:
        """The prediction. Its `probs` may share this object's memory."""
        probs, class_variance = (
            values.view(self._shape).transpose(0, 1).contiguous()
            for values in (self._mean, self._squares / self.count)
        )
        return derive_prediction(
            probs,
            class_variance,
            expected_entropy=self._entropy.view(self._shape[1:]),
            aleatoric=None if self._noise is None else self._noise / self.count,
        )
