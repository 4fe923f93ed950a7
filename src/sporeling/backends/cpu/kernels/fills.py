"""Padding and ranges."""

from __future__ import annotations

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.ir import Index, Val
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import columns, lanes_for, positions, rows
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.axes import Axes
from sporeling.backends.lowering.result import Result, at_least_1d
from sporeling.graph import Node
from sporeling.graph.dims import product
from sporeling.graph.types import INT64
from sporeling.ops.movement import Pad
from sporeling.ops.symbolic import Iota


@generator(Pad, epilogue=True, narrow=True)
def pad(lowering: Lowering, op: Pad, node: Node, result: Result) -> None:
    x, fill = map(lowering.view, node.inputs)
    if x.size == 0:
        return lowering.staged(result, lambda view: lowering.map(Result.copy(fill, view)))
    kinds: list[int] = []
    for axis, pads in enumerate(zip(op.before, op.after)):
        # A constant pad of pixels is a longer one of numbers, so the axes after it may join it.
        joins = axis and pads == (0, 0) and (op.mode == "constant" or op.before[axis - 1] == op.after[axis - 1] == 0)
        kinds.append(kinds[-1] if joins else axis)
    merge = Axes.merging([*result.views, at_least_1d(x)], range(len(kinds)), kinds)
    before = [op.before[group[0]] * product(x.shape[a] for a in group[1:]) if group else 0 for group in merge.groups]
    x, result = merge(x), result.with_views(merge)
    lanes = lanes_for(lowering, [x, *result.views])

    with positions(lowering, "pad", result.shape[:-1], result.destination.size // 2 + 1) as (k, at):

        def source(axis: int, position: Index) -> Index:
            if x.shape[axis] == result.shape[axis]:
                return position
            return _source(k, op.mode, k.index(position) - k.dim(before[axis]), k.dim(x.shape[axis]))

        row, sources = Writer(k, result).row_at(at), [source(axis, position) for axis, position in enumerate(at)]
        start, stride = k.pointer(x) + k.offset_at(x, sources), k.dim(x.strides[-1])
        first, length, width = k.dims([before[-1], x.shape[-1], result.shape[-1]])
        is_inside: Val | bool = True
        if op.mode == "constant":
            for axis, position in enumerate(sources):
                if x.shape[axis] != result.shape[axis]:
                    is_inside = (position >= 0) & (position < k.dim(x.shape[axis])) & is_inside
        with k.when(is_inside):
            for column, size, count in columns(k, 0, length, lanes, x.shape[-1] % lanes):
                row.store(first + column, start.load(column * stride, size, count, stride), count)
        if op.mode != "constant" and x.shape[-1] == result.shape[-1]:
            return
        with k.loop(2) as side:
            is_left = k.index(side).eq(0)
            left = k.select(is_left, 0, first + length)
            right = k.select(is_left, k.select(is_inside, first, first + length), width)
            if op.mode == "constant":
                for column, size, _ in columns(k, 0, right - left, lanes, None):
                    row.store(left + column, k.pointer(fill).load(0, size, stride=0))
            else:
                with k.loop(left, right) as column:
                    row.store(column, start.load(source(-1, column) * stride))


def _source(k: Kernel, mode: str, position: Val, length: Index) -> Val:
    """Which element stands at `position`, counted from the first one. A constant pad leaves it outside."""
    if mode == "constant":
        return position
    if mode == "edge":
        return k.index(k.clamp(position, 0, length - 1))
    period = {"wrap": length, "symmetric": 2 * length, "reflect": k.maximum(2 * length - 2, 1)}[mode]
    phase = VectorMath(k).mod(position, k.index(period))
    return phase if mode == "wrap" else k.index(k.minimum(phase, period - (mode == "symmetric") - phase))


@generator(Iota, epilogue=True)
def iota(lowering: Lowering, op: Iota, node: Node, result: Result) -> None:
    with rows(lowering, "iota", result.shape, lowering.target.vector_bytes // 8, op.count) as (k, at, vectors):
        row = Writer(k, result).row_at(at)
        for column, lanes, count in vectors:
            row.store(column, k.vector(range(lanes), INT64) + column, count)
