"""The mark on a network whose outputs each have a sigmoid. Its logits cannot show that.

The mark goes wherever the network or a copy of it goes, so nothing takes a softmax of them by mistake.
"""

from torch import nn

from seg_uncertainty.models.inspection import unwrap

_MARK = "_seg_uncertainty_multilabel"


def mark_multilabel(model: nn.Module, multilabel: bool) -> None:
    if multilabel or is_multilabel(model):
        vars(unwrap(model))[_MARK] = multilabel


def is_multilabel(model: nn.Module) -> bool:
    return vars(unwrap(model)).get(_MARK, False)
