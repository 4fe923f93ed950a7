"""The standard's attention, and grouped-query attention with a cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import along, from_dim, plus, scaled, widened
from sporeling.formats.onnx.converters.common import fitting, one_dim, positions, refuse, shape_of, zeros
from sporeling.formats.onnx.converters.indexing import tensor_scatter
from sporeling.formats.onnx.converters.norms import normalized
from sporeling.formats.onnx.converters.rotary import merge_heads, rotated, split_heads
from sporeling.formats.onnx.registry import Wanted, converter, one_of
from sporeling.graph import Check, Dim, DType, Value, dims
from sporeling.graph.types import BOOL, INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.products import Attention
from sporeling.ops.reduction import Softmax

PRODUCTS, CAPPED, BIASED, WEIGHTS = range(4)  # the stages at which `attend` can show the scores


def as_bias(b: GraphBuilder, allowed: Value, dtype: DType, penalty: float = -np.inf) -> Value:
    return b.where(allowed, zeros(b, dtype), penalty)


def attend(
    b: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    biases: Sequence[Value | None],
    *,
    scale: float | None,
    causal: Dim | None = None,
    softcap: float = 0.0,
    shown: int | None = None,
) -> list[Value]:
    """For `q [B, H, S, D]` and `k`, `v` of fewer heads: the result and, at the stage `shown`, the scores."""
    (batch, heads, length, depth), (_, groups, total, _) = shape_of(q, 4, "Q"), shape_of(k, 4, "K")
    if scale is None and isinstance(depth, int):
        scale = max(depth, 1) ** -0.5
    elif scale is None:
        q, scale = b.map("mul", q, b.map("rsqrt", from_dim(b, depth, q.dtype))), 1.0
    full = (batch, heads, length, total)
    given = [fitting(b, b.cast(bias, q.dtype), full) for bias in biases if bias]
    is_fused = not softcap and shown is None
    if causal is not None and not is_fused:
        given.append(as_bias(b, window(b, length, total, from_dim(b, causal), right=0), q.dtype))

    def grouped(x: Value) -> Value:
        x = b.unsqueeze(x, range(4 - x.rank))
        if groups in (1, heads):
            return x
        return b.reshape(
            x, [x.shape[0], *((1, 1) if x.shape[1] == 1 else (groups, x.shape[1] // groups)), *x.shape[2:]]
        )

    b.require(Check(heads % groups, "==", 0, "the number of query heads modulo that of key heads"))
    operands = b.align([grouped(x) for x in (q, k, v, *([plus(b, *given)] if given else []))], keep=2)
    if is_fused:
        may_mask_rows = bool(given) or (causal is not None and not dims.at_least(causal, 0))
        results = [b.apply(Attention(scale, causal, zero_masked=may_mask_rows), *operands)]
    else:
        results = _in_stages(b, *(widened(b, x) for x in operands), scale=scale, softcap=softcap, shown=shown)
    return [b.reshape(b.cast(x, q.dtype), [batch, heads, *x.shape[-2:]]) for x in results]


def _in_stages(
    b: GraphBuilder, q: Value, k: Value, v: Value, *bias: Value, scale: float, softcap: float, shown: int | None
) -> list[Value]:
    products = scaled(b, b.matmul(q, b.move_axis(k, -1, -2)), scale)
    capped = scaled(b, b.map("tanh", b.map("div", products, softcap)), softcap) if softcap else products
    biased = plus(b, capped, *bias)
    is_masked = b.map("equal", b.reduce("max", biased, [-1]), -np.inf)
    weights = b.where(is_masked, 0, b.apply(Softmax(biased.rank - 1), biased))
    return [b.matmul(weights, v), *([] if shown is None else [(products, capped, biased, weights)[shown]])]


def window(b: GraphBuilder, length: Dim, total: Dim, first: Value, left: int = -1, right: int = -1) -> Value:
    """Which keys each query may see, when the queries stand at `first` and after. A negative reach has no limit."""
    ahead = b.map("sub", b.iota(total), b.map("add", along(b, b.iota(length), 0, 2), first))
    tests = [("greater_equal", -left)] * (left >= 0) + [("less_equal", right)] * (right >= 0)
    return reduce(lambda x, y: b.map("and", x, y), (b.map(test, ahead, limit) for test, limit in tests))


def cached(b: GraphBuilder, past: Value | None, new: Value) -> Value:
    return b.concat([past, new], 2) if past else new


@converter("Attention", ignored=["softmax_precision"])
def attention(
    b: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = PRODUCTS,
    left_window_size: int = -1,
    right_window_size: int = -1,
    wanted: Wanted,
) -> list[Value]:
    queries = split_heads(b, q, q_num_heads)
    keys, values = (
        cached(b, past, split_heads(b, new, kv_num_heads)) for past, new in ((past_key, k), (past_value, v))
    )
    length, total, before = queries.shape[2], keys.shape[2], past_key.shape[2] if past_key else 0
    first, biases = from_dim(b, before), []
    if mask:
        mask = as_bias(b, mask, q.dtype) if mask.dtype == BOOL else b.cast(mask, q.dtype)
        if mask.rank and not b.assume(Check(mask.shape[-1], "==", total, "the length of the mask")):
            b.require(Check(total, ">=", mask.shape[-1], "the number of keys"))
            mask = b.pad(mask, [0] * mask.rank, [0] * (mask.rank - 1) + [total - mask.shape[-1]], fill=-np.inf)
        biases.append(mask)
    if key_counts:
        key_counts = along(b, key_counts, 0, 4)
        biases.append(as_bias(b, b.map("less", b.iota(total), key_counts), q.dtype))
        first = first if past_key else b.map("sub", key_counts, from_dim(b, length))
    right = 0 if is_causal and key_counts else -1 if is_causal else right_window_size
    if max(left_window_size, right) >= 0:
        biases.append(as_bias(b, window(b, length, total, first, left_window_size, right), q.dtype))
    shown = one_of("qk_matmul_output_mode", qk_matmul_output_mode, *range(4)) if any(wanted[3:]) else None
    causal = before if is_causal and not key_counts else None
    y, *scores = attend(b, queries, keys, values, biases, scale=scale, causal=causal, softcap=softcap, shown=shown)
    return [y if q.rank == 4 else merge_heads(b, y), keys, values, *scores]


@converter("com.microsoft.GroupQueryAttention")
def group_query_attention(
    b: GraphBuilder,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    places: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    query_counts: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Value]:
    refuse(
        quantized_cache=k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"},
        sliding_window_cache=sliding_window_cache,
        query_seqlens=query_counts,
        qk_output=qk_output,
    )
    if k and v:
        q, k, v = split_heads(b, q, num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    else:
        q, k, v = b.split(split_heads(b, q, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads])
    q, k = (
        normalized(b, x, gain, None, -1, qk_norm_epsilon if epsilon is None else epsilon, center=False) if gain else x
        for x, gain, epsilon in ((q, q_gain, q_norm_epsilon), (k, k_gain, k_norm_epsilon))
    )
    length, total = q.shape[2], dims.maximum(one_dim(b, total_length), past_key.shape[2] if past_key else 0)
    counts = b.map("add", b.cast(b.reshape(last_places, q.shape[:1]), INT64), 1)
    first = b.map("max", b.map("sub", counts, from_dim(b, length)), 0)
    if do_rotary:
        if not cos or not sin:
            raise ModelError("do_rotary needs the caches of cosines and sines")
        if places:  # of a first prompt's, only the very first counts
            counted = b.map("add", b.narrow(b.reshape(places, [-1]), 0, 0, 1), b.iota(length))
            places = b.where(from_dim(b, dims.equal(length, one_dim(b, total_length)), BOOL), counted, places)
        else:
            places = b.map("add", along(b, first, 0, 2), b.iota(length))
        q, k = (rotated(b, x, b.gather(cos, places), b.gather(sin, places), rotary_interleaved) for x in (q, k))
    cache = [_written(b, past, new, first, total) for past, new in ((past_key, k), (past_value, v))]

    seen = b.map("less", b.iota(total), along(b, counts, 0, 4))
    left, right = local_window_size - 1 if local_window_size > 0 else -1, 0 if causal else -1
    if max(left, right) >= 0:
        seen = b.map("and", seen, window(b, length, total, along(b, first, 0, 4), left, right))
    bias = plus(b, as_bias(b, seen, q.dtype), bias and _to_length(b, bias, 3, total))
    keys, values = cache
    if sinks or smooth_softmax == 1:  # one more key, with a fixed score and a value of zero
        keys, values = (_to_length(b, x, 2, total + 1) for x in cache)
        sink = along(b, sinks, 1, 4) if sinks else zeros(b, q.dtype)
        bias = b.where(b.map("less", b.iota(total + 1), from_dim(b, total)), _to_length(b, bias, 3, total + 1), sink)
    (y,) = attend(b, q, keys, values, [bias], scale=scale or None, softcap=softcap)
    return [merge_heads(b, y), *cache]


def _to_length(b: GraphBuilder, x: Value, axis: int, length: Dim) -> Value:
    return b.pad(x, [0] * x.rank, [length - dim if i == axis else 0 for i, dim in enumerate(x.shape)])


def _written(b: GraphBuilder, past: Value | None, new: Value, first: Value, total: Dim) -> Value:
    """A cache of `total` rows: for each entry of the batch, `first` old ones, the new ones, then zeros."""
    if not past:
        return _to_length(b, new, 2, total)
    past = _to_length(b, past, 2, total)
    return tensor_scatter(b, b.where(b.map("less", positions(b, past, 2), along(b, first, 0, 4)), past, 0), new, first)
