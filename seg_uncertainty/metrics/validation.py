"""Our metrics as a torchmetrics metric, for a validation loop. Only this module needs that library."""

import math
import zlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError, import_extra
from seg_uncertainty.core.maps import MAPS
from seg_uncertainty.core.prediction import Prediction, map_tensors
from seg_uncertainty.metrics.metric import FOREGROUND_255, channel_target, mask_labels
from seg_uncertainty.metrics.suite import MetricSuite

try:
    from torchmetrics import Metric as TorchMetric
except ImportError:  # making one then names the extra, and `from seg_uncertainty import *` still works
    TorchMetric = object  # type: ignore[assignment,misc]

_OVERALL = ("images", "miou", "mean_dice", "pixel_accuracy", "class_accuracy", "nll", "brier", "ece")
# The pixels whose entropy goes into an image's signature.
_SIGNATURE_PIXELS = 64


class UncertaintyMetrics(TorchMetric):
    """The figures of `evaluate`, as a `torchmetrics.Metric`. It needs the extra `metrics`.

    It pools all pixels of all processes. The images that a `DistributedSampler` repeats, to give each process
    as many, are counted once.

    Args:
        classes: Their number, or their names. If the masks do not count them from 0, give a dict from id to
            name, in the order of the channels, or a segmenter's `classes`.
        ignore_index: The mask value of void pixels.
        **options: Those of every `torchmetrics.Metric`, such as `process_group`.

    >>> metrics = su.UncertaintyMetrics(classes=2)
    >>> metrics.update(torch.tensor([0.25, 0.75]).view(1, 2, 1, 1), torch.ones(1, 1, 1))
    >>> metrics.compute()["ece"].item()
    0.25
    """

    is_differentiable = False
    full_state_update = True

    # The suite's sums, end to end. Counts are exact in float64 up to 9·10¹⁵.
    totals: Tensor
    # Of each process: the sums of its last image, and the signatures of its first and its last.
    last_image: Tensor
    signatures: Tensor

    def __init__(
        self, classes: int | Sequence[str] | Mapping[int, str], ignore_index: int | None = 255, **options: Any
    ) -> None:
        import_extra("torchmetrics", "metrics")
        super().__init__(**options)
        if ignore_index is not None and not isinstance(ignore_index, Integral):
            raise InputError(f"ignore_index must be a whole number or None; got {ignore_index!r}")
        self._classes, self._ignore_index = ClassTable.of(classes), ignore_index
        self._places, size = _layout(len(self._classes))
        signatures = torch.zeros(2, 1 + len(self._classes) + _SIGNATURE_PIXELS, dtype=torch.float64)
        self.add_state("totals", torch.zeros(size, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("last_image", torch.zeros(size, dtype=torch.float64), dist_reduce_fx=None)
        self.add_state("signatures", signatures, dist_reduce_fx=None)

    def update(self, prediction: Prediction | Tensor, target: Tensor) -> None:
        """Count a batch. A non-void pixel whose probabilities are NaN counts as wrong.

        Args:
            prediction: A `Prediction`, or probabilities `(B, K, *spatial)`.
            target: The classes' ids, `(B, *spatial)` or `(B, 1, *spatial)`.
        """
        if not isinstance(prediction, Prediction):
            prediction = Prediction.from_probs(prediction)
        masks = mask_labels(target, prediction.labels.shape, "the masks of a batch")
        target = self._channels_of(masks)
        is_first = not self.totals[self._places["images"]].any()

        self._count(prediction, target, self.totals)
        self.totals[self._places["pixels of 255"]] += (masks == 255).sum().item()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            if is_first:
                self.signatures[0] = _signature(prediction, target, 0)
            self.signatures[1] = _signature(prediction, target, -1)
            last = map_tensors(prediction, itemgetter(slice(-1, None)))
            self._count(last, target[-1:], self.last_image.zero_())

    def compute(self) -> dict[str, Tensor]:
        """A flat dict of scalars, for `self.log_dict`. A figure that is undefined is NaN.

        It has `miou`, `ece` and the other overall figures, `iou_CLASS` for each class, and `MAP_ap`,
        `MAP_auroc`, `MAP_aurc` and `MAP_ause` for each map, such as `entropy_ap`.
        """
        totals = self.totals
        # Gathering has stacked these two states, with a row for each process.
        if self.signatures.ndim == 3:
            for rank in _repeating_ranks(self.signatures):
                totals = totals - self.last_image[rank]
        totals = totals.cpu()
        figures = self._suite(totals).compute(self._classes, self._ignore_index)

        lacks_foreground = len(self._classes) == 2 and not figures["classes"][1]["pixels"]
        if lacks_foreground and totals[self._places["pixels of 255"]].any():
            raise InputError(FOREGROUND_255)
        return {
            name: torch.tensor(math.nan if value is None else float(value), device=self.device)
            for name, value in _flat(figures).items()
        }

    def _channels_of(self, masks: Tensor) -> Tensor:
        count, ignore = len(self._classes), self._ignore_index
        if self._classes.ids == tuple(range(count)):
            return channel_target(masks, count, ignore, "the masks of a batch")
        values, places = masks.unique(return_inverse=True)
        channels = {id: channel for channel, id in enumerate(self._classes.ids)} | {ignore: VOID}
        if stray := [value for value in values.tolist() if value not in channels]:
            raise InputError(
                f"the masks of a batch hold {stray[0]}, which is no class's id, and ignore_index is "
                f"{ignore}; change the masks' values, or pass the value that means void as ignore_index"
            )
        return masks.new_tensor([channels[value] for value in values.tolist()])[places]

    def _count(self, prediction: Prediction, target: Tensor, into: Tensor) -> None:
        suite = MetricSuite(len(self._classes))
        suite.update(prediction, target)
        for name, values in suite.sums().items():
            if name in self._places:
                into[self._places[name]] += torch.from_numpy(values).flatten().to(into)
        for score in MAPS.keys() & suite.scores:
            into[self._places[f"images with {score}"]] += suite.images
        into[self._places["images"]] += suite.images

    def _suite(self, totals: Tensor) -> MetricSuite:
        """It judges the maps that every image had."""
        images = int(totals[self._places["images"]])
        scores = [score for score in MAPS if totals[self._places[f"images with {score}"]] == images > 0]
        suite = MetricSuite(len(self._classes), scores)
        suite.images = images
        for name, values in suite.sums().items():
            values[...] = totals[self._places[name]].view(values.shape).numpy()
        return suite


def _layout(classes: int) -> tuple[dict[str, slice], int]:
    """The place of each sum in one vector, and its length. Every process needs the same, before any batch."""
    sizes = {name: values.size for name, values in MetricSuite(classes, list(MAPS)).sums().items()}
    sizes |= {f"images with {score}": 1 for score in MAPS}
    sizes |= {"images": 1, "pixels of 255": 1}
    places, end = {}, 0
    for name, size in sizes.items():
        places[name] = slice(end, end + size)
        end += size
    return places, end


def _signature(prediction: Prediction, target: Tensor, image: int) -> Tensor:
    """The checksum of one image's mask, and then a summary of its prediction that rounding hardly moves."""
    checksum = 1 + zlib.crc32(target[image].cpu().numpy().tobytes())
    shares = prediction.probs[image].flatten(1).nanmean(dim=1)
    entropy = prediction.entropy[image].flatten()
    pixels = torch.arange(_SIGNATURE_PIXELS, device=entropy.device) * len(entropy) // _SIGNATURE_PIXELS
    summary = torch.cat([shares, entropy[pixels]]).double().nan_to_num()
    return torch.cat([summary.new_tensor([checksum]), summary])


def _repeating_ranks(signatures: Tensor) -> range:
    """The processes whose last image only pads their share, from `(processes, 2, length)` signatures.

    A sampler that lacks n images gives the last n processes the first image of the first n once more.
    """
    processes = len(signatures)
    for count in range(processes - 1, 0, -1):
        first, last = signatures[:count, 0], signatures[-count:, 1]
        same_masks = torch.equal(first[:, 0], last[:, 0])
        if same_masks and torch.allclose(first[:, 1:], last[:, 1:], rtol=0.05, atol=1e-6):
            return range(processes - count, processes)
    return range(0)


def _flat(figures: dict[str, Any]) -> dict[str, float | None]:
    flat = {name: figures[name] for name in _OVERALL}
    for row in figures["classes"]:
        flat[f"iou_{row['name']}"] = row["iou"]
    groups = {name: figures.get(name, {}) for name in ("calibrated", "label_sets", "suggestions")}
    for prefix, group in (figures["error_detection"] | groups).items():
        flat |= {f"{prefix}_{name}": value for name, value in group.items() if not isinstance(value, dict)}
    return flat
