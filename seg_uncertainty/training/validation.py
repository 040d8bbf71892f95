"""Scoring held-out images with one ordinary pass: dropout off, mean weights."""

import torch

from seg_uncertainty.core.classes import VOID
from seg_uncertainty.models.losses import cross_entropy
from seg_uncertainty.sampling.boundary import padded_sizes
from seg_uncertainty.training.examples import cover
from seg_uncertainty.training.forward import Forward, each_part
from seg_uncertainty.training.inputs import SIZE_MULTIPLE, Inputs

# Larger images are scored in disjoint windows of at most this side, so that memory stays bounded.
_WINDOW = {2: 1024, 3: 96}


class Validation:
    """Scores held-out images; at `least`, the size of a training input, if the network needs that."""

    def __init__(
        self, inputs: Inputs, forward: Forward, least: tuple[int, ...], weights: torch.Tensor
    ) -> None:
        self._inputs, self._forward, self._least, self._weights = inputs, forward, least, weights
        self._fixed_size = False

    @torch.no_grad()
    def __call__(self) -> dict[str, float]:
        """`val_loss`, weighted like the training loss, and the pooled `val_miou`. Call it in eval mode."""
        try:
            return self._score()
        except (RuntimeError, AssertionError, ValueError):
            if self._fixed_size:
                raise
            self._fixed_size = True
            return self._score()

    def _score(self) -> dict[str, float]:
        weights, dims = self._weights, self._inputs.dims
        hits, true, predicted = torch.zeros(3, len(weights), dtype=torch.int64, device=weights.device)
        loss = 0.0
        sides = self._least if self._fixed_size else (_WINDOW[dims],) * dims
        for index, shape in enumerate(self._inputs.shapes):
            for window in cover(shape, (*sides, 1)[: len(shape)]):
                patch = self._inputs.read(index, window)
                labels = torch.tensor(patch.labels, dtype=torch.int64, device=weights.device)[None]
                known = labels != VOID
                if not known.any():
                    continue
                size = sides if self._fixed_size else next(padded_sizes(labels.shape[1:], SIZE_MULTIPLE))
                logits = self._forward(torch.from_numpy(patch.pixels).movedim(-1, 0)[None], size)[0]
                for part, (own, target, weight) in enumerate(each_part(logits, labels, weights)):
                    truth, guess = target[known], own.argmax(dim=1)[known]
                    loss += (cross_entropy(own, target, weight) * weight[truth].sum()).item()
                    for total, values in ((hits, truth[truth == guess]), (true, truth), (predicted, guess)):
                        total += (values + part * len(weight)).bincount(minlength=len(weights))
        union = true + predicted - hits
        iou = hits[union > 0].double() / union[union > 0]
        return {"val_loss": (loss / (weights * true).sum()).item(), "val_miou": iou.mean().item()}
