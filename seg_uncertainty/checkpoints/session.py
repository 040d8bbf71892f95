"""A finished model that runs as it is, fed in its own layout and type."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.sampling.provenance import Statistic

# Beside a free first axis, a last one that is no longer than this holds channels.
_FEW_CHANNELS = 16


class Session:
    """Runs a model on `(B, C, *spatial)` images. A kind of file sets the attributes, and writes `_execute`.

    Attributes:
        sha256: Of the model's files.
        runtime: What runs it.
        device: Where it really runs.
        endings: How each output was made: by "softmax", "sigmoid" or "clamp", as "labels", or None.
        statistic: What it takes from the whole image. This and `endings` are known after the first run.
        batch, sides: Each is None where it is free.
        longest_side: The most that a free side may be, if the model sets a limit.
    """

    sha256: str
    runtime: str
    device: torch.device
    endings: dict[str, str | None]
    statistic: Statistic
    longest_side: int | None = None

    def __init__(self, shape: Sequence[object], dtype: torch.dtype, in_channels: int | None) -> None:
        """`shape` is that of its input, with anything but a length where an axis is free."""
        self.dtype = dtype
        self._shape = [n if isinstance(n, int) and n > 0 else None for n in shape]
        self.batch, *axes = self._shape
        self.channels_last = _has_channels_last(axes, in_channels)
        declared = axes.pop(-1 if self.channels_last else 0)
        if not (channels := declared or in_channels):
            raise ModelError("the model does not say how many channels it takes; give --in-channels")
        if in_channels not in (None, channels):
            raise ModelError(f"the model takes {channels} channels, and --in-channels is {in_channels}")
        self.channels, self.sides = channels, tuple(axes)

    def __str__(self) -> str:
        shape = " × ".join(str(length or "any") for length in self._shape)
        order = "last" if self.channels_last else "first"
        return f"{str(self.dtype).removeprefix('torch.')} of {shape}, channels {order}"

    def within_limit(self, side: int, multiple: int) -> int:
        """`side`, or less if the model could not take it once it is padded to a multiple."""
        if self.longest_side is None:
            return side
        return min(side, self.longest_side - self.longest_side % multiple or self.longest_side)

    def run(self, images: Tensor, names: Sequence[str] = ()) -> dict[str, Any]:
        """These outputs, or else all, as the model lays them out, for up to `batch` images."""
        count = len(images)
        if self.batch and count < self.batch:
            images = images[torch.arange(self.batch) % count]
        images = _as_bytes(images) if self.dtype == torch.uint8 else images.to(self.dtype)
        fed = (images.movedim(1, -1) if self.channels_last else images).contiguous()
        return {name: _rows(output, count, len(fed)) for name, output in self._execute(fed, names).items()}

    def _execute(self, fed: Tensor, names: Sequence[str]) -> dict[str, Any]:
        raise NotImplementedError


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
    """An output without the images that only filled the batch."""
    return output[:count] if isinstance(output, Tensor) and output.shape[:1] == (fed,) else output
