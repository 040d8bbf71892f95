"""The plan for ordinary passes. It is captured only when an image comes that would gain by it."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from seg_uncertainty.models import methods
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.plain import PlainLoop, agrees
from seg_uncertainty.sampling.plan.capture import capture, is_watched
from seg_uncertainty.sampling.plan.kernel import CHANNELS_LAST
from seg_uncertainty.sampling.plan.passes import PASSES_FOR_ONE_PASS, rewritten
from seg_uncertainty.sampling.plan.plan import KeepingPlan, Plan
from seg_uncertainty.sampling.switch import isolated, preserved, structure_of

# For one pass over fewer pixels, a plan costs more than it saves.
_LEAST_PLANNED_PIXELS = 2**16


class OrdinaryPlanner:
    """For a network that takes channels-last. One that cannot be captured just runs as it is."""

    def __init__(self, loop: PlainLoop, example: Tensor, *, reduced: bool) -> None:
        self._loop, self._example, self._reduced = loop, example, reduced
        self._plan: Plan | None = None
        self._given_up = False
        # The plan holds the settings of the modules whose code it replaces.
        self._entered: set[nn.Module] = set()
        self._structure: object = None

    def run(self, images: Tensor) -> Any:
        """The network's output with nothing random, to be called under `isolated`."""
        plan = self._current_plan() if self._suits(images) else None
        if plan is None:
            return self._unplanned(images)
        with suppress(Exception):
            return _planned(plan, images)
        # If this raises too, the fault is the input's and the plan stays.
        output = self._unplanned(images)
        self._give_up()
        return output

    def _unplanned(self, images: Tensor) -> Any:
        return self._loop.run(_laid_out(images), None)

    def _suits(self, images: Tensor) -> bool:
        if self._given_up or len(images) > 1 or images.shape[2:].numel() < _LEAST_PLANNED_PIXELS:
            return False
        return not any(map(is_watched, methods.modules(self._loop.root)))

    def _current_plan(self) -> Plan | None:
        if self._structure != structure_of(self._loop.root, self._entered):
            # Another image than the captured one shows up any value that was recorded as a constant.
            with isolated(self._loop.device):
                if not self._loop.holds(self._capture, self._example.flip(-1) * 0.9):
                    self._give_up()
        return self._plan

    def _capture(self, image: Tensor) -> bool:
        """Take a new plan, if it reproduces the network on `image`."""
        graph, entered = capture(self._loop, self._example, (), self._reduced, ordinary=True)
        plan = KeepingPlan(rewritten(graph, PASSES_FOR_ONE_PASS), self._loop)
        with preserved(self._loop.root):
            outputs = _planned(plan, image), self._loop.run(image, None)
        if not agrees(*(main_output(output)[0] for output in outputs)):
            return False
        self._plan, self._entered, self._structure = plan, entered, structure_of(self._loop.root, entered)
        return True

    def _give_up(self) -> None:
        self._plan, self._given_up = None, True


def _planned(plan: Plan, images: Tensor) -> Any:
    return plan.run(plan.prepare(_laid_out(images)), None, 1)


def _laid_out(images: Tensor) -> Tensor:
    return images.clone(memory_format=CHANNELS_LAST[images.ndim])
