"""The pictures that a second opinion learns from: choosing a varied few, encoding them, and fitting on them.

Nothing here knows who the teacher is. Labels come from `LabelledImage.target`, which may read a mask or
anything else that names a class, and is VOID where the teacher says nothing. It has a row for each problem,
so that overlapping classes get a probe each from one set of features.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window, evenly_spaced
from seg_uncertainty.second_opinion.encoder import Encoder, EncoderTile, PatchScale
from seg_uncertainty.second_opinion.opinion import SecondOpinion, novelty
from seg_uncertainty.second_opinion.probe import CELLS, fit_probe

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
    """An open image, and what the teacher says of it."""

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

    def read(self, image: LabelledImage, classes: int) -> tuple[Tensor, Tensor]:
        """The picture `(1, 3, H, W)`, and for each problem a label for each of the probe's cells."""
        window = (*self.tile.seen, *self.depth)
        picture, labels = image.picture(window), image.target(window, classes)
        assert labels is not None
        if self.depth:
            picture, labels = picture[..., 0], labels[..., 0]
        cells = [CELLS * count for count in self.tile.patches]
        return picture, F.interpolate(labels[None].float(), cells, mode="nearest-exact")[0].short()


class Example(NamedTuple):
    """One encoded tile to learn from."""

    features: Tensor  # (h, w, F), float16
    labels: Tensor  # (problems, CELLS × h, CELLS × w)
    fold: int


def fold_of(index: int, count: int) -> int:
    """Neighbours stay together, since frames of one clip, or scans of one patient, give each other away."""
    return index * min(FOLDS, count) // count


class References:
    """Chooses tiles of `count` images and encodes them, to fit second opinions on. `follow` shows progress.

    Attributes:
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
    ) -> None:
        self.encoder = encoder
        self._scale, self._classes, self._seed = scale, classes, seed
        self._examples: list[Example] = []
        self._encoded: dict[bytes, Tensor] = {}
        room = min(_MAX_PATCHES, _MAX_VALUES // encoder.width)
        chosen = choose_tiles(open_each, count, scale, classes, room)
        by_image = {image: list(tiles) for image, tiles in groupby(chosen, lambda each: each.image)}
        self.images = len(by_image)
        progress = iter(follow(chosen))
        for index, image in open_each(list(by_image)):
            for each, _ in zip(by_image[index], progress, strict=False):
                picture, labels = each.read(image, classes)
                features = encoder.features(picture.to(encoder.device), each.tile.patches)[0].half().cpu()
                self._examples.append(Example(features, labels, fold_of(index, count)))
                self._encoded[_digest(picture, each.tile.patches)] = features
        self._bank, self._bank_folds = self._make_bank()

    def features(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        """As the encoder's, but those of an example are not worked out again."""
        known = self._encoded.get(_digest(pictures, patches))
        if known is None:
            return self.encoder.features(pictures, patches)
        return known[None].to(pictures.device, torch.float32)

    def folds_of_classes(self, problem: int) -> list[set[int]]:
        """For each class of a problem, the folds whose examples hold it."""
        folds: list[set[int]] = [set() for _ in range(self._classes)]
        for example in self._examples:
            labels = example.labels[problem]
            for label in labels[labels != VOID].unique().tolist():
                folds[label].add(example.fold)
        return folds

    def fit(
        self, bands: tuple[int, ...], without: int | None = None, *, wary: bool = False
    ) -> list[SecondOpinion]:
        """One for each problem, from all the examples, or `without` a fold. For `wary`, see `fit_probe`."""
        examples = [example for example in self._examples if example.fold != without]
        if not examples:
            raise InputError(
                "a second opinion is tested on images that did not fit it, and too few have labels; add "
                "some, or give others as --reference-images and --reference-masks"
            )
        features = [example.features for example in examples]
        bank = self._bank if without is None else self._bank[self._bank_folds != without]
        opinions = []
        for labels in zip(*(example.labels for example in examples), strict=True):
            probe = fit_probe(features, labels, self._classes, self._generator(), wary)
            opinions.append(SecondOpinion(self.encoder.id, self._scale, bands, probe, bank.half()))
        return opinions

    def own_novelty(self) -> tuple[list[float], float]:
        """How novel each fold is to the others: each example's mean, and what few patches exceed."""
        folds = {example.fold for example in self._examples}
        banks = {fold: self._bank[self._bank_folds != fold] for fold in folds}
        found = [
            novelty(banks[example.fold], self._last_layer(example)[::2, ::2]).flatten()
            for example in self._examples
            if len(banks[example.fold])
        ]
        if not found:
            return [], 0.0
        return [float(each.mean()) for each in found], float(torch.cat(found).quantile(_ORDINARY))

    def _make_bank(self) -> tuple[Tensor, Tensor]:
        """The patches that novelty is measured against, and the fold of each."""
        rows = [self._last_layer(example).flatten(0, 1) for example in self._examples]
        sizes = torch.tensor([len(each) for each in rows])
        folds = torch.tensor([example.fold for example in self._examples]).repeat_interleave(sizes)
        patches = torch.cat(rows)
        chosen = choose_bank(patches, self._generator())
        return F.normalize(patches[chosen].float(), dim=1), folds[chosen]

    def _last_layer(self, example: Example) -> Tensor:
        return example.features[..., -self.encoder.width :]

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed % 2**64)


def choose_tiles(
    open_each: OpenEach, count: int, scale: PatchScale, classes: int, room: int
) -> list[TileOfImage]:
    """All labelled tiles, or else each time the one least like those before it, up to `room` patches."""
    tiles, colours, class_shares = [], [], []
    indices = evenly_spaced(range(count), _MAX_IMAGES)
    for index, image in open_each(indices):
        for tile in evenly_spaced(list(_tiles_of(index, image.shape, scale)), _MAX_TILES // len(indices)):
            picture, labels = tile.read(image, classes)
            labelled = labels[:, labels[0] != VOID]
            if labelled.numel():
                tiles.append(tile)
                colours.append(F.adaptive_avg_pool2d(picture, 4).flatten())
                counts = torch.cat([torch.bincount(row, minlength=classes) for row in labelled])
                class_shares.append((counts / labelled.shape[1]).sqrt())
    if not tiles:
        raise InputError("the second opinion's images have no labelled pixel; check the masks")
    # Colours and classes count alike, and so does each class, however rare.
    rows = torch.cat([_standardised(torch.stack(each)) for each in (colours, class_shares)], dim=1)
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
        latest = rows[chosen[-1]].T
        nearest = nearest.maximum(torch.cat([(some @ latest).amax(dim=1) for some in rows.split(2**10)]))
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


def _digest(pictures: Tensor, patches: tuple[int, int]) -> bytes:
    return hashlib.sha256(f"{pictures.shape}{patches}".encode() + pictures.cpu().numpy().tobytes()).digest()
