"""Pieces that converters share."""

from __future__ import annotations

from sporeling.errors import ModelError, UnsupportedError
from sporeling.formats.composites.basics import along, integers
from sporeling.graph import Check, Dim, DType, Shape, Value
from sporeling.graph.types import STRING, describe_shape
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.movement import Expand
from sporeling.ops.shapes import expect_rank, normal_axis


def integer(value: Value) -> int:
    if value.constant().size != 1:
        raise ModelError(f"expected one integer, got {value.type}")
    return integers(value)[0]


def scalar(b: GraphBuilder, value: Value) -> Value:
    return b.reshape(value, ())


def one_dim(b: GraphBuilder, value: Value) -> Dim:
    return b.dims(scalar(b, value))[0]


def shape_of(value: Value, rank: int, subject: str) -> Shape:
    expect_rank(value.tensor, rank, subject)
    return value.shape


def positions(b: GraphBuilder, x: Value, axis: int) -> Value:
    """Each element's coordinate along `axis`, to broadcast against `x`."""
    return along(b, b.iota(x.shape[normal_axis(axis, x.rank)]), axis, x.rank)


def filled(b: GraphBuilder, fill: Value, shape: Shape) -> Value:
    return b.apply(Expand(tuple(shape)), scalar(b, fill)) if shape else scalar(b, fill)


def fitting(b: GraphBuilder, x: Value, shape: Shape) -> Value:
    """`x`, which must broadcast to `shape` without stretching it."""
    if x.rank > len(shape):
        raise ModelError(f"cannot broadcast {x.type} to {describe_shape(shape)}")
    target = tuple(1 if dim == 1 else to for dim, to in zip(x.shape, shape[len(shape) - x.rank :]))
    if all(b.assume(Check(dim, "==", to, "a broadcast dimension")) for dim, to in zip(x.shape, target)):
        return x
    return b.apply(Expand(target), x)


def zeros(b: GraphBuilder, dtype: DType, shape: Shape = ()) -> Value:
    return filled(b, b.constant("" if dtype == STRING else 0, dtype), shape)


def refuse(**features: object) -> None:
    """For the inputs and attributes of an operator that have no translation."""
    if given := [name for name, feature in features.items() if feature]:
        raise UnsupportedError(f"{' and '.join(given)} is not supported")
