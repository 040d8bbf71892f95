"""One of the caller's networks, kept in step with whatever the caller does to it between calls."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.hardware import is_out_of_memory
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.models import methods
from seg_uncertainty.models.inspection import unwrap
from seg_uncertainty.sampling.fingerprint import fingerprint
from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.sampling.switch import structure_of


class Member:
    def __init__(self, model: nn.Module, index: int, options: SamplingOptions) -> None:
        self.model = unwrap(model)
        self._index = index
        self._options = options
        self.sampler: NetworkSampler | None = None
        self._placed = self.model
        self._inspected: set[nn.Module] = set()
        self._made_for: object = None
        self._copied: object = None  # the fingerprint of the weights that the copy holds

    @property
    def device(self) -> torch.device | None:
        """Where its weights are; None if it has none."""
        return next((tensor.device for _, tensor in _tensors(self.model)), None)

    def sampler_for(self, images: Tensor, device: torch.device) -> NetworkSampler:
        """The sampler, made anew if the network's structure or the kind of input has changed."""
        kind = images.ndim, images.shape[1], device
        if self.sampler is None or self._made_for != (kind, structure_of(self.model, self._inspected)):
            elsewhere = self.device not in (None, device)
            self.sampler = None
            self._placed = _copy_to(self.model, device) if elsewhere else self.model
            self._copied = fingerprint(_tensors(self.model)) if elsewhere else None
            self.sampler = NetworkSampler(
                self._placed, self._index, self._options, images[:1].detach().to(device)
            )
            replaced = self.sampler.planner.entered | self.sampler.loop.probe.training
            pairs = zip(methods.modules(self.model), methods.modules(self._placed), strict=True)
            self._inspected = {own for own, placed in pairs if elsewhere or placed in replaced}
            self._made_for = kind, structure_of(self.model, self._inspected)
        elif self._placed is not self.model and (found := fingerprint(_tensors(self.model))) != self._copied:
            self._copied = None  # in case the copying is cut off
            _refresh(self._placed, self.model)
            self._copied = found
        return self.sampler


# The copy outlives the call, and tensors made under a caller's inference mode could not be written later.
@torch.inference_mode(False)
def _copy_to(model: nn.Module, device: torch.device) -> nn.Module:
    try:
        twin = copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise ModelError(f"the model cannot be copied ({reason}); move it to {device} yourself") from error
    return methods.call(twin, "to", device)


def _refresh(twin: nn.Module, model: nn.Module) -> None:
    """Not through `state_dict`, which leaves out the buffers that are not persistent."""
    own = dict(_tensors(twin))
    with torch.inference_mode(False), torch.no_grad():
        for name, tensor in _tensors(model):
            own[name].copy_(tensor)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Shared ones under each name, because moving a network unties its buffers."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)
