"""Arithmetic, logic and activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import scaled, widened
from sporeling.formats.onnx.converters.common import filled, scalar
from sporeling.formats.onnx.registry import choose, converter
from sporeling.graph import Value
from sporeling.graph.types import FLOAT64, is_float
from sporeling.ops.builder import GraphBuilder

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Exp Expm1 Log Log1p Mish Neg Not Reciprocal Relu Sigmoid"
_UNARY = {
    **{name: name.lower() for name in f"{_SAME_NAME} Sign Sin Sinh Softplus Sqrt Tan Tanh Ceil Floor".split()},
    "BitwiseNot": "not",
    "HardSwish": "hard_swish",
    "Round": "rint",
    "com.microsoft.Gelu": "gelu",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Sub", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add"}


def _unary(function: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value) -> Value:
        return b.map(function, x)

    return convert


def _binary(function: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, y: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        if broadcast and axis is not None:  # before opset 7
            y = b.reshape(y, y.shape + (1,) * (x.rank - y.rank - axis % x.rank))
        return b.map(function, x, y)

    return convert


def _variadic(function: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, first: Value, *others: Value) -> Value:
        return reduce(lambda x, y: b.map(function, x, y), others, first)

    return convert


for _table, _make in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _function in _table.items():
        converter(_name)(_make(_function))


@converter("Mean")
def mean(b: GraphBuilder, first: Value, *others: Value) -> Value:
    total = _variadic("add")(b, *(widened(b, x) for x in (first, *others)))
    return b.cast(b.map("div", total, 1 + len(others)), first.dtype)


@converter("Pow")
def power(b: GraphBuilder, x: Value, y: Value) -> Value:
    # A float cannot hold every integer, and the sign of a power hangs on the exponent's last bit.
    fits = y.data is not None and np.array_equal(y.data.real.astype(x.dtype).real.astype(y.dtype), y.data)
    common = x.dtype if fits or x.dtype == y.dtype else FLOAT64 if is_float(x.dtype) or is_float(y.dtype) else np.int64
    return b.cast(b.map("pow", b.cast(x, common), b.cast(y, common)), x.dtype)


@converter("Mod")
def modulo(b: GraphBuilder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b.map("fmod" if fmod else "mod", x, y)


@converter("BitShift")
def bit_shift(b: GraphBuilder, x: Value, y: Value, *, direction: str) -> Value:
    return b.map(choose("direction", direction, {"LEFT": "shift_left", "RIGHT": "shift_right"}), x, y)


@converter("Where")
def where(b: GraphBuilder, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@converter("Erf")
def erf(b: GraphBuilder, x: Value) -> Value:
    return b.cast(b.map("erf", x if is_float(x.dtype) else b.cast(x, FLOAT64)), x.dtype)


@converter("IsNaN")
def is_nan(b: GraphBuilder, x: Value) -> Value:
    return b.map("is_nan", x)


@converter("IsInf")
def is_infinite(b: GraphBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = widened(b, x)
    if detect_negative and detect_positive:
        return b.map("equal", b.map("abs", x), np.inf)
    if detect_negative or detect_positive:
        return b.map("equal", x, np.inf if detect_positive else -np.inf)
    return filled(b, b.constant(False), x.shape)


@converter("Clip")
def clip(b: GraphBuilder, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    low, high = (bound and scalar(b, b.cast(bound, x.dtype)) for bound in (min, max))
    if low and high:
        return b.map("clip", x, low, high)
    return b.map("max", x, low) if low else b.map("min", x, high) if high else x


@converter("LeakyRelu")
def leaky_relu(b: GraphBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.map("leaky_relu", x, alpha)


@converter("PRelu")
def parametric_relu(b: GraphBuilder, x: Value, slope: Value, *, opset: int) -> Value:
    if opset < 7 and slope.rank == 1 and x.rank > 2:
        slope = b.unsqueeze(slope, range(1, x.rank - 1))
    return b.map("leaky_relu", x, slope)


@converter("ThresholdedRelu")
def thresholded_relu(b: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(b.map("greater", x, alpha), x, 0)


@converter("Elu")
def elu(b: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("elu", x, alpha)


@converter("Selu")
def selu(b: GraphBuilder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return b.cast(scaled(b, b.map("elu", widened(b, x), alpha), gamma), x.dtype)


@converter("Celu")
def celu(b: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 0:
        raise ModelError("alpha must not be 0")
    wide = widened(b, x)
    below = scaled(b, b.map("expm1", b.map("div", wide, alpha)), alpha)
    return b.cast(b.where(b.map("less", wide, 0), below, wide), x.dtype)


@converter("HardSigmoid")
def hard_sigmoid(b: GraphBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.map("hard_sigmoid", x, alpha, beta)


@converter("Softsign")
def softsign(b: GraphBuilder, x: Value) -> Value:
    return b.map("div", x, b.map("add", b.map("abs", x), 1))


@converter("Swish")
def swish(b: GraphBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.map("swish", x) if alpha == 1 else b.map("mul", x, b.map("sigmoid", scaled(b, x, alpha)))


@converter("com.microsoft.QuickGelu")
def quick_gelu(b: GraphBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


@converter("Gelu")
def gelu(b: GraphBuilder, x: Value, *, approximate: str = "none") -> Value:
    return b.map(choose("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), x)


@converter("com.microsoft.BiasGelu")
def bias_gelu(b: GraphBuilder, x: Value, bias: Value) -> Value:
    return b.map("gelu", b.map("add", x, bias))


@converter("com.microsoft.FastGelu")
def fast_gelu(b: GraphBuilder, x: Value, bias: Value | None = None) -> Value:
    return b.map("gelu_tanh", b.map("add", x, bias) if bias else x)


@converter("Shrink")
def shrink(b: GraphBuilder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = x if is_float(x.dtype) else b.cast(x, FLOAT64)
    above = b.where(b.map("greater", wide, lambd), b.map("sub", wide, bias), 0)
    return b.cast(b.where(b.map("less", wide, -lambd), b.map("add", wide, bias), above), x.dtype)
