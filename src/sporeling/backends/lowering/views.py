"""Where tensors lie: buffers, and strided views into them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sporeling.graph import Array, Dim, DType, Shape, TensorType
from sporeling.graph.dims import equal, estimate, exact_quotient, product

TYPICAL_LENGTH = 512  # of a dimension that is not known until a run


@dataclass(eq=False)
class Buffer:
    """Memory of its own. The driver gives it a place: in the arena, in the weights (`data`) or with the caller."""

    size: Dim  # in bytes
    data: Array | None = None  # C-contiguous


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements. A stride may be zero or negative."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @staticmethod
    def whole(type_: TensorType, buffer: Buffer | None = None) -> View:
        buffer = buffer or Buffer(type_.size * type_.dtype.itemsize)
        return View(buffer, type_.dtype, type_.shape, contiguous_strides(type_.shape))

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_contiguous(self) -> bool:
        # A product of long sums is spelled by the order of its factors, so the runs alone may not show it.
        is_one_run = self.size == 0 or [stride for _, stride in self.runs()] in ([], [1])
        return is_one_run or self.strides == contiguous_strides(self.shape)

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    def outgrows(self, cache_bytes: int) -> bool:
        """Whether its buffer is likely to be larger than a cache."""
        return estimate(self.buffer.size, TYPICAL_LENGTH) > cache_bytes

    def runs(self, axes: slice = slice(None)) -> list[tuple[Dim, Dim]]:
        """The axes as (length, stride), without those of length 1 and with neighbours merged where they can be."""
        merged: list[tuple[Dim, Dim]] = []
        for length, stride in zip(self.shape[axes], self.strides[axes]):
            if length == 1:
                continue
            if merged and merged[-1][1] == length * stride:
                length = merged.pop()[0] * length
            merged.append((length, stride))
        return merged

    def transposed(self, perm: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[i] for i in perm), strides=tuple(self.strides[i] for i in perm))

    def sliced(self, starts: Shape, sizes: Shape, steps: Shape) -> View:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides))
        return replace(self, shape=sizes, strides=tuple(a * b for a, b in zip(self.strides, steps)), offset=offset)

    def narrowed(self, axis: int, start: Dim, size: Dim) -> View:
        return replace(
            self, shape=self.type.with_dim(axis, size).shape, offset=self.offset + start * self.strides[axis]
        )

    def flipped(self, axis: int) -> View:
        strides = tuple(-stride if i == axis else stride for i, stride in enumerate(self.strides))
        return replace(self, strides=strides, offset=self.offset + (self.shape[axis] - 1) * self.strides[axis])

    def broadcast(self, shape: Shape, *, symbols_stretch: bool = False) -> View:
        """Literal ones stretch; with `symbols_stretch`, so does a symbolic length that turns out to be 1."""
        added = len(shape) - len(self.shape)
        strides: list[Dim] = [0] * added
        for length, stride, wanted in zip(self.shape, self.strides, shape[added:]):
            may_stretch = length == 1 or (symbols_stretch and length != wanted)
            strides.append(stride * (1 - equal(length, 1)) if may_stretch else stride)
        return replace(self, shape=shape, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in another shape, if strides can express that."""
        if self.is_contiguous:
            return replace(self, shape=shape, strides=contiguous_strides(shape))
        runs = self.runs()
        strides: list[Dim] = []
        left: Dim = 1
        stride: Dim = 1
        for length in reversed(shape):
            if length != 1 and left == 1:
                if not runs:
                    return None
                left, stride = runs.pop()
            quotient = exact_quotient(left, length)
            if quotient is None:
                return None
            strides.append(stride)
            left, stride = quotient, stride * length
        return replace(self, shape=shape, strides=tuple(reversed(strides))) if left == 1 and not runs else None
