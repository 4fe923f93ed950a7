"""Locals that can be assigned to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

from sporeling.backends.cpu.ir.memory import Pointer
from sporeling.backends.cpu.ir.values import Val

if TYPE_CHECKING:
    from sporeling.backends.cpu.ir.function import Function

T = TypeVar("T", Val, Pointer)


class Variable(Generic[T]):
    """A mutable local; LLVM keeps it in a register."""

    def __init__(self, function: Function, initial: T) -> None:
        self._function = function
        self._sample: T = initial
        self._type = initial.type if isinstance(initial, Val) else "ptr"
        self._slot = function.assign(f"alloca {self._type}", at_entry=True)
        self.value = initial

    @property
    def value(self) -> T:
        ref = self._function.assign(f"load {self._type}, ptr {self._slot}")
        if isinstance(self._sample, Val):
            return Val(self._function, ref, self._sample.dtype, self._sample.lanes)
        return Pointer(self._function, ref, self._sample.dtype)

    @value.setter
    def value(self, new: T) -> None:
        self._function.emit(
            f"store {self._sample.like(new) if isinstance(self._sample, Val) else new}, ptr {self._slot}"
        )
