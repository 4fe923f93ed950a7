"""Operators that work element by element, in every type."""

import numpy as np

from fuzz.models.grower import FLOATS, INTEGERS, Grower, step
from fuzz.models.shapes import need
from fuzz.models.sketch import Tensor

_ANYWHERE = "Relu Relu Relu Sigmoid Tanh Erf Neg Abs Sin Cos Atan Asinh Softplus Softsign HardSwish Mish Gelu Selu"


@step(4)
def activation(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    if g.chance(0.3):
        return g.node(g.pick("LeakyRelu", "Elu", "Celu", "HardSigmoid", "ThresholdedRelu"), x, alpha=g.pick(0.2, 1.5))
    return g.node(g.pick(*_ANYWHERE.split()), x)


@step(1.5)
def function_with_domain(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    if g.chance(0.6):
        return g.node(g.pick("Log", "Sqrt", "Reciprocal"), g.positive(x))
    inside = x if g.is_wild else g.Sin(x) * 0.9
    return g.node(g.pick("Exp", "Exp", "Exp", "Asin", "Acos", "Atanh", "Tan", "Sinh", "Cosh"), inside)


@step(6)
def arithmetic(g: Grower, x: Tensor) -> Tensor:
    operator, operands = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"), [x, g.partner(x)]
    g.random.shuffle(operands)
    if operator == "Div":
        operands[1] = g.positive(operands[1]) if x.is_float else _divisor(g, operands[1])
    return g.node(operator, *operands)


def _divisor(g: Grower, x: Tensor) -> Tensor:
    """ONNX leaves division by 0 open, and the overflow of a division by -1."""
    return x if g.is_wild else g.Where(g.Less(x, 1), g.pick(1, 3, 7, -2 if x.dtype.kind == "i" else 2), x)


@step()
def outer_broadcast(g: Grower, x: Tensor) -> Tensor:
    shape = [g.dim() if dim == 1 else g.pick(1, dim) for dim in (1,) * g.pick(0, 1) + x.shape]
    return g.node(g.pick("Add", "Mul", "Sub", "Max"), x, g.input(x.dtype, shape))


@step(0.5)
def variadic(g: Grower, x: Tensor) -> Tensor:
    return g.node(g.pick("Sum", "Mean", "Max", "Min"), x, *(g.partner(x) for _ in range(g.pick(0, 2, 3))))


@step()
def power(g: Grower, x: Tensor) -> Tensor:
    if g.chance(0.5):
        return g.Pow(x, g.pick(0, 1, 2, 2, 3, 4))
    if not x.is_float:
        return g.Pow(g.Mod(x, 5) - 2, g.Mod(g.partner(x), 9))
    return g.Pow(g.positive(x), g.pick(0.5, -0.5, -1, -2, 1.5) if g.chance(0.7) else g.Tanh(g.partner(x)))


@step()
def clip(g: Grower, x: Tensor) -> Tensor:
    low, high = g.pick((0, 6), (-1, 1), (None, 1), (0, None), (2, 1))
    if g.chance(0.2):
        return g.PRelu(x, g.partner(x))
    return g.Clip(x, g.input(x.dtype, ()) if g.chance(0.2) else low, high)


@step()
def rounding(g: Grower, x: Tensor) -> Tensor:
    return g.node(g.pick("Floor", "Ceil", "Round", "Sign"), x * g.pick(1, 2, 3) if g.chance(0.5) else x)


@step(2)
def cast(g: Grower, x: Tensor) -> Tensor:
    for _ in range(g.pick(1, 1, 2)):
        dtype = np.dtype(g.pick(*g.pick(FLOATS[-6:], INTEGERS, [bool, np.float32])))
        if x.is_float and dtype.kind in "iu" and not g.is_wild:  # ONNX leaves open what does not fit
            x = g.Clip(x * 5, -100 * (dtype.kind == "i"), 100)
        x = g.cast(x, dtype)
    return x


def truth(g: Grower, x: Tensor) -> Tensor:
    """A bool that broadcasts to `x`."""
    if x.dtype == bool or g.chance(0.3):
        return g.partner(x, bool)
    if x.is_float and g.chance(0.15):
        return g.node(g.pick("IsNaN", "IsInf"), x)
    return g.node(g.pick("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal"), x, g.partner(x))


@step(2)
def choice(g: Grower, x: Tensor) -> Tensor:
    condition = truth(g, x)
    sides = [x if g.chance(0.8) else g.constant(g.pick(0, 1), x.dtype), g.partner(x)]
    return g.Where(g.Not(condition) if g.chance(0.2) else condition, *g.random.sample(sides, 2))


@step()
def choice_of_constants(g: Grower, x: Tensor) -> Tensor:
    dtype = g.pick(x.dtype, bool, np.float32)
    sides = (g.constant(np.full((1,) * g.pick(0, 0, 1, 3), g.pick(0, 1, 1, 2)), dtype) for _ in range(2))
    return g.Where(truth(g, x), *sides)


@step()
def logic(g: Grower, x: Tensor) -> Tensor:
    a = x if x.dtype == bool else truth(g, x)
    return g.Not(a) if g.chance(0.2) else g.node(g.pick("And", "Or", "Xor", "Equal"), a, truth(g, x))


@step(3)
def bits(g: Grower, x: Tensor) -> Tensor:
    if x.dtype.kind not in "iu":
        x = g.input(g.pick(*INTEGERS), x.shape) if g.chance(0.3) else x
    need(x.dtype.kind in "iu")
    operator = g.pick(
        "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift", "BitShift", "Mod", "Mod", "Abs", "Neg"
    )
    if operator == "BitShift":
        return g.BitShift(x, g.Mod(g.partner(x), 8 * x.dtype.itemsize), direction=g.pick("LEFT", "RIGHT"))
    if operator == "Mod":
        return g.Mod(x, _divisor(g, g.partner(x)), fmod=g.pick(0, 0, 1))
    return g.node(operator, x, *([g.partner(x)] if operator in ("BitwiseAnd", "BitwiseOr", "BitwiseXor") else []))


@step(0.3)
def remainder(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    return g.Mod(x, g.positive(g.partner(x)), fmod=1)
