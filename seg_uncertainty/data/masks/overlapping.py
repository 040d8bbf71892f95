"""Masks of overlapping classes. A pixel's label has a bit for each class, so it travels as any label does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.windows import Window, grid, whole
from seg_uncertainty.data.formats.picture import PictureSource
from seg_uncertainty.data.formats.resampling import is_reduction, resampled
from seg_uncertainty.data.formats.source import ImageSource, Pixels, format_shape
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks.decoder import Encoding, MaskDecoder
from seg_uncertainty.data.masks.names import AnnotationReader
from seg_uncertainty.data.saved.arrays import ORDERS, SavedArray, channels_in, distinct_orders, open_saved

Decide = Callable[[Sequence[Item], MaskOptions, ClassTable | None, int | None], MaskDecoder]

# After this many masks without the channels, the others are not asked.
_TRIES = 10
_REMEDY = (
    "--multilabel needs a TIFF or NIfTI with a channel for each class, or --classes with the mask values "
    'of each, in a JSON file such as {"labels": {"background": 0, "organ": [1, 2], "tumour": [2]}}'
)
_PICTURES = "; if its red, green and blue are the classes, add --mask-encoding binary"


@dataclass(frozen=True)
class _ChannelMask:
    """An open file of `count` channels, for an image of this `shape`. A slide's has a `plane` of its own."""

    array: SavedArray
    shape: tuple[int, ...]
    plane: tuple[int, ...]
    order: str
    count: int

    def values(self, window: Window) -> np.ndarray:
        """float32 `(K, *window)`, with NaN for no data."""

        def read(part: Window) -> Pixels:
            return np.moveaxis(self.array.read(part, self.plane, self.order), 0, -1), None

        values = np.moveaxis(resampled(read, self.plane, self.shape, window, average=False)[0], -1, 0)
        return np.broadcast_to(values, (self.count, *values.shape[1:]))  # a grey picture comes as one

    def layers(self, window: Window, inside: int, ignore: int | None) -> np.ndarray:
        """`(K, *window)`: 1 at the value `inside`, 0 at 0, and VOID."""
        values = self.values(window)
        path = self.array.path
        source = self.array.source
        if source and source.nodata in (0, inside):
            values = np.nan_to_num(values, nan=source.nodata)
        layers = np.select([values == inside, values == 0], [np.int8(1), np.int8(0)], np.int8(VOID))
        others = {*np.unique(values[(layers == VOID) & ~np.isnan(values)]).tolist()} - {ignore, -1}
        stray = others - {255}
        if stray:
            raise InputError(
                f"the mask {path} holds {min(stray):g}, and a class's channel holds 0 and {inside}; "
                "give it as --ignore if it is void"
            )
        if others and not self._holds_one:
            raise InputError(
                f"the mask {path} holds 255 and no 1, unlike the others; add --ignore 255 if that is void, "
                "or save all masks alike"
            )
        return layers

    @cached_property
    def _holds_one(self) -> bool:
        windows = grid(self.shape, [512] * len(self.shape))
        return any((self.values(window) == 1).any() for window in windows)


@contextmanager
def _open_channels(path: Path, image: ImageSource, decoder: MaskDecoder) -> Iterator[_ChannelMask]:
    """Only in `binary` masks may red, green and blue be classes. Otherwise they could be a colour code."""
    count, pictures = len(decoder.classes), decoder.encoding == "binary"
    with closing(open_saved(path, image, mask_position=decoder.position)) as array:
        shape, source = image.shape, array.source
        stored = (*source.shape, source.channels) if source else array.shape
        if image.full_shape and not any(channels_in(stored, shape, order) == count for order in ORDERS[2]):
            full, planes = image.full_shape, (stored[:2], stored[-2:])
            shape = next((plane for plane in planes if is_reduction(plane, full)), full)
        allowed = array.orders[:1] or ORDERS[len(shape)]
        orders = distinct_orders(
            [o for o in allowed if channels_in(stored, shape, o) == count], stored, shape
        )
        if isinstance(source, PictureSource) and not (pictures and orders):
            hint = _PICTURES if count == 3 else ""
            raise InputError(f"the mask {path} is a picture; {_REMEDY}{hint}")
        if len(orders) != 1:
            fault = "fits in several ways" if orders else "is not"
            raise InputError(
                f"the mask {path} has the shape {stored}, which {fault} {count} channels of its image's "
                f"{format_shape(shape)}; {_REMEDY}"
            )
        yield _ChannelMask(array, image.shape, shape, orders[0], count)


@dataclass(frozen=True)
class BitReader:
    """Reads int32 labels from `(K, *window)` layers of 1, 0 and VOID. Void in one is void in all."""

    layers: Callable[[Window], np.ndarray]
    shape: tuple[int, ...]

    def read(self, window: Window | None = None) -> np.ndarray:
        layers = self.layers(window or whole(self.shape))
        labels = np.zeros(layers.shape[1:], np.int32)
        for index, layer in enumerate(layers):
            labels |= (layer == 1).astype(np.int32) << index
            labels[layer == VOID] = VOID
        return labels


@dataclass(frozen=True)
class OverlapDecoder(MaskDecoder):
    """How the masks of overlapping classes are read.

    Attributes:
        shapes: Reads annotations, with the background as its first class.
        label_maps: Reads the raw ids of masks, if the classes are regions of those.
        inside: Otherwise masks have a channel for each class, with this value in it.
    """

    shapes: MaskDecoder | None = None
    label_maps: MaskDecoder | None = None
    inside: int = 1

    def to_json(self) -> dict[str, Any]:
        channels: dict[str, Any] = {"inside": self.inside, "ignore": self.ignore}
        if self.position != "auto":
            channels["position"] = self.position
        regions = self.label_maps and self.label_maps.to_json() | {"regions": self.classes.regions}
        return (regions or channels) | {"shapes": self.shapes and self.shapes.to_json()}

    @contextmanager
    def open_for(self, item: Item, image: ImageSource) -> Iterator[Any]:
        assert item.mask is not None
        if item.annotation and self.shapes and self.shapes.named:
            shapes = AnnotationReader(item.annotation, image, self.shapes.named, self.shapes.classes)
            yield BitReader(lambda window: shapes.read_layers(window)[1:], image.shape)
        elif self.label_maps:
            ids = self.label_maps.classes.ids
            table = np.array(
                [[*(id in own for id in ids), VOID] for own in self.classes.regions or ()], np.int8
            )
            with self.label_maps.open_for(item, image) as mask:
                yield BitReader(lambda window: table[:, mask.read(window)], image.shape)
        else:
            with _open_channels(item.mask, image, self) as channels:
                yield BitReader(lambda window: channels.layers(window, self.inside, self.ignore), image.shape)


def decide_overlapping(
    items: Sequence[Item],
    options: MaskOptions,
    classes: ClassTable | None,
    ignore: int | None,
    decide: Decide,
) -> MaskDecoder:
    """As `decide_masks`. `decide` is that for classes which exclude each other."""
    drawn, plain = ([item for item in items if bool(item.annotation) == kind] for kind in (True, False))
    shapes = None
    if drawn or classes is None:
        shapes = decide(
            drawn if classes else items, options, classes and _with_background(classes, ignore), ignore
        )
        classes = classes or shapes.classes.overlapping()
    encoding: Encoding = "binary" if options.mask_encoding == "binary" else "ids"
    decoder = OverlapDecoder(encoding, classes, ignore, position=options.mask_position, shapes=shapes)
    texts = [shapes.description] if shapes else []
    if shapes and options.label_map:
        ids = zip(shapes.classes.ids, shapes.classes.names, strict=True)
        texts += [f"in --label-map, {some([f'{id} is {name}' for id, name in ids], 4)}"]
    if plain:
        try:
            inside = _value_inside(plain, decoder, options.ignore)
            decoder = replace(decoder, inside=inside, ignore=None if ignore == inside else ignore)
            texts += [f"masks have a channel for each class, of 0 and {inside}"]
        except InputError:
            if not classes.regions:
                raise
            raw = ClassTable.of({id: str(id) for id in sorted({0}.union(*classes.regions))})
            decoder = replace(decoder, label_maps=(maps := decide(plain, options, raw, ignore)))
            regions = zip(classes.names, classes.regions, strict=True)
            texts += [maps.description, *(f"{name} is {' + '.join(map(str, own))}" for name, own in regions)]
        if options.label_map and not (drawn or decoder.label_maps):
            raise InputError("--label-map works on ids, and these masks have a channel for each class")
    return replace(decoder, description="; ".join(texts))


def _with_background(classes: ClassTable, ignore: int | None) -> ClassTable:
    """Ids that leave room for it stay. Others count from 1."""
    free = [id for id in range(1, len(classes) + 2) if id != ignore][: len(classes)]
    return ClassTable(("background", *classes.names), (0, *(free if 0 in classes.ids else classes.ids)))


def _value_inside(items: Sequence[Item], decoder: OverlapDecoder, ignore: int | None) -> int:
    """1 once any mask holds that, or else 255. It raises if none of the masks has the channels."""
    faults, white = list[InputError](), False
    for item in progress_bar(items, desc="reading masks", unit="mask", delay=2):
        assert item.mask is not None
        try:
            with (
                item.open() as image,
                _open_channels(item.mask, image, decoder) as mask,
            ):
                for values in map(mask.values, image.blocks()):
                    if (values == 1).any():
                        return 1
                    white |= bool((values == 255).any())
        except InputError as error:
            faults.append(error)
        if len(faults) == min(len(items), _TRIES) and not white:
            raise faults[0]
    return 255 if white and ignore != 255 else 1
