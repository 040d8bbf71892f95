"""The statistics that a network's batch norm stores, and how well they fit some images."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.models.inspection import on_trial

_KINDS = (nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# The first layers see how a picture was taken. Later ones also see which classes it shows.
_EARLY_LAYERS = 3


def batch_norms(model: nn.Module) -> dict[str, Any]:
    """The layers that store statistics, by name."""
    layers = model.named_modules()
    return {name: each for name, each in layers if isinstance(each, _KINDS) and each.track_running_stats}


def renew_statistics(model: nn.Module, batches: Iterable[Tensor]) -> float:
    """Replace the statistics by those of the batches, with dropout off, and return how far they moved.

    That is the symmetric KL divergence between the old and the new Gaussian of a typical channel, in the
    early layer where it is greatest.
    """
    old: dict[Any, tuple[Tensor, Tensor]] = {}  # in the order in which the layers run

    def begin(layer: Any, _: object) -> None:
        if layer not in old:
            old[layer] = layer.running_mean.clone(), layer.running_var.clone()
            layer.reset_running_stats()

    with on_trial(model), ExitStack() as stack:
        for layer in batch_norms(model).values():
            stack.callback(setattr, layer, "momentum", layer.momentum)
            stack.enter_context(layer.register_forward_pre_hook(begin))
            layer.momentum = None  # a plain mean over the batches
            layer.training = True
        for batch in batches:
            model(batch)
    early = list(old)[:_EARLY_LAYERS]
    return max((_divergence(layer, *old[layer]) for layer in early), default=0.0)


def _divergence(layer: Any, mean: Tensor, variance: Tensor) -> float:
    before, after = variance + layer.eps, layer.running_var + layer.eps
    gap = (mean - layer.running_mean).square()
    return torch.median(((before + gap) / after + (after + gap) / before) / 2 - 1).item()
