"""Which files of the cache's folder are ours, and their removal. A process that has mapped a file keeps it."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sporeling.runtime.cache import seal_of

MOST_BYTES = 8 << 30
MOST_FILES = 2000
_ABANDONED_AFTER = 3600  # seconds that a lock or a half-written file is left alone

_NAME = re.compile(r"([0-9a-f]{24}-[0-9a-f]{8}\.(plan|seal|lock)|[0-9a-f]+-[0-9a-f]+\.digest)(\.\w{8}\.partial)?")
_DIGEST_NOTE = re.compile(rb"(-?\d+ ){3}[0-9a-f]{64}")


class File(NamedTuple):
    path: str
    size: int
    used: float
    written: float

    @property
    def kind(self) -> str:
        return self.path.rpartition(".")[2]


def make_folder(folder: str) -> None:
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)


def own_files(folder: str) -> list[File]:
    """The one that was used last comes first. An entry was used when its seal was."""
    files = {file.path: file for file in _scan(folder)}
    joined = (file._replace(used=max(file.used, files.get(seal_of(path), file).used)) for path, file in files.items())
    return sorted(joined, key=lambda file: -file.used)


def evict(folder: str, spared: str) -> None:
    """Remove what was used longest ago, down to the limits, and what killed processes have left."""
    total = count = 0
    for file in sorted(own_files(folder), key=lambda file: file.path != spared):
        if file.kind in ("partial", "lock"):
            is_due = time.time() - file.written > _ABANDONED_AFTER
        elif file.kind == "seal":
            is_due = not os.path.exists(file.path.removesuffix("seal") + "plan")
        else:
            total, count = total + file.size, count + 1
            is_due = file.path != spared and (total > MOST_BYTES or count > MOST_FILES)
        if is_due:
            with suppress(OSError):
                remove(file)


def remove(file: File) -> bool:
    """Gives False for a file that only has the name of a note: that is short enough to be somebody else's."""
    if file.kind == "digest":
        with open(file.path, "rb") as note:
            if not _DIGEST_NOTE.fullmatch(note.read(256)):
                return False
    os.unlink(file.path)
    return True


def remove_partials(path: str) -> None:
    """Writers of one entry take turns, so a half-written copy of it is from one that was killed."""
    folder, name = os.path.split(path)
    with suppress(OSError):
        for other in os.listdir(folder):
            if other.startswith(f"{name}.") and _NAME.fullmatch(other):
                os.unlink(os.path.join(folder, other))


def _scan(folder: str) -> Iterator[File]:
    with os.scandir(folder) as items:
        for item in items:
            with suppress(OSError):  # other processes evict too
                if _NAME.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                    status = item.stat()
                    yield File(item.path, status.st_size, status.st_atime, status.st_mtime)
