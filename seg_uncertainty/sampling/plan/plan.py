"""Running a captured graph."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_map_only

from seg_uncertainty.sampling.draws import Draws
from seg_uncertainty.sampling.fingerprint import fingerprint
from seg_uncertainty.sampling.plain import PlainLoop
from seg_uncertainty.sampling.plan.kernel import Kernel
from seg_uncertainty.sampling.plan.nodes import calls, evaluate, facts, guard
from seg_uncertainty.sampling.provenance import tensors_in

Values = dict[Node, Any]
_Step = tuple[Node, list[Node]]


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
        self._run_fixed(self._once, values)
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

    def _run_fixed(self, steps: Iterable[_Step], values: Values) -> None:
        with self._loop.drawing(None):
            for step in steps:
                self._run(*step, values, None)

    def _run(self, node: Node, finished: list[Node], values: Values, draws: Draws | None) -> None:
        values[node] = evaluate(node, values, self._loop.root, draws)
        for source in finished:
            del values[source]


class KeepingPlan(Plan):
    """Keeps its kernels from call to call, for as long as the weights that they are made of stay the same."""

    def __init__(self, graph: Graph, loop: PlainLoop) -> None:
        super().__init__(graph, loop)
        fixed = [node for node, _ in self._once]
        kernels: list[Node] = []
        for node in fixed:
            if calls(node, Kernel) or any(source in kernels for source in node.all_input_nodes):
                kernels.append(node)
        self._weights = [
            source for node in kernels for source in node.all_input_nodes if source not in kernels
        ]
        self._once = _schedule(
            [node for node in fixed if node not in kernels], {*self._shared, *self._weights}
        )
        self._making = _schedule(kernels, keep=self._shared)
        self._fingerprint: object = None
        self._kept: Values = {}

    def prepare(self, images: Tensor) -> Values:
        values = {self._image: images}
        self._run_fixed(self._once, values)
        found = fingerprint((node.name, values[node]) for node in self._weights)
        if found != self._fingerprint:
            self._fingerprint, self._kept = None, {}  # so that two sets never take memory at once
            self._run_fixed(self._making, values)
            self._kept = {node: value for node, value in values.items() if isinstance(value, Kernel)}
            self._fingerprint = found
        values |= self._kept
        return {node: values[node] for node in self._shared}


def _schedule(nodes: Sequence[Node], keep: Collection[Node]) -> list[_Step]:
    """Each node, with the values that can be freed after it."""
    last_use = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
    finished: dict[Node, list[Node]] = {node: [] for node in nodes}
    for source, node in last_use.items():
        if source not in keep:
            finished[node].append(source)
    return list(finished.items())
