"""What a value holds. Element types are NumPy's own (with `ml_dtypes`); strings are `object`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sporeling.graph.dims import Dim, Expr, Shape, product, symbols_of

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
STRING = np.dtype(object)


@cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def describe_shape(shape: tuple[Dim | None, ...]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def with_shape(self, shape: Shape | list[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def with_dim(self, axis: int, dim: Dim) -> TensorType:
        return self.with_shape((*self.shape[:axis], dim, *self.shape[axis + 1 :]))

    def __str__(self) -> str:
        return f"{self.dtype}{describe_shape(self.shape)}"


@dataclass(frozen=True, slots=True)
class ListType:
    """A list of tensors. A `None` dimension varies between the items; a `None` shape says nothing of them."""

    dtype: DType
    item_shape: tuple[Dim | None, ...] | None = None
    blank: bool = False  # no item has been put in yet, so the first one decides the shape

    def __str__(self) -> str:
        return f"list of {self.dtype}{'' if self.item_shape is None else describe_shape(self.item_shape)}"


@dataclass(frozen=True, slots=True)
class OptionalType:
    item: TensorType | ListType | UnknownType

    def __str__(self) -> str:
        return f"optional {self.item}"


@dataclass(frozen=True, slots=True)
class UnknownType:
    """A value whose rank, or whole kind, shows only while running. Only NumPy steps can hold one."""

    dtype: DType | None = None

    def __str__(self) -> str:
        return "unknown" if self.dtype is None else f"{self.dtype} of unknown rank"


Type: TypeAlias = TensorType | ListType | OptionalType | UnknownType


def unwrapped(type_: Type) -> TensorType | ListType | UnknownType:
    """What an optional holds; any other type as it is."""
    return type_.item if isinstance(type_, OptionalType) else type_


def symbols_of_type(type_: Type) -> frozenset[Expr]:
    match type_:
        case TensorType(_, shape) | ListType(_, shape):
            return symbols_of(shape or ())
        case OptionalType(item):
            return symbols_of_type(item)
    return frozenset()
