"""AdamW or SGD. The learning rate is a function of the step, so the schedule has no state to save."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.options.training import TrainOptions
from seg_uncertainty.models import methods
from seg_uncertainty.models.bayesian import variational_parameters

_WARM_UP = 0.15


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak rate: a straight rise, then half a cosine down. No step gets 0."""
    rise = math.ceil(_WARM_UP * steps)
    if step < rise:
        return (step + 1) / rise
    return (1 + math.cos(math.pi * (step + 1 - rise) / (steps + 1 - rise))) / 2


class Optimizer:
    """Updates the weights. Decay stays off biases and norms, and off μ and ρ, which have a prior."""

    def __init__(self, model: nn.Module, settings: TrainOptions) -> None:
        self._model, self._steps, self._cycles = model, settings.steps, settings.schedule == "one-cycle"
        self._peak = settings.learning_rate or (2e-3 if settings.init is None else 2e-4)
        means, rhos = map(set, variational_parameters(model))
        groups: list[list[nn.Parameter]] = [[], [], []]
        for parameter in methods.parameters(model):
            if parameter.requires_grad:
                groups[2 if parameter in rhos else int(parameter in means or parameter.ndim < 2)].append(
                    parameter
                )
        if not any(groups):
            raise ModelError("the network has no weights that require a gradient; unfreeze some")
        decayed: dict[str, Any] = {"params": groups[0], "weight_decay": settings.weight_decay}
        self._rule: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._rule = torch.optim.SGD([decayed, {"params": groups[1]}], momentum=0.9)
        else:
            # ρ is a logarithm with small, noisy gradients: it needs a high rate for the whole run, and the
            # usual epsilon would be as large as the pull of the prior.
            spreads = {"params": groups[2], "lr": settings.rho_learning_rate, "eps": 1e-14}
            self._rule = torch.optim.AdamW(
                [decayed, {"params": groups[1]}, spreads], betas=(0.9, 0.99), weight_decay=0.0, fused=True
            )

    def step(self, loss: Tensor, step: int) -> float:
        """Descend `loss`, and return the learning rate that was used."""
        rate = self._peak * (one_cycle(step, self._steps) if self._cycles else 1)
        for group in self._rule.param_groups[:2]:
            group["lr"] = rate
        loss.backward()
        self._rule.step()
        methods.call(self._model, "zero_grad")
        return rate

    def state(self) -> dict[str, Tensor]:
        held = self._rule.state_dict()["state"]
        return {f"{index}.{name}": tensor for index in held for name, tensor in held[index].items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        parameters = [parameter for group in self._rule.param_groups for parameter in group["params"]]
        for key, tensor in tensors.items():
            index, name = key.split(".")
            parameter = parameters[int(index)]
            # The fused kernel walks memory, so each moment must have its parameter's strides.
            like = parameter.new_empty((), dtype=tensor.dtype) if name == "step" else parameter
            self._rule.state[parameter][name] = torch.empty_like(like).copy_(tensor)
