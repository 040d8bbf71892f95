"""The networks that a command's settings name, ready to run on files."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from seg_uncertainty.calibration.calibration import check_binding, load_calibration
from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.foreign import weights_file
from seg_uncertainty.checkpoints.networks import load_networks
from seg_uncertainty.core.budget import is_out_of_memory
from seg_uncertainty.core.console import explain, waiting
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.prediction import maps_of
from seg_uncertainty.core.settings.run import CalibrateSettings, PredictSettings
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.masks import MaskDecoder
from seg_uncertainty.data.pairing import Item
from seg_uncertainty.inference.layout import Layout
from seg_uncertainty.inference.pipeline import Block, Pipeline
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.inference.tiling import Window
from seg_uncertainty.models.inputs import spatial_dims
from seg_uncertainty.moments.backends import fused_kernels

# The settings that change the maps. The others change only how they are computed or drawn.
_SAMPLING = ("samples", "draws", "seed", "precision", "output", "size_multiple")
_NETWORK = ("model", "encoder", "model_factory", "add_dropout", "dropout_at", "dropout_kind")
# A network that fails on this many images in a row is at fault itself.
_TRIES = 10


class Segmenter:
    """`checkpoint` is the first member's; all members are fed and read alike."""

    def __init__(self, settings: PredictSettings | CalibrateSettings, device: torch.device) -> None:
        self._settings = settings
        fused_kernels(settings.backend, device, 0)  # refuses a backend that cannot run here
        tile, overlap = settings.tile or None, settings.overlap or None
        self._layouts = {slices: Layout(tile, overlap, slices) for slices in (False, True)}
        self._calibration_file = settings.calibration if isinstance(settings, PredictSettings) else None
        self.calibration = load_calibration(self._calibration_file) if self._calibration_file else None
        with waiting("loading the network"):
            members = _load_members(settings)
        self.checkpoint = members[0]
        # The user's code can change between runs, and with it a dropout rate, while the weights stay.
        self._layers = _digest_layers(members[0].model) if settings.model_factory else None
        self._dims = spatial_dims(self.checkpoint.model)
        self._flips = settings.flips
        self.predictor = SampledPredictor(
            [member.model.to(device) for member in members], replace(settings, device=str(device))
        )
        self._pipelines = {
            slices: Pipeline(
                self.predictor, tile=tile, overlap=overlap, calibration=self.calibration, slices=slices
            )
            for slices in (False, True)
        }

    def open(self, item: Item, decoder: MaskDecoder | None = None) -> OpenItem:
        """Open the files and read the first tile. This may run beside `blocks`, in another thread."""
        opened = OpenItem(item, self.checkpoint, decoder)
        try:
            opened.preload(self._first_window(opened))
        except BaseException:
            opened.close()
            raise
        return opened

    def blocks(self, opened: OpenItem, *, single_pass: bool = False) -> Iterator[Block]:
        pipeline = self._pipelines[self._by_slices(opened)]
        return pipeline.blocks(opened.read, opened.source.shape, single_pass=single_pass)

    def rehearse(self, items: Sequence[Item]) -> bool:
        """Make one pass on the first usable image, and say whether there was one.

        What is wrong for every image, such as a network without dropout, shows before a file is touched.
        """
        with waiting("trying the network"):
            classes = self._try_network(items)
        if classes is None:
            return False
        if classes != len(self.checkpoint.classes):
            raise InputError(
                f"the network predicts {classes} classes, and {len(self.checkpoint.classes)} are "
                "listed; give --classes with each of its classes, background included"
            )
        if self.calibration is not None:
            try:
                check_binding(self.calibration, self.predictor.binding(), classes)
            except InputError as error:
                raise InputError(f"{self._calibration_file}: {error}") from error
        return True

    def maps(self, items: Sequence[Item]) -> list[str] | None:
        """The names of the maps that it gives. This samples one tile; None if no image is usable."""
        for item in items:
            with suppress(InputError), closing(self.open(item)) as opened:
                return list(maps_of(next(self.blocks(opened)).prediction))
        return None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that the maps depend on, apart from the images. Files count by SHA-256, not by path."""
        settings = self._settings
        values = {name: getattr(settings, name) for name in (*_SAMPLING, "tile", "overlap", *_NETWORK)}
        return {
            "checkpoint": [_sha256(weights_file(path)) for path in settings.checkpoint],
            "calibration": self._calibration_file and _sha256(self._calibration_file),
            "normalization": self.checkpoint.normalization.to_json(),
            "flips": self._flips,
            "layers": self._layers,
            **{name: list(value) if isinstance(value, tuple) else value for name, value in values.items()},
        }

    def _try_network(self, items: Sequence[Item]) -> int | None:
        """The number of classes that it predicts, or None if no image can be read."""
        faults = []
        for item in items:
            try:
                with closing(self.open(item)) as opened:
                    images = opened.read(self._first_window(opened))[0]
                    images = images[..., 0] if self._by_slices(opened) else images
            except (InputError, MemoryError):
                continue
            try:
                return self.predictor.single_pass(images).shape[1]
            except InputError as error:
                faults.append(InputError(f"{item.image}: {error}"))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                faults.append(InputError(f"{item.image}: {explain(MemoryError())}"))
            if len(faults) == _TRIES:
                break
        if faults:
            raise faults[0]
        return None

    def _by_slices(self, opened: OpenItem) -> bool:
        dims = len(opened.source.shape)
        if dims < self._dims:
            raise InputError(f"{opened.item.image} is a 2D image, and the network takes 3D volumes")
        return dims > self._dims

    def _first_window(self, opened: OpenItem) -> Window:
        axes = self._layouts[self._by_slices(opened)].axes(opened.source.shape)
        return tuple(axis.view(0) for axis in axes)


def _load_members(settings: PredictSettings | CalibrateSettings) -> list[Checkpoint]:
    if settings.classes is None:
        return load_networks(settings, None, settings.ignore)
    classes, void = read_classes(settings.classes, ignore=settings.ignore)
    try:
        return load_networks(settings, classes, void)
    except ModelError:
        # Some networks have an output channel for the table's void row too.
        with suppress(InputError, ModelError):
            wider, void = read_classes(settings.classes, ignore=settings.ignore, outputs=len(classes) + 1)
            if len(wider) > len(classes):
                return load_networks(settings, wider, void)
        raise


def _digest_layers(model: torch.nn.Module) -> str:
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(model)).encode()).hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
