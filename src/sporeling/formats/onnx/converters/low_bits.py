"""ONNX Runtime's operators on weights of a few bits, packed into bytes."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np

from sporeling.formats.composites.basics import plus
from sporeling.formats.onnx.converters.common import refuse
from sporeling.formats.onnx.converters.quantization import UINT8, dequantize
from sporeling.formats.onnx.registry import choose, converter, one_of
from sporeling.graph import Check, Dim, Value, dims
from sporeling.graph.types import is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.shapes import normal_axis


def _unpacked(b: GraphBuilder, packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` codes along the last axis of bytes, low bits first."""
    shifts = b.constant(np.arange(0, 8, one_of("bits", bits, 2, 4, 8)), UINT8)
    codes = b.map("and", b.map("shift_right", b.unsqueeze(packed, [-1]), shifts), 2**bits - 1)
    return b.narrow(b.reshape(codes, [*packed.shape[:-1], packed.shape[-1] * 8 // bits]), -1, 0, count)


@converter("com.microsoft.MatMulNBits", ignored=["accuracy_level"])
def matmul_n_bits(
    b: GraphBuilder,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    refuse(weight_prepacked=weight_prepacked)
    b.require(Check(block_size, ">=", 1, "the block size"))
    codes, scales = (
        _unpacked(b, b.reshape(packed, [N, -1]), bits, K),
        b.reshape(scales, [N, dims.ceil_div(K, block_size)]),
    )
    zeros = b.reshape(zeros, [N, -1]) if zeros else b.constant(2 ** (bits - 1), UINT8)
    if is_float(zeros.dtype):
        codes = b.cast(codes, zeros.dtype)
    elif zeros.rank:
        zeros = _unpacked(b, zeros, bits, scales.shape[1])
    if groups:  # each input names its own block
        scales, zeros = (b.gather(v, b.narrow(groups, 0, 0, K), 1) if v.rank else v for v in (scales, zeros))
    weights = dequantize(b, codes, scales, zeros, block_size=0 if groups else block_size)
    return plus(b, b.matmul(x, b.transpose(weights, [1, 0])), bias)


@converter("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    b: GraphBuilder,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    gathered, blocked = normal_axis(gather_axis, table.rank), normal_axis(quantize_axis, table.rank)
    if gathered == blocked:
        refuse(packed_rows=table.dtype == UINT8)
        return b.gather(dequantize(b, table, scales, zeros, axis=blocked, block_size=block_size), indices, gathered)
    if table.dtype.name in ("int4", "uint4") and table.data is not None:  # kernels look up nothing smaller than a byte
        table, zeros = b.constant(table.data, np.int8), zeros and b.cast(zeros, np.int8)
    codes, scales = b.gather(table, indices, gathered), b.gather(scales, indices, gathered)
    zeros = zeros and b.gather(zeros, indices, gathered)
    if table.dtype == UINT8:
        codes = _unpacked(b, codes, bits, codes.shape[-1] * 8 // bits)
        zeros = _unpacked(b, zeros, bits, scales.shape[-1]) if zeros else b.constant(2 ** (bits - 1), UINT8)
    axis = blocked if blocked < gathered else blocked - table.rank
    return dequantize(b, codes, scales, zeros, axis=axis, block_size=block_size)


def _four_bit_floats() -> list[float]:
    sizes = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
    return sizes + [-size for size in sizes]


def _normal_quantiles() -> list[float]:
    """NF4: evenly spaced quantiles of the normal distribution, seven below zero and eight above, the last being 1."""
    quantile, top = NormalDist().inv_cdf, 0.9677083
    below, above = ([quantile(p) / quantile(top) for p in np.linspace(0.5, top, count)] for count in (8, 9))
    return [-level for level in below[:0:-1]] + above


@converter("com.microsoft.MatMulBnb4", ignored=["training_mode"])
def matmul_bnb4(
    b: GraphBuilder,
    x: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
) -> Value:
    levels = np.array(choose("quant_type", quant_type, {0: _four_bit_floats, 1: _normal_quantiles})(), x.dtype)
    pairs = np.stack([levels.repeat(16), np.tile(levels, 16)], 1)  # what each byte holds, high bits first
    values = b.narrow(b.reshape(b.gather(b.constant(pairs), b.cast(packed, np.int32)), [-1]), 0, 0, N * K)
    weights = b.reshape(dequantize(b, values, scales, axis=0, block_size=block_size), [N, K])
    return b.matmul(x, b.transpose(weights, [1, 0]) if transB else weights)
