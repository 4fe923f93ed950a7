"""Quantised activations, and weights in few bits."""

import math
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, int4, uint4

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, need
from fuzz.models.sketch import Tensor
from fuzz.models.steps.windows import filters, image, window

Scaling = tuple[np.ndarray, np.ndarray]


def _scaling(g: Grower, dtype: Any, shape: tuple[int, ...] = (), size: float = 0.03) -> Scaling:
    """A scale and a zero point."""
    middle = {"uint8": 128, "uint4": 8, "uint16": 300}.get(np.dtype(dtype).name, 0)
    zero = middle + g.numbers.integers(-4, 5, shape) * g.pick(0, 1)
    scale = (
        g.numbers.uniform(0.5, 1.5, shape) * size if g.chance(0.8) else np.full(shape, 2.0 ** round(math.log2(size)))
    )
    return np.asarray(scale, np.float32), np.asarray(zero * g.chance(0.9)).astype(dtype)


def _levels(g: Grower, x: Tensor) -> tuple[Tensor, Scaling]:
    scaling = _scaling(g, g.pick(np.uint8, np.int8))
    return g.QuantizeLinear(g.cast(g.floating(x), np.float32), *scaling), scaling


def _weights(g: Grower, shape: list[int], axis: int, depth: int) -> tuple[np.ndarray, Scaling]:
    need(math.prod(shape) <= 2 * g.largest)
    dtype, reach = g.pick(np.int8, np.int8, np.uint8), g.pick(64, 128)
    levels = g.numbers.integers(-reach, reach, shape) + 128 * (dtype == np.uint8)
    return levels.astype(dtype), _scaling(g, dtype, g.pick((), (shape[axis],)), 0.02 / max(depth, 1) ** 0.5)


@step(2)
def round_trip(g: Grower, x: Tensor) -> Tensor:
    x, axis = g.cast(g.floating(x), np.float32), g.axis(x)
    scaling = _scaling(g, g.pick(np.uint8, np.int8, np.int16, np.uint16), g.pick((), (), (fixed(x.shape[axis]),)))
    return g.DequantizeLinear(g.QuantizeLinear(x, *scaling, axis=axis), *scaling, axis=axis)


@step(2)
def between_levels(g: Grower, x: Tensor) -> Tensor:
    """Any step between a dequantisation and a quantisation, often with the same scale."""
    levels, scaling = _levels(g, x)
    y = g.grow(g.DequantizeLinear(levels, *scaling), 1)[-1]
    need(y.dtype == np.float32)
    scaling = scaling if g.chance(0.6) else _scaling(g, g.pick(np.uint8, np.int8))
    return g.DequantizeLinear(g.QuantizeLinear(y, *scaling), *scaling)


def _layer(g: Grower, x: Tensor, is_convolution: bool) -> tuple[list[int], int, int, dict[str, Any]]:
    """The shape of the weights, their axis of outputs, the depth of a sum, and the attributes."""
    if not is_convolution:
        need(x.rank > 1)
        return [fixed(x.shape[-1]), g.size()], 1, fixed(x.shape[-1]), {}
    attributes = window(g, x)
    shape, groups = filters(g, x, attributes["kernel_shape"])
    return shape, 0, math.prod(shape[1:]), {**attributes, "group": groups}


@step(4)
def dequantised_layers(g: Grower, x: Tensor) -> list[Tensor]:
    is_convolution = g.chance(0.5)
    levels, scaling = _levels(g, image(g, x) if is_convolution else x)
    x, results = g.DequantizeLinear(levels, *scaling), []
    for _ in range(g.pick(1, 1, 1, 2)):
        shape, axis, depth, attributes = _layer(g, x, is_convolution)
        stored, (scale, zero) = _weights(g, shape, axis, depth)
        y = g.node(
            "Conv" if is_convolution else "MatMul", x, g.DequantizeLinear(stored, scale, zero, axis=axis), **attributes
        )
        if g.chance(0.6):
            bias = g.DequantizeLinear(g.values(np.int32, [shape[axis]], may_be_wild=False), scale * scaling[0], axis=0)
            y = y + g.reshape(bias, [shape[axis], *[1] * (len(shape) - 2)])
        y = g.Relu(y) if g.chance(0.4) else y
        if g.chance(0.7):
            requantised, after = _levels(g, y)
            y = g.DequantizeLinear(requantised, *after)
        results.append(y)
    return results


@step(2)
def integer_layer(g: Grower, x: Tensor) -> Tensor:
    is_convolution = g.chance(0.5)
    x = image(g, x) if is_convolution else x
    shape, axis, depth, attributes = _layer(g, x, is_convolution)
    stored, (scale, zero) = _weights(g, shape, axis, depth)
    if g.chance(0.5):
        (levels, scaling), after = _levels(g, x), _scaling(g, g.pick(np.uint8, np.int8))
        operator = "QLinearConv" if is_convolution else "QLinearMatMul"
        return g.DequantizeLinear(g.node(operator, levels, *scaling, stored, scale, zero, *after, **attributes), *after)
    need(x.dtype == np.float32 and not (is_convolution and zero.ndim))
    levels, own_scale, own_zero = g.DynamicQuantizeLinear(g.bounded(x), outputs=3)
    sums = g.node("ConvInteger" if is_convolution else "MatMulInteger", levels, stored, own_zero, zero, **attributes)
    return g.cast(sums, np.float32) * (own_scale * scale)


@step(2)
def compact_weights(g: Grower, x: Tensor) -> Tensor:
    need(x.rank and x.dtype == np.float32)
    depth, width = fixed(x.shape[-1]), g.pick(g.size(), 64, 130)
    if g.chance(0.3):
        return x @ g.cast(g.weights(g.pick(np.float16, bfloat16), [depth, width], depth), np.float32)
    if g.chance(0.5):
        stored, scaling = _weights(g, [depth, width], axis := g.pick(0, 1, 1), depth)
        return x @ g.DequantizeLinear(stored, *scaling, axis=axis)
    dtype, block = g.pick(int4, uint4, np.int8), g.pick(2, 16, 32)
    levels = (g.numbers.integers(-8, 8, [depth, width]) + 8 * (dtype == uint4)).astype(dtype)
    return x @ g.DequantizeLinear(levels, *_scaling(g, dtype, (-(-depth // block), width)), axis=0, block_size=block)
