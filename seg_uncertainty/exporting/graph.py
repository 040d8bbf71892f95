"""What an exported file computes: every step from an image to its maps, as one module."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.checkpoints.onnx_file import INNER
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.core.resizing import resize_images
from seg_uncertainty.exporting.maps import channel_sum, prediction_from
from seg_uncertainty.models.distilled import DistilledHead
from seg_uncertainty.models.outputs import resize_to
from seg_uncertainty.sampling.network import NetworkSampler

_OVER_CHANNELS = {"dim": 1, "keepdim": True}


def outputs_of(prediction: Prediction) -> dict[str, Tensor]:
    """A file's outputs, in their order."""
    probs = prediction.probs if prediction.calibrated_probs is None else prediction.calibrated_probs
    return {"probs": probs, "labels": prediction.labels, **prediction.maps}


class MapsGraph(nn.Module):
    """Gives a file's outputs, and then the values at the network's two ends, under names with `INNER`."""

    def __init__(
        self,
        network: NetworkSampler,
        head: DistilledHead | None,
        resize: tuple[int, ...] | None,
        calibration: Calibration | None,
        class_map: ClassMap | None = None,
    ) -> None:
        super().__init__()
        self.root, self.head = network.loop.root, head  # so that the exporter finds the weights
        self._network, self._resize, self._calibration = network, resize, calibration
        self._class_map = class_map
        self._steps, self._least = network.padding_rule()

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        seen = resize_images(image, self._resize) if self._resize else image
        with RuntimeForms():
            logits, maps = self._one_pass(seen)
        inner = {"logits": logits, **maps}
        if self._resize:
            inner["image"], spatial, small = seen, image.shape[2:], prediction_from(logits, maps, None)
            logits = resize_to(small.probs, spatial).clamp_min(1e-37).log()
            maps = {name: resize_to(small.maps[name][:, None], spatial)[:, 0] for name in maps}
        prediction = prediction_from(logits, maps, self._calibration)
        return outputs_of(prediction) | {INNER + name: value for name, value in inner.items()}

    def _one_pass(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and the maps that do not follow from them."""
        spatial, extra = image.shape[2:], list[Any]()
        for side, step in zip(spatial, self._steps, strict=True):
            least = torch.sym_max(side, self._least) if self._least > step else side
            extra[:0] = 0, (least + step - 1) // step * step - side
        padded = F.pad(image, extra, mode="replicate")
        reading = self.head.reading(self.root.model) if self.head else nullcontext(list[Tensor]())
        with self._network.loop.drawing(None), reading as projected:
            output = self.root(padded.to(self._network.dtype))
        logits, noise = self._network.output_reader.read(output, padded.shape[2:], spatial)
        if self._class_map:
            logits = self._class_map.add_up(logits)
        maps = self.head.maps(logits, projected) if self.head else {}
        return logits, maps if noise is None else maps | {"aleatoric": noise[:, 0]}


class RuntimeForms(TorchFunctionMode):
    """Restates a few of torch's functions where ONNX Runtime is slow or differs. The values stay the same."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs["mode"] == "nearest" and _doubles(args[0], kwargs["size"]):
            # With a fixed factor, the runtime stays in the layout of its fast convolutions.
            kwargs = kwargs | {"size": None, "scale_factor": 2.0}
        elif func in (F.avg_pool2d, F.avg_pool3d) and len(args) == 2 and kwargs == {"ceil_mode": True}:
            # It would count what a last window lacks as padding.
            kwargs = kwargs | {"count_include_pad": False}
        elif func in (Tensor.softmax, Tensor.log_softmax) and kwargs == {"dim": 1} and _is_map(args[0]):
            # Its own take ten times as long on any axis but the last.
            shifted = args[0] - args[0].amax(dim=1, keepdim=True)
            total = channel_sum(powers := shifted.exp())[:, None]
            return powers / total if func is Tensor.softmax else shifted - total.log()
        elif func in (Tensor.sum, Tensor.mean) and kwargs == _OVER_CHANNELS and _is_map(args[0]):
            total = channel_sum(args[0])[:, None]
            return total if func is Tensor.sum else total / args[0].shape[1]
        return func(*args, **kwargs)


def _is_map(values: Tensor) -> bool:
    return values.ndim > 3 and values.dtype == torch.float32 and isinstance(values.shape[1], int)


def _doubles(values: Tensor, size: object) -> bool:
    pairs = zip(size, values.shape[2:], strict=True) if isinstance(size, Sequence) else None
    return pairs is not None and all(statically_known_true(after == 2 * before) for after, before in pairs)
