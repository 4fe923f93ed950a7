"""Lets one process build an entry while the others wait for it. Nothing but time and memory depends on this."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from sporeling.runtime.cache_files import make_folder

PATIENCE = 120.0  # seconds; the holder may have been stopped
_PAUSE = 0.02


def acquire(path: str) -> Callable[[], None]:
    """Gives the function that releases the lock. The system takes it from a process that dies."""
    held = ExitStack()
    with suppress(OSError, ImportError):
        make_folder(os.path.dirname(path))
        deadline = time.monotonic() + PATIENCE
        while not _try_lock(path, held) and time.monotonic() < deadline:
            time.sleep(_PAUSE)
    return held.close


def _try_lock(path: str, held: ExitStack) -> bool:
    import fcntl

    def release() -> None:
        with suppress(OSError):
            os.unlink(path)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked child may have a copy

    with ExitStack() as opened:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        opened.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if not os.fstat(descriptor).st_nlink:  # its last holder removed it
            return False
        opened.callback(release)
        held.enter_context(opened.pop_all())
        return True
