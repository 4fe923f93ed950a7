"""What the runtime needs of macOS that `os` and `mmap` do not offer."""

from __future__ import annotations

import ctypes
import gc
import mmap
import operator
from functools import cache, partial
from typing import Any

_MAP_JIT = 0x800


@cache
def library() -> Any:
    return ctypes.CDLL(None)


def sysctl(name: str) -> bytes:
    """Empty if the system does not know the name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    status = library().sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if status else value.raw[: size.value]


def jit_memory(code: bytes) -> mmap.mmap | None:
    """An executable copy, in the way that a hardened application with the `allow-jit` entitlement must take.

    None if that is refused: one with `allow-unsigned-executable-memory` may use ordinary pages instead.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_JIT
    try:
        protect = library().pthread_jit_write_protect_np
        memory = mmap.mmap(-1, len(code), flags, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    except (AttributeError, OSError):
        return None
    # While a thread may write to such pages, it cannot execute any. So no finaliser or signal handler may come between.
    steps = partial(protect, 0), partial(memory.write, code), partial(protect, 1)
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        list(map(operator.call, steps))
    finally:
        if was_collecting:
            gc.enable()
    library().sys_icache_invalidate(ctypes.byref(ctypes.c_char.from_buffer(memory)), ctypes.c_size_t(len(code)))
    return memory
