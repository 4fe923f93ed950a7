"""Quantised activations, and weights in few bits."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from ml_dtypes import bfloat16, int4, uint4

from fuzz.models.grower import Grower, step
from fuzz.models.shapes import fixed, need
from fuzz.models.sketch import Tensor, code
from fuzz.models.steps.movement import concat, cut, pad, transpose
from fuzz.models.steps.windows import filters, image, padded, pool, resize, window

Scaling = tuple[np.ndarray, np.ndarray]

_LARGE_WEIGHTS = 1 << 16  # elements; smaller ones are widened when the model is loaded


def _scaling(g: Grower, dtype: Any, shape: tuple[int, ...] = (), size: float = 0.03) -> Scaling:
    """A scale and a zero point."""
    middle = {"uint8": 128, "uint4": 8, "uint16": 300}.get(np.dtype(dtype).name, 0)
    zero = middle + g.numbers.integers(-4, 5, shape) * g.pick(0, 1)
    scale = (
        g.numbers.uniform(0.5, 1.5, shape) * size if g.chance(0.8) else np.full(shape, 2.0 ** round(math.log2(size)))
    )
    if g.chance(0.15):
        zero = np.full(shape, g.pick(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max, 0))
    return np.asarray(scale, np.float32), np.asarray(zero).astype(dtype)


def _levels(g: Grower, x: Tensor) -> tuple[Tensor, Scaling]:
    scaling = _scaling(g, g.pick(np.uint8, np.int8))
    return g.QuantizeLinear(g.cast(g.floating(x), np.float32), *scaling), scaling


def _weights(g: Grower, shape: list[int], axis: int, depth: int) -> tuple[np.ndarray, Scaling]:
    need(math.prod(shape) <= max(2 * g.largest, 2 * _LARGE_WEIGHTS))
    dtype, spread = g.pick(np.int8, np.int8, np.uint8), g.pick(4, 15, 40, 100)  # small ones share sums of 16 bits
    levels = g.numbers.normal(0, spread, shape) * (g.numbers.random(shape) < g.pick(1, 1, 0.2))
    levels = np.where(g.numbers.random(shape) < g.pick(0, 0.02), g.numbers.choice([-128, 127], shape), levels)
    levels = levels.clip(-128, 127).round() + 128 * (dtype == np.uint8)
    return levels.astype(dtype), _scaling(g, dtype, g.pick((), (shape[axis],)), 0.02 / max(depth, 1) ** 0.5)


def _dequantised(g: Grower, stored: np.ndarray, scaling: Scaling, **attributes: int) -> Tensor:
    """Weights, which may be larger than any other tensor."""
    need(g.opset >= 21 or "block_size" not in attributes)
    name = g.untyped("DequantizeLinear", [stored, *scaling], **attributes).output[0]
    return Tensor(g, name, np.dtype(np.float32), stored.shape)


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
    is_convolution, has_bias, has_relu, is_requantised = map(g.chance, (0.5, 0.6, 0.4, 0.6))
    levels, scaling = _levels(g, image(g, x) if is_convolution else x)
    x, results = g.DequantizeLinear(levels, *scaling), []
    if g.chance(0.3):
        x = g.insist(g.pick(padded, pool, resize) if is_convolution else g.pick(concat, cut, pad, transpose), x)
    for _ in range(g.pick(1, 1, 2, 3)):  # siblings, which are merged as far as they are alike
        shape, axis, depth, attributes = _layer(g, x, is_convolution)
        stored, (scale, zero) = _weights(g, shape, axis, depth)
        y = g.node(
            "Conv" if is_convolution else "MatMul", x, g.DequantizeLinear(stored, scale, zero, axis=axis), **attributes
        )
        if has_bias != g.chance(0.1):
            bias = g.DequantizeLinear(g.values(np.int32, [shape[axis]], may_be_wild=False), scale * scaling[0], axis=0)
            y = y + g.reshape(bias, [shape[axis], *[1] * (len(shape) - 2)])
        y = g.pick(g.Relu(y), g.Clip(y, 0, 6)) if has_relu != g.chance(0.1) else y
        if is_requantised:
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


@step(3)
def compact_weights(g: Grower, x: Tensor) -> Tensor | list[Tensor]:
    need(x.rank and x.dtype == np.float32)
    if g.chance(0.7):
        x = g.input(x.dtype, [*g.shape(g.pick(0, 1, 1, 2))[:2], g.pick(64, 100, 128, 255, 257, 512)])
    need(fixed(x.shape[-1]))
    if g.chance(0.15):
        return [g.insist(_times_compact_weights, x) for _ in range(2)]
    return _times_compact_weights(g, x)


def _times_compact_weights(g: Grower, x: Tensor) -> Tensor:
    depth = fixed(x.shape[-1])
    width = g.size() + (_LARGE_WEIGHTS // 2 // depth if depth >= 32 else 0)
    if g.chance(0.25):
        halves = (g.numbers.standard_normal([depth, width]) / depth**0.5).astype(g.pick(np.float16, bfloat16))
        return x @ Tensor(g, g.untyped("Cast", [halves], to=code(x.dtype)).output[0], x.dtype, halves.shape)
    if g.chance(0.3):
        bits, block = g.pick(4, 4, 8), g.pick(16, 32, 128)
        blocks = -(-depth // block)
        packed = g.numbers.integers(0, 256, [width, blocks, block * bits // 8], np.uint8)
        zeros = g.numbers.integers(0, 256, [width, -(-blocks * bits // 8)], np.uint8) if g.chance(0.5) else None
        scales, sizes = _scaling(g, np.uint8, (width, blocks), 2.0**-bits)[0], {"K": depth, "N": width}
        shape = x.with_dim(-1, width)
        return g.microsoft("MatMulNBits", x, packed, scales, zeros, bits=bits, block_size=block, shape=shape, **sizes)
    if g.chance(0.3):  # spelled out, and stored the other way round
        stored, (scale, zero) = _weights(g, [width, depth], 0, depth)
        name = g.untyped("Cast", [stored], to=code(x.dtype)).output[0]
        for operator, operand in (("Sub", zero), ("Mul", scale)):
            name = g.untyped(operator, [name, operand.astype(x.dtype).reshape(-1, 1)]).output[0]
        return x @ Tensor(g, g.untyped("Transpose", [name]).output[0], x.dtype, (depth, width))
    if g.chance(0.5):
        stored, scaling = _weights(g, [depth, width], axis := g.pick(0, 1, 1), depth)
        return x @ _dequantised(g, stored, scaling, axis=axis)
    dtype, block = g.pick(int4, uint4, np.int8), g.pick(2, 16, 32)
    levels = (g.numbers.integers(-8, 8, [depth, width]) + 8 * (dtype == uint4)).astype(dtype)
    return x @ _dequantised(g, levels, _scaling(g, dtype, (-(-depth // block), width)), axis=0, block_size=block)


@step(0.5)
def compact_table(g: Grower, x: Tensor) -> Tensor:
    width = g.pick(8, 17, 64)
    rows, axis = _LARGE_WEIGHTS // width + 1, g.pick(0, 1)
    stored, scaling = _weights(g, [rows, width], axis, 1)
    return g.Gather(_dequantised(g, stored, scaling, axis=axis), g.indices(rows, x.shape[:-1]))


@step()
def operator_on_levels(g: Grower, x: Tensor) -> Tensor:
    levels, scaling = _levels(g, x)
    other, after = _scaling(g, levels.dtype), _scaling(g, levels.dtype)
    operator = g.pick("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu")
    second = [g.partner(levels), *other] if operator in ("QLinearAdd", "QLinearMul") else []
    return g.DequantizeLinear(g.microsoft(operator, levels, *scaling, *second, *after), *after)


@step()
def spelled_dequantisation(g: Grower, x: Tensor) -> Tensor:
    """With a scale and a zero point for each row, as dynamic quantisers write it."""
    levels, _ = _levels(g, x)
    shape, axis, depth, _ = _layer(g, x, False)
    stored, scaling = _weights(g, shape, axis, depth)
    zero, scale = (g.weights(np.float32, g.thinned(x.with_dim(-1, 1))) for _ in range(2))
    zero = g.Round(zero * 40) if g.chance(0.7) else zero
    return (g.cast(levels, np.float32) - zero) * scale @ g.DequantizeLinear(stored, *scaling, axis=axis)
