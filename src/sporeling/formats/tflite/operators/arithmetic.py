"""Elementwise operators, conversions and reductions."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import integers
from sporeling.formats.tflite.file import Operator
from sporeling.formats.tflite.operators.common import activate, axis_of
from sporeling.formats.tflite.quantization import to_real
from sporeling.formats.tflite.table import Byte, Floats, operator
from sporeling.graph import Value
from sporeling.graph.types import is_float
from sporeling.ops.algebra import Fourier
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.reduction import Accumulate, ArgReduce, ReduceFunction
from sporeling.ops.reinterpret import BitCast, Repack
from sporeling.ops.shapes import normal_axis

_UNARY = {
    "ABS": "abs",
    "CEIL": "ceil",
    "COS": "cos",
    "EXP": "exp",
    "FLOOR": "floor",
    "HARD_SWISH": "hard_swish",
    "LOG": "log",
    "LOGICAL_NOT": "not",
    "LOGISTIC": "sigmoid",
    "NEG": "neg",
    "RELU": "relu",
    "ROUND": "rint",
    "RSQRT": "rsqrt",
    "SIGN": "sign",
    "SIN": "sin",
    "SQRT": "sqrt",
    "TANH": "tanh",
}
_BINARY = {
    "ATAN2": "atan2",
    "BITWISE_XOR": "xor",
    "EQUAL": "equal",
    "FLOOR_DIV": "floor_div",
    "FLOOR_MOD": "mod",
    "GREATER": "greater",
    "GREATER_EQUAL": "greater_equal",
    "LESS": "less",
    "LESS_EQUAL": "less_equal",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "NOT_EQUAL": "not_equal",
    "POW": "pow",
    "PRELU": "leaky_relu",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_AND": "and",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_MULTIPLY": "mul",
    "STABLEHLO_SHIFT_LEFT": "shift_left",
}
_LIMITS = {"RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_REDUCTIONS: dict[str, ReduceFunction] = {
    "MEAN": "mean",
    "REDUCE_ALL": "min",
    "REDUCE_ANY": "max",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "prod",
    "SUM": "sum",
}


@operator(*_UNARY)
def unary(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.map(_UNARY[op.kind], x)


@operator(*_BINARY)
def binary(b: GraphBuilder, op: Operator, x: Value, y: Value) -> Value:
    return b.map(_BINARY[op.kind], x, y)


@operator("ADD", "SUB", "MUL", "DIV")
def binary_then_activation(b: GraphBuilder, op: Operator, x: Value, y: Value, *, activation: Byte) -> Value:
    return activate(b, b.map(op.kind.lower(), x, y), activation)


@operator("ADD_N")
def add_all(b: GraphBuilder, op: Operator, first: Value, *others: Value) -> Value:
    return reduce(partial(b.map, "add"), others, first)


@operator(*_LIMITS)
def clip(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.map("clip", x, *_LIMITS[op.kind])


@operator("ELU")
def elu(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.map("elu", x, 1)


@operator("LEAKY_RELU")
def leaky_relu(b: GraphBuilder, op: Operator, x: Value, *, alpha: float) -> Value:
    return b.map("leaky_relu", x, alpha)


@operator("GELU")
def gelu(b: GraphBuilder, op: Operator, x: Value, *, approximate: bool) -> Value:
    return b.map("gelu_tanh" if approximate else "gelu", x)


@operator("SQUARE")
def square(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.map("mul", x, x)


@operator("SQUARED_DIFFERENCE")
def squared_difference(b: GraphBuilder, op: Operator, x: Value, y: Value) -> Value:
    return square(b, op, b.map("sub", x, y))


@operator("RIGHT_SHIFT")
def right_shift(b: GraphBuilder, op: Operator, x: Value, count: Value) -> Value:
    return b.map("shift_right", x, b.map("clip", count, 0, 8 * x.dtype.itemsize - 1))


@operator("SELECT", "SELECT_V2", raw=True)
def select(b: GraphBuilder, op: Operator, condition: Value, x: Value, y: Value) -> Value:
    if op.kind == "SELECT" and condition.rank == 1:  # it picks whole rows
        condition = b.unsqueeze(condition, range(1, x.rank))
    return b.where(condition, x, y)


@operator("BUCKETIZE")
def bucketize(b: GraphBuilder, op: Operator, x: Value, *, boundaries: Floats) -> Value:
    dtype = x.dtype if x.dtype == np.float64 else np.float32
    below = b.map("less", b.unsqueeze(b.cast(x, dtype), [-1]), b.constant(boundaries, dtype))
    return b.reduce("sum", b.cast(b.map("not", below), np.int32), [-1], keepdims=False)


# Conversions


@operator("CAST", raw=True)
def cast(b: GraphBuilder, op: Operator, x: Value) -> Value:
    if x.dtype.kind == "c" and op.dtype.kind != "c":
        x = _complex_parts(b, x)[0]
    return b.cast(x, op.dtype)


@operator("BITCAST", raw=True)
def bitcast(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.apply((BitCast if x.dtype.itemsize == op.dtype.itemsize else Repack)(op.dtype), x)


@operator("QUANTIZE", "DEQUANTIZE", raw=True)
def requantize(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.cast(to_real(b, x, op.inputs[0]), op.dtype if is_float(op.dtype) else np.float32)


@operator("DENSIFY", raw=True)
def densify(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return x  # constants are made dense as they are read


@operator("FAKE_QUANT")
def fake_quant(b: GraphBuilder, op: Operator, x: Value, *, low: float, high: float, bits: int, narrow: bool) -> Value:
    if not low < high or not 1 < bits <= 32:
        raise ModelError(f"cannot quantise the range from {low} to {high} to {bits} bits")
    first, last = int(narrow), 2**bits - 1
    scale = np.float32(high - low) / np.float32(last - first)
    zero = min(max(math.floor(first - np.float32(low) / scale + 0.5), first), last)  # the range moves to hold 0 exactly
    low, high = float((first - zero) * scale), float((last - zero) * scale)
    levels = b.map("round_away", b.map("mul", b.map("sub", b.map("clip", x, low, high), low), float(1 / scale)))
    return b.map("add", b.map("mul", levels, float(scale)), low)


# Complex numbers


def _complex_parts(b: GraphBuilder, x: Value) -> list[Value]:
    if x.dtype.kind != "c":
        raise ModelError(f"expected complex numbers, got {x.type}")
    pairs = b.apply(Repack(np.finfo(x.dtype).dtype), x)
    return [b.squeeze(part, [-1]) for part in b.split(pairs, -1, [1, 1])]


@operator("REAL", "IMAG")
def complex_part(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return _complex_parts(b, x)[op.kind == "IMAG"]


@operator("COMPLEX_ABS")
def complex_abs(b: GraphBuilder, op: Operator, x: Value) -> Value:
    parts = (square(b, op, b.cast(part, np.float64)) for part in _complex_parts(b, x))
    return b.cast(b.map("sqrt", b.map("add", *parts)), op.dtype)


@operator("RFFT2D")
def rfft2d(b: GraphBuilder, op: Operator, x: Value, lengths: Value) -> Value:
    height, width = b.dims(lengths)
    rows = b.apply(Fourier(normal_axis(-1, x.rank), width, onesided=True), b.unsqueeze(x, [-1]))
    return b.apply(Repack(op.dtype), b.apply(Fourier(normal_axis(-2, x.rank), height), rows))


# Reductions


@operator(*_REDUCTIONS)
def reduction(b: GraphBuilder, op: Operator, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return b.reduce(_REDUCTIONS[op.kind], x, integers(axes) if x.rank else [], keepdims=keep_dims)


@operator("ARG_MAX", "ARG_MIN", raw=True)
def arg_extreme(b: GraphBuilder, op: Operator, x: Value, axis: Value) -> Value:
    reduced = axis_of(axis, x.rank)
    found = b.apply(ArgReduce("max" if op.kind == "ARG_MAX" else "min", reduced), x)
    return b.cast(b.squeeze(found, [reduced]), op.dtype)


@operator("CUMSUM")
def cumsum(b: GraphBuilder, op: Operator, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return b.apply(Accumulate("sum", axis_of(axis, x.rank), bool(exclusive), bool(reverse)), x)
