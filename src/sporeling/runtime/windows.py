"""What the runtime needs of Windows that `os` and `mmap` do not offer."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable
from ctypes import byref, c_size_t, c_uint32, c_void_p
from functools import cache, partial
from typing import Any

_COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
_READ_WRITE, _EXECUTE_READ = 0x04, 0x20
_THIS_PROCESS, _THIS_THREAD = c_void_p(-1), c_void_p(-2)
_CPU_SET = struct.Struct("<II4xHB3xB")  # size, type, processor group, number in the group, efficiency class


@cache
def _kernel32() -> Any:
    library = ctypes.CDLL("kernel32", use_last_error=True)  # our own object: others set their own prototypes
    library.VirtualAlloc.restype = library.SetThreadAffinityMask.restype = c_size_t
    return library


def _checked(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())  # type: ignore[attr-defined, unused-ignore]
    return result


class Pages:
    __slots__ = ("_free", "address")

    def __init__(self, address: int) -> None:
        self.address = address
        self._free = partial(_kernel32().VirtualFree, c_void_p(address), c_size_t(0), _RELEASE)
        # In a cycle, the collector would finalise this before the states that call the code as they die.
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(self))

    def __del__(self) -> None:
        self._free()


def executable(code: bytes) -> Pages:
    system, size = _kernel32(), c_size_t(len(code))
    pages = Pages(_checked(system.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)))
    start = c_void_p(pages.address)
    ctypes.memmove(start, code, len(code))
    _checked(system.VirtualProtect(start, size, _EXECUTE_READ, byref(c_uint32())))
    system.FlushInstructionCache(_THIS_PROCESS, start, size)
    return pages


def allowed_cores() -> set[int]:
    """In the process's own processor group. None are named if it has threads in several."""
    mask = c_size_t()
    _kernel32().GetProcessAffinityMask(_THIS_PROCESS, byref(mask), byref(c_size_t()))
    return _cores_in(mask.value)


def move_thread(cores: Iterable[int]) -> set[int]:
    """Gives the cores that the calling thread had."""
    mask = c_size_t(sum(1 << core for core in cores))
    return _cores_in(_checked(_kernel32().SetThreadAffinityMask(_THIS_THREAD, mask)))


def core_speeds() -> dict[int, int]:
    """Windows gives only an order, so each class counts twice as much as the one below."""
    records, length = ctypes.create_string_buffer(1 << 16), c_uint32()
    if not _kernel32().GetSystemCpuSetInformation(records, len(records), byref(length), _THIS_PROCESS, 0):
        return {}
    speeds, offset = {}, 0
    while offset < length.value:
        size, type_, group, core, rank = _CPU_SET.unpack_from(records, offset)
        if type_ == group == 0:
            speeds[core] = 1 << rank
        offset += size
    return speeds


def _cores_in(mask: int) -> set[int]:
    return {core for core in range(64) if mask >> core & 1}
