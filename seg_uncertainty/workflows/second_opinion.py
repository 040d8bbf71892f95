"""The part of `calibrate` that comes first with `--second-opinion`: fitting it on the reference images."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby

from seg_uncertainty.calibration.opinion.encoder import DEFAULT_ENCODER, Encoder
from seg_uncertainty.calibration.opinion.opinion import Adviser, SecondOpinion
from seg_uncertainty.calibration.opinion.pieces import Scale
from seg_uncertainty.calibration.opinion.references import References, fold_of, spaced
from seg_uncertainty.core.console import counted, note, progress_bar, waiting
from seg_uncertainty.core.errors import InputError, about, warn
from seg_uncertainty.core.hardware import PRECISIONS
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.settings.run import CalibrateSettings
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.pairing import Item, find_items
from seg_uncertainty.workflows.pipeline import Pipeline

# So many of the images show what a typical one is like.
_TYPICAL = 15


class OpinionFit:
    """A second opinion on its way into a calibration, and those that may judge the calibration's images."""

    def __init__(
        self, settings: CalibrateSettings, pipeline: Pipeline, items: list[Item], decoder: MaskDecoder
    ) -> None:
        self._settings, self._items, source = settings, items, pipeline.source
        others = _other_images(settings, pipeline, items)
        self._own = not others
        self._decoder = decide_masks(others, settings, decoder.classes, source.ignore) if others else decoder
        with waiting("loading the second opinion"):
            name = settings.opinion_model or DEFAULT_ENCODER
            self._encoder = Encoder(name, pipeline.device, PRECISIONS[settings.precision])
        open_each = partial(self._open_each, references := others or items)
        typical = [
            (
                image.shape[:2],
                image.source.windowed,
                image.picture.is_plain and image.source.channels in (1, source.channels),
            )
            for _, image in open_each(spaced(range(len(references)), _TYPICAL))
        ]
        if not typical:
            raise InputError("none of the second opinion's images could be read")
        planes, windowed, plain = zip(*typical, strict=True)
        scale = Scale.suited_to(planes, self._encoder.patch, resized=bool(source.resize), maps=any(windowed))
        self._references = References(
            self._encoder, scale, len(decoder.classes), len(references), settings.seed
        )
        self._references.gather(open_each, partial(progress_bar, desc="reference images"))
        note(f"second opinion: {name}, learning from {counted(self._references.images, 'image')}")
        recoverable = all(plain) and source.channels in (1, 3) and not (source.saved or settings.bands)
        scaling = (
            source.normalization.to_json() if recoverable and not source.normalization.per_image else None
        )
        self.novelties, rare = self._references.own_novelty()
        self.opinion = replace(self._fit(), normalization=scaling, unknown_above=rare)

    def turns(self) -> Iterator[tuple[Adviser, list[Item]]]:
        """The calibration's images in parts, each with a second opinion that has not seen them."""
        if not self._own:
            yield Adviser(self.opinion, self._encoder), self._items
            return
        for fold, part in groupby(enumerate(self._items), lambda pair: fold_of(pair[0], len(self._items))):
            yield Adviser(self._fit(fold), self._encoder), [item for _, item in part]

    def _fit(self, without: int | None = None) -> SecondOpinion:
        with waiting("fitting the second opinion"):
            return self._references.fit(self._settings.bands, without)

    def _open_each(self, items: Sequence[Item], indices: Sequence[int]) -> Iterator[tuple[int, OpenItem]]:
        for index in indices:
            try:
                image = OpenItem(
                    replace(items[index], bands=self._settings.bands), PRESETS["none"], None, self._decoder
                )
            except InputError as error:
                warn(f"the second opinion does without an image: {error}")
                continue
            with closing(image):
                yield index, image


def _other_images(settings: CalibrateSettings, pipeline: Pipeline, items: Sequence[Item]) -> list[Item]:
    """The references, less the calibration's images and their copies: on those it would look too good."""
    if settings.reference_images is None:
        return []
    with about("the references"):
        found = find_items(
            replace(settings, images=settings.reference_images, masks=settings.reference_masks)
        )
    by_size = defaultdict(list)
    for item in filter(lambda item: item.image.is_file(), items):
        by_size[item.image.stat().st_size].append(item.image)

    def is_other(item: Item) -> bool:
        alike = by_size.get(item.image.stat().st_size, ()) if item.image.is_file() else ()
        return not any(filecmp.cmp(item.image, path, shallow=False) for path in alike)

    found = join_channels(found, pipeline.source.channels)
    if (others := list(filter(is_other, found))) and len(others) < len(found):
        note(f"also calibration images, so not references: {counted(len(found) - len(others), 'image')}")
    return others
