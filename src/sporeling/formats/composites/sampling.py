"""Reading an image at computed places, as gathers and weighted sums."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal

from sporeling.formats.composites.basics import as_wide_float, channels_first, channels_last, from_dim, plus, scaled
from sporeling.graph import Dim, Shape, Value, dims
from sporeling.graph.types import INT64
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.indexing import GatherND
from sporeling.ops.resize import Coordinates, Resize
from sporeling.ops.shapes import expect_rank


def neighbours(b: GraphBuilder, place: Value, mode: str, cubic_a: float = -0.75) -> list[tuple[Value, Value]]:
    """The whole coordinates around `place`, each with its weight."""
    if mode == "nearest":
        return [(b.map("rint", place), b.constant(1, place.dtype))]
    low = b.map("floor", place)
    beyond, before = b.map("sub", place, low), b.map("sub", b.map("add", low, 1), place)
    if mode == "linear":
        return [(low, before), (b.map("add", low, 1), beyond)]

    def polynomial(x: Value, *coefficients: float) -> Value:
        start = b.constant(coefficients[0], x.dtype)
        return reduce(lambda total, each: b.map("add", b.map("mul", total, x), each), coefficients[1:], start)

    near, far = (cubic_a + 2, -cubic_a - 3, 0, 1), (cubic_a, -2 * cubic_a, cubic_a, 0)
    weights = polynomial(beyond, *far), polynomial(beyond, *near), polynomial(before, *near), polynomial(before, *far)
    return [(b.map("add", low, step), weight) for step, weight in enumerate(weights, -1)]


def clamped(b: GraphBuilder, place: Value, length: Dim) -> Value:
    return b.map("clip", place, 0, from_dim(b, length - 1, place.dtype))


def _reflected(b: GraphBuilder, place: Value, length: Dim, margin: float) -> Value:
    """Folded into the image, whose mirrors stand `margin` outside its outer pixels."""
    span = b.map("max", b.map("add", from_dim(b, length - 1, place.dtype), 2 * margin), 1)
    phase = b.map("mod", b.map("add", place, margin), scaled(b, span, 2))
    return b.map("sub", b.map("sub", span, b.map("abs", b.map("sub", phase, span))), margin)


def sampled(
    b: GraphBuilder, image: Value, places: Sequence[Value], mode: str, padding: str, margin: float = 0
) -> Value:
    """`image [N, *spatial, C]` at `places`, one `[N, ...]` for each spatial axis, as `[N, ..., C]`."""
    pixels = b.reshape(image, [image.shape[0], dims.product(image.shape[1:-1]), image.shape[-1]])
    by_axis = []
    for axis, place in enumerate(places, 1):
        length, stride, taps = image.shape[axis], from_dim(b, dims.product(image.shape[axis + 1 : -1])), []
        for whole, weight in neighbours(b, place, mode):
            index = b.cast(_reflected(b, whole, length, margin) if padding == "reflection" else whole, INT64)
            if padding == "zeros":
                weight = b.where(b.map("equal", clamped(b, whole, length), whole), weight, 0)
            taps.append((b.map("mul", clamped(b, index, length), stride), weight))
        by_axis.append(taps)
    shares = []
    for corner in itertools.product(*by_axis):
        offsets, weights = zip(*corner)
        weight = b.unsqueeze(reduce(lambda x, y: b.map("mul", x, y), weights), [-1])
        seen = b.apply(GatherND(1), pixels, b.unsqueeze(plus(b, *offsets), [-1]))
        shares.append(b.where(b.map("equal", weight, 0), 0, b.map("mul", seen, weight)))
    return plus(b, *shares)


def sampled_on_grid(b: GraphBuilder, x: Value, grid: Value, mode: str, padding: str, *, align_corners: bool) -> Value:
    """PyTorch's `grid_sample`: channels come first, and the grid's (x, y, ...) run from -1 to 1."""
    image, margin, places = channels_last(b, as_wide_float(b, x)), 0 if align_corners else 0.5, []
    expect_rank(grid.tensor, x.rank, "the grid")
    for length, part in zip(x.shape[2:], reversed(b.split(b.cast(grid, image.dtype), -1, [1] * (x.rank - 2)))):
        span = from_dim(b, length - align_corners, image.dtype)
        places.append(b.map("sub", scaled(b, b.map("mul", b.map("add", b.squeeze(part, [-1]), 1), span), 0.5), margin))
    if padding == "reflection" and mode == "nearest":  # which way a tie goes depends on the side of the mirror
        places = [_reflected(b, place, length, margin) for place, length in zip(places, x.shape[2:])]
    return b.cast(channels_first(b, sampled(b, image, places, mode, padding, margin)), x.dtype)


def tensorflow_resize(
    mode: Literal["nearest", "linear", "cubic"], sizes: Shape, *, align_corners: bool, half_pixel: bool
) -> Resize:
    """For a channels-last image."""
    centred: Coordinates = "tf_half_pixel_for_nn" if mode == "nearest" else "half_pixel"
    coordinates: Coordinates = "align_corners" if align_corners else centred if half_pixel else "asymmetric"
    op = Resize((1, 2), sizes, None, mode, coordinates, "round_prefer_ceil" if align_corners else "floor")
    return replace(op, cubic_a=-0.5, exclude_outside=True) if mode == "cubic" and half_pixel else op
