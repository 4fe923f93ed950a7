"""Resampling: a table of sources and weights for each axis, and weighted sums of rows."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.ir import Count, Index, Pointer, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import lanes_for, positions, rows
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.axes import Axes, is_within
from sporeling.backends.lowering.result import Result, at_least_1d
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, DType, Node
from sporeling.graph.dims import ceil_div, maximum, product
from sporeling.graph.types import FLOAT32, FLOAT64, INT64
from sporeling.ops.resize import Resize
from sporeling.ops.shapes import numbers

_UNROLLED_TAPS = 4
_LONGEST_STORED = 1 << 16  # the table of a longer axis is worked out in each run


@dataclass(frozen=True)
class Table:
    """`Resize.samples` for one axis, as `[size, taps]`. The nearest element has no weight."""

    sources: View
    weights: View | None

    @property
    def taps(self) -> Dim:
        return self.sources.shape[1]


@generator(Resize, epilogue=True)
def resize(lowering: Lowering, op: Resize, node: Node, result: Result) -> None:
    x = at_least_1d(lowering.view(node.inputs[0]))
    dtype = x.dtype
    working = dtype if op.mode == "nearest" or dtype == FLOAT32 else FLOAT64
    tables = {
        axis: _table(lowering, op, x.shape[axis], size, scale, working)
        for axis, size, scale in zip(op.axes, op.sizes, op.scales or itertools.repeat(None))
        if size != x.shape[axis] or not op.may_keep(scale)
    }
    # With many taps, one axis at a time is less work.
    while len(tables) > 1 and not is_within(product(table.taps for table in tables.values()), _UNROLLED_TAPS):
        axis = min(tables)
        between = lowering.temporary(working, x.type.with_dim(axis, result.shape[axis]).shape)
        _resample(lowering, x, {axis: tables.pop(axis)}, Result.plain(between), working)
        x = between
    _resample(lowering, x, tables, result, dtype)


def _resample(lowering: Lowering, x: View, tables: dict[int, Table], result: Result, dtype: DType) -> None:
    rank = len(x.shape)
    kinds = [axis if axis in tables else None for axis in range(rank)]
    # An axis that shrinks to one element must stay, so its length is hidden from the merging.
    outline = replace(result.destination, shape=tuple(0 if a in tables else n for a, n in enumerate(result.shape)))
    groups = Axes.merging([outline, x, *result.views], range(rank), kinds).groups
    merge = Axes((*groups, ()) if set(groups[-1]) & set(tables) else groups)
    x, result = merge(x), result.with_views(merge)
    tables = {merge.groups.index((axis,)): table for axis, table in tables.items()}
    counts = [table.taps for table in tables.values()]
    taps, lanes = product(counts), min(lanes_for(lowering, [x, *result.views]), 16)
    with rows(lowering, "resize", result.shape, lanes, result.destination.size * taps // 2 + 1) as (k, at, columns):
        start = k.pointer(x) + k.offset_at(x, [0 if axis in tables else index for axis, index in enumerate(at)])
        stride, row = k.dim(x.strides[-1]), Writer(k, result).row_at(at)

        def tap(choice: tuple[Index, ...]) -> tuple[Pointer, Val | None]:
            place, weight = start, None
            for (axis, table), number in zip(tables.items(), choice):
                entry = at[axis] * k.dim(table.taps) + number
                place += k.pointer(table.sources).load(entry) * k.dim(x.strides[axis])
                if table.weights is not None:
                    factor = k.pointer(table.weights).load(entry)
                    weight = factor if weight is None else weight * factor
            return place, weight

        def term(place: Pointer, weight: Val | None, column: Index, width: int, count: Count) -> Val:
            seen = place.load(column * stride, width, count, stride)
            return seen if weight is None else seen.to(weight.dtype) * weight

        unrolled = np.ndindex(*numbers(counts)) if is_within(taps, _UNROLLED_TAPS) else ()
        found = [tap(choice) for choice in unrolled]
        for column, width, count in columns:
            if found:
                first, *others = (term(*item, column, width, count) for item in found)
                total = sum(others, first)
            else:
                running = k.variable(term(*tap((0,)), column, width, count))
                with k.loop(1, k.dim(taps)) as number:
                    running.value += term(*tap((number,)), column, width, count)
                total = running.value
            row.store(column, _rounded(k, total, dtype), count)


def _rounded(k: Kernel, total: Val, dtype: DType) -> Val:
    if not total.is_float or dtype.kind == "f":
        return total
    m, limits = VectorMath(k), np.iinfo(dtype)
    return m.cast(k.clamp(m.rint(total), limits.min, limits.max), dtype)


def _table(lowering: Lowering, op: Resize, length: Dim, size: Dim, scale: float | None, dtype: DType) -> Table:
    if isinstance(length, int) and isinstance(size, int) and length and max(length, size) <= _LONGEST_STORED:
        key = (replace(op, axes=(), sizes=(), scales=None), length, size, scale, dtype)
        places, shares = op.samples(length, size, scale)
        weights = None if op.mode == "nearest" else lowering.constant((*key, "weights"), lambda: shares.astype(dtype))
        return Table(lowering.constant((*key, "sources"), lambda: places), weights)
    radius = 1 if op.mode == "linear" else 2
    reach: Dim = radius
    if op.antialias:
        reach = maximum(ceil_div(radius * length, size) if scale is None else math.ceil(radius / scale), radius)
    shape = (size, 1 if op.mode == "nearest" else 2 * reach)
    table = Table(lowering.temporary(INT64, shape), None if op.mode == "nearest" else lowering.temporary(dtype, shape))
    with positions(lowering, "resize_table", (size,), 0) as (k, (index,)):
        given, wanted, position = (k.index(n).to(FLOAT64) for n in (k.size(length), k.size(size), index))
        m = VectorMath(k)
        where = op.source(m, position, given, wanted, scale)
        if table.weights is None:
            nearest = op.nearest(m, where)
            k.pointer(table.sources).store(k.clamp(nearest.to(INT64), 0, k.size(length) - 1), index)
            return table
        squeeze = k.minimum(wanted / given if scale is None else given.like(scale), 1.0) if op.antialias else 1.0
        first, taps = m.floor(where).to(INT64) + 1 - k.dim(reach), k.dim(table.taps)
        total, into = k.variable(where.like(0)), k.pointer(table.weights) + index * taps
        with k.loop(taps) as number:
            source = first + number
            inside = k.clamp(source, 0, k.size(length) - 1)
            weight = op.weight(m, m.abs(source.to(FLOAT64) - where) * squeeze)
            weight = k.select(inside.eq(source), weight, 0.0) if op.exclude_outside else weight
            total.value += weight
            k.pointer(table.sources).store(inside, index * taps + number)
            into.store(weight.to(dtype), number)
        if op.exclude_outside or op.antialias:
            with k.loop(taps) as number:
                into.store(into.load(number) / total.value.to(dtype), number)
        if op.may_keep(scale):
            with k.when(k.index(k.size(length)).eq(k.size(size))):
                for tap, share in enumerate(op.kept_weights):
                    k.pointer(table.sources).store(k.index(index), index * taps + tap)
                    into.store(k.constant(share, dtype), tap)
    return table
