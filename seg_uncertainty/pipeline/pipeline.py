"""What `predict`, `evaluate` and `calibrate` share: a source, its wrappers, and the files on their way in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from seg_uncertainty.calibration.calibration import (
    AnyCalibration,
    Calibration,
    as_calibration,
    check_binding,
    check_problems,
)
from seg_uncertainty.checkpoints.networks import given_spec
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.classes import check_outputs
from seg_uncertainty.core.console import explain, note, setup_note, waiting
from seg_uncertainty.core.errors import InputError, about
from seg_uncertainty.core.hardware import device_name, is_out_of_memory
from seg_uncertainty.core.input_spec import stated_voids
from seg_uncertainty.core.options.data import ImageOptions
from seg_uncertainty.core.options.run import PredictOptions, RunOptions
from seg_uncertainty.core.prediction import Block, Prediction
from seg_uncertainty.core.resize_rule import fixed_sides
from seg_uncertainty.core.resolution import chosen_mpp
from seg_uncertainty.data.channel_files import join_channels
from seg_uncertainty.data.class_map import offering_class_map
from seg_uncertainty.data.inputs import OpenItem, check_scale, read_ahead
from seg_uncertainty.data.items import Item, check_tissue
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from seg_uncertainty.data.saved.inputs import OpenSaved
from seg_uncertainty.inference.crops import CROP_SIDE, CropReader, some_crops
from seg_uncertainty.inference.loop import predict_each
from seg_uncertainty.inference.predictor import (
    AsOneBlock,
    Description,
    Images,
    OnlySinglePass,
    Predictor,
    WithSinglePass,
)
from seg_uncertainty.inference.stack import stack
from seg_uncertainty.inference.tiled import TileLayout
from seg_uncertainty.pipeline.dropout_check import check_added_dropout
from seg_uncertainty.pipeline.normalization_check import check_normalization
from seg_uncertainty.pipeline.progress import Progress
from seg_uncertainty.pipeline.sources import load_source
from seg_uncertainty.pipeline.sources.source import given_source
from seg_uncertainty.second_opinion.judging import SelfTaughtModel
from seg_uncertainty.second_opinion.opinion import OpinionModel, opinion_models

# A network that fails on this many images in a row is at fault itself.
_TRIES = 10
# The files that may share a batch. On a CPU it would gain little, and make rounding depend on the neighbours.
_TOGETHER = {"cpu": 1, "cuda": 16}


class Pipeline:
    """Runs the `given` predictor, or else the networks that the options name, on files."""

    def __init__(
        self,
        options: RunOptions,
        device: torch.device,
        given: Predictor | None = None,
        calibration: Path | AnyCalibration | None = None,
    ) -> None:
        self.device, self._options, self._calibration_file = device, options, calibration
        self._layout = TileLayout(options.tile or None, options.overlap or None)
        self.calibration = as_calibration(calibration) if calibration else None
        asked = replace(given_spec(options), stored_values=options.stored_values, **stated_voids(options))
        asked = asked.over(self.calibration.binding.spec if self.calibration else None)
        with waiting("loading the network"):
            self.source = (
                given_source(given, options, asked) if given else load_source(options, device, asked)
            )
        # Saved outputs have no spec of their own.
        self.source = replace(self.source, spec=replace(self.source.spec, **asked.voids))
        voids = self.source.spec.voids
        if remembered := [
            f"{name}={value}" for name, value in voids.items() if getattr(options, name) is None
        ]:
            note(f"as in training or calibration: {', '.join(remembered)}")
        # `calibrate` must see the maps without the calibration that an exported file holds.
        if self.source.calibration and not calibration and isinstance(options, PredictOptions):
            self._calibration_file = options.checkpoint[0]
            self.calibration = self.source.calibration
        self.problems = self.source.classes.problems
        if self.calibration:
            with about(self._calibration_file):
                check_problems(self.calibration, len(self.problems))
        if self.source.tile:
            self._layout = TileLayout(self.source.tile, options.overlap or None)
        self.mpp = chosen_mpp(options.mpp, self.source.spec.mpp)
        opinion = self.calibration.by_class[0].second_opinion if self.calibration else None
        self._bands = options.bands
        self.opinion_models: Sequence[OpinionModel] = ()
        self.self_taught: Sequence[SelfTaughtModel] = ()
        if self.calibration and opinion:
            with about(calibration), waiting("loading the second opinion"):
                self.opinion_models = _load_opinions(self.calibration, options, device)
            self._bands = opinion.bands
        self.identity = (
            self.source.identity
            | options.group(ImageOptions).identity()
            | voids
            | {
                "calibration": self.calibration.sha256 if self.calibration else None,
                "normalization": self.source.spec.scaling.to_json(),
                "resize": self.source.spec.to_json()["resize"] or None,
                "mpp": self.mpp,
                **({"spacing": self.source.spec.spacing} if self.source.spec.spacing else {}),
                "tile": options.tile,
                "overlap": options.overlap,
                "bands": self._bands or None,
                **({"second_opinion": opinion.encoder.sha256} if opinion else {}),
            }
        )
        self.runs_on = self.source.device or device
        setup_note(f"running on {device_name(self.runs_on)}")

    @property
    def calibrations(self) -> Sequence[Calibration | None]:
        """One for each problem."""
        return self.calibration.by_class if self.calibration else [None] * len(self.problems)

    @property
    def has_second_opinion(self) -> bool:
        """Even one that is yet to be fitted."""
        return "second_opinion" in self.identity

    def inputs(self, found: list[Item]) -> list[Item]:
        """What `find_items` gave, as the source takes it."""
        saved = self.source.saved
        return saved.items if saved and found else join_channels(found, self.source.spec.in_channels)

    def decide_masks(self, items: list[Item]) -> MaskDecoder | None:
        if not (items and items[0].mask):
            return None
        decoder = decide_masks(items, self._options, self.source.classes, self.source.ignore)  # type: ignore[arg-type]
        note(decoder.description)
        return decoder

    def run(
        self,
        items: Sequence[Item],
        decoder: MaskDecoder | None,
        consume: Callable[[OpenItem, Iterator[Block]], None],
        progress: Progress,
        *,
        single_pass: bool = False,
        as_stored: bool = True,
    ) -> None:
        """Give `consume` each item that opens, which it must close, and its blocks.

        Those of a scan that was turned for the network are turned back, if they are wanted `as_stored`.
        """

        def hand_on(image: OpenItem, blocks: Iterator[Block]) -> None:
            blocks = progress.follow(map(image.without_glass, blocks), image.shape)
            consume(image, map(image.as_stored, blocks) if as_stored else blocks)

        source, together = self.source.predictor, _TOGETHER[self.device.type]
        with closing(read_ahead(items, partial(self.open, decoder=decoder), together)) as openings:
            predict_each(
                self._wrapped(WithSinglePass(source) if single_pass else source),
                progress.opened(openings),
                hand_on,
                guard=lambda image: progress.guard(image.item),
                together=together,
            )

    def predict(self, item: Item) -> Prediction:
        """All of one input's prediction at once."""
        with closing(self.open(item)) as image:
            images = Images(image.shape, image.read, image.picture, image.resampled)
            [block] = AsOneBlock(self._wrapped(self.source.predictor)).stream(images)
            return image.as_stored(block).prediction

    def open(self, item: Item, decoder: MaskDecoder | None = None) -> OpenItem:
        item = self._as_read(item)
        saved = self.source.saved
        with ExitStack() as on_error:
            image = OpenSaved(item, saved, decoder) if saved else OpenItem(item, self.source.spec, decoder)
            on_error.callback(image.close)
            if not saved and len(image.shape) < self.source.predictor.dims:
                raise InputError(f"{item.image} is a 2D image, and the network takes 3D volumes")
            check_tissue(image.source)
            on_error.pop_all()
        return image

    def one_pass(self) -> Predictor:
        """The source's plain prediction for inputs of any size, with no sampling and nothing added."""
        return self._wrapped(OnlySinglePass(self.source.predictor), calibrated=False)

    def uncalibrated(self) -> Predictor:
        """The source's prediction for inputs of any size, with nothing added."""
        return self._wrapped(self.source.predictor, calibrated=False)

    def binding(self) -> Binding:
        """What a calibration of these maps is bound to. Valid after the first prediction."""
        spec = self.source.spec
        # Sizes that are left as they are must stay so, whatever a later run's checkpoint asks for.
        spec = replace(
            spec, resize=spec.resize or (), spacing=spec.spacing or (), mpp=self.mpp, in_channels=None
        )
        return replace(self.source.predictor.binding(), spec=spec)

    def try_out(self, items: Sequence[Item]) -> Description | None:
        """Make one pass on the first usable image, and describe the results; None if no image opens.

        What is wrong for every image, such as a network without dropout, shows before a file is touched.
        """
        with waiting("trying the network"):
            if not self.source.saved:
                check_scale(list(map(self._as_read, items)), self.source.spec)
            if (description := self._first_pass(items)) is None:
                return None
        with offering_class_map():
            check_outputs(description.outputs, self.source.classes, self.source.ignore)
        if self.calibration is not None:
            with about(self._calibration_file):
                check_binding(self.calibration, self.binding(), description.classes)
        if (network := self.source.assumed_for) is not None:
            check_normalization(network, self.source.spec.scaling, self._crops(items))
        self._check_added_dropout(items)
        return description

    def _check_added_dropout(self, items: Sequence[Item]) -> None:
        """With masks, the scores show its cost. An ensemble has no one ordinary pass to be held against."""
        options = self._options
        if not options.add_dropout or options.one_pass or len(options.checkpoint) > 1 or items[0].mask:
            return
        with waiting("trying the added dropout"):
            check_added_dropout(self.source.predictor, self._crops(items))

    def _crops(self, items: Sequence[Item]) -> Iterator[Tensor]:
        dims, resize = self.source.predictor.dims, self.source.spec.resize or None
        sides = self._options.tile or fixed_sides(resize) or (CROP_SIDE[dims],)
        return some_crops(items, self.open, CropReader(dims, sides, resize, self._options.seed))

    def _as_read(self, item: Item) -> Item:
        return replace(item, bands=self._bands, mpp=self.mpp).read_for(self.source.spec)

    def _wrapped(self, source: Predictor, *, calibrated: bool = True) -> Predictor:
        added = (self.opinion_models, self.calibration, self.self_taught) if calibrated else ()
        return stack(source, self._layout, self.source.spec.resize, *added, by_slice=True)

    def _first_pass(self, items: Sequence[Item]) -> Description | None:
        source, faults = self.source.predictor, []
        for item in items:
            try:
                image = self.open(item)
            except (InputError, MemoryError):
                continue
            try:
                images = Images(image.shape, image.read, resampled=image.resampled)
                next(self.one_pass().stream(images))
                return self._wrapped(source).describe(images)
            except InputError as error:
                faults.append(InputError(f"{item.image}: {error}"))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                faults.append(InputError(f"{item.image}: {explain(MemoryError())}"))
            finally:
                image.close()
            if len(faults) == _TRIES:
                break
        if faults:
            raise faults[0]
        return None


def _load_opinions(
    calibration: AnyCalibration, options: RunOptions, device: torch.device
) -> list[OpinionModel]:
    opinions = [each.second_opinion for each in calibration.by_class if each.second_opinion]
    if options.bands not in ((), opinions[0].bands):
        raise InputError(
            "its second opinion was fitted on other bands; leave out --bands, or calibrate again"
        )
    encoder = opinions[0].load_encoder(options.opinion_model, device)
    return opinion_models(opinions, encoder)
