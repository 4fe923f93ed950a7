"""What a session tells a back end, so that a program can take over from the one that it replaces."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from functools import partial
from types import FunctionType

import numpy as np
from numpy.lib.array_utils import byte_bounds

from sporeling.graph import Array, Value
from sporeling.runtime.program import Image

_SMALLEST_TRACED = 1024  # bytes; less is sooner packed again than recognised

current: ContextVar[Lineage | None] = ContextVar("lineage", default=None)


class _Untraceable(Exception):
    pass


class Lineage:
    """`stored` are the weights that are as the file has them. `earlier` has an image for each native stage, or none."""

    def __init__(self, stored: Mapping[str, Array], earlier: Iterable[Image], *, is_updated: bool) -> None:
        self.earlier = iter(earlier)
        self.is_updated = is_updated  # then nothing of the program may go into the cache
        self.images: list[Image] = []  # of the new program, once it is built
        self._stored = dict(stored)  # alive, so that no other array can come to lie at their addresses
        self._spans = sorted((*byte_bounds(x), name) for name, x in stored.items() if x.flags.c_contiguous and x.size)
        self._starts = [start for start, _, _ in self._spans]
        self._contents: dict[Value, object] = {}

    @contextmanager
    def in_effect(self) -> Iterator[Lineage]:
        token = current.set(self)
        try:
            yield self
        finally:
            current.reset(token)

    def fingerprint(self, key: object) -> bytes:
        """Equal in two builds of one file only if `key` is, its constants taken by content. Empty if they are small."""
        constants: list[Value] = []
        try:
            description = _described(key, constants)
        except _Untraceable:
            return b""
        if sum(value.constant().nbytes for value in constants) < _SMALLEST_TRACED:
            return b""
        for value in constants:
            if value not in self._contents:
                self._contents[value] = self._content(value.constant())
        return hashlib.sha256(repr((description, [self._contents[value] for value in constants])).encode()).digest()

    def _content(self, array: Array) -> object:
        """A view of a stored weight is known by its place, without a look at its pages."""
        low, high = byte_bounds(array)
        if place := bisect_right(self._starts, low):
            start, stop, name = self._spans[place - 1]
            if high <= stop:
                return name, array.ctypes.data - start, array.shape, array.strides, array.dtype.name
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        in_memory_order = np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8)
        return hashlib.sha256(in_memory_order.data).digest(), order, array.shape, array.dtype.name


def _described(item: object, constants: list[Value]) -> object:
    """As plain data, with the constants taken out."""
    if isinstance(item, Value):
        if item.data is None or item.data.dtype.hasobject:
            raise _Untraceable
        constants.append(item)
        return ...
    if item is None or isinstance(item, int | float | str | np.number | np.dtype):
        return item
    if isinstance(item, tuple):
        return [_described(part, constants) for part in item]
    if isinstance(item, FunctionType) and item.__closure__ is None:
        return item.__module__, item.__qualname__, item.__code__.co_firstlineno
    if isinstance(item, partial):
        return _described((item.func, item.args, tuple(item.keywords.items())), constants)
    if is_dataclass(item):
        return type(item).__qualname__, [_described(getattr(item, each.name), constants) for each in fields(item)]
    raise _Untraceable
