"""What a native program keeps for one context, and how values get into its heap and out again."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from sporeling.errors import RunError
from sporeling.runtime import native_layout as layout
from sporeling.runtime.native_code import address_of, private_memory
from sporeling.runtime.records import Record

Word = ctypes.c_int64

_WORTH_GIVING_BACK = 16 << 20  # bytes in one block
_OVERSIZE = 4


class Heap(Record):
    """The entries of a program that manage its memory. Each takes the address of a state first."""

    allocate: Callable[[int, int], int]
    release: Callable[[int, int], None]
    clear: Callable[[int], None]
    code: object  # kept mapped for as long as a state may need it


def words_at(address: int, count: int) -> Any:
    return (Word * count).from_address(address)


def array_at(address: int, dtype: Any, shape: tuple[int, ...]) -> Any:
    """An array over native memory, without a copy."""
    memory: Any = (ctypes.c_char * (1 << 60)).from_address(address)
    return np.ndarray(shape, dtype, memory)


class State:
    """With a `lender`, it works in that state's words and blocks, and never at the same time as another that does."""

    enter: Callable[[tuple[Any, ...]], int]  # runs the program in this state, on its context's cores

    def __init__(self, heap: Heap, lender: State | None = None) -> None:
        self._heap, self._lender = heap, lender
        start = -(-layout.STATE_WORDS // layout.WORKER_WORDS) * layout.WORKER_WORDS
        size = 8 * (start + layout.WORKER_WORDS * layout.MOST_THREADS)
        self._memory: Any = lender._memory if lender else private_memory(size)
        self.address = address_of(self._memory)
        self.pointer = ctypes.c_void_p(self.address)
        self.words = words_at(self.address, layout.STATE_WORDS)
        self.words[layout.WORKERS] = self.address + 8 * start
        self.input_shapes: list[Any] | None = None  # those for which `results` holds
        self.results: list[tuple[tuple[int, ...], Any]] = []  # the shape and the type of each array to allocate
        self.callback: object = None
        self._peak = 0  # the largest block that a run has asked for since the heap was empty
        self.own_words: dict[int, int] = {}  # those that differ between the programs that share a lender

    def __del__(self) -> None:
        if self._lender is None:
            self.clear()

    def clear(self) -> None:
        """Give all memory back to the system."""
        self._heap.clear(self.address)
        self._peak = 0

    def trim(self) -> None:
        """After a run: give the memory back if it was taken for far larger inputs."""
        needed, self.words[layout.LARGEST_REQUEST] = self.words[layout.LARGEST_REQUEST], 0
        if needed > self._peak:
            self._peak = needed
        elif self._peak > _WORTH_GIVING_BACK and self._peak > _OVERSIZE * needed:
            self.clear()

    def store(self, value: Any) -> int:
        """A new block with a copy of an array or a list; 0 for None."""
        if value is None:
            return 0
        if isinstance(value, list):
            items = [self.store(item) for item in value]
            block = self._allocate(8 * len(items), [layout.LIST, len(items)])
            words_at(block, len(items))[:] = items
            return block
        if value.ndim > layout.HIGHEST_RANK:
            raise RunError(f"an item of a list has rank {value.ndim}, expected at most {layout.HIGHEST_RANK}")
        block = self._allocate(value.nbytes, [value.ndim, value.nbytes, *value.shape])
        array_at(block, value.dtype, value.shape)[...] = value
        return block

    def fetch(self, block: int, dtype: Any) -> Any:
        """A copy of what `block` holds."""
        if not block:
            return None
        rank, length, *sizes = words_at(block + 8 * layout.RANK, -layout.RANK)
        if rank == layout.LIST:
            return [self.fetch(item, dtype) for item in words_at(block, length)]
        return array_at(block, dtype, tuple(sizes[:rank])).copy()

    def take(self, block: int, dtype: Any) -> Any:
        value = self.fetch(block, dtype)
        self._heap.release(self.address, block)
        return value

    def _allocate(self, size: int, description: list[int]) -> int:
        block = self._heap.allocate(self.address, size)
        if not block:
            raise MemoryError(f"cannot allocate {size} bytes")
        words_at(block + 8 * layout.RANK, len(description))[:] = description
        return block
