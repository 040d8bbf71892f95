"""Deciding, once for a data set, how its masks are encoded. docs/data.md states the rules."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError, UsageError, warn
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.options.sources import asks_overlap
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.label_map import LabelMap, read_label_map
from seg_uncertainty.data.masks.contents import (
    GREY,
    USUAL_VOID,
    WHITE,
    MaskContents,
    brightness,
    list_colors,
    pack,
)
from seg_uncertainty.data.masks.decoder import Encoding, MaskDecoder, greys_of, looks_like_photo
from seg_uncertainty.data.masks.names import AnnotationContents
from seg_uncertainty.data.masks.overlapping import decide_overlapping

_MAX_UNKNOWN_SHARE = 0.01
# An unknown colour with so many pixels, and this share of all but the commonest colour, is no stray.
_CLASS_PIXELS, _CLASS_SHARE = 100, 0.1
# JPEG moves black and white by up to about this share of the range.
_RINGING = 1 / 16


def decide_masks(
    items: Sequence[Item],
    options: MaskOptions,
    classes: ClassTable | None,
    ignore: int | None,
    *,
    overlap: bool = False,
) -> MaskDecoder:
    """Read every mask and choose one encoding. A fault that most masks share is raised here.

    `ignore` may come from a checkpoint or a class table, and then gives way where 255 is the foreground.
    Without `classes`, they are those that the annotations name.
    """
    if classes.overlap if classes else overlap or asks_overlap(options):
        return decide_overlapping(items, options, classes, ignore, _decide_exclusive)
    return _decide_exclusive(items, options, classes, ignore)


def _decide_exclusive(
    items: Sequence[Item],
    options: MaskOptions,
    classes: ClassTable | None,
    ignore: int | None,
) -> MaskDecoder:
    drawn = [item for item in items if item.annotation]
    plain = [item for item in items if not item.annotation]
    label_map = read_label_map(options.label_map, names=bool(drawn)) if options.label_map else None
    if classes is None and plain:
        raise UsageError("the masks do not name their classes; add --classes, with a file or a count")
    if classes is None and label_map:
        raise UsageError("--label-map gives ids; add --classes to name them, such as background,tumour")
    if classes is not None and not drawn:
        return _decide_pixels(items, options, classes, ignore, label_map)
    contents = AnnotationContents(drawn)
    classes = classes or contents.classes(ignore)
    decoder = MaskDecoder("ids", classes, ignore, label_map=label_map)
    if plain:
        decoder = _decide_pixels(plain, options, classes, ignore, label_map)
    named = replace(contents.match(classes, decoder.ignore, label_map), void_overlaps=options.void_overlaps)
    contents.check_outlined(named, classes, label_map, options)
    text = "; other ".join(filter(None, [named.description, decoder.description]))
    return replace(decoder, named=named, class_property=options.class_property, description=text)


def _decide_pixels(
    items: Sequence[Item],
    options: MaskOptions,
    classes: ClassTable,
    ignore: int | None,
    label_map: LabelMap | None,
) -> MaskDecoder:
    contents = MaskContents(dict.fromkeys(item.mask for item in items if item.mask))
    as_grey = _palette_is_grey(contents, classes, ignore)
    encoding = options.mask_encoding
    if encoding == "auto":
        encoding = "ids" if label_map else _choose(contents, classes, ignore, as_grey)
    decoder = MaskDecoder(encoding, classes, ignore, label_map=label_map, position=options.mask_position)
    try:
        if encoding == "binary":
            return _binary(decoder, contents, options)
        if contents.blurred and not contents.mostly_photos and options.mask_encoding == "auto":
            raise InputError(
                f"JPEG compression changes the {encoding} along edges, as in the mask {contents.blurred[0]}; "
                f"export the masks again as PNG, or add --mask-encoding {encoding} to take them as they are"
            )
        if encoding == "colors":
            return _colors(decoder, contents)
        if options.mask_encoding == "auto":
            decoder = replace(decoder, palette_as_grey=as_grey)
            if options.ignore != 255 and not label_map:
                _check_255_is_void(decoder, contents)
        return _ids(decoder, contents)
    except InputError as error:
        if contents.mostly_photos:
            error.add_note("if these files are the images, swap --images and --masks")
        raise


def _choose(contents: MaskContents, classes: ClassTable, ignore: int | None, as_grey: bool) -> Encoding:
    known = {pack(color) for color in (*(classes.colors or ()), *classes.void_colors)}
    # An empty mask is grey in any encoding, and one photo among the masks should fail alone.
    grey_files = max((count for value, count in contents.plain.files_with.items() if value), default=0)
    mostly_colored = contents.colored.files > grey_files + contents.indexed.files
    if contents.colored.pixels and (mostly_colored or contents.colored.pixels.keys() <= known):
        return _choose_for_colors(contents, classes, known)
    if contents.indexed.files and not as_grey:
        return _choose_for_palettes(contents, classes, known)
    return _choose_for_greys(contents, classes, known, ignore, as_grey)


def _may_be_binary(classes: ClassTable) -> bool:
    return classes.ids in ((0, 1), (0, 255))


def _choose_for_colors(contents: MaskContents, classes: ClassTable, known: set[int]) -> Encoding:
    if not _may_be_binary(classes) or (known and not contents.lossy):
        return "colors"
    one_paint = len(contents.colored.pixels.keys() - {0}) == 1
    blurred_paint = contents.lossy and _is_soft(_levels(contents, as_grey=True), lossy=True)
    return "binary" if one_paint or blurred_paint else "colors"


def _choose_for_palettes(contents: MaskContents, classes: ClassTable, known: set[int]) -> Encoding:
    if not _palettes_differ(contents):
        return "colors" if _palette_is_table(contents, classes, known) else "ids"
    one_paint = len(contents.colors().keys() - {0}) == 1
    return "binary" if one_paint and _may_be_binary(classes) and not known else "colors"


def _choose_for_greys(
    contents: MaskContents, classes: ClassTable, known: set[int], ignore: int | None, as_grey: bool
) -> Encoding:
    levels = _levels(contents, as_grey, colored=False)
    values = levels.keys() - ({ignore} - {255}) - (contents.nodata - {0, 1, 255, 65535})
    white_first = bool(classes.colors and pack(classes.colors[0]) == WHITE)
    if _may_be_binary(classes) and not white_first and not (classes.ids == (0, 1) and 255 in contents.nodata):
        if _is_soft(Counter({value: levels[value] for value in values if value >= 0}), contents.lossy > 0):
            return "binary"
        if classes.ids == (0, 255) and values == {0, 1}:
            return "binary"
    # A table whose greys are not its ids gives the masks' values, as Supervisely's of machine colours does.
    greys, drawn = greys_of(classes), values - {0, 255}
    if drawn and drawn <= set(greys) and tuple(greys) != classes.ids:
        return "colors"
    if values and all(value * GREY in known for value in values):
        are_ids = values <= {*classes.ids, *USUAL_VOID}
        if not are_ids or contents.grey_rgb or white_first:
            return "colors"
    return "ids"


def _levels(contents: MaskContents, as_grey: bool, colored: bool = True) -> Counter[float]:
    """The pixels of each id or level of brightness."""
    levels = Counter(contents.plain.pixels)
    for (index, color), count in contents.indexed.pixels.items():
        levels[brightness(color) if as_grey else index] += count
    for color, count in contents.colored.pixels.items() if colored else ():
        levels[brightness(color)] += count
    return levels


def _top(levels: Counter[float]) -> float:
    """The value of white: the end of the range if the brightest pixel is in its upper half."""
    brightest = max(levels, default=0)
    return next((top for top in (1, 255, 65535) if top / 2 < brightest <= top), brightest or 255)


def _is_soft(levels: Counter[float], lossy: bool) -> bool:
    """Whether the levels are black and white, with at most the greys that edges leave."""
    top = _top(levels)
    if not any(levels) or (top == 1 and levels.keys() <= {0, 1}):
        return False
    if lossy or top == 1:
        return top in (1, 255)
    white = sum(count for value, count in levels.items() if value >= top * (1 - _RINGING))
    between = {value: count for value, count in levels.items() if 0 < value < top * (1 - _RINGING)}
    if top not in (255, 65535) or not white:
        return False
    middle = sum(count for value, count in between.items() if value > top * _RINGING)
    # An edge is not a few small ids beside a void 255, nor a third class with many pixels of one value,
    # nor instance ids, which are spread evenly: they put a fourteenth as many in the white as in the middle.
    few_ids = len(between) < 4 and not middle
    return not between or (not few_ids and white > 2 * max(between.values()) and 7 * white > middle)


def _palettes_differ(contents: MaskContents) -> bool:
    """Whether the files number the same colours differently, so that their indices mean nothing."""
    entries = contents.indexed.pixels
    return all(len({entry[side] for entry in entries}) < len(entries) for side in (0, 1))


def _palette_is_table(contents: MaskContents, classes: ClassTable, known: set[int]) -> bool:
    """Whether most colours in use are the table's, and say something else than their indices."""
    entries = [(index, color) for index, color in contents.indexed.pixels if index != 255 or color in known]
    colors = {color for _, color in entries}
    agreed = set(zip(classes.ids, map(pack, classes.colors or ()), strict=False))
    return 2 * len(colors & known) > len(colors) and any(e not in agreed for e in entries if e[1] in known)


def _palette_is_grey(contents: MaskContents, classes: ClassTable, ignore: int | None) -> bool:
    """GIF writers turn grey levels into a palette and number it afresh."""
    colors = {color for _, color in contents.indexed.pixels}
    if not colors or any(color % GREY for color in colors):
        return False
    greys = {color // GREY for color in colors}
    if greys <= {0, 255}:
        return len(classes) == 2
    indices = {index for index, _ in contents.indexed.pixels}
    allowed = {*classes.ids, ignore, 255}
    return greys <= allowed or not indices <= allowed or _palettes_differ(contents)


def _binary(decoder: MaskDecoder, contents: MaskContents, options: MaskOptions) -> MaskDecoder:
    if len(decoder.classes) != 2:
        raise InputError(f"--mask-encoding binary needs two classes, and there are {len(decoder.classes)}")
    if options.mask_encoding == "auto":
        if contents.mostly_photos:
            raise looks_like_photo(contents.photos)
        decoder = replace(decoder, photos=frozenset(contents.photos))
    levels = _levels(contents, True)
    if options.ignore == 255 and options.mask_encoding == "auto" and _top(levels) == 255:
        raise InputError(
            f"the masks in {options.masks} are black and white, so --ignore 255 would leave no foreground; "
            "leave it out, or add --mask-encoding ids if 255 really is void"
        )
    if options.ignore is not None:
        del levels[options.ignore]
    top = _top(levels)
    ignore = None if decoder.ignore in (0, top) and options.ignore is None else decoder.ignore
    dark, bright = decoder.classes.names
    void = "" if ignore is None else f"; {ignore} is void"
    text = f"masks are binary: up to {top / 2:g} is {dark}, and above it {bright}{void}"
    return replace(decoder, ignore=ignore, threshold=top / 2, description=text)


def _colors(decoder: MaskDecoder, contents: MaskContents) -> MaskDecoder:
    found, table = contents.colors(), decoder.classes.colors
    if not table:
        held = f"the masks hold the colours {list_colors(found)}"
        if _palettes_differ(contents):
            held += ", under palette indices that differ from file to file"
        raise InputError(
            f"{held}; give --classes a table with a colour for each class, or set --mask-encoding"
        )
    twice = [color for color, count in Counter(map(pack, table)).items() if count > 1 and color in found]
    if twice:
        raise InputError(f"the class table gives #{twice[0]:06X} to two classes; give each its own colour")
    unknown = Counter(
        {color: count for color, count in found.items() if decoder.label_of_color(color) is None}
    )
    total = contents.plain.total + contents.colored.total + contents.indexed.total
    stray = total - found.total() + unknown.total()
    for (index, color), count in contents.indexed.pixels.items():
        if color in unknown and decoder.label_of_entry(index, color) == VOID:
            unknown[color] -= count
            stray -= count
    if stray:
        unknown = +unknown
        commonest = max(unknown, key=unknown.__getitem__, default=None)
        text = (
            f"{stray / total:.2%} of the masks' pixels have colours that the class table lacks: "
            f"{list_colors(unknown)}{_example(contents, commonest)}"
        )
        if stray >= _MAX_UNKNOWN_SHARE * total or _may_be_a_class(decoder, found, unknown):
            raise InputError(
                f"{text}; give --classes a table with these colours (a row named void is left out)"
            )
        warn(f"{text}; they count as void")
    void = [f"#{color:06X}" for color in found if decoder.label_of_color(color) == VOID]
    return replace(decoder, description=f"masks hold the class table's colours; {_void_text(void)}")


def _may_be_a_class(decoder: MaskDecoder, found: Counter[int], unknown: Counter[int]) -> bool:
    """Whether a rare unknown colour is much of the foreground, or may be that of a class that no mask has."""
    pixels = max(unknown.values(), default=0)
    if pixels < _CLASS_PIXELS:
        return False
    absent = {*range(len(decoder.classes))} - {*map(decoder.label_of_color, found)}
    return bool(absent) or pixels >= _CLASS_SHARE * (found.total() - max(found.values()))


def _void_text(values: Sequence[str]) -> str:
    if not values:
        return "no pixel is void"
    return f"{', '.join(values[:20])} {'are' if len(values) > 1 else 'is'} void"


def _check_255_is_void(decoder: MaskDecoder, contents: MaskContents) -> None:
    """Where 255 is never beside a class, it could as well be the foreground of a black and white mask."""
    if not contents.only_255 or contents.class_beside_255 or 255 in contents.nodata:
        return
    others = _levels(contents, decoder.palette_as_grey, colored=False).keys() - {0, 255}
    if decoder.label_of_value(255) != VOID or (others and len(decoder.classes) > 2):
        return
    held = "some masks hold class ids, and others" if others else "the masks hold"
    raise InputError(
        f"{held} only 0 and 255, such as {contents.only_255[0]}; add --ignore 255 if 255 is void, or "
        f"--label-map '255={decoder.classes.ids[1]},*=keep' if it is {decoder.classes[1]}"
    )


def _example(contents: MaskContents, color: int | None) -> str:
    paths = [
        contents.colored.first.get(color),
        *(p for (_, c), p in contents.indexed.first.items() if c == color),
    ]
    paths.append(contents.plain.first.get((color or 0) / GREY))
    return next((f", as in {path}" for path in paths if path), "")


def _ids(decoder: MaskDecoder, contents: MaskContents) -> MaskDecoder:
    levels = _levels(contents, decoder.palette_as_grey, colored=False)
    labels = {
        value: decoder.label_of_value(value, value if value in contents.nodata else None) for value in levels
    }
    unknown = {value: levels[value] for value, label in labels.items() if label is None}
    files, first = Counter(contents.plain.files_with), dict(contents.plain.first)
    for entry, path in contents.indexed.first.items():
        value = brightness(entry[1]) if decoder.palette_as_grey else entry[0]
        files[value] += contents.indexed.files_with[entry]
        first.setdefault(value, path)
    commonest = max(unknown, key=files.__getitem__, default=None)
    if commonest is not None and 2 * files[commonest] > contents.files:
        error = decoder.refusal(first[commonest], unknown)
        if contents.files > 1:
            error = InputError(str(error).replace(" holds ", " and others hold ", 1))
        raise error
    void = sorted(value for value, label in labels.items() if label == VOID)
    usual = [value for value in USUAL_VOID if value in void]
    ignore = usual[0] if decoder.ignore is None and usual and not decoder.label_map else decoder.ignore
    text = "masks hold " + ("raw ids, turned by --label-map" if decoder.label_map else "class ids")
    if contents.indexed.files:
        text += " as the greys of a palette" if decoder.palette_as_grey else " as palette indices"
    text += "; " + _void_text([f"{value:.10g}" for value in void])
    return replace(decoder, ignore=ignore, description=text)
