"""Running a 2D predictor on the slices of a volume."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from seg_uncertainty.core.prediction import Block, map_tensors
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.inference.predictor import Description, Images, Wrapper


class Slices(Wrapper):
    """Hands on a volume's slices along its last axis as a batch of pictures. Other inputs pass as they are.

    Each slice comes back as a block of its own, so it is calibrated as a picture would be.
    """

    def describe(self, example: Images) -> Description:
        return self.inner.describe(_flat(example, 0, 1) if len(example.shape) > self.dims else example)

    def batch_size(self, images: Tensor) -> int:
        return 1 if images.ndim - 2 > self.dims else self.inner.batch_size(images)

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        if len(images.shape) <= self.dims:
            yield from self.inner.stream(images, context)
            return
        *plane, depth = images.shape
        count = self.inner.batch_size(_flat(images, 0, 1).read(whole(plane))[:1])
        for start in range(0, depth, count):
            stop = min(depth, start + count)
            for window, prediction, _ in self.inner.stream(_flat(images, start, stop), context):
                for index in range(start, stop):
                    one = map_tensors(prediction, partial(_pick, index - start, stop - start, self.parts))
                    yield Block((*window, slice(index, index + 1)), one)


def _flat(volumes: Images, start: int, stop: int) -> Images:
    def flat(read: Callable[[Window], Tensor]) -> Callable[[Window], Tensor]:
        return lambda window: read((*window, slice(start, stop))).movedim(-1, 1).flatten(0, 1)

    plane = volumes.shape[:-1]
    picture = flat(volumes.picture) if volumes.picture else None
    resampled = volumes.resampled[:-1] if volumes.resampled else plane
    return Images(plane, flat(volumes.read), picture, None if resampled == plane else resampled)


def _pick(index: int, count: int, parts: int, field: Tensor) -> Tensor:
    return field.unflatten(0, (-1, count, parts))[:, index].flatten(0, 1)[..., None]
