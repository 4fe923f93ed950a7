"""The records of the C interface, as generated code reads them. `header.py` declares the same ones for C.

Every field takes the room of a pointer, so one set of positions serves all targets.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sporeling.backends.cpu.ir import Function, Index, Pointer, Val, linkage
from sporeling.backends.cpu.ir.system import BYTE, words
from sporeling.graph.types import INT32, INT64
from sporeling.runtime.signature import Port

OK, TOO_SMALL, BAD_INPUT, RUN_FAILED, WRONG_CPU, BAD_WEIGHTS = range(6)
HIGHEST_RANK = 16
MESSAGE_BYTES = 512


class _Record:
    def __init__(self, start: Pointer) -> None:
        self.start = start.of(np.dtype(f"u{start.function.target.pointer_bytes}"))

    def _size(self, field: int) -> Val:
        return self.start.load(field).to(INT64)

    def _int(self, field: int) -> Pointer:
        return (self.start + field).of(INT32)


class Buffer(_Record):
    """`sporeling_buffer`"""

    FIELDS = 3

    @property
    def data(self) -> Val:
        return self._size(0)

    @property
    def capacity(self) -> Val:
        """0 without data."""
        f = self.start.function
        return f.select(self.data.eq(0), 0, f.minimum(self.start.load(1).to(np.dtype("u8")), 2**62).to(INT64))

    def ask_for(self, size: Index) -> None:
        """Set `bytes`, or get as near as a `size_t` can."""
        f = self.start.function
        most = min(np.iinfo(self.start.dtype).max, 2**63 - 1)
        self.start.store(f.minimum(f.index(size), most).to(self.start.dtype), 2)


class Tensor(Buffer):
    """`sporeling_tensor`"""

    def __init__(self, array: Pointer, index: Index) -> None:
        super().__init__(array.of(BYTE) + index * (4 * array.function.target.pointer_bytes + 8 * HIGHEST_RANK))
        self.rank, self.shape = self._int(3), (self.start + 4).of(INT64)


class Context(_Record):
    """`sporeling_context`"""

    def __init__(self, start: Pointer) -> None:
        super().__init__(start)
        self.workspace, self.state, self.weights = (Buffer(self.start + place * Buffer.FIELDS) for place in range(3))
        self.threads = self._int(3 * Buffer.FIELDS)
        self.message = (self.threads + 1).of(BYTE)


class Described(_Record):
    """`sporeling_port`"""

    FIELDS = 6

    def __init__(self, array: Pointer, index: Index) -> None:
        super().__init__(array.of(BYTE) + index * (self.FIELDS * array.function.target.pointer_bytes))

    name = property(lambda self: self._size(0))
    element_bytes = property(lambda self: self._size(2))
    rank = property(lambda self: self._size(3))
    shape = property(lambda self: words(self._size(4)))


def described(f: Function, ports: Sequence[Port]) -> Pointer:
    """An array of `sporeling_port`."""
    fields: list[Pointer | int | None] = []
    for name, dtype, shape, *_ in ports:
        assert dtype is not None and shape is not None
        sizes = np.array([-1 if isinstance(dim, str) else dim for dim in shape], "<i8")
        names = [linkage.text(f, dim) if isinstance(dim, str) else None for dim in shape]
        fields += [linkage.text(f, name), linkage.text(f, dtype.name), dtype.itemsize, len(shape)]
        fields += [linkage.data(f, sizes.tobytes()), linkage.record(f, names)]
    return linkage.record(f, fields)
