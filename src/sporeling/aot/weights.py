"""The packed weights of a compiled model, which its plans share."""

from __future__ import annotations

import hashlib

import numpy as np

from sporeling.backends.cpu.driver.heap import ALIGNMENT
from sporeling.backends.cpu.driver.memory import Weights
from sporeling.backends.lowering.views import Buffer

MAGIC = b"SPORELING WEIGHTS 1\n"
HEADING_BYTES = ALIGNMENT


class DistinctWeights(Weights):
    """Buffers with equal contents lie in one place."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[bytes, Buffer] = {}  # by digest
        self._originals: dict[Buffer, Buffer] = {}

    def offset_of(self, buffer: Buffer) -> int:
        if buffer not in self._originals:
            content = np.ascontiguousarray(buffer.data).reshape(-1).view(np.uint8)
            self._originals[buffer] = self._first.setdefault(hashlib.sha256(content.data).digest(), buffer)
        return super().offset_of(self._originals[buffer])


def heading(weights: memoryview) -> bytes:
    """What stands before them. By it, the code tells its own weights from others."""
    return (MAGIC + hashlib.sha256(weights).digest()).ljust(HEADING_BYTES, b"\0")
