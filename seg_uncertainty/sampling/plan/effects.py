"""Making in-place calls safe in a graph whose fixed part runs first, and only once."""

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.proxy import TraceError
from torch.utils._pytree import tree_map_only

from seg_uncertainty.sampling.plan.nodes import calls, drop, facts, guard, insert


def isolate_writes(graph: Graph) -> None:
    """Afterwards no sample changes a fixed value, and no fixed value changes after a sample has read it."""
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
    old, own = facts(target).storages, frozenset({id(writer)})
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
