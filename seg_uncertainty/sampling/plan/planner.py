"""A network's one plan: making it, trusting it only once it has matched the plain loop, and falling back."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.errors import warn
from seg_uncertainty.core.hardware import is_out_of_memory, may_be_out_of_memory
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.plain import CHECK_SAMPLES, PlainLoop, agrees
from seg_uncertainty.sampling.plan.capture import capture
from seg_uncertainty.sampling.plan.kernel import CHANNELS_LAST
from seg_uncertainty.sampling.plan.nodes import GuardFailed
from seg_uncertainty.sampling.plan.ordinary import OrdinaryPlanner
from seg_uncertainty.sampling.plan.passes import PASSES, rewritten
from seg_uncertainty.sampling.plan.plan import Plan, Values
from seg_uncertainty.sampling.sampler import BatchRefused
from seg_uncertainty.sampling.switch import isolated, preserved


class Planner:
    """Runs chunks through the plan where there is one, and through the plain loop otherwise."""

    def __init__(self, loop: PlainLoop, example: Tensor, *, enabled: bool, reduced: bool) -> None:
        """`reduced` says that the chunks will run under autocast."""
        self._loop, self._example, self._reduced = loop, example, reduced
        self._whole: set[str] = set()
        self._channels_last = False
        self._single_rows: list[bool] = []  # where the plan was checked
        self.plan: Plan | None = None
        self._ordinary: OrdinaryPlanner | None = None
        self.entered: set[nn.Module] = set()
        self.batches = loop.batches
        self._batches_images: bool | None = None
        self.reason: str | None = None
        reason = self._build() if enabled else None
        if reason:
            self._give_up(reason)

    def lay_out(self, images: Tensor) -> Tensor:
        """A copy of `images`: channels-last, unless the network cannot take that."""
        layout = CHANNELS_LAST.get(images.ndim) if self._channels_last else None
        return images.clone(memory_format=layout or torch.contiguous_format)

    def speed_up_ordinary_passes(self) -> None:
        """By channels-last, if that does not change them, and then on a CPU by a plan of their own."""

        def alike(image: Tensor) -> bool:
            layouts = CHANNELS_LAST[image.ndim], torch.contiguous_format
            with preserved(self._loop.root):
                outputs = [self._loop.run(image.clone(memory_format=each), None) for each in layouts]
            return agrees(*(main_output(output)[0] for output in outputs))

        self._channels_last = self._loop.holds(alike, self._example)
        probe = self._loop.probe
        if self._channels_last and self._example.is_cpu and not (probe.opaque or probe.unpools):
            self._ordinary = OrdinaryPlanner(self._loop, self._example, reduced=self._reduced)

    def ordinary_pass(self, images: Tensor) -> Any:
        """The network's output with nothing random, to be called under `isolated`."""
        if self._ordinary:
            return self._ordinary.run(images)
        return self._loop.run(self.lay_out(images), None)

    def runner(self, images: Tensor) -> Callable[[range], Any]:
        """A function from a chunk of samples to the network's output, to be called under `isolated`."""
        prepared: dict[Plan, Values] = {}

        def run(samples: range) -> Any:
            if len(images) > 1 and not self.batches_images():
                raise BatchRefused("the network does not give a batch the results of its single images")
            plan = self.plan
            if plan is None:
                return self._loop.run(images.contiguous(), samples)
            try:
                if plan not in prepared:
                    prepared[plan] = plan.prepare(self.lay_out(images))
                    self.batches &= plan.single_rows(prepared[plan], len(images)) == self._single_rows
                if len(samples) > 1 and not self.batches:
                    return self._loop.run(images.contiguous(), samples)
                return plan.run(prepared[plan], samples, len(images))
            except Exception as error:
                can_shrink = len(samples) * len(images) > 1
                if is_out_of_memory(error) or (can_shrink and may_be_out_of_memory(error)):
                    raise
                module = error.module if isinstance(error, GuardFailed) else ""
                reason = _explain(error)
            prepared.clear()
            # If this raises too, the fault is the input's and the plan stays.
            output = self._loop.run(images.contiguous(), samples)
            self._recover(module, reason)
            return output

        return run

    def batches_images(self) -> bool:
        """Whether several images may share a pass. It is checked when it is first asked."""
        if self._batches_images is None:
            with isolated(self._loop.device):
                self._batches_images = self._loop.holds(self._pairs, self._example)
        return self._batches_images

    def refuse_images(self) -> None:
        """For a network that passed the check, and then failed on a real batch."""
        self._batches_images = False

    def _pairs(self, image: Tensor) -> bool:
        """Whether two images together give what each gives alone, on every route that a batch can take."""
        # The second has another range, mean and spread, so a statistic of the whole batch shows.
        loop, pair = self._loop, torch.cat([image, 2 * image.flip(-2) + 0.5])

        def outputs(run: Callable[[Any], Any], parts: Iterable[Any]) -> Tensor:
            with preserved(loop.root):
                return torch.cat([main_output(run(part))[0] for part in parts])

        if not loop.may_batch_images(image):
            return False
        ordinary = partial(loop.run, samples=None)
        if not agrees(outputs(ordinary, [self.lay_out(pair)]), outputs(ordinary, pair.split(1))):
            return False
        if not loop.probe.layers:
            return True
        expected = torch.stack([loop.one_by_one(one) for one in pair.split(1)], dim=1).flatten(0, 1)
        if not agrees(outputs(partial(loop.run, pair), _chunks(loop.batches)), expected):
            return False
        return self.plan is None or self._reproduces(self.plan, pair, _chunks(self.batches), expected)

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
            plan = Plan(rewritten(graph, PASSES), self._loop)
        except Exception as error:
            return _explain(error)

        # Another image than the captured one shows up any value that was recorded as a constant.
        image = self._example.flip(-1) * 0.9
        batchings = (True, False) if self._loop.batches else (False,)
        for channels_last in (True, False):
            self._channels_last = channels_last
            for together in batchings:
                if self._loop.holds(partial(self._reproduces, plan, chunks=_chunks(together)), image):
                    self.plan, self.batches, self._batches_images = plan, together, None
                    return None
        return "its captured graph does not reproduce it"

    def _reproduces(
        self, plan: Plan, images: Tensor, chunks: list[range], expected: Tensor | None = None
    ) -> bool:
        expected = self._loop.one_by_one(images) if expected is None else expected
        with preserved(self._loop.root):
            fixed = plan.prepare(self.lay_out(images))
            if len(images) == 1:
                self._single_rows = plan.single_rows(fixed, 1)
            found = torch.cat([main_output(plan.run(fixed, chunk, len(images)))[0] for chunk in chunks])
        return agrees(found, expected)

    def _give_up(self, reason: str) -> None:
        self.plan, self.reason = None, reason
        self.batches, self._batches_images = self._loop.batches, None
        self._channels_last = False
        warn(
            f"the network cannot be captured as a graph ({reason}), so it runs in the plain loop: "
            "the results are the same, but slower; --no-plan (plan=False in Python) asks for that without "
            "this warning"
        )


def _chunks(together: bool) -> list[range]:
    return [CHECK_SAMPLES] if together else [range(t, t + 1) for t in CHECK_SAMPLES]


def _explain(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
