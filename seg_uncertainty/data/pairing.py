"""Finding the images that the settings name, and for each its mask or its annotations."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from seg_uncertainty.core.console import counted, progress_bar
from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.data.annotations import (
    Annotation,
    annotation_extensions,
    is_claimed,
    open_annotations,
    unknown_format,
)
from seg_uncertainty.data.annotations.entries import match_entries
from seg_uncertainty.data.channel_stack import numbered_cases
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import Found, list_files, result_names, some
from seg_uncertainty.data.matching import (
    PATTERNS,
    AmbiguousPairError,
    pair,
    separate,
    unmatched,
    without_masks,
)

_SCENE = re.compile(r"segmentation.*\.(nrrd|nhdr)", re.IGNORECASE)


def find_items(settings: ImageOptions) -> list[Item]:
    """The images, sorted by name; with masks, those that have one. `join_channels` comes next."""
    root: Path | None = getattr(settings, "masks", None)
    pattern: str | None = getattr(settings, "mask_pattern", None)
    saved = (*getattr(settings, "probabilities", ()), getattr(settings, "labels", None))
    skipped = [folder for folder in (root, settings.images, *saved) if folder]
    images = list_files(settings.images, settings.image_pattern, "image", skipped)
    images = [image for image in images if not is_claimed(image.path)] or images
    pairs: dict[Found, Found] = {}
    drawn: dict[Found, Annotation] = {}
    later: dict[Found, tuple[Path, ...]] = {}
    if not root and not settings.image_pattern:
        images = without_masks(images, settings.images)
    elif root:
        masks, files = list[Found](), list[Found]()
        for file in list_files(root, pattern, "mask", skipped, annotation_extensions()):
            (files if is_claimed(file.path) else masks).append(file)
        if files and settings.images.is_dir() and not root.samefile(settings.images):
            masks = _without_pictures(masks, images, files, settings)
        try:
            images, masks, pairs = _pair_pixels(images, masks, root, settings) if masks else (images, [], {})
        except InputError as error:
            # Images beside their annotations are not told from masks, because there are none.
            if isinstance(error, AmbiguousPairError) or not any(_readable(files, settings)):
                raise
            masks = []
        if files and len(pairs) == len(images):
            with suppress(InputError):
                _pair_annotations(images, files, pairs, settings)  # only warns, if it passes one over
        elif files:
            drawn, listed = _pair_annotations(images, files, pairs, settings)
            masks += listed
            if not masks:
                raise unknown_format(files[0].path)
            pairs |= {image: _as_found(annotation) for image, annotation in drawn.items()}
        later = later_channels(images, pairs)
        taken = {path for paths in later.values() for path in paths}
        rest = [image for image in images if image.path not in taken]
        several = [image.path for image in images] != [settings.images]
        _report(rest, masks, pairs, every_mask=several and not settings.image_pattern)
    items = [
        Item(
            name,
            image.path,
            pairs[image].path if root else None,
            later.get(image, ()),
            settings.no_data,
            annotation=drawn.get(image),
        )
        for name, image in zip(result_names(images), images, strict=True)
        if image in pairs or not root
    ]
    return sorted((replace(item, mpp=settings.mpp) for item in items), key=lambda item: item.name)


def _without_pictures(
    masks: list[Found], images: list[Found], files: list[Found], settings: ImageOptions
) -> list[Found]:
    """An export may bring its pictures along: in `images/`, or as copies beside the annotations."""
    originals = {image.relative: image.path for image in images}
    rest = [
        mask
        for mask in masks
        if "images" not in map(str.lower, mask.folders)
        and not (
            mask.relative in originals and filecmp.cmp(mask.path, originals[mask.relative], shallow=False)
        )
    ]
    return rest if len(rest) < len(masks) and any(_readable(files, settings, needed=False)) else masks


def _pair_pixels(
    images: list[Found], masks: list[Found], root: Path, settings: ImageOptions
) -> tuple[list[Found], list[Found], dict[Found, Found]]:
    """The images and the masks, told apart if they lie in one folder, and their pairs."""
    if root.is_file():  # it may lie among a series' slices
        images = [image for image in images if image.path.absolute() != root.absolute()] or images
    elif not settings.images.is_dir():
        masks = [mask for mask in masks if mask.path.absolute() != settings.images.absolute()]
    elif root.samefile(settings.images):
        patterns = bool(settings.image_pattern), bool(getattr(settings, "mask_pattern", None))
        images, masks = separate(images, masks, root, *patterns)
    return images, masks, _pair_by_name(images, masks, settings)


def _pair_by_name(images: list[Found], masks: list[Found], settings: ImageOptions) -> dict[Found, Found]:
    if masks and [image.path for image in images] == [settings.images] and _is_one_file(settings):
        return {images[0]: masks[0]}
    if getattr(settings, "mask_pattern", None) or settings.image_pattern:
        # A pattern may be just a filter: '1*' must not give image 10 the mask 0.
        with suppress(InputError):
            if pairs := pair(*([file.as_named() for file in files] for files in (images, masks))):
                return pairs
    return pair(images, masks)


def _is_one_file(settings: ImageOptions) -> bool:
    return os.path.isfile(getattr(settings, "masks", ""))


def _readable(
    files: list[Found], settings: ImageOptions, *, needed: bool = True
) -> Iterator[tuple[Found, Annotation]]:
    """The files that hold annotations. A bad one fails alone, unless they are `needed` and none is good."""
    class_property, faults, found = getattr(settings, "class_property", None), [], False
    for file in progress_bar(files, desc="reading annotations", unit="file", delay=2):
        annotation = Annotation(file.path, "", class_property)
        try:
            # In a folder, a file of something else is no fault.
            if annotation.file if _is_one_file(settings) else open_annotations(file.path, class_property):
                found = True
                yield file, annotation
        except InputError as error:
            faults.append(error)
    if faults and needed and not found:
        raise faults[0]
    if faults:
        warn(f"annotations left out: {some(faults, 3)}")


def _pair_annotations(
    images: list[Found], files: list[Found], pairs: dict[Found, Found], settings: ImageOptions
) -> tuple[dict[Found, Annotation], list[Found]]:
    """The annotation of each image that is not in `pairs`, and all that were meant for such an image."""
    files = unmatched(files, list(pairs))
    entries: list[Annotation] = []
    single: dict[Found, Annotation] = {}
    placed: list[Annotation] = []
    for file, annotation in _readable(files, settings, needed=not pairs):
        if (listed := annotation.file.entries) is not None:
            entries += [annotation._replace(entry=entry) for entry in listed]
        else:
            single[file] = annotation
            placed += [annotation] * annotation.file.placed
    drawn = match_entries(images, entries)
    named = _pair_by_name([image for image in images if image not in drawn], list(single), settings)
    drawn |= {image: single[file] for image, file in named.items()}
    if named or pairs:
        # A map layer may reach a raster that it was not drawn for.
        used = set(drawn.values())
        placed = [each for each in placed if each not in used and each.file.refers]
    if placed:
        rest = [image for image in images if image not in drawn and image not in pairs]
        drawn |= _pair_by_place(rest, placed, alone=len(rest) == len(images))
    used = set(drawn.values())
    for image, annotation in _pair_scenes(images, list(single.values())).items():
        if annotation not in used:
            drawn.setdefault(image, annotation)
    if placed and not drawn and not pairs:
        raise InputError(
            f"{some([each.path for each in placed], 2)} lies on none of the images, such as "
            f"{images[0].path}; check that they belong together, or name each file as its image"
        )
    if spare := {drawn.pop(image) for image in pairs if image in drawn}:
        warn(
            f"{min(spare).path} is passed over for {counted(len(spare), 'image')} with a mask of pixels; "
            "to use it, remove those masks, or choose with --mask-pattern"
        )
    return drawn, [_as_found(each) for each in (*entries, *single.values()) if each not in spare]


def _pair_by_place(
    images: list[Found], annotations: list[Annotation], *, alone: bool
) -> dict[Found, Annotation]:
    """`alone` if no other image has a mask, so that the cause is raised where none of these opens."""
    files, pairs, faults = {annotation: annotation.file for annotation in annotations}, {}, []
    for image in progress_bar(images, desc="placing annotations", unit="image", delay=2):
        try:
            with open_image(image.path) as source:
                offers = [annotation for annotation, file in files.items() if file.covers(source)]
        except InputError as error:
            faults.append(error)
            continue
        if len(offers) > 1:
            names = some([offer.path for offer in offers])
            raise InputError(f"{image.path} lies under {names}; give one file, or {PATTERNS}")
        if offers:
            pairs[image] = offers[0]
    if faults and len(faults) == len(images) and alone:
        raise faults[0]
    for fault in faults:
        warn(LeftOut(f"left out: {fault}"))
    return pairs


def _pair_scenes(images: list[Found], annotations: list[Annotation]) -> dict[Found, Annotation]:
    """3D Slicer's usual name says nothing of the scan, so such a file goes with the only one beside it."""
    folders: dict[Path, tuple[list[Found], list[Annotation]]] = defaultdict(lambda: ([], []))
    for image in images:
        folders[image.path.absolute().parent][0].append(image)
    for annotation in annotations:
        folders[annotation.path.absolute().parent][1].append(annotation)
    lone = ((scans[0], masks[0]) for scans, masks in folders.values() if len(scans) == len(masks) == 1)
    return {scan: mask for scan, mask in lone if _SCENE.fullmatch(mask.path.name)}


def _as_found(annotation: Annotation) -> Found:
    path = annotation.path
    return Found(path, f"{annotation.entry} in {path.name}" if annotation.entry else str(path), (), "")


def later_channels(images: list[Found], pairs: dict[Found, Found]) -> dict[Found, tuple[Path, ...]]:
    """`a_0001` and on, for each `a_0000` whose mask is that of `a`, if they have no masks of their own."""
    by_path, later = {image.path: image for image in images}, {}
    for first, paths in numbered_cases(by_path).items():
        image, others = by_path.get(first), tuple(path for path in paths if path != first)
        if image is None or image not in pairs or any(by_path[path] in pairs for path in others):
            continue
        if pairs[image].path.name.count("0000") < first.name.count("0000"):
            later[image] = others
    return later


def _where(mask: Found) -> object:
    return mask.relative if is_claimed(mask.path) else mask.path


def _report(images: list[Found], masks: list[Found], pairs: dict[Found, Found], *, every_mask: bool) -> None:
    if not pairs:
        raise InputError(
            f"no image has a mask of its name: the images are {some([file.path for file in images], 2)}, and "
            f"the masks {some([_where(file) for file in masks], 2) or 'missing'}; {PATTERNS}"
        )
    owners: dict[Found, list[Found]] = defaultdict(list)
    for image, mask in pairs.items():
        owners[mask].append(image)
    notes = {
        "images left out for want of a mask": [image for image in images if image not in pairs],
        "masks left out for want of an image": [mask for mask in masks if every_mask and mask not in owners],
    }
    for note, files in notes.items():
        if files:
            warn(LeftOut(f"{note}: {some([file.relative for file in files], 10)}"))
    shared = [group for mask, group in owners.items() if len(group) > 1 and not is_claimed(mask.path)]
    if sharing := [image.relative for group in shared for image in group]:
        warn(f"images that share a mask: {some(sharing, 10)}")
