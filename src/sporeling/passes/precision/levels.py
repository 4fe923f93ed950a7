"""Keeps quantised activations in 8 bits, and unsigned, while they are only moved or compared."""

from __future__ import annotations

import numpy as np

from sporeling.graph import Op, Value, dims
from sporeling.graph.types import FLOAT32
from sporeling.ops.elementwise import Dequantize, Quantize
from sporeling.ops.indexing import Gather
from sporeling.ops.interpret import apply_reference
from sporeling.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from sporeling.ops.resize import Resize
from sporeling.ops.windows import Pool
from sporeling.passes.facts import inputs_of, scalar
from sporeling.passes.rewriter import Pass, Rewriter
from sporeling.passes.windows import meets_the_image

levels = Pass()

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)

_MOST_MOVES = 8


def unsigned(b: Rewriter, q: Value, depth: int = _MOST_MOVES) -> Value:
    """int8 levels, moved up by 128 where they are first computed."""
    if q.dtype == UINT8:
        return q
    if (unsigned, q) not in b.shared:
        origin, b.origin = b.origin, q.node.name if q.node else b.origin
        b.shared[unsigned, q] = _moved_up(b, q, depth)
        b.origin = origin
    return b.shared[unsigned, q]


def _moved_up(b: Rewriter, q: Value, depth: int) -> Value:
    node = q.node
    if node is not None and depth > 0:
        if isinstance(node.op, Quantize):
            return b.apply(node.op, *node.inputs[:2], unsigned(b, node.inputs[2], depth - 1))
        if isinstance(node.op, Concat | Pad):
            return b.apply(node.op, *(unsigned(b, x, depth - 1) for x in node.inputs))
        if picks_elements(node.op) and node.inputs[0].data is None:
            return b.apply(node.op, unsigned(b, node.inputs[0], depth - 1), *node.inputs[1:])
    return b.map("xor", b.cast(q, UINT8), 128)


def picks_elements(op: Op) -> bool:
    """Whether each element of the result is one of the first input's, chosen by its place or by its size."""
    match op:
        case Pool("max", windows):
            return all(meets_the_image(w) or dims.at_least(0, dims.maximum(w.before, w.after)) for w in windows)
        case Resize():
            return op.mode == "nearest"
    return isinstance(op, Reshape | Transpose | Slice | Gather)


def _dequantised(x: Value) -> tuple[Value, Value, Value] | None:
    """Computed 8-bit levels, with one scale and one zero point for all."""
    parts = inputs_of(x, Dequantize)
    if not parts or parts[0].data is not None or parts[0].dtype != UINT8 or parts[1].rank or parts[2].rank:
        return None
    return parts[0], parts[1], parts[2]


@levels.rule(Dequantize)
def dequantise_unsigned(b: Rewriter, op: Dequantize, q: Value, scale: Value, zero: Value) -> Value | None:
    if q.data is not None or q.dtype not in (INT8, UINT8):
        return None
    if q.rank >= max(scale.rank, zero.rank) and any(x.size == 1 and x.rank for x in (scale, zero)):
        return b.apply(op, q, *(b.reshape(x, ()) if x.size == 1 else x for x in (scale, zero)))
    return b.apply(op, unsigned(b, q), scale, unsigned(b, zero)) if q.dtype == INT8 else None


@levels.rule(Reshape, Transpose, Slice, Gather, Pool, Resize)
def move_levels(b: Rewriter, op: Op, x: Value, *others: Value) -> Value | None:
    if not (found := _dequantised(x)) or not picks_elements(op):
        return None
    q, scale, zero = found
    if isinstance(op, Pool) and not (scalar(scale) or 0) > 0:
        return None
    return b.apply(Dequantize(), b.apply(op, q, *others), scale, zero)


@levels.rule(Pad)
def pad_levels(b: Rewriter, op: Pad, x: Value, fill: Value) -> Value | None:
    if not (found := _dequantised(x)) or (op.mode == "constant" and scalar(fill) != 0):
        return None
    q, scale, zero = found
    return b.apply(Dequantize(), b.apply(op, q, zero), scale, zero)


@levels.rule(Concat)
def join_levels(b: Rewriter, op: Concat, *parts: Value) -> Value | None:
    found = [each for each in map(_dequantised, parts) if each]
    if len(found) < len(parts) or len({each[1:] for each in found}) != 1:
        return None
    return b.apply(Dequantize(), b.apply(op, *(each[0] for each in found)), *found[0][1:])


@levels.rule(Quantize)
def keep_levels(b: Rewriter, op: Quantize, x: Value, scale: Value, zero: Value) -> Value | None:
    found = _dequantised(x)
    if not found or found[1:] != (scale, zero) or scale.dtype != FLOAT32:
        return None
    return found[0] if 1e-30 < abs(scalar(scale) or 0) < 1e30 else None


@levels.rule(Quantize)
def clamp_once(b: Rewriter, op: Quantize, x: Value, scale: Value, zero: Value) -> Value | None:
    """A ReLU or a clip whose limits the levels do not pass anyway."""
    source, *limits = inputs_of(x, "clip") or (*inputs_of(x, "relu"), *(b.constant(n, x.dtype) for n in (0, np.inf)))
    if len(limits) != 2 or zero.dtype not in (INT8, UINT8) or any(scalar(v) is None for v in (*limits, scale, zero)):
        return None
    reached = [apply_reference(op, [limit.data, scale.data, zero.data])[0].item() for limit in limits]
    every = np.iinfo(zero.dtype)
    if reached != [every.min, every.max] or source.shape != x.shape or not (scalar(scale) or 0) > 0:
        return None
    return b.apply(op, source, scale, zero)
