"""The back end that takes every node, and runs it with NumPy."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sporeling.backends.boundary import own_copy, working_nodes
from sporeling.backends.precisions import precision_of
from sporeling.errors import Error, RunError
from sporeling.graph import Graph, Node, TensorType, Type
from sporeling.graph.dims import evaluate
from sporeling.ops.control import stop_check
from sporeling.ops.interpret import Symbols, run_node, walk
from sporeling.runtime.context import Context
from sporeling.runtime.program import Step, Timing
from sporeling.schedule.backend import Progress
from sporeling.schedule.guests import running

# What NumPy raises about data. Anything else, such as the exception of a signal handler, passes as it is.
_FAULTS = (ArithmeticError, LookupError, MemoryError, RecursionError, TypeError, ValueError)


class ReferenceBackend:
    name = "reference"

    def decline(self, node: Node) -> str | None:
        return None

    def compile(self, graph: Graph, progress: Progress | None = None) -> ReferenceProgram:
        return ReferenceProgram(graph)


class ReferenceProgram:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._work = working_nodes(graph)
        self.steps = tuple(Step(node.name, (node.op.kind,), "reference", precision_of([node])) for node in self._work)

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        return self._interpret(arguments, context, _run_guarded)

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        timings: dict[Node, Timing] = {}

        def run_timed(node: Node, given: Sequence[Any], symbols: Symbols) -> tuple[Any, ...]:
            start = time.perf_counter()
            results = _run_guarded(node, given, symbols)
            seconds = time.perf_counter() - start
            types = [_actual_type(content, value.type) for content, value in zip(given, node.inputs)]
            flops = 0 if node.op.graphs else evaluate(node.op.flops(*types), symbols)
            moved = sum(item.nbytes for item in (*given, *results) if isinstance(item, np.ndarray))
            timings[node] = Timing(seconds, 1, flops, moved)
            return results

        return self._interpret(arguments, context, run_timed), [timings[node] for node in self._work]

    def _interpret(self, arguments: Sequence[Any], context: Context, run: Callable[..., Any]) -> list[Any]:
        requests, results = walk(self._graph, arguments, None), None
        with stoppable(context):
            try:
                while True:
                    context.check()
                    results = run(*requests.send(results))
            except StopIteration as end:
                return [own_copy(result) for result in end.value]


@contextmanager
def stoppable(context: Context) -> Iterator[None]:
    """Makes the interpreter's loops and calls heed `context`, and hands it to the devices inside them."""
    token, outer = stop_check.set(context.check), running.set(context)
    try:
        yield
    finally:
        running.reset(outer)
        stop_check.reset(token)


def _run_guarded(node: Node, arguments: Sequence[Any], symbols: Symbols) -> tuple[Any, ...]:
    try:
        return run_node(node, arguments, symbols)
    except Error:
        raise
    except _FAULTS as error:
        raise RunError(f"node {node.name!r} ({node.op.kind}): {error}") from error


def _actual_type(content: Any, declared: Type) -> Type:
    return TensorType(content.dtype, content.shape) if isinstance(declared, TensorType) else declared
