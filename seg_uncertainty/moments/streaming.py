"""The moments of a stream of samples, in a state whose size does not depend on their number."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import Prediction, derive_prediction, mark_void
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


def reduce_probabilities(chunks: Iterable[Tensor], backend: str = "auto") -> Prediction:
    """Of float32 `(t, B, K, *spatial)` chunks, which it changes. A pixel with a NaN in any sample is void."""
    moments = None
    for chunk in chunks:
        if moments is None:
            shape = chunk.shape[1:]
            void = torch.zeros_like(chunk[0, :, 0], dtype=torch.bool)
            moments = Moments(shape[1:], chunk.device, backend, images=shape[0])
        if chunk.shape[1:] != shape:
            raise InputError(f"the samples differ in shape: {tuple(shape)} and {tuple(chunk.shape[1:])}")
        void |= chunk.isnan().any(dim=2).any(dim=0)
        moments.update(chunk.nan_to_num_(1.0).clamp_min_(1e-37).log_().flatten(0, 1))
    if moments is None or moments.count < 2:
        raise InputError("one sample has no variance: give at least two, or use Prediction.from_probs")
    return mark_void(moments.compute(), void)
