"""The places where dropout could go, and what sampling each would cost, from one traced pass."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from seg_uncertainty.models.dropout import DropOutput
from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.sampling.provenance import Provenance, tensors_in

_DEPTHS = 10  # equal shares of the multiply-adds


class Trace(Provenance):
    """Shows which convolutions and matrix products each module's output goes on to."""

    def __init__(self, network: NetworkSampler, image: Tensor) -> None:
        super().__init__(str, image.device)
        self._work: list[int] = []  # the arithmetic of each product
        self._behind: dict[str, set[int]] = defaultdict(set)  # the products that a module's output reaches
        self._inside: dict[str, range] = {}  # those that ran during its call, in the order of the returns
        self._before: dict[str, frozenset[str]] = defaultdict(frozenset)  # the modules that reach its output
        self._calls: Counter[str] = Counter()
        self._unfit: set[str] = set()  # modules that return more than features
        self._not_maps: set[str] = set()  # those whose features are not `(B, C, *spatial)`
        self._ndim = image.ndim
        network.single_pass(image)  # the sizes that the network refuses are tried here, and not counted
        hooks = []
        try:
            for module, name in network.loop.names.items():
                if name:
                    hooks += [module.register_forward_pre_hook(partial(self._enter, name))]
                    hooks += [module.register_forward_hook(partial(self._leave, name))]
            with self:
                self._reaching = self.origin(network.single_pass(image).logits).layers
        finally:
            for hook in hooks:
                hook.remove()

    def reaches_output(self, site: str) -> bool:
        return site in self._reaching

    def has_channels(self, sites: Collection[str]) -> bool:
        return self._not_maps.isdisjoint(sites)

    def cost(self, random: Collection[str]) -> float:
        """The share of a pass's multiply-adds that these layers reach, which each sample must repeat."""
        if "" in random:  # the network's own `forward` draws, at a place that no module marks
            return 1.0
        repeated = set[int]().union(*(self._behind[name] for name in random))
        return sum(self._work[index] for index in repeated) / max(sum(self._work), 1)

    def sites(self, most: int) -> list[tuple[str, ...]]:
        """Up to `most` ends of blocks with a trained layer still to come: the largest at each depth first.

        A convolution, its norm, its activation and the block around them all reach the same products. The
        last of them stands for all, since dropout keeps the mean there. Parallel branches are one site.
        """
        alike: dict[frozenset[int], list[str]] = defaultdict(list)
        for name in self._inside:
            fit = self._calls[name] == 1 and name not in self._unfit
            if fit and self._behind[name] and self.reaches_output(name):
                alike[frozenset(self._behind[name])].append(name)

        def size(names: list[str]) -> int:
            blocks = (self._inside[name] for name in names)
            return max(len(block) * sum(self._work[index] for index in block) for block in blocks)

        by_size = sorted(filter(size, alike.values()), key=size)
        leaders = {int(_DEPTHS * self.cost(names)): names for names in by_size}.values()
        largest = sorted(by_size, key=lambda names: names in leaders)[-most:]
        return [
            tuple(name for name in names if not any(name in self._before[other] for other in names))
            for names in alike.values()
            if names in largest
        ]

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        self._calls[name] += 1
        self._inside[name] = range(len(self._work), 0)

    def _leave(self, name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        self._inside[name] = range(self._inside.pop(name).start, len(self._work))
        if isinstance(output, list | Mapping):  # its entries are sites, and the graph plan takes only those
            self._unfit.add(name)
        # What dropout's hook would touch. An empty tuple, or a mapping that it cannot build again, stops it.
        try:
            return DropOutput(partial(self._marked, name), "element")(module, inputs, output)
        except (TypeError, IndexError):
            self._unfit.add(name)
            return output

    def _marked(self, name: str, features: Any) -> Any:
        """A copy, as dropout makes, so that other users of the same memory are not counted as behind it."""
        if not isinstance(features, Tensor) or not features.is_floating_point():
            self._unfit.add(name)
            return features
        if features.ndim != self._ndim:
            self._not_maps.add(name)
        origin = self.origin(features)
        copy = features.clone()
        self._before[name] |= origin.layers - {name}
        self.mark(copy, replace(origin, layers=origin.layers | {name}))
        return copy

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # Attention's kernels differ between devices, and only some are counted, so none is.
        if func.overloadpacket in flop_registry and "attention" not in func.__name__:
            for name in frozenset[str]().union(*(self.origin(each).layers for each in tensors_in(args))):
                self._behind[name].add(len(self._work))
            self._work.append(flop_registry[func.overloadpacket](*args, **kwargs or {}, out_val=result))
        return result
