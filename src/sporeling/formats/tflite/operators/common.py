"""Pieces that several families share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from sporeling.errors import UnsupportedError
from sporeling.formats.composites.basics import integers
from sporeling.formats.tflite.file import pick
from sporeling.graph import Dim, Shape, Value, dims
from sporeling.ops.builder import GraphBuilder, Operand
from sporeling.ops.indexing import Reduction, ScatterND
from sporeling.ops.shapes import normal_axis
from sporeling.ops.windows import Window

_ACTIVATIONS: list[Callable[[GraphBuilder, Value], Value]] = [
    lambda b, x: x,
    lambda b, x: b.map("relu", x),
    lambda b, x: b.map("clip", x, -1, 1),
    lambda b, x: b.map("clip", x, 0, 6),
    lambda b, x: b.map("tanh", x),
    lambda b, x: b.cast(b.map("less", x, 0), x.dtype),
]
_SAME = 0


def activate(b: GraphBuilder, x: Value, activation: int) -> Value:
    return pick(_ACTIVATIONS, activation, "activation")(b, x)


def axis_of(axis: Value, rank: int) -> int:
    return normal_axis(pick(integers(axis), 0, "axis"), rank)


def filled(b: GraphBuilder, shape: Sequence[Dim], fill: float | str, dtype: DTypeLike) -> Value:
    return b.expand(b.constant(fill, dtype), shape)


def iota_along(b: GraphBuilder, count: Dim, axis: int, rank: int) -> Value:
    """0, 1, ... `count - 1` along one axis of `rank`."""
    return b.reshape(b.iota(count), [count if other == axis else 1 for other in range(rank)])


def flat_index(b: GraphBuilder, coordinates: Sequence[Value], shape: Shape) -> Value:
    """The place of `coordinates` in row-major order; -1 where one of them lies outside `shape`."""
    index, inside = b.constant(0, np.int64), b.constant(True)
    for coordinate, length in zip(coordinates, shape, strict=True):
        limit = b.from_dims([length], ())
        index = b.map("add", b.map("mul", index, limit), coordinate)
        fits = b.map("and", b.map("greater_equal", coordinate, 0), b.map("less", coordinate, limit))
        inside = b.map("and", inside, fits)
    return b.where(inside, index, -1)


def scatter_rows(b: GraphBuilder, start: Value, rows: Value, updates: Value, reduction: Reduction) -> Value:
    """Combine `updates` into those `rows` of `start`. What goes to row -1 is dropped."""
    spare = filled(b, (1, *start.shape[1:]), 0, start.dtype)
    result = b.apply(ScatterND(reduction), b.concat([start, spare], 0), b.unsqueeze(rows, [-1]), updates)
    return b.narrow(result, 0, 0, start.shape[0])


def window(padding: int, length: Dim, size: Dim, stride: int, dilation: int = 1) -> Window:
    if not isinstance(size, int):
        raise UnsupportedError("the size of its window is not fixed")
    pick(("same", "valid"), padding, "kind of padding")
    plain = Window(size, stride, dilation)
    return plain.padded_same(length) if padding == _SAME else plain


def sliding(b: GraphBuilder, x: Value, axis: int, slide: Window, fill: Operand) -> Value:
    """Replace `axis` with two: the positions of the window, and its taps."""
    count = dims.maximum(slide.positions(x.shape[axis]), 0)
    before, after = ([pad if other == axis else 0 for other in range(x.rank)] for pad in (slide.before, slide.after))
    starts = b.map("mul", iota_along(b, count, 0, 2), slide.stride)
    taps = b.map("add", starts, b.map("mul", b.iota(slide.size), slide.dilation))
    return b.gather(b.pad(x, before, after, fill=fill), taps, axis)
