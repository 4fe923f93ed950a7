"""Random numbers."""

from __future__ import annotations

import numpy as np

from sporeling.formats.composites.basics import scaled, widened
from sporeling.formats.onnx.converters.common import filled, scalar, shape_of
from sporeling.formats.onnx.registry import Ints, Wanted, converter
from sporeling.formats.onnx.types import element_type
from sporeling.graph import DType, Shape, Value
from sporeling.graph.types import BOOL, FLOAT32, FLOAT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.random import Random
from sporeling.ops.reduction import Accumulate, Softmax

_LARGEST_STORED_MASK = 1 << 20  # elements


def _normal(
    b: GraphBuilder, shape: Shape, dtype: DType, *, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return b.map("add", scaled(b, b.apply(Random("normal", shape, dtype, seed)), scale), mean)


def _uniform(
    b: GraphBuilder, shape: Shape, dtype: DType, *, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return b.map("add", scaled(b, b.apply(Random("uniform", shape, dtype, seed)), high - low), low)


@converter("RandomNormal", shared=_normal)
def random_normal(b: GraphBuilder, *, shape: Ints, dtype: int = 1, **law: float) -> Value:
    return _normal(b, tuple(shape), element_type(dtype), **law)


@converter("RandomUniform", shared=_uniform)
def random_uniform(b: GraphBuilder, *, shape: Ints, dtype: int = 1, **law: float) -> Value:
    return _uniform(b, tuple(shape), element_type(dtype), **law)


@converter("RandomNormalLike", shared=_normal)
def random_normal_like(b: GraphBuilder, x: Value, *, dtype: int = 0, **law: float) -> Value:
    return _normal(b, x.shape, element_type(dtype) if dtype else x.dtype, **law)


@converter("RandomUniformLike", shared=_uniform)
def random_uniform_like(b: GraphBuilder, x: Value, *, dtype: int = 0, **law: float) -> Value:
    return _uniform(b, x.shape, element_type(dtype) if dtype else x.dtype, **law)


@converter("Bernoulli")
def bernoulli(b: GraphBuilder, x: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    chances = widened(b, x)
    drawn = b.map("less", _uniform(b, x.shape, chances.dtype, seed=seed), chances)
    return b.cast(drawn, element_type(dtype) if dtype else x.dtype)


@converter("Multinomial")
def multinomial(b: GraphBuilder, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    batch, _ = shape_of(x, 2, "the input")
    edges = b.unsqueeze(b.apply(Accumulate("sum", 1), b.apply(Softmax(1), b.cast(x, FLOAT64))), [1])
    drawn = b.map("mul", _uniform(b, (batch, sample_size, 1), FLOAT64, seed=seed), b.slice(edges, {2: (-1, None, 1)}))
    return b.reduce("sum", b.cast(b.map("less_equal", edges, drawn), element_type(dtype)), [2], keepdims=False)


@converter("Dropout", ignored=["is_test"])
def dropout(
    b: GraphBuilder,
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    opset: int,
    wanted: Wanted,
) -> list[Value]:
    if not training_mode or (training_mode.data is not None and not training_mode.data.any()):
        return [x, filled(b, b.constant(1, BOOL if opset >= 10 else x.dtype), x.shape)] if any(wanted[1:]) else [x]
    share = b.where(
        scalar(b, training_mode), b.cast(scalar(b, ratio), FLOAT32) if ratio else b.constant(0.5, FLOAT32), 0
    )
    if seed is not None and isinstance(x.size, int) and x.size <= _LARGEST_STORED_MASK:  # as the standard's reference
        drawn = b.reshape(b.constant(np.random.RandomState(seed % 2**32).random(x.size), FLOAT32), x.shape)
    else:
        drawn = _uniform(b, x.shape, FLOAT32, seed=seed)
    kept = b.map("greater_equal", drawn, share)
    wide = widened(b, x)
    gain = b.cast(b.where(kept, b.map("reciprocal", b.map("sub", 1, share)), 0), wide.dtype)
    return [b.cast(b.map("mul", wide, gain), x.dtype), kept]
