"""Reductions, running totals, softmax and norms."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from sporeling.backends.cpu.ir import Index, Val
from sporeling.backends.cpu.kernels.image_norms import ImageNorm
from sporeling.backends.cpu.lines import Layout, Line, lines
from sporeling.backends.cpu.lowering import Lowering
from sporeling.backends.cpu.numerics.vector_math import VectorMath
from sporeling.backends.cpu.registry import generator
from sporeling.backends.lowering.axes import is_within
from sporeling.backends.lowering.result import Result
from sporeling.graph import Dim, DType, Node
from sporeling.graph.dims import estimate, product
from sporeling.graph.types import FLOAT64, INT32, INT64
from sporeling.ops.reduction import Accumulate, ArgReduce, Normalize, Reduce, Softmax, extreme

_PIECE_ACROSS, _PIECE_ALONG = 256, 16384  # of a long line, for one thread and within its cache
_ENOUGH_LINES = 16  # to occupy the threads without cutting any


@generator(Reduce, epilogue=True)
def reduce(lowering: Lowering, op: Reduce, node: Node, result: Result) -> None:
    x = lowering.view(node.inputs[0])
    layout, working = Layout.of(x, op.axes, result), _working_dtype(op.function, x.dtype)
    count = product(layout.line_shape)
    piece = _PIECE_ACROSS if layout.across else _PIECE_ALONG
    has_few_lines = layout.across or estimate(result.destination.size, 4) < _ENOUGH_LINES
    if has_few_lines and not is_within(layout.line_shape[-1], 2 * piece):
        pieces, layout = layout.in_pieces(lowering, piece, working)
        for line in lines(lowering, "reduce", pieces):
            line.store(_total(line, op.function, working))
    for line in lines(lowering, "reduce", layout):
        total = _total(line, op.function, working)
        line.store((_mean(line, total, count) if op.function == "mean" else total).to(x.dtype))


def _working_dtype(function: str, dtype: DType) -> DType:
    if dtype.kind == "f":
        return FLOAT64 if function == "prod" else dtype
    return np.dtype(f"{dtype.kind}8") if function == "mean" else dtype


def _total(line: Line, function: str, dtype: DType) -> Val:
    def term(x: Val, _: Index) -> Val:
        return x.to(dtype)

    if function in ("sum", "mean"):
        return line.sum(term, dtype)
    if function == "prod":
        return line.fold(term, operator.mul, line.k.constant(1, dtype))
    combine = getattr(VectorMath(line.k), f"{function}imum")
    return line.fold(term, combine, line.k.constant(extreme(dtype, highest=function == "min"), dtype))


def _mean(line: Line, total: Val, count: Dim) -> Val:
    return VectorMath(line.k).divide(total, total.like(line.k.size(count).to(total.dtype)))


@generator(ArgReduce, epilogue=True)
def arg_reduce(lowering: Lowering, op: ArgReduce, node: Node, result: Result) -> None:
    x = lowering.view(node.inputs[0])
    for line in lines(lowering, "arg_reduce", Layout.of(x, [op.axis], result), cost=3):
        line.store(_position(line, _total(line, op.function, x.dtype), last=op.last).to(INT64))


def _position(line: Line, wanted: Val, *, last: bool) -> Val:
    k, dtype = line.k, INT32 if is_within(line.size, 2**30) else INT64
    nowhere = k.constant(extreme(dtype, highest=not last), dtype)

    def term(x: Val, position: Index) -> Val:
        steps = k.vector([0] * x.lanes if line.layout.across else range(x.lanes), dtype)
        return k.select(x.eq(wanted) | x.ne(x), steps + k.index(position).to(dtype), nowhere)

    return line.fold(term, k.maximum if last else k.minimum, nowhere, light=False)


@generator(Accumulate, epilogue=True)
def accumulate(lowering: Lowering, op: Accumulate, node: Node, result: Result) -> None:
    x = lowering.view(node.inputs[0])
    if op.reverse:
        x, result = x.flipped(op.axis), result.with_views(lambda view: view.flipped(op.axis))
    for line in lines(lowering, "accumulate", Layout.of(x, [op.axis], result, serial=True), cost=4):
        line.rewrite(_running_total(line, op, x.dtype))


def _running_total(line: Line, op: Accumulate, dtype: DType) -> Callable[[Val, Index], Val]:
    working = FLOAT64 if dtype.kind == "f" else dtype
    total = line.k.variable(line.k.constant(op.function == "prod", working, line.lanes))

    def term(x: Val, _: Index) -> Val:
        before = total.value
        total.value = before * x.to(working) if op.function == "prod" else before + x.to(working)
        return (before if op.exclusive else total.value).to(dtype)

    return term


@generator(Softmax, epilogue=True)
def softmax(lowering: Lowering, op: Softmax, node: Node, result: Result) -> None:
    for line in lines(lowering, "softmax", Layout.of(lowering.view(node.inputs[0]), [op.axis], result), cost=6):
        (_log_softmax if op.log else _softmax)(line, node.output.dtype)


def _highest(line: Line, dtype: DType) -> Val:
    # This passes over NaN, which reaches every result through the sum.
    return line.fold(lambda x, _: x, lambda top, x: line.k.maximum(x, top), line.k.constant(-math.inf, dtype))


def _softmax(line: Line, dtype: DType) -> None:
    top, notes = _highest(line, dtype), line.notes(dtype)

    def weight(x: Val, position: Index) -> Val:
        power = VectorMath(line.k).exp_nonpositive(x - top)
        notes(position).store(power)
        return power

    scale = 1 / line.sum(weight, dtype, light=False)
    line.rewrite(lambda x, position: notes(position).load(0, x.lanes) * scale)


def _log_softmax(line: Line, dtype: DType) -> None:
    top, m = _highest(line, dtype), VectorMath(line.k)

    def is_highest(x: Val, _: Index) -> Val:
        return line.k.select((x - top).eq(0), x.like(1), x.like(0))

    # The 1 of the largest element is kept out of the sum, where it would swallow the smallest.
    rest = line.sum(lambda x, at: m.exp_nonpositive(x - top) - is_highest(x, at), dtype, light=False)
    shift = m.log1p(rest + (line.sum(is_highest, dtype) - 1))
    line.rewrite(lambda x, _: x - top - shift)


@generator(Normalize, epilogue=True)
def normalize(lowering: Lowering, op: Normalize, node: Node, result: Result) -> None:
    x = lowering.view(node.inputs[0])
    if image_norm := ImageNorm.of(lowering.target, op, x):
        return image_norm.write(lowering, result)
    for line in lines(lowering, "normalize", Layout.of(x, op.axes, result), cost=2):
        with line.k.when(line.k.dim(line.size) > 0):
            _normalize(line, op, node.output.dtype)


def _normalize(line: Line, op: Normalize, dtype: DType) -> None:
    k = line.k
    share = 1 / k.index(k.dim(line.size)).to(dtype)
    if op.center:
        # Summing distances from one element keeps the digits that a large common offset would take.
        pivot = line.first()
        mean = k.fma(line.sum(lambda x, _: x - pivot, dtype), share, pivot)

    def centered(x: Val) -> Val:
        return x - mean if op.center else x

    squares = line.sum(lambda x, _: (distance := centered(x)) * distance, dtype)
    scale = 1 / VectorMath(k).sqrt(k.fma(squares, share, op.epsilon))
    line.rewrite(lambda x, _: centered(x) * scale)
