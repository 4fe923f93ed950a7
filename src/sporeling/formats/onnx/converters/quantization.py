"""The standard's quantisation operators. Products of quantised tensors are Dequantize, a float product, Quantize."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sporeling.formats.composites.basics import along, channels_first, channels_last, widened
from sporeling.formats.onnx.converters.casts import converted
from sporeling.formats.onnx.converters.common import fitting, scalar, zeros
from sporeling.formats.onnx.converters.windows import conv, windows_of
from sporeling.formats.onnx.registry import Ints, converter
from sporeling.formats.onnx.types import element_type
from sporeling.graph import Check, DType, Value, dims
from sporeling.graph.types import FLOAT32, INT32, is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.elementwise import Dequantize, Quantize
from sporeling.ops.shapes import normal_axis

UINT8 = np.dtype(np.uint8)


def spread(b: GraphBuilder, parameter: Value, x: Value, axis: int) -> Value:
    """A scale or zero point for the whole of `x`, or for each position along `axis`, shaped to broadcast."""
    if parameter.size == 1:
        return scalar(b, parameter)
    return fitting(b, along(b, parameter, axis, x.rank) if parameter.rank == 1 else parameter, x.shape)


def _with_parameters(
    b: GraphBuilder, compute: Callable[..., Value], x: Value, parameters: Sequence[Value], axis: int, block: int
) -> Value:
    if not block:
        return compute(x, *(spread(b, parameter, x, axis) for parameter in parameters))
    b.require(Check(block, ">=", 1, "the block size"))
    axis = normal_axis(axis, x.rank)
    length, count = x.shape[axis], dims.ceil_div(x.shape[axis], block)
    padded = b.pad(x, [0] * x.rank, [count * block - length if i == axis else 0 for i in range(x.rank)])
    blocks = b.reshape(padded, [*x.shape[:axis], count, block, *x.shape[axis + 1 :]])
    shaped = [scalar(b, p) if p.size == 1 else fitting(b, b.unsqueeze(p, [axis + 1]), blocks.shape) for p in parameters]
    return b.narrow(b.reshape(compute(blocks, *shaped), padded.shape), axis, 0, length)


@converter("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    b: GraphBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = zero or zeros(b, element_type(output_dtype) if output_dtype else UINT8)
    division = element_type(precision) if precision else scale.dtype
    division = division if is_float(division) and division.itemsize > 1 else FLOAT32

    def compute(x: Value, scale: Value, zero: Value) -> Value:
        if is_float(zero.dtype):
            level = widened(b, b.map("div", x, scale))
            is_zero = zero.data is not None and not zero.data.real.astype(FLOAT32).any()
            level = level if is_zero else b.map("add", level, b.cast(zero, level.dtype))
            return converted(b, level, zero.dtype, saturate=saturate)
        if division.itemsize < 4:
            x, scale = widened(b, b.map("div", x, scale)), b.constant(1, FLOAT32)
        return b.elementwise(Quantize(), x, scale, zero)

    return _with_parameters(b, compute, b.cast(x, division), [b.cast(scale, division), zero], axis, block_size)


@converter("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    b: GraphBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype if scale.dtype.itemsize > 1 else FLOAT32

    def compute(x: Value, scale: Value, zero: Value) -> Value:
        if is_float(x.dtype):
            level = b.map("sub", b.cast(x, FLOAT32), b.cast(zero, FLOAT32))
            return b.cast(b.map("mul", level, b.cast(scale, FLOAT32)), dtype)
        return b.elementwise(Dequantize(), x, b.cast(scale, dtype), zero)

    return _with_parameters(b, compute, x, [scale, zero or zeros(b, x.dtype)], axis, block_size)


def real(b: GraphBuilder, x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    return dequantize(b, x, b.cast(scale, FLOAT32), zero, axis=axis)


def requantized(b: GraphBuilder, x: Value, scale: Value, zero: Value | None, dtype: DType, axis: int = 1) -> Value:
    return quantize(b, x, b.cast(scale, FLOAT32), zero or zeros(b, dtype), axis=axis)


def centered(b: GraphBuilder, x: Value, zero: Value | None, axis: int) -> Value:
    wide = b.cast(x, INT32)
    return b.map("sub", wide, spread(b, b.cast(zero, INT32), x, axis)) if zero else wide


@converter("DynamicQuantizeLinear")
def dynamic_quantize(b: GraphBuilder, x: Value) -> list[Value]:
    low, high = (b.map(side, b.reduce(side, x, range(x.rank), keepdims=False), 0) for side in ("min", "max"))
    scale = b.where(b.map("equal", high, low), 1, b.map("div", b.map("sub", high, low), 255))
    zero = quantize(b, b.map("neg", low), scale)
    return [quantize(b, x, scale, zero), scale, zero]


@converter("MatMulInteger", "com.microsoft.MatMulInteger16")
def matmul_integer(
    b: GraphBuilder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    return b.matmul(centered(b, x, x_zero, -2), centered(b, y, y_zero, -1))


@converter("ConvInteger", shared=windows_of)
def conv_integer(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Value:
    return conv(b, centered(b, x, x_zero, 1), centered(b, weights, weights_zero, 0), group=group, **window)


@converter("QLinearMatMul")
def quantized_matmul(
    b: GraphBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    product = b.matmul(real(b, x, x_scale, x_zero, -2), real(b, y, y_scale, y_zero, -1))
    return requantized(b, product, scale, zero, zero.dtype, -2)


@converter("QLinearConv", "com.microsoft.QLinearConv", shared=windows_of)
def quantized_conv(
    b: GraphBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    def compute(x: Value) -> Value:
        offset = bias and real(b, bias, b.map("mul", x_scale, weights_scale), None, 0)
        return conv(b, x, real(b, weights, weights_scale, weights_zero, 0), offset, group=group, **window)

    return requantized(b, in_layout(b, compute, real(b, x, x_scale, x_zero), channels_last), scale, zero, zero.dtype)


def in_layout(b: GraphBuilder, compute: Callable[[Value], Value], x: Value, is_channels_last: int) -> Value:
    """`compute` takes and gives channels first."""
    return channels_last(b, compute(channels_first(b, x))) if is_channels_last else compute(x)


@converter("DequantizePacked")
def dequantize_packed(b: GraphBuilder, x: Value, *, format: str, shape: Ints, output_dtype: int = 1) -> Value:
    """Weights in GGUF's block formats, decoded once by the `onnx` library, which holds their codebooks."""
    packed = x.constant()
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    node = helper.make_node("DequantizePacked", ["x"], ["y"], format=format, shape=shape, output_dtype=output_dtype)
    results: Any = ReferenceEvaluator(node).run(None, {"x": packed})
    return b.constant(results[0])
