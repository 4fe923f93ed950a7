"""Gathers, scatters, and operators that pick elements by their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.formats.composites import rearrange
from sporeling.formats.tflite.file import Operator, pick
from sporeling.formats.tflite.operators.common import filled, flat_index, iota_along, scatter_rows
from sporeling.formats.tflite.table import Byte, operator
from sporeling.graph import Check, Value, dims
from sporeling.graph.types import is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.elementwise import Dequantize
from sporeling.ops.indexing import GatherND, Reduction, ScatterND
from sporeling.ops.selection import NonZero, TopK, Unique
from sporeling.ops.shapes import expect_rank, normal_axis

_SEGMENTS: dict[str, Reduction] = {
    "UNSORTED_SEGMENT_MAX": "max",
    "UNSORTED_SEGMENT_MIN": "min",
    "UNSORTED_SEGMENT_PROD": "mul",
    "UNSORTED_SEGMENT_SUM": "add",
}


@operator("GATHER", raw=True)
def gather(b: GraphBuilder, op: Operator, x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    return rearrange.gather(b, x, indices, axis, batch_dims)


@operator("GATHER_ND", raw=True)
def gather_nd(b: GraphBuilder, op: Operator, x: Value, indices: Value) -> Value:
    return b.apply(GatherND(), x, indices)


@operator("EMBEDDING_LOOKUP", raw=True, weighted=True)
def embedding_lookup(b: GraphBuilder, op: Operator, ids: Value, table: Value) -> Value:
    """A quantised table stays so: only the rows that are read become real numbers."""
    rows, quantization = b.gather(table, ids), op.inputs[1] and op.inputs[1].quantization
    if not is_float(op.dtype):
        return rows
    if quantization:
        parts = b.constant(quantization.scale), b.constant(quantization.zero, rows.dtype)
        scale, zero = (b.gather(part, ids) if part.shape[:1] not in ((), (1,)) else part for part in parts)
        rows = b.elementwise(Dequantize(), rows, scale, zero)
    return b.cast(rows, op.dtype)


@operator("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(
    b: GraphBuilder, op: Operator, ids: Value, indices: Value, shape: Value, weights: Value, table: Value, *,
    combiner: Byte,
) -> Value:  # fmt: skip
    """Weighted sums of embeddings over the last axis of a sparse tensor of ids."""
    bags = b.dims(shape)[:-1]
    coordinates = [b.gather(b.cast(indices, np.int64), b.constant(axis), 1) for axis in range(len(bags))]
    rows = b.expand(flat_index(b, coordinates, bags), ids.shape)
    weights = b.unsqueeze(weights, range(1, table.rank))

    def summed(terms: Value) -> Value:
        return scatter_rows(b, filled(b, (dims.product(bags), *terms.shape[1:]), 0, terms.dtype), rows, terms, "add")

    result = summed(b.map("mul", b.gather(table, ids), weights))
    if (mode := pick(("sum", "mean", "sqrtn"), combiner, "combiner")) != "sum":
        total = summed(weights) if mode == "mean" else b.map("sqrt", summed(b.map("mul", weights, weights)))
        result = b.where(b.map("equal", total, 0), result, b.map("div", result, total))
    return b.reshape(result, (*bags, *table.shape[1:]))


# Scatters


@operator("SCATTER_ND")
def scatter_nd(b: GraphBuilder, op: Operator, indices: Value, updates: Value, shape: Value) -> Value:
    start = filled(b, b.dims(shape), 0, updates.dtype)
    return b.apply(ScatterND("max" if updates.dtype == np.bool_ else "add"), start, indices, updates)


@operator("SPARSE_TO_DENSE", raw=True)
def sparse_to_dense(b: GraphBuilder, op: Operator, indices: Value, shape: Value, items: Value, default: Value) -> Value:
    coordinates = indices if indices.rank == 2 else b.reshape(indices, (-1, 1))
    start = b.expand(b.reshape(default, ()), b.dims(shape))
    return b.apply(ScatterND(), start, coordinates, b.expand(items, coordinates.shape[:1]))


@operator("DYNAMIC_UPDATE_SLICE", raw=True)
def dynamic_update_slice(b: GraphBuilder, op: Operator, x: Value, update: Value, starts: Value) -> Value:
    """A start moves as far as it must for the update to fit."""
    expect_rank(update.tensor, x.rank, "the update")
    b.require(Check(starts.size, "==", x.rank, "the number of starts"))
    rank = max((axis + 1 for axis in range(x.rank) if update.shape[axis] != x.shape[axis]), default=0)
    coordinates = []
    for axis, (length, size) in enumerate(zip(x.shape[:rank], update.shape)):
        b.require(Check(length, ">=", size, f"the length of axis {axis}"))
        start = b.cast(b.gather(b.reshape(starts, [-1]), b.constant(axis)), np.int64)
        start = b.map("clip", start, 0, b.from_dims([length - size], ()))
        coordinates.append(
            b.expand(b.map("add", start, iota_along(b, size, axis, rank + 1)), (*update.shape[:rank], 1))
        )
    return b.apply(ScatterND(), x, b.concat(coordinates, -1), update) if rank else update


@operator("SEGMENT_SUM")
def segment_sum(b: GraphBuilder, op: Operator, x: Value, ids: Value) -> Value:
    (last,) = b.dims(b.reduce("max", ids, range(ids.rank)))
    start = filled(b, (dims.maximum(last + 1, 0), *x.shape[1:]), 0, x.dtype)
    return b.apply(ScatterND("add"), start, b.unsqueeze(ids, [-1]), x)


@operator(*_SEGMENTS)
def unsorted_segments(b: GraphBuilder, op: Operator, x: Value, ids: Value, count: Value) -> Value:
    limits: Any = np.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
    empty = {"add": 0, "mul": 1, "min": limits.max, "max": limits.min}[_SEGMENTS[op.kind]]
    start = filled(b, (*b.dims(count), *x.shape[ids.rank :]), empty, x.dtype)
    return scatter_rows(b, start, b.map("max", ids, -1), x, _SEGMENTS[op.kind])


# Masks


@operator("ONE_HOT", raw=True)
def one_hot(b: GraphBuilder, op: Operator, indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    axis = normal_axis(axis, indices.rank + 1)
    classes = b.cast(iota_along(b, pick(b.dims(depth), 0, "depth"), axis, indices.rank + 1), indices.dtype)
    return b.where(b.map("equal", b.unsqueeze(indices, [axis]), classes), b.reshape(on, ()), b.reshape(off, ()))


@operator("MATRIX_DIAG")
def matrix_diag(b: GraphBuilder, op: Operator, diagonal: Value) -> Value:
    return matrix_set_diag(b, op, filled(b, diagonal.shape + diagonal.shape[-1:], 0, diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG")
def matrix_set_diag(b: GraphBuilder, op: Operator, x: Value, diagonal: Value) -> Value:
    rows, columns = x.shape[-2:]
    on_diagonal = b.map("equal", iota_along(b, rows, 0, 2), iota_along(b, columns, 1, 2))
    b.require(Check(diagonal.shape[-1], "==", dims.minimum(rows, columns), "the length of the diagonal"))
    row = b.pad(diagonal, [0] * diagonal.rank, [*[0] * (diagonal.rank - 1), columns - diagonal.shape[-1]])
    return b.where(on_diagonal, b.unsqueeze(row, [-2]), x)


# By value


@operator("TOPK_V2", raw=True)
def top_k(b: GraphBuilder, op: Operator, x: Value, k: Value) -> list[Value]:
    best, positions = b.apply_many(TopK(pick(b.dims(k), 0, "k"), normal_axis(-1, x.rank)), x)
    return [best, b.cast(positions, pick(op.outputs, 1, "output").dtype)]


@operator("WHERE", raw=True)
def where(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.cast(b.apply(NonZero(), x), op.dtype)


@operator("UNIQUE", raw=True)
def unique(b: GraphBuilder, op: Operator, x: Value) -> list[Value]:
    first, groups, _ = b.apply_many(Unique(ascending=False), b.unsqueeze(x, [1]))
    return [b.gather(x, first), b.cast(groups, pick(op.outputs, 1, "output").dtype)]
