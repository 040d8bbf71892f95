"""The source of a command's predictions, loaded as its settings say."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.model_factory import digest_layers, factory_code
from seg_uncertainty.checkpoints.networks import given_normalization, load_networks
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.settings.run import CalibrateSettings, PredictSettings
from seg_uncertainty.data.classes import load_with_classes, read_classes
from seg_uncertainty.inference.predictor import Predictor
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.models import methods
from seg_uncertainty.moments.backends import fused_kernels

Settings = PredictSettings | CalibrateSettings

# The settings that change a network's maps. The others change only how they are computed or drawn.
_IDENTITY = (
    *("samples", "draws", "flips", "seed", "precision", "output", "output_key", "size_multiple"),
    *("model", "encoder", "model_factory", "weights_key", "add_dropout", "dropout_at", "dropout_kind"),
)


@dataclass(frozen=True)
class Source:
    """A predictor, and how files are fed to it and its labels read.

    `identity` is all that decides its maps, apart from the images. Files count by SHA-256, not by path.
    `code` is a checksum of the user's code. It stands apart, since a folder of release 0.1 has none.
    """

    predictor: Predictor
    classes: ClassTable
    ignore: int | None
    normalization: Normalization
    channels: int | None
    identity: dict[str, Any]
    resize: tuple[int, ...] | None = None
    orientation: tuple[str, ...] = ()
    code: str | None = None


def given_source(predictor: Predictor, settings: Settings) -> Source:
    """For a predictor that is already made. The settings say what a checkpoint would."""
    if settings.classes is None:
        raise InputError(f"a {type(predictor).__name__} does not name its classes; give classes=")
    classes, void = read_classes(settings.classes, ignore=settings.ignore)
    scaling = given_normalization(settings) or Normalization(max_value=settings.max_value)
    identity = {"predictor": type(predictor).__qualname__}
    scaling = replace(scaling, bgr=bool(settings.bgr))
    return Source(predictor, classes, void, scaling, settings.in_channels, identity, settings.resize or None)


def sampled_source(settings: Settings, device: torch.device) -> Source:
    fused_kernels(settings.backend, device, 0)  # refuses a backend that cannot run here
    members = _load_members(settings)
    first = members[0]
    settings = replace(settings, output_key=first.output_key)
    identity = {
        "checkpoint": [member._sha256 for member in members if member._sha256],
        # The user's code can change between runs, and with it a dropout rate, while the weights stay.
        "layers": digest_layers(first.model) if settings.model_factory else None,
        "one_pass": settings.one_pass or None,
        **{name: getattr(settings, name) for name in _IDENTITY},
    }
    networks = [methods.call(member.model, "to", device) for member in members]
    predictor = SampledPredictor(networks, replace(settings, device=str(device)))
    return Source(
        predictor,
        first.classes,
        first.ignore_index,
        first.normalization,
        first.in_channels,
        identity,
        resize=first.resize,
        orientation=first.orientation,
        code=factory_code(first.model, settings.model_factory),
    )


def _load_members(settings: Settings) -> list[Checkpoint]:
    if settings.classes is None:
        return load_networks(settings, None, settings.ignore)
    return load_with_classes(partial(load_networks, settings), settings.classes, settings.ignore)
