"""What fitting a calibration keeps of each image: random samples of its pixels, and some sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seg_uncertainty.calibration.familiarity import ImageSummary
from seg_uncertainty.calibration.near_copies import Sketch


class PixelSample:
    """A sample of pixels, on the CPU: each gets a random key, over any weight, and the smallest keys stay.

    Attributes:
        seen: How many pixels were offered.
        fields: Tensors with one row for each pixel kept, in the order of the keys.
    """

    def __init__(self) -> None:
        self.seen = 0
        self.fields: list[Tensor] = []
        self._keys = self._weights = torch.empty(0, dtype=torch.float64, device="cpu")

    def offer(
        self,
        mask: Tensor,
        read: Callable[[Tensor], Sequence[Tensor]],
        size: int,
        generator: torch.Generator,
        weights: Tensor | None = None,
    ) -> None:
        """Offer the pixels in `mask`. `read` gives the fields at some flat positions."""
        positions = mask.flatten().nonzero()[:, 0]
        self.seen += len(positions)
        keys = torch.rand(len(positions), dtype=torch.float64, generator=generator, device="cpu")
        weights = torch.ones_like(keys) if weights is None else weights.flatten()[positions].cpu()
        keys, chosen = (keys / weights).topk(min(size, len(keys)), largest=False)
        fields = [field.cpu() for field in read(positions[chosen.to(positions.device, non_blocking=True)])]
        if self.fields:
            fields = [torch.cat(pair) for pair in zip(self.fields, fields, strict=True)]
        self._keys, self.fields = torch.cat([self._keys, keys]), fields
        self._weights = torch.cat([self._weights, weights[chosen]])
        self.shrink(size)

    def shrink(self, size: int) -> None:
        self._keys, kept = self._keys.topk(min(size, len(self._keys)), largest=False)
        self.fields = [field[kept] for field in self.fields]
        self._weights = self._weights[kept]

    def stands_for(self) -> Tensor:
        """For how many of those offered each pixel stands: one over its chance of having been kept."""
        limit = torch.inf if len(self._keys) == self.seen else self._keys[-1]
        return 1 / (self._weights * limit).clamp_max(1).float()


def pool(samples: Sequence[PixelSample]) -> list[Tensor]:
    """Each field, over all the samples."""
    return [torch.cat(parts) for parts in zip(*(sample.fields for sample in samples), strict=True)]


@dataclass(eq=False)
class ImageSamples:
    """Samples of one image's pixels, and its counts. Which are used is decided once all images are there."""

    summary: ImageSummary = field(default_factory=ImageSummary)
    features: PixelSample = field(default_factory=PixelSample)  # rows, classes, wrong
    labelled: PixelSample = field(default_factory=PixelSample)  # probabilities, truth
    wrong: PixelSample = field(default_factory=PixelSample)  # probabilities, truth
    # Of all pixels with data, the doubtful oftener: rows, classes, probabilities and any second opinion.
    doubtful: PixelSample | None = None
    sketch: Sketch | None = None  # where the image's pixels were given
    side: float = 1  # of a square or cube with as much data as its largest block
    counts: Tensor = field(default_factory=lambda: torch.zeros((), device="cpu"))  # see `true_counts`

    @property
    def predicted(self) -> Tensor:
        """Each class's pixels, void in the mask or not."""
        return self.summary.class_pixels()
