"""From a mask's pixels to labels: the index of a class, or VOID."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window, whole
from seg_uncertainty.data.formats.placing import MaskPosition, on_grid_of
from seg_uncertainty.data.formats.resampling import is_reduction, resampled
from seg_uncertainty.data.formats.source import ImageSource, Pixels, format_shape
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.label_map import LabelMap
from seg_uncertainty.data.masks.contents import (
    GREY,
    USUAL_VOID,
    WHITE,
    brightness,
    list_colors,
    list_values,
    open_mask,
    pack,
    read_runs,
)
from seg_uncertainty.data.masks.names import AnnotationReader, NamedLabels

Encoding = Literal["ids", "colors", "binary"]


def greys_of(classes: ClassTable) -> list[int]:
    """Each class's grey level, if all of the table's colours are greys. Otherwise none."""
    colors = [pack(color) for color in classes.colors or ()]
    return [] if any(color % GREY for color in colors) else [color // GREY for color in colors]


def looks_like_photo(paths: Sequence[Path]) -> InputError:
    others = f" (as do {len(paths) - 1:,} more)" if len(paths) > 1 else ""
    return InputError(
        f"{paths[0]} looks more like a photograph than a mask{others}; add --mask-encoding binary to cut "
        "masks at half of white anyway"
    )


@dataclass(frozen=True)
class MaskDecoder:
    """How the masks of one data set are read.

    Attributes:
        ignore: The void id, for writing labels.
        threshold: For `binary`, the value above which a pixel is the second class.
        palette_as_grey: Whether a palette mask holds its grey levels, as GIFs do, instead of its indices.
        position: Whether the header of a mask says where it lies.
        named: How annotations are read, if the data set has any.
        photos: The files that are refused, since they look like photographs.
    """

    encoding: Encoding
    classes: ClassTable
    ignore: int | None = None
    threshold: float = 0.0
    palette_as_grey: bool = False
    label_map: LabelMap | None = None
    description: str = ""
    position: MaskPosition = "auto"
    named: NamedLabels | None = None
    class_property: str | None = None
    photos: frozenset[Path] = field(default=frozenset(), repr=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "encoding": self.encoding,
            "ignore": self.ignore,
            "threshold": self.threshold if self.encoding == "binary" else None,
            "palette_as_grey": self.palette_as_grey,
            "label_map": self.label_map.to_json() if self.label_map else None,
        }
        if self.named:
            stored |= {"unpainted": self.named.unpainted, "class_property": self.class_property}
        if self.position != "auto":
            stored["position"] = self.position
        return stored

    @contextmanager
    def open_for(self, item: Item, image: ImageSource) -> Iterator["MaskReader | AnnotationReader"]:
        """Open an item's mask or annotation, beside its open `image`."""
        assert item.mask is not None
        if item.annotation and self.named:
            yield AnnotationReader(item.annotation, image, self.named, self.classes)
        else:
            with self.open(item.mask, image.shape, image) as mask:
                yield mask

    @contextmanager
    def open(
        self, path: Path, shape: Sequence[int], image: ImageSource | None = None
    ) -> Iterator["MaskReader"]:
        """Open a mask of pixels, for an image of that spatial `shape`. The `image` puts it on its grid."""
        if path in self.photos:
            raise looks_like_photo([path])
        with open_mask(path) as stored:
            source = stored
            if image and image.full_shape:
                source = _SlideMask(stored, tuple(shape), tuple(image.full_shape))
            elif image:
                source = on_grid_of(stored, image, self.position)
            if source.shape != tuple(shape):
                fix = "make them one size"
                if source.shape == tuple(shape)[::-1]:
                    fix = "one is turned, maybe by an EXIF tag; save both upright"
                raise InputError(
                    f"the mask {path} is {format_shape(source.shape)} and its image "
                    f"{format_shape(tuple(shape))}; {fix}"
                )
            yield MaskReader(self, source)

    def label_of_value(self, value: float, nodata: float | None = None) -> int | None:
        """The label of an id or grey level, or None if it has none."""
        if self.encoding == "colors":
            return self.label_of_color(int(value) * GREY) if value in range(256) else None
        if self.encoding == "binary":
            void = value == self.ignore or value < 0 or (value == nodata and value not in (0, self.top))
            return VOID if void else int(value > self.threshold)
        target = self.label_map.target(value) if self.label_map else value
        if target == "void" or (target is not None and target == self.ignore):
            return VOID
        if target in self._by_id:
            return self._by_id[target]
        return VOID if (value if target is None else target) in (*USUAL_VOID, nodata) else None

    def label_of_color(self, color: int) -> int | None:
        if self.encoding == "colors":
            return self._by_color.get(color)
        if self.encoding == "binary" or color % GREY == 0:
            return self.label_of_value(brightness(color))
        return None

    def label_of_entry(self, index: int, color: int, nodata: float | None = None) -> int | None:
        """The label of a palette entry."""
        if self.encoding == "colors":
            return self._by_color.get(color, VOID if index in (255, nodata) else None)
        if self.encoding == "binary" or self.palette_as_grey:
            return self.label_of_color(color)
        return self.label_of_value(index, nodata)

    @property
    def top(self) -> float:
        return 2 * self.threshold

    def refusal(self, path: Path, values: Mapping[float, int]) -> InputError:
        """The error for a mask that holds `values` without a label."""
        ids = self.classes.ids
        span = ", ".join(map(str, ids[:30]))
        if ids == tuple(range(ids[0], ids[-1] + 1)):
            span = f"{ids[0]} to {ids[-1]}"
        first = next(iter(values))
        if self.label_map:
            fix = "map it to a class in --label-map, or add *=void there"
        elif len(values) == 1 and first == int(first):
            fix = f"add --ignore {int(first)} if it is void, or fix --classes"
        elif len(ids) == 2:
            fix = (
                "fix --classes, or add --label-map '0=0,*=1' for instances, --mask-encoding binary for greys"
            )
        else:
            fix = "fix --classes or give --label-map; JPEG and smooth resizing also leave stray ids"
        return InputError(f"{path} holds {list_values(values)}, outside the class ids {span}; {fix}")

    @cached_property
    def _by_id(self) -> dict[object, int]:
        return {number: label for label, number in enumerate(self.classes.ids)}

    @cached_property
    def _by_color(self) -> dict[int, int]:
        rows = enumerate(zip(self.classes.colors or (), self.classes.ids, strict=False))
        labels = {pack(color): VOID if number == self.ignore else label for label, (color, number) in rows}
        void = [pack(color) for color in self.classes.void_colors]
        if greys_of(self.classes):
            void += [0, WHITE]  # unlabelled pixels, which such tables leave out
        return dict.fromkeys(void, VOID) | labels


class _SlideMask(ImageSource):
    """A slide's mask, of any level's size. Each pixel of `shape` takes the label at its centre."""

    def __init__(self, mask: ImageSource, shape: tuple[int, ...], full_shape: tuple[int, ...]) -> None:
        if mask.shape not in (shape, full_shape) and not is_reduction(mask.shape, full_shape):
            raise InputError(
                f"the mask {mask.path} is {format_shape(mask.shape)} and its slide "
                f"{format_shape(full_shape)}; give it that size, or that divided by a whole number"
            )
        super().__init__(mask.path, mask=True)
        self._stored, self.shape, self.channels, self.dtype = mask, shape, mask.channels, mask.dtype
        self.palette, self.nodata = mask.palette, mask.nodata

    def read(self, window: Window | None = None) -> Pixels:
        stored = self._stored
        return resampled(stored.read, stored.shape, self.shape, window or whole(self.shape), average=False)


class MaskReader:
    def __init__(self, decoder: MaskDecoder, source: ImageSource) -> None:
        self._decoder, self._source = decoder, source

    def read(self, window: Window | None = None) -> np.ndarray:
        """int16 labels `(*spatial)`."""
        if window is not None:
            return self._read(window)
        labels = np.empty(self._source.shape, np.int16)
        for block in self._source.blocks():
            labels[block] = self._read(block)
        return labels

    def _read(self, window: Window) -> np.ndarray:
        runs = read_runs(self._source, window)
        values = runs.distinct.tolist()
        found = [self._label(value) for value in values]
        if None in found and self._decoder.encoding != "colors":
            rows = zip(values, runs.counts.tolist(), found, strict=True)
            if unknown := {value: count for value, count, label in rows if label is None and count}:
                raise self._refusal(unknown)
        table = np.array([VOID if label is None else label for label in found], np.int16)
        labels = np.repeat(table[runs.index], runs.lengths).reshape(runs.shape)
        if runs.valid is not None:
            labels[~runs.valid] = VOID
        return labels

    def _label(self, value: Any) -> int | None:
        source, decoder = self._source, self._decoder
        if source.palette is not None:
            return decoder.label_of_entry(value, pack(source.palette[value]), source.nodata)
        if source.dtype == bool and len(decoder.classes) == 2 and not decoder.label_map:
            return decoder.label_of_value(value) if decoder.encoding == "colors" else int(value > 0)
        if source.channels == 3:
            return decoder.label_of_color(value)
        return decoder.label_of_value(value, source.nodata)

    def _refusal(self, unknown: dict[Any, int]) -> InputError:
        path = self._source.path
        if self._source.channels == 1:
            return self._decoder.refusal(path, unknown)
        if any(color % GREY for color in unknown):
            return InputError(
                f"the mask {path} holds the colours {list_colors(unknown)}, and masks are being read as ids; "
                "give --classes a table with these colours, or save the mask as ids"
            )
        return self._decoder.refusal(path, {color // GREY: count for color, count in unknown.items()})
