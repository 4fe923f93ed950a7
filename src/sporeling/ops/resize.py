"""Resampling along any axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Array, Check, Dim, Op, Shape, TensorType
from sporeling.graph.dims import minimum
from sporeling.graph.types import is_float, is_integer
from sporeling.ops.numpy_math import NumpyMath
from sporeling.ops.shapes import numbers

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners", "asymmetric"
]


def scaled_length(length: Dim, scale: float) -> Dim:
    """`floor(length * scale)`. A float32 scale stands for the simple fraction that rounds to it: 10 * 0.7 is 7."""
    ratio = Fraction(float(scale)).limit_denominator(4096)
    if np.float32(float(ratio)) != np.float32(scale):
        ratio = Fraction(float(scale))
    return length * ratio.numerator // ratio.denominator


@dataclass(frozen=True)
class Resize(Op):
    """The names of the modes are ONNX's. Integers are interpolated as floats, then rounded to the nearest."""

    axes: tuple[int, ...]
    sizes: Shape
    scales: tuple[float, ...] | None = None  # None: each size over the input's length
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinates: Coordinates = "half_pixel"
    rounding: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def infer(self, x: TensorType) -> TensorType:
        if self.mode != "nearest" and not (is_float(x.dtype) or is_integer(x.dtype)):
            raise ModelError(f"only numbers can be interpolated, got {x}")
        for axis, size in zip(self.axes, self.sizes):
            x = x.with_dim(axis, size)
        return x

    def requires(self, x: TensorType) -> Iterator[Check]:
        for axis, size in zip(self.axes, self.sizes):
            yield Check(size, ">=", 0, f"the new length of axis {axis}")
            yield Check(x.shape[axis], ">=", minimum(size, 1), f"the length of axis {axis}")

    def reference(self, x: Array) -> Array:
        result = x if self.mode == "nearest" else x.astype(np.float64)
        for index, (axis, size) in enumerate(zip(self.axes, numbers(self.sizes))):
            if size == 0:
                result = result.take([], axis)
                continue
            sources, weights = self.samples(x.shape[axis], size, None if self.scales is None else self.scales[index])
            if self.mode == "nearest":
                result = result.take(sources[:, 0], axis)
            else:
                result = np.moveaxis((np.moveaxis(result, axis, -1)[..., sources] * weights).sum(-1), -1, axis)
        if self.mode != "nearest" and not is_float(x.dtype):
            result = np.clip(np.rint(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return result.astype(x.dtype)

    def samples(self, length: int, size: int, scale: float | None) -> tuple[Array, Array]:
        """For each output position along one axis, the input positions that it reads and their weights."""
        where = self.source(NumpyMath, np.arange(size, dtype=np.float64), np.float64(length), np.float64(size), scale)
        if self.mode == "nearest":
            return np.clip(self.nearest(NumpyMath, where), 0, length - 1).astype(np.int64)[:, None], np.ones((size, 1))
        squeeze = min(scale or size / length, 1) if self.antialias else 1
        reach = int(np.ceil((1 if self.mode == "linear" else 2) / squeeze))
        sources = np.floor(where).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
        if size == length and self.may_keep(scale):
            return np.tile(np.arange(size)[:, None], len(self.kept_weights)), np.tile(self.kept_weights, (size, 1))
        weights = self.weight(NumpyMath, np.abs(sources - where[:, None]) * squeeze)
        if self.exclude_outside:
            weights = np.where((sources >= 0) & (sources < length), weights, 0)
        if self.exclude_outside or self.antialias:
            weights /= weights.sum(1, keepdims=True)
        return np.clip(sources, 0, length - 1), weights

    def may_keep(self, scale: float | None) -> bool:
        """Whether an axis whose length stays the same is left as it is."""
        return scale in (None, 1) and self.coordinates != "tf_half_pixel_for_nn"

    @property
    def kept_weights(self) -> tuple[float, ...]:
        """For taps that all read one element. They add up exactly, and a zero would turn an infinity into NaN."""
        return (0.5, 0.5) if self.mode == "linear" else (0.125, 0.125, 0.25, 0.5)

    # Formulas in float64 over a namespace `m` (see `NumpyMath`), which generated code shares.

    def source(self, m: Any, position: Any, length: Any, size: Any, scale: float | None) -> Any:
        # Multiplying first keeps ties exact.
        def shrink(x: Any) -> Any:
            return x * length / size if scale is None else x / scale

        exact_size = size if scale is None else length * scale
        match self.coordinates:
            case "align_corners":
                return position * (length - 1) / m.where(size > 1, size - 1, size)
            case "asymmetric":
                return shrink(position)
            case "tf_half_pixel_for_nn":
                return shrink(position + 0.5)
            case "pytorch_half_pixel":
                return m.where(size > 1, shrink(position + 0.5) - 0.5, position)
            case "half_pixel_symmetric":
                return length * (1 - size / exact_size) / 2 + shrink(position + 0.5) - 0.5
        return shrink(position + 0.5) - 0.5

    def nearest(self, m: Any, where: Any) -> Any:
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.rounding, 0)
        return (m.ceil if self.rounding in ("round_prefer_floor", "ceil") else m.floor)(where + shift)

    def weight(self, m: Any, distance: Any) -> Any:
        a, d, zero = self.cubic_a, distance, m.like(distance, 0)
        if self.mode == "linear":
            return m.maximum(1 - d, zero)
        outer = m.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, zero)
        return m.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, outer)
