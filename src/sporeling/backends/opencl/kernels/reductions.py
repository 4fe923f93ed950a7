"""Reductions, softmax and norms. Several work-items share a long row, and meet in local memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from sporeling.backends.lowering.axes import Axes, is_within, memory_order
from sporeling.backends.lowering.result import Result, at_least_1d
from sporeling.backends.opencl.c_math import C_TYPES, Scalar, literal
from sporeling.backends.opencl.kernel import Kernel, Output
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.registry import generator
from sporeling.graph import DType, Node
from sporeling.graph.dims import ceil_div, estimate, product
from sporeling.graph.types import INT32
from sporeling.ops.reduction import Accumulate, ArgReduce, Normalize, Reduce, Softmax, extreme

_SHORT, _LONG = 16, 8192  # elements of a row


class Sum:
    """Floats are summed with Kahan's correction, so that a long row does not drift."""

    def __init__(self, k: Kernel, dtype: DType) -> None:
        self._k, self.total, self._lost = k, k.m.new("0", dtype), k.m.new("0", dtype)

    def add(self, x: Scalar) -> None:
        if x.dtype.kind != "f":
            return self._k.line(f"{self.total} = {self.total + x};")
        step = x - self._lost
        total = self.total + step
        self._k.line(f"{self._lost} = isfinite({total}) ? {total - self.total - step} : 0;", f"{self.total} = {total};")


class Rows:
    """This work-item's share of one row: the elements along the reduced axes, at one place along the others."""

    def __init__(self, k: Kernel, lowering: Lowering, node: Node, axes: Sequence[int], result: Result) -> None:
        x = at_least_1d(lowering.view(node.inputs[0]))
        is_reduced = isinstance(node.op, Reduce | ArgReduce)
        order = memory_order(x)
        kept = Axes.merging([x, *result.views], (axis for axis in order if axis not in axes)).groups
        inner = Axes.merging(
            [x, *([] if is_reduced else result.views)], (axis for axis in order if axis in axes)
        ).groups
        merge = Axes((*kept, *inner))
        x = merge(x)
        self._k, self._x, self._output = k, k.tensor(x), Output(k, result.with_views(merge))
        self._inner, outer, self.dtype = x.shape[len(kept) :], x.shape[: len(kept)], self._x.dtype
        length, rows = product(self._inner), product(outer)
        self.length = k.argument(length)

        # Neighbouring work-items take neighbouring addresses, whether along the rows or across them.
        is_dense = x.strides[-1] == 1 or rows == 1
        is_long = estimate(length, 512) >= _LONG
        self._lanes = 1 if is_within(length, _SHORT) else (256 if is_long else 32) if is_dense else 8
        k.group_size = min(lowering.limits.group_size, max(128, self._lanes))
        self._lanes = min(self._lanes, k.group_size)
        self._height = k.group_size // self._lanes
        (block,) = k.grid((ceil_div(rows, self._height),))
        self._seat, self._lane = k.seat(self._lanes) if is_dense else k.seat(self._height)[::-1]
        row, count = k.let(f"{block} * {self._height} + {self._seat}"), k.argument(rows)
        self._is_real = k.let(f"{row} < {count}")  # the others must still reach the barriers
        self._at = k.unravel(k.let(f"min({row}, {count} - 1)"), outer)

    @contextmanager
    def each(self) -> Iterator[tuple[str, Scalar]]:
        with self._k.loop(self.length, self._lane, self._lanes) as position:
            yield position, self._x.load([*self._at, *self._k.unravel(position, self._inner)])

    def combined(self, own: list[Scalar], combine: Callable[..., list[Scalar]]) -> list[Scalar]:
        """Over all who share the row. `combine` takes two lists like `own`."""
        k = self._k
        if self._lanes == 1:
            return own
        shared = [k.local(C_TYPES[x.dtype], k.group_size) for x in own]

        def shares(lane: str) -> list[str]:
            return [f"{memory}[{lane} * {self._height} + {self._seat}]" for memory in shared]

        k.line(*(f"{place} = {x};" for place, x in zip(shares(self._lane), own)))
        k.barrier()
        whole = [k.m.new(place, x.dtype) for place, x in zip(shares("0"), own)]
        with k.loop(self._lanes, 1) as lane:
            merged = combine(whole, [k.m.new(place, x.dtype) for place, x in zip(shares(lane), own)])
            k.line(*(f"{a} = {b};" for a, b in zip(whole, merged)))
        return whole

    def sum(self, term: Callable[[Scalar], Scalar], dtype: DType | None = None) -> Scalar:
        running = Sum(self._k, dtype or self.dtype)
        with self.each() as (_, x):
            running.add(term(x))
        return self.combined([running.total], lambda a, b: [a[0] + b[0]])[0]

    def mean(self, term: Callable[[Scalar], Scalar], dtype: DType | None = None) -> Scalar:
        total = self.sum(term, dtype)
        return self._k.m.divide(total, self._k.m.new(self.length, total.dtype))

    def fold(self, start: float, combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
        running = self._k.m.new(literal(start, self.dtype), self.dtype)
        with self.each() as (_, x):
            self._k.line(f"{running} = {combine(running, x)};")
        return self.combined([running], lambda a, b: [combine(a[0], b[0])])[0]

    def store_one(self, value: Scalar) -> None:
        with self._k.block(f"if ({self._is_real} && {self._lane} == 0)"):
            self._output.store([*self._at, *["0"] * len(self._inner)], value)

    def store_each(self, function: Callable[[Scalar], Scalar]) -> None:
        with self._k.block(f"if ({self._is_real})"), self.each() as (position, x):
            self._output.store([*self._at, *self._k.unravel(position, self._inner)], function(x))


@generator(Reduce, epilogue=True)
def reduce(lowering: Lowering, op: Reduce, node: Node, result: Result) -> None:
    with lowering.kernel("reduce") as k:
        rows = Rows(k, lowering, node, op.axes, result)
        if op.function in ("min", "max"):
            is_min = op.function == "min"
            value = rows.fold(extreme(rows.dtype, highest=is_min), k.m.minimum if is_min else k.m.maximum)
        elif op.function == "prod":
            value = rows.fold(1, lambda a, b: a * b)
        else:
            wide = rows.dtype if rows.dtype.kind == "f" else np.dtype(f"{rows.dtype.kind}8")
            value = (rows.mean if op.function == "mean" else rows.sum)(lambda x: k.m.cast(x, wide), wide)
        rows.store_one(value)


@generator(ArgReduce, epilogue=True)
def arg_reduce(lowering: Lowering, op: ArgReduce, node: Node, result: Result) -> None:
    with lowering.kernel("arg_reduce") as k:
        rows, m = Rows(k, lowering, node, [op.axis], result), k.m

        def better(best: list[Scalar], other: list[Scalar]) -> list[Scalar]:
            (a, i), (b, j) = best, other
            ties = f"({a} == {b} || {a} != {a} && {b} != {b}) && {j} {'>' if op.last else '<'} {i}"
            beats = f"{b} {'>' if op.function == 'max' else '<'} {a} || {b} != {b} && {a} == {a}"
            wins = m.new(f"{j} >= 0 && ({i} < 0 || {beats} || {ties})", INT32)
            return [m.where(wins, b, a), m.where(wins, j, i)]

        best = [m.new("0", rows.dtype), m.new("-1", INT32)]
        with rows.each() as (position, x):
            k.line(*(f"{a} = {b};" for a, b in zip(best, better(best, [x, m.new(position, INT32)]))))
        rows.store_one(rows.combined(best, better)[1])


@generator(Softmax, epilogue=True)
def softmax(lowering: Lowering, op: Softmax, node: Node, result: Result) -> None:
    with lowering.kernel("softmax") as k:
        rows, m = Rows(k, lowering, node, [op.axis], result), k.m
        highest = rows.fold(-np.inf, m.maximum)
        if not op.log:
            total = rows.sum(lambda x: m.exp(x - highest))
            return rows.store_each(lambda x: m.exp(x - highest) / total)

        def is_highest(x: Scalar) -> Scalar:
            return m.cast((x - highest).compare("==", 0), rows.dtype)

        # The 1 of the highest element would swallow the smallest.
        logarithm = m.log1p(rows.sum(lambda x: m.exp(x - highest) - is_highest(x)) + (rows.sum(is_highest) - 1))
        rows.store_each(lambda x: x - highest - logarithm)


@generator(Normalize, epilogue=True)
def normalize(lowering: Lowering, op: Normalize, node: Node, result: Result) -> None:
    with lowering.kernel("normalize") as k:
        rows = Rows(k, lowering, node, op.axes, result)
        mean = rows.mean(lambda x: x) if op.center else k.m.new("0", rows.dtype)
        deviation = k.m.sqrt(rows.mean(lambda x: (x - mean) * (x - mean)) + op.epsilon)
        rows.store_each(lambda x: (x - mean) / deviation)


@generator(Accumulate, epilogue=True)
def accumulate(lowering: Lowering, op: Accumulate, node: Node, result: Result) -> None:
    """One work-item for each line."""
    view = lowering.view(node.inputs[0])
    order = [*(axis for axis in range(len(view.shape)) if axis != op.axis), op.axis]
    view, result = view.transposed(order), result.transposed(order)
    if op.reverse:
        view, result = view.flipped(len(order) - 1), result.with_views(lambda each: each.flipped(len(order) - 1))
    with lowering.kernel("accumulate") as k:
        x, output, at = k.tensor(view), Output(k, result), k.items(view.shape[:-1])
        running = Sum(k, x.dtype)
        k.line(f"{running.total} = {int(op.function == 'prod')};")
        with k.loop(k.argument(view.shape[-1])) as position:
            before, seen = k.m.new(running.total.text, x.dtype), x.load([*at, position])
            if op.function == "sum":
                running.add(seen)
            else:
                k.line(f"{running.total} = {running.total * seen};")
            output.store([*at, position], before if op.exclusive else running.total)
