"""Builds a graph from some nodes of another."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from sporeling.graph import Check, Expr, Graph, Node, Op, TensorType, Type, Value
from sporeling.graph.types import INT64
from sporeling.ops.symbolic import Dims


class Copy:
    """Takes values of the original. A `Dims` node is copied when something first reads it."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self._copies = {value: Value(value.type, value.name, labels=value.labels) for value in inputs}
        self._inputs = tuple(self._copies.values())
        self._nodes: list[Node] = []

    def add(self, op: Op, inputs: Sequence[Value], outputs: Sequence[Value], name: str) -> None:
        node = new_node(op, [self._local(value) for value in inputs], (value.type for value in outputs), name)
        self._nodes.append(node)
        for old, new in zip(outputs, node.outputs):
            self._copies[old], new.labels = new, old.labels

    def finish(
        self, outputs: Sequence[Value], checks: Sequence[Check], parameters: Sequence[Expr], name: str = "main"
    ) -> Graph:
        results = tuple(map(self._local, outputs))
        return Graph(self._inputs, results, tuple(self._nodes), tuple(checks), tuple(parameters), name)

    def _local(self, value: Value) -> Value:
        if value.data is None and value not in self._copies:
            assert value.node is not None and isinstance(value.op, Dims)
            self.add(value.op, (), [value], value.node.name)
        return self._copies.get(value, value)


def ends_of(graph: Graph, nodes: Collection[Node]) -> tuple[list[Value], list[Value]]:
    """What these nodes take from the rest of the graph, but for constants and sizes, and what they give to it."""
    inside, read = set(nodes), dict.fromkeys(value for node in nodes for value in node.inputs)
    inputs = [x for x in read if x.data is None and x.node not in inside and not isinstance(x.op, Dims)]
    return inputs, [x for node in nodes for x in node.outputs if not inside.issuperset(graph.users.get(x, ()))]


def carrier_of(symbol: Expr) -> Value:
    """A tensor that takes the value of `symbol` to another graph, where a `Bind` reads it."""
    return new_node(Dims((symbol,), (1,)), [], [TensorType(INT64, (1,))], "").output


def new_node(op: Op, inputs: Iterable[Value], types: Iterable[Type], name: str) -> Node:
    node = Node(op, tuple(inputs), tuple(Value(type_) for type_ in types), name)
    for value in node.outputs:
        value.node = node
    return node
