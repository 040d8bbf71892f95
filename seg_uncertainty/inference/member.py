"""One of the caller's networks, kept in step with whatever the caller does to it between calls."""

import copy
import itertools

import torch
from torch import Tensor, nn

from seg_uncertainty.models.inputs import unwrap
from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.sampling.options import Options
from seg_uncertainty.sampling.structure import structure_of


class Member:
    def __init__(self, model: nn.Module, index: int, options: Options) -> None:
        self.model, self._index, self._options = unwrap(model), index, options
        self.sampler: NetworkSampler | None = None
        self._placed = self.model
        self._inspected: set[nn.Module] = set()
        self._made_for: object = None

    @property
    def device(self) -> torch.device | None:
        """Where its weights are; None if it has none."""
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return next((tensor.device for tensor in tensors), None)

    def sampler_for(self, image: Tensor) -> NetworkSampler:
        """The sampler, made anew if the network's structure or the kind of input has changed."""
        kind = image.ndim, image.shape[1], image.device
        if self.sampler is None or self._made_for != (kind, structure_of(self.model, self._inspected)):
            elsewhere = self.device not in (None, image.device)
            self.sampler = None
            self._placed = copy.deepcopy(self.model).to(image.device) if elsewhere else self.model
            self.sampler = NetworkSampler(self._placed, self._index, self._options, image)
            replaced = self.sampler.planner.entered | self.sampler.loop.probe.training
            pairs = zip(self.model.modules(), self._placed.modules(), strict=True)
            self._inspected = {own for own, placed in pairs if elsewhere or placed in replaced}
            self._made_for = kind, structure_of(self.model, self._inspected)
        elif self._placed is not self.model:
            self._placed.load_state_dict(self.model.state_dict())
        return self.sampler
