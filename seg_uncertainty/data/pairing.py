"""Finding the images that the options name, and for each its mask or its annotations."""

import filecmp
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.core.options.sources import SourceOptions
from seg_uncertainty.data.annotations import Annotation, annotation_extensions, is_claimed, unknown_format
from seg_uncertainty.data.annotations.pairing import pair_annotations, pair_class_files, readable
from seg_uncertainty.data.annotations.yolo import labels_folder
from seg_uncertainty.data.channel_files import numbered_cases
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.listing import FoundFile, list_files, list_images, result_names, some
from seg_uncertainty.data.matching import PATTERNS, AmbiguousPairError, MaskSearch, separate, without_masks


@dataclass
class _Pairing:
    """The images, the mask of pixels or the annotation of each that has one, and the masks that are left."""

    images: list[FoundFile]
    pixels: dict[FoundFile, FoundFile] = field(default_factory=dict)
    drawn: dict[FoundFile, Annotation] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)

    @property
    def masks(self) -> dict[FoundFile, Path]:
        return {image: mask.path for pairs in (self.pixels, self.drawn) for image, mask in pairs.items()}


def find_items(options: ImageOptions) -> list[Item]:
    """The images, sorted by name; with masks, those that have one. `join_channels` comes next."""
    search = _mask_search(options)
    source = options.group(SourceOptions)
    folders = (search and search.root, options.images, *source.probabilities, source.labels)
    skipped = [folder for folder in folders if folder]
    images = list_images(options.images, options.image_pattern, skipped, options.every)
    images = [image for image in images if not is_claimed(image.path)] or images
    if search:
        pairing = _pair(images, search, skipped)
    else:
        pairing = _Pairing(images if options.image_pattern else without_masks(images, options.images))
    masks = pairing.masks
    later = later_channels(pairing.images, masks)
    if search:
        _report(pairing, {path for paths in later.values() for path in paths}, search)
    items = [
        Item(
            name,
            image.path,
            masks.get(image),
            later.get(image, ()),
            options.no_data,
            options.mpp,
            annotation=pairing.drawn.get(image),
            stored_values=options.stored_values,
            keep_fill_values=options.keep_fill_values,
            keep_glass=options.keep_glass,
            numbered=options.channel_files,
        )
        for name, image in zip(result_names(pairing.images), pairing.images, strict=True)
        if image in masks or not search
    ]
    return sorted(items, key=lambda item: item.name)


def _mask_search(options: ImageOptions) -> MaskSearch | None:
    """None for a command that is given no masks."""
    if not isinstance(options, MaskOptions):
        return None
    return MaskSearch(
        options.images,
        labels_folder(options.masks),
        options.image_pattern,
        options.mask_pattern,
        options.class_property,
        options.mask_position,
        empty_frames=options.empty_frames,
    )


def _pair(images: list[FoundFile], search: MaskSearch, skipped: list[Path]) -> _Pairing:
    """Masks of pixels come first, then folders with a file for each class, and then annotations."""
    masks, files = list[FoundFile](), list[FoundFile]()
    for file in list_files(search.root, search.pattern, "mask", skipped, annotation_extensions()):
        (files if is_claimed(file.path) else masks).append(file)
    if files and search.images.is_dir() and not search.root.samefile(search.images):
        masks = _without_pictures(masks, images, files, search)
    try:
        images, masks = _told_apart(images, masks, search)
    except InputError:
        # Images beside their annotations are not told from masks, because there are none.
        if not any(readable(files, search)):
            raise
        masks = []
    pixels = search.pair_by_name(images, masks)
    used = set(pixels.values())
    masks = [mask for mask in masks if mask not in used]
    drawn = pair_class_files([image for image in images if image not in pixels], masks, search)
    taken = {path for annotation in drawn.values() for path in annotation.paths}
    unused = [mask.relative for mask in masks if mask.path not in taken]
    masked = {*pixels, *drawn}
    if files and len(masked) == len(images):
        try:
            pair_annotations(images, files, masked, search)
        except AmbiguousPairError:
            raise  # a corrected export must not be passed over for an old mask
        except InputError:
            pass  # none of them is needed
    elif files:
        shapes, left = pair_annotations(images, files, masked, search)
        if not (masked or unused or shapes or left):
            raise unknown_format(files[0].path)
        drawn |= shapes
        unused += [f"{each.entry} in {each.path.name}" if each.entry else str(each.path) for each in left]
    return _Pairing(images, pixels, drawn, unused)


def _without_pictures(
    masks: list[FoundFile], images: list[FoundFile], files: list[FoundFile], search: MaskSearch
) -> list[FoundFile]:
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
    return rest if len(rest) < len(masks) and any(readable(files, search, needed=False)) else masks


def _told_apart(
    images: list[FoundFile], masks: list[FoundFile], search: MaskSearch
) -> tuple[list[FoundFile], list[FoundFile]]:
    """The images and the masks, which may lie in one folder."""
    if not masks:
        return images, masks
    if search.is_one_file:  # it may lie among a series' slices
        return [image for image in images if image.path.absolute() != search.root.absolute()] or images, masks
    if not search.images.is_dir():
        return images, [mask for mask in masks if mask.path.absolute() != search.images.absolute()]
    if search.root.samefile(search.images):
        return separate(images, masks, search.root, bool(search.image_pattern), bool(search.pattern))
    return images, masks


def later_channels(
    images: list[FoundFile], masks: dict[FoundFile, Path]
) -> dict[FoundFile, tuple[Path, ...]]:
    """`a_0001` and on, for each `a_0000` whose mask is that of `a`, if they have no masks of their own."""
    by_path, later = {image.path: image for image in images}, {}
    for first, paths in numbered_cases(by_path).items():
        image = by_path.get(first)
        others = tuple(path for path in paths if path != first)
        if image is None or image not in masks or any(by_path[path] in masks for path in others):
            continue
        if masks[image].name.count("0000") < first.name.count("0000"):
            later[image] = others
    return later


def _report(pairing: _Pairing, channels: set[Path], search: MaskSearch) -> None:
    """`channels` are the files that have joined another as its later channels."""
    masks = pairing.masks
    images = [image for image in pairing.images if image.path not in channels]
    if not masks:
        raise InputError(
            f"no image has a mask of its name: the images are {some([file.path for file in images], 2)}, and "
            f"the masks {some(pairing.unused, 2) or 'missing'}; {PATTERNS}"
        )
    lacking = [image.relative for image in images if image not in masks]
    if lacking:
        warn(LeftOut(f"images left out for want of a mask: {some(lacking, 10)}"))
    if pairing.unused and not (search.is_one_image(pairing.images) or search.image_pattern):
        warn(LeftOut(f"masks left out for want of an image: {some(pairing.unused, 10)}"))
    owners: dict[FoundFile, list[str]] = defaultdict(list)
    for image, mask in pairing.pixels.items():
        owners[mask].append(image.relative)
    sharing = [name for names in owners.values() if len(names) > 1 for name in names]
    if sharing:
        warn(f"images that share a mask: {some(sharing, 10)}")
