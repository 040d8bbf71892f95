"""Adam for the small models that a run fits. torch's own class takes a second to load its compiler."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """As `torch.optim.AdamW`, for tensors on one device that all take part in the loss."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float = 0.0) -> None:
        self._weights, self._weight_decay = list(weights), weight_decay
        self._means = [torch.zeros_like(each) for each in self._weights]
        self._squares = [torch.zeros_like(each) for each in self._weights]
        self._steps = [each.new_zeros(()) for each in self._weights]

    def step(self, loss: Tensor, learning_rate: float) -> None:
        # The fused kernel needs each gradient in the layout of its weight.
        gradients = [each.contiguous() for each in torch.autograd.grad(loss, self._weights)]
        with torch.no_grad():
            adam(
                self._weights,
                gradients,
                self._means,
                self._squares,
                [],
                self._steps,
                fused=True,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=learning_rate,
                weight_decay=self._weight_decay,
                eps=1e-8,
                maximize=False,
            )
