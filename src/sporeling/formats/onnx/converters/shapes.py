"""Constants, shapes, and operators that only move elements."""

from __future__ import annotations

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites import rearrange
from sporeling.formats.composites.basics import integers, widened
from sporeling.formats.onnx.converters.common import filled, positions, scalar, shape_of, zeros
from sporeling.formats.onnx.registry import Floats, Ints, Strings, Wanted, converter, one_of
from sporeling.formats.onnx.types import element_type
from sporeling.graph import Array, Check, Dim, Value, dims
from sporeling.graph.types import FLOAT32, INT64, STRING
from sporeling.ops.builder import GraphBuilder, Range
from sporeling.ops.shapes import normal_axis


@converter("Constant")
def constant(
    b: GraphBuilder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        FLOAT32: (value_float, value_floats),
        INT64: (value_int, value_ints),
        STRING: (value_string, value_strings),
    }
    given = [b.constant(data, dtype) for dtype, pair in forms.items() for data in pair if data is not None]
    if len(given) != 1:
        raise ModelError(f"expected one value, got {len(given)}")
    return given[0]


@converter("ConstantOfShape")
def constant_of_shape(b: GraphBuilder, shape: Value, *, value: Array | None = None) -> Value:
    return filled(b, b.constant(np.float32(0) if value is None else value), b.dims(shape))


@converter("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(b: GraphBuilder, x: Value) -> Value:
    return x


@converter("Shape")
def shape(b: GraphBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return b.from_dims(x.shape[start:end])


@converter("Size")
def size(b: GraphBuilder, x: Value) -> Value:
    return b.from_dims([x.size], ())


@converter("Range", "com.microsoft.Range", ignored=["stash_type"])
def range_(b: GraphBuilder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return b.cast(b.range(*(widened(b, x) for x in (start, limit, delta or b.constant(1, start.dtype)))), start.dtype)


@converter("Reshape")
def reshape(b: GraphBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return b.reshape_as_asked(x, b.dims(shape), zero_copies=not allowzero)


@converter("Flatten")
def flatten(b: GraphBuilder, x: Value, *, axis: int = 1) -> Value:
    cut = axis if axis == x.rank else normal_axis(axis, x.rank)
    return b.reshape(x, [dims.product(x.shape[:cut]), dims.product(x.shape[cut:])])


@converter("Squeeze")
def squeeze(b: GraphBuilder, x: Value, axes: Value | None = None) -> Value:
    return b.squeeze(x, (integers(axes) or None) if axes else None)


@converter("Unsqueeze", "com.microsoft.ExpandDims")
def unsqueeze(b: GraphBuilder, x: Value, axes: Value) -> Value:
    return b.unsqueeze(x, integers(axes))


@converter("Transpose")
def transpose(b: GraphBuilder, x: Value, *, perm: Ints | None = None) -> Value:
    return b.transpose(x, perm or reversed(range(x.rank)))


@converter("Expand")
def expand(b: GraphBuilder, x: Value, shape: Value) -> Value:
    return b.expand(x, b.dims(shape))


@converter("Tile")
def tile(b: GraphBuilder, x: Value, repeats: Value) -> Value:
    return b.tile(x, b.dims(repeats))


@converter("Concat")
def concat(b: GraphBuilder, *parts: Value, axis: int) -> Value:
    return b.concat(parts, axis)


@converter("Split")
def split(
    b: GraphBuilder, x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int = 0, wanted: Wanted
) -> list[Value]:
    if split and split.size != 0:
        return b.split(x, axis, b.dims(split))
    length, parts = x.shape[normal_axis(axis, x.rank)], len(wanted)
    if num_outputs not in (0, parts):
        raise ModelError(f"num_outputs is {num_outputs}, but the node has {parts} outputs")
    if not num_outputs:
        return b.split(x, axis, [length // parts] * parts)
    each = dims.ceil_div(length, parts)
    return b.split(x, axis, [dims.clamp(length - index * each, 0, each) for index in range(parts)])


@converter("Slice", "DynamicSlice")
def slice_(
    b: GraphBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = b.dims(starts), b.dims(ends)
    chosen = [normal_axis(axis, x.rank) for axis in (integers(axes) if axes else range(len(firsts)))]
    strides = b.dims(steps) if steps else (1,) * len(firsts)
    if not len(firsts) == len(lasts) == len(strides) == len(chosen) == len(set(chosen)):
        raise ModelError(f"expected one start, end and step for each of the distinct axes {chosen}")
    ranges: dict[int, Range] = {}
    for axis, first, last, step in zip(chosen, firsts, lasts, strides):
        # Unlike Python's, a backward slice that starts before the first element starts at it.
        may_go_back = not dims.at_least(step, 0) and first != -1
        ranges[axis] = (dims.maximum(first, -x.shape[axis]) if may_go_back else first, last, step)
    return b.slice(x, ranges)


@converter("Pad", "com.microsoft.Pad")
def pad(
    b: GraphBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    amounts = b.dims(pads)
    chosen = integers(axes) if axes else range(x.rank)
    if len(amounts) != 2 * len(chosen):
        raise ModelError(f"expected {2 * len(chosen)} pads, got {len(amounts)}")
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for index, axis in enumerate(normal_axis(axis, x.rank) for axis in chosen):
        before[axis], after[axis] = amounts[index], amounts[len(chosen) + index]
    fill = b.cast(value, x.dtype) if value and value.size != 0 else zeros(b, x.dtype)
    if one_of("mode", mode, "constant", "edge", "reflect", "wrap") != "constant":
        return b.pad(x, before, after, mode, fill)
    # What is cut from one end may reach into what is added at the other.
    for side in (dims.maximum, dims.minimum):
        x = b.pad(x, [side(amount, 0) for amount in before], [side(amount, 0) for amount in after], fill=fill)
    return x


@converter("CenterCropPad")
def center_crop_pad(b: GraphBuilder, x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    before: list[Dim] = [0] * x.rank
    after = before.copy()
    for axis, wanted in zip(axes or range(x.rank), b.dims(shape), strict=True):
        change = wanted - x.shape[normal_axis(axis, x.rank)]
        before[axis] = dims.maximum(change, 0) // 2 - dims.maximum(-change, 0) // 2
        after[axis] = change - before[axis]
    return b.pad(x, before, after, fill=zeros(b, x.dtype))


@converter("DepthToSpace")
def depth_to_space(b: GraphBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    depth_first = one_of("mode", mode, "DCR", "CRD") == "CRD"
    moved = rearrange.depth_to_space(b, b.move_axis(x, 1, -1), _block(b, blocksize), depth_first=depth_first)
    return b.move_axis(moved, -1, 1)


@converter("SpaceToDepth")
def space_to_depth(b: GraphBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = shape_of(x, 4, "the input")
    side = _block(b, blocksize)
    order = [0, 3, 5, 1, 2, 4] if one_of("mode", mode, "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    blocks = b.transpose(b.reshape(x, [n, c, h // side, side, w // side, side]), order)
    return b.reshape(blocks, [n, c * side * side, h // side, w // side])


def _block(b: GraphBuilder, side: int) -> int:
    b.require(Check(side, ">=", 1, "the block size"))
    return side


@converter("Trilu", "com.microsoft.Trilu")
def triangle(b: GraphBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = scalar(b, k) if k else b.constant(0, INT64)
    inside = b.map("greater_equal" if upper else "less_equal", _diagonals(b, x), diagonal)
    return b.where(inside, x, zeros(b, x.dtype))


@converter("EyeLike")
def eye_like(b: GraphBuilder, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    shape_of(x, 2, "the input")
    return b.cast(b.map("equal", _diagonals(b, x), k), element_type(dtype) if dtype else x.dtype)


def _diagonals(b: GraphBuilder, x: Value) -> Value:
    return b.map("sub", positions(b, x, -1), positions(b, x, -2))
