"""The disk cache. Nothing here fails: what cannot be read is a miss, and what cannot be written stays in memory.

An entry is one file: a prefix, a header, the code, and then blobs of weights, each from the start of a page. The
header is plain data, as JSON would hold it, but in `marshal`'s form: importing `json` takes a sixth of a warm start.

Beside the entries lie notes, which save reading a large file again: a model's digest, and the seal of an entry whose
weights were verified. Each starts with its file's `stamp`, and is void once that differs.
"""

from __future__ import annotations

import marshal
import os
import struct
import sys
import time
import zlib
from _thread import get_ident
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from sporeling.runtime import cache_memory
from sporeling.runtime.records import Record

PREFIX = struct.Struct("<8sQQI")  # the magic, the sizes of header and code, and the checksum of both
MAGIC = b"sporelng"
PAGE = 1 << 14  # the largest in common use
SMALL = 1 << 20  # bytes; an entry up to this size is copied and verified at every load, and a larger one is mapped
DAMAGE = (OSError, ValueError, EOFError, TypeError, KeyError, MemoryError, struct.error)
_SEAL_LASTS = 7 * 24 * 3600  # seconds; a failing disk changes no stamp
_NO_PART_IN_ENTRIES = {"__pycache__", "accuracy", "aot", "cli", "compat", "demo", "serving"}


class Entry(Record):
    record: dict[str, Any]
    code: list[bytes]
    weights: list[memoryview]


class Cache:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._version = _own_version()
        self._turns: dict[int, list[Callable[[], None]]] = {}  # by thread: what releases the locks of its `turn`

    @classmethod
    def open(cls, folder: str | None = None) -> Cache | None:
        try:
            # A folder of our own inside the user's: it can be private, and eviction meets no file of theirs.
            folder = folder or os.environ.get("SPORELING_CACHE") or _default_folder()
            return cls(os.path.abspath(os.path.join(folder, "plans")))
        except OSError:
            return None

    def digest(self, data: memoryview | None, status: os.stat_result | None, path: str = "") -> str:
        """A hash of `data`, or else of the file at `path`. It is remembered for as long as `status` stays the same."""
        if status is not None:
            note = os.path.join(self.folder, f"{status.st_dev:x}-{status.st_ino:x}.digest")
            if len(text := _read_note(note, status) or b"") == 64 and text.isalnum():
                return text.decode()
        from sporeling.runtime import cache_writer

        # On Windows, `st_ctime` is the time of creation, so an edit that keeps the other time would not show.
        settled = status is not None and sys.platform != "win32" and cache_writer.has_settled(status)
        digest = cache_writer.hash_file(path) if data is None else cache_writer.hash_bytes(data)
        if status is not None and settled:
            cache_writer.write_note(note, status, digest)
        return digest

    def digest_of_file(self, path: str) -> str:
        try:
            return self.digest(None, os.stat(path), path)
        except OSError:
            return ""

    def load(self, digest: str, setting: str) -> Entry | None:
        path, key = self._locate(digest, setting)
        try:
            if (data := cache_memory.find((path, key))) is not None:
                return entry_in(data)[1]
            with open_private(path) as file:
                status = os.fstat(file.fileno())
                data = cache_memory.content(file, status, is_mapped=status.st_size > SMALL)
            header, entry = entry_in(data)
            if header["key"] == key and _is_sound(path, status, entry.weights, header["checksum"]):
                return entry
        except DAMAGE:
            pass
        return None

    def store(self, digest: str, setting: str, entry: Entry, name: str = "") -> Entry | None:
        """Gives the entry as others will load it. If it cannot be written, that lasts as long as its weights do."""
        from sporeling.runtime import cache_writer

        path, key = self._locate(digest, setting)
        packed = cache_writer.Packed(key, name, entry)
        if (earlier := self.load(digest, setting)) is not None and packed.equals(earlier):
            return earlier  # others may have mapped it
        cache_memory.forget((path, key))
        written = packed.write_to_disk(path) and self.load(digest, setting)
        return written or packed.write_to_memory((path, key))

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A `claim` made inside lasts until the outermost of these ends. Without one, a turn costs nothing."""
        if (thread := get_ident()) in self._turns:
            yield
            return
        self._turns[thread] = []
        try:
            yield
        finally:
            for release in self._turns.pop(thread):
                release()

    def claim(self, digest: str, setting: str) -> bool:
        """Wait for any other process or thread with the same claim. Gives whether the cache may hold more now."""
        if (releases := self._turns.get(get_ident())) is None or releases:
            return False
        from sporeling.runtime.cache_lock import acquire

        releases.append(acquire(self._locate(digest, setting)[0].removesuffix(".plan") + ".lock"))
        return True

    def is_current(self, key: str) -> bool:
        """Whether an entry was made by this Sporeling, Python and NumPy."""
        return key.partition(" ")[2].startswith(f"{self._version} ")

    def _locate(self, digest: str, setting: str) -> tuple[str, str]:
        """The file of an entry, and its whole key, which the file repeats: names may collide, keys cannot."""
        key = f"{digest} {self._version} {setting}"
        return os.path.join(self.folder, f"{digest[:24]}-{zlib.crc32(ascii(key).encode()):08x}.plan"), key


def blob_offsets(start: int, sizes: Iterable[int]) -> list[int]:
    """Where each blob starts, and then where the file ends."""
    offsets = []
    for size in sizes:
        offsets.append(start + -start % PAGE)
        start = offsets[-1] + size
    return [*offsets, start]


def checksum(blobs: Iterable[memoryview | bytes]) -> int:
    total = 0
    for blob in blobs:
        total = zlib.crc32(blob, total)
    return total


def header_in(data: memoryview) -> tuple[dict[str, Any], memoryview, int]:
    """The header, the code, and where that ends. Raises one of `DAMAGE` unless both are whole."""
    magic, header_size, code_size, expected = PREFIX.unpack_from(data)
    front = data[PREFIX.size :][: header_size + code_size]
    if magic != MAGIC or len(front) != header_size + code_size or zlib.crc32(front) != expected:
        raise ValueError("not a whole entry")
    return dict(marshal.loads(front[:header_size])), front[header_size:], PREFIX.size + len(front)


def entry_in(data: memoryview) -> tuple[dict[str, Any], Entry]:
    header, code, front_size = header_in(data)
    offsets = blob_offsets(front_size, header["weights"])
    if offsets[-1] != len(data):
        raise ValueError("not a whole entry")
    weights = [data[offset : offset + size] for offset, size in zip(offsets, header["weights"])]
    return header, Entry(header["record"], [bytes(code[start:end]) for start, end in header["code"]], weights)


def stamp(status: os.stat_result) -> bytes:
    """Any write changes it: a program can put back the time of modification, but not that of the last change."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} ".encode()


def seal_of(path: str) -> str:
    return path.removesuffix(".plan") + ".seal"


def open_private(path: str) -> BinaryIO:
    """Entries hold code that will run, so nobody else may have been able to write them."""
    without_waiting = getattr(os, "O_NONBLOCK", 0)  # a pipe in the file's place would wait for a writer
    file = open(path, "rb", 0, opener=lambda name, flags: os.open(name, flags | without_waiting))  # noqa: SIM115
    status = os.fstat(file.fileno())
    if hasattr(os, "geteuid") and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
        file.close()
        raise PermissionError(path)
    return file


def _read_note(path: str, of: os.stat_result) -> bytes | None:
    with suppress(OSError), open_private(path) as file:
        if (text := file.read(256) or b"").startswith(stamp(of)):
            return text.removeprefix(stamp(of))
    return None


def _is_sound(path: str, status: os.stat_result, weights: list[memoryview], expected: int) -> bool:
    if status.st_size <= SMALL:
        _record_use(path, status)
        return checksum(weights) == expected
    verified = _read_note(seal_of(path), status) or b""
    if verified.isdigit() and 0 <= time.time() - int(verified) < _SEAL_LASTS:
        _record_use(seal_of(path), status)  # the entry's own stamp must stay
        return True
    from sporeling.runtime import cache_writer

    settled, is_sound = cache_writer.has_settled(status), checksum(weights) == expected
    if settled and is_sound:
        cache_writer.write_seal(path, status)
    return is_sound


def _record_use(path: str, entry: os.stat_result) -> None:
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), entry.st_mtime_ns))  # eviction goes by the time of access


def _default_folder() -> str:
    if sys.platform == "linux":  # as `platformdirs` has it, which takes longer to import than a whole warm start
        return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sporeling")
    import platformdirs

    return platformdirs.user_cache_dir("sporeling")


@cache
def _own_version() -> str:
    """Changes with any of Sporeling's source files that has a part in making an entry."""
    sources = sorted(_sources(os.path.dirname(os.path.dirname(__file__))))
    text = marshal.dumps(sources, 2)  # its later forms depend on reference counts
    return f"{zlib.crc32(text):08x}{zlib.adler32(text):08x} {sys.implementation.cache_tag} {np.__version__}"


def _sources(root: str) -> list[tuple[str, int, int]]:
    found, folders = [], [root]
    for folder in folders:  # which grows meanwhile
        for item in os.scandir(folder):
            if item.name.endswith((".py", ".pyc")):  # an application may ship the bytecode alone
                status = item.stat()
                found.append((item.name, status.st_size, status.st_mtime_ns))
            elif item.name not in _NO_PART_IN_ENTRIES and item.is_dir():
                folders.append(item.path)
    return found
