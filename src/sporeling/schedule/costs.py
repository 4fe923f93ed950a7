"""Estimates of what nodes compute, and of what has to be copied if they run on another device."""

from __future__ import annotations

from collections.abc import Collection

from sporeling.graph import Graph, Node, TensorType, Value
from sporeling.graph.dims import estimate
from sporeling.schedule.copying import ends_of


def work_of(node: Node) -> int:
    types = [value.type for value in node.inputs]
    return estimate(node.op.flops(*types)) if all(isinstance(type_, TensorType) for type_ in types) else 0


def elements(value: Value) -> int:
    return estimate(value.size) if isinstance(value.type, TensorType) else 0


def crossing_values(graph: Graph, nodes: Collection[Node]) -> set[Value]:
    return set[Value]().union(*ends_of(graph, nodes))
