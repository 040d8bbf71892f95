"""Reading any network's output as logits of the image's size."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.limits import MAX_CLASSES
from seg_uncertainty.models.outputs import check_log_variance, main_output, resize_to
from seg_uncertainty.sampling.output_shape import check_shape, refuse_cropping
from seg_uncertainty.sampling.padding import crop_to, pad_to
from seg_uncertainty.sampling.sampler import Chunk


@dataclass(frozen=True)
class OutputReader:
    """How to read one network's output. Overlapping classes give an image a two-class row for each."""

    probabilities: bool
    classes: int
    problems: int = 1

    @property
    def outputs(self) -> int:
        """The classes that a table must list."""
        return max(self.classes, self.problems)

    @classmethod
    def of(
        cls,
        probed: Tensor,
        activation: str | None,
        spatial: Sequence[int],
        output: str,
        sigmoids: bool = False,
    ) -> "OutputReader":
        """From its output for one image of the size `spatial`, and the `activation` that made that.

        `output` is "logits", "probabilities", or "auto" to find out.
        """
        values, input_rank = probed, len(spatial) + 2
        if values.ndim == input_rank - 1:
            values = values[:, None]
        if values.ndim != input_rank or len(values) != 1 or not values.is_floating_point():
            raise ModelError(
                f"the network returns {values.dtype} of shape {tuple(probed.shape)} for one image; "
                "a segmentation network returns float (B, K, *spatial); --output-key takes another output"
            )
        check_shape(probed.shape, tuple(spatial))
        channels = values.shape[1]
        if channels > MAX_CLASSES:
            raise ModelError(f"the network has {channels} classes, and the limit is {MAX_CLASSES}")
        bounded = _is_bounded(values)
        slack = 1e-3 if values.element_size() >= 4 else 3e-2
        normalised = channels > 1 and bounded and bool(((values.sum(dim=1) - 1).abs() < slack).all())
        probabilities = output == "probabilities"
        if output == "auto":
            activated = activation is not None and (activation != "clamp" or channels == 1 or sigmoids)
            probabilities = normalised or (bounded and activated)
        if probabilities and not bounded:
            raise ModelError("the network's output is not between 0 and 1; pass output='logits'")
        if sigmoids:
            if channels == 1:
                raise ModelError("the network has one output, so no classes overlap; leave out --multilabel")
            return cls(probabilities, 2, channels)
        if probabilities and channels > 1 and not normalised:
            raise ModelError(
                f"the network's {channels} outputs do not sum to 1, as with one sigmoid for each class; "
                "if the classes may overlap, add --multilabel (multilabel=True in su.predict and su.evaluate)"
            )
        return cls(probabilities, max(channels, 2))

    def read(self, output: Any, padded: Sequence[int], spatial: Sequence[int]) -> Chunk:
        """The logits of an image of size `spatial` that the network saw at size `padded`."""
        values, log_variance = main_output(output)
        if values.ndim == len(spatial) + 1:
            values = values[:, None]
        values = crop_to(resize_to(values.float(), padded), spatial)
        if self.problems > 1:
            values = values.flatten(0, 1)[:, None]
        if self.probabilities:
            values = values if values.shape[1] > 1 else torch.cat([1 - values, values], dim=1)
            values = values.clamp_min(1e-37).log_()
        elif values.shape[1] == 1:
            values = torch.cat([torch.zeros_like(values), values], dim=1)
        if log_variance is None:
            return Chunk(values, None)
        # The probit approximation to the mean softmax of logits with Gaussian noise. Each logit has its
        # own, so a class's lead over the mean of the others has K / (K - 1) times that variance.
        check_log_variance(log_variance, values)
        noise = crop_to(resize_to(log_variance.float(), padded), spatial).exp()
        noise = noise.repeat_interleave(self.problems, dim=0) if self.problems > 1 else noise
        return Chunk(values * (1 + math.pi / 8 * self.classes / (self.classes - 1) * noise).rsqrt_(), noise)


def refuse_misreading(
    run: Callable[[Tensor], Tensor], example: Tensor, values: Tensor, *, guessed_logits: bool
) -> None:
    """What only further passes show. `run` gives a network's output, and `values` is that of `example`."""
    dims = example.ndim - 2
    refuse_cropping(
        values.shape[-dims:], example.shape[2:], lambda size: run(pad_to(example, size)).shape[-dims:]
    )
    if guessed_logits and stays_bounded(run, example, values):
        raise ModelError(
            "the network's output stays between 0 and 1, and its layers do not show why; say what it is with "
            "--output probabilities or --output logits (output= in Python)"
        )


def stays_bounded(run: Callable[[Tensor], Tensor], example: Tensor, values: Tensor) -> bool:
    """Logits that lie between 0 and 1 by chance leave that range on an extreme input."""
    if not _is_bounded(values):
        return False
    outputs = [values]
    with suppress(Exception):  # a network may refuse such an input
        outputs += [run(example * scale).nan_to_num(0, 0, 0) for scale in (100, -100, 1e4, -1e4)]
    # A last layer that starts at 0 gives logits of 0 for any input.
    return all(map(_is_bounded, outputs)) and any(bool(output.any()) for output in outputs)


def _is_bounded(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1.001)).all())
