"""Maps linked machine code into this process, and holds the memory of the process's threads."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sporeling.errors import DeviceError
from sporeling.runtime import native_layout as layout
from sporeling.runtime.host import allowed_cores

if sys.platform == "win32":
    _process = ctypes.CDLL("ucrtbase")
    _OTHER_LIBRARIES = ("kernel32", "ntdll")
else:
    _process = ctypes.CDLL(None, use_errno=True)
    _OTHER_LIBRARIES = ("libm.so.6", "libpthread.so.0", "libgcc_s.so.1")


def address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def private_memory(size: int) -> mmap.mmap:
    """Zeroed pages, of which a forked child gets its own copy."""
    if sys.platform == "win32":
        return mmap.mmap(-1, max(size, 1))
    return mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with suppress(OSError, AttributeError):  # only Linux has them for the asking
        memory.madvise(mmap.MADV_HUGEPAGE)


def find_function(name: str) -> int:
    for library in (None, *_OTHER_LIBRARIES):
        try:
            function = (_process if library is None else ctypes.CDLL(library))[name]
        except (AttributeError, OSError):
            continue
        return ctypes.c_size_t.from_address(ctypes.addressof(function)).value
    raise DeviceError(f"generated code needs the function {name!r}, which this system's C library lacks")


class Code:
    """`blob` ends with a table that gets the address of each of `imports`."""

    def __init__(self, blob: bytes, imports: Sequence[str], replacements: Mapping[str, int]) -> None:
        table = (ctypes.c_uint64 * len(imports))(*(replacements.get(name) or find_function(name) for name in imports))
        try:
            self._memory, self.address = _executable(blob[: len(blob) - 8 * len(imports)] + bytes(table))
        except OSError as error:
            raise DeviceError(
                f"cannot make memory executable ({error.strerror}); devices=['reference'] runs on NumPy"
            ) from None


def _executable(code: bytes) -> tuple[object, int]:
    """What keeps a copy of `code` mapped, and its address."""
    if sys.platform == "win32":
        from sporeling.runtime import windows

        return (pages := windows.executable(code)), pages.address
    if sys.platform == "darwin":
        from sporeling.runtime import macos

        if (memory := macos.jit_memory(code)) is not None:
            return memory, address_of(memory)
    memory = private_memory(len(code))
    memory.write(code)
    address = address_of(memory)
    start, size = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
    # The instruction caches of Arm do not follow stores.
    if sys.platform == "darwin":
        macos.library().sys_icache_invalidate(start, size)
    elif os.uname().machine == "aarch64":
        clear = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(find_function("__clear_cache"))
        clear(address, address + len(code))
    if _process.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return memory, address


_pools: dict[tuple[int, ...], Any] = {}


def thread_pool(code: Code, serve: int, cores: tuple[int, ...] = ()) -> int:
    """The address of the pool for work that is bound to `cores`, or is not. Its threads never run any other work.

    They run `serve` of the first program that asks.
    """
    if cores not in _pools:
        words = (ctypes.c_int64 * layout.POOL_WORDS).from_buffer(private_memory(8 * layout.POOL_WORDS))
        words[layout.SERVE], words[layout.CORES] = code.address + serve, len(cores or allowed_cores())
        words[layout.CORE_MASK] = sum(1 << core for core in cores if core < 64)
        if _pools.setdefault(cores, words) is words:
            # The threads outlive the interpreter's clean-up, so their memory has to as well.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, words)))
    return ctypes.addressof(_pools[cores])


def _forget_threads() -> None:
    for words in _pools.values():
        ctypes.memset(ctypes.byref(words, 8 * layout.SEATS_TAKEN), 0, 8 * (layout.POOL_WORDS - layout.SEATS_TAKEN))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
