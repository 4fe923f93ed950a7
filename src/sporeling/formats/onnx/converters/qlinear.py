"""ONNX Runtime's quantised operators, as float operators between Dequantize and Quantize."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import plus
from sporeling.formats.onnx.converters import elementwise, fused, products, recurrent, windows
from sporeling.formats.onnx.converters.common import shape_of
from sporeling.formats.onnx.converters.quantization import dynamic_quantize, in_layout, real, requantized
from sporeling.formats.onnx.registry import CONVERTERS, converter
from sporeling.graph import Value
from sporeling.graph.types import FLOAT32
from sporeling.ops.builder import GraphBuilder


def _register_unary(name: str, compute: Callable[..., Value]) -> None:
    @converter(f"com.microsoft.QLinear{name}", shared=compute)
    def convert(
        b: GraphBuilder,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        result = in_layout(b, lambda x: compute(b, x, **attributes), real(b, x, x_scale, x_zero), channels_last)
        return requantized(b, result, scale, zero, x.dtype)


def _register_binary(name: str) -> None:
    @converter(f"com.microsoft.QLinear{name}")
    def convert(
        b: GraphBuilder,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y: Value,
        y_scale: Value,
        y_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
    ) -> Value:
        result = b.map(name.lower(), real(b, x, x_scale, x_zero), real(b, y, y_scale, y_zero))
        return requantized(b, result, scale, zero, x.dtype)


_register_unary("AveragePool", windows.average_pool)
_register_unary("GlobalAveragePool", windows.global_average_pool)
_register_unary("LeakyRelu", elementwise.leaky_relu)
_register_unary("Sigmoid", lambda b, x: b.map("sigmoid", x))
_register_binary("Add")
_register_binary("Mul")


@converter("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    b: GraphBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    axis: int = -1,
    opset: int,
) -> Value:
    (result,) = CONVERTERS["Softmax"](b, [real(b, x, x_scale, x_zero)], {"axis": axis}, opset=opset)
    return requantized(b, result, scale, zero, x.dtype)


def _triples(b: GraphBuilder, flat: tuple[Value, ...]) -> list[Value]:
    if len(flat) % 3:
        raise ModelError(f"expected a scale and a zero point with each tensor, got {len(flat)} inputs")
    return [real(b, x, scale, zero) for x, scale, zero in zip(flat[::3], flat[1::3], flat[2::3])]


@converter("com.microsoft.QLinearConcat")
def quantized_concat(b: GraphBuilder, scale: Value, zero: Value, *parts: Value, axis: int) -> Value:
    return requantized(b, b.concat(_triples(b, parts), axis), scale, zero, zero.dtype)


@converter("com.microsoft.QLinearWhere")
def quantized_where(b: GraphBuilder, condition: Value, *rest: Value) -> Value:
    scale, zero = rest[6:]
    return requantized(b, b.where(condition, *_triples(b, rest[:6])), scale, zero, zero.dtype)


@converter("com.microsoft.QGemm")
def quantized_gemm(
    b: GraphBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    bias = c and b.map("mul", b.cast(c, FLOAT32), b.map("mul", x_scale, y_scale))
    left, right = real(b, x, x_scale, x_zero), real(b, y, y_scale, y_zero, 0 if transB else 1)
    result = products.gemm(b, left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return requantized(b, result, scale, zero, x.dtype) if scale else result


@converter("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: GraphBuilder,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    product = b.matmul(real(b, x, x_scale, x_zero, -1), real(b, y, y_scale, y_zero, -1))
    return b.cast(plus(b, product, bias), x_scale.dtype)


@converter("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: GraphBuilder, x: Value, y: Value, y_scale: Value, y_zero: Value | None = None, bias: Value | None = None
) -> Value:
    levels, scale, zero = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, levels, y, scale, y_scale, zero, y_zero, bias)


@converter("com.microsoft.DynamicQuantizeLSTM", shared=recurrent.layer)
def dynamic_quantize_lstm(
    b: GraphBuilder, x: Value, w: Value, r: Value, *rest: Value | None, **options: Any
) -> list[Value]:
    """The state stays in floats from step to step, which is more exact than quantising it anew."""

    def weights(levels: Value, scale: Value | None, zero: Value | None) -> Value:
        if not scale or not zero:
            raise ModelError("the weights need a scale and a zero point")
        scale, zero = (b.reshape(v, [shape_of(levels, 3, "the weights")[0], 1, -1]) for v in (scale, zero))
        return b.transpose(real(b, levels, scale, zero), [0, 2, 1])

    given = [*rest, *[None] * (9 - len(rest))]
    levels, scale, zero = dynamic_quantize(b, x)
    inputs = [real(b, levels, scale, zero), weights(w, *given[5:7]), weights(r, *given[7:9]), *given[:5]]
    return recurrent.layer(b, "lstm", inputs, **options)


@converter("com.microsoft.QAttention", shared=fused.attention)
def quantized_attention(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> list[Value]:
    inputs = real(b, x, x_scale, x_zero), real(b, weights, weights_scale, weights_zero)
    return fused.attention(b, *inputs, bias, mask, past, **options)


@converter("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    b: GraphBuilder, words: Value, segments: Value | None, *rest: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    parts = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    tables = [table and scale and real(b, table, scale, zero) for table, scale, zero in parts]
    inputs: list[Any] = [words, segments, *tables, rest[5]]
    return fused.embed_layer_norm(b, *inputs, epsilon=epsilon)
