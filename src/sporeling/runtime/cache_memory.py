"""The cache entries that this process holds. Each is here once, for as long as any of its weights is in use."""

from __future__ import annotations

import mmap
import os
from _weakref import ref  # `weakref` would cost a warm start a millisecond
from collections.abc import Hashable
from typing import Any

from sporeling.runtime.native_code import prefer_huge_pages

_held: dict[Hashable, ref[mmap.mmap]] = {}


class FileWatch:
    """Reading a page that was cut from its file kills the process, so a run first asks whether that is intact."""

    def __init__(self, descriptor: int, status: os.stat_result) -> None:
        self.descriptor, self.status = descriptor, status

    def is_intact(self) -> bool:
        try:
            now = os.fstat(self.descriptor)
        except OSError:
            return True  # a daemon has closed every descriptor; the mapping stays
        is_same = now.st_mtime_ns == self.status.st_mtime_ns and now.st_size == self.status.st_size
        return is_same or not os.path.samestat(now, self.status)

    def __del__(self, fstat: Any = os.fstat, close: Any = os.close) -> None:
        try:  # no global is left while the interpreter ends
            if fstat(self.descriptor).st_ino == self.status.st_ino:
                close(self.descriptor)
        except OSError:
            pass


class _MappedFile(mmap.mmap):
    watch: FileWatch


def watch_of(*views: memoryview) -> FileWatch | None:
    """Of the file that any of these show."""
    return next((watch for view in views if (watch := getattr(view.obj, "watch", None))), None)


def content(file: Any, status: os.stat_result, *, is_mapped: bool) -> memoryview:
    key = (file.name, status.st_ino, status.st_size, status.st_mtime_ns)
    if (found := find(key)) is not None:
        return found
    if not is_mapped:
        file.readinto(copy := allocate(status.st_size))
        return share(key, copy)
    mapped = _MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.watch = FileWatch(os.dup(file.fileno()), status)
    prefer_huge_pages(mapped)
    return share(key, mapped)


def allocate(size: int) -> mmap.mmap:
    """Memory that starts at a page, as a file's does."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if size >= 2 << 20:
        prefer_huge_pages(memory)
    return memory


def share(key: Hashable, memory: mmap.mmap) -> memoryview:
    """A view of `memory`, or of the equal one that another thread has shared meanwhile."""

    def drop(dead: ref[mmap.mmap], held: dict[Hashable, Any] = _held) -> None:
        if held.get(key) is dead:
            held.pop(key, None)

    first = _held.setdefault(key, ref(memory, drop))()
    return memoryview(memory if first is None else first).toreadonly()


def find(key: Hashable) -> memoryview | None:
    memory = reference() if (reference := _held.get(key)) else None
    return None if memory is None else memoryview(memory).toreadonly()


def forget(key: Hashable) -> None:
    _held.pop(key, None)
