"""A model's bytes, held for as long as another plan may have to be made from them."""

from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sporeling.errors import Error, InputError, ModelError
from sporeling.runtime.cache import stamp

_LARGEST_COPIED = 1 << 20  # bytes; a larger file is mapped


def is_on_the_hub(path: str) -> bool:
    return path.replace(os.sep, "/").startswith("hf:/")  # a `Path` makes one slash of the two


class ModelSource:
    def __init__(self, model: Any, signature: str | None = None) -> None:
        self.signature = signature
        self.path: str | None = None  # absolute, but with its symbolic links
        self.home: str | None = None  # external weights lie beside this path: the model's own, unless configured
        self.cache_folder: str | None = None  # in place of the usual one
        self.status: os.stat_result | None = None
        self.label = ""
        self.fetch: Callable[[str], object] | None = None  # brings a data file that is not beside the model yet
        self.digest = ""  # of the content, once the cache has needed it
        self._content: bytes | mmap.mmap
        if isinstance(model, str | os.PathLike):
            self.label = os.fsdecode(model)
            self._open(self._download() if is_on_the_hub(self.label) else self.label)
            return
        try:
            self._content = model if isinstance(model, bytes) else memoryview(model).tobytes()
        except TypeError:
            raise InputError(f"the model must be a path or bytes, got {type(model).__name__}") from None

    def _download(self) -> str:
        from sporeling.session.hub import HubFile

        file = HubFile(self.label)
        self.label, self.fetch = file.address, file.fetch_beside
        return file.path

    def _open(self, path: str) -> None:
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if stat.S_ISCHR(status.st_mode):
                    raise ModelError(f"{self.label}: this is a device, not a model file")
                if status.st_size > _LARGEST_COPIED:
                    self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                else:
                    self._content = file.read()
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.label}: cannot read the file: {getattr(error, 'strerror', error)}") from None
        if stat.S_ISREG(status.st_mode):
            self.home = self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
            self.status = status

    @property
    def name(self) -> str:
        """What tells this model from others, wherever it is read."""
        return self.label if self.fetch else self.path or ""

    @property
    def size(self) -> int:
        return len(self._content)

    def data(self) -> memoryview:
        if isinstance(self._content, mmap.mmap) and self._was_overwritten():
            raise ModelError("the file has changed since this session opened it")
        return memoryview(self._content)

    def sha256(self) -> str:
        from sporeling.runtime.cache_writer import hash_bytes

        return hash_bytes(self.data())

    def release_pages(self) -> None:
        """Stop counting a mapped file as this process's memory. What is read again comes back by itself."""
        if isinstance(self._content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._content.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        self._content = b""

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.name_in(error)
            raise

    def name_in(self, error: Exception) -> None:
        """Start the message of `error` with the file's name."""
        if self.label and not str(error).startswith(f"{self.label}: "):
            error.args = (f"{self.label}: {error}",)

    def _was_overwritten(self) -> bool:
        assert self.path is not None and self.status is not None
        try:
            now, then = os.stat(self.path), self.status
        except OSError:
            return False  # a mapping outlives its file's name
        if not os.path.samestat(now, then) or stamp(now) == stamp(then):
            return False
        if now.st_size != then.st_size or not self.digest:
            return (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        from sporeling.runtime.cache_writer import has_settled, hash_bytes

        settled = has_settled(now)
        if hash_bytes(memoryview(self._content)) != self.digest:  # a new link or mode changes the stamp too
            return True
        self.status = now if settled else then
        return False
