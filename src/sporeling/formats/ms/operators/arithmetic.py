"""Elementwise arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import along
from sporeling.formats.ms.table import PRIMITIVES, ActivationType, EltwiseMode, Format, Values
from sporeling.graph import DType, Value
from sporeling.graph.types import BOOL, FLOAT32, is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.numpy_math import working_dtype
from sporeling.ops.shapes import normal_axis

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def promoted(b: GraphBuilder, *operands: Value) -> list[Value]:
    """In one type: floats win over integers, and those over bools. Constant scalars do not widen the others."""

    def standing(x: Value) -> tuple[bool, bool, bool, int]:
        return is_float(x.dtype), x.dtype != BOOL, x.data is None or x.rank > 0, x.dtype.itemsize

    dtype = max(operands, key=standing).dtype
    return [b.cast(x, dtype) for x in operands]


def combine(b: GraphBuilder, function: str, *operands: Value) -> Value:
    return b.map(function, *promoted(b, *operands))


def as_float(b: GraphBuilder, x: Value) -> Value:
    return x if is_float(x.dtype) else b.cast(x, FLOAT32)


def affine(b: GraphBuilder, x: Value, scale: float, shift: float = 0) -> Value:
    x = x if scale == 1 else b.map("mul", x, scale)
    return x if shift == 0 else b.map("add", x, shift)


# Each takes the builder, the input and `alpha`.
_ACTIVATIONS: dict[str, Callable[[GraphBuilder, Value, float], Value]] = {
    "NO_ACTIVATION": lambda b, x, _: x,
    "LINEAR": lambda b, x, _: x,
    "RELU": lambda b, x, _: b.map("relu", x),
    "RELU1": lambda b, x, _: b.map("clip", x, -1, 1),
    "RELU6": lambda b, x, _: b.map("clip", x, 0, 6),
    "LEAKY_RELU": lambda b, x, alpha: b.map("leaky_relu", x, alpha),
    "THRESHOLDRELU": lambda b, x, alpha: b.where(b.map("greater", x, alpha), x, 0),
    "ELU": lambda b, x, alpha: b.map("elu", x, alpha),
    "SELU": lambda b, x, _: b.map("mul", b.map("elu", x, _SELU_ALPHA), _SELU_SCALE),
    "SIGMOID": lambda b, x, _: b.map("sigmoid", x),
    "HSIGMOID": lambda b, x, _: b.map("hard_sigmoid", x, 1 / 6, 0.5),
    "SWISH": lambda b, x, _: b.map("swish", x),
    "HSWISH": lambda b, x, _: b.map("hard_swish", x),
    "TANH": lambda b, x, _: b.map("tanh", x),
    "SOFTPLUS": lambda b, x, _: b.map("softplus", x),
    "SOFTSIGN": lambda b, x, _: b.map("div", x, b.map("add", b.map("abs", x), 1)),
    "GELU": lambda b, x, _: b.map("gelu", x),
    "FAST_GELU": lambda b, x, _: b.map("mul", x, b.map("sigmoid", b.map("mul", x, 1.702))),
    "ABS": lambda b, x, _: b.map("abs", x),
    "SIGN": lambda b, x, _: b.map("sign", x),
}


def activate(b: GraphBuilder, x: Value, kind: str | None, alpha: float = 0) -> Value:
    if kind is not None and kind not in _ACTIVATIONS:
        raise ModelError(f"{kind} is not an activation that can be used here")
    return x if kind is None else _ACTIVATIONS[kind](b, x, alpha)


def finish(b: GraphBuilder, x: Value, bias: Value | None, activation: str | None) -> Value:
    """What follows a product: an optional bias and an optional activation."""
    return activate(b, x if bias is None else combine(b, "add", x, bias), activation)


@PRIMITIVES.add("Activation")
def activation(
    b: GraphBuilder,
    x: Value,
    *,
    activation_type: ActivationType,
    alpha: float = 0,
    min_val: float = -1,
    max_val: float = 1,
    approximate: bool = False,
) -> Value:
    if activation_type == "HARD_TANH":
        return clip(b, x, b.constant(min_val, FLOAT32), b.constant(max_val, FLOAT32))
    if activation_type == "GELU" and approximate:
        return b.map("gelu_tanh", x)
    return activate(b, x, activation_type, alpha)


@PRIMITIVES.add("Clip")
def clip(b: GraphBuilder, x: Value, min_: Value | None = None, max_: Value | None = None) -> Value:
    low, high = (
        b.cast(b.constant(default, FLOAT32) if limit is None else limit, x.dtype)
        for limit, default in ((min_, -math.inf), (max_, math.inf))
    )
    return b.map("clip", x, low, high)


def unary(function: str) -> Callable[..., Value]:
    return lambda b, x: b.map(function, x)


def real(function: str) -> Callable[..., Value]:
    return lambda b, x: b.map(function, as_float(b, x))


def rounding(function: str) -> Callable[..., Value]:
    return lambda b, x: b.map(function, x) if is_float(x.dtype) else x


def binary(function: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, y: Value, *, activation_type: ActivationType | None = None) -> Value:
        x, y = promoted(b, x, y)
        logical = _ON_BOOLS.get(function, function) if x.dtype == BOOL else function
        return activate(b, b.map(logical, x, y), activation_type)

    return convert


def logic(function: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, operands: Values) -> Value:
        return b.map(function, *(b.cast(x, BOOL) for x in operands))

    return convert


def square(b: GraphBuilder, x: Value) -> Value:
    return b.map("mul", x, x)


_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}

PRIMITIVES.add_rows(
    {
        "Abs": unary("abs"),
        "Neg": unary("neg"),
        **{name: real(name.lower()) for name in ("Cos", "Erf", "Log", "Log1p", "Reciprocal", "Rsqrt", "Sin", "Sqrt")},
        "Ceil": rounding("ceil"),
        "Floor": rounding("floor"),
        "Round": rounding("rint"),
        "Square": square,
        "IsFinite": lambda b, x: b.map("less", b.map("abs", as_float(b, x)), math.inf),
        "Custom:IsInf": lambda b, x: b.map("equal", b.map("abs", as_float(b, x)), math.inf),
        "AddFusion": binary("add"),
        "SubFusion": binary("sub"),
        "MulFusion": binary("mul"),
        "DivFusion RealDiv": binary("div"),
        "FloorDiv": binary("floor_div"),
        "FloorMod": binary("mod"),
        "Mod": binary("fmod"),
        "Maximum": binary("max"),
        "Minimum": binary("min"),
        "SquaredDifference": lambda b, x, y: square(b, combine(b, "sub", x, y)),
        "Equal": binary("equal"),
        "NotEqual": binary("not_equal"),
        "Less": binary("less"),
        "LessEqual": binary("less_equal"),
        "Greater": binary("greater"),
        "GreaterEqual": binary("greater_equal"),
        "LogicalAnd": logic("and"),
        "LogicalOr": logic("or"),
        "LogicalNot": logic("not"),
        "Custom:MaskedFill": lambda b, x, mask, value: b.where(mask, b.cast(value, x.dtype), x),
    }
)
PRIMITIVES.add("Assign", assigns=True)(lambda b, x, y: b.expand(b.cast(y, x.dtype), x.shape))
PRIMITIVES.add("AssignAdd", assigns=True)(lambda b, x, y: b.map("add", x, b.cast(y, x.dtype)))


@PRIMITIVES.add("AddN", "Eltwise")
def eltwise(b: GraphBuilder, operands: Values, *, mode: EltwiseMode = "SUM") -> Value:
    function = {"PROD": "mul", "SUM": "add", "MAXIMUM": "max"}[mode]
    return reduce(lambda x, y: combine(b, function, x, y), operands)


@PRIMITIVES.add("BiasAdd")
def bias_add(b: GraphBuilder, x: Value, bias: Value, format_: Format | None = None, *, channels_first: bool) -> Value:
    return combine(b, "add", x, along(b, bias, 1, x.rank) if channels_first and format_ != "NHWC" else bias)


@PRIMITIVES.add("ScaleFusion")
def scale(
    b: GraphBuilder,
    x: Value,
    factor: Value,
    offset: Value | None = None,
    *,
    axis: int = -1,
    activation_type: ActivationType | None = None,
) -> Value:
    def lined_up(operand: Value) -> Value:
        return b.reshape(operand, (*operand.shape, *(1,) * (x.rank - normal_axis(axis, x.rank) - operand.rank)))

    return finish(b, combine(b, "mul", x, lined_up(factor)), offset and lined_up(offset), activation_type)


@PRIMITIVES.add("PReLUFusion")
def prelu(b: GraphBuilder, x: Value, slope: Value, *, channels_first: bool) -> Value:
    """A slope for each channel keeps the shape that the source gave it, also where the channels have since moved."""
    axis = 1 if channels_first else -1
    is_vector = slope.rank == 1 or (sum(dim != 1 for dim in slope.shape) == 1 and x.rank > 2)
    if is_vector and x.rank > 1 and (slope.size == x.shape[axis] or not isinstance(x.shape[axis], int)):
        slope = along(b, slope, axis, x.rank)
    return b.map("leaky_relu", x, slope)


@PRIMITIVES.add("Elu")
def elu(b: GraphBuilder, x: Value, alpha: float = 1) -> Value:
    return b.map("elu", x, alpha)


@PRIMITIVES.add("LeakyRelu")
def leaky_relu(b: GraphBuilder, x: Value, negative_slope: float = 0.01) -> Value:
    return b.map("leaky_relu", x, negative_slope)


@PRIMITIVES.add("ExpFusion")
def exp(b: GraphBuilder, x: Value, *, base: float = -1, scale: float = 1, shift: float = 0) -> Value:
    factor = 1 if base == -1 else math.log(base)
    return b.map("exp", affine(b, as_float(b, x), scale * factor, shift * factor))


@PRIMITIVES.add("PowFusion")
def power(b: GraphBuilder, x: Value, power: Value, *, scale: float = 1, shift: float = 0) -> Value:
    return combine(b, "pow", affine(b, x, scale, shift), power)


@PRIMITIVES.add("GLU")
def glu(b: GraphBuilder, x: Value, axis: int = -1) -> Value:
    value, gate = b.split(x, axis, [x.shape[normal_axis(axis, x.rank)] // 2] * 2)
    return b.map("mul", value, b.map("sigmoid", gate))


@PRIMITIVES.add("Cast")
def cast(b: GraphBuilder, x: Value, dst_type: DType) -> Value:
    return b.cast(b.cast(x, dst_type), working_dtype(dst_type))


@PRIMITIVES.add("Dropout")
def dropout(b: GraphBuilder, x: Value, settings: Values | None = None) -> list[Value]:
    return [x, b.expand(b.constant(np.ones((), x.dtype)), x.shape)]


@PRIMITIVES.add("Select")
def select(b: GraphBuilder, condition: Value, options: Values) -> Value | list[Value]:
    """The first half of the options where the condition holds, else the second half."""
    condition, half = b.cast(condition, BOOL), len(options) // 2
    if condition.size == 1:
        condition = b.reshape(condition, ())
    picked = [b.where(condition, *promoted(b, x, y)) for x, y in zip(options[:half], options[half:], strict=True)]
    return picked[0] if half == 1 else picked
