"""A network's one plan: making it, trusting it only once it has matched the plain loop, and falling back."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.utils._pytree import tree_map_only

from seg_uncertainty.core.errors import warn
from seg_uncertainty.core.hardware import is_out_of_memory, may_be_out_of_memory
from seg_uncertainty.models import methods
from seg_uncertainty.models.dropout import DropOutput
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.draws import Draws
from seg_uncertainty.sampling.plain import CHECK_SAMPLES, PlainLoop, agrees
from seg_uncertainty.sampling.plan.capture import capture
from seg_uncertainty.sampling.plan.kernel import CHANNELS_LAST
from seg_uncertainty.sampling.plan.nodes import (
    GuardFailed,
    calls,
    evaluate,
    facts,
    guard,
    isolate_writes,
    remove_unused,
)
from seg_uncertainty.sampling.plan.passes import PASSES, PASSES_FOR_ONE_PASS
from seg_uncertainty.sampling.provenance import tensors_in
from seg_uncertainty.sampling.sampler import BatchRefused
from seg_uncertainty.sampling.switch import isolated, preserved

Values = dict[Node, Any]
# For one pass over fewer pixels, a plan costs more than it saves.
_LEAST_PLANNED_PIXELS = 2**16


class Plan:
    """A captured graph, split into the part that runs once and the part that runs for each chunk."""

    def __init__(self, graph: Graph, loop: PlainLoop) -> None:
        self.graph, self._loop = graph, loop
        self._image, *nodes = graph.nodes
        self._output = nodes[-1]
        repeated = {node for node in nodes if facts(node).random} | {self._output}
        # Sizes are worked out again for each chunk, because the batch size is among them.
        for node in reversed(nodes):
            is_size = facts(node).of_image and not facts(node).storages and node.op != "call_module"
            if is_size and not calls(node, guard) and not repeated.isdisjoint(node.users):
                repeated.add(node)
        self._shared = {source for node in repeated for source in node.all_input_nodes} - repeated
        self._once = _schedule([node for node in nodes[:-1] if not facts(node).random], keep=self._shared)
        self._each = _schedule([node for node in nodes if node in repeated], keep=[self._output])

    def prepare(self, images: Tensor) -> Values:
        """The fixed values that the samples of `images` read. It may change `images` in place."""
        values = {self._image: images}
        with self._loop.drawing(None):
            for step in self._once:
                self._run(*step, values, None)
        return {node: values[node] for node in self._shared}

    def single_rows(self, fixed: Values, images: int) -> list[bool]:
        """Which fixed tensors `run` would repeat for each sample.

        It can differ between sizes, as where a network moves an image's windows into the batch axis.
        """
        values = [value for node, value in fixed.items() if facts(node).of_image]
        return [tensor.shape[:1] in ((1,), (images,)) for tensor in tensors_in(values)]

    def run(self, fixed: Values, samples: range | None, images: int) -> Any:
        """The network's output, with each sample's `images` in turn along its batch axis."""
        count = len(samples) if samples else 1

        def widen(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] == (1,):
                return tensor.expand(count * images, *tensor.shape[1:])
            return torch.cat([tensor] * count) if tensor.shape[:1] == (images,) else tensor

        values = dict(fixed)
        narrow = {node for node in fixed if facts(node).of_image and count > 1}
        with self._loop.drawing(samples, images) as draws:
            for node, finished in self._each:
                # Repeating several images takes memory, so it waits until they are read.
                for source in narrow.intersection(node.all_input_nodes):
                    values[source] = tree_map_only(Tensor, widen, values[source])
                    narrow.remove(source)
                self._run(node, finished, values, draws)
        return values[self._output]

    def _run(self, node: Node, finished: list[Node], values: Values, draws: Draws | None) -> None:
        values[node] = evaluate(node, values, self._loop.root, draws)
        for source in finished:
            del values[source]


def _schedule(nodes: Sequence[Node], keep: Collection[Node]) -> list[tuple[Node, list[Node]]]:
    """Each node, with the values that can be freed after it."""
    last_use = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    finished: dict[Node, list[Node]] = {node: [] for node in nodes}
    for source, node in last_use.items():
        if source not in keep:
            finished[node].append(source)
    return list(finished.items())


class Planner:
    """Runs chunks through the plan where there is one, and through the plain loop otherwise."""

    def __init__(self, loop: PlainLoop, example: Tensor, *, enabled: bool, reduced: bool) -> None:
        """`reduced` says that the chunks will run under autocast."""
        self._loop, self._example, self._reduced = loop, example, reduced
        self._whole: set[str] = set()
        self._channels_last = False
        self._single_rows: list[bool] = []  # where the plan was checked
        self.plan: Plan | None = None
        self._ordinary_plan: Plan | None = None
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

    def try_channels_last(self) -> None:
        """For ordinary passes without a plan, which it makes faster, if it does not change them."""

        def alike(image: Tensor) -> bool:
            layouts = CHANNELS_LAST[image.ndim], torch.contiguous_format
            with preserved(self._loop.root):
                outputs = [self._loop.run(image.clone(memory_format=each), None) for each in layouts]
            return agrees(*(main_output(output)[0] for output in outputs))

        self._channels_last = self._loop.holds(alike, self._example)

    def plan_ordinary_passes(self) -> None:
        """On a CPU, for a network that takes channels-last. One that cannot be captured loses little."""

        def alike(image: Tensor) -> bool:
            graph, entered = capture(self._loop, self._example, (), self._reduced, ordinary=True)
            plan = self._rewritten(graph, PASSES_FOR_ONE_PASS)
            with preserved(self._loop.root):
                outputs = plan.run(plan.prepare(self.lay_out(image)), None, 1), self._loop.run(image, None)
            if agrees(*(main_output(output)[0] for output in outputs)):
                self._ordinary_plan, self.entered = plan, entered
            return self._ordinary_plan is not None

        probe = self._loop.probe
        if (
            self._example.is_cpu
            and self._channels_last
            and not (probe.opaque or probe.unpools or self._is_watched())
        ):
            self._loop.holds(alike, self._example.flip(-1) * 0.9)

    def ordinary_pass(self, images: Tensor) -> Any:
        """The network's output with nothing random, to be called under `isolated`."""
        plan = self._ordinary_plan
        is_one_large = len(images) == 1 and images.shape[2:].numel() >= _LEAST_PLANNED_PIXELS
        if plan and is_one_large and not self._is_watched():
            # Whatever is wrong with the input is raised again below.
            with suppress(Exception):
                return plan.run(plan.prepare(self.lay_out(images)), None, 1)
        return self._loop.run(self.lay_out(images), None)

    def _is_watched(self) -> bool:
        """Whether a hook other than our dropout waits for a module's call, which a plan would skip."""
        modules = methods.modules(self._loop.root)
        hooks = (
            hook
            for each in modules
            for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values())
        )
        return not all(isinstance(hook, DropOutput) for hook in hooks)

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
            plan = self._rewritten(graph, PASSES)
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

    def _rewritten(self, graph: Graph, passes: Iterable[Callable[[Graph], None]]) -> Plan:
        isolate_writes(graph)
        remove_unused(graph)
        for rewrite in passes:
            rewrite(graph)
        return Plan(graph, self._loop)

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
