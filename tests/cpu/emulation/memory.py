"""Memory that this process and every emulator see at the same address, so pointers into it need no translation."""

import ctypes
import mmap
import os
import weakref
from collections import defaultdict
from functools import cache

import numpy as np

# An address that 32 bits reach is free only early in a process.
START = 0x8000_0000 if os.environ.get("EMULATE", "").startswith("neon32") else 0x2000_0000_0000
SIZE = 1792 << 20  # Bochs takes less than 2 GB
_NORESERVE, _FIXED_NOREPLACE = 0x4000, 0x100000


class _SharedMemory:
    def __init__(self):
        self.file = os.memfd_create("emulator")
        os.ftruncate(self.file, SIZE)
        map_at = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(("mmap", ctypes.CDLL(None)))
        assert map_at(*mapping(self.file)) == START
        self._end, self._free = START, defaultdict(list)

    def zeros(self, size):
        capacity = max(1 << (size - 1).bit_length(), 64)
        if self._free[capacity]:
            address = self._free[capacity].pop()
            ctypes.memset(address, 0, size)
        else:
            address = self._end + -self._end % min(capacity, mmap.PAGESIZE)
            self._end = address + capacity
            assert self._end <= START + SIZE
        owner = (ctypes.c_char * capacity).from_address(address)
        weakref.finalize(owner, self._free[capacity].append, address)
        return np.ndarray(size, np.uint8, owner)


def mapping(file):
    """The arguments of `mmap`."""
    flags = mmap.MAP_SHARED | _NORESERVE | _FIXED_NOREPLACE
    return START, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, flags, file, 0


_shared_memory = cache(_SharedMemory)


def shared_file():
    return _shared_memory().file


def shared_bytes(size):
    """Zeros that every emulator sees."""
    return _shared_memory().zeros(size)


def is_shared(array):
    return START <= array.ctypes.data < START + SIZE


def shared_copy(data):
    source = np.frombuffer(data, np.uint8)
    copy = shared_bytes(source.size)
    copy[:] = source
    return copy
