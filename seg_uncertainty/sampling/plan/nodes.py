"""What we know about each node of a captured graph, how one is evaluated, and how a graph is edited."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.fx.proxy import TraceError
from torch.utils._pytree import tree_map_only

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


def isolate_writes(graph: Graph) -> None:
    """Make in-place calls safe in a graph whose fixed part runs first, and only once.

    Afterwards no sample changes a fixed value, and no fixed value changes after a sample has read it.
    """
    for node in graph.nodes:
        if facts(node).returns_written:
            _read_from(node, facts(node).writes[0])
    for node in list(graph.nodes):
        for target in list(facts(node).writes):
            if not facts(node).random:
                _copy_for_earlier_samples(node, target)
            elif any(not facts(other).random for other in _aliases(target)):
                _write_to_a_copy(node, target)


def remove_unused(graph: Graph) -> None:
    """Remove what the output does not need, such as an auxiliary head."""
    for node in reversed(graph.nodes):
        # A hook or a draw has effects that the graph does not show: a layer's calls are numbered.
        needed = node.op in ("placeholder", "output", "call_module") or facts(node).draws
        if not (needed or node.users or facts(node).writes or calls(node, guard)):
            graph.erase_node(node)


def _read_from(writer: Node, target: Node) -> None:
    """Both are one tensor. Pointing later readers at the writer shows what they depend on."""
    for user in [user for user in target.users if user > writer]:
        user.replace_input_with(target, writer)
        facts(user).writes = [writer if written is target else written for written in facts(user).writes]


def _aliases(target: Node) -> list[Node]:
    return [node for node in target.graph.nodes if facts(node).storages & facts(target).storages]


def _copy_for_earlier_samples(writer: Node, target: Node) -> None:
    for alias in _aliases(target):
        for reader in [user for user in alias.users if facts(user).random and user < writer]:
            reader.replace_input_with(alias, insert(reader, _clone, alias, like=alias))


def _write_to_a_copy(writer: Node, target: Node) -> None:
    """Give the writer its own tensor."""
    if any(alias < writer < user for alias in _aliases(target) for user in alias.users):
        raise TraceError("a random value is written in place into a tensor that is also read another way")

    # From the writer on, this storage stands for the copy.
    old = facts(target).storages
    own = frozenset({id(writer)})
    for alias in _aliases(target):
        if alias >= writer:
            facts(alias).storages = facts(alias).storages - old | own
    if calls(writer, drop):
        writer.update_arg(4, False)
        facts(writer).writes = []
    else:
        copy = insert(writer, _clone, target, like=target)
        facts(copy).random, facts(copy).storages = True, own
        writer.replace_input_with(target, copy)
        facts(writer).writes = [copy if written is target else written for written in facts(writer).writes]
    # Views and readers that were fixed when they were recorded now depend on the writer.
    for node in writer.graph.nodes:
        facts(node).random |= any(facts(source).random for source in node.all_input_nodes)


def _clone(value: object) -> object:
    return tree_map_only(Tensor, torch.clone, value)
