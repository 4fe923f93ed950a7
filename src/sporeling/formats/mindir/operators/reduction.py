"""Reductions and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal

from sporeling.formats.composites.reductions import log_sum_exp
from sporeling.formats.mindir.operators.table import OPERATORS
from sporeling.formats.ms.operators.arithmetic import cast, square
from sporeling.formats.ms.operators.reduction import extremes, ranked, reduce, running_sum
from sporeling.formats.ms.table import Ints
from sporeling.graph import Dim, DType, Value, dims
from sporeling.graph.types import BOOL, INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.reduction import Accumulate, Softmax
from sporeling.ops.shapes import normal_axis


def _reduction(mode: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, axis: Ints = (), keep_dims: bool = False, skip_mode: bool = False) -> Value:
        x = b.cast(x, INT64) if x.dtype == BOOL and mode == "REDUCESUM" else x
        return reduce(b, x, axis, mode=mode, keep_dims=keep_dims, skip_mode=skip_mode)

    return convert


def _typed_reduction(mode: str) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, dim: Ints = (), keepdim: bool = False, dtype: DType | None = None) -> Value:
        wanted = dtype or (INT64 if x.dtype.kind in "biu" else x.dtype)
        return reduce(b, cast(b, x, wanted), dim, mode=mode, keep_dims=keepdim)

    return convert


def _position(function: Literal["min", "max"]) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, axis: int = -1, output_type: DType | None = None) -> Value:
        found = extremes(b, function, x, axis, False)[0]
        return b.cast(found, output_type or found.dtype)

    return convert


def _position_anywhere(function: Literal["min", "max"]) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        return b.cast(extremes(b, function, b.reshape(x, [-1]) if dim is None else x, dim or 0, keepdim)[0], INT64)

    return convert


def _position_and_value(function: Literal["min", "max"]) -> Callable[..., list[Value]]:
    def convert(b: GraphBuilder, x: Value, axis: int = 0, keep_dims: bool = False) -> list[Value]:
        return extremes(b, function, x, axis, keep_dims)

    return convert


OPERATORS.add_rows(
    {
        **{
            f"Reduce{name}": _reduction(f"REDUCE{name.upper()}")
            for name in ("Sum", "Mean", "Prod", "Min", "Max", "All")
        },
        **{f"{name}Ext": _typed_reduction(f"REDUCE{name.upper()}") for name in ("Sum", "Mean", "Prod")},
        "Max": _reduction("REDUCEMAX"),
        "Min": _reduction("REDUCEMIN"),
        "Argmax": _position("max"),
        "Argmin": _position("min"),
        "ArgMaxExt": _position_anywhere("max"),
        "ArgMinExt": _position_anywhere("min"),
        "ArgMaxWithValue MaxDim": _position_and_value("max"),
        "ArgMinWithValue MinDim": _position_and_value("min"),
    }
)


@OPERATORS.add("ReduceAny")
def any_true(b: GraphBuilder, x: Value, axis: Ints = (), keep_dims: bool = False) -> Value:
    return reduce(b, b.cast(x, BOOL), axis, mode="REDUCEMAX", keep_dims=keep_dims)


@OPERATORS.add("ReduceStd")
def deviation(
    b: GraphBuilder, x: Value, axis: Ints = (), unbiased: bool = True, keep_dims: bool = False
) -> list[Value]:
    count = dims.product(x.shape[index] for index in axis or range(x.rank))
    total = reduce(
        b, square(b, b.map("sub", x, reduce(b, x, axis, keep_dims=True))), axis, mode="REDUCESUM", keep_dims=keep_dims
    )
    spread = b.map("sqrt", b.map("div", total, b.from_dims([count - unbiased], (), x.dtype)))
    return [spread, reduce(b, x, axis, keep_dims=keep_dims)]


@OPERATORS.add("LpNorm", "LpNormV2")
def norm(
    b: GraphBuilder, x: Value, p: float = 2, axis: Ints = (), keep_dims: bool = False, epsilon: Any = None
) -> Value:
    sizes = b.map("abs", x)
    if math.isinf(p):
        return reduce(b, sizes, axis, mode="REDUCEMAX" if p > 0 else "REDUCEMIN", keep_dims=keep_dims)
    return b.map("pow", reduce(b, b.map("pow", sizes, p), axis, mode="REDUCESUM", keep_dims=keep_dims), 1 / p)


@OPERATORS.add("CumProd")
def running_product(b: GraphBuilder, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    return b.apply(Accumulate("prod", normal_axis(axis, x.rank), exclusive, reverse), x)


@OPERATORS.add("CumsumExt")
def running_sum_as(b: GraphBuilder, x: Value, dim: int, dtype: DType | None = None) -> Value:
    return running_sum(b, cast(b, x, dtype or (INT64 if x.dtype.kind in "biu" else x.dtype)), dim)


@OPERATORS.add("LogSoftmaxExt")
def log_softmax(b: GraphBuilder, x: Value, dim: int = -1, dtype: DType | None = None) -> Value:
    return b.apply(Softmax(normal_axis(dim, x.rank), log=True), cast(b, x, dtype or x.dtype))


@OPERATORS.add("LogSumExp")
def log_of_summed_powers(b: GraphBuilder, x: Value, dim: Ints, keepdim: bool = False) -> Value:
    result = log_sum_exp(b, x, dim)
    return result if keepdim else b.squeeze(result, dim)


@OPERATORS.add("ArgSort")
def sorting_order(b: GraphBuilder, x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Value:
    return b.cast(sort(b, x, dim, descending)[1], INT64)


@OPERATORS.add("Sort", "SortExt")
def sort(b: GraphBuilder, x: Value, axis: int = -1, descending: bool = False, stable: Any = None) -> list[Value]:
    return ranked(b, x, x.shape[axis], axis, largest=descending)


@OPERATORS.add("TopkExt")
def top_k(b: GraphBuilder, x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted_: Any = None) -> list[Value]:
    return ranked(b, x, k, dim, largest=largest)
