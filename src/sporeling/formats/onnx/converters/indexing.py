"""Operators that read or write at indices, or pick elements by their values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sporeling.formats.composites import rearrange
from sporeling.formats.composites.basics import along, from_dim
from sporeling.formats.composites.detection import suppressed
from sporeling.formats.onnx.converters.common import filled, one_dim, positions, shape_of
from sporeling.formats.onnx.registry import converter, one_of
from sporeling.graph import Check, NotStatic, Op, Value, dims
from sporeling.graph.types import FLOAT64, INT64, is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import GatherElements, GatherND, Reduction, ScatterElements, ScatterND
from sporeling.ops.selection import NonZero, TopK, Unique
from sporeling.ops.shapes import normal_axis


@converter("Gather")
def gather(b: GraphBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.gather(x, indices, axis)


@converter("GatherElements")
def gather_elements(b: GraphBuilder, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return b.apply(GatherElements(normal_axis(axis, x.rank)), x, indices)


@converter("GatherND", "com.microsoft.GatherND")
def gather_nd(b: GraphBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    b.require(Check(batch_dims, ">=", 0, "batch_dims"))
    return b.apply(GatherND(batch_dims), x, _with_fixed_tuples(indices))


def _with_fixed_tuples(indices: Value) -> Value:
    if indices.rank and not isinstance(indices.shape[-1], int):
        raise NotStatic("the length of the index tuples is not fixed")
    return indices


def _scatter(
    b: GraphBuilder, make: Callable[[Reduction], Op], x: Value, indices: Value, updates: Value, reduction: str
) -> Value:
    if one_of("reduction", reduction, "none", "add", "mul", "min", "max", "mean") != "mean":
        return b.apply(make(reduction), x, indices, updates)  # type: ignore[arg-type]
    wide = FLOAT64 if is_float(x.dtype) else np.uint64 if x.dtype == np.uint64 else INT64
    one = b.constant(1, wide)
    total = b.apply(make("add"), b.cast(x, wide), indices, b.cast(updates, wide))
    count = b.apply(make("add"), filled(b, one, x.shape), indices, filled(b, one, updates.shape))
    return b.cast(b.map("div" if is_float(x.dtype) else "floor_div", total, count), x.dtype)


@converter("ScatterElements", "Scatter")
def scatter_elements(
    b: GraphBuilder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(b, lambda how: ScatterElements(normal_axis(axis, x.rank), how), x, indices, updates, reduction)


@converter("ScatterND")
def scatter_nd(b: GraphBuilder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(b, ScatterND, x, _with_fixed_tuples(indices), updates, reduction)


@converter("TensorScatter")
def tensor_scatter(
    b: GraphBuilder, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = normal_axis(axis, cache.rank)
    places = positions(b, update, axis)
    if starts:
        places = b.map("add", places, along(b, b.cast(starts, INT64), 0, cache.rank))
    if one_of("mode", mode, "linear", "circular") == "circular":
        places = b.map("mod", places, from_dim(b, cache.shape[axis]))
    return b.apply(ScatterElements(axis), cache, b.expand(places, update.shape), update)


@converter("ReverseSequence")
def reverse_sequence(b: GraphBuilder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    one_of("the pair of batch_axis and time_axis", (batch_axis, time_axis), (0, 1), (1, 0))
    return rearrange.reverse_sequence(b, x, lengths, time_axis, batch_axis)


@converter("OneHot")
def one_hot(b: GraphBuilder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, classes = one_dim(b, b.cast(depth, INT64)), b.unsqueeze(b.cast(indices, INT64), [axis])
    classes = b.where(b.map("less", classes, 0), b.map("add", classes, from_dim(b, count)), classes)
    off, on = b.split(b.reshape(values, [2]), 0, [1, 1])
    return b.where(b.map("equal", classes, along(b, b.iota(count), axis, classes.rank)), on, off)


@converter("TopK", ignored=["sorted"])
def top_k(b: GraphBuilder, x: Value, k: Value, *, axis: int = -1, largest: int = 1) -> tuple[Value, ...]:
    return b.apply_many(TopK(one_dim(b, k), normal_axis(axis, x.rank), bool(largest)), x)


@converter("NonZero")
def non_zero(b: GraphBuilder, x: Value) -> Value:
    return b.transpose(b.apply(NonZero(), x), [1, 0])


@converter("Compress")
def compress(b: GraphBuilder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    shape_of(condition, 1, "the condition")
    chosen = b.squeeze(b.apply(NonZero(), condition), [1])
    return b.gather(b.reshape(x, [-1]), chosen) if axis is None else b.gather(x, chosen, axis)


@converter("Unique")
def unique(b: GraphBuilder, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is None:
        x, axis = b.reshape(x, [-1]), 0
    slices = b.move_axis(x, axis, 0)
    rows = b.reshape(slices, [slices.shape[0], dims.product(slices.shape[1:])])
    first, inverse, counts = b.apply_many(Unique(bool(sorted)), rows)
    return [b.gather(x, first, axis), first, inverse, counts]


@converter("com.microsoft.Unique")
def unique_in_order(b: GraphBuilder, x: Value) -> list[Value]:
    values, _, inverse, counts = unique(b, x, sorted=0)
    return [values, inverse, counts]


@converter("NonMaxSuppression")
def non_max_suppression(
    b: GraphBuilder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    return suppressed(b, boxes, scores, most, overlap, least, are_centred=bool(center_point_box))
