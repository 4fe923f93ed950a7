"""Makes a closed graph of each group of nodes, and numbers the values that pass between them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from sporeling.graph import Check, Expr, Graph, Node, Op, TensorType, Value
from sporeling.graph.core import whole_symbols
from sporeling.graph.types import symbols_of_type
from sporeling.ops.symbolic import Bind, Dims
from sporeling.schedule.backend import Backend
from sporeling.schedule.copying import Copy, carrier_of, new_node
from sporeling.schedule.guests import Guest, Hosts
from sporeling.schedule.placement import Placement, reasons_of


@dataclass(frozen=True)
class Stage:
    backend: Backend | None  # None for a stage that needs no device: it checks shapes, copies, or calls a user's kernel
    graph: Graph
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    nodes: tuple[Node, ...] = ()  # of the whole graph


@dataclass(frozen=True)
class Schedule:
    """The graph's inputs fill the first slots. A single stage is the whole graph."""

    stages: tuple[Stage, ...]
    results: tuple[int, ...]
    reasons: Mapping[tuple[str, str], str]  # for each fallback, by the name and kind of its node
    guests: tuple[Guest, ...] = ()


@dataclass(eq=False)
class _Part:
    """A stage in the making, in terms of the whole graph's values."""

    backend: Backend | None
    nodes: list[Node]
    checks: list[Check] = field(default_factory=list)
    inputs: dict[Value, None] = field(default_factory=dict)
    outputs: list[tuple[Value, int]] = field(default_factory=list)  # each with its slot
    parameters: tuple[Expr, ...] = ()


def cut(
    graph: Graph, groups: list[list[Node]], placements: Mapping[Node, Placement], idle: Backend | None, hosts: Hosts
) -> Schedule:
    """`idle` runs a graph without work."""
    reasons = hosts.reasons | reasons_of(placements)
    if len(groups) <= 1 and not hosts.guests and _has_plain_boundary(graph):
        count = len(graph.inputs)
        writes = tuple(range(count, count + len(graph.outputs)))
        backend = placements[groups[0][0]].backend if groups else idle
        return Schedule((Stage(backend, graph, tuple(range(count)), writes, graph.nodes),), writes, reasons)
    cutter = _Cutter(graph, [_Part(placements[nodes[0]].backend, nodes) for nodes in groups])
    stages = (cutter.stage(part, hosts.ops if hosts.guests else {}) for part in cutter.parts)
    return Schedule(tuple(stages), cutter.results, reasons, tuple(hosts.guests))


def _has_plain_boundary(graph: Graph) -> bool:
    """A back end has agreed to the values that its nodes touch. Others must be of a type that all can handle."""
    touched = {value for node in graph.nodes for value in node.inputs + node.outputs}
    others = (value.type for value in graph.inputs + graph.outputs if value not in touched)
    return all(isinstance(type_, TensorType) and type_.dtype.kind in "biuf" for type_ in others)


class _Cutter:
    """Puts an entry, which tests the inputs' shapes, before the parts, and an exit, for stray outputs, after them."""

    def __init__(self, graph: Graph, parts: list[_Part]) -> None:
        entry = _Part(None, [], inputs=dict.fromkeys(graph.inputs), parameters=graph.parameters)
        exit_ = _Part(None, [])
        self.parts = [entry, *parts, exit_]
        self._slots = {value: slot for slot, value in enumerate(graph.inputs)}
        self._count = len(graph.inputs)
        self._makers = {value: part for part in parts for node in part.nodes for value in node.outputs}
        self._binders = dict.fromkeys(graph.parameters, entry)
        self._binders.update((symbol, part) for part in parts for node in part.nodes for symbol in node.op.binds)
        self._carriers: dict[Expr, Value] = {}

        position = {part: index for index, part in enumerate(self.parts)}
        for check in graph.checks:
            binders = (self._binders[symbol] for symbol in check.symbols)
            max(binders, key=position.__getitem__, default=entry).checks.append(check)
        self.results = tuple(self._write(self._makers.get(value, exit_), value) for value in graph.outputs)
        for part in self.parts[1:]:
            self._close(part)

    def stage(self, part: _Part, ops: Mapping[Node, Op]) -> Stage:
        copy = Copy(part.inputs)
        for node in part.nodes:
            copy.add(ops.get(node, node.op), node.inputs, node.outputs, node.name)
        graph = copy.finish([value for value, _ in part.outputs], part.checks, part.parameters)
        reads = tuple(self._slots[value] for value in part.inputs)
        return Stage(part.backend, graph, reads, tuple(slot for _, slot in part.outputs), tuple(part.nodes))

    def _write(self, part: _Part, value: Value) -> int:
        part.outputs.append((value, self._count))
        if self._makers.get(value) is part:
            self._slots[value] = self._count
        self._count += 1
        return self._count - 1

    def _close(self, part: _Part) -> None:
        """Bring in the values and the symbols that `part` takes from the parts before it."""
        needed = set[Expr]().union(*(item.symbols for item in part.nodes), *(check.symbols for check in part.checks))
        for value in [*(value for node in part.nodes for value in node.inputs), *(value for value, _ in part.outputs)]:
            needed |= symbols_of_type(value.type)
            if isinstance(value.op, Dims) and value not in self._makers:
                needed |= value.op.symbols
            elif value.data is None and self._makers.get(value) is not part:
                self._read(part, value)
        part.parameters = whole_symbols(tuple(value for value in part.inputs if isinstance(value.type, TensorType)))
        foreign = [symbol for symbol in needed.difference(part.parameters) if self._binders[symbol] is not part]
        foreign.sort(key=lambda symbol: symbol.terms)
        part.nodes[:0] = [new_node(Bind((symbol,)), [self._carry(symbol, part)], [], "") for symbol in foreign]

    def _read(self, part: _Part, value: Value) -> None:
        if value not in self._slots:
            self._write(self._makers[value], value)
        part.inputs[value] = None

    def _carry(self, symbol: Expr, reader: _Part) -> Value:
        """A tensor that takes the value of `symbol` from the part that binds it to `reader`."""
        if symbol not in self._carriers:
            self._carriers[symbol] = carrier = carrier_of(symbol)
            self._makers[carrier] = self._binders[symbol]
        self._read(reader, self._carriers[symbol])
        return self._carriers[symbol]
