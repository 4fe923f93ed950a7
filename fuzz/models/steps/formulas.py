"""Activations, norms and scales as exporters spell them out, with near misses."""

import math

import numpy as np

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, least, need, product
from fuzz.models.sketch import Tensor


def _same(g: Grower, x: Tensor) -> Tensor:
    """Mostly `x`; otherwise what a careless pattern would take for it."""
    return x if g.chance(0.93) else g.partner(x)


def _number(g: Grower, x: Tensor, number: float) -> Tensor:
    """A scalar whose shape may add axes to the result."""
    rank = g.pick(0, 0, 0, 0, 1, x.rank, x.rank + g.chance(0.3))
    number = np.float32(number) if g.chance(0.3) else number  # as a float64 model may have it from an exporter
    return g.constant(np.full((1,) * rank, g.near(number)), x.dtype)


def _over(g: Grower, x: Tensor, number: float) -> Tensor:
    return x / _number(g, x, number) if g.chance(0.5) else x * _number(g, x, 1 / number)


@step(2)
def gelu(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    if g.chance(0.5):
        curve = g.Erf(_over(g, _same(g, x), math.sqrt(2)))
    else:
        cube = g.Pow(x, 3) if g.chance(0.5) else x * _same(g, x) * x
        curve = g.Tanh((x + cube * g.near(0.044715)) * _number(g, x, math.sqrt(2 / math.pi)))
    if g.chance(0.2):
        return x * (curve * g.near(0.5) + g.near(0.5))
    a, b, c = g.random.sample([x, _number(g, x, 0.5), curve + _number(g, x, 1)], 3)
    return a * b * c


@step(2)
def gate(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    y = _same(g, x)
    return g.pick(
        lambda: x * g.Sigmoid(y),
        lambda: x / (g.Exp(g.Neg(y)) + _number(g, x, 1)),
        lambda: x * g.Tanh(g.Softplus(y)),
        lambda: x * g.Tanh(g.Log(g.Exp(y) + 1)),
        lambda: x * g.HardSigmoid(y, alpha=g.near(1 / 6), beta=g.near(0.5)),
        lambda: _over(g, x * g.Clip(y + _number(g, x, 3), g.near(0), g.near(6)), 6),
        lambda: _over(g, g.Clip(x + _number(g, x, 3), 0, g.near(6)), 6),
        lambda: g.Clip(_over(g, x, 6) + _number(g, x, 0.5), 0, 1),
        lambda: g.Min(g.Max(x, _number(g, x, 0)), _number(g, x, 6)),
        lambda: g.Relu(g.Min(x, _number(g, x, 6))),
        lambda: x + y * g.Sigmoid(g.partner(x)),
    )()


@step(3)
def scales_and_shifts(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    axis = g.pick(-1, 1 % max(x.rank, 1), None)
    for _ in range(g.pick(1, 2, 2, 3, 4)):
        operand = g.along(x, axis) if axis is not None and x.rank and g.chance(0.7) else None
        operand = operand or _number(g, x, g.pick(0.5, 2, 3, 0.1, -1.5))
        x = g.pick(x.__mul__, x.__mul__, x.__add__, x.__sub__, x.__rsub__, lambda c, x=x: x / (g.Abs(c) + 0.5))(operand)
    return x


def _mean(g: Grower, x: Tensor, axes: list[int]) -> Tensor:
    axes = axes if g.chance(0.95) else g.axes(x)
    if g.chance(0.8):
        return g.reduce("Mean", x, axes)
    count = fixed(product(x.shape[axis] for axis in axes))
    need(count)
    return _over(g, g.reduce("Sum", x, axes), count)


def _square(g: Grower, x: Tensor) -> Tensor:
    return g.Pow(x, 2) if g.chance(0.5) else x * x


def _inverse_root(g: Grower, x: Tensor) -> Tensor:
    return g.pick(lambda: g.Reciprocal(g.Sqrt(x)), lambda: g.Pow(x, -0.5), lambda: 1 / g.Sqrt(x))()


@step(3)
def spelled_norm(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    axes, is_centred = g.axes(x), g.chance(0.6)
    need(g.is_wild or all(least(x.shape[axis]) for axis in axes))
    mean = _mean(g, x, axes) if is_centred else None
    centred = x - mean if mean else x
    if mean and g.chance(0.25):
        variance = g.Relu(_mean(g, _square(g, x), axes) - _square(g, mean))
    else:
        variance = _mean(g, _square(g, _same(g, centred)), axes)
    variance = variance + g.pick(1e-5, 1e-3, 0.5)
    if mean and g.chance(0.2):
        scale = _inverse_root(g, variance) * g.along(x, -1)
        return x * scale + (g.along(x, -1) - mean * scale)
    y = centred / g.Sqrt(variance) if g.chance(0.5) else centred * _inverse_root(g, variance)
    return y * g.along(x, axes[0]) + g.partner(x) if g.chance(0.5) else y


@step()
def spelled_softmax(g: Grower, x: Tensor) -> Tensor:
    x = g.floating(x)
    axes = g.axes(x)
    shifted = x - g.reduce("Max", x, axes)
    powers = g.Exp(shifted)
    total = g.reduce("Sum", powers, axes if g.chance(0.9) else g.axes(x))
    return powers / total if g.chance(0.6) else shifted - g.Log(total)
