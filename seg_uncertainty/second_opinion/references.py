"""Fitting a second opinion on a varied choice of labelled pictures."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.windows import Window
from seg_uncertainty.second_opinion.bank import choose_bank, novelty
from seg_uncertainty.second_opinion.encoder import Encoder
from seg_uncertainty.second_opinion.opinion import SecondOpinion
from seg_uncertainty.second_opinion.pieces import Piece, Scale
from seg_uncertainty.second_opinion.probe import CELLS, fit_probe

FOLDS = 4
# Of a larger set, so many images and pieces are looked at, evenly spaced.
MAX_IMAGES, _MAX_PIECES = 1000, 4000
# The features that are held while fitting, as patches and as values.
_MAX_PATCHES, _MAX_VALUES = 2**17, 2**26
_ORDINARY = 0.995

T = TypeVar("T")


class Labelled(Protocol):
    """An open image and its mask."""

    shape: tuple[int, ...]

    def picture(self, window: Window) -> Tensor: ...

    def target(self, window: Window, classes: int) -> Tensor | None: ...


# Opens the images with these numbers in turn, and leaves out those that fail.
OpenEach = Callable[[Sequence[int]], Iterable[tuple[int, Labelled]]]


class _Place(NamedTuple):
    image: int
    piece: Piece
    depth: Window

    def read(self, image: Labelled, classes: int) -> tuple[Tensor, Tensor]:
        """The picture `(1, 3, H, W)`, and a label for each of the probe's cells."""
        window, cells = (*self.piece.seen, *self.depth), [CELLS * count for count in self.piece.patches]
        picture, labels = image.picture(window), image.target(window, classes)
        assert labels is not None
        picture, labels = (each[..., 0] if self.depth else each for each in (picture, labels))
        return picture, F.interpolate(labels[None].float(), cells, mode="nearest-exact")[0, 0].short()


def _digest(pictures: Tensor, patches: tuple[int, int]) -> bytes:
    return hashlib.sha256(f"{pictures.shape}{patches}".encode() + pictures.cpu().numpy().tobytes()).digest()


def spaced(things: Sequence[T], most: int) -> list[T]:
    count = min(most, len(things))
    return [things[(2 * index + 1) * len(things) // (2 * count)] for index in range(count)]


def fold_of(index: int, count: int) -> int:
    """Neighbours stay together, since frames of one clip, or scans of one patient, give each other away."""
    return index * min(FOLDS, count) // count


@dataclass(eq=False)
class References:
    """The features and labels of the chosen pieces of `count` images."""

    encoder: Encoder
    scale: Scale
    classes: int
    count: int
    seed: int

    def gather(self, open_each: OpenEach, follow: Callable[[list[_Place]], Iterable[_Place]] = iter) -> None:
        """Choose the pieces, and encode them. `follow` may show the progress."""
        self._known: dict[bytes, Tensor] = {}
        places = self._choose(open_each)
        self._features, self._labels, self._folds, steps = [], [], [], iter(follow(places))
        by_image = {image: list(its) for image, its in groupby(places, lambda place: place.image)}
        for index, image in open_each(list(by_image)):
            for place, _ in zip(by_image[index], steps, strict=False):
                picture, labels = place.read(image, self.classes)
                features = self.encoder.features(picture.to(self.encoder.device), place.piece.patches)
                self._features.append(features[0].half().cpu())
                self._known[_digest(picture, place.piece.patches)] = self._features[-1]
                self._labels.append(labels)
                self._folds.append(fold_of(index, self.count))
        self.images = len(by_image)
        last = [each[..., -self.encoder.width :].flatten(0, 1) for each in self._features]
        folds = torch.tensor(self._folds).repeat_interleave(torch.tensor([len(each) for each in last]))
        chosen = choose_bank(patches := torch.cat(last), self._generator())
        self._bank, self._bank_folds = F.normalize(patches[chosen].float(), dim=1), folds[chosen]

    def features(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        """As the encoder's, but those of a reference are not worked out again."""
        if (known := self._known.get(_digest(pictures, patches))) is None:
            return self.encoder.features(pictures, patches)
        return known[None].to(pictures.device, torch.float32)

    def folds_of_classes(self) -> list[set[int]]:
        """For each class, the folds whose pieces hold it."""
        found = list(
            zip(self._folds, (set(labels.unique().tolist()) for labels in self._labels), strict=True)
        )
        return [{fold for fold, labels in found if label in labels} for label in range(self.classes)]

    def fit(self, bands: tuple[int, ...], without: int | None = None, *, wary: bool = False) -> SecondOpinion:
        """From all the pieces, or `without` those of one fold."""
        kept = [index for index, fold in enumerate(self._folds) if fold != without]
        if not kept:
            raise InputError(
                "a second opinion is tested on images that did not fit it, and too few have labels; add "
                "some, or give others as --reference-images and --reference-masks"
            )
        features, labels = ([each[index] for index in kept] for each in (self._features, self._labels))
        probe = fit_probe(features, labels, self.classes, self._generator(), wary)
        bank = self._bank if without is None else self._bank[self._bank_folds != without]
        encoder = {"name": self.encoder.name, "sha256": self.encoder.sha256}
        return SecondOpinion(encoder, self.scale, bands, probe, bank.half())

    def own_novelty(self) -> tuple[list[float], float]:
        """How novel each fold is to the others: each piece's mean, and what few patches exceed."""
        banks = {fold: self._bank[self._bank_folds != fold] for fold in set(self._folds)}
        found = [
            novelty(banks[fold], features[::2, ::2, -self.encoder.width :]).flatten()
            for features, fold in zip(self._features, self._folds, strict=True)
            if len(banks[fold])
        ]
        return [float(each.mean()) for each in found], float(
            torch.cat(found).quantile(_ORDINARY)
        ) if found else 0.0

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed % 2**64)

    def _choose(self, open_each: OpenEach) -> list[_Place]:
        """All that fit, or else each time the piece that is least like those before it."""
        places, looks = [], []
        for index, image in open_each(indices := spaced(range(self.count), MAX_IMAGES)):
            for place in spaced(list(self._places(index, image.shape)), _MAX_PIECES // len(indices)):
                picture, labels = place.read(image, self.classes)
                if len(labels := labels[labels != VOID]):
                    shares = torch.bincount(labels, minlength=self.classes) / len(labels)
                    places.append(place)
                    looks.append((F.adaptive_avg_pool2d(picture, 4).flatten(), shares.sqrt()))
        if not places:
            raise InputError("the second opinion's images have no labelled pixel; check the masks")
        # Colours and classes count alike, and so does each class, however rare.
        parts = [torch.stack(part) for part in zip(*looks, strict=True)]
        rows = torch.cat(
            [part / (part.std(dim=0, correction=0) + 1e-3) / part.shape[1] ** 0.5 for part in parts], dim=1
        )
        room, chosen = min(_MAX_PATCHES, _MAX_VALUES // self.encoder.width), list[int]()
        gaps = torch.full((len(rows),), torch.inf)
        while room > 0 and len(chosen) < len(places):
            chosen.append(farthest := int(gaps.argmax()))
            gaps = gaps.minimum((rows - rows[farthest]).norm(dim=1))
            gaps[farthest] = -1
            room -= math.prod(places[farthest].piece.patches)
        return [places[index] for index in sorted(chosen)]

    def _places(self, index: int, shape: tuple[int, ...]) -> Iterator[_Place]:
        for depth in [(slice(at, at + 1),) for at in range(shape[2])] if shape[2:] else [()]:
            for piece in self.scale.pieces(shape[:2]):
                yield _Place(index, piece, depth)
