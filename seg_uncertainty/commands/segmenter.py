"""The predictor of `predict`, for one image in memory."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from seg_uncertainty.commands.command import options_of
from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.hardware import resolve_device
from seg_uncertainty.core.options.base import option, same_as
from seg_uncertainty.core.options.data import ImageOptions, OpinionOptions
from seg_uncertainty.core.options.keywords import initialized_by
from seg_uncertainty.core.options.run import GivenCalibration, PredictOptions
from seg_uncertainty.core.options.sources import Network, NetworkOrFiles, TrustOptions
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.data.arrays import ArrayItem
from seg_uncertainty.pipeline.pipeline import Pipeline


class SegmenterOptions(OpinionOptions, TrustOptions, Network):
    checkpoint: NetworkOrFiles = option(
        "An nn.Module, a `Checkpoint`, or any path or hub name that `predict` takes. A list of paths is an "
        "ensemble.",
        default=(),
        kw_only=False,
    )
    calibration: GivenCalibration = same_as(PredictOptions, "calibration")
    no_data: float | None = same_as(ImageOptions, "no_data")
    keep_fill_values: bool | None = same_as(ImageOptions, "keep_fill_values")


def _options_of(group: type[SegmenterOptions], keywords: dict[str, Any]) -> SegmenterOptions:
    if isinstance(keywords.get("checkpoint"), nn.Module):
        if keywords.get("model") is not None:
            raise TypeError("the network is given twice; leave out model=")
        keywords["model"] = keywords.pop("checkpoint")
    return options_of(group, keywords)


class Segmenter:
    """Gives the labels and maps of one image in memory, as `predict` would for its file.

    It takes `predict`'s keywords for the network, and loads that once. A network that is given is copied, so
    later changes to it are not seen. Use a segmenter from one thread at a time.

    >>> segmenter = su.Segmenter(network, normalization="unit", one_pass=True)
    >>> segmenter(torch.zeros(16, 24, 3).byte().numpy()).labels.shape
    torch.Size([1, 16, 24])
    """

    @initialized_by(SegmenterOptions, _options_of)
    def __init__(self, options: SegmenterOptions) -> None:
        self._options = options
        device = resolve_device(options.device)
        self._pipeline = Pipeline(options.group(PredictOptions), device, None, options.calibration)
        self._tried: set[np.dtype] = set()

    @property
    def classes(self) -> ClassTable:
        """The names of the classes, in the order that `labels` counts them. `classes.ids` has their ids."""
        return self._pipeline.source.classes

    def __call__(self, image: np.ndarray | Image.Image) -> Prediction:
        """For an `(H, W, C)` or `(H, W)` array as it was read, in RGB, or a PIL image. The batch has one.

        A 3D network takes an array of one more axis.
        """
        source, options = self._pipeline.source, self._options
        item = ArrayItem.of(image, source.predictor.dims, source.spec.in_channels)
        item = replace(item, no_data=options.no_data, keep_fill_values=options.keep_fill_values)
        # What `predict` checks once for a folder, such as the scale of each type of pixel.
        if item.array.dtype not in self._tried and self._pipeline.try_out([item]):
            self._tried.add(item.array.dtype)
        return self._pipeline.predict(item)
