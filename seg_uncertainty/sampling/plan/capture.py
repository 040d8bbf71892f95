"""Capturing a network as an fx graph that holds for every image size.

Each node is also evaluated on a small example as it is recorded. That answers the network's questions about
sizes, which become guards, and shows which calls change their inputs in place.
"""

import operator
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from seg_uncertainty.models import methods
from seg_uncertainty.models.dropout import DropOutput
from seg_uncertainty.sampling.draws import KINDS, dropout_arguments
from seg_uncertainty.sampling.plain import PlainLoop
from seg_uncertainty.sampling.plan.nodes import Facts, drop, evaluate, facts, guard
from seg_uncertainty.sampling.provenance import tensors_in
from seg_uncertainty.sampling.switch import preserved, switched

# fx patches nn.Module for the whole process while it traces.
_TRACING = threading.Lock()


def capture(
    loop: PlainLoop, example: Tensor, whole: Collection[str], reduced: bool, *, ordinary: bool = False
) -> tuple[fx.Graph, set[nn.Module]]:
    """The graph, and the modules whose code it replaces. Modules named in `whole` stay single calls.

    In the graph of an `ordinary` pass nothing draws, and the image counts as random, so that all of the
    network is open to the rewrites.
    """
    tracer = _Tracer(loop, example, whole, reduced, ordinary)
    training = loop.probe.functional if ordinary else loop.probe.training
    with _TRACING, preserved(loop.root, copy_buffers=True), switched(loop.names, training):
        return tracer.trace(loop.root), tracer.entered


class _Value(fx.Proxy):
    """A proxy that knows its rank and length, and records `+=` as the in-place call that it is."""

    tracer: "_Tracer"

    def __getattr__(self, name: str) -> Any:
        example = self.tracer.examples[self.node]
        if name == "ndim":
            return example.ndim
        if name == "dim":
            return example.dim
        if name in ("item", "tolist", "numpy"):
            raise fx.proxy.TraceError("it reads the values of a tensor")
        if callable(getattr(example, name)):
            # Channels-last tensors cannot always be viewed.
            method = "reshape" if name == "view" else name
            return lambda *args, **kwargs: self.tracer.create_proxy(
                "call_method", method, (self, *args), kwargs
            )
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __len__(self) -> int:
        return self.tracer.assume(self.tracer.create_proxy("call_function", len, (self,), {}), int)

    def __iter__(self) -> Iterator[Any]:
        example = self.tracer.examples[self.node]
        proxy: Any = self
        return iter(example) if isinstance(example, dict) else (proxy[index] for index in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", _set_item, (self, key, value), {})


def _set_item(target: Tensor, key: Any, value: Any) -> Tensor:
    if not isinstance(target, Tensor):
        raise fx.proxy.TraceError("it changes a container that another module returned")
    target[key] = value
    return target


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in ("iadd", "isub", "imul", "itruediv"):
    setattr(_Value, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(
        self, loop: PlainLoop, example: Tensor, whole: Collection[str], reduced: bool, ordinary: bool
    ) -> None:
        super().__init__()
        self._ordinary, self._sampled = ordinary, () if ordinary else loop.sampled_layers
        self._loop, self._example, self._whole = loop, example, {*whole, *loop.probe.opaque}
        self._thread, self._evaluating = threading.get_ident(), False
        self._stack = [""]
        self._reduced, self._autocasts = reduced, _open_autocasts()
        self.examples: dict[fx.Node, Any] = {}
        self.entered: set[nn.Module] = set()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def to_bool(self, obj: fx.Proxy) -> bool:
        return self.assume(obj, bool)

    def assume(self, value: fx.Proxy, kind: type) -> Any:
        """Take the example's answer, and check it whenever the graph runs."""
        if isinstance(self.examples[value.node], Tensor):
            raise fx.proxy.TraceError("it branches on the values of a tensor")
        answer = kind(self.examples[value.node])
        self.create_node("call_function", guard, (value.node, answer, self._stack[-1]), {})
        return answer

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return super().getattr(attr, attr_val, parameter_proxy_cache) if self._recording() else attr_val

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and not isinstance(a, nn.Parameter) and a not in self.tensor_attrs:
            # fx would store the constant on the root.
            return self.create_node("call_function", _Constant(a).get, (), {})
        return super().create_arg(a)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # A module may be made inside a `forward`, as a slice of a Sequential is.
        if not self._recording() or m not in self._loop.names:
            return forward(*args, **kwargs)
        name = self._loop.names[m]
        given: list[fx.Node] = []
        fx.node.map_aggregate(
            (args, kwargs), lambda a: given.append(a.node) if isinstance(a, fx.Proxy) else None
        )
        varies = self._draws(m) or any(facts(node).random for node in given)
        if varies and name not in self._whole and not is_watched(m):
            before = set(self.graph.nodes)
            self._stack.append(name)
            try:
                self.entered.add(m)
                return forward(*args, **kwargs)
            except Exception:
                if self._draws(m) and not any(node.op == "call_module" for node in before):
                    raise
                for node in reversed(self.graph.nodes):
                    if node not in before and node.op != "get_attr":
                        self.graph.erase_node(node)
            finally:
                self._stack.pop()
        if m is self._loop.root.model:
            raise fx.proxy.TraceError("its top module has hooks, draws random numbers or branches on sizes")
        result: Any = self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
        # A proxy would fail the caller's `isinstance(result, tuple)`, and the whole caller would repeat.
        return tuple(result) if type(self.examples[result.node]) is tuple else result

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None, type_expr: Any = None
    ) -> fx.Node:
        # A graph has no `with` blocks. One that turns autocast off matters only if ours will be on.
        in_block = _open_autocasts() > self._autocasts
        if in_block and (self._reduced or torch.is_autocast_enabled(self._loop.device.type)):
            raise fx.proxy.TraceError("it sets its own precision with autocast")
        if kind == "call_function" and target in KINDS:
            values, p, inplace = dropout_arguments(*args, **kwargs)
            if p == 0 or self._stack[-1] not in self._sampled:
                return values
            target, args, kwargs = drop, (values, self._stack[-1], KINDS[target], p, inplace), {}
        if target is torch.nn.functional.batch_norm and args[1] is not None:
            kwargs = {**kwargs, "training": False}
        node = super().create_node(kind, target, args, kwargs, name, type_expr)
        self._evaluating = True
        try:
            self._observe(node)
        finally:
            self._evaluating = False
        return node

    def _observe(self, node: fx.Node) -> None:
        inputs, root = node.all_input_nodes, self._loop.root
        versions = [self._versions(source) for source in inputs]
        is_image = node.op == "placeholder"
        # Examples are kept to the end, so no two storages share an address.
        value = self._example.clone() if is_image else evaluate(node, self.examples, root)
        self.examples[node] = value
        writes = [
            source for source, seen in zip(inputs, versions, strict=True) if self._versions(source) != seen
        ]
        draws = node.target is drop or (
            node.op == "call_module" and self._draws(root.get_submodule(str(node.target)))
        )
        node.meta["facts"] = Facts(
            random=draws or (is_image and self._ordinary) or any(facts(source).random for source in inputs),
            draws=draws,
            of_image=is_image or any(facts(source).of_image for source in inputs),
            shape=tuple(value.shape) if isinstance(value, Tensor) else None,
            storages=frozenset(id(tensor.untyped_storage()) for tensor in tensors_in(value)),
            writes=writes,
            returns_written=bool(writes) and value is self.examples[writes[0]],
        )

    def _versions(self, node: fx.Node) -> list[int]:
        return [tensor._version for tensor in tensors_in(self.examples[node]) if not tensor.is_inference()]

    def _draws(self, module: nn.Module) -> bool:
        return any(self._loop.names[inner] in self._sampled for inner in methods.modules(module))

    def _recording(self) -> bool:
        return not self._evaluating and threading.get_ident() == self._thread


class _Constant:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get(self) -> Tensor:
        return self._tensor.clone()


def _open_autocasts() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def is_watched(module: nn.Module) -> bool:
    """Whether it has a hook other than our dropout. Such hooks expect real tensors, at every call."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not all(isinstance(hook, DropOutput) for hook in hooks)
