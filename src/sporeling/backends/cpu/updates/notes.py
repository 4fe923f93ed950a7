"""What is kept beside a program for the sake of its successor. No run reads it."""

from __future__ import annotations

import marshal
import zlib
from typing import NamedTuple

from sporeling.backends.cpu.toolchain.compiler import Compiled
from sporeling.backends.cpu.updates.repacking import Ledger


class Notes(NamedTuple):
    machine: str
    objects: list[Compiled]
    ledger: Ledger

    def to_bytes(self) -> bytes:
        data = marshal.dumps((self.machine, [tuple(each) for each in self.objects], tuple(self.ledger)))
        return _checksum(data) + data

    @staticmethod
    def of(data: bytes | memoryview) -> Notes | None:
        """None if there are none, or they are damaged: the cache checks only what every start reads."""
        if len(data) <= 4 or _checksum(data[4:]) != data[:4]:
            return None
        machine, objects, ledger = marshal.loads(data[4:])
        return Notes(machine, [Compiled(*each) for each in objects], Ledger(*ledger))


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)
