"""Elementwise maps and copies over strided views."""

from __future__ import annotations

from dataclasses import replace

from sporeling.backends.cpu.epilogue import Writer, rows_together
from sporeling.backends.cpu.ir import is_narrow, pick_lanes, transpose
from sporeling.backends.cpu.loops import lanes_for, positions, rows
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.axes import Axes, is_within, memory_order
from sporeling.backends.lowering.result import Result
from sporeling.graph import Dim, Node, Value
from sporeling.graph.dims import ceil_div
from sporeling.graph.types import FLOAT64
from sporeling.ops.elementwise import Cast, Dequantize, Elementwise, Map, Quantize, Where

_SHORT = 4  # loads with a stride up to this are shuffles of whole vectors
_TILE = 8
_BAND, _BAND_LENGTH = 16, 256  # of a transposition: a band takes whole cache lines from its source


def _if_rounded_twice(node: Node) -> str | None:
    is_far = node.inputs[0].dtype == FLOAT64 and is_narrow(node.output.dtype)
    return f"no generator for a cast from float64 to {node.output.dtype}" if is_far else None


@generator(Map, Where, Cast, Quantize, Dequantize, narrow=True, decline=_if_rounded_twice)
def elementwise(lowering: Lowering, op: Elementwise, node: Node) -> None:
    raise AssertionError("elementwise nodes are lowered as groups, by write_map")


def write_map(lowering: Lowering, result: Result) -> None:
    result = result.with_views(Axes.merging(result.views, memory_order(result.destination)))
    lanes = lanes_for(lowering, result.views)
    if result.nodes:
        lanes = min(lanes, 2 * lowering.target.lanes)
    *outer, width = result.shape
    if outer and is_within(width, _SHORT) and width != lanes and not is_within(outer[-1], lanes):
        is_packed = result.destination.strides[-2:] == (width, 1)
        if is_packed and all(is_within(view.strides[-2], _SHORT) for view in result.views):
            return _interleave(lowering, result, lanes)
    if crossing := _find_crossing(result):
        value, axis = crossing
        others = [other for other in range(len(outer)) if other != axis]
        return _transpose(lowering, result.transposed([*others, axis, len(outer)]), value)
    if not all(is_within(view.strides[-1], _SHORT) for view in result.views) and not result.nodes:
        lanes = 1
    elif (together := rows_together(lowering.target, result)) > 1 and width % (together * lowering.target.lanes) == 0:
        lanes = together * lowering.target.lanes
    with rows(lowering, "map", result.shape, lanes, _cycles(result)) as (k, at, columns):
        row = Writer(k, result).row_at(at)
        for column in columns:
            row.fill(*column)


def _cycles(result: Result) -> Dim:
    return result.destination.size * (len(result.views) + len(result.nodes)) // 6 + 1


def _interleave(lowering: Lowering, result: Result, lanes: int) -> None:
    """For a last axis of a few channels: vectors run along the axis before it, and are woven together to be stored."""
    *outer, length, channels = result.shape
    assert isinstance(channels, int)
    planes = result.transposed([*range(len(outer)), len(outer) + 1, len(outer)])
    with rows(lowering, "interleave", (*outer, length), lanes, _cycles(result)) as (k, at, columns):
        writer, into = Writer(k, planes, stores=False), k.pointer(result.destination)
        into += k.offset_at(result.destination, at)
        plane_rows = [writer.row_at([*at, channel], into) for channel in range(channels)]
        for column, width, count in columns:
            parts = [row.compute(column, width, count) for row in plane_rows]
            picks = [index % channels * width + index // channels for index in range(channels * width)]
            used = channels * (count if isinstance(count, int) else width)
            for first in range(0, used, width):
                vector = parts[first] if width == 1 else pick_lanes(parts, picks[first : first + width])
                into.store(vector, column * channels + first, min(used - first, width))


def _find_crossing(result: Result) -> tuple[Value, int] | None:
    """An operand whose elements are adjacent along another axis than the destination's, and that axis."""
    for value, view in result.operands.items():
        if not is_within(view.strides[-1], _SHORT) and 1 in view.strides:
            return value, view.strides.index(1)
    return None


def _transpose(lowering: Lowering, result: Result, crossing: Value) -> None:
    """`crossing` is dense along the last axis but one. It comes in square tiles, which are turned in registers."""
    source = result.operands[crossing]
    others = {value: view for value, view in result.operands.items() if value is not crossing}
    *outer, height, width = result.shape
    known = [1 << (length.bit_length() - 1) for length in (height, width) if isinstance(length, int)]
    tile = min(_TILE, lanes_for(lowering, result.views), *known)
    bands = (*outer, ceil_div(width, _BAND_LENGTH), ceil_div(height, _BAND))
    with positions(lowering, "transpose", bands, 2 * _cycles(result)) as (k, (*at, across, down)):
        writer = Writer(k, replace(result, anchor=crossing, operands=others))
        start, stride = k.pointer(source) + k.offset_at(source, at), k.dim(source.strides[-1])
        top, left = down * _BAND, across * _BAND_LENGTH
        bottom, right = k.minimum(top + _BAND, k.dim(height)), k.minimum(left + _BAND_LENGTH, k.dim(width))
        for fits in k.either(k.minimum(k.dim(height), k.dim(width)) >= tile):
            side = tile if fits else 1
            with k.loop(left, right, side) as x, k.loop(top, bottom, side) as y:
                # A tile at the edge steps back, and writes some elements a second time.
                row, column = k.minimum(y, k.dim(height) - side), k.minimum(x, k.dim(width) - side)
                corner = start + (row + column * stride)
                for line, vector in enumerate(transpose([corner.load(i * stride, side) for i in range(side)])):
                    writer.row_at([*at, row + line]).store(column, vector)
