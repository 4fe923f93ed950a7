"""StableHLO's general pads, windows, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sporeling.errors import UnsupportedError
from sporeling.formats.composites.basics import integers
from sporeling.formats.tflite.file import Operator, Subgraph, pick
from sporeling.formats.tflite.operators.common import flat_index, iota_along, scatter_rows, sliding
from sporeling.formats.tflite.table import Long, Longs, operator
from sporeling.graph import Check, Dim, Shape, Value, dims
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import Reduction
from sporeling.ops.reduction import ReduceFunction
from sporeling.ops.shapes import expect_rank, normal_axis
from sporeling.ops.windows import Window

_BODIES: dict[tuple[Reduction, ReduceFunction], str] = {
    ("add", "sum"): "ADD STABLEHLO_ADD",
    ("mul", "prod"): "MUL STABLEHLO_MULTIPLY",
    ("min", "min"): "MINIMUM STABLEHLO_MINIMUM LOGICAL_AND STABLEHLO_AND",
    ("max", "max"): "MAXIMUM STABLEHLO_MAXIMUM LOGICAL_OR",
}
_COMBINERS = {kind: pair for pair, kinds in _BODIES.items() for kind in kinds.split()}


def _combiner(body: Subgraph) -> tuple[Reduction, ReduceFunction]:
    kinds = [op.kind for op in body.operators]
    if len(kinds) != 1 or kinds[0] not in _COMBINERS:
        raise UnsupportedError(f"it combines elements by {kinds}, not by one sum, product, minimum or maximum")
    return _COMBINERS[kinds[0]]


def _dilate(b: GraphBuilder, x: Value, factors: Sequence[Dim], fill: Value) -> Value:
    for axis, (length, factor) in enumerate(zip(x.shape, factors, strict=True)):
        b.require(Check(factor, ">=", 1, "a dilation"))
        after = [factor - 1 if other == axis + 1 else 0 for other in range(x.rank + 1)]
        spaced = b.pad(b.unsqueeze(x, [axis + 1]), [0] * len(after), after, fill=fill)
        joined = b.reshape(spaced, x.tensor.with_dim(axis, length * factor).shape)
        x = b.narrow(joined, axis, 0, dims.maximum((length - 1) * factor + 1, 0))
    return x


@operator("DILATE", raw=True)
def dilate(b: GraphBuilder, op: Operator, x: Value, factors: Value, fill: Value) -> Value:
    return _dilate(b, x, b.dims(factors), fill)


@operator("STABLEHLO_PAD", raw=True)
def pad(b: GraphBuilder, op: Operator, x: Value, fill: Value, *, before: Longs, after: Longs, between: Longs) -> Value:
    return b.pad(_dilate(b, x, [gap + 1 for gap in between], fill), before, after, fill=fill)


def _reduce_windows(
    b: GraphBuilder, x: Value, start: Value, windows: Sequence[Window], combiner: tuple[Reduction, ReduceFunction]
) -> Value:
    expect_rank(x.tensor, len(windows), "the input")
    x = b.pad(x, [slide.before for slide in windows], [slide.after for slide in windows], fill=start)
    for axis, slide in enumerate(windows):
        if (slide.size, slide.stride) != (1, 1):
            taps = sliding(b, x, axis, replace(slide, before=0, after=0), start)
            x = b.reduce(combiner[1], taps, [axis + 1], keepdims=False)
    function = {"min": "and", "max": "or"}[combiner[0]] if x.dtype == np.bool_ else combiner[0]
    return b.map(function, x, b.reshape(start, ()))


@operator("REDUCE_WINDOW")
def reduce_window(
    b: GraphBuilder, op: Operator, x: Value, start: Value, sizes: Value, strides: Value, dilations: Value, *,
    function: int,
) -> Value:  # fmt: skip
    kind = pick(("ADD", "MUL", "MINIMUM", "MAXIMUM", "LOGICAL_AND", "LOGICAL_OR"), function - 1, "function")
    windows = [Window(*each) for each in zip(*map(integers, (sizes, strides, dilations)))]
    return _reduce_windows(b, x, start, windows, _COMBINERS[kind])


@operator("STABLEHLO_REDUCE_WINDOW")
def stablehlo_reduce_window(
    b: GraphBuilder, op: Operator, x: Value, start: Value, *,
    sizes: Longs, strides: Longs, spacings: Longs, dilations: Longs, pads: Longs, body: Subgraph,
) -> Value:  # fmt: skip
    ones, pads = [1] * x.rank, pads or [0] * 2 * x.rank
    windows = [Window(*each) for each in zip(sizes, strides or ones, dilations or ones, pads[::2], pads[1::2])]
    return _reduce_windows(b, _dilate(b, x, spacings or ones, start), start, windows, _combiner(body))


def _starts(b: GraphBuilder, indices: Value, vector_axis: int, targets: Longs, window_axes: Longs) -> dict[int, Value]:
    """For each of the axes `targets`, where the windows start, with length 1 along the `window_axes`."""
    indices = b.cast(b.unsqueeze(indices, [-1]) if vector_axis == indices.rank else indices, np.int64)
    columns = b.split(indices, vector_axis, [1] * len(targets))
    return {axis: b.unsqueeze(b.squeeze(column, [vector_axis]), window_axes) for axis, column in zip(targets, columns)}


def _places(
    b: GraphBuilder, shape: Shape, starts: dict[int, Value], dropped: Longs, window_axes: Longs, sizes: Sequence[Dim]
) -> Value:
    """The flat index into `shape` of each element of each window."""
    rank = pick(list(starts.values()), 0, "start index").rank
    coordinates = [starts.get(axis) or b.constant(0, np.int64) for axis in range(len(shape))]
    kept = [axis for axis in range(len(shape)) if axis not in dropped]
    for axis, window_axis, size in zip(kept, window_axes, sizes, strict=True):
        coordinates[axis] = b.map("add", coordinates[axis], iota_along(b, size, normal_axis(window_axis, rank), rank))
    return flat_index(b, coordinates, shape)


@operator("STABLEHLO_GATHER", raw=True)
def gather(
    b: GraphBuilder, op: Operator, x: Value, indices: Value, *,
    window_axes: Longs, dropped: Longs, targets: Longs, vector_axis: Long, sizes: Longs,
) -> Value:  # fmt: skip
    """A start moves as far as it must for its window to fit."""
    for axis, (length, size) in enumerate(zip(x.shape, sizes, strict=True)):
        b.require(Check(length, ">=", size, f"the length of axis {axis}"))
    starts = {
        axis: b.map("clip", start, 0, b.from_dims([pick(x.shape, axis, "axis") - sizes[axis]], ()))
        for axis, start in _starts(b, indices, vector_axis, targets, window_axes).items()
    }
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    return b.gather(b.reshape(x, [-1]), _places(b, x.shape, starts, dropped, window_axes, kept))


@operator("STABLEHLO_SCATTER", raw=True)
def scatter(
    b: GraphBuilder, op: Operator, x: Value, indices: Value, updates: Value, *,
    in_order: bool, window_axes: Longs, dropped: Longs, targets: Longs, vector_axis: Long, unique: bool, body: Subgraph,
) -> Value:  # fmt: skip
    """Updates that fall outside are dropped. A body without operators replaces."""
    starts = _starts(b, indices, vector_axis, targets, window_axes)
    places = _places(b, x.shape, starts, dropped, window_axes, [updates.shape[axis] for axis in window_axes])
    reduction = _combiner(body)[0] if body.operators else "none"
    return b.reshape(scatter_rows(b, b.reshape(x, [-1]), places, updates, reduction), x.shape)
