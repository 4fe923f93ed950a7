"""Runs a graph with the operators' NumPy meanings."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sporeling.errors import InputError, ModelError, RunError
from sporeling.graph import Check, Expr, Graph, Node, Op, TensorType, Value
from sporeling.graph.dims import LARGEST, evaluate
from sporeling.graph.types import unwrapped
from sporeling.ops.symbolic import Bind

Symbols = dict[Expr, int]


@dataclass(frozen=True)
class Nested(Op):
    """An operator that runs graphs, and so needs the values of the symbols around it."""

    def run(self, symbols: Mapping[Expr, int], *values: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def run_as(self, name: str, symbols: Mapping[Expr, int], *values: Any) -> tuple[Any, ...]:
        """`run`, for the node of this name."""
        return self.run(symbols, *values)

    def reference(self, *values: Any) -> tuple[Any, ...]:
        return self.run({}, *values)


def interpret(graph: Graph, arguments: Sequence[Any], outer: Mapping[Expr, int] | None = None) -> list[Any]:
    """Tensors are arrays, lists are lists, and an absent optional is None."""
    steps, results = walk(graph, arguments, outer), None
    try:
        while True:
            results = run_node(*steps.send(results))
    except StopIteration as end:
        return end.value


def walk(
    graph: Graph, arguments: Sequence[Any], outer: Mapping[Expr, int] | None
) -> Generator[tuple[Node, list[Any], Symbols], Any, list[Any]]:
    """Ask for each node to be run, as `run_node` does it, and return the graph's results."""
    symbols = dict(outer or {})
    bind_shapes(graph.parameters, graph.inputs, arguments, symbols)
    waiting = run_checks(graph.checks, symbols, from_inputs=outer is None)
    values = dict(zip(graph.inputs, arguments))

    def read(value: Value) -> Any:
        return values[value] if value.data is None else value.data

    for node in graph.nodes:
        values.update(zip(node.outputs, (yield node, [read(value) for value in node.inputs], symbols)))
        if node.op.binds:
            waiting = run_checks(waiting, symbols, from_inputs=False)
        for value in node.inputs:
            if graph.users[value][-1] is node:
                values.pop(value, None)
    return [read(value) for value in graph.outputs]


def run_node(node: Node, arguments: Sequence[Any], symbols: Symbols) -> tuple[Any, ...]:
    """Run one node, and add the symbols that it binds to `symbols`."""
    op = node.op
    if isinstance(op, Bind):
        symbols.update(zip(op.targets, (max(-LARGEST, min(int(item), LARGEST)) for item in arguments[0].flat)))
        return ()
    if isinstance(op, Nested):
        results = op.run_as(node.name, symbols, *arguments)
    else:
        try:
            results = apply_reference(op.resolve(symbols) if node.symbols else op, arguments)
        except (RunError, ModelError, InputError, MemoryError) as error:
            raise RunError(f"node {node.name!r} ({op.kind}): {str(error) or 'out of memory'}") from error
    bind_shapes(op.binds, node.outputs, results, symbols)
    return results


def apply_reference(op: Op, arguments: Sequence[Any]) -> tuple[Any, ...]:
    with np.errstate(all="ignore"):
        result = op.reference(*arguments)
    results = result if isinstance(result, tuple) else (result,)
    return tuple(np.asarray(item) if isinstance(item, np.generic) else item for item in results)


def bind_shapes(targets: Sequence[Expr], values: Sequence[Value], contents: Sequence[Any], symbols: Symbols) -> None:
    """Give each target the size that it stands for in the shapes of `values`; 0 if its optional is absent."""
    symbols.update(dict.fromkeys(targets, 0))
    for value, content in zip(values, contents) if targets else ():
        type_ = unwrapped(value.type)
        if isinstance(type_, TensorType) and content is not None:
            sizes = zip(type_.shape, content.shape)
            symbols.update((dim, size) for dim, size in sizes if isinstance(dim, Expr) and dim in targets)


def run_checks(checks: Sequence[Check], symbols: Symbols, *, from_inputs: bool) -> list[Check]:
    """Test the checks whose symbols are bound, and give the others."""
    waiting = []
    for check in checks:
        if not check.symbols <= symbols.keys():
            waiting.append(check)
            continue
        given, expected = evaluate(check.given, symbols), evaluate(check.expected, symbols)
        if given < expected or (given > expected and check.relation == "=="):
            raise check.failure(given, expected, from_inputs=from_inputs)
    return waiting
