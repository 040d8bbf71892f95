"""What we know about each node of a captured graph, and how one is evaluated."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from seg_uncertainty.sampling.draws import Draws


@dataclass
class Facts:
    """What was observed of a node on the example, while the graph was captured."""

    random: bool = False  # differs between samples
    draws: bool = False  # is itself a source of randomness
    of_image: bool = False  # depends on the image, and so has a batch axis
    shape: tuple[int, ...] | None = None  # of a tensor
    storages: frozenset[int] = frozenset()  # the memory that its tensors live in; empty if it has none
    writes: list[Node] = field(default_factory=list)  # the inputs that it changes in place
    returns_written: bool = False


def facts(node: Node) -> Facts:
    return node.meta["facts"]


class GuardFailed(Exception):
    """A branch on a size goes the other way than it did when the graph was captured."""

    def __init__(self, module: str) -> None:
        super().__init__(f"{module or 'it'} branches on the size of its input")
        self.module = module


def guard(found: object, expected: object, module: str) -> None:
    if type(expected)(found) != expected:  # type: ignore[call-arg]
        raise GuardFailed(module)


def drop(values: Tensor, layer: str, kind: str, p: float, inplace: bool) -> Tensor:
    """Marks a dropout call. `evaluate` hands it to the current `Draws`; without any, nothing is dropped."""
    return values.mul_(1) if inplace else values.clone()


def evaluate(node: Node, values: Mapping[Node, Any], root: nn.Module, draws: Draws | None = None) -> Any:
    args, kwargs = (_plain(map_arg(part, values.__getitem__)) for part in (node.args, node.kwargs))
    target: Any = node.target
    if node.op == "call_function":
        return draws.drop(*args) if target is drop and draws else target(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if node.op == "output":
        return args[0]
    found = operator.attrgetter(target)(root)
    return found(*args, **kwargs) if node.op == "call_module" else found


def _plain(value: Any) -> Any:
    """fx freezes lists and dicts, and a module may want to change the ones it is given."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    if type(value).__name__ == "immutable_list":
        return list(map(_plain, value))
    if type(value).__name__ == "immutable_dict":
        return {key: _plain(item) for key, item in value.items()}
    return value


def calls(node: object, *targets: Callable[..., Any] | str) -> bool:
    """Whether `node` calls one of these functions, or methods by name."""
    return isinstance(node, Node) and node.op in ("call_function", "call_method") and node.target in targets


def insert(before: Node, function: Callable[..., Any], *args: Any, like: Node | None = None) -> Node:
    """Add a call that changes nothing in place. `like` is a node whose result has the same shape."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    inputs = [facts(source) for source in node.all_input_nodes]
    node.meta["facts"] = Facts(
        random=any(source.random for source in inputs),
        of_image=any(source.of_image for source in inputs),
        shape=None if like is None else facts(like).shape,
        storages=frozenset({id(node)}),
    )
    return node


def replace(old: Node, new: Node, *unused: Node) -> None:
    """Put `new` in the place of `old`, and remove the nodes that only `old` used."""
    for user in old.users:
        facts(user).writes = [new if written is old else written for written in facts(user).writes]
    facts(new).storages = facts(old).storages
    old.replace_all_uses_with(new)
    for node in (old, *unused):
        node.graph.erase_node(node)


def between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def feeds_only(source: Node, user: Node) -> bool:
    """Whether `source` can be merged into `user`: no one else reads it, and its inputs stay as they are."""
    inputs = frozenset[int]().union(*(facts(node).storages for node in source.all_input_nodes))
    written = (target for node in between(source, user) for target in facts(node).writes)
    return list(source.users) == [user] and not any(facts(target).storages & inputs for target in written)
