"""What an exported file computes: every step from an image to its maps, as one module."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.checkpoints.exported import INNER
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.core.resizing import resize_images
from seg_uncertainty.exporting.maps import prediction_from
from seg_uncertainty.exporting.operators import RuntimeForms
from seg_uncertainty.models.distilled import DistilledHead
from seg_uncertainty.models.outputs import resize_to
from seg_uncertainty.sampling.network import NetworkSampler


def outputs_of(prediction: Prediction) -> dict[str, Tensor]:
    """A file's outputs, in their order."""
    probs = prediction.probs if prediction.calibrated_probs is None else prediction.calibrated_probs
    return {"probs": probs, "labels": prediction.labels, **prediction.maps}


class MapsGraph(nn.Module):
    """Gives a file's outputs, and then the values at the network's two ends, under names with `INNER`."""

    def __init__(
        self,
        network: NetworkSampler,
        head: DistilledHead | None,
        resize: Sequence[int] | None,
        calibration: Calibration | None,
    ) -> None:
        super().__init__()
        self.root, self.head = network.loop.root, head  # so that the exporter finds the weights
        self._network, self._resize, self._calibration = network, resize, calibration
        self._steps, self._least = network.padding_rule()

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        seen = resize_images(image, self._resize) if self._resize else image
        with RuntimeForms():
            logits, maps = self._one_pass(seen)
        inner = {"logits": logits, **maps}
        if self._resize:
            inner["image"], spatial, small = seen, image.shape[2:], prediction_from(logits, maps, None)
            logits = resize_to(small.probs, spatial).clamp_min(1e-37).log()
            maps = {name: resize_to(small.maps[name][:, None], spatial)[:, 0] for name in maps}
        prediction = prediction_from(logits, maps, self._calibration)
        return outputs_of(prediction) | {INNER + name: value for name, value in inner.items()}

    def _one_pass(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and the maps that do not follow from them."""
        spatial, extra = image.shape[2:], list[Any]()
        for side, step in zip(spatial, self._steps, strict=True):
            least = torch.sym_max(side, self._least) if self._least > step else side
            extra[:0] = 0, (least + step - 1) // step * step - side
        padded = F.pad(image, extra, mode="replicate")
        reading = self.head.reading(self.root.model) if self.head else nullcontext(list[Tensor]())
        with self._network.loop.drawing(None), reading as projected:
            output = self.root(padded.to(self._network._dtype))
        logits, noise = self._network.boundary.read(output, padded.shape[2:], spatial)
        maps = self.head.maps(logits, projected) if self.head else {}
        return logits, maps if noise is None else maps | {"aleatoric": noise[:, 0]}
