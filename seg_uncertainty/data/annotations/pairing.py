"""Finding each image's annotation: by the entries of a file, by its name, or by where it lies."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError, LeftOut, warn
from seg_uncertainty.data.annotations import Annotation, open_annotations
from seg_uncertainty.data.annotations.entries import match_entries
from seg_uncertainty.data.annotations.map_layer import LayerIndex, MapLayer
from seg_uncertainty.data.annotations.yolo import Yolo
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.listing import FoundFile, some
from seg_uncertainty.data.matching import PATTERNS, AmbiguousPairError, MaskSearch, class_folders, unmatched

_SCENE = re.compile(r"segmentation.*\.(nrrd|nhdr)", re.IGNORECASE)


def readable(
    files: list[FoundFile], search: MaskSearch, *, needed: bool = True
) -> Iterator[tuple[FoundFile, Annotation]]:
    """The files that hold annotations. A bad one fails alone, unless they are `needed` and none is good."""
    faults, found = [], False
    for file in progress_bar(files, desc="reading annotations", unit="file", delay=2):
        annotation = Annotation(file.path, "", search.class_property)
        try:
            # In a folder, a file of something else is no fault.
            opened = (
                annotation.file if search.is_one_file else open_annotations(file.path, search.class_property)
            )
        except InputError as error:
            faults.append(error)
            continue
        if opened:
            found = True
            yield file, annotation
    if faults and needed and not found:
        raise faults[0]
    if faults:
        warn(LeftOut(f"annotations left out: {some(faults, 3)}"))


def pair_class_files(
    images: list[FoundFile], masks: list[FoundFile], search: MaskSearch
) -> dict[FoundFile, Annotation]:
    pairs = {}
    for image, files in class_folders(images, masks, search).items():
        first, *others = (file.path for file in files)
        pairs[image] = Annotation(first, others=tuple(others), form="class files", position=search.position)
    return pairs


def pair_annotations(
    images: list[FoundFile], files: list[FoundFile], masked: set[FoundFile], search: MaskSearch
) -> tuple[dict[FoundFile, Annotation], list[Annotation]]:
    """The annotation of each image that is not `masked` already, and those that are left without an image."""
    others = unmatched(files, list(masked))
    if not search.predicted:
        _refuse_namesakes(sorted({*files} - {*others}, key=lambda file: file.relative), search)
    entries: list[Annotation] = []
    single: dict[FoundFile, Annotation] = {}
    for file, annotation in readable(others, search, needed=not masked):
        listed = annotation.file.entries
        if listed is None:
            single[file] = annotation
        else:
            entries += [annotation._replace(entry=entry) for entry in listed]
    drawn = match_entries(images, entries)
    named = _pair_by_name([image for image in images if image not in drawn], single, search)
    drawn |= named

    placed = [annotation for annotation in single.values() if annotation.file.placed]
    if named or masked:
        # A map layer may reach a raster that it was not drawn for.
        used = set(named.values())
        placed = [each for each in placed if each not in used and each.file.refers]
    if placed:
        rest = [
            image
            for image in images
            if image not in masked and (image not in drawn or drawn[image].file.refers)
        ]
        drawn |= _pair_by_place(rest, placed, drawn, alone=not (drawn or masked))
    used = set(drawn.values())
    for image, annotation in _pair_scenes(images, list(single.values())).items():
        if annotation not in used:
            drawn.setdefault(image, annotation)
    if placed and not drawn and not masked:
        raise InputError(
            f"{some([each.path for each in placed], 2)} lies on none of the images, such as "
            f"{images[0].path}; check that they belong together, or name each file as its image"
        )

    taken = {(path, each.entry) for each in drawn.values() for path in (each.path, *each.others)}
    unused = [each for each in (*entries, *single.values()) if (each.path, each.entry) not in taken]
    twice = [image for image in images if image in masked and image in drawn]
    if twice and not search.predicted:
        raise AmbiguousPairError(
            f"{drawn[twice[0]].path} is for {twice[0].path}, which also has a mask of pixels; choose with "
            f"--mask-pattern, such as '*{drawn[twice[0]].path.suffix}', or remove one of them",
            *twice,
        )
    drawn = {image: annotation for image, annotation in drawn.items() if image not in masked}
    rest = [image for image in images if image not in drawn and image not in masked]
    drawn = _without_unfinished(drawn, search.empty_frames)
    return drawn | _without_objects(rest, files, named.values(), search), unused


def _refuse_namesakes(files: list[FoundFile], search: MaskSearch) -> None:
    """These files are named after images that have masks of pixels. Either may be the correction."""
    for file, _ in readable(files, search, needed=False):
        raise AmbiguousPairError(
            f"{file.path} is for an image that also has a mask of pixels; choose with --mask-pattern, such "
            f"as '*{file.path.suffix}' for the annotations, or remove one of them",
            file,
        )


def _pair_by_name(
    images: list[FoundFile], files: dict[FoundFile, Annotation], search: MaskSearch
) -> dict[FoundFile, Annotation]:
    try:
        pairs = search.pair_by_name(images, list(files))
    except AmbiguousPairError:
        # Such as a_liver.dcm and a_kidney.dcm, which also say inside whose they are.
        others = [file for file, annotation in files.items() if not annotation.file.refers]
        if len(others) == len(files):
            raise
        pairs = search.pair_by_name(images, others)
    return {image: files[file] for image, file in pairs.items()}


def _pair_by_place(
    images: list[FoundFile],
    annotations: Sequence[Annotation],
    named: dict[FoundFile, Annotation],
    *,
    alone: bool,
) -> dict[FoundFile, Annotation]:
    """Files that refer to one series are joined, also with one that is `named` as it.

    `alone` if no other image has a mask, so that the cause is raised where none of these opens.
    """
    places = _PlacedAnnotations(annotations)
    pairs = {}
    faults = []
    for image in progress_bar(images, desc="placing annotations", unit="image", delay=2):
        try:
            with open_image(image.path) as source:
                offers = places.covering(source)
        except InputError as error:
            if image not in named:
                faults.append(error)
            continue
        if image in named:
            offers.insert(0, named[image])
        if len(offers) > 1 and not all(offer.file.refers for offer in offers):
            names = some([offer.path for offer in offers])
            raise InputError(f"{image.path} lies under {names}; give one file, or {PATTERNS}")
        if offers:
            pairs[image] = offers[0]._replace(others=tuple(offer.path for offer in offers[1:]))
    if faults and len(faults) == len(images) and alone:
        raise faults[0]
    for fault in faults:
        warn(LeftOut(f"left out: {fault}"))
    return pairs


def _pair_scenes(images: list[FoundFile], annotations: list[Annotation]) -> dict[FoundFile, Annotation]:
    """3D Slicer's usual name says nothing of the scan, so such a file goes with the only one beside it."""
    folders: dict[Path, tuple[list[FoundFile], list[Annotation]]] = defaultdict(lambda: ([], []))
    for image in images:
        folders[image.path.absolute().parent][0].append(image)
    for annotation in annotations:
        folders[annotation.path.absolute().parent][1].append(annotation)
    lone = ((scans[0], masks[0]) for scans, masks in folders.values() if len(scans) == len(masks) == 1)
    return {scan: mask for scan, mask in lone if _SCENE.fullmatch(mask.path.name)}


def _without_objects(
    images: list[FoundFile], files: list[FoundFile], paired: Iterable[Annotation], search: MaskSearch
) -> dict[FoundFile, Annotation]:
    """YOLO writes no file for an image without objects.

    Among masks, the lack of one means that only where YOLO would look for it: in `labels` beside `images`.
    """
    texts = [each for each in paired if Yolo.claims(each.path)]
    if not texts or search.pattern:
        return {}
    folders = {each.path.parent.resolve() for each in texts}
    used = {each.path for each in texts}
    unread = search.pair_by_name(
        images, [file for file in files if Yolo.claims(file.path) and file.path not in used]
    )
    return {
        image: Annotation(texts[0].file.sidecars[0], image.relative, form="no objects")
        for image in images
        if image not in unread and (search.predicted or _yolo_folder(image.path) in folders)
    }


def _yolo_folder(image: Path) -> Path | None:
    above, found, below = f"{image.absolute().parent.as_posix()}/".rpartition("/images/")
    return Path(f"{above}/labels/{below}").resolve() if found else None


class _PlacedAnnotations:
    """Annotations that can tell which images they cover."""

    def __init__(self, annotations: Sequence[Annotation]) -> None:
        files = [(annotation, annotation.file) for annotation in annotations]
        self._layers = [(annotation, file) for annotation, file in files if isinstance(file, MapLayer)]
        self._others = [(annotation, file) for annotation, file in files if not isinstance(file, MapLayer)]
        self._index = LayerIndex([layer for _, layer in self._layers])

    def covering(self, image: ImageSource) -> list[Annotation]:
        near = [self._layers[index] for index in self._index.near(image)]
        return [annotation for annotation, file in (*near, *self._others) if file.covers(image)]


def _without_unfinished(
    pairs: Mapping[FoundFile, Annotation], empty_frames: str | None
) -> dict[FoundFile, Annotation]:
    """Without the frames that nobody may have opened, unless --empty-frames says that they are background."""
    empty = [
        image for image, annotation in pairs.items() if annotation.entry in annotation.file.maybe_unfinished
    ]
    if not empty or empty_frames == "background":
        return dict(pairs)
    if empty_frames is None:
        raise InputError(
            f"{pairs[empty[0]].path} has no shape or tag on {some([image.relative for image in empty], 3)}, "
            "and does not show whether anybody has looked at them; add --empty-frames background if they "
            "hold nothing, or --empty-frames skip if they are not annotated yet"
        )
    skipped = set(empty)
    return {image: annotation for image, annotation in pairs.items() if image not in skipped}
