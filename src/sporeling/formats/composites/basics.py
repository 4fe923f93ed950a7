"""Small steps that converters of every format take."""

from __future__ import annotations

from sporeling.errors import ModelError
from sporeling.graph import Dim, DType, Value
from sporeling.graph.types import FLOAT64, INT64, is_float, is_integer
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.numpy_math import working_dtype
from sporeling.ops.shapes import normal_axis


def integers(value: Value) -> list[int]:
    """The elements of an input that must be known while translating, such as axes."""
    if not is_integer(value.dtype):
        raise ModelError(f"expected integers, got {value.type}")
    return [int(item) for item in value.constant().flat]


def along(b: GraphBuilder, vector: Value, axis: int, rank: int) -> Value:
    """The vector, shaped to broadcast along `axis` of a tensor of that rank."""
    return b.reshape(vector, [vector.size] + [1] * (rank - 1 - normal_axis(axis, rank)))


def widened(b: GraphBuilder, x: Value) -> Value:
    """For formulas of several steps, which would round at each of them in a narrow float."""
    return b.cast(x, working_dtype(x.dtype))


def scaled(b: GraphBuilder, x: Value, factor: float) -> Value:
    return x if factor == 1 else b.map("mul", x, factor)


def plus(b: GraphBuilder, x: Value, *addends: Value | None) -> Value:
    for addend in filter(None, addends):
        x = b.map("add", x, b.cast(addend, x.dtype))
    return x


def from_dim(b: GraphBuilder, dim: Dim, dtype: DType = INT64) -> Value:
    return b.cast(b.from_dims([dim], ()), dtype)


def as_wide_float(b: GraphBuilder, x: Value) -> Value:
    return widened(b, x) if is_float(x.dtype) else b.cast(x, FLOAT64)


def channels_last(b: GraphBuilder, x: Value) -> Value:
    return b.move_axis(x, 1, -1)


def channels_first(b: GraphBuilder, x: Value) -> Value:
    return b.move_axis(x, -1, 1)
