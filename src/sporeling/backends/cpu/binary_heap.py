"""A binary heap of int64 items in memory, with which kernels sort and select in O(n log n)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sporeling.backends.cpu.ir import Function, Index, Pointer, Val


def sort_key(x: Val) -> Val:
    """An integer in the order of `x`. Both zeros are one key, and all NaNs the largest."""
    if not x.is_float:
        return x
    f, bits = x.function, x.bits_as(np.dtype(f"i{x.dtype.itemsize}"))
    largest = np.iinfo(bits.dtype).max
    return f.select(x.ne(x), largest, f.select(bits < 0, -(bits & largest), bits))


@dataclass(frozen=True)
class Heap:
    """`outranks(a, b)` must be a strict order without ties. The first item outranks all others."""

    f: Function
    items: Pointer
    outranks: Callable[[Val, Val], Val]

    def arrange(self, size: Index) -> None:
        with self.f.loop(size // 2) as done:
            place = size // 2 - 1 - done
            self.sink(self.items.load(place), size, place)

    def sink(self, item: Val, size: Index, start: Index = 0) -> None:
        """Put `item` in place of the one at `start`."""
        f, items = self.f, self.items
        place = f.variable(f.index(start))
        with f.forever() as leave_if:
            left = place.value * 2 + 1
            leave_if(left >= size)
            right = f.minimum(left + 1, size - 1)
            child = f.select(self.outranks(items.load(right), items.load(left)), right, left)
            leave_if(self.outranks(item, items.load(child)))
            items.store(items.load(child), place.value)
            place.value = child
        items.store(item, place.value)

    def pop(self, size: Index) -> Val:
        """Take the first of `size` items, and leave it behind the others."""
        first = self.items.load()
        self.sink(self.items.load(size - 1), size - 1)
        self.items.store(first, size - 1)
        return first

    def sort(self, size: Index) -> None:
        """Turn the heap into a list that ends with its first item."""
        with self.f.loop(size) as done:
            self.pop(size - done)
