"""Back ends that are not Sporeling's: a user's own, and one that is not there at all."""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sporeling.backends.boundary import Boundary, one_step, one_timing, own_copy
from sporeling.errors import DeviceError, Error, RunError
from sporeling.graph import Array, Graph, Node, TensorType, Value
from sporeling.graph.dims import evaluate, symbols_of
from sporeling.ops.custom import read_only
from sporeling.ops.interpret import Symbols, run_node
from sporeling.ops.symbolic import Dims
from sporeling.runtime.context import Context
from sporeling.runtime.program import Timing
from sporeling.schedule.backend import Progress
from sporeling.schedule.copying import Copy


@dataclass
class Absent:
    name: str
    reason: str

    def decline(self, node: Node) -> str:
        return f"absent: {self.reason}"

    def compile(self, graph: Graph, progress: Progress | None = None) -> Any:
        raise DeviceError(self.reason)


class ForeignBackend:
    """Lets a user's back end be simple, and trusts none of its answers."""

    def __init__(self, backend: Any) -> None:
        self.name, self.kind, self._backend = backend.name, getattr(backend, "kind", None), backend

    def decline(self, node: Node) -> str | None:
        try:
            reason = self._backend.decline(node)
        except Exception as error:
            return f"its `decline` raised {type(error).__name__}: {error}"
        return None if reason is None else str(reason) or "declined"

    def compile(self, graph: Graph, progress: Progress | None = None) -> ForeignProgram:
        return ForeignProgram(self._backend, graph)


class ForeignProgram:
    """The checks that the inputs decide are tested here, and the `Dims` that they decide become inputs."""

    def __init__(self, backend: Any, graph: Graph) -> None:
        self._backend, self._graph, self._boundary = backend, graph, Boundary(graph)
        self._dims = [n for n in graph.nodes if isinstance(n.op, Dims) and n.symbols <= self._boundary.known]
        copy = Copy([*graph.inputs, *(node.output for node in self._dims)])
        for node in graph.nodes:
            if not isinstance(node.op, Dims):
                copy.add(node.op, node.inputs, node.outputs, node.name)
        self._function = backend.compile(copy.finish(graph.outputs, graph.checks, graph.parameters))
        if not callable(self._function):
            raise DeviceError(f"its `compile` gave {type(self._function).__name__}, not a function")
        self.steps = one_step(graph, backend.name)

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        return self._run(arguments, self._boundary.symbols(arguments), context)

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        start, symbols = time.perf_counter(), self._boundary.symbols(arguments)
        results = self._run(arguments, symbols, context)
        return results, one_timing(self._graph, symbols, time.perf_counter() - start, [*arguments, *results])

    def _run(self, arguments: Sequence[Any], symbols: Symbols, context: Context) -> list[Any]:
        given = [*arguments, *(run_node(node, [], symbols)[0] for node in self._dims)]
        context.check()
        try:
            if hasattr(self._backend, "allocate"):
                room = context.scratch.get(self) or context.scratch.setdefault(self, _Room(self._backend))
                given = [room.holding(place, x) for place, x in enumerate(given)]
            results = [own_copy(result) for result in self._function(*map(read_only, given))]
        except Error:
            raise
        except Exception as error:
            raise RunError(f"{self._subject} raised {type(error).__name__}: {error}") from error
        if len(results) != len(self._graph.outputs):
            raise RunError(f"{self._subject} gave {len(results)} results, expected {len(self._graph.outputs)}")
        for result, value in zip(results, self._graph.outputs):
            self._verify(result, value, symbols)
        return results

    @property
    def _subject(self) -> str:
        return f"the subgraph of {self.steps[0].name!r} on {self._backend.name}"

    def _verify(self, result: Any, value: Value, symbols: Symbols) -> None:
        if isinstance(value.type, TensorType):
            found = TensorType(result.dtype, result.shape) if isinstance(result, np.ndarray) else type(result).__name__
            shape = [evaluate(dim, symbols) if symbols_of([dim]) <= symbols.keys() else None for dim in value.shape]
            is_like = isinstance(found, TensorType) and (found.dtype, found.rank) == (value.dtype, value.rank)
            if not is_like or any(size not in (None, actual) for size, actual in zip(shape, result.shape)):
                expected = [dim if size is None else size for dim, size in zip(value.shape, shape)]
                raise RunError(f"{self._subject} gave {found}, expected {value.tensor.with_shape(expected)}")


class _Room:
    """One thread's copies of a program's inputs, in the back end's memory. Each block lasts until it is too small."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._blocks: dict[int, Any] = {}
        weakref.finalize(self, _release_all, backend, self._blocks)

    def holding(self, place: int, x: Any) -> Any:
        if not isinstance(x, np.ndarray) or x.dtype.hasobject:
            return x
        if place in self._blocks and memoryview(self._blocks[place]).nbytes < x.nbytes:
            _release_all(self._backend, {place: self._blocks.pop(place)})
        if place not in self._blocks:
            self._blocks[place] = self._backend.allocate(max(x.nbytes, 1))
        copy: Array = np.ndarray(x.shape, x.dtype, self._blocks[place])
        copy[...] = x
        return copy


def _release_all(backend: Any, blocks: dict[int, Any]) -> None:
    for block in blocks.values() if hasattr(backend, "release") else ():
        backend.release(block)
