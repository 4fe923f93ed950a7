"""Operators that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from sporeling.formats.composites.basics import as_wide_float, integers, widened
from sporeling.formats.composites.reductions import log_sum_exp
from sporeling.formats.onnx.converters.common import integer, positions
from sporeling.formats.onnx.converters.shapes import flatten
from sporeling.formats.onnx.registry import converter
from sporeling.graph import Value
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.reduction import Accumulate, ArgReduce, Softmax
from sporeling.ops.shapes import normal_axis

Reduction = Callable[[GraphBuilder, Value, Sequence[int]], Value]


def sum_of_squares(b: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    wide = widened(b, x)
    return b.reduce("sum", b.map("mul", wide, wide), axes)


REDUCTIONS: dict[str, Reduction] = {
    "Sum": lambda b, x, axes: b.reduce("sum", x, axes),
    "Mean": lambda b, x, axes: b.reduce("mean", x, axes),
    "Prod": lambda b, x, axes: b.reduce("prod", x, axes),
    "Min": lambda b, x, axes: b.reduce("min", x, axes),
    "Max": lambda b, x, axes: b.reduce("max", x, axes),
    "SumSquare": sum_of_squares,
    "L1": lambda b, x, axes: b.reduce("sum", b.map("abs", x), axes),
    "L2": lambda b, x, axes: b.map("sqrt", sum_of_squares(b, as_wide_float(b, x), axes)),
    "LogSum": lambda b, x, axes: b.map("log", b.reduce("sum", as_wide_float(b, x), axes)),
    "LogSumExp": lambda b, x, axes: log_sum_exp(b, as_wide_float(b, x), axes),
}


def _reducer(reduction: Reduction) -> Callable[..., Value]:
    def convert(
        b: GraphBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        given = integers(axes) if axes and axes.size != 0 else [] if noop_with_empty_axes else range(x.rank)
        chosen = sorted({normal_axis(axis, x.rank) for axis in given})
        result = b.cast(reduction(b, x, chosen), x.dtype)
        return result if keepdims else b.squeeze(result, chosen)

    return convert


def _finder(function: Literal["min", "max"]) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        found = b.apply(ArgReduce(function, normal_axis(axis, x.rank), bool(select_last_index)), x)
        return found if keepdims else b.squeeze(found, [axis])

    return convert


def _accumulator(function: Literal["sum", "prod"]) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        return b.apply(Accumulate(function, normal_axis(integer(axis), x.rank), bool(exclusive), bool(reverse)), x)

    return convert


def _along_rows(compute: Callable[[GraphBuilder, Value, int], Value]) -> Callable[..., Value]:
    def convert(b: GraphBuilder, x: Value, *, axis: int | None = None, opset: int) -> Value:
        first = normal_axis((-1 if opset >= 13 else min(1, x.rank - 1)) if axis is None else axis, x.rank)
        if opset >= 13 or all(dim == 1 for dim in x.shape[first + 1 :]):
            return compute(b, x, first)
        return b.reshape(compute(b, flatten(b, x, axis=first), 1), x.shape)

    return convert


def _hardmax(b: GraphBuilder, x: Value, axis: int) -> Value:
    return b.cast(b.map("equal", b.apply(ArgReduce("max", axis), x), positions(b, x, axis)), x.dtype)


for _name, _reduction in REDUCTIONS.items():
    converter(f"Reduce{_name}")(_reducer(_reduction))
converter("ArgMax")(_finder("max"))
converter("ArgMin")(_finder("min"))
converter("CumSum")(_accumulator("sum"))
converter("CumProd")(_accumulator("prod"))
converter("Softmax")(_along_rows(lambda b, x, axis: b.apply(Softmax(axis), x)))
converter("LogSoftmax")(_along_rows(lambda b, x, axis: b.apply(Softmax(axis, log=True), x)))
converter("Hardmax")(_along_rows(_hardmax))
