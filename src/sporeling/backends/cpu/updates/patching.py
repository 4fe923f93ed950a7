"""A changed copy of packed weights that shares the other pages with the cache's file."""

from __future__ import annotations

import ctypes
import mmap
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping

import numpy as np

from sporeling.graph import Array
from sporeling.runtime.cache_memory import FileWatch, watch_of
from sporeling.runtime.native_code import prefer_huge_pages

Span = tuple[int, int]  # start and stop, in bytes

_PAGE = mmap.PAGESIZE
_MAY_MOVE, _FIXED = 1, 2
_FAILED = ctypes.c_void_p(-1).value


class _Patchwork(mmap.mmap):
    shared: list[Span]  # each is one mapping of a file; the rest is private
    watch: FileWatch | None  # of that file


def patched(old: memoryview, parts: Mapping[int, Array], size: int) -> memoryview:
    """`size` bytes with each of the contiguous `parts` at its offset. `old` stays as it is."""
    before = np.frombuffer(old, np.uint8)
    contents = {offset: part.reshape(-1).view(np.uint8) for offset, part in parts.items()}
    changed = [(at, at + len(new)) for at, new in contents.items() if not _equal(before[at : at + len(new)], new)]
    pages = sorted((start // _PAGE * _PAGE, -(-stop // _PAGE) * _PAGE) for start, stop in changed)

    memory = _Patchwork(-1, size, access=mmap.ACCESS_COPY)
    prefer_huge_pages(memory)
    after = np.frombuffer(memory, np.uint8)
    unchanged = (
        span for start, stop in _shared(old) for span in _without(start, min(stop, size // _PAGE * _PAGE), pages)
    )
    memory.shared = [(start, stop) for start, stop in unchanged if _map_again(before[start:stop], after[start:stop])]
    memory.watch = watch_of(old) if memory.shared else None
    for offset, new in contents.items():
        for start, stop in _without(offset, offset + len(new), memory.shared):
            after[start:stop] = new[start - offset : stop - offset]
    return memoryview(memory).toreadonly()


def _equal(old: Array, new: Array) -> bool:
    return len(old) == len(new) and (old.ctypes.data == new.ctypes.data or np.array_equal(old, new))


def _shared(memory: memoryview) -> list[Span]:
    owner = memory.obj
    if isinstance(owner, _Patchwork):
        return owner.shared
    is_file = isinstance(owner, mmap.mmap) and memoryview(owner).readonly
    return [(0, len(memory) // _PAGE * _PAGE)] if is_file and sys.platform == "linux" else []


def _without(start: int, stop: int, gaps: list[Span]) -> Iterator[Span]:
    """What is left of a span. `gaps` are in order by their starts and by their stops."""
    for index in range(bisect_right(gaps, start, key=lambda gap: gap[1]), len(gaps)):
        first, last = gaps[index]
        if first >= stop:
            break
        if first > start:
            yield start, first
        start = max(start, last)
    if start < stop:
        yield start, stop


def _map_again(pages: Array, place: Array) -> bool:
    """Make `place` show the same pages of the file, which may have lost its name by now."""
    library, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t(len(pages))
    library.mremap.restype = address
    # A length of 0 asks for a second mapping. Asked for at a fixed place, a refusal could leave a hole there.
    twin = library.mremap(address(pages.ctypes.data), ctypes.c_size_t(0), size, _MAY_MOVE)
    if twin == _FAILED:
        return False
    if library.mremap(address(twin), size, size, _MAY_MOVE | _FIXED, address(place.ctypes.data)) == _FAILED:
        library.munmap(address(twin), size)
        raise MemoryError("the system has no room for another mapping of the weights")
    return True
