"""Between real numbers and integer levels."""

from __future__ import annotations

from typing import Any

import numpy as np

from sporeling.formats.composites.basics import along
from sporeling.formats.ms.operators.arithmetic import cast
from sporeling.formats.ms.table import PRIMITIVES, Ints, Operator, Values
from sporeling.graph import DType, Value
from sporeling.graph.types import FLOAT32, INT32, is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.elementwise import Dequantize, Quantize
from sporeling.ops.shapes import normal_axis


def _parameters(b: GraphBuilder, levels: Any, dtype: DType) -> tuple[Value, Value]:
    """Several sets run along the last axis."""
    shape = () if len(levels.scale) == 1 else (-1,)
    return b.constant(levels.scale.reshape(shape), FLOAT32), b.constant(levels.zero.astype(dtype).reshape(shape))


def _dequantize(b: GraphBuilder, q: Value, *, levels: Any) -> Value:
    return q if is_float(q.dtype) else b.elementwise(Dequantize(), q, *_parameters(b, levels, q.dtype))


def _quantize(b: GraphBuilder, x: Value, *, levels: Any, dtype: DType) -> Value:
    return b.elementwise(Quantize("round_away"), x, *_parameters(b, levels, dtype)) if is_float(x.dtype) else x


def _widen_weights(b: GraphBuilder, q: Value, *, levels: Any) -> Value:
    """`levels` broadcast to the weights. Their zero points need not be levels."""
    scale, zero = b.constant(levels.scale, FLOAT32), levels.zero.astype(q.dtype)
    if (zero == levels.zero).all():
        real = b.elementwise(Dequantize(), q, scale, b.constant(zero))
    else:
        real = b.map("mul", b.map("sub", b.cast(q, FLOAT32), b.constant(levels.zero, FLOAT32)), scale)
    return b.map("add", real, b.constant(levels.shift, FLOAT32)) if levels.shift.any() else real


DEQUANTIZE, QUANTIZE, WIDEN_WEIGHTS = Operator(_dequantize), Operator(_quantize), Operator(_widen_weights)


@PRIMITIVES.add("QuantDTypeCast")
def change_type(b: GraphBuilder, x: Value, parameters: Values | None = None, *, dst_t: DType) -> Value:
    """The reader puts the (de)quantisation around it. What is left is the move between int8 and uint8."""
    if is_float(x.dtype) or x.dtype == dst_t:
        return x
    shift = {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((x.dtype.name, dst_t.name), 0)
    return cast(b, b.map("add", b.cast(x, INT32), shift), dst_t)


@PRIMITIVES.add("DynamicQuant")
def dynamic_quantize(
    b: GraphBuilder,
    x: Value,
    *,
    symmetric: bool = False,
    activation_channel: bool = False,
    prefer_axis: int = 0,
    prefer_axes: Ints = (),
) -> Value:
    """Gives the real numbers that the levels stand for, since their scale is known only here."""
    kept = {normal_axis(axis, x.rank) for axis in prefer_axes or [prefer_axis]} if activation_channel else set()
    low, high = (b.reduce(function, x, set(range(x.rank)) - kept) for function in ("min", "max"))
    if symmetric:
        scale = b.map("div", b.map("max", b.map("neg", low), high), 127)
    else:
        scale = b.map("div", b.map("sub", high, low), 255)
    # Equal numbers are one step from zero, which leaves them as they are.
    scale = b.where(b.map("equal", scale, 0), b.where(b.map("equal", low, 0), 1, b.map("abs", low)), scale)
    zero = b.constant(0, x.dtype) if symmetric else b.map("round_away", b.map("sub", -128, b.map("div", low, scale)))
    levels = b.map("clip", b.map("round_away", b.map("add", b.map("div", x, scale), zero)), -128, 127)
    return b.map("mul", b.map("sub", b.cast(b.cast(levels, np.int8), x.dtype), zero), scale)


@PRIMITIVES.add("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    b: GraphBuilder, x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    """TensorFlow's: the range is nudged so that zero is a level."""
    steps = float(np.float32(2) ** (num_bits or 8) - 1 - narrow_range)
    low, high = (along(b, limit, -1, x.rank) if limit.rank else limit for limit in (low, high))
    scale = b.map("div", b.map("sub", high, low), steps)
    zero = b.map("round_away", b.map("clip", b.map("div", b.map("neg", low), scale), 0, steps))
    levels = b.map("floor", b.map("add", b.map("clip", b.map("add", b.map("div", x, scale), zero), 0, steps), 0.5))
    return b.map("mul", b.map("sub", levels, zero), scale)
