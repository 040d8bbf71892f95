"""Deciding how to read a folder of saved labels. They are decoded as masks are."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.formats.placing import MaskPosition
from seg_uncertainty.data.items import Item, SavedFile
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.masks.contents import USUAL_VOID, MaskContents


def as_mask(item: Item, saved: SavedFile) -> Item:
    return replace(item, mask=saved.path, annotation=saved.annotation)


def decide_labels(
    items: Sequence[Item],
    root: Path,
    classes: str | ClassTable | None,
    ignore: int | None,
    *,
    class_map: ClassMap | None = None,
    count: int | None = None,
    position: MaskPosition = "auto",
    overlap: bool = False,
) -> MaskDecoder:
    """Without `classes`, annotations name them. Otherwise there are `count`, or as many as the files show."""
    labelled = [as_mask(item, item.saved[0]) for item in items]
    if classes is None and not overlap and not all(item.annotation for item in labelled):
        classes = _numbered(count, ignore) if count else str(_count(items, root, ignore))
    table, void = (None, ignore) if classes is None else read_classes(classes, ignore=ignore)
    table = table.overlapping(overlap) if table else None
    label_map = _rest_to_background(labelled, table) if table else None
    if class_map:
        label_map = ",".join(f"{output}={'void' if id is None else id}" for output, id in class_map.rows)
    options = MaskOptions(images=root, masks=root, ignore=ignore, mask_position=position, label_map=label_map)
    # A model's shapes are scored as they are.
    options = options.replace(fill_boxes=True, skip_lines=True, void_overlaps=True)
    try:
        decoder = decide_masks(labelled, options, table, void, overlap=overlap)
    except InputError as error:
        error.add_note(
            "the files of --labels are read like masks, but take --class-map in place of --label-map, and no "
            "--mask-encoding"
        )
        raise
    if count and classes is None and len(decoder.classes.problems[0].classes) != count:
        raise InputError(
            f"the labels in {root} name {len(decoder.classes)} classes, and the calibration has {count}; "
            "give --classes those that it was fitted on"
        )
    return decoder


def _rest_to_background(items: Sequence[Item], classes: ClassTable) -> str | None:
    """A label map for annotations that name every class. Any more that their model knows are dropped."""
    background = classes.background()
    if classes.overlap or background is None or not all(item.annotation for item in items):
        return None
    named = {name.casefold() for item in items if item.annotation for name in item.annotation.file.names}
    wanted = {name.casefold() for label, name in enumerate(classes) if label != background}
    return f"*={classes.ids[background]}" if wanted < named else None


def _numbered(count: int, ignore: int | None) -> ClassTable:
    ids = [id for id in range(count + 1) if id != ignore][:count]
    return ClassTable.of({id: f"class_{id}" for id in ids})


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
