"""Deciding how to read a folder of saved labels. They are decoded as masks are."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.items import Item, SavedFile
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.masks.contents import USUAL_VOID, MaskContents


def as_mask(item: Item, saved: SavedFile) -> Item:
    return replace(item, mask=saved.path, annotation=saved.annotation)


def decide_labels(
    items: Sequence[Item], root: Path, classes: str | ClassTable | None, ignore: int | None
) -> MaskDecoder:
    labelled = [as_mask(item, item.saved[0]) for item in items]
    if classes is None and not all(item.annotation for item in labelled):
        classes = str(_count(items, root, ignore))
    table, void = (None, ignore) if classes is None else read_classes(classes, ignore=ignore)
    try:
        return decide_masks(labelled, MaskOptions(images=root, masks=root, ignore=ignore), table, void)
    except InputError as error:
        error.add_note("--labels are read as masks are, but with no --mask-encoding or --label-map")
        raise


def _count(items: Sequence[Item], root: Path, ignore: int | None) -> int:
    """The classes from 0 to the highest id, if the files hold at least half of them."""
    contents = MaskContents(item.saved[0].path for item in items)
    ids = {*contents.plain.pixels, *(index for index, _ in contents.indexed.pixels)}
    ids -= {*USUAL_VOID, ignore, *contents.nodata}
    count = int(max(ids | {1})) + 1
    # Soft edges hold every grey.
    if contents.colored.files or contents.lossy or count > min(max(2, 2 * len(ids)), 200):
        raise InputError(f"the labels in {root} do not show how many classes there are; add --classes")
    return count
