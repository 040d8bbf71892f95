"""The wrappers around a source of predictions, and the one function that stacks them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from seg_uncertainty.calibration.calibration import (
    AnyCalibration,
    Calibration,
    apply_calibration,
    check_binding,
)
from seg_uncertainty.calibration.error_model import HALO
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.input_spec import sides_for
from seg_uncertainty.core.prediction import Block, map_tensors, mark_void
from seg_uncertainty.core.resize_rule import Resize, sides_at
from seg_uncertainty.core.resizing import check_resizable, enlarged_window, resize_images
from seg_uncertainty.core.windows import Window, crop, grid, part_of, whole, widened
from seg_uncertainty.inference.overlapping import EachClass
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper, fill_missing
from seg_uncertainty.inference.second_opinion import WithDisagreement, WithSecondOpinion
from seg_uncertainty.inference.tiled import AUTO_TILE, FieldStack, Tiled, TileLayout
from seg_uncertainty.second_opinion.judging import SelfTaughtModel
from seg_uncertainty.second_opinion.opinion import OpinionModel


def stack(
    source: Predictor,
    layout: TileLayout | None,
    resize: Resize | None = None,
    opinions: Sequence[OpinionModel] = (),
    calibration: AnyCalibration | None = None,
    self_taught: Sequence[SelfTaughtModel] = (),
    *,
    by_slice: bool = False,
) -> Predictor:
    """`source` for inputs of any size, with all that is added to its predictions.

    Without a `layout`, the source cuts large inputs itself. With `by_slice`, a 2D one takes volumes too.
    Any `opinions`, which are a calibration's, and any `self_taught` ones are one for each problem.
    """
    predictor = Resized(Tiled(source, layout), resize) if layout else source
    calibrations = calibration.by_class if calibration else ()

    def complete(own: Predictor, index: int) -> Predictor:
        if opinions:
            own = WithSecondOpinion(own, opinions[index])
        if calibrations:
            own = Calibrated(own, calibrations[index])
        return WithDisagreement(own, self_taught[index]) if self_taught else own

    problems = max(len(opinions), len(calibrations), len(self_taught))
    predictor = EachClass(predictor, problems, complete) if problems > 1 else complete(predictor, 0)
    return Slices(predictor) if by_slice else predictor


class Resized(Wrapper):
    """Resizes its input to `size`, or else to any `resampled` shape. Fields come back block by block."""

    def __init__(self, inner: Predictor, size: Resize | None) -> None:
        super().__init__(inner)
        self._size = sides_for(size, self.dims) if size else None

    def describe(self, example: Images) -> Description:
        size = self._size or example.resampled
        if size is None:
            return self.inner.describe(example)
        sides = sides_at(size, example.shape)
        return self.inner.describe(Images(sides, lambda at: part_of(_resized(example, size)[0], at)))

    def batch_size(self, images: Tensor) -> int:
        if self._size:
            images = images.new_zeros(*images.shape[:2], *sides_at(self._size, images.shape[2:]))
        return self.inner.batch_size(images)

    def binding(self) -> Binding:
        binding = self.inner.binding()
        return replace(binding, spec=replace(binding.spec, resize=self._size))

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        size = self._size or images.resampled
        return self._enlarged(images, size, context) if size else self.inner.stream(images, context)

    def _enlarged(self, images: Images, size: Resize, context: int) -> Iterator[Block]:
        resized, void = _resized(images, size)
        stacked = FieldStack()
        fields = stacked.pack(self.inner.predict(resized))
        for window in grid(images.shape, [AUTO_TILE[self.dims]] * self.dims):
            covered = widened(window, context, images.shape)
            prediction = stacked.unpack(enlarged_window(fields, images.shape, covered))
            yield Block(window, mark_void(prediction, None if void is None else part_of(void, covered)))


def _resized(images: Images, size: Resize) -> tuple[Tensor, Tensor | None]:
    """The pixels at that size, and where they had no data at their own."""
    check_resizable(images.shape)
    pixels, void = fill_missing(images.read(whole(images.shape)))
    return resize_images(pixels, size), void


class Calibrated(Wrapper):
    """Calibrates each block with all of its neighbourhood. It checks the binding once, at its first block."""

    def __init__(self, inner: Predictor, calibration: Calibration) -> None:
        super().__init__(inner)
        self._calibration, self._checked = calibration, False

    def describe(self, example: Images) -> Description:
        sets = () if self._calibration.risk is None else ("set_size",)
        return self.inner.describe(example).with_maps("error_probability", *sets)

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        def calibrate(block: Block) -> Block:
            if not self._checked:
                check_binding(self._calibration, self.binding(), block.prediction.probs.shape[1])
                self._checked = True
            found = apply_calibration(self._calibration, block.prediction)
            covered, wanted = (widened(block.window, context + more, images.shape) for more in (HALO, 0))
            if covered != wanted:
                found = map_tensors(found, lambda field: crop(field, covered, wanted).contiguous())
            void = found.labels == VOID
            return Block(block.window, mark_void(found, void if void.any() else None))

        return map(calibrate, self.inner.stream(images, context + HALO))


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
        first_slices = _flat(images, 0, 1).read(whole(plane))
        volumes, count = len(first_slices), self.inner.batch_size(first_slices[:1])
        for start in range(0, depth, count):
            stop = min(depth, start + count)
            for window, prediction, _ in self.inner.stream(_flat(images, start, stop), context):
                for index in range(start, stop):
                    one = map_tensors(prediction, partial(_pick, index - start, stop - start, volumes))
                    yield Block((*window, slice(index, index + 1)), one)


def _flat(volumes: Images, start: int, stop: int) -> Images:
    def flat(read: Callable[[Window], Tensor]) -> Callable[[Window], Tensor]:
        return lambda window: read((*window, slice(start, stop))).movedim(-1, 1).flatten(0, 1)

    plane = volumes.shape[:-1]
    picture = flat(volumes.picture) if volumes.picture else None
    resampled = volumes.resampled[:-1] if volumes.resampled else plane
    return Images(plane, flat(volumes.read), picture, None if resampled == plane else resampled)


def _pick(index: int, count: int, volumes: int, field: Tensor) -> Tensor:
    return field.unflatten(0, (volumes, count, -1))[:, index].flatten(0, 1)[..., None]
