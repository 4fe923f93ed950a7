"""Lays out the arena of a graph, and the constants of a program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from sporeling.backends.cpu.driver.heap import ALIGNMENT
from sporeling.backends.lowering.regions import Lifetime, Region, plan_regions
from sporeling.backends.lowering.views import Buffer
from sporeling.runtime.native_code import prefer_huge_pages, private_memory


def plan_arena(lifetimes: Mapping[Buffer, Lifetime], private: Mapping[Buffer, tuple[int, Lifetime]]) -> list[Region]:
    """A `private` buffer lives within one branch of a fork. It shares only with those of branches of that number."""
    lanes: dict[int | None, dict[Buffer, Lifetime]] = defaultdict(dict)
    for buffer, lifetime in lifetimes.items():
        lane, own = private.get(buffer, (None, lifetime))
        lanes[lane][buffer] = own
    return [region for lane in lanes.values() for region in plan_regions(lane)]


class Weights:
    """The constants that launches use, in the order of their first use."""

    def __init__(self) -> None:
        self._offsets: dict[Buffer, int] = {}
        self._size = 0

    def offset_of(self, buffer: Buffer) -> int:
        if buffer not in self._offsets:
            assert buffer.data is not None
            self._offsets[buffer] = self._size
            self._size += -(-buffer.data.nbytes // ALIGNMENT) * ALIGNMENT
        return self._offsets[buffer]

    def gather(self) -> memoryview:
        """Move the data out of the buffers one by one, so that it is never held twice."""
        memory = private_memory(self._size + ALIGNMENT)
        prefer_huge_pages(memory)
        for buffer, offset in self._offsets.items():
            data, buffer.data = buffer.data, None
            assert data is not None
            np.ndarray(data.shape, data.dtype, memory, offset)[...] = data
        return memoryview(memory).toreadonly()
