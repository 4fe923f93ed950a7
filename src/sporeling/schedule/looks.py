"""Shows a run's callbacks the tensors that go into each step and come out of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sporeling.graph import Expr, Graph, Label, Node, Type, Value
from sporeling.graph.core import whole_symbols
from sporeling.ops.interpret import Nested, bind_shapes
from sporeling.ops.labels import restored, symbols_in
from sporeling.runtime.context import Context
from sporeling.runtime.program import Program, Timing
from sporeling.schedule.backend import Backend
from sporeling.schedule.guests import running
from sporeling.schedule.placement import Placement

_ONE_STEP_FOR_EACH_NODE = ("reference", "opencl")


@dataclass(frozen=True, eq=False)
class Look(Nested):
    """Generated code calls it before or after the step of its node's name."""

    is_after: bool
    kinds: tuple[str, ...]  # of the step's operators
    labels: tuple[tuple[Label, ...], ...]  # of each input
    pure = False

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def symbols(self) -> frozenset[Expr]:
        return frozenset[Expr]().union(*(symbols_in(each) for labels in self.labels for each in labels))

    def infer(self, *types: Type) -> tuple[Type, ...]:
        return ()

    def run_as(self, name: str, symbols: Mapping[Expr, int], *values: Any) -> tuple[Any, ...]:
        running.get().watcher(self.is_after, name, self.kinds, _shown(zip(self.labels, values), symbols))
        return ()


class Watched:
    """A program of at most one step that runs outside generated code."""

    def __init__(self, program: Program, graph: Graph) -> None:
        self._program, self._graph, self.steps = program, graph, program.steps

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        self._show(False, self._graph.inputs, arguments, context)
        results = self._program.run(arguments, context)
        self._show(True, self._graph.outputs, results, context)
        return results

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        return self._program.profile(arguments, context)

    def _show(self, is_after: bool, values: tuple[Value, ...], contents: Sequence[Any], context: Context) -> None:
        symbols = context.scratch.setdefault(Watched, {})  # a label may use sizes that earlier stages have seen
        bind_shapes(whole_symbols(values), values, contents, symbols)
        for step in self.steps:
            labels = ([each for each in x.labels or () if symbols_in(each) <= symbols.keys()] for x in values)
            context.watcher(is_after, step.name, step.ops, _shown(zip(labels, contents), symbols))


def apart(groups: Iterable[list[Node]], placements: Mapping[Node, Placement]) -> list[list[Node]]:
    """Only generated code can be looked into, so other back ends get their steps one by one."""

    def is_split(backend: Backend | None) -> bool:
        return backend is None or backend.name in _ONE_STEP_FOR_EACH_NODE

    parts = ([[n] for n in nodes] if is_split(placements[nodes[0]].backend) else [nodes] for nodes in groups)
    return [nodes for part in parts for nodes in part]


def _shown(pairs: Iterable[tuple[Iterable[Label], Any]], symbols: Mapping[Expr, int]) -> dict[str, Any]:
    return {each.name: _copy(restored(each, content, symbols)) for labels, content in pairs for each in labels}


def _copy(content: Any) -> Any:
    """The callback may keep what it is shown, and the memory is about to serve another step."""
    if isinstance(content, list):
        return [_copy(item) for item in content]
    return content.copy() if hasattr(content, "copy") else content
