"""The predictor for outputs that were saved: its input is already the probabilities."""

from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.inference.predictor import Description, Images, Predictor
from seg_uncertainty.inference.sampled import maps_of
from seg_uncertainty.moments.streaming import reduce_probabilities

# Slices and tiles share a batch up to this many values.
_BATCH_VALUES = 2**23


class SavedPredictor(Predictor):
    """Reduces the `samples` that are stacked in `(B, T·K, *spatial)` probabilities, each pixel on its own.

    `name` says what was saved. Nothing else is known of the model, so that stands for it in a binding.
    Overlapping classes come as `(B, T·problems·2, *spatial)`.
    """

    def __init__(
        self,
        name: str,
        samples: int,
        classes: int,
        device: torch.device,
        backend: str = "auto",
        problems: int = 1,
    ) -> None:
        self._name, self._samples, self._classes = name, samples, classes
        self._device, self._backend, self._problems = device, backend, problems
        self._class_map: ClassMap | None = None

    def with_class_map(self, class_map: ClassMap) -> "SavedPredictor":
        self._class_map, self._classes = class_map, len(class_map.classes)
        return self

    def predict(self, images: Tensor) -> Prediction:
        probs = images.to(self._device).unflatten(1, (self._samples, self._problems, -1))
        if self._class_map:
            logits = self._class_map.add_up(probs.flatten(0, 2).clamp_min(1e-37).log_())
            probs = logits.softmax(dim=1).unflatten(0, probs.shape[:3])
        probs = probs.transpose(1, 2).flatten(0, 1).flatten(1, 2)
        if self._samples == 1:
            return derive_prediction(probs.contiguous())
        return reduce_probabilities(
            (each[None].clone() for each in probs.split(self._classes, dim=1)), self._backend
        )

    def describe(self, example: Images) -> Description:
        return Description(self._classes, maps_of(several=self._samples > 1, has_noise=False), self._problems)

    def batch_size(self, images: Tensor) -> int:
        return max(1, _BATCH_VALUES // images.numel())

    def binding(self) -> Binding:
        return Binding(self._name, "", self._samples, "independent", "none")

    def record(self) -> dict[str, Any]:
        return {"device": str(self._device), "source": self._name, "folders": self._samples}
