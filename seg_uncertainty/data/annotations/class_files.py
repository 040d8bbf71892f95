"""Masks that are spread over several files: one for each class, or a DICOM mask for each structure."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.annotations.segments import layers_in_boxes
from seg_uncertainty.data.annotations.source import IGNORE, AnnotationFile, Layer, Layers
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.placing import MaskPosition, on_grid_of
from seg_uncertainty.data.formats.source import ImageSource, format_shape
from seg_uncertainty.data.listing import without_extension

_MASK_ENDING = re.compile(r"(?<=.)[_\-. ]+(mask|seg|label|pred)$", re.IGNORECASE)


class ClassFile(AnnotationFile):
    """A mask of 0 and one other value, whose file is named as its class. TotalSegmentator writes these."""

    title, ordered = "per-class", False

    def __init__(self, path: Path, position: MaskPosition = "auto") -> None:
        super().__init__(path)
        self.names = (_MASK_ENDING.sub("", without_extension(path.name)),)
        self._position = position

    def layers(self, image: ImageSource, entry: str) -> Layers:
        if image.windowed:
            return lambda window: self._read(image, window)
        # A scan may have a hundred such files, so only the box around each class is kept.
        boxes = [_cropped(layer) for layer in self._read(image, whole(image.shape)) if layer.inside.any()]
        return layers_in_boxes(boxes)

    def _read(self, image: ImageSource, window: Window) -> list[Layer]:
        with open_image(self.path, mask=True) as stored:
            mask = on_grid_of(stored, image, self._position)
            if mask.shape != image.shape:
                raise InputError(
                    f"the mask {self.path} is {format_shape(mask.shape)} and its image "
                    f"{format_shape(image.shape)}; make them one size"
                )
            pixels, valid = mask.read(window)
            colors = pixels if stored.palette is None else stored.palette[pixels[..., 0]]
            values = colors.max(axis=-1) if colors.shape[-1] > 1 else colors[..., 0]
            inside = values > 127 if stored.lossy else values > 0
        if valid is not None:
            inside &= valid
        painted = values[inside]
        if painted.size and not stored.lossy and painted.min() != painted.max():
            raise InputError(
                f"{self.path} is read as the mask of {self.names[0]} alone, and holds both {painted.min():g} "
                f"and {painted.max():g}; save it as 0 and 1, or choose one mask of ids with --mask-pattern"
            )
        own = Layer(self.names[0], inside)
        return [own] if valid is None else [own, Layer(IGNORE, ~valid)]


def _cropped(layer: Layer) -> Layer:
    axes = range(layer.inside.ndim)
    used = [np.flatnonzero(layer.inside.any(axis=tuple(set(axes) - {axis}))) for axis in axes]
    box = tuple(slice(int(each[0]), int(each[-1]) + 1) for each in used)
    return Layer(layer.name, layer.inside[box].copy(), box)


class JoinedFiles(AnnotationFile):
    """Several files of one image. A name may be spread over them, but not drawn twice in one place."""

    ordered = False

    def __init__(self, files: Sequence[AnnotationFile], dropped: Collection[str] = ()) -> None:
        super().__init__(files[0].path)
        self.title = " and ".join(sorted({file.title for file in files}))
        self.names = tuple(dict.fromkeys(name for file in files for name in file.names))
        self.of_segments = any(file.of_segments for file in files)
        self.remarks = {remark for file in files for remark in file.remarks}
        self._files, self._dropped = files, dropped

    def without(self, names: Collection[str]) -> Self:
        return type(self)([file.without(names) for file in self._files], names)

    def layers(self, image: ImageSource, entry: str) -> Layers:
        files = [file for file in self._files if not set(file.names) <= set(self._dropped)]
        by_file = [(file.path, file.layers(image, entry)) for file in files]
        counts = Counter(name for file in files for name in file.names)

        def draw(window: Window) -> Iterator[Layer]:
            shape = [part.stop - part.start for part in window]
            # For each name of several files, the number from 1 of the file that draws a pixel.
            owners = {name: np.zeros(shape, np.uint16) for name, count in counts.items() if count > 1}
            for number, (path, layers) in enumerate(by_file, 1):
                for layer in layers(window):
                    if layer.name in owners:
                        owner = owners[layer.name][layer.at]
                        others = np.setdiff1d(owner[layer.inside], [0, number])
                        if others.size:
                            raise InputError(
                                f"{by_file[others[0] - 1][0]} and {path} both draw {layer.name!r:.40} in one "
                                "place, as two readers or versions would; choose with --mask-pattern"
                            )
                        owner[layer.inside] = number
                    yield layer

        return draw
