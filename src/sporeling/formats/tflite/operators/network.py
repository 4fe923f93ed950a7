"""Convolutions, products, pooling, normalisation and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.composites.reductions import nearby_squares
from sporeling.formats.composites.sampling import tensorflow_resize
from sporeling.formats.tflite.custom_options import packed_options
from sporeling.formats.tflite.file import Operator, pick
from sporeling.formats.tflite.operators.common import activate, window
from sporeling.formats.tflite.table import Byte, operator
from sporeling.graph import Check, Shape, Value, dims
from sporeling.graph.types import is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.elementwise import Dequantize
from sporeling.ops.reduction import Softmax
from sporeling.ops.shapes import expect_rank, normal_axis
from sporeling.ops.windows import Conv, ConvTranspose, Pool


def _averaged(b: GraphBuilder, x: Value, average: Callable[[Value], Value]) -> Value:
    """Plain integers, such as the bytes of an image, round away from zero."""
    if is_float(x.dtype):
        return average(x)
    return b.cast(b.map("round_away", average(b.cast(x, np.float32))), x.dtype)


def _biased(b: GraphBuilder, op: Operator, y: Value, bias: Value | None, factors: Sequence[int] = (0, 1)) -> Value:
    """An integer bias counts in units of the product of the scales of the inputs `factors`, whatever it declares."""
    if bias is None or bias.size == 0:
        return y
    b.require(Check(bias.size, "==", y.shape[-1], "the size of the bias"))
    bias = b.reshape(bias, y.shape[-1:])
    if not is_float(bias.dtype) and is_float(y.dtype):
        scales = [t.quantization.scale.ravel() for i in factors if (t := op.inputs[i]) and t.quantization]
        unit = b.constant(math.prod(scales), np.float32)
        bias = b.elementwise(Dequantize(), bias, unit, b.constant(0, bias.dtype))
    return b.map("add", y, b.cast(bias, y.dtype))


def _convolve(
    b: GraphBuilder, x: Value, weights: Value, padding: int, strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    for value, subject in ((x, "the input"), (weights, "the weights")):
        expect_rank(value.tensor, len(strides) + 2, subject)
    channels, per_group = x.shape[-1], weights.shape[-1]
    groups = dims.floor_div(channels, per_group) if isinstance(channels, int) else 1
    if not isinstance(groups, int):
        raise UnsupportedError("the shape of its weights is not fixed")
    windows = tuple(map(partial(window, padding), x.shape[1:-1], weights.shape[1:-1], strides, dilations))
    return b.apply(Conv(windows, max(groups, 1)), x, b.cast(weights, x.dtype))


@operator("CONV_2D", weighted=True)
def conv_2d(
    b: GraphBuilder, op: Operator, x: Value, weights: Value, bias: Value | None = None, *,
    padding: Byte, stride_w: int, stride_h: int, activation: Byte, dilation_w: int = 1, dilation_h: int = 1,
) -> Value:  # fmt: skip
    y = _convolve(b, x, weights, padding, (stride_h, stride_w), (dilation_h, dilation_w))
    return activate(b, _biased(b, op, y, bias), activation)


@operator("DEPTHWISE_CONV_2D", weighted=True)
def depthwise_conv_2d(
    b: GraphBuilder, op: Operator, x: Value, weights: Value, bias: Value | None = None, *,
    padding: Byte, stride_w: int, stride_h: int, multiplier: int, activation: Byte,
    dilation_w: int = 1, dilation_h: int = 1,
) -> Value:  # fmt: skip
    if x.rank and not isinstance(x.shape[-1], int) and multiplier > 0:  # otherwise the shapes know better
        x = b.reshape(x, (*x.shape[:-1], weights.shape[-1] // multiplier))
    y = _convolve(b, x, b.transpose(weights, (3, 1, 2, 0)), padding, (stride_h, stride_w), (dilation_h, dilation_w))
    return activate(b, _biased(b, op, y, bias), activation)


@operator("CONV_3D")
def conv_3d(
    b: GraphBuilder, op: Operator, x: Value, weights: Value, bias: Value | None = None, *,
    padding: Byte, stride_d: int, stride_w: int, stride_h: int, activation: Byte,
    dilation_d: int = 1, dilation_w: int = 1, dilation_h: int = 1,
) -> Value:  # fmt: skip
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d, dilation_h, dilation_w)
    y = _convolve(b, x, b.move_axis(weights, -1, 0), padding, strides, dilations)
    return activate(b, _biased(b, op, y, bias), activation)


def _convolve_back(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    shape: Shape,
    padding: int,
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """The transpose of the convolution that takes an input of `shape`."""
    for value, subject in ((x, "the input"), (weights, "the weights")):
        expect_rank(value.tensor, len(strides) + 2, subject)
    if len(shape) != x.rank:
        raise ModelError(f"the output shape has {len(shape)} dimensions, expected {x.rank}")
    forward = map(partial(window, padding), shape[1:-1], weights.shape[1:-1], strides, dilations)
    windows = tuple(
        replace(slide, after=slide.covered(given) - slide.before - wanted)
        for slide, given, wanted in zip(forward, x.shape[1:-1], shape[1:-1])
    )
    return b.apply(ConvTranspose(windows), x, b.cast(weights, x.dtype))


@operator("TRANSPOSE_CONV", weighted=True)
def transpose_conv(
    b: GraphBuilder, op: Operator, shape: Value, weights: Value, x: Value, bias: Value | None = None, *,
    padding: Byte, stride_w: int, stride_h: int, activation: Byte,
) -> Value:  # fmt: skip
    y = _convolve_back(b, x, weights, b.dims(shape), padding, (stride_h, stride_w), (1, 1))
    return activate(b, _biased(b, op, y, bias, factors=(1, 2)), activation)


@operator("CONV_3D_TRANSPOSE")
def conv_3d_transpose(
    b: GraphBuilder, op: Operator, shape: Value, weights: Value, x: Value, bias: Value | None = None, *,
    padding: Byte, stride_d: int, stride_w: int, stride_h: int, activation: Byte,
    dilation_d: int = 1, dilation_w: int = 1, dilation_h: int = 1,
) -> Value:  # fmt: skip
    strides, dilations = (stride_d, stride_h, stride_w), (dilation_d, dilation_h, dilation_w)
    y = _convolve_back(b, x, b.move_axis(weights, 3, 0), b.dims(shape), padding, strides, dilations)
    return activate(b, _biased(b, op, y, bias, factors=(1, 2)), activation)


@operator("Convolution2DTransposeBias")
def mediapipe_transpose_conv(b: GraphBuilder, op: Operator, x: Value, weights: Value, bias: Value) -> Value:
    """Only the declared shapes give the size of the output, which grows by a stride for each further pixel."""
    padding, stride_w, stride_h = packed_options(op, 3)
    source, target = op.inputs[0], pick(op.outputs, 0, "output")
    assert source is not None
    steps = zip(x.shape, source.shape, target.shape, (1, stride_h, stride_w, 0), strict=True)
    shape = tuple((given - declared) * stride + result for given, declared, result, stride in steps)
    return _biased(b, op, _convolve_back(b, x, weights, shape, padding, (stride_h, stride_w), (1, 1)), bias)


@operator("FULLY_CONNECTED", weighted=True)
def fully_connected(
    b: GraphBuilder, op: Operator, x: Value, weights: Value, bias: Value | None = None, *,
    activation: Byte, shuffled: Byte, keep_dims: bool,
) -> Value:  # fmt: skip
    if shuffled:
        raise UnsupportedError("its weights are shuffled")
    expect_rank(weights.tensor, 2, "the weights")
    rows = x if keep_dims else b.reshape(x, (-1, weights.shape[1]))
    y = b.matmul(rows, b.transpose(b.cast(weights, x.dtype), (1, 0)))
    return activate(b, _biased(b, op, y, bias), activation)


@operator("BATCH_MATMUL")
def batch_matmul(b: GraphBuilder, op: Operator, x: Value, y: Value, *, adjoint_x: bool, adjoint_y: bool) -> Value:
    x, y = (b.move_axis(z, -1, -2) if adjoint else z for z, adjoint in ((x, adjoint_x), (y, adjoint_y)))
    product = b.matmul(*(b.cast(z, x.dtype if is_float(x.dtype) else op.dtype) for z in (x, y)))
    result, scales = op.outputs[0], [t.quantization.scale for t in op.inputs if t and t.quantization]
    if result.dtype == np.int32 and result.quantization is None and scales:  # the accumulator as it is
        return b.cast(b.map("rint", b.map("div", product, b.constant(math.prod(scales)))), np.int32)
    return product


@operator("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool_2d(
    b: GraphBuilder, op: Operator, x: Value, *,
    padding: Byte, stride_w: int, stride_h: int, width: int, height: int, activation: Byte,
) -> Value:  # fmt: skip
    windows = tuple(map(partial(window, padding), x.shape[1:], (height, width), (stride_h, stride_w)))
    expect_rank(x.tensor, 4, "the input")
    if op.kind == "MAX_POOL_2D":
        return activate(b, b.apply(Pool("max", windows), x), activation)
    if op.kind == "AVERAGE_POOL_2D":
        return activate(b, _averaged(b, x, partial(b.apply, Pool("mean", windows))), activation)
    return activate(b, b.map("sqrt", b.apply(Pool("mean", windows), b.map("mul", x, x))), activation)


@operator("SOFTMAX")
def softmax(b: GraphBuilder, op: Operator, x: Value, *, beta: float) -> Value:
    return b.apply(Softmax(normal_axis(-1, x.rank)), x if beta == 1 else b.map("mul", x, beta))


@operator("LOG_SOFTMAX")
def log_softmax(b: GraphBuilder, op: Operator, x: Value) -> Value:
    return b.apply(Softmax(normal_axis(-1, x.rank), log=True), x)


@operator("L2_NORMALIZATION")
def l2_normalization(b: GraphBuilder, op: Operator, x: Value, *, activation: Byte) -> Value:
    length = b.map("sqrt", b.reduce("sum", b.map("mul", x, x), [-1]))
    return activate(b, b.map("div", x, b.map("max", length, 1e-6)), activation)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    b: GraphBuilder, op: Operator, x: Value, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    sums = nearby_squares(b, x, radius, radius)
    return b.map("mul", x, b.map("pow", b.map("add", b.map("mul", sums, alpha), bias), -beta))


def _resize(b: GraphBuilder, x: Value, size: Value, mode: Literal["nearest", "linear"], **grid: bool) -> Value:
    expect_rank(x.tensor, 4, "the input")
    b.require(Check(size.size, "==", 2, "the length of the new size"))
    return b.apply(tensorflow_resize(mode, b.dims(size), **grid), x)


@operator("RESIZE_BILINEAR")
def resize_bilinear(
    b: GraphBuilder, op: Operator, x: Value, size: Value, *,
    unused_height: int, unused_width: int, align_corners: bool, half_pixel: bool,
) -> Value:  # fmt: skip
    return _averaged(b, x, lambda x: _resize(b, x, size, "linear", align_corners=align_corners, half_pixel=half_pixel))


@operator("RESIZE_NEAREST_NEIGHBOR", raw=True)
def resize_nearest(
    b: GraphBuilder, op: Operator, x: Value, size: Value, *, align_corners: bool, half_pixel: bool
) -> Value:
    if align_corners and half_pixel:
        raise UnsupportedError("it asks for both aligned corners and half-pixel centres")
    return _resize(b, x, size, "nearest", align_corners=align_corners, half_pixel=half_pixel)
