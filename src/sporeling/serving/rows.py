"""Proves that a graph treats each row of a batch as it would treat that row alone.

Trying inputs could not show this: a model that takes the largest value of a batch agrees on many of them. So the rows
are followed from node to node, and whatever has no rule here is taken to mix them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from sporeling.graph import Check, Dim, Expr, Graph, Node, Op, Shape, TensorType, Value
from sporeling.graph.dims import exact_quotient, is_symbol, product, substitute, symbol, symbols_of
from sporeling.ops.classical import Couple, Forest, Probit
from sporeling.ops.elementwise import Elementwise
from sporeling.ops.indexing import Gather, GatherElements
from sporeling.ops.low_precision import CompactMatMul, IntegerConv, IntegerMatMul
from sporeling.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from sporeling.ops.products import Attention, MatMul
from sporeling.ops.recurrent import Recurrent
from sporeling.ops.reduction import Accumulate, ArgReduce, Normalize, Reduce, Softmax
from sporeling.ops.resize import Resize
from sporeling.ops.selection import TopK
from sporeling.ops.symbolic import Iota
from sporeling.ops.windows import Conv, Pool
from sporeling.serving.offsets import Offsets

MOST_ROWS = 1 << 24  # of a batch that the proof covers

Axes = list[int | None]  # for each tensor, the axis that counts its rows; None if all rows share it
Labels = Sequence[Hashable | None]  # as in `einsum`, for the axes along which an operator works on each place alone


class MixesRows(Exception):
    """Says why the proof fails."""


class _Rows(NamedTuple):
    """The rows lie along `axis`, which runs through all of them `repeats` times."""

    axis: int
    repeats: Dim = 1


def row_axes(graph: Graph) -> tuple[Axes, Axes]:
    """Of the inputs and of the outputs."""
    if not all(isinstance(value.type, TensorType) for value in graph.inputs + graph.outputs):
        raise MixesRows("an input or an output is not a tensor of known rank")
    if impure := next((node for node in graph.walk() if not node.op.pure), None):
        raise MixesRows(f"node {impure.name!r} ({impure.op.kind}) may give other results in each run")
    proof = _Proof(graph)
    for node in graph.nodes:
        proof.follow(node)
    for check in graph.checks:
        if not proof.holds_for_any_rows(check):
            raise MixesRows(f"node {check.node!r} depends on the number of rows")
    inputs, outputs = (list(map(proof.outer_axis, side)) for side in (graph.inputs, graph.outputs))
    return inputs, outputs


class _Proof:
    def __init__(self, graph: Graph) -> None:
        self._count = symbol("rows", low=1, high=MOST_ROWS)
        firsts = [value.shape[0] for value in graph.inputs if value.rank and is_symbol(value.shape[0])]
        if not firsts:
            raise MixesRows("no input has a free first dimension")
        self._names: dict[Expr, Dim] = dict.fromkeys(symbols_of(firsts), self._count)
        self._rows = {value: _Rows(axis) for value in graph.inputs if (axis := self._axis_of(value)) is not None}
        self._offsets = Offsets(self._count, lambda dim: substitute(dim, self._names))

    def holds_for_any_rows(self, check: Check) -> bool:
        """If it holds for one row."""
        given, expected = self._resolved((check.given, check.expected))
        if not self._has_rows((given, expected)) or self._is_whole(given - expected, 1):
            return True
        return bool(replace(check, given=given, expected=expected).verdict())

    def outer_axis(self, value: Value) -> int | None:
        """The axis of an input or an output, which has to be cut into the requests' parts."""
        if (rows := self._rows.get(value)) is None:
            return None
        if self._shape(value)[rows.axis] != self._count or self._offsets.of(value):
            raise MixesRows(f"the rows of {value.name!r} have no axis of their own")
        return rows.axis

    def follow(self, node: Node) -> None:
        self._offsets.follow(node)
        if not any(value in self._rows for value in node.inputs) and self._names.keys().isdisjoint(node.symbols):
            return
        if not self._keeps_rows_apart(node):
            raise MixesRows(f"node {node.name!r} ({node.op.kind}) may mix the rows")

    def _resolved(self, dims: Shape) -> Shape:
        return tuple(substitute(dim, self._names) for dim in dims)

    def _has_rows(self, dims: Shape) -> bool:
        return self._count in symbols_of(dims)

    def _shape(self, value: Value) -> Shape:
        return self._resolved(value.shape)

    def _axis_of(self, value: Value) -> int | None:
        axes = [axis for axis, dim in enumerate(self._shape(value)) if self._has_rows((dim,))]
        if len(axes) > 1:
            raise MixesRows(f"the number of rows decides several dimensions of {value.name or value.type!r}")
        return axes[0] if axes else None

    def _keeps_rows_apart(self, node: Node) -> bool:
        values = node.inputs + node.outputs
        if not node.outputs or not all(isinstance(value.type, TensorType) for value in values):
            return False
        if isinstance(node.op, Iota):
            self._rows[node.output] = _Rows(0)
            return self._offsets.of(node.output) is not None
        if any(map(self._offsets.of, node.inputs)) and not self._offsets.of(node.outputs[0]):
            return isinstance(node.op, Gather) and self._gather_from_own_row(node.op.axis, *values)
        if self._has_rows(self._resolved(tuple(_beside_sizes(node.op).symbols))):
            return False
        if isinstance(node.op, Reshape):
            return self._reshape(*values)
        if not (labels := self._labels(node)) or (axis := self._axis_of(node.outputs[0])) is None:
            return False
        label, size = labels[len(node.inputs)][axis], self._shape(node.outputs[0])[axis]
        repeats = {self._rows[value].repeats for value in node.inputs if value in self._rows} or {1}
        if label is None or len(repeats) > 1 or not self._is_whole(size, *repeats):
            return False
        for place, (value, own) in enumerate(zip(values, labels)):
            at = list(own).index(label) if label in own else None
            if place < len(node.inputs) and value not in self._rows:
                if at is not None and value.shape[at] != 1:
                    return False
            elif at is None or at != self._axis_of(value) or self._shape(value)[at] != size:
                return False
            else:
                self._rows[value] = _Rows(at, *repeats)
        return True

    def _is_whole(self, size: Dim, repeats: Dim) -> bool:
        """Whether every row has the same share of an axis, however many there are."""
        share = exact_quotient(size, self._count * repeats)
        return share is not None and not self._has_rows((share,))

    def _reshape(self, x: Value, result: Value) -> bool:
        if x not in self._rows or (axis := self._axis_of(result)) is None:
            return False
        before = product(self._shape(x)[: self._rows[x].axis]) * self._rows[x].repeats
        repeats = exact_quotient(before, product(self._shape(result)[:axis]))
        if repeats is None or not self._is_whole(self._shape(result)[axis], repeats):
            return False
        self._rows[result] = _Rows(axis, repeats)
        return True

    def _gather_from_own_row(self, axis: int, data: Value, indices: Value, result: Value) -> bool:
        offset, share = self._offsets.of(indices), exact_quotient(self._shape(data)[axis], self._count)
        if offset is None or share is None or self._offsets.of(data) or self._rows.get(data) != _Rows(axis):
            return False
        self._rows[result] = self._rows[indices]._replace(axis=axis + self._rows[indices].axis)
        return offset.stays_in_row(share)

    def _labels(self, node: Node) -> list[Labels] | None:
        """For the inputs and then the outputs. An axis past the end of its labels has none."""
        values, op = node.inputs + node.outputs, node.op

        def but(*axes: int) -> list[Labels]:
            return [[None if axis in axes else axis for axis in range(value.rank)] for value in values]

        def matrices(*pairs: Labels) -> list[Labels]:
            return [[*range(-value.rank, -2), *pair[max(0, 2 - value.rank) :]] for value, pair in zip(values, pairs)]

        labels: list[Labels]
        match op:
            case Elementwise() | Expand() | Probit():
                labels = [range(-value.rank, 0) for value in values]
            case Reduce() | Normalize():
                labels = but(*op.axes)
            case ArgReduce() | Accumulate() | Softmax() | TopK() | Concat():
                labels = but(op.axis)
            case Transpose():
                labels = [range(len(op.perm)), op.perm]
            case Slice():
                labels = but(*(axis for axis, cut in enumerate(zip(op.starts, op.steps)) if cut != (0, 1)))
            case Pad():
                labels = but(*(axis for axis, pads in enumerate(zip(op.before, op.after)) if pads != (0, 0)))
            case Resize():
                labels = but(*op.axes)
            case Conv() | IntegerConv() | Pool() | Forest() | Couple():
                labels = [[0], *[[]] * (len(values) - 2), [0]]
            case MatMul() | IntegerMatMul() | CompactMatMul():
                labels = matrices(("m", None), (None, "n"), *[(None, None)] * (len(values) - 3), ("m", "n"))
            case Attention():
                query, key = ("query" if op.causal is None else None, None), (None, None)
                labels = matrices(query, key, key, query, query)
            case Gather():
                data, indices = but(op.axis)[0], [-1 - axis for axis in range(values[1].rank)]
                labels = [data, indices, [*data[: op.axis], *indices, *data[op.axis + 1 :]]]
            case GatherElements():
                labels = [but(op.axis)[0], *but()[1:]]
            case Recurrent():
                states = [[0]] * (len(node.outputs) - 1)
                labels = [[None, 0], [], [0], [], *states, [None, 0], *states]
            case _:
                return None
        return [[*own, *[None] * (value.rank - len(own))] for value, own in zip(values, labels)]


def _beside_sizes(op: Op) -> Op:
    """Without the attributes that only repeat the shape of the result."""
    if isinstance(op, Reshape | Expand):
        return replace(op, shape=())
    return replace(op, sizes=()) if isinstance(op, Slice) else op
