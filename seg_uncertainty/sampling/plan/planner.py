"""Making a network's one plan, trusting it only once it has matched the plain loop, and falling back."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.budget import is_out_of_memory
from seg_uncertainty.core.errors import SegUncertaintyWarning
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.plain import CHECK_SAMPLES, PlainLoop, agrees
from seg_uncertainty.sampling.plan.capture import capture
from seg_uncertainty.sampling.plan.effects import isolate_writes, remove_unused
from seg_uncertainty.sampling.plan.kernel import CHANNELS_LAST
from seg_uncertainty.sampling.plan.nodes import GuardFailed
from seg_uncertainty.sampling.plan.passes.batch_norm import fold_batch_norm
from seg_uncertainty.sampling.plan.passes.concatenation import split_concatenations
from seg_uncertainty.sampling.plan.passes.convolutions import unify_convolutions
from seg_uncertainty.sampling.plan.passes.relu import fuse_relu
from seg_uncertainty.sampling.plan.passes.upsampling import fuse_upsampling
from seg_uncertainty.sampling.plan.plan import Plan, Values
from seg_uncertainty.sampling.switch import isolated, preserved

PASSES = (unify_convolutions, fold_batch_norm, split_concatenations, fuse_upsampling, fuse_relu)


class Planner:
    """Runs chunks through the plan where there is one, and through the plain loop otherwise."""

    def __init__(self, loop: PlainLoop, example: Tensor, *, enabled: bool, reduced: bool) -> None:
        """`reduced` says that the chunks will run under autocast."""
        self._loop, self._example, self._reduced = loop, example, reduced
        self._whole: set[str] = set()
        self._channels_last = False
        self._single_rows: list[bool] = []  # where the plan was checked
        self.plan: Plan | None = None
        self.entered: set[nn.Module] = set()
        self.batches = loop.batches
        self.reason: str | None = None
        if enabled and (reason := self._build()):
            self._give_up(reason)

    def lay_out(self, image: Tensor) -> Tensor:
        """A copy of `image`: channels-last, unless the network cannot take that."""
        layout = CHANNELS_LAST.get(image.ndim) if self._channels_last else None
        return image.clone(memory_format=layout or torch.contiguous_format)

    def runner(self, image: Tensor) -> Callable[[range], Any]:
        """A function from a chunk of samples to the network's output, to be called under `isolated`."""
        prepared: dict[Plan, Values] = {}

        def run(samples: range) -> Any:
            if (plan := self.plan) is None:
                return self._loop.run(image.contiguous(), samples)
            try:
                if plan not in prepared:
                    prepared[plan] = plan.prepare(self.lay_out(image))
                    self.batches &= plan.single_rows(prepared[plan]) == self._single_rows
                if len(samples) > 1 and not self.batches:
                    return self._loop.run(image.contiguous(), samples)
                return plan.run(prepared[plan], samples)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                module, reason = (error.module if isinstance(error, GuardFailed) else ""), _explain(error)
            prepared.clear()
            # If this raises too, the fault is the input's and the plan stays.
            output = self._loop.run(image.contiguous(), samples)
            self._recover(module, reason)
            return output

        return run

    def _recover(self, module: str, reason: str) -> None:
        """Capture again, with the module whose branch went the other way as a single call."""
        if module and module not in self._whole:
            self._whole.add(module)
            with isolated(self._loop.device):
                if self._build() is None:
                    return
        self._give_up(reason)

    def _build(self) -> str | None:
        """Set the plan, or return the reason why there is none."""
        try:
            graph, self.entered = capture(self._loop, self._example, self._whole, self._reduced)
            isolate_writes(graph)
            remove_unused(graph)
            for rewrite in PASSES:
                rewrite(graph)
            plan = Plan(graph, self._loop)
        except Exception as error:
            return _explain(error)

        # Another image than the captured one shows up any value that was recorded as a constant.
        image = self._example.flip(-1) * 0.9
        expected = self._loop.one_by_one(image)
        singly = [range(t, t + 1) for t in CHECK_SAMPLES]
        for self._channels_last in (True, False):
            for chunks in ([CHECK_SAMPLES], singly) if self._loop.batches else (singly,):
                if self._reproduces(plan, image, chunks, expected):
                    self.plan, self.batches = plan, len(chunks) == 1
                    return None
        return "its captured graph does not reproduce it"

    def _reproduces(self, plan: Plan, image: Tensor, chunks: list[range], expected: Tensor) -> bool:
        try:
            with preserved(self._loop.root):
                fixed = plan.prepare(self.lay_out(image))
                self._single_rows = plan.single_rows(fixed)
                found = torch.cat([main_output(plan.run(fixed, chunk))[0] for chunk in chunks])
        except Exception:
            return False
        return agrees(found, expected)

    def _give_up(self, reason: str) -> None:
        self.plan, self.reason, self.batches, self._channels_last = None, reason, self._loop.batches, False
        warnings.warn(
            f"the network cannot be captured as a graph ({reason}), so it runs in the plain loop: "
            "the results are the same, but slower; plan=False asks for that without this warning",
            SegUncertaintyWarning,
            stacklevel=2,
        )


def _explain(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
