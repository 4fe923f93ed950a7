"""Operators that read an image at computed places."""

from __future__ import annotations

from typing import Any

from sporeling.formats.composites.basics import (
    along,
    as_wide_float,
    channels_first,
    channels_last,
    from_dim,
    plus,
    scaled,
)
from sporeling.formats.composites.sampling import sampled, sampled_on_grid
from sporeling.formats.onnx.converters.windows import tap_positions, windows_of
from sporeling.formats.onnx.registry import Ints, choose, converter, one_of
from sporeling.graph import Check, Value, dims
from sporeling.graph.types import INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.regions import RoiAlign, RoiPool

MODES = {prefix + mode: mode for mode in ("linear", "cubic") for prefix in ("", "bi", "tri")} | {"nearest": "nearest"}


@converter("GridSample", "com.microsoft.GridSample")
def grid_sample(
    b: GraphBuilder, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    padding = one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    return sampled_on_grid(b, x, grid, choose("mode", mode, MODES), padding, align_corners=bool(align_corners))


@converter("AffineGrid")
def affine_grid(b: GraphBuilder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *lengths = b.dims(size)
    wide, count = as_wide_float(b, theta), len(lengths)
    *columns, total = (b.reshape(part, [batch, *[1] * count, count]) for part in b.split(wide, 2, [1] * (count + 1)))
    for axis, (length, column) in enumerate(zip(lengths, reversed(columns)), 1):
        doubled = b.map("add", scaled(b, b.iota(length, wide.dtype), 2), 0 if align_corners else 1)
        span = from_dim(b, dims.maximum(length - bool(align_corners), 1), wide.dtype)
        total = plus(
            b, total, b.map("mul", along(b, b.map("sub", b.map("div", doubled, span), 1), axis, count + 2), column)
        )
    return b.cast(total, theta.dtype)


@converter("DeformConv", shared=windows_of)
def deformable_conv(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Any,
) -> Value:
    b.require(Check(min(group, offset_group), ">=", 1, "the number of groups"))
    (batch, channels, *lengths), wide = x.shape, as_wide_float(b, x)
    windows = windows_of(x.shape[2:], weights.shape[2:], **window)
    sizes, counts = [w.size for w in windows], [w.positions(n) for w, n in zip(windows, lengths)]
    images, taps, pixels = batch * offset_group, dims.product(sizes), dims.product(counts)
    moves = b.reshape(b.cast(offsets, wide.dtype), [images, *sizes, len(windows), *counts])
    places = [
        plus(b, b.gather(moves, b.constant(axis), 1 + len(windows)), b.map("sub", regular, from_dim(b, w.before)))
        for axis, (w, regular) in enumerate(zip(windows, tap_positions(b, windows, x.shape[2:])))
    ]
    image = channels_last(b, b.reshape(wide, [images, channels // offset_group, *lengths]))
    seen = channels_first(b, sampled(b, image, places, "linear", "zeros"))
    if mask:
        seen = b.map("mul", seen, b.reshape(b.cast(mask, wide.dtype), [images, 1, *sizes, *counts]))
    filters = b.reshape(b.cast(weights, wide.dtype), [group, weights.shape[0] // group, -1])
    result = b.matmul(filters, b.reshape(seen, [batch, group, channels // group * taps, pixels]))
    result = b.reshape(result, [batch, weights.shape[0], *counts])
    return b.cast(plus(b, result, bias and along(b, bias, 1, x.rank)), x.dtype)


@converter("RoiAlign")
def roi_align(
    b: GraphBuilder,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    shifts = {"": opset >= 16, "half_pixel": True, "output_half_pixel": False}
    half_pixel = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    function: Any = choose("mode", mode, {"avg": "mean", "max": "max"})
    op = RoiAlign((output_height, output_width), spatial_scale, function, sampling_ratio, half_pixel)
    return b.apply(op, x, boxes, images)


@converter("MaxRoiPool")
def max_roi_pool(b: GraphBuilder, x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    (height, width), (images, boxes) = pooled_shape, b.split(regions, 1, [1, 4])
    return b.apply(RoiPool((height, width), spatial_scale), x, boxes, b.cast(b.squeeze(images, [1]), INT64))
