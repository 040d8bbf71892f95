"""What fitting a calibration keeps of each image."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from seg_uncertainty.calibration.familiarity import ImageSummary
from seg_uncertainty.calibration.pixel_sample import PixelSample


@dataclass
class KeptPixels:
    """Samples of one image's pixels, and its counts. Which are used is decided once all images are there."""

    summary: ImageSummary = field(default_factory=ImageSummary)
    features: PixelSample = field(default_factory=PixelSample)  # rows, classes, wrong
    labelled: PixelSample = field(default_factory=PixelSample)  # probabilities, truth
    wrong: PixelSample = field(default_factory=PixelSample)  # probabilities, truth
    # Of all pixels with data, the doubtful oftener: rows, classes, probabilities and any second opinion.
    doubtful: PixelSample | None = None
    side: float = 1  # of a square or cube with as much data as its largest block
    counts: Tensor = field(default_factory=lambda: torch.zeros((), device="cpu"))  # see `true_counts`

    @property
    def predicted(self) -> Tensor:
        """Each class's pixels, void in the mask or not."""
        return self.summary.class_pixels()
