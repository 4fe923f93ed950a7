"""Runs what another runtime has built."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sporeling.backends.boundary import Boundary, one_step, one_timing
from sporeling.backends.delegates.writer import Written
from sporeling.backends.reference import ReferenceProgram
from sporeling.errors import DeviceError, RunError
from sporeling.graph import Array, Expr, Graph, Value
from sporeling.graph.dims import evaluate
from sporeling.ops.interpret import Symbols
from sporeling.ops.movement import Concat
from sporeling.runtime.context import Context
from sporeling.runtime.program import Timing

if TYPE_CHECKING:
    from sporeling.backends.delegates.delegate import Delegate

# Gives new arrays, in the order of the model's outputs. Several threads may call it at once.
Engine = Callable[[dict[str, Array]], list[Array]]

_MOST_SHAPES = 256
_LONGEST_COMPLAINT = 300
_PATIENCE, _MORE_PATIENCE = 3, 4  # equal shapes in a row that earn an engine of their own, and the next time's factor


class _Sized(NamedTuple):
    """What follows from one set of input shapes."""

    symbols: Symbols
    feeds: dict[str, Array]
    lengths: list[int]  # for each of the watched indices
    is_empty: bool


class DelegateProgram:
    """Runtimes fail or crash on empty tensors, and some narrow int64: NumPy takes the runs that would meet either."""

    def __init__(self, delegate: Delegate, graph: Graph, written: Written, engine: Engine) -> None:
        self.steps = one_step(graph, delegate.name, delegate.precision)
        self._delegate, self._graph, self._engine, self._boundary = delegate, graph, engine, Boundary(graph)
        self._inputs, self._sizes, self._indices = list(written.inputs.items()), written.sizes, written.indices
        self._computed = tuple(written.outputs)
        self._is_direct = self._computed == graph.outputs and not self._indices
        self._limit = delegate.largest_integer or 0
        read = ((place, graph.inputs[place].dtype) for _, place in self._inputs if self._limit)
        self._wide = [place for place, dtype in read if dtype.kind == "i" and dtype.itemsize > 2]
        touched = (node.outputs if isinstance(node.op, Concat) else node.inputs + node.outputs for node in graph.nodes)
        self._dims = {dim for values in touched for value in values for dim in value.shape if isinstance(dim, Expr)}
        self._sized: dict[Hashable, _Sized] = {}
        self._fixed = None if self._boundary.known else self._size(())
        self._tailored: tuple[_Sized | None, Engine] = None, engine
        self._latest: _Sized | None = None
        self._repeats, self._patience = 0, _PATIENCE if delegate.gains_from_fixed_shapes and self._dims else None

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        sized = self._fixed or self._size(arguments)
        if sized.is_empty or (self._wide and not all(_within(arguments[p], self._limit) for p in self._wide)):
            return ReferenceProgram(self._graph).run(arguments, context)
        feeds = sized.feeds.copy()
        for name, place in self._inputs:
            feeds[name] = arguments[place]
        if self._indices:
            self._check_indices(dict(zip(self._graph.inputs, arguments)), sized, computed=False)
        if context.words[0]:
            context.check()
        engine = self._engine if self._patience is None else self._engine_for(sized, self._patience)
        try:
            results = engine(feeds)
        except Exception as error:
            subject = f"the subgraph of {self.steps[0].name!r} on {self._delegate.name}"
            raise RunError(f"{subject} failed: {brief(error)}") from error
        return results if self._is_direct else self._outputs(arguments, results, sized)

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        start = time.perf_counter()
        results = self.run(arguments, context)
        seconds = time.perf_counter() - start
        return results, one_timing(self._graph, self._size(arguments).symbols, seconds, [*arguments, *results])

    def _outputs(self, arguments: Sequence[Any], results: list[Array], sized: _Sized) -> list[Array]:
        """An engine gives no input or constant and nothing twice, and it also gives the indices to check."""
        fresh = dict(zip(self._computed, results))
        known = dict(zip(self._graph.inputs, arguments)) | fresh
        self._check_indices(known, sized, computed=True)
        return [fresh.pop(x) if x in fresh else np.array(known.get(x, x.data), order="C") for x in self._graph.outputs]

    def _engine_for(self, sized: _Sized, patience: int) -> Engine:
        """Threads may miscount, which only moves the moment of a build."""
        served, engine = self._tailored
        self._repeats, self._latest = self._repeats + 1 if sized is self._latest else 1, sized
        if served is sized:
            return engine
        if self._repeats < patience:
            return self._engine
        self._patience = patience * _MORE_PATIENCE
        try:
            engine = self._delegate.engine(self._graph, sized.symbols)[1]
        except DeviceError:
            engine = self._engine
        self._tailored = sized, engine
        return engine

    def _size(self, arguments: Sequence[Array]) -> _Sized:
        key: list[Hashable] = [x.shape for x in arguments] if self._graph.parameters else []
        for _, place in self._boundary.binds:
            key.append(arguments[place].tobytes())
        if (sized := self._sized.get(tuple(key))) is None:
            symbols = self._boundary.symbols(arguments)
            feeds = {name: np.array([evaluate(dim, symbols)], np.int64) for name, dim in self._sizes.items()}
            lengths = [evaluate(each.length, symbols) for each in self._indices]
            sized = _Sized(symbols, feeds, lengths, any(evaluate(dim, symbols) == 0 for dim in self._dims))
            self._sized = {**(self._sized if len(self._sized) < _MOST_SHAPES else {}), tuple(key): sized}
        return sized

    def _check_indices(self, known: dict[Value, Array], sized: _Sized, *, computed: bool) -> None:
        for (value, _, node), length in zip(self._indices, sized.lengths):
            found: Any = known.get(value, value.data)
            if (value.node is not None) == computed and not _within(found, length):
                wrong = next(index for index in np.ravel(found).tolist() if not -length <= index < length)
                complaint = f"index {wrong} is out of range for an axis of length {length}"
                raise RunError(f"node {node.name!r} ({node.op.kind}): {complaint}")


def _within(x: Any, limit: int) -> bool:
    return not x.size or (-limit <= int(x.min()) and int(x.max()) < limit)


def brief(error: Exception) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _LONGEST_COMPLAINT else f"... {text[-_LONGEST_COMPLAINT:]}"
