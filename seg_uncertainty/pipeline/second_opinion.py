"""Fitting a second opinion on reference images."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import torch

from seg_uncertainty.core.console import counted, note, progress_bar, waiting
from seg_uncertainty.core.errors import InputError, about, warn
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import PRESETS
from seg_uncertainty.core.options.run import CalibrateOptions, RunOptions
from seg_uncertainty.core.windows import evenly_spaced
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.formats import files_of
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.pipeline.pipeline import Pipeline
from seg_uncertainty.second_opinion.encoder import DEFAULT_ENCODER, Encoder, PatchScale
from seg_uncertainty.second_opinion.features import Encode
from seg_uncertainty.second_opinion.opinion import OpinionModel, SecondOpinion, opinion_models
from seg_uncertainty.second_opinion.references import References, Teacher, fold_of

# So many of the images show what a typical one is like.
_TYPICAL = 15


class OpinionFit:
    """A second opinion on its way into a calibration, and those that may judge the calibration's images."""

    def __init__(
        self, options: CalibrateOptions, pipeline: Pipeline, items: list[Item], decoder: MaskDecoder
    ) -> None:
        self._options, self._items = options, items
        source = pipeline.source
        others = _other_images(options, pipeline, items)
        self.reference_items = others
        if others:
            decoder = decide_masks(others, options, decoder.classes, source.ignore)
        self._encoder = load_encoder(options, pipeline.device)
        self._references, plain = gather_references(
            others or items, decoder, self._encoder, options, pipeline
        )
        recoverable = plain and source.spec.in_channels in (1, 3) and not (source.saved or options.bands)
        scaling = source.spec.scaling.to_json() if recoverable and not source.spec.scaling.per_image else None
        self.novelties, rare = self._references.own_novelty()
        self.opinions = [replace(each, normalization=scaling, unknown_above=rare) for each in self._fit()]

    def folds(self) -> Iterator[tuple[list[OpinionModel], list[Item]]]:
        """The calibration's images in folds, each with a second opinion that has not seen them."""
        if self.reference_items:
            yield opinion_models(self.opinions, self._encoder), self._items
            return
        count = len(self._items)
        for fold, indices in groupby(range(count), lambda index: fold_of(index, count)):
            models = opinion_models(self._fit(fold), self._encoder, self._references.features)
            yield models, [self._items[index] for index in indices]

    def _fit(self, without: int | None = None) -> list[SecondOpinion]:
        with waiting("fitting the second opinion"):
            return self._references.fit(self._options.bands, without)


def load_encoder(options: RunOptions, device: torch.device) -> Encoder:
    name = options.opinion_model or DEFAULT_ENCODER
    with waiting("loading the second opinion"):
        return Encoder(name, device)


def gather_references(
    items: Sequence[Item],
    decoder: MaskDecoder | None,
    encoder: Encoder,
    options: RunOptions,
    pipeline: Pipeline,
    *,
    teacher: Teacher | None = None,
    encode: Encode | None = None,
) -> tuple[References, bool]:
    """What a second opinion learns from, and whether the typical pictures are the network's own pixels.

    The masks teach through their `decoder`, or else the `teacher` does.
    """
    fed = pipeline.source.spec
    raw = InputSpec(
        normalization=PRESETS["none"],
        orientation=fed.orientation,
        stored_values=bool(fed.stored_values),
        **fed.voids,
    )

    def open_each(indices: Sequence[int]) -> Iterator[tuple[int, OpenItem]]:
        for index in indices:
            try:
                item = replace(items[index], bands=options.bands, mpp=pipeline.mpp)
                image = OpenItem(item, raw, decoder)
            except InputError as error:
                warn(f"the second opinion does without an image: {error}")
                continue
            with closing(image):
                yield index, image

    source = pipeline.source
    typical = [
        (
            image.shape[:2],
            image.source.windowed,
            image.picture.is_plain and image.source.channels in (1, source.spec.in_channels),
        )
        for _, image in open_each(evenly_spaced(range(len(items)), _TYPICAL))
    ]
    if not typical:
        raise InputError("none of the second opinion's images could be read")
    planes, windowed, plain = zip(*typical, strict=True)
    scale = PatchScale.suited_to(planes, encoder.patch, resized=bool(source.spec.resize), maps=any(windowed))
    references = References(
        open_each,
        len(items),
        encoder=encoder,
        scale=scale,
        classes=len((decoder or source).classes.problems[0].classes),
        seed=options.seed,
        follow=partial(progress_bar, desc="reference images"),
        teacher=teacher,
        encode=encode,
    )
    name = options.opinion_model or DEFAULT_ENCODER
    note(f"the second opinion learns from {counted(references.images, 'image')}, with the encoder '{name}'")
    return references, all(plain)


def _other_images(options: CalibrateOptions, pipeline: Pipeline, items: Sequence[Item]) -> list[Item]:
    """The references, less the calibration's images and their copies: on those it would look too good."""
    if options.reference_images is None:
        return []
    with about("the references"):
        found = find_items(options.replace(images=options.reference_images, masks=options.reference_masks))
    by_size = defaultdict(list)
    for file in filter(None, map(_largest_file, items)):
        by_size[file.stat().st_size].append(file)

    def is_other(item: Item) -> bool:
        if (file := _largest_file(item)) is None:
            return True
        return not any(filecmp.cmp(file, path, shallow=False) for path in by_size[file.stat().st_size])

    found = join_channels(found, pipeline.source.spec.in_channels)
    if (others := list(filter(is_other, found))) and len(others) < len(found):
        note(
            "left out of the references, since they are calibration images too: "
            f"{counted(len(found) - len(others), 'image')}"
        )
    return others


def _largest_file(item: Item) -> Path | None:
    return max(files_of(item.image), key=lambda file: file.stat().st_size, default=None)
