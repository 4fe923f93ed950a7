"""Operators that combine the elements along axes. Reduced axes stay, with length 1."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Array, Check, Dim, DType, Op, TensorType
from sporeling.graph.types import BOOL, INT64, STRING, is_float
from sporeling.ops.numpy_math import NumpyMath, precise, working_dtype
from sporeling.ops.shapes import expect_float

ReduceFunction = Literal["sum", "mean", "prod", "min", "max"]


def extreme(dtype: DType, *, highest: bool) -> Any:
    """The identity of `min` (the highest value) or of `max`."""
    if dtype == BOOL:
        return highest
    if is_float(dtype):
        return np.inf if highest else -np.inf
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min


@dataclass(frozen=True)
class Reduce(Op):
    function: ReduceFunction
    axes: tuple[int, ...]  # ascending

    @property
    def kind(self) -> str:
        return "Reduce" + self.function.title()

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype == STRING or (x.dtype == BOOL and self.function not in ("min", "max")):
            raise ModelError(f"{self.kind} does not take {x.dtype}")
        return x.with_shape([1 if axis in self.axes else dim for axis, dim in enumerate(x.shape)])

    def reference(self, x: Array) -> Array:
        wide = precise(x)
        if self.function in ("min", "max"):
            start = extreme(x.dtype, highest=self.function == "min")
            result = getattr(np, self.function)(wide, self.axes, keepdims=True, initial=start)
        else:
            result = (np.prod if self.function == "prod" else np.sum)(wide, self.axes, keepdims=True)
        if self.function == "mean":
            count = np.prod([x.shape[axis] for axis in self.axes], dtype=result.dtype)
            total = result.astype(working_dtype(x.dtype)) if is_float(x.dtype) else result  # it may overflow
            result = NumpyMath.divide(total, np.asarray(count))
        return np.asarray(result).astype(x.dtype)


@dataclass(frozen=True)
class ArgReduce(Op):
    """The int64 position of the first (or `last`) extreme. NaN counts as the extreme."""

    function: Literal["min", "max"]
    axis: int
    last: bool = False

    @property
    def kind(self) -> str:
        return "Arg" + self.function.title()

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, x.with_dim(self.axis, 1).shape)

    def requires(self, x: TensorType) -> Iterator[Check]:
        yield Check(x.shape[self.axis], ">=", 1, f"the length of axis {self.axis}")

    def reference(self, x: Array) -> Array:
        find = np.argmax if self.function == "max" else np.argmin
        found = find(precise(np.flip(x, self.axis) if self.last else x), self.axis, keepdims=True).astype(np.int64)
        return x.shape[self.axis] - 1 - found if self.last else found


@dataclass(frozen=True)
class Accumulate(Op):
    """Running sums or products along `axis`."""

    function: Literal["sum", "prod"]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    @property
    def kind(self) -> str:
        return "Cum" + self.function.title()

    def infer(self, x: TensorType) -> TensorType:
        return Reduce(self.function, ()).infer(x)

    def reference(self, x: Array) -> Array:
        order = slice(None, None, -1 if self.reverse else 1)
        lines = np.moveaxis(precise(x), self.axis, 0)[order]
        combine = np.add if self.function == "sum" else np.multiply
        running = combine.accumulate(lines, 0)
        if self.exclusive:
            running = np.concatenate([np.full_like(running[:1], combine.identity), running[:-1]])
        return np.moveaxis(running[order], 0, self.axis).astype(x.dtype)


@dataclass(frozen=True)
class Softmax(Op):
    axis: int
    log: bool = False

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x)
        return x

    def flops(self, x: TensorType) -> Dim:
        return 4 * x.size

    def reference(self, x: Array) -> Array:
        wide = precise(x)
        shifted = wide - wide.max(self.axis, keepdims=True, initial=-np.inf)
        # The 1 of the largest element is kept out of the sum, where it would swallow the smallest.
        is_largest, powers = shifted == 0, np.exp(shifted)
        rest = (powers - is_largest).sum(self.axis, keepdims=True) + (is_largest.sum(self.axis, keepdims=True) - 1)
        return (shifted - np.log1p(rest) if self.log else powers / (1 + rest)).astype(x.dtype)


@dataclass(frozen=True)
class Normalize(Op):
    """`(x - mean) / sqrt(variance + epsilon)` over `axes`; without `center`, the RMS norm.

    Layer, instance and group norm are this, followed by an elementwise gain and bias.
    """

    axes: tuple[int, ...]  # ascending
    epsilon: float
    center: bool = True

    def infer(self, x: TensorType) -> TensorType:
        expect_float(x)
        return x

    def flops(self, x: TensorType) -> Dim:
        return 5 * x.size

    def reference(self, x: Array) -> Array:
        mean = Reduce("mean", self.axes).reference
        wide = precise(x)
        if self.center:
            wide = wide - mean(wide)
        return np.asarray(wide / np.sqrt(mean(np.asarray(wide * wide)) + self.epsilon)).astype(x.dtype)
