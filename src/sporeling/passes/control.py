"""Simplifies control flow by tracing it again, with what is known by now.

Constants and exact sizes flow into nested graphs and out of them, decided branches go, functions are inlined, and
the tail calls that `.ms` and MindIR files write become the branches and loops that they came from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from sporeling.errors import ModelError
from sporeling.graph import Check, Graph, Node, NotStatic, TensorType, Value, dims
from sporeling.graph.core import whole_symbols
from sporeling.graph.types import BOOL, symbols_of_type
from sporeling.limits import LimitError, Quota
from sporeling.ops import structured
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.control import Call, Control, Function, Loop, Switch, tail
from sporeling.ops.elementwise import Cast, Elementwise, Where
from sporeling.ops.functions import with_more_stack
from sporeling.ops.joins import Joined, types_of
from sporeling.ops.lists import ListSplit
from sporeling.passes.control_loops import appended_item, loop_rules
from sporeling.passes.facts import producer
from sporeling.passes.nesting import everywhere
from sporeling.passes.replay import CannotReplay, Replay

_MOST_ROUNDS = 16  # each level of nested loops takes two or three
_STEPS, _STEPS_PER_NODE = 20_000, 16  # of a round; the traces of nested loops multiply
_SMALL_FUNCTION = 16  # nodes
_CHEAP_BRANCH = 32  # elements computed, in all nodes together


def simplify_control(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    for _ in range(_MOST_ROUNDS):
        b, round_ = GraphBuilder(cautious=True), _Round(graph)
        inputs = [b.input(value.type, value.name) for value in graph.inputs]
        try:
            outputs = _Retrace(b, round_).run(graph, inputs, exact=True)
        except (CannotReplay, LimitError, ModelError, NotStatic):  # it stays as it is, and says what is wrong in a run
            break
        graph = b.finish(outputs, graph.parameters, graph.name)
        if not round_.changed:
            break
    return everywhere(graph, loop_rules)


class _Round:
    def __init__(self, graph: Graph) -> None:
        self.call_sites = Counter(node.op.function for node in graph.walk() if isinstance(node.op, Call))
        self.changed = False
        self.steps = Quota(allowed=_STEPS + _STEPS_PER_NODE * sum(1 for _ in graph.walk()))

    def should_inline(self, function: Function) -> bool:
        """Inlining ends, because every cycle of calls is entered at a function that is called from two places."""
        if self.call_sites[function] == 1:
            return True
        return len(function.graph.nodes) <= _SMALL_FUNCTION and not any(node.op.graphs for node in function.graph.nodes)


class _Retrace(Replay):
    def __init__(self, b: GraphBuilder, round_: _Round, outer: Replay | None = None) -> None:
        super().__init__(b, outer)
        self.round = round_

    def inner(self, b: GraphBuilder) -> _Retrace:
        return _Retrace(b, self.round, self)

    def run(self, graph: Graph, arguments: Sequence[Value], *, exact: bool = False) -> Sequence[Value]:
        self.round.steps.spend(1 + len(graph.nodes))
        return super().run(graph, arguments, exact=exact)

    def control(self, graph: Graph, node: Node, inputs: list[Value]) -> Sequence[Value | None]:
        if isinstance(node.op, Call):
            return self.call(node.op.function, inputs)
        if (function := _destination(node)) is not None:
            self.round.changed = True
            arguments = self.switch([_until_call(branch) for branch in node.op.graphs], *inputs)
            self.b.origin = node.name
            return self.call(function, arguments)
        wanted = _wanted_results(graph, node)
        if isinstance(node.op, Loop):
            return self.loop(node.op, wanted, *inputs)
        self.round.changed |= len(wanted) < len(node.outputs)
        branches = [_giving(branch, [branch.outputs[place] for place in wanted]) for branch in node.op.graphs]
        results = dict(zip(wanted, self.switch(branches, *inputs)))
        return [results.get(place) for place in range(len(node.outputs))]

    # Branches

    def switch(self, branches: Sequence[Graph], index: Value, *arguments: Value) -> Sequence[Value]:
        takes = [lambda b, branch=branch: self.inner(b).run(branch, arguments) for branch in branches]
        condition = _condition(index)
        if condition is None or len(branches) != 2 or not _are_cheap(*branches):
            return structured.switch(self.b, index, takes)
        otherwise, then = (take(self.b) for take in takes)
        return [a if a is b else self.b.apply(Where(), condition, a, b) for a, b in zip(then, otherwise)]

    # Loops

    def loop(self, op: Loop, wanted: list[int], trips: Value, condition: Value, *rest: Value) -> list[Value | None]:
        body, first = op.body, rest[: op.carried]
        appended = {place: item for place in range(op.carried) if (item := appended_item(op, first, place))}
        kept = _needed_carried(op, wanted, appended)
        scans = [place for place in wanted if place >= op.carried or place in appended]
        items = [appended.get(place, body.outputs[1 + place]) for place in scans]
        body = _giving(body, [body.outputs[0], *(body.outputs[1 + place] for place in kept), *items])
        self.round.changed |= len(body.outputs) < len(op.body.outputs) or bool(appended)

        def turn(b: GraphBuilder, number: Value, _: Value, carried: Sequence[Value]) -> structured.Turn:
            current = dict(zip(kept, carried))
            given = [number, *(current.get(place, value) for place, value in enumerate(rest))]
            going, *results = self.inner(b).run(body, given)
            return going, results[: len(kept)], results[len(kept) :]

        carried, dtypes = [first[place] for place in kept], [item.dtype for item in items]
        results = dict(zip(kept + scans, structured.loop(self.b, trips, condition, carried, turn, scan_dtypes=dtypes)))
        for place in appended.keys() & scans:
            results[place] = self.b.apply(ListSplit(0, keepdims=False), results[place])
        return [results.get(place) for place in range(len(op.types))]

    # Calls

    def call(self, function: Function, arguments: Sequence[Value]) -> Sequence[Value]:
        if self.round.should_inline(function):
            self.round.changed = True
            return with_more_stack(lambda: self.function_body(function, self.b, arguments))
        body = partial(self.function_body, function)
        return structured.call(self.b, function, body, arguments, result_count=len(function.graph.outputs))

    def function_body(self, function: Function, b: GraphBuilder, arguments: Sequence[Value]) -> Sequence[Value]:
        """`f(x) = f(again(header(x))) if test(header(x)) else leave(header(x))` is a loop that carries `header(x)`."""
        scope, fork = _Retrace(b, self.round), tail(function.graph)
        if fork is None or (going_on := _branch_that_repeats(function, fork)) is None:
            return scope.run(function.graph, arguments)
        self.round.changed = True
        header = _giving(function.graph, fork.inputs)
        sizes = whole_symbols(fork.inputs)
        again = replace(_until_call(fork.op.graphs[going_on]), parameters=sizes)
        leave = replace(fork.op.graphs[1 - going_on], parameters=sizes)

        def test(b: GraphBuilder, arguments: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            index, *state = scope.inner(b).run(header, arguments)
            b.origin = fork.name
            condition = _condition(index) or b.cast(index, BOOL)
            return condition if going_on else b.map("not", condition), state

        def turn(b: GraphBuilder, number: Value, _: Value, state: Sequence[Value]) -> structured.Turn:
            return *test(b, scope.inner(b).run(again, state)), []

        condition, state = test(b, arguments)
        return scope.inner(b).run(leave, structured.loop(b, None, condition, state, turn, scan_dtypes=[]))


def _giving(graph: Graph, outputs: Sequence[Value]) -> Graph:
    return graph if tuple(outputs) == graph.outputs else replace(graph, outputs=tuple(outputs)).pruned()


def _wanted_results(graph: Graph, node: Node) -> list[int]:
    """The places of the results that are read, or whose sizes may be."""
    unread = [value for value in node.outputs if value not in graph.users]
    if not unread:
        return list(range(len(node.outputs)))
    readers: list[Check | Node] = [*graph.checks, *(other for other in graph.nodes if other is not node)]
    sizes = {size for reader in readers for size in reader.symbols}.intersection(node.op.binds)
    sizes.update(*(symbols_of_type(value.type).intersection(node.op.binds) for value in graph.outputs))
    return [i for i, value in enumerate(node.outputs) if value not in unread or sizes & symbols_of_type(value.type)]


def _needed_carried(op: Loop, wanted: list[int], appended: dict[int, Value]) -> list[int]:
    body, carried = op.body, op.body.inputs[1 : 1 + op.carried]
    needed = {*wanted, *(i for i, value in enumerate(carried) if symbols_of_type(value.type) & set(body.parameters))}
    while True:
        results = [body.outputs[0], *(appended.get(place, body.outputs[1 + place]) for place in needed)]
        read = {place for place, value in enumerate(carried) if value in _giving(body, results).users}
        if read <= needed:
            return sorted(place for place in needed if place < op.carried and place not in appended)
        needed |= read


def _condition(index: Value) -> Value | None:
    """The bool that the index of an if was made from."""
    cast = producer(index, Cast)
    return cast[1] if cast and cast[1].dtype == BOOL else None


def _are_cheap(first: Graph, second: Graph) -> bool:
    """Whether both branches can be computed, and one result picked, for less than it costs to choose."""
    nodes = first.nodes + second.nodes
    if first.checks or second.checks or not all(isinstance(node.op, Elementwise) for node in nodes):
        return False
    if not all(isinstance(a.type, TensorType) and a.type == b.type for a, b in zip(first.outputs, second.outputs)):
        return False
    return dims.at_least(_CHEAP_BRANCH, sum(value.size for value in (*first.outputs, *(n.output for n in nodes))))


def _destination(node: Node | None) -> Function | None:
    """The function that this call, or every path through this switch, ends in."""
    if node is None or not isinstance(node.op, Call | Switch):
        return None
    if isinstance(node.op, Call):
        return node.op.function
    ends = {_destination(tail(branch)) for branch in node.op.branches}
    return ends.pop() if len(ends) == 1 else None


def _until_call(graph: Graph) -> Graph:
    """For a graph with a destination, one that gives the arguments of that last call."""
    last = graph.nodes[-1]
    if not isinstance(last.op, Switch):
        return _giving(graph, last.inputs)
    branches = tuple(map(_until_call, last.op.branches))
    local = {target for branch in branches for target in branch.bound_symbols}
    joined = Joined.of([types_of(branch.outputs) for branch in branches], local)
    op = Switch(branches, types=joined.types, fresh=joined.fresh)
    node = Node(op, last.inputs, tuple(map(Value, joined.types)), last.name)
    return replace(graph, nodes=(*graph.nodes[:-1], node), outputs=node.outputs)


def _branch_that_repeats(function: Function, fork: Node) -> int | None:
    """Which side of the if that ends the function calls it again, where the other side does not always."""
    repeats = [_destination(tail(branch)) is function for branch in fork.op.graphs]
    if not isinstance(fork.op, Switch) or sorted(repeats) != [False, True] or _condition(fork.inputs[0]) is None:
        return None
    carried_sizes = set(whole_symbols(fork.inputs))
    return repeats.index(True) if all(branch.free_symbols <= carried_sizes for branch in fork.op.graphs) else None
