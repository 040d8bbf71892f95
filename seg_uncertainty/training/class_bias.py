"""Undoing what class weights do to the areas that a network draws.

Weights make a network learn rare classes sooner, and also make it draw them too large. After the last step,
each class's bias is moved until the class has the same area in the labels as in the training masks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.console import note, waiting
from seg_uncertainty.models import methods
from seg_uncertainty.models.inspection import on_trial
from seg_uncertainty.training.objective import Forward, WholeImages, each_problem

# The pixels that are predicted: a share of those that training saw, between a least and a most.
_SHARE, _FEWEST_PIXELS, _MOST_PIXELS = 0.25, 2**20, 2**25
_KEPT_LOGITS = 2**22
_ROUNDS = 4
# No bias moves further than this many times the logarithm of the greatest ratio of two weights.
_REACH = 2.0
_NUDGE = 1e-3


@dataclass(frozen=True)
class ClassBias:
    """The parameter of a network that is added to its logits."""

    parameter: nn.Parameter
    one_logit: bool  # each entry is the lead of a class over its background

    def add(self, offsets: Tensor) -> None:
        """`offsets` is `(problems, K)`, as `Forward` arranges the logits."""
        change = offsets[:, 1] - offsets[:, 0] if self.one_logit else offsets.flatten()
        # A noise head has one more entry, at the end.
        self.parameter.data[: len(change)] += change.to(self.parameter)


def find_class_bias(forward: Forward, shape: tuple[int, ...]) -> ClassBias | None:
    """Found by trial on an input of that shape, so that it serves any network. `forward` is in float32."""
    # Faint, so that an untrained network's probabilities do not saturate.
    example = 0.1 * torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))

    def logits() -> Tensor:
        return forward(example, example.shape[2:])[0].flatten(2).cpu()

    with on_trial(forward.model):
        before = logits()
        problems, classes = before.shape[:2]
        # Neighbours differ widely, and no two are the same.
        offsets = (torch.arange(problems * classes) * 1.236 % 2).view(problems, classes)
        for bias in _candidates(forward.model, problems, classes):
            original = bias.parameter.detach().clone()
            bias.add(offsets)
            miss = logits() - before - offsets[..., None]
            bias.parameter.copy_(original)
            if (miss - miss[:, :1]).abs().median(dim=2).values.max() < 0.05:
                return bias
    return None


def _candidates(model: nn.Module, problems: int, classes: int) -> Iterator[ClassBias]:
    for parameter in reversed(list(methods.parameters(model))):
        if parameter.ndim != 1 or not parameter.requires_grad:
            continue
        if problems == 1 and len(parameter) - classes in (0, 1):
            yield ClassBias(parameter, one_logit=False)
        if classes == 2 and len(parameter) - problems in (0, 1):
            yield ClassBias(parameter, one_logit=True)


@dataclass(frozen=True)
class PixelRows:
    """A weighted sample of labelled pixels: `logits (N, K)`, `truth (N,)`, and how many each stands for."""

    logits: Tensor
    truth: Tensor
    counts: Tensor

    @classmethod
    def drawn(cls, logits: Tensor, labels: Tensor, about: float, generator: torch.Generator) -> "PixelRows":
        """As many from each pair of a true and a predicted class, so that rare classes are measured well."""
        known = (labels != VOID).cpu()
        rows, truth = logits.cpu().movedim(1, -1)[known], labels.cpu()[known]
        pairs = truth * rows.shape[1] + rows.argmax(dim=1)
        sizes = pairs.bincount()
        chances = (about / sizes.count_nonzero() / sizes[pairs]).clamp_max(1)
        kept = torch.rand(len(rows), generator=generator) < chances
        return cls(rows[kept], truth[kept], 1 / chances[kept].double())

    @classmethod
    def joined(cls, samples: list["PixelRows"]) -> "PixelRows":
        return cls(
            torch.cat([sample.logits for sample in samples]),
            torch.cat([sample.truth for sample in samples]),
            torch.cat([sample.counts for sample in samples]),
        )

    def areas(self, labels: Tensor) -> Tensor:
        return labels.bincount(self.counts, minlength=self.logits.shape[1])

    def area_ratios(self, offsets: Tensor) -> Tensor:
        """The predicted area over the true one, for each class that the masks show."""
        true = self.areas(self.truth)
        return (self.areas((self.logits + offsets).argmax(dim=1)) / true)[true > 0]


def matching_offsets(sample: PixelRows, limit: float) -> Tensor:
    """What to add to each class's logit for its true area. The commonest class, and absent ones, get 0."""
    true = sample.areas(sample.truth)
    offsets = torch.zeros(len(true))
    order = [label for label in true.argsort(descending=True, stable=True).tolist() if true[label] > 0]
    for _ in range(_ROUNDS):
        for label in order[1:]:
            others = sample.logits + offsets
            others[:, label] = -math.inf
            # The class wins a pixel once its offset is above that pixel's gap.
            gaps, places = (others.amax(dim=1) - sample.logits[:, label]).sort()
            areas = torch.cat([true.new_zeros(1), sample.counts[places].cumsum(0)])
            last = torch.searchsorted(areas[1:], true[label]).clamp_max(len(gaps) - 1)
            # Many pixels may share that gap, and are then won or lost together.
            choices = torch.stack([offsets[label], gaps[last] - _NUDGE, gaps[last] + _NUDGE])
            choices = choices.clamp(-limit, limit)
            misses = (areas[torch.searchsorted(gaps, choices)] - true[label]).abs()
            offsets[label] = choices[misses.argmin()]
    return offsets


def match_areas(bias: ClassBias, images: WholeImages, weights: Tensor, trained_pixels: int) -> None:
    """Move the biases of a network in eval mode. `weights` are the loss's, for each problem in turn."""
    pixels = min(max(int(_SHARE * trained_pixels), _FEWEST_PIXELS), _MOST_PIXELS, images.pixels)
    rows_per_pixel = _KEPT_LOGITS / len(weights) / pixels

    def sample(passes: Iterator[tuple[Tensor, Tensor]]) -> list[PixelRows]:
        generator = torch.Generator().manual_seed(0)
        windows, seen = [], 0
        for logits, labels in passes:
            about = rows_per_pixel * labels.numel()
            problems = each_problem(logits, labels, weights)
            windows.append([PixelRows.drawn(own, truth, about, generator) for own, truth, _ in problems])
            seen += labels.numel()
            if seen >= pixels:
                break
        return [PixelRows.joined(list(each)) for each in zip(*windows, strict=True)]

    with waiting("matching the areas"):
        samples = images.reduce(sample, shuffled=True)
        if not samples:  # resizing left no labelled pixel
            return
        offsets, before, after = [], [], []
        for rows, own in zip(samples, weights.view(len(samples), -1), strict=True):
            offsets.append(matching_offsets(rows, _REACH * math.log(own.max() / own.min())))
            before += rows.area_ratios(torch.zeros(())).tolist()
            after += rows.area_ratios(offsets[-1]).tolist()
    bias.add(torch.stack(offsets))
    note(
        f"the classes had {min(before):.0%} to {max(before):.0%} of their areas in the training masks; "
        f"with their biases moved they have {min(after):.0%} to {max(after):.0%}"
    )
