"""Typed pointers. Offsets and strides count elements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from sporeling.backends.cpu.ir.shuffles import pick_lanes
from sporeling.backends.cpu.ir.values import Index, Val, mangled, type_name
from sporeling.graph.types import BOOL, INT32, INT64, DType

if TYPE_CHECKING:
    from sporeling.backends.cpu.ir.function import Function

Count: TypeAlias = "Index | None"  # how many lanes of a vector are in use, at least one; None for all

_BYTE = np.dtype(np.uint8)


class Pointer:
    """Partial loads and stores touch nothing past their `count`; lanes that are not loaded hold zero."""

    __slots__ = ("dtype", "function", "ref")

    def __init__(self, function: Function, ref: str, dtype: DType) -> None:
        self.function, self.ref, self.dtype = function, ref, dtype

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def _stored(self) -> DType:
        return _BYTE if self.dtype == BOOL else self.dtype

    def __add__(self, offset: Index) -> Pointer:
        if not isinstance(offset, Val) and offset == 0:
            return self
        text = f"getelementptr {type_name(self._stored)}, {self}, {self.function.index(offset)}"
        return Pointer(self.function, self.function.assign(text), self.dtype)

    def of(self, dtype: DType) -> Pointer:
        """The same address, holding another type."""
        return Pointer(self.function, self.ref, dtype)

    def opaque(self) -> Pointer:
        """The same address, but LLVM cannot see how it came about, and so will not work it out again inside a loop."""
        return Pointer(self.function, self.function.assign(f'call ptr asm "", "=r,0"({self})'), self.dtype)

    def as_base(self) -> Pointer:
        """For several loads in a loop. 32-bit NEON has no offsets, and LLVM would keep a register for each address."""
        return self.opaque() if self.function.target.pointer_bytes == 4 else self

    @property
    def address(self) -> Val:
        return self.function.value(f"ptrtoint {self} to i64", INT64)

    def load(self, offset: Index = 0, lanes: int = 1, count: Count = None, stride: Index = 1) -> Val:
        if self.dtype == BOOL:
            return self.of(_BYTE).load(offset, lanes, count, stride).ne(0)
        at = self + offset
        if lanes == 1 or stride == 0:
            return at._read(1).splat(lanes)
        if isinstance(count, int) and count < lanes and stride in (1, -1):
            return at.load(0, count, None, stride).resized(lanes)
        if stride == -1 and not isinstance(count, Val):
            return (at + (1 - lanes))._read(lanes).shuffle(range(lanes)[::-1])
        if isinstance(stride, int) and 2 <= stride <= min(4, lanes) and count is None:
            # Whole vectors, the last of which ends at the last element wanted.
            starts = [min(part * lanes, (lanes - 1) * (stride - 1)) for part in range(stride)]
            places = [lane * stride // lanes for lane in range(lanes)]
            picks = [part * lanes + lane * stride - starts[part] for lane, part in enumerate(places)]
            return pick_lanes([(at + start)._read(lanes) for start in starts], picks)
        if stride != 1:
            result = self.function.constant(0, self.dtype, lanes)
            for lane, element in at._elements(lanes, count, stride):
                result = result.with_lane(lane, element._read(1))
            return result
        if not isinstance(count, Val):
            return at._read(lanes)
        zero = self.function.constant(0, self.dtype, lanes)
        name = f"llvm.masked.load.{mangled(self.dtype, lanes)}.p0"
        return self.function.call_for(zero, name, at, self.function.first_lanes(count, lanes), zero)

    def store(self, value: Val, offset: Index = 0, count: Count = None, stride: Index = 1) -> None:
        if value.dtype != self.dtype:
            raise TypeError(f"cannot store {value.dtype} through a pointer to {self.dtype}")
        at, value = self + offset, value.to(self._stored)
        if value.lanes > 1 and stride != 1:
            for lane, element in at._elements(value.lanes, count, stride):
                element._write(value.lane(self.function.minimum(lane, count - 1) if isinstance(count, Val) else lane))
        elif value.lanes > 1 and isinstance(count, Val):
            name = f"llvm.masked.store.{mangled(value.dtype, value.lanes)}.p0"
            self.function.call(name, value, at, self.function.first_lanes(count, value.lanes))
        else:
            at._write(value.resized(min(count, value.lanes)) if isinstance(count, int) else value)

    def load_pointer(self, offset: Index, dtype: DType) -> Pointer:
        """Read an entry of a table of addresses, whose own type is int64."""
        return Pointer(self.function, self.function.assign(f"load ptr, {self + offset}"), dtype)

    def store_pointer(self, pointer: Pointer, offset: Index = 0) -> None:
        if self.function.target.pointer_bytes < INT64.itemsize:  # the whole entry, which may be read as a number
            return (self + offset).of(INT64).store(pointer.address)
        self.function.emit(f"store {pointer}, {self + offset}")

    def prefetch(self, offset: Index = 0, *, level: int = 1) -> None:
        """Hint that an address, valid or not, will be read from the cache of this `level`."""
        flags = (self.function.constant(flag, INT32) for flag in (0, 4 - level, 1))
        self.function.call("llvm.prefetch.p0", self + offset, *flags)

    def _elements(self, lanes: int, count: Count, stride: Index) -> Iterator[tuple[int, Pointer]]:
        # Lanes past a run-time count repeat the last one, which needs no branch.
        for lane in range(min(count, lanes) if isinstance(count, int) else lanes):
            position = self.function.minimum(lane, count - 1) if isinstance(count, Val) else lane
            yield lane, self + position * stride

    @property
    def _alignment(self) -> int:
        """Kernels move neighbouring bytes as one integer, and 32-bit NEON faults where a promise is broken."""
        may_be_bytes = self.function.target.pointer_bytes == 4 and self.dtype.kind in "iu" and self.dtype.itemsize <= 4
        return 1 if may_be_bytes else self.dtype.itemsize

    def _read(self, lanes: int) -> Val:
        f = self.function
        # Bytes that 32-bit Arm widens as it loads them would pass through the stack, to be aligned.
        is_hidden = f.target.pointer_bytes == 4 and self.dtype.itemsize == 1
        if is_hidden and lanes == 4:
            return f.withheld(self.of(INT32)._read(1).splat(2)).bits_as(self.dtype).resized(lanes)
        value = f.value(f"load {type_name(self.dtype, lanes)}, {self}, align {self._alignment}", self.dtype, lanes)
        return f.withheld(value) if is_hidden and lanes == 8 else value

    def _write(self, value: Val) -> None:
        self.function.emit(f"store {value}, {self}, align {self._alignment}")
