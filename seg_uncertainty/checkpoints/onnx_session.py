"""An ONNX model in ONNX Runtime, fed in its own layout and type."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.checkpoints.onnx_file import OnnxFile, import_runtime
from seg_uncertainty.core.errors import InputError, ModelError

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_TYPES = {"float": torch.float32, "float16": torch.float16, "double": torch.float64, "uint8": torch.uint8}
# Beside a free first axis, a last one that is no longer than this holds channels.
_FEW_CHANNELS = 16


class OnnxSession:
    """Runs a model on `(B, C, *spatial)` images, on the GPU of number `gpu` if the runtime can.

    `batch` and each of `sides` are None where they are free. `device` is where it really runs.
    """

    def __init__(self, file: OnnxFile, gpu: int | None, in_channels: int | None) -> None:
        self.sha256, self.endings, self.operators = file.sha256, file.endings, file.operators
        self._session = _open(file, gpu)
        on_gpu = _CUDA in self._session.get_providers()
        self.device = torch.device("cuda", gpu or 0) if on_gpu else torch.device("cpu")
        self._input = _only_input(self._session.get_inputs())
        self.dtype = _TYPES[_type_of(self._input)]
        self.batch, *axes = (n if isinstance(n, int) and n > 0 else None for n in self._input.shape)
        self.channels_last = _has_channels_last(axes, in_channels)
        declared = axes.pop(-1 if self.channels_last else 0)
        if not (channels := declared or in_channels):
            raise ModelError("the model does not say how many channels it takes; give --in-channels")
        if in_channels not in (None, channels):
            raise ModelError(f"the model takes {channels} channels, and --in-channels is {in_channels}")
        self.channels, self.sides = channels, tuple(axes)

    def __str__(self) -> str:
        shape = " × ".join(str(n) if isinstance(n, int) and n > 0 else "any" for n in self._input.shape)
        order = "last" if self.channels_last else "first"
        return f"{str(self.dtype).removeprefix('torch.')} of {shape}, channels {order}"

    def run(self, images: Tensor, names: Sequence[str]) -> dict[str, Any]:
        """These outputs as the model lays them out, for up to `batch` images."""
        count, images = len(images), images.cpu()
        if self.batch and count < self.batch:
            images = images[torch.arange(self.batch) % count]
        images = _as_bytes(images) if self.dtype == torch.uint8 else images.to(self.dtype)
        fed = (images.movedim(1, -1) if self.channels_last else images).contiguous().numpy()
        try:
            outputs = self._session.run(names, {self._input.name: fed})
        except Exception as error:  # the runtime's errors share no other base
            if re.search("Failed to allocate memory|bad.alloc", str(error)):
                raise MemoryError from error
            raise
        return {name: _rows(output, count, len(fed)) for name, output in zip(names, outputs, strict=True)}


def has_cuda() -> bool:
    return _CUDA in import_runtime().get_available_providers()


def _open(file: OnnxFile, gpu: int | None) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Torch's threads work between its passes, and would have to share the cores with threads that spin.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # each error also comes as an exception
    providers = [_CPU] if gpu is None else [(_CUDA, {"device_id": gpu}), _CPU]
    try:
        session = runtime.InferenceSession(file.content or str(file.path), options, providers=providers)
    except Exception as error:
        raise ModelError(
            f"ONNX Runtime {runtime.__version__} cannot load it ({str(error).strip():.400}); "
            "copy or export it again, or upgrade the runtime"
        ) from error
    session.disable_fallback()  # or a failed pass would move it to the CPU, unannounced
    return session


def _type_of(given: Any) -> str:
    return given.type.removeprefix("tensor(").removesuffix(")")


def _only_input(inputs: Sequence[Any]) -> Any:
    if len(inputs) != 1:
        raise ModelError(
            f"the model has {len(inputs)} inputs ({', '.join(each.name for each in inputs):.200}), and only "
            "an image can be given; export it with the others as constants"
        )
    [image] = inputs
    if _type_of(image) not in _TYPES or len(image.shape) not in (4, 5):
        raise ModelError(
            f"the model takes {image.type} of the shape {image.shape}; export it for float or uint8 images, "
            "with a batch axis, a channel axis and two or three others"
        )
    return image


def _has_channels_last(axes: Sequence[int | None], in_channels: int | None) -> bool:
    """`axes` follow the batch. The channels are the end that `in_channels` names, or else the likelier."""
    first, last = axes[0], axes[-1]
    if in_channels and in_channels in (first, last):
        return first != in_channels
    if first is None or last is None:
        return last is not None and (axes[-2] is None or last <= _FEW_CHANNELS)
    if min(first, last) > _FEW_CHANNELS and (first == axes[1]) != (last == axes[-2]):
        return first == axes[1]  # many bands, and a square
    return last < first


def _as_bytes(images: Tensor) -> Tensor:
    pixels = images.round()
    low, high = map(float, pixels.aminmax())
    if not 0 <= low <= high <= 255:
        raise InputError(
            f"the model takes pixels from 0 to 255, and the image has {low:g} to {high:g}; convert it to 8 "
            "bits, or give what to divide it by, such as --max-value 257 for 16 bits"
        )
    return pixels.to(torch.uint8)


def _rows(output: Any, count: int, fed: int) -> Any:
    """A numeric output as a tensor, without the images that only filled the batch."""
    if not isinstance(output, np.ndarray) or output.dtype.kind not in "biuf":
        return output
    return torch.from_numpy(output[:count] if output.shape[:1] == (fed,) else output)
