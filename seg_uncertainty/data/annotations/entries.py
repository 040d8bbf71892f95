"""Matching images to the paths that an annotation file lists, which may be another machine's."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.annotations import Annotation
from seg_uncertainty.data.listing import FoundFile, some, without_extension


def match_entries(images: Sequence[FoundFile], entries: Sequence[Annotation]) -> dict[FoundFile, Annotation]:
    """An image that no entry names may be listed under the name that it got when it was uploaded."""
    pairs = _match_paths(images, entries)
    uploads: dict[str, list[FoundFile]] = defaultdict(list)
    for image in images:
        if image not in pairs:
            name = unicodedata.normalize("NFC", image.path.name)
            uploads[re.sub(r"[^-\w.]", "", name.replace(" ", "_"))].append(image)
    used = set(pairs.values())
    for entry in entries:
        uploaded = uploads.get(entry.entry, [])
        if entry not in used and len(uploaded) == 1 and entry.file.renames:
            pairs.setdefault(uploaded[0], entry)
    return pairs


@dataclass
class _Group:
    """Images and entries whose paths end alike."""

    images: list[FoundFile] = field(default_factory=list)
    entries: list[Annotation] = field(default_factory=list)


class _Ending(NamedTuple):
    """The last `parts` of a path, with its extension or with "". The closest match sorts last."""

    length: int
    extension: str
    parts: tuple[str, ...]


def _match_paths(images: Sequence[FoundFile], entries: Sequence[Annotation]) -> dict[FoundFile, Annotation]:
    """Pair those whose paths end alike for longest. The extension only settles a tie."""
    namesakes: dict[tuple[str, ...], _Group] = defaultdict(_Group)
    for image in images:
        namesakes[_parts(image.relative)[:1]].images.append(image)
    # `select` calls its picture of a.tif a.tif.png, where there is also an a.png.
    whole_names = {_parts(f"{image.relative}.png")[:1] for image in images} - namesakes.keys()
    as_listed: dict[Annotation, Annotation] = {}
    for listed in entries:
        entry = listed
        if _parts(listed.entry)[:1] in whole_names:
            entry = listed._replace(entry=without_extension(listed.entry))
        as_listed[entry] = listed
        namesakes[_parts(entry.entry)[:1]].entries.append(entry)
    folders = {folder for image in images for folder in _parts(image.relative)[1:]}
    pairs: dict[FoundFile, Annotation] = {}
    for group in namesakes.values():
        if group.images and group.entries:
            pairs |= _match_namesakes(group, folders)
    return {image: as_listed[entry] for image, entry in pairs.items()}


def _match_namesakes(namesakes: _Group, folders: set[str]) -> dict[FoundFile, Annotation]:
    groups: dict[_Ending, _Group] = defaultdict(_Group)
    for entry in namesakes.entries:
        for ending in _entry_endings(entry, folders):
            groups[ending].entries.append(entry)
    for image in namesakes.images:
        for ending in _endings(_parts(str(image.path.absolute())), image.relative):
            if ending in groups:
                groups[ending].images.append(image)
    pairs: dict[FoundFile, Annotation] = {}
    used: set[Annotation] = set()
    for ending in sorted(groups, reverse=True):
        images = [image for image in groups[ending].images if image not in pairs]
        entries = [entry for entry in groups[ending].entries if entry not in used]
        if images and entries:
            _check_one_each(images, entries)
            pairs[images[0]] = entries[0]
            used.add(entries[0])
    return pairs


def _check_one_each(images: list[FoundFile], entries: list[Annotation]) -> None:
    if len(entries) > 1:
        places = some([f"{entry.entry} in {entry.path}" for entry in entries], 3)
        raise InputError(
            f"{images[0].path} is listed {len(entries)} times: {places}; give --masks one file, or keep the "
            "images in the subfolders that it lists"
        )
    if len(images) > 1:
        raise InputError(
            f"{entries[0].entry} in {entries[0].path} could be {some([image.relative for image in images])}; "
            "choose with --image-pattern"
        )


def _entry_endings(entry: Annotation, folders: set[str]) -> Iterator[_Ending]:
    parts = _parts(os.path.join(entry.path.parent.absolute(), entry.entry.replace("\\", "/")))
    for ending in _endings(parts, entry.entry):
        length = ending.length
        # An entry for train/1.jpg is not for val/1.jpg. But `select` puts whole paths below images/.
        drops_a_folder = length < len(parts) and parts[length] in folders
        if not drops_a_folder or (length > 1 and _parts(entry.entry)[length:] == ("images",)):
            yield ending


def _endings(parts: tuple[str, ...], name: str) -> Iterator[_Ending]:
    extensions = {name.removeprefix(without_extension(name)).lower(), ""}
    for length in range(1, len(parts) + 1):
        for extension in extensions:
            yield _Ending(length, extension, parts[:length])


def _parts(path: str) -> tuple[str, ...]:
    """The file's name without its extension, then its folders from the inside out."""
    plain = os.path.normpath(without_extension(path.replace("\\", "/")))
    folded = unicodedata.normalize("NFC", plain).casefold()
    return tuple(filter(None, folded.split(os.sep)))[::-1]
