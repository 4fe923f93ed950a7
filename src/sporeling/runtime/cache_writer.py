"""The half of the cache that only a cold start needs: hashing and writing."""

from __future__ import annotations

import errno
import hashlib
import json
import marshal
import os
import shutil
import tempfile
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

from sporeling.runtime import cache_files, cache_memory
from sporeling.runtime.cache import MAGIC, PREFIX, SMALL, Entry, blob_offsets, checksum, entry_in, seal_of, stamp

_SECOND = 10**9


def hash_bytes(data: memoryview) -> str:
    return hashlib.sha256(data).hexdigest()  # the fastest of the library's hashes on processors with SHA instructions


def hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def has_settled(status: os.stat_result) -> bool:
    """Whether another write would show in the file's times. Within one tick of their clock, it would not."""
    changed = max(status.st_ctime_ns, status.st_mtime_ns)
    tick = _SECOND // 50 if changed % _SECOND else 2 * _SECOND
    return abs(time.time_ns() - changed) > tick


def write_note(path: str, of: os.stat_result, text: str) -> None:
    with suppress(OSError), _replacing(path) as file:
        file.write(stamp(of) + text.encode())


def write_seal(path: str, status: os.stat_result) -> None:
    write_note(seal_of(path), status, str(int(time.time())))


class Packed:
    """An entry in the form of its file."""

    def __init__(self, key: str, name: str, entry: Entry) -> None:
        sizes = [blob.nbytes for blob in entry.weights]
        header = {
            "key": key,
            "name": name,
            "record": entry.record,
            "code": list(pairwise(accumulate(map(len, entry.code), initial=0))),
            "weights": sizes,
            "checksum": checksum(entry.weights),
        }
        self._entry, self._header = entry, json.loads(json.dumps(header))  # nothing but numbers, texts, lists and dicts
        text, code = marshal.dumps(self._header), b"".join(entry.code)
        self._front = PREFIX.pack(MAGIC, len(text), len(code), checksum([text, code])) + text + code
        *self._offsets, self._size = blob_offsets(len(self._front), sizes)

    def equals(self, other: Entry) -> bool:
        is_alike = (other.record, other.code) == (self._header["record"], self._entry.code)
        return is_alike and checksum(other.weights) == self._header["checksum"]

    def write_to_disk(self, path: str) -> bool:
        try:
            cache_files.remove_partials(path)
            with _replacing(path) as file:
                if shutil.disk_usage(os.path.dirname(path)).free < self._size:  # other programs need the last of it
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self._write(file)
                file.flush()
                if self._size > SMALL:  # its weights will be trusted unread, also after a power cut
                    os.fsync(file.fileno())
            # A time in the past, so that a later write shows however coarse the clock is.
            os.utime(path, ns=(time.time_ns(), time.time_ns() - 4 * _SECOND))
            if self._size > SMALL:
                write_seal(path, os.stat(path))
            cache_files.evict(os.path.dirname(path), spared=path)
        except OSError:
            return False
        return True

    def write_to_memory(self, key: Hashable) -> Entry | None:
        try:
            self._write(memory := cache_memory.allocate(self._size))
        except OSError:
            return None
        return entry_in(cache_memory.share(key, memory))[1]

    def _write(self, file: Any) -> None:
        file.write(self._front)
        for offset, blob in zip(self._offsets, self._entry.weights):
            file.write(bytes(offset - file.tell()))
            file.write(blob)


@contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """A private file that takes the place of `path` once it is complete."""
    folder, name = os.path.split(path)
    cache_files.make_folder(folder)
    descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", folder)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
