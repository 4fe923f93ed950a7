"""Operators that pick elements by their values. One kernel counts the results, and the next has room for them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from sporeling.backends.cpu.binary_heap import Heap, sort_key
from sporeling.backends.cpu.instructions import ReadDims
from sporeling.backends.cpu.ir import Index, Pointer, Val, Variable
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.lines import Layout, lines
from sporeling.backends.cpu.loops import nested, positions
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.axes import Axes
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Node
from sporeling.graph.types import INT64
from sporeling.ops.selection import Counted, NonMaxSuppression, NonZero, TopK, Unique


def _ranking(key: Callable[[Val], Val], *, largest: bool) -> Callable[[Val, Val], Val]:
    """Whether one position comes before another: by their keys, and of equal ones the earlier."""

    def precedes(a: Val, b: Val) -> Val:
        first, second = key(a), key(b)
        return (first > second if largest else first < second) | (first.eq(second) & (a < b))

    return precedes


def _bind_sum(lowering: Lowering, op: Counted, x: View, term: Callable[[Val], Val]) -> None:
    total = lowering.temporary(INT64, (1,))
    for line in lines(lowering, "count", Layout.of(x, range(len(x.shape)), Result.plain(total))):
        line.store(line.sum(lambda seen, _: term(seen).to(INT64), INT64, light=False))
    lowering.emit(ReadDims(total, (op.count,)))


@generator(TopK)
def top_k(lowering: Lowering, op: TopK, node: Node) -> None:
    views = [lowering.view(node.inputs[0]), *map(lowering.allocate, node.outputs)]
    others = Axes.merging(views, [axis for axis in range(node.inputs[0].rank) if axis != op.axis])
    x, values, places = map(Axes((*others.groups, (op.axis,))), views)
    if values.size == 0:
        return
    with positions(lowering, "top_k", x.shape[:-1], 4 * x.size + 100 * values.size) as (k, at):
        line, stride, wanted = k.pointer(x) + k.offset_at(x, at), k.dim(x.strides[-1]), k.size(op.k)

        def key(position: Index) -> Val:
            return sort_key(line.load(position * stride))

        precedes = _ranking(key, largest=op.largest)
        best = Heap(k, k.scratch(op.k, INT64), lambda a, b: precedes(b, a))  # with the worst of them first
        with k.when(wanted > 0):
            with k.loop(wanted) as position:
                best.items.store(k.index(position), position)
            best.arrange(wanted)
            bar = k.variable(key(best.items.load()))
            with k.loop(wanted, k.size(x.shape[-1])) as position:
                found = key(position)
                with k.when(found > bar.value if op.largest else found < bar.value):
                    best.sink(k.index(position), wanted)
                    bar.value = key(best.items.load())
            best.sort(wanted)
            with k.loop(wanted) as rank:
                position = best.items.load(rank)
                k.pointer(values).store(line.load(position * stride), k.offset_at(values, [*at, rank]))
                k.pointer(places).store(position, k.offset_at(places, [*at, rank]))


@generator(NonZero)
def non_zero(lowering: Lowering, op: NonZero, node: Node) -> None:
    x = lowering.view(node.inputs[0])
    _bind_sum(lowering, op, x, lambda seen: seen.ne(0))
    with lowering.kernel("non_zero") as k:
        into = k.variable(k.pointer(lowering.allocate(node.output)))
        with nested(k, x.shape) as at, k.when(k.pointer(x).load(k.offset_at(x, at)).ne(0)):
            _append(k, into, at)


def _append(k: Kernel, into: Variable[Pointer], row: list[Index]) -> None:
    for column, number in enumerate(row):
        into.value.store(k.index(number), column)
    into.value += len(row)


@generator(Unique)
def unique(lowering: Lowering, op: Unique, node: Node) -> None:
    x = lowering.view(node.inputs[0])
    length, count = x.shape[0], lowering.temporary(INT64, (1,))
    firsts, counts = (lowering.temporary(INT64, (length,)) for _ in range(2))
    with lowering.kernel("unique") as k:
        size, inverse = k.size(length), k.pointer(lowering.allocate(node.outputs[1]))
        order = Heap(k, k.scratch(length, INT64), lambda a, b: _compare_rows(k, x, a, b, a - b) > 0)
        with k.loop(size) as index:
            order.items.store(k.index(index), index)
        order.arrange(size)
        order.sort(size)
        # Each row first notes the earliest that equals it, and is given that one's number below.
        leader = k.variable(k.index(0))
        with k.loop(size) as rank:
            row = order.items.load(rank)
            leader.value = k.select(
                k.index(rank).eq(0) | _compare_rows(k, x, row, leader.value).ne(0), row, leader.value
            )
            inverse.store(leader.value, row)
        found = k.variable(k.index(0))
        with k.loop(size) as rank:
            row = order.items.load(rank) if op.ascending else k.index(rank)
            for is_new in k.either(inverse.load(row).eq(row)):
                number = found.value if is_new else inverse.load(inverse.load(row))
                inverse.store(number, row)
                k.pointer(counts).store(k.index(1) if is_new else k.pointer(counts).load(number) + 1, number)
                if is_new:
                    k.pointer(firsts).store(row, number)
                    found.value += 1
        k.pointer(count).store(found.value)
    lowering.emit(ReadDims(count, (op.count,)))
    lowering.define(node.outputs[0], firsts.narrowed(0, 0, op.count))
    lowering.define(node.outputs[2], counts.narrowed(0, 0, op.count))


def _compare_rows(k: Kernel, x: View, a: Val, b: Val, tie: Index = 0) -> Val:
    """Negative if row `a` is the lesser, positive if `b` is, else `tie`."""
    column, verdict = k.variable(k.index(0)), k.variable(k.index(tie))
    with k.forever() as leave_if:
        leave_if(column.value >= k.dim(x.shape[1]))
        first, second = (sort_key(k.pointer(x).load(k.offset_at(x, [row, column.value]))) for row in (a, b))
        verdict.value = k.select(first.eq(second), verdict.value, k.select(first < second, -1, 1))
        leave_if(first.ne(second))
        column.value += 1
    return verdict.value


@dataclass(frozen=True)
class _Box:
    lows: list[Val]
    highs: list[Val]

    @staticmethod
    def load(m: VectorMath, corners: Pointer) -> _Box:
        pairs = [(corners.load(axis), corners.load(axis + 2)) for axis in range(2)]
        return _Box([m.minimum(*pair) for pair in pairs], [m.maximum(*pair) for pair in pairs])

    def area(self, m: VectorMath) -> Val:
        height, width = (m.maximum(high - low, low.like(0)) for low, high in zip(self.lows, self.highs))
        return height.times(width)

    def overlap(self, m: VectorMath, other: _Box) -> Val:
        shared = _Box([*map(m.maximum, self.lows, other.lows)], [*map(m.minimum, self.highs, other.highs)]).area(m)
        return shared / (self.area(m) + other.area(m) - shared)


@generator(NonMaxSuppression)
def non_max_suppression(lowering: Lowering, op: NonMaxSuppression, node: Node) -> None:
    boxes, (scores, *scalars) = lowering.contiguous(node.inputs[0]), map(lowering.view, node.inputs[1:])
    chosen, counts = lowering.temporary(INT64, scores.shape), lowering.temporary(INT64, scores.shape[:2])
    with positions(lowering, "suppress", counts.shape, 20 * scores.size) as (k, at):
        m, (most, overlap, least) = VectorMath(k), (k.pointer(scalar).load() for scalar in scalars)
        corners, kept = k.pointer(boxes) + k.offset_at(boxes, at[:1]), k.pointer(chosen) + k.offset_at(chosen, at)

        def score(box: Index) -> Val:
            return k.pointer(scores).load(k.offset_at(scores, [*at, box]))

        waiting = Heap(k, k.scratch(scores.shape[2], INT64), _ranking(score, largest=True))
        left, count = k.variable(k.index(0)), k.variable(k.index(0))
        with k.loop(k.size(scores.shape[2])) as box, k.when(score(box) > least):
            waiting.items.store(k.index(box), left.value)
            left.value += 1
        waiting.arrange(left.value)
        with k.forever() as stop_if:
            stop_if(left.value.eq(0) | (count.value >= most.to(INT64)))
            box = waiting.pop(left.value)
            left.value -= 1
            candidate, passed = _Box.load(m, corners + box * 4), k.variable(k.index(0))
            with k.forever() as leave_if:
                leave_if(passed.value.eq(count.value))
                leave_if(_Box.load(m, corners + kept.load(passed.value) * 4).overlap(m, candidate) > overlap)
                passed.value += 1
            kept.store(box, count.value)
            count.value += passed.value.eq(count.value).to(INT64)
        k.pointer(counts).store(count.value, k.offset_at(counts, at))
    _bind_sum(lowering, op, counts, lambda seen: seen)
    with lowering.kernel("list_boxes") as k:
        into = k.variable(k.pointer(lowering.allocate(node.output)))
        with nested(k, counts.shape) as at, k.loop(k.pointer(counts).load(k.offset_at(counts, at))) as rank:
            _append(k, into, [*at, k.pointer(chosen).load(k.offset_at(chosen, [*at, rank]))])
