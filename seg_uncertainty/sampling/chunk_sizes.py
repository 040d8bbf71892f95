"""How many images and samples may run together."""

import math

import torch

from seg_uncertainty.core.errors import warn
from seg_uncertainty.core.hardware import MAX_ELEMENTS, usable_bytes
from seg_uncertainty.sampling.probe import ProbeResult

# A larger chunk falls out of a CPU's cache, and is slower for each sample.
_CPU_WORKING_SET = 2**26
# Convolutions take workspace that the probe cannot see.
_HEADROOM = 1.5
_MOST_PATIENCE = 64


class ChunkSizes:
    """Sizes one network's chunks by the budget, the largest tensor allowed, and recent lack of memory.

    It assumes that memory grows in proportion to the pixels, from what the probe saw.
    """

    def __init__(
        self, probe: ProbeResult, channels: int, classes: int, budget: int | None, device: torch.device
    ) -> None:
        self._budget, self._device = budget, device
        # For each pixel: of a sample in a chunk, and of an image's moments and the maps made from them.
        self._sample_bytes = _HEADROOM * probe.bytes_per_value * channels + 4 * classes
        self._image_bytes = 4 * (5 * classes + 8)
        self._most_pixels = MAX_ELEMENTS // math.ceil(max(probe.largest_per_value * channels, classes))
        self._ceiling = self._most_pixels  # of a chunk, over all its images and samples
        self._batches_since_shortage, self._patience = 0, 1
        self._warned = False

    @property
    def pixel_bytes(self) -> float:
        """The least that a pixel takes: for one sample, and for the moments."""
        return self._sample_bytes + self._image_bytes

    def images(self, pixels: int, samples: int) -> int:
        """How many images of this many pixels fit, with `samples` of each."""
        each = pixels * (samples * self._sample_bytes + self._image_bytes)
        return max(1, min(int(self._usable() / each), self._ceiling // (pixels * samples)))

    def samples(self, pixels: int, images: int) -> int:
        """How many samples of these images fit."""
        each = pixels * self._sample_bytes
        if self._budget is not None and self._budget < each and not self._warned:
            self._warned = True
            warn(
                f"the memory budget of {self._budget / 2**20:.3g} MiB is below the {each / 2**20:.3g} MiB "
                "that one sample needs, so samples run one at a time; raise the budget or use tiles"
            )
        rows = min(int(self._usable() / each), self._ceiling // pixels)
        return max(1, rows // images)

    def ran_out(self, pixels: int) -> None:
        """A chunk of this many pixels did not fit, so halve it."""
        self._ceiling, self._batches_since_shortage = pixels // 2, 0
        self._patience = min(2 * self._patience, _MOST_PATIENCE)

    def recover(self) -> None:
        """A batch went through. Chunks double again, after a wait that each shortage makes longer."""
        self._batches_since_shortage += 1
        if self._batches_since_shortage >= self._patience:
            self._ceiling = min(2 * self._ceiling, self._most_pixels)

    def _usable(self) -> int:
        return usable_bytes(self._budget, self._device, _CPU_WORKING_SET)
