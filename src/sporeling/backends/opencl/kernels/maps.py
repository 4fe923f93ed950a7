"""Elementwise maps and copies over strided views, padding, and the operators that are only views."""

from __future__ import annotations

from dataclasses import replace

from sporeling.backends.lowering import movement
from sporeling.backends.lowering.axes import Axes, memory_order
from sporeling.backends.lowering.result import Result
from sporeling.backends.opencl.c_math import C_TYPES
from sporeling.backends.opencl.kernel import Kernel, Output
from sporeling.backends.opencl.lowering import Lowering
from sporeling.backends.opencl.registry import generator
from sporeling.graph import Node, Value
from sporeling.graph.dims import ceil_div, estimate
from sporeling.graph.types import INT64
from sporeling.ops.elementwise import Cast, Dequantize, Elementwise, Map, Quantize, Where
from sporeling.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose
from sporeling.ops.symbolic import Dims, Iota

_SIDE = 16  # of the tiles of a transposition

generator(Reshape)(movement.reshape)
generator(Transpose)(movement.transpose)
generator(Slice)(movement.slice_)
generator(Expand)(movement.expand)
generator(Concat)(movement.concat)


@generator(Map, Where, Cast, Quantize, Dequantize)
def elementwise(lowering: Lowering, op: Elementwise, node: Node) -> None:
    raise AssertionError("elementwise nodes are lowered as groups, by write_map")


def write_map(lowering: Lowering, result: Result) -> None:
    result = result.with_views(Axes.merging(result.views, memory_order(result.destination)))
    last = len(result.shape) - 1
    for value, view in result.operands.items():
        if view.strides[-1] not in (0, 1) and 1 in view.strides and lowering.limits.group_size >= 4 * _SIDE:
            axis = view.strides.index(1)
            if min(estimate(view.shape[axis]), estimate(view.shape[-1])) >= _SIDE:
                order = [*(other for other in range(last) if other != axis), axis, last]
                return _transpose(lowering, result.transposed(order), value)
    with lowering.kernel("map") as k:
        Output(k, result).store(k.items(result.shape))


def _transpose(lowering: Lowering, result: Result, crossing: Value) -> None:
    """`crossing` is dense along the last axis but one. It is turned in local memory, so that all accesses coalesce."""
    *outer, height, width = result.shape
    others = {value: view for value, view in result.operands.items() if value is not crossing}
    with lowering.kernel("transpose", 4 * _SIDE) as k:
        source = k.tensor(result.operands[crossing])
        output = Output(k, replace(result, anchor=crossing, operands=others))
        tile, rows, columns = k.local(C_TYPES[source.dtype], _SIDE * (_SIDE + 1)), k.dim(height), k.dim(width)
        *at, down, across = k.grid((*outer, ceil_div(height, _SIDE), ceil_div(width, _SIDE)))
        first, lane = k.seat(_SIDE)
        with k.loop(_SIDE, first, 4) as line:
            y, x = k.let(f"{down} * {_SIDE} + {lane}"), k.let(f"{across} * {_SIDE} + {line}")
            with k.block(f"if ({y} < {rows} && {x} < {columns})"):
                k.line(f"{tile}[{lane} * {_SIDE + 1} + {line}] = {source.load([*at, y, x])};")
        k.barrier()
        with k.loop(_SIDE, first, 4) as line:
            y, x = k.let(f"{down} * {_SIDE} + {line}"), k.let(f"{across} * {_SIDE} + {lane}")
            with k.block(f"if ({y} < {rows} && {x} < {columns})"):
                output.store([*at, y, x], k.m.new(f"{tile}[{line} * {_SIDE + 1} + {lane}]", source.dtype))


@generator(Dims)
def dims(lowering: Lowering, op: Dims, node: Node) -> None:
    table = lowering.table(node.output.tensor, op.values, lambda *values: replace(op, values=values).reference())
    lowering.define(node.output, table)


@generator(Iota, epilogue=True)
def iota(lowering: Lowering, op: Iota, node: Node, result: Result) -> None:
    with lowering.kernel("iota") as k:
        at = k.items(result.shape)
        Output(k, result).store(at, k.m.new(at[0], INT64))


@generator(Pad, epilogue=True)
def pad(lowering: Lowering, op: Pad, node: Node, result: Result) -> None:
    with lowering.kernel("pad") as k:
        x, fill = (k.tensor(lowering.view(value)) for value in node.inputs)
        at, sources, inside = k.items(result.shape), [], ["1"]
        for position, before, length, after in zip(at, op.before, x.view.shape, op.after):
            if (before, after) != (0, 0):
                size = k.argument(length)
                position = _source(k, op.mode, k.let(f"{position} - {k.argument(before)}"), size)
                inside.append(f"(uint){position} < (uint){size}")
            sources.append(position)
        chosen = f"{' && '.join(inside)} ? {x.element(x.offset(sources))} : {fill.element('0')}"
        Output(k, result).store(at, k.m.new(chosen, x.dtype))


def _source(k: Kernel, mode: str, position: str, length: str) -> str:
    """Which element stands at `position`, counted from the first one. A constant pad leaves it outside."""
    if mode == "constant":
        return position
    if mode == "edge":
        return k.let(f"clamp({position}, 0, {length} - 1)")
    periods = {"wrap": length, "symmetric": f"2L * {length}", "reflect": f"max(2L * {length} - 2, 1L)"}
    period = k.let(periods[mode], "long")
    phase = k.let(f"({position} % {period} + {period}) % {period}", "long")
    return k.let(phase if mode == "wrap" else f"min({phase}, {period} - {int(mode == 'symmetric')} - {phase})")
