"""Pairing images with their saved outputs, by the rule for masks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.core.options.data import ImageOptions, MaskOptions
from seg_uncertainty.data.annotations import annotation_extensions, is_claimed
from seg_uncertainty.data.annotations.pairing import pair_annotations, pair_class_files
from seg_uncertainty.data.annotations.yolo import labels_folder
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.items import Item, SavedFile
from seg_uncertainty.data.listing import FoundFile, list_files, relative_name, some, without_extension
from seg_uncertainty.data.matching import AmbiguousPairError, MaskSearch, pair
from seg_uncertainty.data.pairing import find_items, later_channels
from seg_uncertainty.data.saved.arrays import ARRAY_EXTENSIONS

_WORD = r"(?:probs?|proba|probability|probabilities|preds?|predictions?|logits?|softmax|scores?|outputs?)"
_ENDING = re.compile(rf"(?:[_\-. ]+{_WORD})+$", re.I)
_START = re.compile(rf"^{_WORD}(?:[_\-. ]+|(?=\d))", re.I)


def paired_items(options: ImageOptions, roots: Sequence[Path], what: str) -> list[Item]:
    """The images that have a file in any of the `roots`, which hold `what`: a "probability" or a "label"."""
    items = find_items(options)
    images = {path: _found(path, options.images) for item in items for path in item.files}
    firsts = {images[item.image]: item for item in items}
    pairs = [_saved_files(firsts, root, what, options) for root in roots]
    any_file = {image: file.path for each in pairs for image, file in each.items()}
    later = later_channels(list(images.values()), any_file)
    used = set(any_file.values()) | {path for paths in later.values() for path in paths}
    lacking = [image.relative for image in firsts if image not in any_file and image.path not in used]
    if lacking:
        warn(LeftOut(f"images left out for want of a file in {some(roots)}: {some(lacking, 10)}"))
    # A file for a whole case shows that its numbered images are channels, as a mask would.
    cases = [
        replace(item, mask=any_file[image], channel_files=later.get(image, item.channel_files))
        for image, item in firsts.items()
        if image in any_file
    ]

    def saved(image: FoundFile) -> tuple[SavedFile, ...]:
        fault = f"has no file for {image.path}; add it, or leave out that image"
        folders = zip(roots, pairs, strict=True)
        return tuple(each.get(image) or SavedFile(root, fault=f"{root} {fault}") for root, each in folders)

    return [
        replace(case, mask=firsts[images[case.image]].mask, saved=saved(images[case.image]))
        for case in join_channels(cases, None)
    ]


def _found(path: Path, root: Path) -> FoundFile:
    return FoundFile(path, relative_name(path, root), (), "").as_named()


def _saved_files(
    items: dict[FoundFile, Item], root: Path, what: str, options: ImageOptions
) -> dict[FoundFile, SavedFile]:
    """Labels may also be a file for each class, or annotations."""
    root = labels_folder(root) if what == "label" else root
    position = options.group(MaskOptions).mask_position
    search = MaskSearch(options.images, root, position=position, predicted=True)
    files = _files(root, what, options, list(items.values()))
    drawings = [file for file in files if what == "label" and is_claimed(file.path)]
    arrays = sorted(set(files) - set(drawings), key=lambda file: file.relative)
    pairs = _pair_by_name(items, arrays, search)
    saved = {image: SavedFile(file.path) for image, file in pairs.items()}
    if what == "label" and len(pairs) < len(items):
        used = set(pairs.values())
        rest = [image for image in items if image not in pairs]
        drawn = pair_class_files(rest, [file for file in arrays if file not in used], search)
        drawn |= pair_annotations(list(items), list(map(_as_mask, drawings)), {*pairs, *drawn}, search)[0]
        saved |= {image: SavedFile(each.path, annotation=each) for image, each in drawn.items()}
    if not saved:
        raise InputError(
            f"no image has a file of its name in {root}: the images are "
            f"{some([image.relative for image in items], 2)}, and the files "
            f"{some([file.relative for file in files], 2) or 'missing'}; name each file as its image"
        )
    return saved


def _files(root: Path, what: str, options: ImageOptions, items: Sequence[Item]) -> list[FoundFile]:
    """Those under `root` that may be outputs. Images and masks may lie among them."""
    skipped = [options.images, options.masks] if isinstance(options, MaskOptions) else [options.images]
    files = list_files(
        root, None, what, skipped, ARRAY_EXTENSIONS if what == "probability" else annotation_extensions()
    )
    taken = {
        path.absolute()
        for item in items
        for path in item.files
        if _core(path) == without_extension(path.name)
    }
    taken |= {item.mask.absolute() for item in items if item.mask and what == "probability"}
    files = [file for file in files if file.path.absolute() not in taken]
    # nnU-Net writes labels beside its arrays, and they must not stand in for an array that is missing.
    arrays = {(file.folders, _core(file.path)) for file in files if _is_array(file)}
    beside = {_suffix(file) for file in files if (file.folders, _core(file.path)) in arrays}
    return [file for file in files if _is_array(file) or _suffix(file) not in beside]


def _pair_by_name(
    items: dict[FoundFile, Item], files: list[FoundFile], search: MaskSearch
) -> dict[FoundFile, FoundFile]:
    if files and search.is_one_file and search.is_one_image(list(items)):
        return dict.fromkeys(items, files[0])
    own = {file.path.absolute() for file in files}
    images = [image for image in items if image.path.absolute() not in own]
    named: dict[str, list[FoundFile]] = {}
    for file in files:
        named.setdefault(without_extension(file.relative), []).append(file)
    # The name of an image's results comes first: it tells a.jpg from a.png.
    namesakes = {image: named.get(items[image].name, []) for image in images}
    pairs = {image: same[0] for image, same in namesakes.items() if len(same) == 1}
    used = set(pairs.values())
    try:
        rest = [_as_mask(file) for file in files if file not in used]
        pairs |= pair([image for image in images if image not in pairs], rest)
    except AmbiguousPairError as error:
        raise InputError(
            f"cannot tell which of {some(error.files)} belong together; keep one file for each image in "
            f"{search.root}, under the image's name"
        ) from error
    return pairs


def _as_mask(file: FoundFile) -> FoundFile:
    """`a_probs`, `pred_a` and `probs/a` pair as `a_mask`, `mask_a` and `mask/a` would."""
    stem = _ENDING.sub("_mask", file.stem) if _ENDING.search(file.stem) else _START.sub("mask_", file.stem)
    folders = tuple("mask" if re.fullmatch(_WORD, name, re.I) else name for name in file.folders)
    return replace(file, folders=folders, stem=stem)


def _core(path: Path) -> str:
    return _ENDING.sub("", without_extension(path.name))


def _suffix(file: FoundFile) -> str:
    return file.relative.removeprefix(without_extension(file.relative)).lower()


def _is_array(file: FoundFile) -> bool:
    return _suffix(file) in ARRAY_EXTENSIONS
