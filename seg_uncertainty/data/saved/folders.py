"""Deciding how to read folders of probabilities. One file alone could mislead, so each is judged whole."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.sources import Probabilities, asks_overlap
from seg_uncertainty.core.windows import Window, grid, whole
from seg_uncertainty.data.formats.source import format_shape
from seg_uncertainty.data.items import Item, SavedFile
from seg_uncertainty.data.saved.arrays import (
    ORDERS,
    SavedArray,
    channels_in,
    distinct_orders,
    for_dims,
    open_saved,
)
from seg_uncertainty.data.saved.values import (
    LOGITS,
    PROBABILITIES,
    decide,
    evidence,
    to_probabilities,
    top_of,
)

# The files that are asked what a folder holds, and the values of each. Three that are sure are enough.
_ASKED, _SURE, _ASKED_VALUES = 16, 3, 2**22


@dataclass
class _File:
    """What the headers of a file and its image say. `orders` are those that fit, and are not ruled out."""

    item: Item
    path: Path
    shape: tuple[int, ...]
    stored: tuple[int, ...]
    dtype: np.dtype
    orders: list[str]
    like_nnunet: bool
    is_bare: bool  # its format says nothing of its axes
    sigmoids: bool  # whether each channel is a class of its own

    @property
    def readings(self) -> list[str]:
        return distinct_orders(self.orders, self.stored, self.shape)

    @property
    def channels(self) -> int:
        return channels_in(self.stored, self.shape, self.orders[0]) or 0

    def prefer(self, orders: Sequence[str]) -> None:
        if len(self.readings) > 1:
            self.orders = [order for order in self.orders if order in orders] or self.orders

    @contextmanager
    def open(self) -> Iterator[SavedArray]:
        with self.item.open() as image, closing(open_saved(self.path, image)) as array:
            yield array

    def sample(self, order: str) -> np.ndarray:
        """`(K, N)`: all of a small file, and patches from all over a large one. Sigmoids are all one row."""
        room = _ASKED_VALUES // (channels_in(self.stored, self.shape, order) or 1)
        windows = [whole(self.shape)] if math.prod(self.shape) <= room else _patches(self.shape, room)
        with self.open() as array:
            samples = [array.read(window, self.shape, order) for window in windows]
        return np.concatenate(
            [part.reshape(1 if self.sigmoids else len(part), -1) for part in samples], axis=1
        )


def read_folders(items: Sequence[Item], options: Probabilities, listed: int | None) -> tuple[list[Item], int]:
    """The items, with how to read each of their files or what is wrong with it; and the number of classes.

    That is the `listed` one if any file has it, and otherwise that of most files.
    """
    folders = [_read_folder(items, index, options) for index in range(len(options.probabilities))]
    counts = Counter(count for folder in folders for _, count in folder if count)
    classes = listed if listed and listed in counts else counts.most_common(1)[0][0]

    def checked(saved: SavedFile, count: int) -> SavedFile:
        if saved.fault or count == classes:
            return saved
        return saved._replace(
            fault=f"{saved.path} has {count} classes, and other files {classes}; save all alike"
        )

    found = [
        replace(item, saved=tuple(checked(*file) for file in files))
        for item, *files in zip(items, *folders, strict=True)
    ]
    faults = [next((file.fault for file in item.saved if file.fault), None) for item in found]
    if all(faults):
        raise InputError(faults[0])
    return found, classes


def _read_folder(items: Sequence[Item], index: int, options: Probabilities) -> list[tuple[SavedFile, int]]:
    """Each item's file in one folder, and its number of classes. That is 0 for a file with a fault."""
    output = PROBABILITIES if options.probability_max else options.output
    files, faults = {}, {}
    for item in progress_bar(items, desc="reading headers", unit="file", delay=2):
        try:
            files[item.name] = _header(item, item.saved[index], options.axes, asks_overlap(options))
        except InputError as error:
            faults[item.name] = str(error)
    if output != LOGITS and not options.probability_max:
        unscaled = _unscaled(list(files.values()), stated=output == PROBABILITIES)
        faults |= {file.item.name: _unscaled_fault(file) for file in unscaled}
    usable = [file for name, file in files.items() if name not in faults]
    if not usable:
        raise InputError(faults[items[0].name])
    _settle_orders(usable)
    kind = _settle_values(usable, options.probabilities[index], output, options.probability_max)

    def settled(item: Item) -> tuple[SavedFile, int]:
        if item.name in faults:
            return item.saved[index]._replace(fault=faults[item.name]), 0
        file = files[item.name]
        # The scale of logits that were saved as whole numbers is not known.
        values = PROBABILITIES if file.dtype.kind != "f" and output != LOGITS else kind
        top = options.probability_max or top_of(file.dtype, values)
        return SavedFile(file.path, file.readings[0], values, top), max(2, file.channels)

    return list(map(settled, items))


def _header(item: Item, saved: SavedFile, axes: str, sigmoids: bool) -> _File:
    if saved.fault:
        raise InputError(saved.fault)
    with item.open() as image, closing(open_saved(saved.path, image)) as array:
        shape, dims = image.shape, len(image.shape)
        allowed = array.orders or (ORDERS[dims] if axes == "auto" else (axes,))
        orders = [for_dims(order, dims) for order in allowed]
        orders = [order for order in orders if channels_in(array.shape, shape, order)]
        if not orders:
            how = "" if array.orders or axes == "auto" else f" as --axes {axes}"
            fix = "the --mpp that it was made at" if image.full_shape else "its order with --axes"
            raise InputError(
                f"{saved.path} has the shape {array.shape}, which does not fit{how} its image {item.image} "
                f"of {format_shape(shape)}; save it at the image's size, or give {fix}"
            )
        if sigmoids and channels_in(array.shape, shape, orders[0]) == 1:
            raise InputError(f"{saved.path} has one channel, and overlapping classes need one each")
        orders = orders[:1] if array.orders else orders
        return _File(
            item,
            saved.path,
            shape,
            array.shape,
            array.dtype,
            orders,
            array.like_nnunet,
            not array.orders,
            sigmoids,
        )


def _settle_orders(files: Sequence[_File]) -> None:
    """Where sides are equal, go by the other files, then by the values, and then by nnU-Net's rule."""
    usual = list(
        {order for file in files if file.is_bare and len(file.readings) == 1 for order in file.orders}
    )
    for file in files:
        file.prefer(usual)
        if len({order[0] == "k" for order in file.readings}) > 1:
            with suppress(InputError):
                file.prefer([order for order in file.orders if evidence(file.sample(order)) == PROBABILITIES])
        file.prefer(("kyx", "kzyx") if file.like_nnunet else ())
        if len(file.readings) > 1:
            raise InputError(
                f"{file.path} has the shape {file.stored}, which fits its image in several ways; add "
                + " or ".join(f"--axes {order}" for order in file.readings)
            )


def _settle_values(files: Sequence[_File], root: Path, output: str, top: float | None) -> str:
    """A fault that all the asked files share, such as sigmoids, is raised here."""
    seen, asked = list[str](), list[_File]()
    step = -(-len(files) // _ASKED)
    for file in (file for start in range(step) for file in files[start::step]):
        if len(asked) == _ASKED or max(seen.count(LOGITS), seen.count(PROBABILITIES)) == _SURE:
            break
        with suppress(InputError):  # reported when its turn comes
            vote = evidence(file.sample(file.orders[0]))
            if vote:
                asked.append(file)
            if vote and file.dtype.kind == "f":
                seen.append(vote)
    kind = PROBABILITIES if top else decide(seen, output, root)
    faults = []
    for file in asked:
        try:
            values = file.sample(file.orders[0])
            to_probabilities(
                values, kind, top or top_of(file.dtype, kind), file.path, stated=output != "auto"
            )
            return kind
        except InputError as error:
            faults.append(error)
    if faults:
        raise faults[0]
    return kind


def _unscaled(files: Sequence[_File], *, stated: bool) -> list[_File]:
    """Those with one channel of whole numbers, unless they show that they use the range of their type.

    A bright grey shows that, since no id, per cent or flag for no data is one. So do black and white alone,
    if the files are `stated` to hold probabilities.
    """
    suspects = [file for file in files if (file.channels == 1 or file.sigmoids) and file.dtype.kind != "f"]
    black_and_white = True
    for file in suspects:
        top = top_of(file.dtype, PROBABILITIES)
        with suppress(InputError), file.open() as array:
            for window in grid(file.shape, [1024] * len(file.shape)):
                values = array.read(window, file.shape, file.orders[0])
                if ((values > 0.4 * top) & (values < 0.98 * top)).any():
                    return []
                black_and_white &= not ((values > 0) & (values < top)).any()
    return [] if stated and black_and_white else suspects


def _unscaled_fault(file: _File) -> str:
    return (
        f"{file.path} holds whole numbers that do not show their scale; give labels as --labels, or add "
        f"--probability-max with the value of certainty, such as 100 or {top_of(file.dtype, PROBABILITIES)}"
    )


def _patches(shape: Sequence[int], pixels: int) -> list[Window]:
    side = max(1, int(pixels ** (1 / len(shape))) // 3)
    starts = [{max(0, size * sixth // 6 - side // 2) for sixth in (1, 3, 5)} for size in shape]
    axes = [
        [slice(at, min(at + side, size)) for at in each] for each, size in zip(starts, shape, strict=True)
    ]
    return list(itertools.product(*axes))
