"""Running a self-taught second opinion: its judges are weighed against the network, pixel by pixel."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from seg_uncertainty.core.prediction import most_probable
from seg_uncertainty.second_opinion.answered import Answered
from seg_uncertainty.second_opinion.encoder import PatchScale
from seg_uncertainty.second_opinion.features import Encode
from seg_uncertainty.second_opinion.opinion import ReadWindow, TileReader
from seg_uncertainty.second_opinion.probe import CELLS
from seg_uncertainty.second_opinion.references import picture_id
from seg_uncertainty.second_opinion.self_taught import FLOOR, SURROUNDINGS, SelfTaught, floored_log, shares_of
from seg_uncertainty.second_opinion.smoothing import along_edges, smoothed, steps_up_to

# The longest step, in patches, of the wider of two averages within the picture's edges.
_WITHIN_EDGES = 1.2
# The opinions after so many are wide averages. Those would wear thin objects away, so they suggest nothing.
_SUGGESTING = 4
# For those averages, a colour difference of this many of a typical picture's standard deviations is an edge.
_EDGE = 0.3


class Judgement(NamedTuple):
    """`probs` `(B, K, *spatial)` are those of all opinions together, and `suggested` their labels.

    Where answers have taught, `calibrated_probs` are each class's chance of being the true one.
    """

    probs: Tensor
    suggested: Tensor
    calibrated_probs: Tensor | None = None

    def to(self, device: torch.device) -> "Judgement":
        calibrated = None if self.calibrated_probs is None else self.calibrated_probs.to(device)
        return Judgement(self.probs.to(device), self.suggested.to(device), calibrated)


def maps_given(*, answers: bool) -> tuple[str, ...]:
    return ("error_probability", "disagreement") if answers else ("disagreement",)


class SelfTaughtModel:
    """A self-taught second opinion that is ready to run on a device.

    Attributes:
        device: Where `opinions` and `judge` take their tensors.
        weights: Of the `opinions`, by how far the folder lets each judge be trusted.
    """

    def __init__(
        self,
        judges: SelfTaught,
        scale: PatchScale,
        encode: Encode,
        device: torch.device,
        answered: Answered | None = None,
    ) -> None:
        self.scale, self.answered = scale, answered.to(device) if answered else None
        self._judges, self._encode, self.device = judges.to(device), encode, device
        self.maps = maps_given(answers=answered is not None)
        self._contrast = float(judges.contrast)
        probe, vote = judges.trust.tolist()
        # Where the vote's objections are not backed, the probe's are unlikely to be worth much either.
        self.weights = [1.0, (0.25 + 0.3 * vote) * probe, 1.4 * vote, 0.4 * vote, 0.5 * vote, 0.4 * probe]

    def reader(self, shape: tuple[int, ...], picture: ReadWindow) -> ReadWindow:
        """Reads K logits of the probe, K of the vote, and K of any answers, as `(B, ..., *window)`."""
        count = (3 if self.answered else 2) * len(self._judges.biases)
        return TileReader(shape, picture, self.scale, self._fields, count, self.device)

    def looks_reader(self, shape: tuple[int, ...], picture: ReadWindow) -> ReadWindow:
        """Reads `(1, D, *window)`: the features by which places are compared."""

        def looks(pictures: Tensor, patches: tuple[int, int]) -> Tensor:
            return self._judges.looks(self._encode(pictures, patches)).movedim(-1, 1)

        return TileReader(shape, picture, self.scale, looks, len(self._judges.whitening), self.device)

    def reach(self, shape: tuple[int, ...]) -> int:
        """The pixels of context that `opinions` needs on each side."""
        return sum(self._steps(shape, SURROUNDINGS))

    def opinions(
        self, probs: Tensor, logits: Tensor, picture: Tensor, shape: tuple[int, ...]
    ) -> Iterator[Tensor]:
        """The log probabilities of each opinion in turn, in a window of an input of this shape.

        They are the network's, the probe's and the vote's, and then three averages of the network's: near and
        wide within the picture's edges, and wider across them. `probs` are 0 where there is no data, and
        `logits` are the reader's.
        """
        labels = most_probable(probs)[1].unsqueeze(1)
        yield floored_log(probs)
        # A judge that seldom recognises a class, such as a thin or a rare one, is lenient with that label.
        for own, recall in zip(logits.split(probs.shape[1], dim=1), self._judges.recall, strict=False):
            yield floored_log(own.softmax(dim=1)).scatter_add_(1, labels, -recall.log()[labels])
        guide = picture / (_EDGE * self._contrast + 1e-6)
        steps = self._steps(shape, _WITHIN_EDGES)
        near = smoothed(probs, steps[:-1], guide)
        yield floored_log(shares_of(near))
        yield floored_log(shares_of(smoothed(near, steps[-1:], guide)))
        yield floored_log(shares_of(smoothed(probs, self._steps(shape, SURROUNDINGS))))

    def judge(self, probs: Tensor, logits: Tensor, picture: Tensor, shape: tuple[int, ...]) -> Judgement:
        """A weighted geometric mean of the opinions. With no trust, it gives the network's probabilities."""
        probs = probs.nan_to_num(0.0)
        total, taught = torch.zeros_like(probs), None
        if self.answered:
            taught = self.answered.logits_of_network(probs).add_(logits[:, -probs.shape[1] :])
        for index, logs in enumerate(self.opinions(probs, logits, picture, shape)):
            if index == _SUGGESTING:
                suggested = most_probable(total)[1]
            total.add_(logs, alpha=self.weights[index])
            if self.answered and taught is not None:
                taught.addcmul_(logs, self.answered.weights[index])
        mean = shares_of(total.div_(sum(self.weights)).exp_().sub_(FLOOR).clamp_min_(0))
        if taught is None:
            return Judgement(mean, suggested)
        return Judgement(mean, most_probable(taught)[1], taught.softmax(dim=1))

    def _steps(self, shape: tuple[int, ...], patches: float) -> list[int]:
        return steps_up_to(patches * self.scale.side_in(shape[:2]))

    def _fields(self, pictures: Tensor, patches: tuple[int, int]) -> Tensor:
        fields = []
        with torch.autocast(self.device.type, enabled=False):
            encoded = self._encode(pictures, patches).flatten(1, 2)
            for picture, features in zip(pictures.split(1), encoded, strict=True):
                ids = torch.full((len(features),), picture_id(picture, patches))
                logits = self._judges.logits(features, ids).flatten(1).T.unflatten(1, patches)
                cells = F.pixel_shuffle(logits[None], CELLS)
                if self.answered:
                    taught = self.answered.logits_of_looks(self._judges.looks(features))
                    taught = taught.T.unflatten(1, patches)[None]
                    taught = F.interpolate(taught, scale_factor=CELLS, mode="bilinear")
                    cells = torch.cat([cells, taught], dim=1)
                fields.append(cells)
            return along_edges(torch.cat(fields), pictures.to(self.device))
