"""The plain loop: the whole network, once for each chunk of samples. It always works."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.models.inputs import unwrap
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.draws import Draws, Seed
from seg_uncertainty.sampling.probe import find_random_layers, layer_names
from seg_uncertainty.sampling.switch import Root, isolated, preserved, switched, watched

NOTHING_RANDOM = (
    "nothing random reaches the network's output, so every sample would be the same: add dropout with "
    "su.add_dropout(model) or --add-dropout P, or use an ensemble or flips"
)
CHECK_SAMPLES = range(2)


class PlainLoop:
    """A probed network. Call its methods under `isolated`."""

    def __init__(self, model: nn.Module, example: Tensor, seed: Seed) -> None:
        self.root, self.seed, self.device = Root(model), seed, example.device
        self.names = layer_names(self.root)
        self.probe = find_random_layers(self.root, example)
        self._random = {module: name for module, name in self.names.items() if name in self.probe.layers}
        # Samples can share a batch only if every draw is ours and no sample affects another.
        self.batches = False
        if self.probe.layers and not self.probe.opaque and not self.probe.branches_on_samples:
            expected = self.one_by_one(example)
            try:
                with preserved(self.root):
                    self.batches = agrees(main_output(self.run(example, CHECK_SAMPLES))[0], expected)
            except Exception:
                self.batches = False

    @contextmanager
    def drawing(self, samples: range | None) -> Iterator[Draws]:
        """Switch on the random layers, for these samples. None switches everything off."""
        layers, opaque = (self.probe.layers, self.probe.opaque) if samples else ((), ())
        draws = Draws(self.seed, samples or range(1), layers, opaque, self.device)
        with (
            switched(self.names, self.probe.training if samples else ()),
            watched(self._random, draws.enter, draws.leave),
            draws,
        ):
            yield draws

    def run(self, inputs: Tensor, samples: range | None) -> Any:
        """The network's output for a copy of `inputs` for each sample, or for one ordinary pass."""
        batch = torch.cat([inputs] * len(samples or range(1)))
        with self.drawing(samples):
            return self.root(batch)

    def one_by_one(self, example: Tensor) -> Tensor:
        """The reference that faster ways of drawing `CHECK_SAMPLES` must reproduce."""
        with preserved(self.root):
            return torch.cat([main_output(self.run(example, range(t, t + 1)))[0] for t in CHECK_SAMPLES])


def agrees(found: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding: a GPU's convolutions round to 10 bits by default, as does half precision."""
    if found.shape != expected.shape:
        return False
    coarse = found.is_cuda or found.element_size() < 4
    error, size = (found - expected).float().abs().max(), expected.float().abs().max()
    return bool(error <= (2e-2 if coarse else 1e-4) * size)


def sample_outputs(model: nn.Module, inputs: Tensor, samples: int, seed: int) -> Tensor:
    """`(T, N, ...)` outputs for `(N, ...)` inputs. Each sample is one network, applied to every row."""
    with isolated(inputs.device):
        loop = PlainLoop(unwrap(model), inputs[:2], Seed(seed, share_rows=True))
        if not loop.probe.layers:
            raise ModelError(NOTHING_RANDOM)
        fitting = int(2**24 / (loop.probe.bytes_per_value * inputs.numel()))
        step = max(1, fitting) if loop.batches else 1
        chunks = [range(samples)[start : start + step] for start in range(0, samples, step)]
        outputs = [main_output(loop.run(inputs, chunk))[0] for chunk in chunks]
        return torch.cat(outputs).unflatten(0, (samples, len(inputs)))
