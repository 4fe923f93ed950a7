"""The operators that ONNX Runtime's optimisers fuse, taken apart again, and those that old exporters wrote."""

from __future__ import annotations

from typing import Any

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import along, plus, scaled
from sporeling.formats.onnx.converters import norms, products, windows
from sporeling.formats.onnx.converters.attention import BIASED, as_bias, attend, cached
from sporeling.formats.onnx.converters.common import refuse, shape_of, zeros
from sporeling.formats.onnx.converters.reductions import sum_of_squares
from sporeling.formats.onnx.converters.rotary import merge_heads, split_heads
from sporeling.formats.onnx.registry import CONVERTERS, Floats, Ints, Wanted, choose, converter
from sporeling.graph import Dim, Value, dims
from sporeling.graph.types import INT32, INT64
from sporeling.ops.builder import GraphBuilder

# The attributes that each activation takes, in the order in which fused operators list them.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign", "Gelu"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activated(b: GraphBuilder, x: Value, activation: str, parameters: dict[str, float]) -> Value:
    if not activation:
        return x
    taken = {name: parameters[name] for name in choose("activation", activation, _ACTIVATIONS) if name in parameters}
    return CONVERTERS[activation](b, [x], taken)[0]


@converter("com.microsoft.FusedConv", shared=windows.conv)
def fused_conv(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **options: Any,
) -> Value:
    parameters = dict(zip(_ACTIVATIONS.get(activation, ()), activation_params))
    return _activated(b, plus(b, windows.conv(b, x, weights, bias, **options), addend), activation, parameters)


@converter("com.microsoft.FusedGemm", shared=products.gemm)
def fused_gemm(
    b: GraphBuilder,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    return _activated(b, products.gemm(b, x, y, c, **options), activation, parameters)


@converter("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    b: GraphBuilder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = b.move_axis(x, 0, -2) if rows_first else x
        return b.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    return scaled(b, b.matmul(arranged(x, transBatchA, transA), arranged(y, transBatchB, transB)), alpha)


def _skip_norm(
    b: GraphBuilder, total: Value, gain: Value, offset: Value | None, epsilon: float, wanted: Wanted, *, center: bool
) -> list[Value | None]:
    moments = norms.statistics(b, total, -1, epsilon, 1, center=center) if any(wanted[1:3]) else [None, None]
    return [norms.normalized(b, total, gain, offset, -1, epsilon, center=center), *moments, total]


@converter("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    b: GraphBuilder,
    x: Value,
    skip: Value,
    gain: Value,
    offset: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    wanted: Wanted,
) -> list[Value | None]:
    return _skip_norm(b, plus(b, x, bias, skip), gain, offset, epsilon, wanted, center=True)


@converter("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    b: GraphBuilder,
    x: Value,
    skip: Value,
    gain: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    wanted: Wanted,
) -> list[Value | None]:
    return _skip_norm(b, plus(b, x, bias, skip), gain, None, epsilon, wanted, center=False)


@converter("com.microsoft.EmbedLayerNormalization", ignored=["mask_index_type"])
def embed_layer_norm(
    b: GraphBuilder,
    words: Value,
    segments: Value | None,
    word_table: Value,
    place_table: Value,
    segment_table: Value | None,
    gain: Value,
    offset: Value,
    mask: Value | None = None,
    places: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    batch, length = shape_of(words, 2, "the input ids")
    by_place = b.gather(place_table, places) if places else b.narrow(place_table, 0, 0, length)
    total = plus(
        b, b.gather(word_table, words), by_place, segment_table and segments and b.gather(segment_table, segments)
    )
    counts = b.reduce("sum", b.cast(mask, INT32), [1], keepdims=False) if mask else zeros(b, INT32, (batch,))
    return [norms.normalized(b, total, gain, offset, -1, epsilon), counts, total]


def _padding_bias(b: GraphBuilder, mask: Value | None, q: Value, total: Dim, penalty: float) -> Value | None:
    """The mask is a count of keys for each entry of the batch, perhaps followed by where they start, or a 0 or 1 for
    each key."""
    if not mask:
        return None
    if mask.rank > 1:
        refuse(a_mask_of_rank_4=mask.rank > 3)
        return as_bias(b, b.unsqueeze(b.map("greater", mask, 0), range(1, 5 - mask.rank)), q.dtype, penalty)
    batch, keys, mask = q.shape[0], b.iota(total), b.cast(mask, INT64)
    # Without starts, zeros take their place.
    has_starts = dims.equal(mask.size, 2 * batch)
    starts = b.pad(b.narrow(mask, 0, batch, has_starts * batch), [0], [(1 - has_starts) * batch])
    ends, starts = along(b, b.narrow(mask, 0, 0, batch), 0, 4), along(b, b.reshape(starts, [batch]), 0, 4)
    return as_bias(b, b.map("and", b.map("less", keys, ends), b.map("greater_equal", keys, starts)), q.dtype, penalty)


def _attend(
    b: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    shown: int | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    biases = [_padding_bias(b, mask, q, k.shape[2], mask_filter_value), bias]
    causal = k.shape[2] - q.shape[2] if unidirectional else None
    y, *scores = attend(b, q, k, v, biases, scale=scale or None, causal=causal, shown=shown)
    return [merge_heads(b, y), *scores]


@converter("com.microsoft.Attention", shared=_attend, ignored=["rotary_embedding_dim"])
def attention(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: Any,
) -> list[Value]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = b.split(plus(b, b.matmul(x, weights), bias), -1, qkv_hidden_sizes or [weights.shape[-1] // 3] * 3)
    q, k, v = (split_heads(b, part, num_heads) for part in projected)
    if past:
        k, v = (cached(b, b.gather(past, b.constant(side)), new) for side, new in enumerate((k, v)))
    present = [b.concat([b.unsqueeze(k, [0]), b.unsqueeze(v, [0])], 0)] if k.shape == v.shape else []
    return [*_attend(b, q, k, v, mask, attention_bias, None, **options), *present]


@converter("com.microsoft.MultiHeadAttention", shared=_attend)
def multi_head_attention(
    b: GraphBuilder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    wanted: Wanted,
    **options: Any,
) -> list[Value]:
    refuse(past_sequence_length=past_length, cache_indirection=beams)
    parts = [part for x in (q, k, v) if x for part in _unpacked(b, x)]
    if len(parts) != 3:
        raise ModelError(f"expected a query, a key and a value, got {len(parts)} tensors")
    if bias:  # keys and values that come by heads have had theirs
        width = parts[0].shape[-1]
        offsets = b.split(bias, 0, [width, width, bias.size - 2 * width])
        parts = [x if x.rank == 4 else plus(b, x, offset) for x, offset in zip(parts, offsets)]
    q, k, v = (split_heads(b, x, num_heads) for x in parts)
    k, v = cached(b, past_key, k), cached(b, past_value, v)
    y, *scores = _attend(b, q, k, v, mask, attention_bias, BIASED if any(wanted[3:]) else None, **options)
    return [y, k, v, *scores]


def _unpacked(b: GraphBuilder, x: Value) -> list[Value]:
    """`[B, S, H, count, D]` holds `count` tensors."""
    if x.rank != 5 or not isinstance(count := x.shape[3], int):
        return [x]
    return [b.reshape(part, [*x.shape[:2], x.shape[2] * x.shape[4]]) for part in b.split(x, 3, [1] * count)]


@converter("com.microsoft.CDist")
def distances(b: GraphBuilder, x: Value, y: Value, *, metric: str = "sqeuclidean") -> Value:
    squares = b.squeeze(sum_of_squares(b, b.map("sub", b.unsqueeze(x, [1]), y), [2]), [2])
    return b.map("sqrt", squares) if choose("metric", metric, {"euclidean": True, "sqeuclidean": False}) else squares


@converter("Affine")
def affine(b: GraphBuilder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return b.map("add", scaled(b, x, alpha), beta)


@converter("Scale")
def scale_by(b: GraphBuilder, x: Value, *, scale: float = 1.0) -> Value:
    return scaled(b, x, scale)


@converter("ImageScaler")
def image_scaler(b: GraphBuilder, x: Value, *, scale: float = 1.0, bias: Floats = (0.0,)) -> Value:
    return plus(b, scaled(b, x, scale), along(b, b.constant(bias, x.dtype), 1, x.rank))


@converter("ScaledTanh")
def scaled_tanh(b: GraphBuilder, x: Value, *, alpha: float, beta: float) -> Value:
    return scaled(b, b.map("tanh", scaled(b, x, beta)), alpha)


@converter("ParametricSoftplus")
def parametric_softplus(b: GraphBuilder, x: Value, *, alpha: float, beta: float) -> Value:
    return scaled(b, b.map("softplus", scaled(b, x, beta)), alpha)


@converter("Crop")
def crop(b: GraphBuilder, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return b.narrow(b.narrow(x, 2, top, height), 3, left, width)
