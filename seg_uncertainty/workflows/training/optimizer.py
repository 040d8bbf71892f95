"""AdamW in one cycle. The learning rate is a function of the step, so the schedule has no state to save."""

import math

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.settings.train import TrainSettings
from seg_uncertainty.models.bayesian import variational_parameters

_WARM_UP = 0.15


def one_cycle(step: int, steps: int) -> float:
    """The share of the peak rate: a straight rise, then half a cosine down. No step gets 0."""
    rise = math.ceil(_WARM_UP * steps)
    if step < rise:
        return (step + 1) / rise
    return (1 + math.cos(math.pi * (step + 1 - rise) / (steps + 1 - rise))) / 2


class Optimizer:
    """Weight decay stays off biases and norms, and off μ and ρ, which the prior regularises."""

    def __init__(self, model: nn.Module, settings: TrainSettings) -> None:
        self._steps = settings.steps
        self._peak = settings.learning_rate or (2e-3 if settings.init is None else 2e-4)
        means, rhos = map(set, variational_parameters(model))
        groups: list[list[nn.Parameter]] = [[], [], []]
        for parameter in model.parameters():
            if parameter.requires_grad:
                groups[2 if parameter in rhos else int(parameter in means or parameter.ndim < 2)].append(
                    parameter
                )
        if not any(groups):
            raise ModelError("the network has no weights that require a gradient; unfreeze some")
        self._adam = torch.optim.AdamW(
            [
                {"params": groups[0], "weight_decay": settings.weight_decay},
                {"params": groups[1]},
                # ρ is a logarithm with small, noisy gradients: it needs a high rate for the whole run, and
                # the usual epsilon would be as large as the pull of the prior.
                {"params": groups[2], "lr": settings.rho_learning_rate, "eps": 1e-14},
            ],
            betas=(0.9, 0.99),
            weight_decay=0.0,
            fused=True,
        )

    def step(self, loss: Tensor, step: int) -> float:
        """Descend `loss`, and return the learning rate that was used."""
        rate = self._peak * one_cycle(step, self._steps)
        for group in self._adam.param_groups[:2]:
            group["lr"] = rate
        loss.backward()
        self._adam.step()
        self._adam.zero_grad()
        return rate

    def state(self) -> dict[str, Tensor]:
        held = self._adam.state_dict()["state"]
        return {
            f"{index}.{name}": tensor for index, tensors in held.items() for name, tensor in tensors.items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        parameters = [parameter for group in self._adam.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            if f"{index}.step" in tensors:
                state = self._adam.state[parameter]
                state["step"] = tensors[f"{index}.step"].to(parameter.device, copy=True)
                for name in ("exp_avg", "exp_avg_sq"):
                    # The fused kernel walks memory, so each moment must have its parameter's strides.
                    state[name] = torch.empty_like(parameter).copy_(tensors[f"{index}.{name}"])
