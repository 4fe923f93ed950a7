"""Reads FlatBuffers, checking every offset before it is followed. Vectors are NumPy views of the buffer."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sporeling.errors import ModelError
from sporeling.graph import Array
from sporeling.limits import allowance

_U16, _I32, _U32 = struct.Struct("<H"), struct.Struct("<i"), struct.Struct("<I")
_TABLE_BYTES = 32  # what a table counts as, however few fields it has


class Table:
    """Fields are named by slot, their zero-based number in the schema. An absent vector or text reads as empty."""

    __slots__ = ("_data", "_slots", "_start", "_vtable")

    def __init__(self, data: memoryview, start: int) -> None:
        self._data, self._start = data, start
        self._vtable = start - _number(data, start, _I32)
        self._slots = (_number(data, self._vtable, _U16) - 4) // 2

    @classmethod
    def root(cls, data: memoryview) -> Table:
        return cls(data, _number(data, 0, _U32))

    def has(self, slot: int) -> bool:
        return self._field(slot) != 0

    def scalar(self, slot: int, dtype: DTypeLike, default: Any = 0) -> Any:
        """A Python number or bool."""
        field = self._field(slot)
        return _array(self._data, field, 1, dtype).item() if field else default

    def vector(self, slot: int, dtype: DTypeLike) -> Array:
        """Many tables may point to one vector, so its items are counted. Bytes are counted where they are copied."""
        if not (start := self._target(slot)):
            return np.empty(0, dtype)
        items = _array(self._data, start + 4, _number(self._data, start, _U32), dtype)
        if items.dtype != np.uint8:
            allowance().tables.spend(items.nbytes)
        return items

    def text(self, slot: int) -> str:
        return copied(self.vector(slot, np.uint8)).decode(errors="replace")

    def table(self, slot: int) -> Table | None:
        start = self._target(slot)
        return Table(self._data, start) if start else None

    def tables(self, slot: int) -> list[Table]:
        starts = self._starts(slot)
        allowance().tables.spend(_TABLE_BYTES * len(starts))
        return [Table(self._data, start) for start in starts.tolist()]

    def count(self, slot: int) -> int:
        """Of the tables in a vector."""
        return len(self.vector(slot, np.uint32))

    def column(self, slot: int, inner_slot: int, dtype: DTypeLike, default: Any = 0) -> Array:
        """The scalar `inner_slot` of every table in a vector of tables, read at once."""
        starts = self._starts(slot)
        vtables = starts - _pick(self._data, starts, np.int32)
        entry = 4 + 2 * inner_slot
        listed = _pick(self._data, vtables, np.uint16) >= entry + 2
        offsets = np.zeros(len(starts), np.int64)
        offsets[listed] = _pick(self._data, vtables[listed] + entry, np.uint16)
        values = np.full(len(starts), default, dtype)
        values[offsets != 0] = _pick(self._data, (starts + offsets)[offsets != 0], dtype)
        return values

    def _field(self, slot: int) -> int:
        offset = _number(self._data, self._vtable + 4 + 2 * slot, _U16) if slot < self._slots else 0
        return offset and self._start + offset

    def _target(self, slot: int) -> int:
        field = self._field(slot)
        return field and field + _number(self._data, field, _U32)

    def _starts(self, slot: int) -> Array:
        offsets = self.vector(slot, np.uint32)
        return self._target(slot) + 4 + 4 * np.arange(len(offsets), dtype=np.int64) + offsets


def copied(raw: Array) -> bytes:
    allowance().tables.spend(len(raw))
    return raw.tobytes()


def _check(data: memoryview, start: int, size: int) -> None:
    if start < 0 or start + size > len(data):
        raise ModelError(f"the file is cut short or damaged: it has {len(data)} bytes, and refers to {size} at {start}")


def _number(data: memoryview, start: int, layout: struct.Struct) -> int:
    _check(data, start, layout.size)
    return int(layout.unpack_from(data, start)[0])


def _array(data: memoryview, start: int, count: int, dtype: DTypeLike) -> Array:
    _check(data, start, count * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype, count, start)


def _pick(data: memoryview, starts: Array, dtype: DTypeLike) -> Array:
    size = np.dtype(dtype).itemsize
    for start in (starts.min(), starts.max()) if len(starts) else ():
        _check(data, int(start), size)
    return np.frombuffer(data, np.uint8)[starts[:, None] + np.arange(size)].view(dtype).ravel()
