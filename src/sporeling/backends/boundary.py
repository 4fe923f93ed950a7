"""What Python does around a program that knows nothing of symbols: find their values, and test the checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sporeling.errors import RunError
from sporeling.graph import Graph, Node, TensorType
from sporeling.graph.dims import evaluate
from sporeling.ops.interpret import Symbols, bind_shapes, run_checks, run_node
from sporeling.ops.symbolic import Bind, Dims
from sporeling.runtime.program import Step, Timing


class Boundary:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        places = {value: place for place, value in enumerate(graph.inputs)}
        binds = (node for node in graph.nodes if isinstance(node.op, Bind) and node.inputs[0] in places)
        self.binds = [(node, places[node.inputs[0]]) for node in binds]
        self.known = frozenset(graph.parameters).union(*(node.op.binds for node, _ in self.binds))

    def symbols(self, arguments: Sequence[Any]) -> Symbols:
        """The `known` symbols. Raises if a check on them fails."""
        symbols: Symbols = {}
        bind_shapes(self.graph.parameters, self.graph.inputs, arguments, symbols)
        waiting = run_checks(self.graph.checks, symbols, from_inputs=True)
        for node, place in self.binds:
            run_node(node, [arguments[place]], symbols)
        run_checks(waiting, symbols, from_inputs=False)
        return symbols


def own_copy(result: Any) -> Any:
    """For the caller. A result may be a view of an input, of a constant, or of memory that will be used again."""
    if isinstance(result, list):
        return [own_copy(item) for item in result]
    try:
        return np.array(result, order="C") if isinstance(result, np.ndarray | np.generic) else result
    except MemoryError as error:
        raise RunError(str(error)) from None


def working_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if not isinstance(node.op, Bind | Dims)]


def one_step(graph: Graph, device: str, precision: str = "fp32") -> tuple[Step, ...]:
    """For a program that cannot be seen into."""
    nodes = working_nodes(graph)
    return (Step(nodes[0].name, tuple(node.op.kind for node in nodes), device, precision),) if nodes else ()


def one_timing(graph: Graph, symbols: Symbols, seconds: float, crossing: Sequence[Any]) -> list[Timing]:
    nodes = working_nodes(graph)
    countable = (n for n in nodes if n.symbols <= symbols.keys() and not n.op.binds)
    tensors = (n for n in countable if all(isinstance(value.type, TensorType) for value in n.inputs))
    flops = sum(evaluate(node.op.flops(*(value.type for value in node.inputs)), symbols) for node in tensors)
    weights = {value: value.data.nbytes for node in nodes for value in node.inputs if value.data is not None}
    moved = sum(weights.values()) + sum(item.nbytes for item in crossing if isinstance(item, np.ndarray))
    return [Timing(seconds, 1, flops, moved)] if nodes else []
