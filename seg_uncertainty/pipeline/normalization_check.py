"""Refusing an assumed normalisation that the network's own batch norm contradicts.

A batch norm layer stores the mean and variance of what it saw in training. Those of the first one depend on
little but the pixels and their scaling.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.items import Item
from seg_uncertainty.inference.crops import CROP_SIDE, CropReader, some_crops
from seg_uncertainty.models import methods
from seg_uncertainty.models.inspection import spatial_dims
from seg_uncertainty.sampling.switch import isolated, preserved, switched

# Each preset's factor on values from 0 to 1.
_RIVALS = {"unit": 1, "none": 255}
# Images of another kind can be far from the stored figures too, so a rival must be near, and much nearer.
_FAR, _NEAR, _TIMES_NEARER = 1.0, 0.5, 3


class _Reached(Exception):
    """Ends a pass at its first batch norm. Its arguments are that layer and its input."""


def check_assumed(checkpoint: Checkpoint, items: Sequence[Item]) -> None:
    """For a command that would store the assumed normalisation in a new checkpoint."""
    if checkpoint.is_assumed:
        spec, dims = checkpoint.spec, spatial_dims(checkpoint.model)
        reader = CropReader(dims, (CROP_SIDE[dims],), spec.resize or None, seed=0)
        crops = some_crops(items, partial(OpenItem, spec=spec), reader)
        check_normalization(checkpoint.model, spec.scaling, crops)


def check_normalization(network: nn.Module, assumed: Normalization, crops: Iterable[Tensor]) -> None:
    """The `crops` are `(1, C, *spatial)`, and are scaled as `assumed`."""
    modules = list(methods.modules(network))
    layers = [each for each in modules if _is_trained_batch_norm(each)]
    if not layers or not (crops := list(crops)):
        return

    def distance(inputs: Iterable[Tensor]) -> float:
        return _distance([_first_reached(network, layers, each) for each in inputs])

    shape = -1, *[1] * (crops[0].ndim - 2)
    mean, std = (crops[0].new_tensor(values).view(shape) for values in (assumed.mean, assumed.std))
    with isolated(layers[0].get_buffer("running_mean").device), preserved(network), switched(modules, ()):
        own = distance(crops)
        if not own > _FAR:
            return
        for name, factor in _RIVALS.items():
            if distance((crop * std + mean) * factor for crop in crops) < min(_NEAR, own / _TIMES_NEARER):
                raise InputError(
                    "the network states no normalisation, and the statistics of its first batch norm do not "
                    "fit the usual one; give that of its training with --normalization, or --mean and --std "
                    f"(--normalization {name} fits these images)"
                )


def _is_trained_batch_norm(module: nn.Module) -> bool:
    if not isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
        return False
    return module.running_mean is not None and bool(module.running_mean.any())


def _first_reached(network: nn.Module, layers: Sequence[nn.Module], images: Tensor) -> _Reached | None:
    def stop(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _Reached(layer, inputs[0])

    with ExitStack() as hooks, suppress(Exception):  # networks refuse a size with errors of every kind
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(stop))
        try:
            network(images.to(layers[0].get_buffer("running_mean"), copy=True))
        except _Reached as reached:
            return reached
    return None


def _distance(passes: Sequence[_Reached | None]) -> float:
    """The means' shift in standard deviations, joined with the spreads' log ratio. NaN if unknown."""
    if not (reached := [each.args for each in passes if each]):
        return torch.nan
    layer = reached[0][0]
    values = torch.cat([inputs.transpose(0, 1).flatten(1) for own, inputs in reached if own is layer], dim=1)
    variance, mean = torch.var_mean(values.float(), dim=1, correction=0)
    stored = layer.running_var.float().sum()
    shift = ((mean - layer.running_mean).square().sum() / stored).sqrt()
    return float(torch.hypot(shift, (variance.sum() / stored).log() / 2))
