"""Convolution and pooling, over any number of spatial axes. Activations are channels-last: `[N, *spatial, C]`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from sporeling.errors import ModelError
from sporeling.graph import Array, Check, Dim, Op, Shape, TensorType
from sporeling.graph.dims import ceil_div, maximum, minimum, product
from sporeling.ops.numpy_math import widen
from sporeling.ops.reduction import extreme
from sporeling.ops.shapes import expect_float, expect_rank, expect_same_dtype, numbers

_FEW_TAPS = 1024


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis. A negative pad crops."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    def __post_init__(self) -> None:
        if min(self.size, self.stride, self.dilation) < 1:
            raise ModelError(
                f"window size, stride and dilation must be positive, got {self.size}, {self.stride}, {self.dilation}"
            )

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, length: Dim) -> Dim:
        return (length + self.before + self.after - self.span) // self.stride + 1

    def covered(self, positions: Dim) -> Dim:
        """The length that so many positions cover, pads included."""
        return (positions - 1) * self.stride + self.span

    def padded_same(self, length: Dim, *, odd_first: bool = False) -> Window:
        """Padded to give `ceil(length / stride)` positions; an odd pad goes at the end unless `odd_first`."""
        total = maximum(self.covered(ceil_div(length, self.stride)) - length, 0)
        before = total - total // 2 if odd_first else total // 2
        return replace(self, before=before, after=total - before)

    def overhang(self, length: Dim) -> Dim:
        """The further padding that rounds the number of positions up. No window may start in the padding at the end."""
        rounded_up = ceil_div(length + self.before + self.after - self.span, self.stride)
        last = -maximum(-rounded_up, -((length + self.before - 1) // self.stride))
        return last * self.stride + self.span - (length + self.before + self.after)


def _positions(x: TensorType, windows: tuple[Window, ...]) -> Shape:
    expect_rank(x, len(windows) + 2, "the input")
    return tuple(window.positions(length) for window, length in zip(windows, x.shape[1:-1]))


def _window_fits(x: TensorType, windows: tuple[Window, ...]) -> Iterator[Check]:
    for axis, (window, length) in enumerate(zip(windows, x.shape[1:-1])):
        is_empty = 1 - minimum(length, 1)  # then there may be no position
        least = window.span - window.before - window.after - window.stride * is_empty
        yield Check(length, ">=", least, f"the length of spatial axis {axis}")


def _pad_or_crop(x: Array, pads: list[tuple[Dim, Dim]], fill: Any = 0) -> Array:
    amounts = [numbers(pair) for pair in [(0, 0), *pads, (0, 0)]]
    x = np.pad(x, [(max(a, 0), max(b, 0)) for a, b in amounts], constant_values=np.asarray(fill, x.dtype))
    return x[tuple(slice(max(-a, 0), length - max(-b, 0)) for (a, b), length in zip(amounts, x.shape))]


def _tap_slices(windows: tuple[Window, ...], counts: tuple[int, ...]) -> Iterator[tuple[Any, tuple[slice, ...]]]:
    """For each tap of the window: its position, and the part of the padded image that it touches."""
    for tap in np.ndindex(*(window.size for window in windows)):
        spans = ((t * w.dilation, w.stride, count) for t, w, count in zip(tap, windows, counts))
        yield tap, (slice(None), *(slice(start, start + count * step, step) for start, step, count in spans))


def taps(x: Array, windows: tuple[Window, ...], fill: Any) -> Iterator[tuple[Any, Array]]:
    """For each tap of the window: its position, and what it sees at every output position."""
    counts = numbers(_positions(TensorType(x.dtype, x.shape), windows))
    padded = _pad_or_crop(x, [(window.before, window.after) for window in windows], fill)
    return ((tap, padded[where]) for tap, where in _tap_slices(windows, counts))


def has_few_taps(windows: tuple[Window, ...]) -> bool:
    """NumPy takes them one at a time."""
    return math.prod(window.size for window in windows) <= _FEW_TAPS


def _grouped_product(x: Array, weights: Array, groups: int) -> Array:
    """x `[..., groups * I]` times weights `[groups * O, I]`, group by group."""
    inputs, outputs = weights.shape[1], weights.shape[0] // groups
    rows = x.reshape(int(np.prod(x.shape[:-1])), groups, inputs).swapaxes(0, 1)
    result = rows @ weights.reshape(groups, outputs, inputs).swapaxes(1, 2)
    return result.swapaxes(0, 1).reshape(*x.shape[:-1], groups * outputs)


@dataclass(frozen=True)
class Conv(Op):
    """Weights are `[out channels, *window, in channels / groups]`. A bias is an addition that follows."""

    windows: tuple[Window, ...]
    groups: int = 1

    @property
    def folds(self) -> bool:
        return has_few_taps(self.windows)

    def output_lengths(self, x: TensorType) -> Shape:
        return _positions(x, self.windows)

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        expect_same_dtype(x, weights)
        expect_rank(weights, len(self.windows) + 2, "the weights")
        if self.groups < 1:
            raise ModelError(f"the number of groups must be positive, got {self.groups}")
        return x.with_shape((*x.shape[:1], *self.output_lengths(x), weights.shape[0]))

    def requires(self, x: TensorType, weights: TensorType) -> Iterator[Check]:
        yield from self._weights_fit(x, weights)
        yield from _window_fits(x, self.windows)

    def _weights_fit(self, x: TensorType, weights: TensorType) -> Iterator[Check]:
        yield Check(x.shape[-1], "==", weights.shape[-1] * self.groups, "the number of input channels")
        yield Check(weights.shape[0] % self.groups, "==", 0, "the number of output channels modulo the groups")
        for axis, (window, size) in enumerate(zip(self.windows, weights.shape[1:-1])):
            yield Check(size, "==", window.size, f"spatial dimension {axis} of the weights")

    def flops(self, x: TensorType, weights: TensorType) -> Dim:
        return 2 * self.infer(x, weights).size * product(weights.shape[1:])

    def reference(self, x: Array, weights: Array) -> Array:
        parts = (
            _grouped_product(seen, widen(weights[:, *tap]), self.groups)
            for tap, seen in taps(widen(x), self.windows, 0)
        )
        return np.asarray(sum(parts)).astype(x.dtype)


@dataclass(frozen=True)
class ConvTranspose(Conv):
    """Each input pixel adds its window into the output; weights are laid out as for `Conv`, and not flipped.

    The pads crop the full result, so extra output is a negative `after`.
    """

    def output_lengths(self, x: TensorType) -> Shape:
        expect_rank(x, len(self.windows) + 2, "the input")
        return tuple(w.covered(n) - w.before - w.after for w, n in zip(self.windows, x.shape[1:-1]))

    def requires(self, x: TensorType, weights: TensorType) -> Iterator[Check]:
        yield from self._weights_fit(x, weights)
        for axis, (given, length) in enumerate(zip(x.shape[1:-1], self.output_lengths(x))):
            yield Check(given, ">=", 1, f"the length of spatial axis {axis}")
            yield Check(length, ">=", 0, f"the output length of spatial axis {axis}")

    def flops(self, x: TensorType, weights: TensorType) -> Dim:
        return 2 * product(x.shape[:-1]) * weights.size

    def reference(self, x: Array, weights: Array) -> Array:
        wide = widen(x)
        lengths = numbers([w.covered(n) for w, n in zip(self.windows, x.shape[1:-1])])
        full = np.zeros((x.shape[0], *lengths, weights.shape[0]), wide.dtype)
        for tap, where in _tap_slices(self.windows, x.shape[1:-1]):
            full[where] += _grouped_product(wide, widen(weights[:, *tap]), self.groups)
        return _pad_or_crop(full, [(-window.before, -window.after) for window in self.windows]).astype(x.dtype)


@dataclass(frozen=True)
class Pool(Op):
    """Padding takes no part. A mean divides by the taps inside the input; to count the pads, `Pad` first or sum."""

    function: Literal["max", "mean", "sum"]
    windows: tuple[Window, ...]

    @property
    def kind(self) -> str:
        return self.function.title() + "Pool"

    @property
    def folds(self) -> bool:
        return has_few_taps(self.windows)

    def infer(self, x: TensorType) -> TensorType:
        if self.function == "mean":
            expect_float(x)
        return x.with_shape((*x.shape[:1], *_positions(x, self.windows), *x.shape[-1:]))

    def requires(self, x: TensorType) -> Iterator[Check]:
        return _window_fits(x, self.windows)

    def flops(self, x: TensorType) -> Dim:
        return self.infer(x).size * product(window.size for window in self.windows)

    def reference(self, x: Array) -> Array:
        wide = widen(x)
        fill, combine = (extreme(wide.dtype, highest=False), np.maximum) if self.function == "max" else (0, np.add)
        result = combine.reduce([seen for _, seen in taps(wide, self.windows, fill)])
        if self.function == "mean":
            result = result / replace(self, function="sum").reference(np.ones_like(wide[:1, ..., :1]))
        return np.asarray(result).astype(x.dtype)
