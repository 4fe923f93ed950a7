"""Convolution and pooling. Ours are channels-last, so each sits between two transposes, which passes cancel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import along, channels_first, channels_last, from_dim, plus, scaled, widened
from sporeling.formats.composites.reductions import nearby_squares
from sporeling.formats.onnx.converters.common import shape_of, zeros
from sporeling.formats.onnx.registry import Ints, Wanted, converter, one_of
from sporeling.graph import Check, NotStatic, Shape, Value, dims
from sporeling.graph.types import STRING
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import ScatterElements
from sporeling.ops.regions import PoolPlaces
from sporeling.ops.windows import Conv, ConvTranspose, Pool, Window


def _each_axis(name: str, given: Ints | None, count: int, default: int) -> Ints:
    if given and len(given) != count:
        raise ModelError(f"expected {count} {name}, got {list(given)}")
    return given or [default] * count


def windows_of(
    lengths: Shape,
    sizes: Shape | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
) -> tuple[Window, ...]:
    """The windows over spatial axes of these `lengths`; `sizes` are those of the weights."""
    count, kernel = len(lengths), kernel_shape or sizes
    if not count or kernel is None or len(kernel) != count:
        raise ModelError(f"the window {list(kernel or ())} does not fit an input with {count} spatial axes")
    whole = [size for size in kernel if isinstance(size, int)]
    if len(whole) < count:
        raise NotStatic("the size of the window is not fixed")
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    padding = _each_axis("pads", pads if auto_pad in ("NOTSET", "") else None, 2 * count, 0)
    steps = _each_axis("strides", strides, count, 1), _each_axis("dilations", dilations, count, 1)
    windows = tuple(map(Window, whole, *steps, padding[:count], padding[count:]))
    if auto_pad.startswith("SAME"):
        return tuple(w.padded_same(n, odd_first=auto_pad == "SAME_LOWER") for w, n in zip(windows, lengths))
    return windows


def add_bias(b: GraphBuilder, x: Value, bias: Value | None) -> Value:
    """Along the last axis."""
    return plus(b, x, bias and b.reshape(bias, x.shape[-1:]))


@converter("Conv", shared=windows_of)
def conv(
    b: GraphBuilder, x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **window: Any
) -> Value:
    op = Conv(windows_of(x.shape[2:], weights.shape[2:], **window), group)
    return channels_first(b, add_bias(b, b.apply(op, channels_last(b, x), channels_last(b, weights)), bias))


@converter("ConvTranspose", shared=windows_of)
def conv_transpose(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Value:
    b.require(Check(group, ">=", 1, "the number of groups"))
    lengths, windows = x.shape[2:], []
    given = windows_of(lengths, weights.shape[2:], auto_pad=auto_pad, **window)
    extras = _each_axis("output pads", output_padding, len(lengths), 0)
    for axis, (w, length, extra) in enumerate(zip(given, lengths, extras), -len(lengths)):
        if output_shape or auto_pad.startswith("SAME"):
            target = output_shape[axis] if output_shape else length * w.stride
            total = w.covered(length) + extra - target
            before = dims.maximum(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            w = replace(w, before=before, after=total - before)
        windows.append(replace(w, after=w.after - extra))
    inputs, outputs, *sizes = weights.shape
    grouped = b.move_axis(b.reshape(weights, [group, inputs // group, outputs, *sizes]), 1, -1)
    ours = b.reshape(grouped, [group * outputs, *sizes, inputs // group])
    result = b.apply(ConvTranspose(tuple(windows), group), channels_last(b, x), ours)
    return channels_first(b, add_bias(b, result, bias))


def _rounded(windows: Sequence[Window], lengths: Shape, ceil_mode: int, auto_pad: str = "", **_: Any) -> list[Window]:
    if not ceil_mode or auto_pad not in ("NOTSET", ""):
        return list(windows)
    return [replace(w, after=dims.maximum(w.after + w.overhang(n), 0)) for w, n in zip(windows, lengths)]


def pool(b: GraphBuilder, function: Literal["max", "mean", "sum"], x: Value, windows: Sequence[Window]) -> Value:
    if x.dtype == STRING:
        raise ModelError("strings cannot be pooled")
    return channels_first(b, b.apply(Pool(function, tuple(windows)), channels_last(b, x)))


@converter("MaxPool", shared=windows_of)
def max_pool(
    b: GraphBuilder, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, wanted: Wanted, **window: Any
) -> list[Value]:
    windows = _rounded(windows_of(x.shape[2:], **window), x.shape[2:], ceil_mode, **window)
    if not any(wanted[1:]):
        return [pool(b, "max", x, windows)]
    places = channels_first(b, b.apply(PoolPlaces(tuple(windows), bool(storage_order)), channels_last(b, x)))
    planes = b.reshape(b.iota(x.shape[0] * x.shape[1]), x.shape[:2] + (1,) * len(windows))
    starts = b.map("mul", planes, from_dim(b, dims.product(x.shape[2:])))
    return [pool(b, "max", x, windows), b.map("add", places, starts)]


@converter("com.microsoft.NhwcMaxPool", shared=windows_of)
def channels_last_max_pool(b: GraphBuilder, x: Value, *, ceil_mode: int = 0, **window: Any) -> Value:
    return channels_last(b, max_pool(b, channels_first(b, x), ceil_mode=ceil_mode, wanted=[True], **window)[0])


@converter("MaxUnpool", shared=windows_of)
def max_unpool(b: GraphBuilder, x: Value, indices: Value, output_shape: Value | None = None, **window: Any) -> Value:
    spread = zip(windows_of(x.shape[2:], **window), x.shape[2:])
    lengths = tuple(w.covered(n) - w.before - w.after for w, n in spread)
    shape = b.dims(output_shape) if output_shape else x.shape[:2] + lengths
    canvas = zeros(b, x.dtype, (dims.product(shape),))
    return b.reshape(b.apply(ScatterElements(), canvas, b.reshape(indices, [-1]), b.reshape(x, [-1])), shape)


def tap_positions(b: GraphBuilder, windows: Sequence[Window], lengths: Shape) -> list[Value]:
    """For each axis, what each tap reads at each position, before padding; to broadcast as `[*taps, *positions]`."""
    count, found = len(windows), []
    for axis, (w, length) in enumerate(zip(windows, lengths)):
        taps = along(b, scaled(b, b.iota(w.size), w.dilation), axis, 2 * count)
        starts = along(b, scaled(b, b.iota(w.positions(length)), w.stride), count + axis, 2 * count)
        found.append(b.map("add", taps, starts))
    return found


@converter("Col2Im", shared=windows_of)
def columns_to_image(b: GraphBuilder, x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    lengths = b.dims(image_shape)
    windows = windows_of(lengths, b.dims(block_shape), **window)
    padded = [w.before + length + w.after for w, length in zip(windows, lengths)]
    places = b.constant(0, np.int64)
    for coordinate, length in zip(tap_positions(b, windows, lengths), padded):
        places = b.map("add", b.map("mul", places, from_dim(b, length)), coordinate)
    batch, channels = shape_of(x, 3, "the input")[0], x.shape[1] // dims.product(w.size for w in windows)
    columns = b.reshape(x, [batch, channels, places.size])
    canvas = zeros(b, x.dtype, (batch, channels, dims.product(padded)))
    image = b.apply(ScatterElements(2, "add"), canvas, b.expand(b.reshape(places, [-1]), columns.shape), columns)
    crops = [0, 0, *(-w.before for w in windows)], [0, 0, *(-w.after for w in windows)]
    return b.pad(b.reshape(image, [batch, channels, *padded]), *crops)


@converter("AveragePool", shared=windows_of)
def average_pool(b: GraphBuilder, x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Value:
    given = windows_of(x.shape[2:], **window)
    windows = _rounded(given, x.shape[2:], ceil_mode, **window)
    if not count_include_pad or all(w.before == 0 and w.after == 0 for w in given):
        return pool(b, "mean", x, windows)
    if windows == list(given):
        share = 1 / int(np.prod([w.size for w in windows]))
        return b.cast(scaled(b, pool(b, "sum", widened(b, x), windows), share), x.dtype)
    # The pads count, but not what `ceil_mode` adds to them.
    padded = b.pad(x, [0, 0, *(w.before for w in given)], [0, 0, *(w.after for w in given)])
    return pool(b, "mean", padded, [replace(w, before=0, after=w.after - g.after) for w, g in zip(windows, given)])


def _lp(b: GraphBuilder, x: Value, p: float, total: Callable[[Value], Value]) -> Value:
    powers = b.map("pow", b.map("abs", widened(b, x)), p)
    return b.cast(b.map("pow", total(powers), 1 / p), x.dtype)


@converter("LpPool", shared=windows_of)
def lp_pool(b: GraphBuilder, x: Value, *, p: float = 2, ceil_mode: int = 0, **window: Any) -> Value:
    windows = _rounded(windows_of(x.shape[2:], **window), x.shape[2:], ceil_mode, **window)
    return _lp(b, x, p, lambda powers: pool(b, "sum", powers, windows))


@converter("GlobalAveragePool")
def global_average_pool(b: GraphBuilder, x: Value) -> Value:
    return b.reduce("mean", x, range(2, x.rank))


@converter("GlobalMaxPool")
def global_max_pool(b: GraphBuilder, x: Value) -> Value:
    return b.reduce("max", x, range(2, x.rank))


@converter("GlobalLpPool")
def global_lp_pool(b: GraphBuilder, x: Value, *, p: float = 2) -> Value:
    return _lp(b, x, p, lambda powers: b.reduce("sum", powers, range(2, x.rank)))


@converter("LRN")
def local_response_norm(
    b: GraphBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide = channels_last(b, widened(b, x))
    base = b.map("add", scaled(b, nearby_squares(b, wide, (size - 1) // 2, size // 2), alpha / size), bias)
    return b.cast(channels_first(b, b.map("div", wide, b.map("pow", base, beta))), x.dtype)
