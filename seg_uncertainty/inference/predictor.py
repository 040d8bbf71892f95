"""What every source of predictions provides, and what wrappers around one share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import (
    Block,
    Prediction,
    derive_prediction,
    from_tensors,
    mark_void,
    tensors_of,
)
from seg_uncertainty.core.windows import Window, part_of, whole


@dataclass(frozen=True)
class Images:
    """Images of any size. `read` gives a window as normalised `(B, C, *window)`, with NaN for no data.

    For a file, `picture` gives it as people see it: `(B, 3, *window)`, from 0 to 1.
    For a scan of another voxel spacing than training had, `resampled` is the shape that would have that.
    """

    shape: tuple[int, ...]
    read: Callable[[Window], Tensor]
    picture: Callable[[Window], Tensor] | None = None
    resampled: tuple[int, ...] | None = None

    @classmethod
    def of(cls, images: Tensor) -> "Images":
        return cls(tuple(images.shape[2:]), partial(part_of, images))


class Description(NamedTuple):
    """What predictions hold. Where classes overlap, each image has a row for each of the `problems`."""

    classes: int
    maps: tuple[str, ...]
    problems: int = 1

    @property
    def outputs(self) -> int:
        """The classes that a table must list."""
        return max(self.classes, self.problems)

    def with_maps(self, *names: str) -> "Description":
        return self._replace(maps=(*self.maps, *names))


class Predictor:
    """Turns a batch of images into a `Prediction`. A new source of predictions needs only `predict`."""

    dims = 2
    _description: Description | None = None

    def predict(self, images: Tensor) -> Prediction:
        """For `(B, C, *spatial)` images, normalised."""
        raise NotImplementedError

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        """Blocks whose windows cover the images once. Each prediction reaches `context` beyond its window."""
        window = whole(images.shape)
        yield Block(window, predict_with_void(self, images.read(window)))

    def describe(self, example: Images) -> Description:
        """What its predictions hold. It finds that out once, on the first example."""
        if self._description is None:
            self._description = self._describe(fill_missing(example.read(whole(example.shape))[:1])[0])
        return self._description

    def batch_size(self, images: Tensor) -> int:
        """How many images like this `(1, C, *spatial)` one it is worth handing over at once."""
        return 1

    def single_pass(self, images: Tensor) -> Tensor | None:
        """The `(B, K, *spatial)` probabilities of one ordinary pass, if `predict` does more than that."""
        return None

    def binding(self) -> Binding:
        """What a calibration of this predictor is bound to. Valid after the first prediction."""
        return Binding(type(self).__qualname__, "", 1, "independent", "none")

    def record(self) -> dict[str, Any]:
        """How it predicts, for run.json. Valid after the first prediction."""
        return {}

    def with_class_map(self, class_map: ClassMap) -> "Predictor":
        """A predictor that adds the outputs up in each sample. It takes this one's place."""
        raise InputError(f"a {type(self).__name__} cannot add up its outputs, so leave out the class map")

    def _describe(self, image: Tensor) -> Description:
        prediction = self.predict(image)
        return Description(prediction.probs.shape[1], tuple(prediction.maps), len(prediction.probs))


class Wrapper(Predictor):
    """A predictor around another. It overrides `stream`, or `predict` if it works on whole batches."""

    def __init__(self, inner: Predictor) -> None:
        self.inner, self.dims = inner, inner.dims

    def predict(self, images: Tensor) -> Prediction:
        return _join(self.stream(Images.of(images)), images.shape[2:])

    def describe(self, example: Images) -> Description:
        return self.inner.describe(example)

    def batch_size(self, images: Tensor) -> int:
        return self.inner.batch_size(images)

    def binding(self) -> Binding:
        return self.inner.binding()


class AsOneBlock(Wrapper):
    """Gives all of its input as one block."""

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        yield Block(whole(images.shape), _join(self.inner.stream(images), images.shape))


class WithSinglePass(Wrapper):
    """Adds one ordinary pass: the baseline that the metrics hold the maps against."""

    def predict(self, images: Tensor) -> Prediction:
        return replace(self.inner.predict(images), single_pass_probs=self.inner.single_pass(images))


class OnlySinglePass(Wrapper):
    """Gives one ordinary pass in place of the prediction: the cheapest way to see that a predictor works."""

    def predict(self, images: Tensor) -> Prediction:
        probs = self.inner.single_pass(images)
        return self.inner.predict(images) if probs is None else derive_prediction(probs)


def fill_missing(images: Tensor) -> tuple[Tensor, Tensor | None]:
    """The images with 0, the normalised mean, where any channel is NaN; and those pixels, or None."""
    void = images.amax(dim=1).isnan()
    return (images.masked_fill(void[:, None], 0), void) if void.any() else (images, None)


def predict_with_void(predictor: Predictor, images: Tensor) -> Prediction:
    """Pixels with a NaN in any channel are 0 to the predictor, and void in the result."""
    images, void = fill_missing(images)
    return mark_void(predictor.predict(images), void)


def _join(blocks: Iterable[Block], shape: tuple[int, ...]) -> Prediction:
    """One prediction from the blocks that cover an input of this spatial shape."""
    joined: dict[str, Tensor] = {}
    for window, prediction, _ in blocks:
        if window == whole(shape):
            return prediction
        for name, part in tensors_of(prediction).items():
            if name not in joined:
                joined[name] = part.new_empty(part.shape[: -len(shape)] + torch.Size(shape))
            part_of(joined[name], window).copy_(part)
    return from_tensors(joined)
