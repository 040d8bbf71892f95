"""The plain loop: the whole network, once for each chunk of samples. It always works."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.hardware import without_tf32
from seg_uncertainty.core.input_spec import OutputKey
from seg_uncertainty.models.inspection import unwrap
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.draws import Draws, Seed
from seg_uncertainty.sampling.probe import find_random_layers, layer_names
from seg_uncertainty.sampling.provenance import Provenance
from seg_uncertainty.sampling.switch import Root, isolated, preserved, switched, watched

NOTHING_RANDOM = (
    "nothing random reaches the network's output, so every sample would be the same: add dropout with "
    "su.add_dropout(model) or --add-dropout P, use an ensemble or flips, or ask for --one-pass "
    "(one_pass=True), which gives the maps that need no samples"
)
CHECK_SAMPLES = range(2)
_TRIES_WITH_UNPOOLING = 4


class PlainLoop:
    """Samples a probed network by running all of it each time. Call its methods under `isolated`."""

    def __init__(self, model: nn.Module, example: Tensor, seed: Seed, key: OutputKey = None) -> None:
        tensors = itertools.chain(model.named_parameters(), model.named_buffers())
        lazy = next((name for name, tensor in tensors if nn.parameter.is_lazy(tensor)), None)
        if lazy:
            raise ModelError(f"the lazy layer's {lazy} has no values yet; load the network's weights first")
        self.root, self.seed, self.device = Root(model, key), seed, example.device
        self.names = layer_names(self.root)
        self.probe = find_random_layers(self.root, example)
        # A dropout layer that the probe did not reach may run for another input.
        self.sampled_layers = {*self.probe.layers, *(self.names[module] for module in self.probe.unseen)}
        self._random = {module: name for module, name in self.names.items() if name in self.sampled_layers}
        self.batches = self.holds(self._can_batch, example)

    def _can_batch(self, example: Tensor) -> bool:
        """Samples can share a batch only if every draw is ours and no sample affects another."""
        if not self.probe.layers or self.probe.opaque or self.probe.branches_on_samples:
            return False
        expected = self.one_by_one(example)
        with preserved(self.root), self.drawing(CHECK_SAMPLES) as draws:
            found = main_output(self.root(torch.cat([example] * len(CHECK_SAMPLES))))[0]
        # A dropout whose first axis is not the batch may matter too little to show in the output.
        rows = [(layer, count * len(CHECK_SAMPLES)) for layer, count in self.probe.rows]
        return draws.rows == rows and agrees(found, expected)

    def may_batch_images(self, example: Tensor) -> bool:
        """What no comparison of outputs could show: the images must share each draw, and steer no branch."""
        if self.probe.branches_on_images or any(count != 1 for _, count in self.probe.rows):
            return False
        # Bayesian weights are drawn alike for any batch. Stochastic depth draws for each image.
        return not self.probe.opaque or self._drawn(example) == self._drawn(torch.cat([example] * 2))

    def _drawn(self, images: Tensor) -> list[torch.Size]:
        with preserved(self.root), Provenance(str, self.device) as provenance:
            self.run(images, range(1))
        return provenance.drawn

    @contextmanager
    def drawing(self, samples: range | None, images: int = 1) -> Iterator[Draws]:
        """Switch on the random layers, for these samples. None switches all randomness off.

        Callers of a dropout function stay in training mode even then, so that the output keeps its form.
        """
        probe = self.probe
        layers, opaque = (self.sampled_layers, probe.opaque) if samples else ((), ())
        draws = Draws(self.seed, samples or range(1), layers, opaque, self.device, images)
        with (
            preserved(self.root, copy_buffers=True) if probe.writes_buffers else nullcontext(),
            switched(self.names, probe.training if samples else probe.functional),
            watched(self._random, draws.enter, draws.leave),
            draws,
        ):
            yield draws

    def run(self, inputs: Tensor, samples: range | None) -> Any:
        """The network's output for a copy of `inputs` for each sample, or for one ordinary pass."""
        batch = torch.cat([inputs] * len(samples or range(1)))
        with self.drawing(samples, 1 if self.seed.share_rows else len(inputs)):
            return self.root(batch)

    def one_by_one(self, example: Tensor) -> Tensor:
        """The reference that faster ways of drawing `CHECK_SAMPLES` must reproduce."""
        with preserved(self.root):
            return torch.cat([main_output(self.run(example, range(t, t + 1)))[0] for t in CHECK_SAMPLES])

    def holds(self, check: Callable[[Tensor], bool], example: Tensor) -> bool:
        """Whether `check` passes on `example`, in full float32. One that raises has failed.

        Rounding can change which pixel wins a pooling, and unpooling then moves a whole value. That strikes
        some inputs, where a real fault strikes all, so a network that unpools gets a few tries.
        """
        tries = _TRIES_WITH_UNPOOLING if self.probe.unpools else 1
        with without_tf32(self.device):
            try:
                return any(check(example.roll(shift, -1)) for shift in range(tries))
            except Exception:
                return False

    def depends_on_mode(self, example: Tensor) -> bool:
        """Whether training mode changes the output by more than its dropout and a last activation."""
        if not self.probe.functional:
            return False
        with preserved(self.root, copy_buffers=True):
            ours = main_output(self.run(example, None))[0]
            with self.drawing(None), switched(self.names, ()):
                ordinary = main_output(self.root(example.clone()))[0]
        forms = ours, ours.softmax(1), ours.log_softmax(1), ours.sigmoid()
        # A network may return labels in eval mode, which say nothing about its logits.
        return ordinary.is_floating_point() and not any(agrees(form, ordinary) for form in forms)


def agrees(found: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding. Half precision rounds far more, as would TF32, which `holds` turns off."""
    if found.shape != expected.shape:
        return False
    coarse = found.element_size() < 4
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
