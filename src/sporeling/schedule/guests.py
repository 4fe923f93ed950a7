"""Other devices inside loops, branches and functions. The CPU or NumPy stays in control, and calls on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from sporeling.graph import Expr, Graph, Node, Op, TensorType, Type
from sporeling.graph.core import whole_symbols
from sporeling.ops.control import Call, Control, Function
from sporeling.ops.interpret import Nested
from sporeling.ops.symbolic import Bind, Dims
from sporeling.runtime.context import Context
from sporeling.runtime.program import Program, Step, Timing
from sporeling.schedule.backend import Backend, is_own
from sporeling.schedule.copying import Copy, carrier_of, ends_of
from sporeling.schedule.grouping import group
from sporeling.schedule.islands import arrange
from sporeling.schedule.placement import Choices, Placement, reasons_of

running: ContextVar[Context] = ContextVar("running")


@dataclass(eq=False)
class Guest:
    """A closed graph of `nodes`, for another back end than the one that runs the body around them."""

    label: str  # the kind of the operator that stands for it
    backend: Backend
    graph: Graph
    nodes: tuple[Node, ...]
    program: Program = field(init=False)


@dataclass(frozen=True, eq=False)
class Visit(Nested):
    """Runs a guest."""

    guest: Guest
    pure = False

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def kind(self) -> str:
        return self.guest.label

    def infer(self, *types: Type) -> tuple[Type, ...]:
        return tuple(value.type for value in self.guest.graph.outputs)

    def run(self, symbols: Mapping[Expr, int], *values: Any) -> tuple[Any, ...]:
        context, arguments = running.get(), [_dense(value) for value in values]
        if (totals := context.scratch.get(self.guest)) is None:
            return tuple(self.guest.program.run(arguments, context))
        results, timings = self.guest.program.profile(arguments, context)
        totals[:] = (Timing._make(map(sum, zip(*pair))) for pair in zip(totals, timings))
        return tuple(results)


def _dense(value: Any) -> Any:
    if isinstance(value, list):
        return [_dense(item) for item in value]
    is_strided = hasattr(value, "flags") and not (value.flags.c_contiguous and value.flags.aligned)
    return value.copy() if is_strided else value


class Hosts:
    """Gives each control node that the CPU or NumPy runs new `ops`, in whose graphs a `Visit` replaces a subgraph."""

    def __init__(self, choices: Choices, placements: Mapping[Node, Placement]) -> None:
        self.guests: list[Guest] = []
        self.reasons: dict[tuple[str, str], str] = {}
        self.ops: dict[Node, Op] = {}
        self._choices = choices
        self._functions: dict[tuple[Function, int], Function] = {}
        self._pending: list[tuple[Function, Graph, Backend]] = []
        if choices.pins or not all(map(is_own, choices.backends)):
            for node, (host, _) in placements.items():
                if host is not None and is_own(host) and isinstance(node.op, Control):
                    self.ops[node] = self._op(node.op, host)
            for function, graph, host in self._pending:  # which grows meanwhile
                function.graph = self._body(graph, host)

    def _op(self, op: Op, host: Backend) -> Op:
        if not isinstance(op, Call):
            return op.with_graphs(tuple(self._body(graph, host) for graph in op.graphs))
        key = op.function, id(host)
        if key not in self._functions:
            self._functions[key] = successor = Function(op.function.name)
            successor.graph = op.function.graph  # until its turn comes
            self._pending.append((successor, op.function.graph, host))
        return replace(op, function=self._functions[key])

    def _body(self, graph: Graph, host: Backend) -> Graph:
        placements, _ = arrange(graph, self._choices, is_nested=True)
        self.reasons |= reasons_of(placements)
        for node, (backend, _) in placements.items():
            may_leave = self._choices.is_pinned(node, backend) and not (node.op.binds or node.op.graphs)
            if backend is None or (is_own(backend) and not may_leave):
                placements[node] = Placement(host, "")
        copy = Copy(graph.inputs)
        for nodes in group(placements):
            backend = placements[nodes[0]].backend
            if backend is not None and backend is not host:
                self._invite(graph, nodes, backend, copy)
                continue
            for node in nodes:
                op = self._op(node.op, host) if isinstance(node.op, Control) else node.op
                copy.add(op, node.inputs, node.outputs, node.name)
        return copy.finish(graph.outputs, graph.checks, graph.parameters, graph.name)

    def _invite(self, graph: Graph, nodes: Sequence[Node], backend: Backend, body: Copy) -> None:
        inputs, outputs = ends_of(graph, nodes)
        parameters = whole_symbols(tuple(x for x in inputs if isinstance(x.type, TensorType)))
        sizes = (x.op for node in nodes for x in node.inputs if isinstance(x.op, Dims))
        needed = set[Expr]().union(*(node.symbols for node in nodes), *(op.symbols for op in sizes))
        foreign = sorted(needed.difference(parameters), key=lambda symbol: symbol.terms)
        carriers = list(map(carrier_of, foreign))
        own = Copy([*inputs, *carriers])
        for symbol, carrier in zip(foreign, carriers):
            own.add(Bind((symbol,)), [carrier], [], "")
        for node in nodes:
            own.add(node.op, node.inputs, node.outputs, node.name)
        guest = Guest(f"Subgraph {len(self.guests)}", backend, own.finish(outputs, (), parameters), tuple(nodes))
        self.guests.append(guest)
        body.add(Visit(guest), [*inputs, *carriers], outputs, nodes[0].name)


class WithGuests:
    """A program whose steps show those of its guests, in the place of the calls to them."""

    def __init__(self, program: Program, guests: Sequence[Guest]) -> None:
        self._program, self._guests = program, guests
        self.steps = tuple(self._merged(program.steps, {guest: guest.program.steps for guest in guests}))

    def run(self, arguments: Sequence[Any], context: Context) -> list[Any]:
        return self._program.run(arguments, context)

    def profile(self, arguments: Sequence[Any], context: Context) -> tuple[list[Any], list[Timing]]:
        totals = {guest: [Timing()] * len(guest.program.steps) for guest in self._guests}
        context.scratch.update(totals)
        try:
            results, timings = self._program.profile(arguments, context)
        finally:
            for guest in totals:
                del context.scratch[guest]
        return results, self._merged(timings, totals)

    def _merged(self, own: Sequence[Any], theirs: Mapping[Guest, Sequence[Step | Timing]]) -> list[Any]:
        """NumPy lists no steps inside a loop, so the guests of one come last."""
        left = {(guest.label,): items for guest, items in theirs.items()}
        labels = set(left)
        merged: list[Any] = []
        for step, item in zip(self._program.steps, own):
            merged += left.pop(step.ops, ()) if step.ops in labels else [item]
        return merged + [item for items in left.values() for item in items]
