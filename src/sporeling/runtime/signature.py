"""What a model takes and gives, in a form that needs no graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sporeling.errors import InputError
from sporeling.runtime.records import Record


class Port(Record):
    """An input or an output. A free dimension is a `str`; the shape is None if even the rank is open.

    For a list, `dtype` and `shape` are those of its items. Where a file says nothing of a value, `dtype` is None.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None
    is_list: bool = False
    is_optional: bool = False

    def describe(self) -> str:
        tensor = describe_tensor(self.dtype, self.shape)
        return "optional " * self.is_optional + "list of " * self.is_list + tensor

    def mismatch(self, given: str) -> InputError:
        return InputError(f"input {self.name!r}: expected {self.describe()}, got {given}")

    def check_shape(self, shape: tuple[int, ...], where: str = "") -> None:
        if self.shape is None:
            return
        if len(shape) != len(self.shape):
            detail = f"rank {len(shape)}, not {len(self.shape)}"
        else:
            pairs = enumerate(zip(shape, self.shape))
            detail = ", ".join(f"axis {i} is {a}, not {b}" for i, (a, b) in pairs if isinstance(b, int) and a != b)
        if detail:
            raise self.mismatch(f"{describe_tensor(self.dtype, shape)}{where} ({detail})")

    def to_record(self) -> list[Any]:
        return [self.name, None if self.dtype is None else self.dtype.name, *self[2:]]

    @classmethod
    def from_record(cls, record: list[Any]) -> Port:
        name, dtype, shape, *flags = record
        return cls(name, dtype and dtype_named(dtype), None if shape is None else tuple(shape), *flags)


def check_names(ports: Sequence[Port], given: Iterable[Any]) -> None:
    names = [port.name for port in ports]
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"the model has no input {', '.join(map(repr, unknown))}; its inputs are {names}")


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))


def describe_dtype(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OUST" else dtype.name


def describe_tensor(dtype: np.dtype[Any] | None, shape: tuple[int | str, ...] | None) -> str:
    if dtype is None:
        return "any value"
    return describe_dtype(dtype) + ("[...]" if shape is None else f"[{', '.join(map(str, shape))}]")
