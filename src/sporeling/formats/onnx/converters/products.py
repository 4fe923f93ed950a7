"""Matrix products."""

from __future__ import annotations

from sporeling.formats.composites.basics import scaled
from sporeling.formats.onnx.converters.common import fitting, shape_of
from sporeling.formats.onnx.registry import converter
from sporeling.graph import Value
from sporeling.graph.types import FLOAT64, is_float
from sporeling.ops.builder import GraphBuilder


@converter("MatMul")
def matmul(b: GraphBuilder, x: Value, y: Value) -> Value:
    return b.matmul(x, y)


@converter("Gemm", ignored=["broadcast"])
def gemm(
    b: GraphBuilder,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    shape_of(y, 2, "B")
    whole = is_float(x.dtype) or (alpha % 1 == 0 and beta % 1 == 0)
    dtype = x.dtype if whole else FLOAT64
    product = b.matmul(b.move_axis(x, -1, -2) if transA and x.rank > 1 else x, b.transpose(y, [1, 0]) if transB else y)
    result = scaled(b, b.cast(product, dtype), alpha)
    if c and beta != 0:
        result = b.map("add", result, scaled(b, b.cast(fitting(b, c, product.shape), dtype), beta))
    return b.cast(result, x.dtype)
