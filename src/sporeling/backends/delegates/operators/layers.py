"""Products, windows and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sporeling.backends.delegates.operators.movement import count_to
from sporeling.backends.delegates.writer import Held, Order, Unwritable, Writer, in_order, writes
from sporeling.graph import Dim, Expr, Value
from sporeling.graph.dims import product
from sporeling.graph.types import BOOL, INT64, is_float
from sporeling.ops.low_precision import IntegerConv
from sporeling.ops.products import Attention, MatMul
from sporeling.ops.reduction import Accumulate, ArgReduce, Normalize, Reduce, Softmax
from sporeling.ops.resize import Resize
from sporeling.ops.selection import TopK
from sporeling.ops.shapes import numbers
from sporeling.ops.windows import Conv, ConvTranspose, Pool, Window


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


def _swapped(rank: int) -> Order:
    return (*range(rank - 2), rank - 1, rank - 2)


@writes(MatMul)
def _matmul(w: Writer, op: MatMul, a: Value, b: Value) -> str:
    if a.rank == b.rank == 2 and is_float(a.dtype) and (bias := w.absorb("add", b.shape[-1:])) is not None:
        return w.add("Gemm", w.get(a), w.get(b), w.constant(bias))
    return w.add("MatMul", w.get(a), w.get(b))


@writes(Attention)
def _attention(w: Writer, op: Attention, q: Value, k: Value, v: Value, *bias: Value) -> str:
    scores = w.add("Mul", w.add("MatMul", w.get(q), w.get(k, _swapped(k.rank))), w.constant(op.scale, q.dtype))
    for each in bias:
        scores = w.add("Add", scores, w.get(each))
    hidden, zero = (w.constant(number, q.dtype) for number in (-np.inf, 0))
    if op.causal is not None:
        queries = w.add("Unsqueeze", count_to(w, q.shape[-2]), w.sizes([1]))
        seen = w.add("LessOrEqual", count_to(w, k.shape[-2]), w.add("Add", queries, w.sizes([op.causal])))
        scores = w.add("Where", seen, scores, hidden)
    weights = w.add("Softmax", scores, axis=-1)
    if op.zero_nan:
        weights = w.add("Where", w.add("IsNaN", weights), zero, weights)
    result = w.add("MatMul", weights, w.get(v))
    if op.zero_masked and not op.zero_nan:
        is_seen = w.add("Not", w.add("Less", scores, w.constant(np.finfo(q.dtype).min, q.dtype)))
        result = w.add("Where", _any(w, is_seen, [-1], q), result, zero)
    return result


def _sliding(windows: Sequence[Window], pads: Sequence[Dim]) -> dict[str, Any]:
    if not 1 <= len(windows) <= 3:
        raise Unwritable(f"its window has {len(windows)} axes")
    sizes, strides, dilations = zip(*((each.size, each.stride, each.dilation) for each in windows))
    return {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": numbers(pads)}


def _pads(windows: Sequence[Window]) -> list[Dim]:
    return [each.before for each in windows] + [each.after for each in windows]


def _are_plain(pads: Sequence[Dim]) -> bool:
    return all(isinstance(pad, int) and pad >= 0 for pad in pads)


def _padded(w: Writer, name: str, pads: Sequence[Dim], *fill: str) -> str:
    count = len(pads) // 2
    return w.add("Pad", name, w.sizes([0, 0, *pads[:count], 0, 0, *pads[count:]]), *fill)


def slid(w: Writer, op: Conv | IntegerConv, image: str, *fill: str) -> tuple[str, dict[str, Any]]:
    """The image, padded if ONNX's attributes cannot say how, and those attributes."""
    pads = _pads(op.windows)
    if not _are_plain(pads):
        image, pads = _padded(w, image, pads, *fill), [0] * len(pads)
    return image, _sliding(op.windows, pads) | {"group": op.groups}


@writes(Conv)
def _conv(w: Writer, op: Conv, x: Value, weights: Value) -> Held:
    order = channels_first(x.rank)
    image, attributes = slid(w, op, w.get(x, order))
    return Held(w.add("Conv", image, w.get(weights, order), *_bias(w, weights), **attributes), order)


def _bias(w: Writer, weights: Value) -> list[str]:
    bias = w.absorb("add", weights.shape[:1])
    return [] if bias is None else [w.constant(bias)]


@writes(ConvTranspose)
def _conv_transpose(w: Writer, op: ConvTranspose, x: Value, weights: Value) -> Held:
    order, pads = channels_first(x.rank), _pads(op.windows)
    if weights.data is None:
        raise Unwritable("its weights are not constant")
    grouped = weights.data.transpose(order).reshape(op.groups, -1, *numbers(weights.shape[-1:] + weights.shape[1:-1]))
    given = w.get(x, order), w.constant(np.concatenate(grouped.swapaxes(1, 2)))
    if _are_plain(pads):
        attributes = _sliding(op.windows, pads) | {"group": op.groups}
        return Held(w.add("ConvTranspose", *given, *_bias(w, weights), **attributes), order)
    full = w.add("ConvTranspose", *given, **_sliding(op.windows, [0] * len(pads)), group=op.groups)
    return Held(_padded(w, full, [-pad for pad in pads]), order)


@writes(Pool)
def _pool(w: Writer, op: Pool, x: Value) -> Held:
    order, pads = channels_first(x.rank), _pads(op.windows)
    image = w.get(x, order)
    if not _are_plain(pads) or any(pad >= each.size for pad, each in zip(numbers(pads), op.windows * 2)):
        if op.function == "mean" or not is_float(x.dtype):
            raise Unwritable("its padding varies, crops or is as large as its window")
        image = _padded(w, image, pads, w.constant(-np.inf if op.function == "max" else 0, x.dtype))
        pads = [0] * len(pads)
    attributes = _sliding(op.windows, pads)
    if op.function == "max":
        return Held(w.add("MaxPool", image, **attributes), order)
    if max(attributes.pop("dilations")) > 1 or not is_float(x.dtype):
        raise Unwritable("ONNX's opset 18 averages only floats, and without dilation")
    mean = w.add("AveragePool", image, count_include_pad=int(op.function == "sum"), **attributes)
    taps = product(attributes["kernel_shape"])
    return Held(w.add("Mul", mean, w.constant(taps, x.dtype)) if op.function == "sum" else mean, order)


@writes(Resize)
def _resize(w: Writer, op: Resize, x: Value) -> Held:
    if op.coordinates in ("half_pixel_symmetric", "tf_half_pixel_for_nn") or op.antialias or op.exclude_outside:
        raise Unwritable("runtimes disagree on this way of sampling")
    if op.mode != "nearest" and not is_float(x.dtype):
        raise Unwritable("runtimes disagree on how to round interpolated integers")
    order = channels_first(4) if x.rank == 4 and set(op.axes) <= {1, 2} else w.held(x).order
    attributes = {"mode": op.mode, "coordinate_transformation_mode": op.coordinates, "cubic_coeff_a": op.cubic_a}
    new = w.node.output.shape
    if op.mode == "nearest" and not all(_is_multiple(new[axis], x.shape[axis]) for axis in op.axes):
        return _picked(w, op, x)
    factors = {axis: _factor(new[axis], x.shape[axis]) for axis in op.axes}
    if op.scales is not None and list(op.scales) != list(factors.values()) and op.coordinates != "align_corners":
        if not all(np.float32(scale) == scale and float(np.log2(scale)).is_integer() for scale in op.scales):
            raise Unwritable("runtimes round its sizes in other ways")
        factors = dict(zip(op.axes, op.scales))
    if None in factors.values():
        target = ["", w.sizes([new[axis] for axis in order])]
    else:
        target = [w.constant([factors.get(axis, 1) for axis in order], np.float32)]
    return Held(w.add("Resize", w.get(x, order), "", *target, nearest_mode=op.rounding, **attributes), order)


def _factor(new: Dim, old: Dim) -> float | None:
    whole = new // old
    return whole if isinstance(whole, int) and whole * old == new else None


def _is_multiple(new: Dim, old: Dim) -> bool:
    return _factor(new, old) is not None


def _picked(w: Writer, op: Resize, x: Value) -> Held:
    """Runtimes break the ties of a nearest neighbour in float32, each in its way."""
    name, order = w.held(x)
    for index, (axis, size) in enumerate(zip(op.axes, op.sizes)):
        length = x.shape[axis]
        if isinstance(size, Expr) or isinstance(length, Expr):
            raise Unwritable("runtimes disagree on the nearest neighbour, unless the factor is whole")
        sources, _ = op.samples(length, size, op.scales[index] if op.scales else None)
        name = w.add("Gather", name, w.constant(sources[:, 0], INT64), axis=order.index(axis))
    return Held(name, order)


@writes(Reduce)
def _reduce(w: Writer, op: Reduce, x: Value) -> Held:
    name, order = w.held(x)
    axes = sorted(order.index(axis) for axis in op.axes)
    if x.dtype == BOOL or (not is_float(x.dtype) and op.function in ("mean", "prod")):
        raise Unwritable(f"runtimes disagree on the {op.kind} of {x.dtype}")
    if op.function == "mean" and x.rank == 4 and axes == [2, 3]:
        return Held(w.add("GlobalAveragePool", name), order)
    result = w.add(op.kind, name, w.sizes(axes)) if axes else name
    if axes and op.function in ("min", "max") and is_float(x.dtype):
        start = np.finfo(x.dtype).min * (1 if op.function == "max" else -1)
        is_inside = w.add("Not", w.add("Less" if start < 0 else "Greater", name, w.constant(start, x.dtype)))
        result = w.add("Where", _any(w, is_inside, axes, x), result, w.constant(np.sign(start) * np.inf, x.dtype))
    return Held(result, order)


def _any(w: Writer, flags: str, axes: Sequence[int], like: Value) -> str:
    """For telling a row of infinities: some runtimes start a maximum at the lowest finite number."""
    return w.add("Greater", w.add("ReduceMax", w.cast(flags, like.dtype), w.sizes(axes)), w.constant(0, like.dtype))


@writes(ArgReduce)
def _arg_reduce(w: Writer, op: ArgReduce, x: Value) -> Held:
    name, order = w.held(x)
    return Held(w.add(op.kind, name, axis=order.index(op.axis), select_last_index=int(op.last)), order)


@writes(Accumulate)
def _accumulate(w: Writer, op: Accumulate, x: Value) -> Held:
    name, order = w.held(x)
    if op.function != "sum":
        raise Unwritable("ONNX's opset 18 has no running product")
    axis = w.constant(order.index(op.axis), INT64)
    return Held(w.add("CumSum", name, axis, exclusive=int(op.exclusive), reverse=int(op.reverse)), order)


@writes(TopK)
def _top_k(w: Writer, op: TopK, x: Value) -> list[str]:
    return w.add_many("TopK", 2, w.get(x), w.sizes([op.k]), axis=op.axis, largest=int(op.largest))


@writes(Softmax)
def _softmax(w: Writer, op: Softmax, x: Value) -> str | Held:
    name, order = (w.get(x), in_order(x.rank)) if op.axis == x.rank - 1 else w.held(x)
    return Held(w.add("Log" * op.log + "Softmax", name, axis=order.index(op.axis)), order)


@writes(Normalize)
def _normalize(w: Writer, op: Normalize, x: Value) -> str | Held:
    last = x.shape[x.rank - len(op.axes) :]
    if op.center and op.axes == (x.rank - 1,) and isinstance(last[0], int):
        gain = w.absorb("mul", last)
        bias = w.absorb("add", last)
        affine = np.ones(last[0]) if gain is None else gain, np.zeros(last[0]) if bias is None else bias
        return w.add("LayerNormalization", w.get(x), *(w.constant(y, x.dtype) for y in affine), epsilon=op.epsilon)
    name, order = w.held(x)
    axes = w.sizes(sorted(order.index(axis) for axis in op.axes))
    if op.center:
        name = w.add("Sub", name, w.add("ReduceMean", name, axes))
    variance = w.add("ReduceMean", w.add("Pow", name, w.constant(2, x.dtype)), axes)
    return Held(w.add("Div", name, w.add("Sqrt", w.add("Add", variance, w.constant(op.epsilon, x.dtype)))), order)
