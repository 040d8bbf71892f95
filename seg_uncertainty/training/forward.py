"""Running any network on a batch, with gradients, and reading logits from what it returns."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from seg_uncertainty.core.budget import is_out_of_memory
from seg_uncertainty.core.classes import labels_of_part
from seg_uncertainty.core.errors import ModelError, SegUncertaintyError, warn
from seg_uncertainty.models import methods
from seg_uncertainty.models.outputs import OutputKey, chosen_output, doubt_about, main_output, resize_to
from seg_uncertainty.models.spectral import spectral_convolutions
from seg_uncertainty.sampling.boundary import Boundary, crop_to, pad_to, padded_sizes
from seg_uncertainty.sampling.probe import ProbeResult, find_random_layers
from seg_uncertainty.sampling.switch import Root
from seg_uncertainty.training.inputs import SIZE_MULTIPLE


def probe_network(
    model: nn.Module, channels: int, crop: Sequence[int], key: OutputKey = None
) -> tuple[ProbeResult, tuple[int, ...]]:
    """One pass as the sampler makes it, and the least size, from `crop` up, that the network accepts."""
    generator, first = torch.Generator().manual_seed(0), None
    for size in dict.fromkeys([tuple(crop), *padded_sizes(crop, SIZE_MULTIPLE)]):
        try:
            with torch.no_grad():
                example = torch.randn(1, channels, *size, generator=generator)
                return find_random_layers(Root(model, key), example), size
        except Exception as error:  # networks refuse a size with errors of every kind
            if isinstance(error, SegUncertaintyError) or is_out_of_memory(error):
                raise
            first = first or error
    reason = " ".join(str(first).split())[:200]
    raise ModelError(
        f"the network fails on a crop of shape {(channels, *crop)} ({reason}); check --crop and --in-channels"
    ) from first


def each_part(logits: Tensor, labels: Tensor, weights: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The logits, labels and class weights of each problem that shares the pass."""
    parts = len(logits) // len(labels)
    for index, own in enumerate(weights.view(parts, -1)):
        yield logits[index::parts], labels_of_part(labels, index, parts), own


class Forward:
    """Runs a network for training: in `dtype`, moved to `device`, and channels-last if it is 2D."""

    def __init__(
        self,
        model: nn.Module,
        boundary: Boundary,
        device: torch.device,
        dtype: torch.dtype,
        key: OutputKey = None,
    ) -> None:
        self.model = methods.call(model, "to", device)
        self.device, self._boundary, self._dtype = device, boundary, dtype
        self._key, self._in_doubt = key, key is None
        for parameter in methods.parameters(model):
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    def __call__(self, images: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Logits `(B, K, *spatial)` of images seen padded to `size`, and a noise head's log variance.

        Overlapping classes give `(B·parts, 2, *spatial)`.
        """
        spatial = images.shape[2:]
        images = pad_to(images.to(self.device), size)
        images = images.contiguous(
            memory_format=torch.channels_last if len(size) == 2 else torch.contiguous_format
        )
        precision = torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32)
        with precision, spectral_convolutions(self.model):
            output = chosen_output(self.model(images), self._key)
        # Not from the probe: a network may return its other outputs only in training.
        if self._in_doubt and (doubt := doubt_about(output, len(size))):
            self._in_doubt = False
            warn(doubt)
        logits, log_variance = main_output(output)
        if log_variance is not None:
            log_variance = crop_to(resize_to(log_variance.float(), size), spatial)
        return self._boundary.read(logits, size, spatial).logits, log_variance
