"""The pictures that a second opinion learns from: choosing a varied few, encoding them, and fitting on them.

Nothing here knows who the teacher is. A `Teacher` may read a mask, run the network, or do anything else that
names a class. Its labels have a row for each problem, so that overlapping classes share one set of features.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.hardware import PRECISIONS
from seg_uncertainty.core.windows import Window, evenly_spaced
from seg_uncertainty.second_opinion.encoder import Encoder, EncoderTile, PatchScale, batches_of
from seg_uncertainty.second_opinion.features import Encode, digest_of
from seg_uncertainty.second_opinion.opinion import SecondOpinion, novelty
from seg_uncertainty.second_opinion.probe import CELLS, fit_probe
from seg_uncertainty.second_opinion.products import linear

FOLDS = 4
# Of a larger set, so many images and tiles are looked at, evenly spaced.
_MAX_IMAGES, _MAX_TILES = 1000, 4000
# The features that are held while fitting, as patches and as values.
_MAX_PATCHES, _MAX_VALUES = 2**17, 2**26
# The bank keeps so many patches, of so many candidates, and chooses the far ones in so many rounds.
_BANK_SIZE, _BANK_CANDIDATES, _BANK_ROUNDS = 2**13, 2**15, 8
# The share of the references' patches whose novelty is ordinary.
_ORDINARY = 0.995

T = TypeVar("T")


class LabelledImage(Protocol):
    """An open image, and its mask if it has one."""

    shape: tuple[int, ...]

    def picture(self, window: Window) -> Tensor: ...

    def target(self, window: Window, classes: int) -> Tensor | None: ...


# Opens the images with these numbers in turn, and leaves out those that fail.
OpenEach = Callable[[Sequence[int]], Iterable[tuple[int, LabelledImage]]]


class TileOfImage(NamedTuple):
    """A tile of the image with this number. `depth` is the slice of a volume, and empty for a picture."""

    image: int
    tile: EncoderTile
    depth: Window

    @property
    def window(self) -> Window:
        return (*self.tile.seen, *self.depth)

    @property
    def cells(self) -> tuple[int, ...]:
        """The shape of the grid on which a probe learns and answers."""
        return tuple(CELLS * count for count in self.tile.patches)

    def picture(self, image: LabelledImage) -> Tensor:
        """`(1, 3, H, W)`."""
        picture = image.picture(self.window)
        return picture[..., 0] if self.depth else picture

    def mask(self, image: LabelledImage, classes: int) -> Tensor | None:
        """For each problem, the mask's label in each cell."""
        labels = image.target(self.window, classes)
        if labels is None:
            return None
        labels = labels[..., 0] if self.depth else labels
        return F.interpolate(labels[None].float(), self.cells, mode="nearest-exact")[0].short()


class Lesson(NamedTuple):
    """What a teacher says of each cell of a tile, as `(problems, *cells)`."""

    labels: Tensor  # int16, VOID where it says nothing
    confidence: Tensor  # float16, from 0 to 1


# Gives a lesson for each of these tiles of the image with this number, or none at all if it cannot.
Teacher = Callable[[int, Sequence[TileOfImage]], Iterable[Lesson]]


def _lessons_of_mask(image: LabelledImage, tiles: Sequence[TileOfImage], classes: int) -> Iterator[Lesson]:
    for tile in tiles:
        labels = tile.mask(image, classes)
        assert labels is not None
        yield Lesson(labels, torch.ones((), dtype=torch.float16).expand_as(labels))


class _Taught(NamedTuple):
    place: TileOfImage
    picture: Tensor
    lesson: Lesson


class Example(NamedTuple):
    """One encoded tile to learn from, and its lesson."""

    features: Tensor  # (h, w, F), float16
    labels: Tensor
    confidence: Tensor
    fold: int
    picture: int  # its `picture_id`
    contrast: float  # the picture's standard deviation


def picture_id(picture: Tensor, patches: tuple[int, int]) -> int:
    """Tells a tile by its content, and fits in a tensor."""
    return int.from_bytes(digest_of(picture, patches)[:8], signed=True)


def fold_of(index: int, count: int) -> int:
    """Neighbours stay together, since frames of one clip, or scans of one patient, give each other away."""
    return index * min(FOLDS, count) // count


class References:
    """Chooses tiles of `count` images and encodes them, to fit second opinions on. `follow` shows progress.

    The masks teach, unless there is a `teacher`. `encode` may stand in for the encoder's own `features`.

    Attributes:
        examples: The tiles that the teacher had anything to say of.
        images: How many images have a tile among the examples.
    """

    def __init__(
        self,
        open_each: OpenEach,
        count: int,
        *,
        encoder: Encoder,
        scale: PatchScale,
        classes: int,
        seed: int,
        follow: Callable[[list[TileOfImage]], Iterable[TileOfImage]] = iter,
        teacher: Teacher | None = None,
        encode: Encode | None = None,
    ) -> None:
        self.encoder, self.scale = encoder, scale
        self._classes, self._seed = classes, seed
        encode = encode or encoder.features
        room = min(_MAX_PATCHES, _MAX_VALUES // encoder.width)
        chosen = choose_tiles(open_each, count, scale, classes, room)
        self.examples: list[Example] = []
        taught = set()
        lessons = zip(self._lessons(open_each, chosen, teacher), follow(chosen), strict=False)
        useful = (each for each, _ in lessons if (each.lesson.labels != VOID).any())
        for batch in batches_of(useful, lambda each: each.place.tile.size, encoder.device):
            patches = batch[0].place.tile.patches
            encoded = encode(torch.cat([each.picture for each in batch]), patches).half().cpu()
            for (place, picture, lesson), features in zip(batch, encoded, strict=True):
                fold, contrast = fold_of(place.image, count), float(picture.std(correction=0))
                self.examples.append(Example(features, *lesson, fold, picture_id(picture, patches), contrast))
                taught.add(place.image)
        self.images = len(taught)
        self._encoded = {example.picture: example.features for example in self.examples}

    def _lessons(
        self, open_each: OpenEach, chosen: Sequence[TileOfImage], teacher: Teacher | None
    ) -> Iterator[_Taught]:
        by_image = {image: list(tiles) for image, tiles in groupby(chosen, lambda each: each.image)}
        for index, image in open_each(list(by_image)):
            tiles = by_image[index]
            lessons = teacher(index, tiles) if teacher else _lessons_of_mask(image, tiles, self._classes)
            for tile, lesson in zip(tiles, lessons, strict=False):
                yield _Taught(tile, tile.picture(image), lesson)

    def features(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        """As the encoder's, but those of an example are not worked out again."""
        ids = [picture_id(picture, patches) for picture in pictures.split(1)]
        found = {id: self._encoded[id].to(self.encoder.device) for id in ids if id in self._encoded}
        if missing := [index for index, id in enumerate(ids) if id not in found]:
            encoded = self.encoder.features(pictures[missing], patches)
            found.update(zip((ids[index] for index in missing), encoded, strict=True))
        return torch.stack([found[id].float() for id in ids])

    def folds_of_classes(self, problem: int) -> list[set[int]]:
        """For each class of a problem, the folds whose examples hold it."""
        folds: list[set[int]] = [set() for _ in range(self._classes)]
        for example in self.examples:
            labels = example.labels[problem]
            for label in labels[labels != VOID].unique().tolist():
                folds[label].add(example.fold)
        return folds

    def fit(
        self, bands: tuple[int, ...], without: int | None = None, *, wary: bool = False
    ) -> list[SecondOpinion]:
        """One for each problem, from all the examples, or `without` a fold. For `wary`, see `fit_probe`."""
        examples = [example for example in self.examples if example.fold != without]
        if not examples:
            raise InputError(
                "a second opinion is tested on images that did not fit it, and too few have masks that are "
                "not all void; add some, or give others as --reference-images and --reference-masks"
            )
        encoder = self.encoder
        features = [example.features.to(encoder.device) for example in examples]
        bank = self._bank_without(without)
        opinions = []
        for labels in zip(*(example.labels for example in examples), strict=True):
            probe = fit_probe(
                features, labels, self._classes, self.generator(), wary, PRECISIONS[encoder.precision]
            )
            opinions.append(
                SecondOpinion(encoder.id, self.scale, bands, probe, bank.half(), precision=encoder.precision)
            )
        return opinions

    def own_novelty(self) -> tuple[list[float], float]:
        """How novel each fold is to the others: each example's mean, and what few patches exceed."""
        folds = {example.fold for example in self.examples}
        banks = {fold: self._bank_without(fold) for fold in folds}
        found = [
            novelty(banks[example.fold], self._last_layer(example)[::2, ::2]).flatten()
            for example in self.examples
            if len(banks[example.fold])
        ]
        if not found:
            return [], 0.0
        return [float(each.mean()) for each in found], float(torch.cat(found).quantile(_ORDINARY))

    def _bank_without(self, fold: int | None) -> Tensor:
        patches, folds = self._bank
        return patches if fold is None else patches[folds != fold]

    @cached_property
    def _bank(self) -> tuple[Tensor, Tensor]:
        """The patches that novelty is measured against, and the fold of each."""
        rows = [self._last_layer(example).flatten(0, 1) for example in self.examples]
        sizes = torch.tensor([len(each) for each in rows])
        folds = torch.tensor([example.fold for example in self.examples]).repeat_interleave(sizes)
        patches = torch.cat(rows)
        chosen = choose_bank(patches, self.generator())
        return F.normalize(patches[chosen].float(), dim=1), folds[chosen]

    def _last_layer(self, example: Example) -> Tensor:
        return example.features[..., -self.encoder.width :]

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed % 2**64)


def choose_tiles(
    open_each: OpenEach, count: int, scale: PatchScale, classes: int, room: int
) -> list[TileOfImage]:
    """All labelled tiles, or else each time the one least like those before it, up to `room` patches."""
    tiles, colours, class_shares = [], [], []
    indices = evenly_spaced(range(count), _MAX_IMAGES)
    for index, image in open_each(indices):
        for tile in evenly_spaced(list(_tiles_of(index, image.shape, scale)), _MAX_TILES // len(indices)):
            if (labels := tile.mask(image, classes)) is not None:
                labelled = labels[:, labels[0] != VOID]
                if not labelled.numel():
                    continue
                counts = torch.cat([torch.bincount(row, minlength=classes) for row in labelled])
                class_shares.append((counts / labelled.shape[1]).sqrt())
            tiles.append(tile)
            colours.append(F.adaptive_avg_pool2d(tile.picture(image), 4).flatten())
    if not tiles:
        raise InputError("the masks of the second opinion's images are all void; check the masks")
    # Colours and any classes count alike, and so does each class, however rare.
    rows = torch.cat([_standardised(torch.stack(each)) for each in (colours, class_shares) if each], dim=1)
    chosen: list[int] = []
    gaps = torch.full((len(rows),), torch.inf)
    while room > 0 and len(chosen) < len(tiles):
        farthest = int(gaps.argmax())
        chosen.append(farthest)
        gaps = gaps.minimum((rows - rows[farthest]).norm(dim=1))
        gaps[farthest] = -1
        room -= math.prod(tiles[farthest].tile.patches)
    return [tiles[index] for index in sorted(chosen)]


def choose_bank(features: Tensor, generator: torch.Generator) -> Tensor:
    """Which of `(N, D)` patches to keep: half at random, and half for being far from those before them."""
    candidates = torch.randperm(len(features), generator=generator)[:_BANK_CANDIDATES]
    if len(candidates) <= _BANK_SIZE:
        return candidates
    rows = F.normalize(features[candidates].float(), dim=1)
    chosen = [torch.arange(_BANK_SIZE // 2)]
    nearest = torch.full((len(rows),), -1.0)
    for _ in range(_BANK_ROUNDS):
        latest = rows[chosen[-1]]
        nearest = nearest.maximum(torch.cat([linear(some, latest).amax(dim=1) for some in rows.split(2**10)]))
        # By chance, not the very farthest: those are often many copies of one thing.
        chances = (1 - nearest).clamp_min(0) ** 4 + 1e-30
        chosen.append(torch.multinomial(chances, _BANK_SIZE // 2 // _BANK_ROUNDS, generator=generator))
    return candidates[torch.cat(chosen)]


def _tiles_of(index: int, shape: tuple[int, ...], scale: PatchScale) -> Iterator[TileOfImage]:
    depths: list[Window] = [(slice(at, at + 1),) for at in range(shape[2])] if shape[2:] else [()]
    for depth in depths:
        for tile in scale.tiles(shape[:2]):
            yield TileOfImage(index, tile, depth)


def _standardised(rows: Tensor) -> Tensor:
    """So that each column varies alike, and all of them together by about 1."""
    return rows / (rows.std(dim=0, correction=0) + 1e-3) / rows.shape[1] ** 0.5
