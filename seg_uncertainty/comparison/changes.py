"""Pictures of what differs between two runs' labels of one image, drawn from the folders' previews."""

import base64
import io
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from seg_uncertainty.core.classes import VOID, Color
from seg_uncertainty.drawing.flat_view import SliceStack, resize
from seg_uncertainty.report.grids import read_class_grids
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord

# Okabe and Ito's, which colour-blind readers can tell apart.
B_IS_RIGHT, A_IS_RIGHT, DIFFERENT = (86, 180, 233), (213, 94, 0), (240, 228, 66)
_SIDE, _OPACITY = 360, 0.5
# A close-up holds the changes with this share of their extent around them, and a quarter of each side.
_MARGIN, _LEAST_SHARE = 0.5, 0.25


@dataclass(frozen=True)
class Change:
    """What differs in one image, or in the slice of a volume that differs most.

    Attributes:
        pictures: JPEG files in base64: `a`, `b`, `change`, and with a mask `truth`.
        classes: The names of A's class and of B's, for the commonest change. None if there is no change.
    """

    pictures: Mapping[str, str]
    classes: tuple[str, str] | None
    slice: int | None
    is_close_up: bool


def change_in(name: str, a: Results, b: Results) -> Change | None:
    """None where the previews are missing or damaged, or differ in size."""
    try:
        return _change(a.record(name), a, b)
    except (OSError, ValueError, LookupError, TypeError, zlib.error):
        return None


def _change(record: ImageRecord, a: Results, b: Results) -> Change | None:
    ours, theirs = (read_class_grids(each.folder.class_grids(record.name)) for each in (a, b))
    if ours["labels"].shape != theirs["labels"].shape:
        return None
    # The two runs have the same ids, in any order. The last entry is for VOID.
    as_channel_of_a = np.array([*map(a.classes.ids.index, b.classes.ids), VOID], np.int16)
    layers = {"a": ours["labels"], "b": as_channel_of_a[theirs["labels"]]}
    if "truth" in ours:
        layers["truth"] = ours["truth"]
    differs = layers["a"] != layers["b"]
    for labels in layers.values():
        differs &= labels != VOID
    index = int(differs.sum(axis=(1, 2)).argmax())
    window = _close_up(differs[index])
    layers = {layer: labels[index][window] for layer, labels in layers.items()}
    differs = differs[index][window]
    whole = _picture(a, record, index)

    colors = a.run_record.overlay_style().class_colors
    painted = {layer: _painted(whole[window], labels, colors, _OPACITY) for layer, labels in layers.items()}
    painted["change"] = _painted_change(whole[window], layers, differs)
    return Change(
        pictures={layer: _jpeg(picture, record.view.aspect) for layer, picture in painted.items()},
        classes=_commonest(layers["a"][differs], layers["b"][differs], a),
        slice=index if record.view.slices else None,
        is_close_up=differs.shape != whole.shape[:2],
    )


def _close_up(differs: np.ndarray) -> tuple[slice, ...]:
    """A window around the changes, with the proportions of the whole."""
    places, shape = np.argwhere(differs), np.array(differs.shape)
    if not len(places):
        return slice(None), slice(None)
    first, stop = places.min(axis=0), places.max(axis=0) + 1
    share = np.clip(((stop - first) / shape).max() * (1 + _MARGIN), _LEAST_SHARE, 1)
    sides = np.ceil(share * shape).astype(int)
    start = ((first + stop - sides) // 2).clip(0, shape - sides)
    return tuple(map(slice, start, start + sides))


def _picture(results: Results, record: ImageRecord, index: int) -> np.ndarray:
    """The preview of an image, or of one slice, as RGB."""
    path, place, count = results.folder.preview(record.name, "image"), 0, 1
    if record.view.slices:
        per_strip = SliceStack(record.view).per_strip
        strip, place = divmod(index, per_strip)
        path = results.folder.strip(record.name, strip, "image")
        count = min(per_strip, record.shape[2] - strip * per_strip)
    with Image.open(path) as file:
        return np.split(np.asarray(file.convert("RGB")), count)[place]


def _painted(
    picture: np.ndarray, labels: np.ndarray, colors: Mapping[int, Color], opacity: float
) -> np.ndarray:
    painted = picture.copy()
    for label in colors.keys() & set(np.unique(labels).tolist()):
        where = labels == label
        painted[where] = (1 - opacity) * picture[where] + opacity * np.array(colors[label])
    return painted


def _painted_change(picture: np.ndarray, layers: Mapping[str, np.ndarray], differs: np.ndarray) -> np.ndarray:
    kinds = differs.astype(np.uint8)
    if "truth" in layers:
        kinds[differs & (layers["a"] == layers["truth"])] = 2
        kinds[differs & (layers["b"] == layers["truth"])] = 3
    return _painted(picture, kinds, {1: DIFFERENT, 2: A_IS_RIGHT, 3: B_IS_RIGHT}, 0.8)


def _commonest(first: np.ndarray, second: np.ndarray, results: Results) -> tuple[str, str] | None:
    if not first.size:
        return None
    names = results.classes.names
    pairs, counts = np.unique(first.astype(int) * len(names) + second, return_counts=True)
    before, after = divmod(int(pairs[counts.argmax()]), len(names))
    return names[before], names[after]


def _jpeg(picture: np.ndarray, aspect: float) -> str:
    sides = np.array([picture.shape[1], picture.shape[0] * aspect])
    width, height = np.ceil(sides * _SIDE / sides.max()).astype(int).tolist()
    file = io.BytesIO()
    Image.fromarray(resize(picture, (width, height))).save(file, "JPEG", quality=80, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
