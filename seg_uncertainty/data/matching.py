"""What the names of files say: which are masks, and of which image. docs/data.md states the rule."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mode

from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.data.formats.placing import MaskPosition
from seg_uncertainty.data.listing import FoundFile, some

_MASK_WORD = re.compile(
    r"mask(?!ed)|label|annot|truth|manual|segmentation|(?<![a-z])(gt|(segs?|anns?|lbl)(?![a-z]))", re.I
)
# Without --masks more is needed to take a file for one: `unlabelled/` and `label_images/` hold images.
_ONLY_MASKS = re.compile(
    r"mask(?!ed)|label(?!l?ed)|annot(?!ated)|truth|(?<![a-z])(gt|seg|lbl|manual\d)", re.I
)
_MASK_FOLDER = re.compile(r"(mask|label|annotation|segmentation|seg|gt|prediction)s?", re.I)
_IMAGE_WORD = re.compile(r"image|img|photo|volume|(?<![a-z])(raw|rgb)(?![a-z])", re.I)
# A trailing word starts with a letter, or is nnU-Net's first channel. Numbers tell images apart.
_LAST_WORD = re.compile(r"[_\-. ]+(?:[^\W\d_][^\W_]*|0000)$")
_FIRST_WORD = re.compile(r"[A-Za-z]+(?:[_\-. ]+|(?=\d))")
_MAX_SUFFIX_WORDS = 3
PATTERNS = "say which is which with --image-pattern and --mask-pattern"

Place = Callable[[FoundFile], tuple[str, ...]]
Rank = tuple[int, bool, bool]
# Images by their place, a core of their name, and whether an affix was cut off for it.
Index = dict[tuple[tuple[str, ...], str, bool], list[FoundFile]]


class AmbiguousPairError(InputError):
    """The names of these `files` pair in more than one way."""

    def __init__(self, message: str, *files: FoundFile) -> None:
        super().__init__(message)
        self.files = [file.path for file in files]


@dataclass(frozen=True)
class MaskSearch:
    """Where the `images` and their masks lie. Masks that are a model's labels are `predicted`."""

    images: Path
    root: Path
    image_pattern: str | None = None
    pattern: str | None = None
    class_property: str | None = None
    position: MaskPosition = "auto"
    predicted: bool = False
    empty_frames: str | None = None

    def is_one_image(self, images: list[FoundFile]) -> bool:
        return [image.path for image in images] == [self.images]

    @property
    def is_one_file(self) -> bool:
        return os.path.isfile(self.root)

    def pair_by_name(self, images: list[FoundFile], masks: list[FoundFile]) -> dict[FoundFile, FoundFile]:
        if masks and self.is_one_image(images) and self.is_one_file:
            return {images[0]: masks[0]}
        if self.pattern or self.image_pattern:
            # A pattern may be just a filter: '1*' must not give image 10 the mask 0.
            with suppress(InputError):
                pairs = pair([image.as_named() for image in images], [mask.as_named() for mask in masks])
                if pairs:
                    return pairs
        return pair(images, masks)


def pair(images: list[FoundFile], masks: list[FoundFile]) -> dict[FoundFile, FoundFile]:
    """First within the same subfolder, then within like ones, and by name alone if one side has none."""
    pairs = _match(images, masks, lambda file: file.folders)
    used = set(pairs.values())
    rest = [image for image in images if image not in pairs], [mask for mask in masks if mask not in used]
    pairs |= _match(*rest, _place)
    flat = not (any(map(_place, images)) and any(map(_place, masks)))
    return _match(images, masks, lambda file: ()) if flat and not pairs else pairs


def class_folders(
    images: list[FoundFile], masks: list[FoundFile], search: MaskSearch
) -> dict[FoundFile, list[FoundFile]]:
    """The masks of each image that has a folder with a file for each class.

    The folder is named as the image, or as a folder that holds no other image.
    """
    by_folder: dict[tuple[str, ...], list[FoundFile]] = defaultdict(list)
    for mask in masks:
        by_folder[mask.as_named().folders].append(mask)
    by_folder = {folder: _of_usual_format(files) for folder, files in by_folder.items()}
    by_folder = {folder: files for folder, files in by_folder.items() if _are_class_names(files)}
    if search.is_one_image(images) and list(by_folder) == [()] and not search.is_one_file:
        return {images[0]: by_folder[()]}
    folders: dict[FoundFile, list[FoundFile]] = {}
    for names, files in by_folder.items():
        own = names[:-1] if len(names) > 1 and _MASK_FOLDER.fullmatch(names[-1]) else names
        if own:
            folders[FoundFile(files[0].path.parent, "/".join(names), own[:-1], own[-1])] = files
    named = [image.as_named() for image in images]
    pairs = pair(named, list(folders))
    neighbours = Counter(image.folders for image in named)
    alone = [
        replace(image, folders=image.folders[:-1], stem=image.folders[-1])
        for image in named
        if image.folders and neighbours[image.folders] == 1 and image not in pairs
    ]
    used = set(pairs.values())
    pairs |= pair(alone, [folder for folder in folders if folder not in used])
    return {image: folders[folder] for image, folder in pairs.items()}


def _of_usual_format(files: list[FoundFile]) -> list[FoundFile]:
    """Without a preview or the like."""
    usual = mode(file.path.suffix.lower() for file in files)
    return [file for file in files if file.path.suffix.lower() == usual]


def _are_class_names(files: list[FoundFile]) -> bool:
    """Slices, instances and the masks of other images are numbered."""
    stems = [file.as_named().stem for file in files]
    words = {re.sub(r"[\d\W_]", "", stem).casefold() for stem in stems}
    if "" in words or any(re.search(r"\d{3}", stem) or _MASK_FOLDER.fullmatch(stem) for stem in stems):
        return False
    return len(stems) == 1 or len(words) > 1 or words == {"class"}


def unmatched(masks: list[FoundFile], images: list[FoundFile]) -> list[FoundFile]:
    """The masks that are named after none of these images."""
    index = _index(images, _place)
    return [mask for mask in masks if not _best_match(mask, _place(mask), index)]


def separate(
    images: list[FoundFile], masks: list[FoundFile], root: Path, image_pattern: bool, mask_pattern: bool
) -> tuple[list[FoundFile], list[FoundFile]]:
    """Tell the images from the masks in one folder. Of two patterns that match a file, the masks' wins."""
    if mask_pattern:
        taken = {mask.relative for mask in masks}
    elif image_pattern:
        taken = {mask.relative for mask in masks} - {image.relative for image in images}
    else:
        photos = {(file.folders, file.stem) for file in images if _is_jpeg(file)}
        taken = {
            file.relative
            for file in masks
            if any(map(_MASK_WORD.search, file.folders))
            or any(affix == "_L" or _MASK_WORD.search(affix) for _, affix in _readings(file.stem))
            or ((file.folders, file.stem) in photos and not _is_jpeg(file))
        }
    images = [image for image in images if image.relative not in taken]
    if not (images and taken):
        raise InputError(f"cannot tell the images from the masks in {root}; {PATTERNS}")
    return images, [mask for mask in masks if mask.relative in taken]


def without_masks(files: list[FoundFile], root: Path) -> list[FoundFile]:
    """Leave out the files that are named as the mask of another."""

    def says_mask(name: str) -> bool:
        return bool(_ONLY_MASKS.search(name) and _MASK_WORD.search(name) and not _IMAGE_WORD.search(name))

    # A mask's image lies somewhere under the folder that holds its `masks/`.
    named: dict[int, list[FoundFile]] = defaultdict(list)
    images, masks = [], set[FoundFile]()
    for file in files:
        if depths := [depth for depth, name in enumerate(file.folders) if says_mask(name)]:
            named[depths[0]].append(file)
        elif any(says_mask(affix) for _, affix in _readings(file.stem)):
            named[len(file.folders)].append(file)
        else:
            images.append(file)
    for depth, suspects in named.items():
        index = _index(images, partial(_top_folders, depth))
        masks.update(file for file in suspects if _best_match(file, file.folders[:depth], index))
    if not masks:
        return files
    names = some([file.relative for file in files if file in masks], 3)
    warn(f"left out of {root} as the masks of its images: {names}; add --image-pattern '*' to take them too")
    return [file for file in files if file not in masks]


def _match(images: list[FoundFile], masks: list[FoundFile], place: Place) -> dict[FoundFile, FoundFile]:
    """Each mask goes to the image whose name is closest, and each image takes its closest mask."""
    index = _index(images, place)
    matches = [(*match, mask) for mask in masks if (match := _best_match(mask, place(mask), index))]
    ranks: dict[FoundFile, Rank] = {}
    offers: dict[FoundFile, list[FoundFile]] = defaultdict(list)
    for rank, wanted, mask in sorted(matches, key=lambda match: match[0], reverse=True):
        owners = [image for image in wanted if ranks.setdefault(image, rank) == rank]
        owners = [image for image in owners if mask.stem in (image.stem, image.path.name)] or owners
        if len({(image.folders, image.stem) for image in owners}) > 1:
            names = some([image.relative for image in owners])
            raise AmbiguousPairError(f"{mask.path} could be the mask of {names}; {PATTERNS}", mask, *owners)
        for image in owners:
            offers[image].append(mask)
    return {image: _choose(image, rivals) for image, rivals in offers.items()}


def _index(images: list[FoundFile], place: Place) -> Index:
    index: Index = defaultdict(list)
    for image in images:
        for core, affix in _readings(image.stem):
            index[place(image), _fold(core), bool(affix)].append(image)
        # What we write for a.jpg, where there is also an a.png, is named after all of it: a.jpg.geojson.
        index[place(image), _fold(image.path.name), True].append(image)
    return index


def _best_match(mask: FoundFile, place: tuple[str, ...], index: Index) -> tuple[Rank, list[FoundFile]] | None:
    """The images that share the longest core with a mask, and how close they are."""
    for core, affix in _readings(mask.stem):
        # cat_left and cat_mask are a pair. cat_left and cat_right are not, nor is cat_right_mask.
        named = not affix or _MASK_WORD.search(re.split(r"[_\-. ]+", affix.lstrip("_-. "))[0])
        for image_affix in (False, True) if named else (False,):
            if images := index.get((place, _fold(core), image_affix)):
                return (len(core), not image_affix, not affix), images
    return None


def _choose(image: FoundFile, rivals: list[FoundFile]) -> FoundFile:
    # Where a.png and a.tif are both images, each has the mask of its own name.
    rivals = [mask for mask in rivals if mask.path.name == image.path.name] or rivals
    if len(rivals) > 1:
        raise AmbiguousPairError(
            f"{image.path} has {len(rivals)} possible masks: {some([mask.relative for mask in rivals])}; "
            f"choose with --mask-pattern, such as '*{_ending(image, rivals[-1])}'",
            image,
            *rivals,
        )
    return rivals[0]


def _readings(stem: str) -> Iterator[tuple[str, str]]:
    """The ways to read a name as a core and an affix that may only say what the file is."""
    core = stem
    yield core, ""
    for _ in range(_MAX_SUFFIX_WORDS):
        if not (word := _LAST_WORD.search(core, 1)):
            break
        core = core[: word.start()]
        yield core, stem[len(core) :]
    if (word := _FIRST_WORD.match(stem)) and (_MASK_WORD.search(word[0]) or _IMAGE_WORD.search(word[0])):
        yield stem[word.end() :], word[0]


def _place(file: FoundFile) -> tuple[str, ...]:
    return tuple(
        _fold(name) for name in file.folders if not (_MASK_WORD.search(name) or _IMAGE_WORD.search(name))
    )


def _top_folders(depth: int, file: FoundFile) -> tuple[str, ...]:
    return file.folders[:depth]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_jpeg(file: FoundFile) -> bool:
    return file.path.suffix.lower() in (".jpg", ".jpeg", ".jfif")


def _ending(image: FoundFile, mask: FoundFile) -> str:
    shared = [core for core, _ in _readings(image.stem) if mask.path.name.startswith(core)]
    return mask.path.name.removeprefix(shared[0]) if shared else mask.path.suffix
