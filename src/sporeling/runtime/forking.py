"""Keeps `fork` safe while other threads run models or compile them. Those threads do not exist in the child."""

from __future__ import annotations

import _thread
import ctypes
import os
from _weakrefset import WeakSet  # `weakref` would cost a warm start a millisecond
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Protocol

from sporeling.errors import RunError

if TYPE_CHECKING:

    class Survivor(Protocol):
        def after_fork(self) -> None: ...


survivors: WeakSet[Survivor] = WeakSet()


class Turn:
    """A lock that is free in a forked child, and that refuses a thread which would wait for itself."""

    def __init__(self, subject: str) -> None:
        self._subject, self._lock, self.owner = subject, _thread.allocate_lock(), 0
        survivors.add(self)

    def __enter__(self) -> None:
        me = _thread.get_ident()
        if self.owner == me:
            raise RunError(f"a callback or a kernel cannot use {self._subject}, which its own run holds")
        self._lock.acquire()
        self.owner = me

    def __exit__(self, *_: object) -> None:
        self.owner = 0
        self._lock.release()

    def after_fork(self) -> None:
        if self.owner != _thread.get_ident():
            self._lock, self.owner = _thread.allocate_lock(), 0


def abandon(item: object) -> None:
    """Never free what a vanished thread was changing."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


_door = _thread.allocate_lock()  # a fork holds it, so that no further build begins
_builds: dict[int, _thread.LockType] = {}  # by thread


@contextmanager
def unforked() -> Iterator[None]:
    """A fork waits until this is over: a child would find LLVM's lock, or a half-imported module's, taken for good."""
    if (me := _thread.get_ident()) in _builds:
        yield
        return
    with (own := _thread.allocate_lock()):
        with _door:
            _make_forks_wait()
            _builds[me] = own
        try:
            yield
        finally:
            del _builds[me]


@cache
def _make_forks_wait() -> None:
    # These take locks before a fork that a build may need. The hook that is registered last runs first.
    import concurrent.futures.thread  # noqa: F401
    import logging  # noqa: F401

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_builds, after_in_parent=_open_door)


def _wait_for_builds() -> None:
    _door.acquire()
    for thread, lock in _builds.copy().items():
        if thread != _thread.get_ident():
            with lock:
                pass


def _open_door() -> None:
    _door.release()


def _recover() -> None:
    global _door
    _door = _thread.allocate_lock()
    for survivor in list(survivors):
        survivor.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recover)
