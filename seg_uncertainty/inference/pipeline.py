"""From a predictor's raw results to finished ones: tiled, blended, calibrated, with no-data left void."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from seg_uncertainty.calibration.calibration import HALO, Calibration, apply_calibration, check_binding
from seg_uncertainty.core.prediction import Prediction, map_tensors, tensors_of
from seg_uncertainty.inference.fields import FieldStack, fill_missing, mark_void
from seg_uncertainty.inference.layout import Layout, Size
from seg_uncertainty.inference.slices import Predicts, SlicePredictor
from seg_uncertainty.inference.tiling import Axis, Window, blend_tiles, crop, part_of, with_context

# Normalised images `(B, C, *window)`, and which of their pixels hold data, `(B, *window)` or None for all.
Read = Callable[[Window], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class Block:
    """The finished result for one window of the input.

    Attributes:
        single_pass: `(B, K, *window)`, the probabilities of one ordinary pass, where they were asked for.
        valid: `(B, *window)` bool, or None for all. Elsewhere the prediction has NaN maps and the label VOID.
    """

    window: Window
    prediction: Prediction
    single_pass: Tensor | None = None
    valid: Tensor | None = None


class Pipeline:
    """With `slices`, the predictor is a 2D one, and runs along the last axis of a volume.

    The calibration is checked against the predictor once, after the first prediction.
    """

    def __init__(
        self,
        predictor: Predicts,
        *,
        tile: Size = None,
        overlap: Size = None,
        calibration: Calibration | None = None,
        slices: bool = False,
    ) -> None:
        self._predictor = SlicePredictor(predictor) if slices else predictor
        self._layout = Layout(tile, overlap, slices)
        self._calibration = calibration
        self._checked = False

    def blocks(self, read: Read, shape: Sequence[int], *, single_pass: bool = False) -> Iterator[Block]:
        """Disjoint blocks that cover an input of this spatial shape, in row-major order."""
        axes = self._layout.axes(shape)
        if any(axis.count > 1 for axis in axes):
            yield from self._tiled(read, axes, single_pass)
        else:
            whole = _whole(shape)
            yield self._finish(whole, whole, *self._run(*fill_missing(*read(whole)), single_pass))

    def predict(self, images: Tensor, valid: Tensor | None = None, *, single_pass: bool = False) -> Block:
        """One block for all of `images`, which are `(B, C, *spatial)`."""
        shape = images.shape[2:]
        whole = _whole(shape)
        joined: dict[str, Tensor] = {}
        for block in self.blocks(reader(images, valid), shape, single_pass=single_pass):
            if block.window == whole:
                return block
            parts = {**tensors_of(block.prediction), "single_pass": block.single_pass, "valid": block.valid}
            for name, part in parts.items():
                if part is None:
                    continue
                if name not in joined:
                    # Ones, because a block in which every pixel is valid brings no mask.
                    joined[name] = part.new_ones(part.shape[: -len(shape)] + shape)
                part_of(joined[name], block.window).copy_(part)
        one_pass, known = joined.pop("single_pass", None), joined.pop("valid", None)
        return Block(whole, Prediction(**joined), one_pass, known)

    def _tiled(self, read: Read, axes: Sequence[Axis], single_pass: bool) -> Iterator[Block]:
        stack = FieldStack()

        def compute(window: Window) -> Tensor:
            images, valid = fill_missing(*read(window))
            if valid is not None and not valid.any() and (blank := stack.blank(valid.shape)) is not None:
                return blank
            return stack.pack(*self._run(images, valid, single_pass))

        halos = self._layout.halos(axes, 0 if self._calibration is None else HALO)
        for window, piece in with_context(blend_tiles(compute, axes), axes, halos):
            yield self._finish(window, piece.window, *stack.unpack(piece.fields))

    def _run(
        self, images: Tensor, valid: Tensor | None, single_pass: bool
    ) -> tuple[Prediction, Tensor | None, Tensor | None]:
        prediction = self._predictor.predict(images)
        if self._calibration is not None and not self._checked:
            check_binding(self._calibration, self._predictor.binding(), prediction.probs.shape[1])
            self._checked = True
        one_pass = self._predictor.single_pass(images) if single_pass else None
        return prediction, one_pass, None if valid is None else valid.to(prediction.probs.device)

    def _finish(
        self, window: Window, covered: Window, raw: Prediction, one_pass: Tensor | None, valid: Tensor | None
    ) -> Block:
        """Calibrate all that is `covered`, and keep the `window` that had its whole neighbourhood there."""

        def inner(tensor: Tensor) -> Tensor:
            return crop(tensor, covered, window).contiguous()

        prediction = raw if self._calibration is None else apply_calibration(self._calibration, raw, valid)
        if window != covered:
            prediction = map_tensors(prediction, inner)
            one_pass, valid = (None if tensor is None else inner(tensor) for tensor in (one_pass, valid))
        return Block(window, mark_void(prediction, valid), one_pass, valid)


def reader(images: Tensor, valid: Tensor | None = None) -> Read:
    """Read windows of images that are in memory."""
    return lambda window: (part_of(images, window), None if valid is None else part_of(valid, window))


def _whole(shape: Sequence[int]) -> Window:
    return tuple(slice(0, size) for size in shape)
