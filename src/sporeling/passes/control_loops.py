"""Moves work out of loops: what every turn computes alike, and products that can be done for all turns at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sporeling.graph import Node, Value, dims
from sporeling.graph.types import INT32, INT64, symbols_of_type
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.control import Loop
from sporeling.ops.elementwise import Cast, Elementwise
from sporeling.ops.indexing import Gather
from sporeling.ops.interpret import Nested
from sporeling.ops.joins import types_of
from sporeling.ops.lists import ListInsert, ListMake, ListSet
from sporeling.ops.movement import Expand, Reshape
from sporeling.ops.products import MatMul
from sporeling.ops.structured import close_over
from sporeling.ops.symbolic import Dims, as_dim
from sporeling.passes.facts import inputs_of
from sporeling.passes.rewriter import Pass, Rewriter

_LARGEST_BATCH = 1 << 24  # elements of one value for all turns

loop_rules = Pass(defers_widening=True)


@loop_rules.rule(Loop)
def move_work_out(b: Rewriter, op: Loop, trips: Value, condition: Value, *rest: Value) -> Sequence[Value] | None:
    mover = _Mover(b, op, trips, condition, rest[op.carried :])
    if mover.shared_checks and not mover.surely_runs:
        return None  # the work may be invalid for the very shapes that skip the loop
    moved = [mover.place(node) for node in op.body.nodes]
    if not any(moved):
        return None
    b.keep_checks(mover.shared_checks)
    inner, body = mover.inner, op.body
    inner.checks = {check: check for check in body.checks if check not in mover.shared_checks}
    graph = inner.finish([mover.inside(value) for value in body.outputs], body.parameters, body.name)
    captured, (body,) = close_over([inner], [graph])
    b.origin = b.node.name
    return b.record(replace(op, body=body), [trips, condition, *rest[: op.carried], *captured], op.types)


@dataclass(frozen=True)
class _Batch:
    """A value of the body is `rows[index]`."""

    rows: Value  # outside the loop
    index: Value  # in the old body


class _Mover:
    def __init__(self, b: Rewriter, op: Loop, trips: Value, condition: Value, captured: Sequence[Value]) -> None:
        self.b, self.op, self.inner = b, op, GraphBuilder(cautious=True, parent=b)
        body, self.trips = op.body, as_dim(trips)
        self.surely_runs = bool(condition.data) and self.trips is not None and dims.at_least(self.trips, 1)
        self.local = body.local_symbols
        self.shared_checks = [check for check in body.checks if check.symbols.isdisjoint(self.local)]
        self.invariant = dict(zip(body.inputs[1 + op.carried :], captured))
        self.varying = {value: self.inner.input(value.type, value.name) for value in body.inputs[: 1 + op.carried]}
        self.batches: dict[Value, _Batch] = {}
        self.multiplied: set[Value] = set()  # the batches that are worth computing outside

    def outside(self, value: Value) -> Value | None:
        return value if value.data is not None else self.invariant.get(value)

    def inside(self, value: Value) -> Value:
        return self.outside(value) or self.varying[value]

    def place(self, node: Node) -> bool:
        """Record the node inside the loop or outside; tell whether work was saved."""
        self.b.origin = self.inner.origin = node.name
        types = types_of(node.outputs)
        if self._is_invariant(node):
            self.invariant.update(zip(node.outputs, self.b.record(node.op, list(map(self.inside, node.inputs)), types)))
            return not isinstance(node.op, Dims)
        if (batch := self._batch(node)) is not None:
            self.batches[node.output] = batch
            if isinstance(node.op, MatMul) or not self.multiplied.isdisjoint(node.inputs):
                self.multiplied.add(node.output)
                index = self.inner.reshape(self.inside(batch.index), ())
                (self.varying[node.output],) = self.inner.record(Gather(0), [batch.rows, index], types)
                return True
        self.varying.update(zip(node.outputs, self.inner.record(node.op, list(map(self.inside, node.inputs)), types)))
        return False

    def _is_invariant(self, node: Node) -> bool:
        op = node.op
        if not op.pure or op.binds or isinstance(op, Nested | Expand) or not node.symbols.isdisjoint(self.local):
            return False
        cannot_fail = op.moves_data or isinstance(op, Elementwise | MatMul | Dims)
        return (cannot_fail or self.surely_runs) and all(map(self.outside, node.inputs))

    def _batch(self, node: Node) -> _Batch | None:
        """The node's result for every row of what the loop steps through."""
        b, op = self.b, node.op
        if not node.symbols.isdisjoint(self.local):
            return None
        if isinstance(op, Gather):
            data, index = self.outside(node.inputs[0]), node.inputs[1]
            if data is None or index.size != 1 or not self._steps_by_one(index):
                return None
            length = data.shape[op.axis]
            if isinstance(self.trips, int) and not dims.at_least(2 * self.trips, length):
                return None
            return _Batch(b.reshape(b.move_axis(data, op.axis, 0), (length, *node.output.shape)), index)

        batches = [self.batches[value] for value in node.inputs if value in self.batches]
        sources = {(batch.index, batch.rows.shape[0]) for batch in batches}
        if len(sources) != 1 or not all(value in self.batches or self.outside(value) for value in node.inputs):
            return None
        ((index, length),) = sources
        is_product = isinstance(op, MatMul) and node.inputs[1] not in self.batches and node.inputs[1].rank == 2
        if not (is_product or isinstance(op, Elementwise | Reshape)):
            return None
        if dims.estimate(length * node.output.size, typical=16) > _LARGEST_BATCH:
            return None
        if isinstance(op, Reshape):
            return _Batch(b.reshape(batches[0].rows, (length, *op.shape)), index)

        def lifted(value: Value) -> Value:
            if value not in self.batches:
                return self.inside(value)
            return b.reshape(self.batches[value].rows, (length, *[1] * (node.output.rank - value.rank), *value.shape))

        return _Batch(b.apply(op, *map(lifted, node.inputs)), index)

    def _steps_by_one(self, index: Value) -> bool:
        """Whether the index walks along an axis. A lookup in a table does not."""
        if index.node is None:
            return index is self.op.body.inputs[0] or _stride(self.op, index) in (1, -1)
        varying = [value for value in index.node.inputs if not self.outside(value)]
        keeps_stride = isinstance(index.op, Cast | Reshape) or inputs_of(index, "add") or inputs_of(index, "sub")
        return bool(keeps_stride) and len(varying) == 1 and self._steps_by_one(varying[0])


def _stride(op: Loop, value: Value) -> int | None:
    """What each turn adds to a carried integer."""
    if value not in op.body.inputs[1 : 1 + op.carried] or value.dtype not in (INT32, INT64):
        return None
    updated = op.body.outputs[op.body.inputs.index(value)]
    added = inputs_of(updated, "add")
    for sign, pair in ((1, added), (1, added[::-1]), (-1, inputs_of(updated, "sub"))):
        if pair and pair[0] is value and pair[1].data is not None and pair[1].size == 1:
            return sign * pair[1].data.item()
    return None


def appended_item(op: Loop, first: Sequence[Value], place: int) -> Value | None:
    """What each turn appends, always in one shape, to a carried list that starts empty and is not read inside."""
    body, items, updated = op.body, op.body.inputs[1 + place], op.body.outputs[1 + place]
    made, node = first[place].node, updated.node
    if not made or not isinstance(made.op, ListMake) or made.inputs:
        return None
    if node is None or body.users.get(items) != [node] or body.users[updated] != [None]:
        return None

    def counts_turns(index: Value) -> bool:
        if index.node is not None:
            keeps_value = isinstance(index.op, Cast | Reshape) and index.dtype in (INT32, INT64)
            return keeps_value and counts_turns(index.node.inputs[0])
        if index is body.inputs[0]:
            return True
        return _stride(op, index) == 1 and _is_zero(first[body.inputs.index(index) - 1])

    at_the_end = isinstance(node.op, ListInsert) and len(node.inputs) == 2
    if not at_the_end and not (isinstance(node.op, ListSet) and counts_turns(node.inputs[1])):
        return None
    return node.inputs[-1] if body.local_symbols.isdisjoint(symbols_of_type(node.inputs[-1].type)) else None


def _is_zero(value: Value) -> bool:
    return value.data is not None and not value.data.any()
