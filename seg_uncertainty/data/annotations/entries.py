"""Finding the images that annotation files list, by paths that may be another machine's."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations import Annotation
from seg_uncertainty.data.listing import Found, some, without_extension


def match_entries(images: Sequence[Found], entries: Sequence[Annotation]) -> dict[Found, Annotation]:
    """An image that no entry names may be listed under the name that it got when it was uploaded."""
    pairs = _match_paths(images, entries)
    uploads: dict[str, list[Found]] = defaultdict(list)
    for image in images:
        if image not in pairs:
            name = unicodedata.normalize("NFC", image.path.name)
            uploads[re.sub(r"[^-\w.]", "", name.replace(" ", "_"))].append(image)
    used = set(pairs.values())
    for entry in entries:
        if entry not in used and len(own := uploads.get(entry.entry, [])) == 1 and entry.file.renames:
            pairs.setdefault(own[0], entry)
    return pairs


def _match_paths(images: Sequence[Found], entries: Sequence[Annotation]) -> dict[Found, Annotation]:
    """Pair those whose paths end alike for longest. The extension only settles a tie."""
    folders = {folder for image in images for folder in _parts(image.relative)[1:]}
    named: dict[tuple[str, ...], tuple[list[Found], list[Annotation]]] = defaultdict(lambda: ([], []))
    for image in images:
        named[_parts(image.relative)[:1]][0].append(image)
    stems, files, listed = set(named), {_parts(f"{image.relative}.png")[:1] for image in images}, {}
    for entry in entries:
        # `select` calls its picture of a.tif a.tif.png, where there is also an a.png.
        whole = (stem := _parts(entry.entry)[:1]) in files and stem not in stems
        listed[meant := entry._replace(entry=without_extension(entry.entry)) if whole else entry] = entry
        named[_parts(meant.entry)[:1]][1].append(meant)
    groups = (_match_namesakes(*group, folders) for group in named.values() if all(group))
    return {image: listed[entry] for pairs in groups for image, entry in pairs.items()}


def _match_namesakes(
    images: list[Found], entries: list[Annotation], folders: set[str]
) -> dict[Found, Annotation]:
    # Each end of a path, with and without its extension, from the closest match to the loosest.
    ends: dict[tuple[int, str, tuple[str, ...]], tuple[list[Found], list[Annotation]]]
    ends = defaultdict(lambda: ([], []))
    for entry in entries:
        parts = _parts(os.path.join(entry.path.parent.absolute(), entry.entry.replace("\\", "/")))
        for length in range(1, len(parts) + 1):
            # An entry for train/1.jpg is not for val/1.jpg. But `select` puts whole paths below images/.
            below = length > 1 and _parts(entry.entry)[length:] == ("images",)
            if length == len(parts) or parts[length] not in folders or below:
                for extension in {_extension(entry.entry), ""}:
                    ends[length, extension, parts[:length]][1].append(entry)
    for image in images:
        parts = _parts(str(image.path.absolute()))
        for length in range(1, len(parts) + 1):
            for extension in {_extension(image.relative), ""}:
                if (end := (length, extension, parts[:length])) in ends:
                    ends[end][0].append(image)
    pairs: dict[Found, Annotation] = {}
    used: set[Annotation] = set()
    for end in sorted((end for end in ends if ends[end][0]), reverse=True):
        free = [image for image in ends[end][0] if image not in pairs]
        offers = [entry for entry in ends[end][1] if entry not in used]
        if free and len(offers) > 1:
            places = some([f"{entry.entry} in {entry.path}" for entry in offers], 3)
            raise InputError(
                f"{free[0].path} is listed {len(offers)} times: {places}; give --masks one file, or keep the "
                "images in the subfolders that it lists"
            )
        if offers and len(free) > 1:
            raise InputError(
                f"{offers[0].entry} in {offers[0].path} could be {some([image.relative for image in free])}; "
                "choose with --image-pattern"
            )
        if free and offers:
            pairs[free[0]] = offers[0]
            used.add(offers[0])
    return pairs


def _parts(path: str) -> tuple[str, ...]:
    """The file's name without its extension, then its folders from the inside out."""
    folded = unicodedata.normalize(
        "NFC", os.path.normpath(without_extension(path.replace("\\", "/")))
    ).casefold()
    return tuple(filter(None, folded.split(os.sep)))[::-1]


def _extension(path: str) -> str:
    return path.removeprefix(without_extension(path)).lower()
