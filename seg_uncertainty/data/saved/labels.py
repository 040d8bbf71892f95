"""Deciding how to read a folder of saved labels. They are decoded as masks are."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.annotations.seg_nrrd import SegNrrd
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import some
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.masks.contents import USUAL_VOID, MaskContents


def decide_labels(
    items: Sequence[Item], root: Path, classes: str | ClassTable | None, ignore: int | None
) -> MaskDecoder:
    labelled = [replace(item, mask=item.saved[0].path, annotation=None) for item in items]
    if named := [item.mask for item in labelled if item.mask and SegNrrd.claims(item.mask)]:
        warn(f"--labels are read by their values, not by the names of their segments: {some(named, 2)}")
    table, void = read_classes(classes or str(_count(items, root, ignore)), ignore=ignore)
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
