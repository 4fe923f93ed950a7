"""Resize, in all its versions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, get_args

import numpy as np

from sporeling.errors import ModelError
from sporeling.formats.composites.basics import along, as_wide_float, from_dim, plus, scaled
from sporeling.formats.composites.sampling import clamped, neighbours
from sporeling.formats.onnx.converters.common import refuse
from sporeling.formats.onnx.converters.sampling import MODES
from sporeling.formats.onnx.registry import Ints, choose, converter, one_of
from sporeling.graph import NotStatic, Shape, Value
from sporeling.graph.types import INT64, is_float
from sporeling.ops.builder import GraphBuilder
from sporeling.ops.resize import Coordinates, Resize, scaled_length
from sporeling.ops.shapes import normal_axis

_CROP = "tf_crop_and_resize"
_ROUNDINGS = {
    "round_prefer_floor": ("ceil", -0.5),
    "round_prefer_ceil": ("floor", 0.5),
    "floor": ("floor", 0),
    "ceil": ("ceil", 0),
}


@converter("Resize")
def resize(
    b: GraphBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    if opset < 11 and roi:
        return upsample(b, x, roi, mode=mode)
    chosen = tuple(normal_axis(axis, x.rank) for axis in axes or range(x.rank))
    if len(set(chosen)) < len(chosen):
        raise ModelError(f"the axes {list(chosen)} hold one twice")
    lengths = tuple(x.shape[axis] for axis in chosen)
    if sizes and sizes.size != 0:
        targets, factors = _fitted(lengths, b.dims(sizes), keep_aspect_ratio_policy)
    elif scales and scales.size != 0:
        targets, factors = _scaled(lengths, scales)
    else:
        raise ModelError("it needs either scales or sizes")
    coordinates = one_of(
        "coordinate_transformation_mode", coordinate_transformation_mode, *get_args(Coordinates), _CROP
    )
    rounding, kind = one_of("nearest_mode", nearest_mode, *_ROUNDINGS), _mode(mode)
    op = Resize(
        chosen, targets, factors, kind, coordinates, rounding, cubic_coeff_a, bool(exclude_outside), bool(antialias)
    )
    return _cropped(b, op, x, roi, extrapolation_value) if coordinates == _CROP else _resized(b, op, x)


@converter("Upsample")
def upsample(b: GraphBuilder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    sizes, factors = _scaled(x.shape, scales)
    op = Resize(tuple(range(x.rank)), sizes, factors, _mode(mode), "asymmetric", "floor")
    # The nearest pixel is the next one where an axis shrinks, and the previous one where it grows.
    shrinking = [axis for axis, factor in enumerate(factors or ()) if factor < 1 and mode == "nearest"]
    x = _resized(b, replace(_only(op, shrinking), rounding="ceil"), x)
    return _resized(b, _only(op, [axis for axis in op.axes if axis not in shrinking]), x)


def _mode(name: str) -> Any:
    return choose("mode", name, MODES)


def _only(op: Resize, places: list[int]) -> Resize:
    def pick(items: Any) -> Any:
        return items and tuple(items[place] for place in places)

    return replace(op, axes=pick(op.axes), sizes=pick(op.sizes), scales=pick(op.scales))


def _resized(b: GraphBuilder, op: Resize, x: Value) -> Value:
    """Without the axes that stay as they are."""

    def changes(place: int) -> bool:
        is_shifted = op.coordinates == "tf_half_pixel_for_nn" and op.axes[place] > 1
        return op.sizes[place] != x.shape[op.axes[place]] or bool(op.scales and op.scales[place] != 1) or is_shifted

    places = sorted(filter(changes, range(len(op.axes))), key=op.axes.__getitem__)
    return b.apply(_only(op, places), x) if places else x


def _scaled(lengths: Shape, scales: Value) -> tuple[Shape, tuple[float, ...] | None]:
    factors = tuple(float(scale) for scale in scales.constant().flat)
    if len(factors) != len(lengths) or not all(0 < factor < np.inf for factor in factors):
        raise ModelError(f"expected {len(lengths)} positive scales, got {list(factors)}")
    return tuple(map(scaled_length, lengths, factors)), factors


def _fitted(lengths: Shape, sizes: Shape, policy: str) -> tuple[Shape, tuple[float, ...] | None]:
    if len(sizes) != len(lengths):
        raise ModelError(f"expected {len(lengths)} sizes, got {len(sizes)}")
    pick = choose("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if pick is None:
        return sizes, None
    pairs = [(size, old) for size, old in zip(sizes, lengths) if isinstance(size, int) and isinstance(old, int)]
    if len(pairs) < len(sizes):
        raise NotStatic("keeping the aspect ratio needs fixed sizes")
    factor = pick(size / old for size, old in pairs)
    return tuple(int(old * factor + 0.5) for _, old in pairs), (factor,) * len(pairs)


def _cropped(b: GraphBuilder, op: Resize, x: Value, roi: Value | None, outside: float) -> Value:
    """The part of `x` between the fractions in `roi`, resized; `outside` where that leaves the image."""
    refuse(antialias_in_a_crop=op.antialias, exclude_outside_in_a_crop=op.exclude_outside)
    if not roi:
        raise ModelError(f"{_CROP} needs the roi input")
    result, inside = as_wide_float(b, x), b.constant(True)
    ends = b.split(b.cast(roi, result.dtype), 0, [1] * 2 * len(op.axes))
    for axis, size, start, end in zip(op.axes, op.sizes, ends, ends[len(op.axes) :]):
        length, dtype = x.shape[axis], result.dtype
        last, gaps = from_dim(b, length - 1, dtype), from_dim(b, size - 1, dtype)
        travelled = b.map("mul", b.iota(size, dtype), b.map("mul", b.map("sub", end, start), last))
        spread = b.map("add", b.map("mul", start, last), b.map("div", travelled, gaps))
        place = b.where(b.map("greater", gaps, 0), spread, scaled(b, b.map("mul", b.map("add", start, end), last), 0.5))
        inside = b.map("and", inside, along(b, b.map("equal", clamped(b, place, length), place), axis, x.rank))
        if op.mode == "nearest":
            function, shift = _ROUNDINGS[op.rounding]
            place = b.map(function, b.map("add", place, shift))
        shares = [
            b.map(
                "mul", b.gather(result, clamped(b, b.cast(whole, INT64), length), axis), along(b, weight, axis, x.rank)
            )
            for whole, weight in neighbours(b, place, op.mode, op.cubic_a)
        ]
        result = plus(b, *shares)
    result = b.where(inside, result, outside)
    return b.cast(result if is_float(x.dtype) else b.map("rint", result), x.dtype)
