"""The order of a saved array's axes.

An order is a word. k is the classes, y and x are a picture's rows and columns, and x, y and z are a volume's
axes as its NIfTI stores them. Axes of length 1, such as a batch, do not count.
"""

from collections.abc import Sequence

import numpy as np

ORDERS = {2: ("kyx", "yxk"), 3: ("kzyx", "zyxk", "kxyz", "xyzk")}
_NAMES = {2: "yx", 3: "xyz"}


def for_dims(order: str, dims: int) -> str:
    """The order of a picture that matches a volume's, or the reverse."""
    if dims == 2:
        return order.replace("z", "")
    return order if "z" in order else order.replace("yx", "zyx").replace("xy", "xyz")


def channels_in(stored: Sequence[int], shape: Sequence[int], order: str) -> int | None:
    """The channels of an array in that order, for an image of that `shape`. None if it does not fit."""
    sides = dict(zip(_NAMES[len(shape)], shape, strict=True))
    wanted = [sides[axis] for axis in order if sides.get(axis, 1) > 1]
    found = [size for size in stored if size != 1]
    if found == wanted:
        return 1
    channels = found.pop(0 if order[0] == "k" else -1) if found else 0
    return channels if channels and found == wanted else None


def distinct(orders: Sequence[str], stored: Sequence[int], shape: Sequence[int]) -> list[str]:
    """The first of each group of fitting orders that read the array alike."""
    groups: dict[str, str] = {}
    for order in orders:
        if channels := channels_in(stored, shape, order):
            sizes = dict(zip(f"k{_NAMES[len(shape)]}", (channels, *shape), strict=True))
            groups.setdefault("".join(axis for axis in order if sizes[axis] > 1), order)
    return list(groups.values())


def aligned(array: np.ndarray, shape: Sequence[int], order: str) -> np.ndarray:
    """A view of it as `(K, *shape)`."""
    sizes = dict(zip(f"k{_NAMES[len(shape)]}", (-1, *shape), strict=True))
    return array.reshape([sizes[axis] for axis in order]).transpose([order.index(axis) for axis in sizes])
