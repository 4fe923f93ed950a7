"""Turns products with quantised weights into integer products, or failing that into ones with compact weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from sporeling.graph import Array, Value, dims
from sporeling.graph.types import FLOAT32, INT32
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.elementwise import Cast, Dequantize
from sporeling.ops.indexing import Gather
from sporeling.ops.low_precision import HALVES, LEVELS, CompactMatMul, IntegerConv, IntegerMatMul
from sporeling.ops.movement import Transpose
from sporeling.ops.products import MatMul
from sporeling.ops.windows import Conv, Window
from sporeling.passes.facts import inputs_of, is_whole, padded_shape, producer, typical
from sporeling.passes.precision.levels import INT8, UINT8, unsigned
from sporeling.passes.precision.weights import Weights, narrowest, stored_weights
from sporeling.passes.rewriter import Pass, Rewriter

products = Pass()

LEAST_COMPACT_WEIGHTS = 1 << 15  # elements; fewer stay in the cache as float32, and need no widening then
MOST_PIXELS_FOR_COMPACT = 64  # with more, a pointwise convolution does not wait for its weights
_LEAST_COMPACT_TABLE = 1 << 16  # elements


class Activations(NamedTuple):
    """`(levels - zero) * scale`. A float32 `zero` may vary from row to row of a matrix product, and `scale` too."""

    levels: Value
    scale: Value
    zero: Value


def integer_product(b: GraphBuilder, op: MatMul | Conv, x: Activations, weights: Weights) -> Value | None:
    """In float32. None if the weights do not allow it, or a sum could overflow."""
    axis = -1 if isinstance(op, MatMul) else 0
    if not weights.vary_only_along(axis) or (centred := weights.centred()) is None or _may_overflow(centred, axis):
        return None
    is_plain = x.zero.dtype == UINT8
    zero = x.zero if is_plain else b.constant(128, UINT8)
    sums = b.cast(b.apply(_integer(op), x.levels, _constant(b, centred), zero), FLOAT32)
    if not is_plain:
        totals = b.constant(centred.sum(0, np.int64), FLOAT32)
        sums = b.map("add", sums, b.map("mul", b.map("sub", 128, x.zero), totals))
    scale = b.constant(weights.scale.reshape(() if weights.scale.size == 1 else -1))
    if x.scale.size == 1:
        return b.map("mul", sums, b.map("mul", x.scale, scale))
    return b.map("mul", b.map("mul", sums, x.scale), scale)


def compact_product(b: GraphBuilder, op: MatMul | Conv, x: Value, weights: Weights, *, is_loose: bool = False) -> Value:
    """For a matrix of weights, or those of a pointwise convolution."""
    if isinstance(op, Conv):
        flat = (array.reshape(len(array), -1).T for array in (weights.levels, weights.scale, weights.zero))
        weights = Weights(next(flat), next(flat), next(flat), (weights.blocks[-1], weights.blocks[0]))
    if weights.are_halves:
        return b.apply(CompactMatMul(is_loose=is_loose), x, _constant(b, weights.levels))
    (depth, columns), (block, width) = weights.levels.shape, weights.blocks
    block = min(block, depth)
    scaling = (b.constant(np.repeat(each, width, 1)[:, :columns]) for each in (weights.scale, weights.zero))
    return b.apply(CompactMatMul(block), x, _constant(b, narrowest(weights).levels), *scaling)


def waits_for_weights(op: Conv, x: Value) -> bool:
    is_pointwise = op.groups == 1 and all(window == Window(1) for window in op.windows)
    return is_pointwise and typical(dims.product(x.shape[1:-1])) <= MOST_PIXELS_FOR_COMPACT


def _constant(b: GraphBuilder, weights: Array) -> Value:
    """Layers that read the same memory get the same value, which is packed once."""
    place = (_constant, weights.__array_interface__["data"], weights.dtype, weights.shape, weights.strides)
    return b.shared.setdefault(place, b.constant(weights))


def _integer(op: MatMul | Conv) -> IntegerMatMul | IntegerConv:
    return IntegerMatMul() if isinstance(op, MatMul) else IntegerConv(op.windows, op.groups)


def _may_overflow(weights: Array, axis: int) -> bool:
    depth = weights.size // weights.shape[axis]
    if depth * 255 * 255 < 2**31:
        return False
    others = tuple(other for other in range(weights.ndim) if other != axis % weights.ndim)
    return bool(np.abs(weights, dtype=np.int16).sum(others, np.int64).max() * 255 >= 2**31)


def _weights_of(op: MatMul | Conv, weights: Value) -> Weights | None:
    return stored_weights(weights) if type(op) is Conv or (type(op) is MatMul and weights.rank == 2) else None


def _widened_levels(value: Value) -> Value | None:
    found = producer(value, Cast)
    return found[1] if found and found[1].dtype in (INT8, UINT8) else None


def _activations(b: Rewriter, op: MatMul | Conv, x: Value) -> Activations | None:
    """From a dequantisation, or from one that is spelled out."""
    if not (parts := inputs_of(x, Dequantize)):
        scaled = inputs_of(x, "mul")
        shifted = inputs_of(scaled[0], "sub") if scaled else ()
        if not shifted or not (widened := _widened_levels(shifted[0])):
            return None
        parts = widened, scaled[1], shifted[1]
    q, scale, zero = parts
    if q.dtype not in (INT8, UINT8) or q.shape != x.shape or q.data is not None:
        return None
    scale = b.cast(scale, FLOAT32)
    if zero.dtype == q.dtype and zero.size == scale.size == 1:
        return Activations(unsigned(b, q), b.reshape(scale, ()), unsigned(b, b.reshape(zero, ())))
    if isinstance(op, Conv) or any(padded_shape(each.shape, 1)[-1] != 1 for each in (scale, zero)):
        return None
    if not is_whole(zero):  # it is taken off the sums, where a fraction would lose its last digits
        return None
    return Activations(unsigned(b, q), scale, b.map("add", b.cast(zero, FLOAT32), 128 * (q.dtype == INT8)))


@products.rule(MatMul, Conv)
def multiply_levels(b: Rewriter, op: MatMul | Conv, x: Value, weights: Value) -> Value | None:
    if x.dtype != FLOAT32 and x.dtype.name not in HALVES:
        return None
    stored = _weights_of(op, weights)
    if not stored or stored.are_halves or not (activations := _activations(b, op, x)):
        return None
    result = integer_product(b, op, activations, stored)
    return result and b.cast(result, x.dtype)


@products.rule(MatMul, Conv)
def multiply_widened_integers(b: Rewriter, op: MatMul | Conv, x: Value, weights: Value) -> Value | None:
    stored = _weights_of(op, weights) if x.dtype == INT32 else None
    if not stored or (centred := stored.centred()) is None:
        return None
    transpose, source = producer(x, Transpose) or (Transpose(tuple(range(x.rank))), x)
    wide, zero = inputs_of(source, "sub") or (source, b.constant(0, INT32))
    if not (q := _widened_levels(wide)) or zero.size != 1 or q.shape != source.shape:
        return None
    narrow = _widened_levels(zero) if zero.data is None else b.cast(zero, q.dtype)
    if not narrow or narrow.dtype != q.dtype or (zero.data is not None and narrow.data != zero.data):
        return None
    moved = b.transpose(unsigned(b, q), transpose.perm)
    return b.apply(_integer(op), moved, _constant(b, centred), unsigned(b, b.reshape(narrow, ())))


@products.rule(MatMul, Conv)
def keep_weights_compact(b: Rewriter, op: MatMul | Conv, x: Value, weights: Value) -> Value | None:
    if (x.dtype != FLOAT32 and x.dtype.name not in HALVES) or not (stored := _weights_of(op, weights)):
        return None
    if stored.levels.size < LEAST_COMPACT_WEIGHTS or stored.levels.dtype.name not in (*HALVES, *LEVELS):
        return None
    if isinstance(op, Conv) and not waits_for_weights(op, x):
        return None
    return b.cast(compact_product(b, op, b.cast(x, FLOAT32), stored), x.dtype)


@products.rule(Gather)
def widen_only_what_is_looked_up(b: Rewriter, op: Gather, table: Value, indices: Value) -> Value | None:
    stored = stored_weights(table) if table.data is None and table.dtype == FLOAT32 and table.rank == 2 else None
    if not stored or stored.levels.size < _LEAST_COMPACT_TABLE or op.axis != 0:
        return None
    if stored.scale.shape[0] > 1 and stored.blocks[0] > 1:
        return None
    levels = stored.levels.astype(INT8) if stored.levels.dtype.name in ("int4", "uint4") else stored.levels
    rows = b.cast(b.gather(b.constant(levels), indices), FLOAT32)
    if stored.are_halves:
        return rows

    def looked_up(parameter: Array) -> Value:
        if (parameter == parameter[0]).all():
            picked = b.constant(parameter[0])
        else:
            picked = b.gather(b.constant(parameter), indices)
        count, block = parameter.shape[1], stored.blocks[1]
        if 1 in (count, block):
            return picked
        spread = b.expand(b.unsqueeze(picked, [-1]), (count, block))
        return b.narrow(b.reshape(spread, (*picked.shape[:-1], count * block)), -1, 0, table.shape[1])

    return b.map("mul", b.map("sub", rows, looked_up(stored.zero)), looked_up(stored.scale))
