"""Refusing added dropout that spoils the labels, where there are no masks to show that it does.

`models/dropout.py` adds the dropout, as `checkpoints/networks.py` loads the network.
"""

from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.inference.predictor import Predictor, WithSinglePass

# Of IoU, over all classes and for any one. Dropout that does no harm still moves the outlines a little.
_MOST_LOSS, _MOST_CLASS_LOSS = 0.1, 0.5
# The IoU of a class with a smaller share of the pixels, or fewer, is mostly chance.
_LEAST_SHARE, _LEAST_PIXELS = 0.002, 32


def check_added_dropout(predictor: Predictor, crops: Iterable[Tensor]) -> None:
    """Hold the sampled labels of a few crops against the network's ordinary pass.

    Both are scored by the ordinary pass's probabilities, so a change where it is unsure costs little.
    """
    counts = []
    for crop in crops:
        with suppress(InputError):  # that image is named when its turn comes
            counts.append(_expected_counts(WithSinglePass(predictor).predict(crop)))
    if not counts:
        return
    hits, true, labelled = torch.stack(counts).sum(dim=0)
    area = labelled.amax(dim=0)
    counted = area >= max(_LEAST_PIXELS, _LEAST_SHARE * float(labelled[0].sum()))
    ordinary, sampled = (hits / (true + labelled - hits).clamp_min(1))[:, counted]
    losses = ordinary - sampled
    if losses.mean() > _MOST_LOSS or (losses > _MOST_CLASS_LOSS).any():
        raise ModelError(
            f"the added dropout spoils the labels: a class loses about {100 * losses.max():.0f} points of "
            "IoU against the network's ordinary pass; lower --add-dropout, let place-dropout choose the "
            "sites and the rate, or leave it out and give --one-pass or --flips"
        )


def _expected_counts(prediction: Prediction) -> Tensor:
    """`(3, 2, K)`: the hits, true pixels and labelled pixels of the ordinary and the sampled labels."""
    truth = prediction.single_pass_probs
    assert truth is not None
    classes, counts = truth.shape[1], []
    true = truth.transpose(0, 1).flatten(1).sum(dim=1)
    for labels in (truth.argmax(dim=1), prediction.labels):
        chances = truth.gather(1, labels[:, None]).flatten()
        hits = labels.flatten().bincount(chances, minlength=classes)
        counts.append(torch.stack([hits, true, labels.flatten().bincount(minlength=classes)]))
    return torch.stack(counts, dim=1).double().cpu()
