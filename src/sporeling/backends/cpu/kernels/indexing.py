"""Gathers and scatters. Every index is checked."""

from __future__ import annotations

from collections.abc import Iterator

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.instructions import Claim, Delegated
from sporeling.backends.cpu.ir import Count, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import lanes_for, rows
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.axes import Axes, is_within
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.selections import Pick, Selection, reduction_of, select, select_places
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, Node
from sporeling.graph.types import INT64
from sporeling.ops.indexing import Gather, GatherElements, GatherND, ScatterElements, ScatterND

_CHEAP_COPY = 64  # elements


def _merged(selection: Selection, others: list[View]) -> Axes:
    return Axes.merging([*selection.views, *others], range(len(selection.data.shape)))


def _walk(
    lowering: Lowering, label: str, selection: Selection, merge: Axes, lanes: int, cycles: Dim
) -> Iterator[tuple[Kernel, list[Index], Pointer, Index, int, Count]]:
    """The kernel, a row, the address of its selected elements from a column on, that column, the lanes and count."""
    selection = selection.with_views(merge)
    data, picks = selection.data, selection.picks
    by_row = data.strides[-1] == 1 and all(pick.indices.strides[-1] == 0 for pick in picks)
    with rows(lowering, label, data.shape, lanes if by_row else 1, cycles) as (k, at, columns):

        def locate(column: Index) -> Pointer:
            moves = (_checked(k, pick, [*at, column]) * k.dim(pick.stride) for pick in picks)
            return k.pointer(data) + sum(moves, k.offset_at(data, [*at, column]))

        start = locate(0) if by_row else None
        for column, width, count in columns:
            yield k, at, start + column if start else locate(column), column, width, count


def _checked(k: Kernel, pick: Pick, at: list[Index]) -> Val:
    given, length = k.pointer(pick.indices).load(k.offset_at(pick.indices, at)).to(INT64), k.size(pick.length)
    index = k.select(given < 0, given + length, given) if pick.indices.dtype.kind == "i" else given
    k.fail_if((index < 0) | (index >= length), "index {0} is out of range for an axis of length {1}", given, length)
    return index


@generator(Gather, GatherElements, GatherND, epilogue=True, narrow=True)
def gather(lowering: Lowering, op: Gather | GatherElements | GatherND, node: Node, result: Result) -> None:
    selection = select(op, *map(lowering.view, node.inputs))
    merge, lanes = _merged(selection, result.views), lanes_for(lowering, [selection.data, *result.views])
    result = result.with_views(merge)
    for k, at, source, column, width, count in _walk(lowering, "gather", selection, merge, lanes, node.output.size):
        Writer(k, result).row_at(at).store(column, source.load(0, width, count), count)


@generator(ScatterElements, ScatterND)
def scatter(lowering: Lowering, op: ScatterElements | ScatterND, node: Node) -> None:
    """On one thread, since the order of two updates to one place matters."""
    data, indices, updates = map(lowering.view, node.inputs)
    output = lowering.allocate(node.output)
    if lowering.shared.repeats and data.is_contiguous and not is_within(data.size, _CHEAP_COPY):
        # A loop that fills a tensor row by row would otherwise take quadratic time.
        lowering.emit(Delegated(Node(Claim(), node.inputs[:1], node.outputs, node.name), (data,), (output,)))
    else:
        lowering.copy(data, output)
    selection = select_places(op, output, indices)
    if updates.size == 0:
        return
    merge = _merged(selection, [updates])
    updates, lanes = merge(updates), lanes_for(lowering, [updates])
    for k, at, place, column, width, count in _walk(lowering, "scatter", selection, merge, lanes, 0):
        value = k.pointer(updates).load(k.offset_at(updates, [*at, column]), width, count, k.dim(updates.strides[-1]))
        if op.reduction != "none":
            formula = reduction_of(op, data.dtype)
            value = formula.compute(VectorMath(k), place.load(0, width, count), value)
        place.store(value, 0, count)
