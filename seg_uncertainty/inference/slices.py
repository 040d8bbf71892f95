"""Running a 2D network on the slices of a volume."""

from typing import Protocol

from torch import Tensor

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.prediction import Prediction, map_tensors


class Predicts(Protocol):
    """What a pipeline needs of a predictor. Images are `(B, C, *spatial)`."""

    def predict(self, images: Tensor) -> Prediction: ...

    def single_pass(self, images: Tensor) -> Tensor: ...

    def binding(self) -> Binding: ...


class SlicePredictor:
    """A 2D predictor as a 3D one. The volume's last axis becomes part of the batch."""

    def __init__(self, inner: Predicts) -> None:
        self._inner = inner

    def predict(self, images: Tensor) -> Prediction:
        return map_tensors(self._inner.predict(_split(images)), lambda field: _join(field, len(images)))

    def single_pass(self, images: Tensor) -> Tensor:
        return _join(self._inner.single_pass(_split(images)), len(images))

    def binding(self) -> Binding:
        return self._inner.binding()


def _split(volumes: Tensor) -> Tensor:
    return volumes.movedim(-1, 1).flatten(0, 1)


def _join(slices: Tensor, batch: int) -> Tensor:
    return slices.unflatten(0, (batch, -1)).movedim(1, -1).contiguous()
