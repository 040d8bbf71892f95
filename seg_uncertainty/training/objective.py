"""Running any network on labelled pixels: the loss that a step minimises, and the scores of validation."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.classes import VOID, labels_of_class
from seg_uncertainty.core.errors import ModelError, SegUncertaintyError
from seg_uncertainty.core.hardware import is_out_of_memory
from seg_uncertainty.core.input_spec import InputSpec, OutputKey
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.models import methods
from seg_uncertainty.models.bayesian import kl_divergence, variational_parameters
from seg_uncertainty.models.inspection import on_trial
from seg_uncertainty.models.losses import cross_entropy, median_frequency_weights
from seg_uncertainty.models.noise import sampled_noise_loss
from seg_uncertainty.models.outputs import chosen_output, main_output, resize_to
from seg_uncertainty.models.spectral import spectral_convolutions
from seg_uncertainty.sampling.output_reader import OutputReader, refuse_misreading, stays_bounded
from seg_uncertainty.sampling.output_shape import refuse_several
from seg_uncertainty.sampling.padding import crop_to, pad_to, padded_sizes
from seg_uncertainty.sampling.probe import ProbeResult, find_random_layers
from seg_uncertainty.sampling.switch import Root
from seg_uncertainty.training.examples import cover
from seg_uncertainty.training.inputs import SIZE_MULTIPLE, NetworkInputs
from seg_uncertainty.training.statistics import SplitStatistics

T = TypeVar("T")

_POWERS = {"none": 0.0, "sqrt-median-frequency": 0.5, "median-frequency": 1.0}
# Larger images are predicted in disjoint windows of at most this side, so that memory stays bounded.
_WINDOW = {2: 1024, 3: 96}


def probe_network(
    model: nn.Module, spec: InputSpec, crop: Sequence[int]
) -> tuple[ProbeResult, tuple[int, ...], InputSpec]:
    """One pass as the sampler makes it, and the least size, from `crop` up, that the network accepts.

    Where the kind of its output is in doubt, the `spec` comes back with how training reads it.
    """
    root, channels = Root(model, spec.output_key), spec.in_channels or 1
    generator, first = torch.Generator().manual_seed(0), None
    for size in dict.fromkeys([tuple(crop), *padded_sizes(crop, SIZE_MULTIPLE)]):
        try:
            with torch.no_grad():
                example = torch.randn(1, channels, *size, generator=generator)
                probe = find_random_layers(root, example)
            return probe, size, _with_output(spec, root, example, probe)
        except Exception as error:  # networks refuse a size with errors of every kind
            if isinstance(error, SegUncertaintyError) or is_out_of_memory(error):
                raise
            first = first or error
    reason = " ".join(str(first).split())[:200]
    raise ModelError(
        f"the network fails on a crop of shape {(channels, *crop)} ({reason}); check --crop and --in-channels"
    ) from first


def _with_output(spec: InputSpec, root: Root, example: Tensor, probe: ProbeResult) -> InputSpec:
    def run(images: Tensor) -> Tensor:
        with on_trial(root):
            return main_output(root(images))[0]

    values = probe.output
    if values.ndim < example.ndim - 1:
        return spec  # it is no map, and is refused as that
    refuse_misreading(run, example, values, guessed_logits=False)
    if spec.output or probe.activation or not stays_bounded(run, example, values):
        return spec
    # One logit that is never below 0 could not learn the background.
    one_channel = values.ndim < example.ndim or values.shape[1] == 1
    sums_to_one = torch.allclose(values.sum(dim=1), values.new_ones(()), atol=1e-3)
    return replace(spec, output="probabilities" if one_channel or sums_to_one else "logits")


def each_problem(logits: Tensor, labels: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The logits, labels and class weights of each problem that shares the pass."""
    count = len(logits) // len(labels)
    for index, own in enumerate(weights.view(count, -1)):
        truth = labels if count == 1 else labels_of_class(labels, index)
        yield logits[index::count], truth, own


class Forward:
    """Runs a network for training: in `dtype`, moved to `device`, and channels-last if it is 2D."""

    def __init__(
        self,
        model: nn.Module,
        output_reader: OutputReader,
        device: torch.device,
        dtype: torch.dtype,
        key: OutputKey = None,
        class_map: ClassMap | None = None,
    ) -> None:
        self.model = methods.call(model, "to", device)
        self.device, self._output_reader, self._dtype = device, output_reader, dtype
        self._key, self._in_doubt = key, key is None
        self._class_map = class_map
        for parameter in methods.parameters(model):
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    def __call__(self, images: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Logits `(B, K, *spatial)` of images seen padded to `size`, and a noise head's log variance.

        Overlapping classes give `(B·problems, 2, *spatial)`.
        """
        spatial = images.shape[2:]
        images = pad_to(images.to(self.device), size)
        images = images.contiguous(
            memory_format=torch.channels_last if len(size) == 2 else torch.contiguous_format
        )
        precision = torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32)
        with precision, spectral_convolutions(self.model):
            output = chosen_output(self.model(images), self._key)
        # Not from the probe: a network may return its other outputs only in training.
        if self._in_doubt:
            refuse_several(output, tuple(size))
            self._in_doubt = False
        logits, log_variance = main_output(output)
        if log_variance is not None:
            log_variance = crop_to(resize_to(log_variance.float(), size), spatial)
        logits = self._output_reader.read(logits, size, spatial).logits
        return self._class_map.add_up(logits) if self._class_map else logits, log_variance


class Objective:
    """A batch's loss. That is a mean over pixels, so the KL is divided by all the labelled pixels."""

    def __init__(
        self, forward: Forward, size: tuple[int, ...], statistics: SplitStatistics, options: TrainOptions
    ) -> None:
        self._forward, self._size = forward, size
        power = _POWERS[options.class_weights]
        pixels, present = (
            each.reshape(statistics.problems, -1)
            for each in (statistics.pixels, statistics.pixels_where_present)
        )
        weights = [median_frequency_weights(a, b, power) for a, b in zip(pixels, present, strict=True)]
        self.weights = torch.cat(weights).to(forward.device)
        self._added_to_logits: Tensor | None = None
        self._kl_factor = options.kl_temperature / int(statistics.pixels.sum())
        self._rhos = variational_parameters(forward.model)[1]

    def __call__(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """`loss`, in nats per pixel. With Bayesian weights also `likelihood`, and `kl` in nats in all."""
        logits, log_variance = self._forward(images, self._size)
        if self._added_to_logits is not None:
            added = self._added_to_logits.view(-1, logits.shape[1]).repeat(len(images), 1)
            logits = logits + added.view(*added.shape, *[1] * len(self._size))
        losses = [
            cross_entropy(own, truth, weights)
            if log_variance is None
            else sampled_noise_loss(own, log_variance, truth, weight=weights)
            for own, truth, weights in each_problem(logits, labels.to(logits.device), self.weights)
        ]
        likelihood = torch.stack(losses).mean()
        if not self._rhos:
            return {"loss": likelihood}
        kl = kl_divergence(self._forward.model)
        return {"loss": likelihood + self._kl_factor * kl, "likelihood": likelihood, "kl": kl}

    def keep_weights_out_of_logits(self) -> None:
        """A weighted loss is least at the true logits plus the weights' logarithms, so add those for it."""
        self._added_to_logits = self.weights.log()

    def median_sigma(self) -> dict[str, float]:
        """Over all Bayesian weights; empty where there are none."""
        if not self._rhos:
            return {}
        median = torch.cat([rho.detach().flatten() for rho in self._rhos]).median()
        return {"median_sigma": functional.softplus(median).item()}


class WholeImages:
    """Predicts the labelled images of a split; at `least`, the size of a crop, if the network needs that."""

    def __init__(self, inputs: NetworkInputs, forward: Forward, least: tuple[int, ...]) -> None:
        self.inputs = inputs
        self.pixels = sum(map(math.prod, inputs.shapes))
        self._forward = forward
        self._least = least
        self._fixed_size = False

    @torch.no_grad()
    def reduce(self, use: Callable[[Iterator[tuple[Tensor, Tensor]]], T], *, shuffled: bool = False) -> T:
        """What `use` makes of the logits and labels of each window. Call it in eval mode."""
        try:
            return use(self._passes(shuffled))
        except (RuntimeError, AssertionError, ValueError):
            if self._fixed_size:
                raise
            self._fixed_size = True
            return use(self._passes(shuffled))

    def _passes(self, shuffled: bool) -> Iterator[tuple[Tensor, Tensor]]:
        sides = self._least if self._fixed_size else (_WINDOW[self.inputs.dims],) * self.inputs.dims
        windows = [
            (index, window)
            for index, shape in enumerate(self.inputs.shapes)
            for window in cover(shape, (*sides, 1)[: len(shape)])
        ]
        if shuffled:
            random.Random(0).shuffle(windows)
        for index, window in windows:
            patch = self.inputs.read(index, window)
            if (patch.labels == VOID).all():
                continue
            labels = torch.tensor(patch.labels, dtype=torch.int64, device=self._forward.device)[None]
            size = sides if self._fixed_size else next(padded_sizes(labels.shape[1:], SIZE_MULTIPLE))
            yield self._forward(torch.from_numpy(patch.pixels).movedim(-1, 0)[None], size)[0], labels


class Validation:
    """Scores held-out images with one ordinary pass: dropout off, mean weights."""

    def __init__(self, images: WholeImages, weights: Tensor) -> None:
        self._images, self._weights = images, weights

    def __call__(self) -> dict[str, float]:
        """`val_loss`, weighted like the training loss, and the pooled `val_miou`. Call it in eval mode."""
        return self._images.reduce(self._score)

    def _score(self, passes: Iterator[tuple[Tensor, Tensor]]) -> dict[str, float]:
        weights = self._weights
        hits, true, predicted = torch.zeros(3, len(weights), dtype=torch.int64, device=weights.device)
        loss = 0.0
        for logits, labels in passes:
            known = labels != VOID
            for number, (own, target, weight) in enumerate(each_problem(logits, labels, weights)):
                truth, guess = target[known], own.argmax(dim=1)[known]
                loss += (cross_entropy(own, target, weight) * weight[truth].sum()).item()
                for total, values in ((hits, truth[truth == guess]), (true, truth), (predicted, guess)):
                    total += (values + number * len(weight)).bincount(minlength=len(weights))
        union = true + predicted - hits
        iou = hits[union > 0].double() / union[union > 0]
        return {"val_loss": (loss / (weights * true).sum()).item(), "val_miou": iou.mean().item()}
