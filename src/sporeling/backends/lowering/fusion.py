"""Groups the nodes that one kernel computes: elementwise nodes of one shape, and the node that feeds them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from sporeling.graph import Graph, Node, Shape, Value
from sporeling.ops.elementwise import Elementwise, Quantize

_MOST_NODES = 48  # more would only spill registers and slow the compiler


@dataclass(eq=False)
class Group:
    """Only `last`'s results are seen from outside."""

    last: Node
    anchor: Node | None = None  # the one node that is not elementwise
    elementwise: list[Node] = field(default_factory=list)
    feeder: Group | None = None  # computes the anchor's first input inside the same kernel

    @property
    def nodes(self) -> list[Node]:
        own = [self.anchor, *self.elementwise] if self.anchor else self.elementwise
        return [*self.feeder.nodes, *own] if self.feeder else own

    @property
    def operands(self) -> list[Value]:
        """What the elementwise nodes read from memory."""
        inside = {value for node in (self.anchor, *self.elementwise) if node for value in node.outputs}
        return list(dict.fromkeys(v for node in self.elementwise for v in node.inputs if v not in inside))


def fuse(graph: Graph, is_native: Callable[[Node], bool], has_epilogue: Callable[[Node], bool]) -> list[Group]:
    """Every node in one group, and the groups in an order in which they can run."""
    group_of: dict[Node | None, Group] = {}
    groups = []
    for node in reversed(graph.nodes):
        is_map = isinstance(node.op, Elementwise) and is_native(node)
        readers = {group_of.get(user) for value in node.outputs for user in graph.users.get(value, ())}
        group = readers.pop() if len(readers) == 1 and (is_map or has_epilogue(node)) else None
        if group is None or not _may_join(graph, node, group, is_map):
            group = Group(node)
            groups.append(group)
        if is_map:
            group.elementwise.insert(0, node)
        else:
            group.anchor = node
        group_of[node] = group
    return groups[::-1]


def _may_join(graph: Graph, node: Node, group: Group, is_map: bool) -> bool:
    if not group.elementwise or group.anchor in graph.users[node.output] or len(group.elementwise) >= _MOST_NODES:
        return False
    if isinstance(node.op, Quantize):
        return False  # so that the kernel before it stores these bytes, and never its wide sums
    return (is_map or group.anchor is None) and _same_size(node.output.shape, group.last.output.shape)


def _same_size(inner: Shape, outer: Shape) -> bool:
    # Dimensions that an elementwise node joins are equal unless one is a literal 1.
    return len(inner) == len(outer) and all((a == 1) == (b == 1) for a, b in zip(inner, outer))
