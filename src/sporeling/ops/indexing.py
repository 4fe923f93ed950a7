"""Operators that read or write at indices taken from a tensor. Negative indices count from the end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sporeling.errors import ModelError, RunError
from sporeling.graph import Array, Check, Op, TensorType
from sporeling.graph.types import is_integer
from sporeling.ops.shapes import expect_rank, expect_same_dtype

Reduction = Literal["none", "add", "mul", "min", "max"]
_COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def _checked(indices: Array, length: int) -> Array:
    outside = (indices < -length) | (indices >= length)
    if outside.any():
        raise RunError(f"index {indices[outside].flat[0]} is out of range for an axis of length {length}")
    return indices.astype(np.int64)


def _expect_indices(indices: TensorType) -> None:
    if not is_integer(indices.dtype):
        raise ModelError(f"indices must be integers, got {indices.dtype}")


def _tuple_length(data: TensorType, indices: TensorType, batch_dims: int = 0) -> int:
    _expect_indices(indices)
    length = indices.shape[-1] if indices.rank > batch_dims else None
    if not isinstance(length, int) or batch_dims + length > data.rank:
        raise ModelError(f"the last axis of indices {indices} must hold coordinates into {data}")
    return length


def _other_axes_fit(data: TensorType, indices: TensorType, axis: int) -> Iterator[Check]:
    for other in range(data.rank):
        if other != axis:
            yield Check(data.shape[other], ">=", indices.shape[other], f"dimension {other} of the data")


def _along(indices: Array, axis: int, length: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = _checked(indices, length)
    return tuple(grid)


def _scatter(data: Array, where: tuple[Array, ...], updates: Array, reduction: Reduction) -> Array:
    result = data.copy()
    if reduction == "none":
        result[where] = updates
    else:
        _COMBINE[reduction].at(result, where, updates)
    return result


@dataclass(frozen=True)
class _Lookup(Op):
    def flops(self, data: TensorType, indices: TensorType) -> int:
        return 0


@dataclass(frozen=True)
class Gather(_Lookup):
    """Pick slices of `data` along `axis`."""

    axis: int = 0

    def infer(self, data: TensorType, indices: TensorType) -> TensorType:
        _expect_indices(indices)
        return data.with_shape(data.shape[: self.axis] + indices.shape + data.shape[self.axis + 1 :])

    def parts_read(self, data: TensorType, indices: TensorType) -> tuple[TensorType, ...]:
        return self.infer(data, indices), indices

    def reference(self, data: Array, indices: Array) -> Array:
        where: Any = (*(slice(None),) * self.axis, _checked(indices, data.shape[self.axis]), ...)
        return data[where]


@dataclass(frozen=True)
class GatherElements(_Lookup):
    """Each index replaces its own coordinate along `axis`."""

    axis: int = 0

    def infer(self, data: TensorType, indices: TensorType) -> TensorType:
        _expect_indices(indices)
        expect_rank(indices, data.rank, "the indices")
        return data.with_shape(indices.shape)

    def requires(self, data: TensorType, indices: TensorType) -> Iterator[Check]:
        return _other_axes_fit(data, indices, self.axis)

    def reference(self, data: Array, indices: Array) -> Array:
        return data[_along(indices, self.axis, data.shape[self.axis])]


@dataclass(frozen=True)
class GatherND(_Lookup):
    """The last axis of `indices` holds coordinates into the axes of `data` that follow the shared batch axes."""

    batch_dims: int = 0

    def infer(self, data: TensorType, indices: TensorType) -> TensorType:
        length = _tuple_length(data, indices, self.batch_dims)
        return data.with_shape(indices.shape[:-1] + data.shape[self.batch_dims + length :])

    def requires(self, data: TensorType, indices: TensorType) -> Iterator[Check]:
        for axis in range(self.batch_dims):
            yield Check(indices.shape[axis], "==", data.shape[axis], f"batch dimension {axis} of the indices")

    def reference(self, data: Array, indices: Array) -> Array:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims]
        picks = [_checked(indices[..., i], data.shape[self.batch_dims + i]) for i in range(indices.shape[-1])]
        shape = indices.shape[:-1] + data.shape[self.batch_dims + len(picks) :]
        where: Any = (*batch, *picks, ...)
        return np.broadcast_to(data[where], shape)


@dataclass(frozen=True)
class ScatterElements(Op):
    """The inverse of `GatherElements`, on a copy of `data`. Of two updates to one place, the later wins."""

    axis: int = 0
    reduction: Reduction = "none"

    def infer(self, data: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _expect_indices(indices)
        expect_same_dtype(data, updates)
        expect_rank(indices, data.rank, "the indices")
        expect_rank(updates, data.rank, "the updates")
        return data

    def requires(self, data: TensorType, indices: TensorType, updates: TensorType) -> Iterator[Check]:
        yield from _other_axes_fit(data, indices, self.axis)
        for axis, (given, wanted) in enumerate(zip(updates.shape, indices.shape)):
            yield Check(given, "==", wanted, f"dimension {axis} of the updates")

    def reference(self, data: Array, indices: Array, updates: Array) -> Array:
        return _scatter(data, _along(indices, self.axis, data.shape[self.axis]), updates, self.reduction)


@dataclass(frozen=True)
class ScatterND(Op):
    """The inverse of `GatherND`, on a copy of `data`. Of two updates to one place, the later wins."""

    reduction: Reduction = "none"

    def infer(self, data: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        expect_same_dtype(data, updates)
        expect_rank(updates, GatherND().infer(data, indices).rank, "the updates")
        return data

    def requires(self, data: TensorType, indices: TensorType, updates: TensorType) -> Iterator[Check]:
        for axis, (given, wanted) in enumerate(zip(updates.shape, GatherND().infer(data, indices).shape)):
            yield Check(given, "==", wanted, f"dimension {axis} of the updates")

    def reference(self, data: Array, indices: Array, updates: Array) -> Array:
        picks = tuple(_checked(indices[..., i], data.shape[i]) for i in range(indices.shape[-1]))
        return _scatter(data[None], (np.zeros(indices.shape[:-1], np.int64), *picks), updates, self.reduction)[0, ...]
