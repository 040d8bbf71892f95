"""What one pass on a small blank image shows about a network of unknown design."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from seg_uncertainty.models import methods
from seg_uncertainty.models.inputs import CONVOLUTIONS, input_channels, spatial_dims, unwrap
from seg_uncertainty.models.outputs import OutputKey, chosen_output, main_output


@dataclass(frozen=True)
class Trial:
    in_channels: int
    logits: int | None  # None where the output is not a map
    layers: list[nn.Module]  # the convolutions and linear layers, in the order in which they ran


@contextmanager
def on_trial(model: nn.Module) -> Iterator[list[Any]]:
    """Eval mode and a forked generator, both undone afterwards.

    Yields a list that receives the convolutions and linear layers as they run.
    """
    layers: list[nn.Module] = []
    gpus = {weight.device for weight in methods.parameters(model) if weight.is_cuda}
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(list(gpus)):
        for module in methods.modules(model):
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            if isinstance(module, (*CONVOLUTIONS, nn.Linear)):
                stack.enter_context(module.register_forward_hook(lambda layer, *_: layers.append(layer)))
        yield layers


def trial_pass(model: nn.Module, in_channels: int | None = None, key: OutputKey = None) -> Trial | None:
    """None for a network that needs some other input."""
    model = unwrap(model)
    if any(map(nn.parameter.is_lazy, methods.parameters(model))):
        return None  # a pass would fix their sizes
    side = (32, 32, 32) if spatial_dims(model) == 3 else (64, 64)
    weight = next(methods.parameters(model), torch.zeros(0))
    with on_trial(model) as layers:
        # The convolution that is declared first need not be the one that sees the image.
        for channels in [in_channels] if in_channels else dict.fromkeys([input_channels(model) or 3, 3, 1]):
            layers.clear()
            try:
                output = main_output(chosen_output(model(weight.new_zeros(1, channels, *side)), key))[0]
            except Exception:  # the sampler reports real faults, on real images
                continue
            logits = {2: output.shape[1:2].numel(), 1: 1}.get(output.ndim - len(side))
            return Trial(channels, logits, list(dict.fromkeys(layers)))
    return None
