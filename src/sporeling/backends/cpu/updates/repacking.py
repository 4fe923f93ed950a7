"""Packs the weights of a program so that its successor need only pack those that have changed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from sporeling.backends.cpu.driver.heap import ALIGNMENT
from sporeling.backends.cpu.driver.memory import Weights
from sporeling.backends.cpu.updates.patching import patched
from sporeling.backends.lineage import Lineage
from sporeling.backends.lowering.views import Buffer
from sporeling.graph import Array
from sporeling.runtime.signature import dtype_named


class Ledger(NamedTuple):
    """Where the constants of a program lie. What they were made from is told by fingerprints."""

    slots: list[tuple[int, int]]  # offset and room, in the order of first use
    packed: dict[bytes, tuple[int, str, tuple[int, ...]]]  # slot, element type and shape
    findings: dict[bytes, tuple[int, ...]]


class Repacking(Weights):
    """A constant takes the place of its predecessor, so that neither the code nor the other constants move."""

    def __init__(self, lineage: Lineage, before: Ledger | None = None, memory: memoryview | None = None) -> None:
        super().__init__()
        self.ledger, self._before = Ledger([], {}, {}), before or Ledger([], {}, {})
        self._lineage, self._memory = lineage, memory
        self._size = max((offset + room for offset, room in self._before.slots), default=0)
        self._fingerprints: dict[Buffer, bytes] = {}
        self._free = set(range(len(self._before.slots)))
        self._next = 0

    def recall(self, key: Hashable) -> Array | None:
        """What the predecessor packed for an equal key."""
        if self._memory is None or (found := self._before.packed.get(self._lineage.fingerprint(key))) is None:
            return None
        slot, dtype, shape = found
        return np.ndarray(shape, dtype_named(dtype), self._memory, self._before.slots[slot][0])

    def note(self, key: Hashable, buffer: Buffer) -> None:
        self._fingerprints[buffer] = self._lineage.fingerprint(key)

    def finding(self, key: Hashable, find: Callable[[], tuple[int, ...]]) -> tuple[int, ...]:
        if not (fingerprint := self._lineage.fingerprint(key)):
            return find()
        self.ledger.findings[fingerprint] = found = self._before.findings.get(fingerprint) or find()
        return found

    def offset_of(self, buffer: Buffer) -> int:
        if buffer not in self._offsets:
            assert buffer.data is not None
            room, fingerprint = -(-buffer.data.nbytes // ALIGNMENT) * ALIGNMENT, self._fingerprints.get(buffer, b"")
            own = self._before.packed[fingerprint][:1] if fingerprint in self._before.packed else ()
            for slot in (self._next, *own):
                if slot in self._free and self._before.slots[slot][1] == room:
                    self._free.remove(slot)
                    self._offsets[buffer], self._next = self._before.slots[slot][0], slot + 1
                    break
            if fingerprint:
                self.ledger.packed[fingerprint] = len(self.ledger.slots), buffer.data.dtype.name, buffer.data.shape
            self.ledger.slots.append((super().offset_of(buffer), room))
        return self._offsets[buffer]

    def gather(self) -> memoryview:
        if self._memory is None:
            return super().gather()
        parts = {
            offset: data for buffer, offset in self._offsets.items() if (data := buffer.data) is not None and data.size
        }
        return patched(self._memory, parts, self._size + ALIGNMENT)
