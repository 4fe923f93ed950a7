"""Matrix products, convolutions and pools of any element type and shape, for what the tuned kernels leave."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from sporeling.backends.cpu.epilogue import Writer
from sporeling.backends.cpu.ir import Index
from sporeling.backends.cpu.kernel import Kernel
from sporeling.backends.cpu.loops import lanes_for, rows
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.lowering.axes import is_within
from sporeling.backends.lowering.result import Result
from sporeling.backends.lowering.views import View
from sporeling.graph import Dim, Node, Value
from sporeling.graph.dims import product
from sporeling.ops.products import MatMul
from sporeling.ops.reduction import extreme
from sporeling.ops.windows import Conv, ConvTranspose, Pool

_VECTORS = 4  # sums in flight
_PANEL = 256  # columns of the weights that serve many rows while they are in the cache


def _lanes(lowering: Lowering, x: View, width: Dim) -> int:
    return min(lanes_for(lowering, [x]), 16) * (_VECTORS if isinstance(width, int) else 1)


def matmul(lowering: Lowering, op: MatMul, node: Node, result: Result) -> None:
    *batch, height, width = result.shape
    depth = node.inputs[0].shape[-1]
    a = lowering.view(node.inputs[0]).broadcast((*batch, height, depth))
    b = lowering.dense_rows(node.inputs[1]).broadcast((*batch, depth, width))
    cycles = result.destination.size * depth // 4 + 1
    with rows(lowering, "plain_matmul", result.shape, _lanes(lowering, b, width), cycles, _PANEL) as (k, at, columns):
        row = Writer(k, result).row_at(at)
        for column, lanes, count in columns:
            total = k.variable(k.constant(0, a.dtype, lanes))
            with k.loop(k.dim(depth)) as i:
                right = k.pointer(b).load(k.offset_at(b, [*at[:-1], i]) + column, lanes, count)
                total.value += right * k.pointer(a).load(k.offset_at(a, [*at, i]))
            row.store(column, total.value, count)


def conv(lowering: Lowering, op: Conv, node: Node, result: Result) -> None:
    """Vectors run along the outputs of a group, or along the groups where each has one output."""
    x, weights = lowering.view(node.inputs[0]), node.inputs[1]
    outputs, *window, inputs = weights.shape
    each = outputs // op.groups
    packed = _outputs_last(lowering, weights)
    along_groups = each == 1
    if not along_groups:
        result = result.with_views(lambda view: _split_last(view, op.groups, each))
    lanes = _lanes(lowering, x, result.shape[-1])
    step = x.strides[-1] * inputs  # from one group to the next
    if along_groups and not is_within(step, 1):
        lanes = 1
    cycles = result.destination.size * product(window) * inputs // 4 + 1
    with rows(lowering, "plain_conv", result.shape, lanes, cycles) as (k, at, columns):
        row = Writer(k, result).row_at(at)
        for column, width, count in columns:
            group, first = (column, column) if along_groups else (at[-1], at[-1] * k.dim(each) + column)
            total = k.variable(k.constant(0, x.dtype, width))
            with _taps(k, op, x, at) as (tap, pixel), k.loop(k.dim(inputs)) as i:
                offset = k.offset_at(x, [*pixel, group * k.dim(inputs) + i])
                seen = k.pointer(x).load(offset, width, count, k.dim(step) if along_groups else 0)
                total.value += seen * k.pointer(packed).load(k.offset_at(packed, [*tap, i, first]), width, count)
            row.store(column, total.value, count)


def _split_last(view: View, outer: Dim, inner: Dim) -> View:
    *strides, stride = view.strides
    return replace(view, shape=(*view.shape[:-1], outer, inner), strides=(*strides, stride * inner, stride))


def _outputs_last(lowering: Lowering, weights: Value) -> View:
    order, data = [*range(1, weights.rank), 0], weights.data
    if data is not None:
        return lowering.constant((weights, "outputs last"), lambda: data.transpose(order))
    return lowering.contiguous(lowering.view(weights).transposed(order))


def pool(lowering: Lowering, op: Pool, node: Node, result: Result) -> None:
    x = lowering.dense_rows(node.inputs[0])
    cycles = result.destination.size * product(window.size for window in op.windows) // 4 + 1
    with rows(lowering, "plain_pool", result.shape, min(lanes_for(lowering, [x]), 32), cycles) as (k, at, columns):
        row = Writer(k, result).row_at(at)
        for column, lanes, count in columns:
            start = extreme(x.dtype, highest=False) if op.function == "max" else 0
            total, inside = k.variable(k.constant(start, x.dtype, lanes)), k.variable(k.index(0))
            with _taps(k, op, x, at) as (_, pixel):
                seen = k.pointer(x).load(k.offset_at(x, pixel) + column, lanes, count)
                total.value = VectorMath(k).maximum(total.value, seen) if op.function == "max" else total.value + seen
                inside.value += 1
            row.store(column, total.value / inside.value.to(x.dtype) if op.function == "mean" else total.value, count)


@contextmanager
def _taps(k: Kernel, op: Conv | Pool, x: View, at: list[Index]) -> Iterator[tuple[list[Index], list[Index]]]:
    """The taps of the window at `at` that lie inside `x`, and the image and position that each one reads."""
    tap, pixel = [], at[:1]
    with ExitStack() as nest:
        for window, position, length in zip(op.windows, at[1:], k.dims(x.shape[1:])):
            tap.append(nest.enter_context(k.loop(window.size)))
            reach = k.index(tap[-1] * window.dilation - k.dim(window.before))
            if isinstance(op, ConvTranspose):
                spread = k.index(position) - reach
                source = spread // window.stride
                is_inside = (spread >= 0) & (spread % window.stride).eq(0)
            else:
                source = reach + position * window.stride
                is_inside = source >= 0
            nest.enter_context(k.when(is_inside & (source < length)))
            pixel.append(source)
        yield tap, pixel
