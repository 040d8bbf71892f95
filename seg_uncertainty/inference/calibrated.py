"""Adding a calibration's fields to another predictor's."""

from collections.abc import Iterator

from seg_uncertainty.calibration.calibration import AnyCalibration, apply_calibration, check_binding
from seg_uncertainty.calibration.error_model import HALO
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.prediction import Block, join_parts, map_tensors, mark_void, split_parts
from seg_uncertainty.core.windows import crop, widened
from seg_uncertainty.inference.predictor import Description, Images, Predictor, Wrapper


class Calibrated(Wrapper):
    """Calibrates each block with all of its neighbourhood. It checks the binding once, at its first block."""

    def __init__(self, inner: Predictor, calibration: AnyCalibration) -> None:
        super().__init__(inner)
        self._calibration, self._checked = calibration, False

    def describe(self, example: Images) -> Description:
        classes, maps = self.inner.describe(example)
        sets = () if self._calibration.risk is None else ("set_size",)
        return Description(classes, (*maps, "error_probability", *sets))

    def stream(self, images: Images, context: int = 0) -> Iterator[Block]:
        def calibrate(block: Block) -> Block:
            if not self._checked:
                check_binding(self._calibration, self.binding(), block.prediction.probs.shape[1], self.parts)
                self._checked = True
            parts = split_parts(block.prediction, self.parts)
            found = join_parts(list(map(apply_calibration, self._calibration.by_class, parts)))
            covered, wanted = (widened(block.window, context + more, images.shape) for more in (HALO, 0))
            if covered != wanted:
                found = map_tensors(found, lambda field: crop(field, covered, wanted).contiguous())
            void = found.labels == VOID
            return Block(block.window, mark_void(found, void if void.any() else None))

        return map(calibrate, self.inner.stream(images, context + HALO))
