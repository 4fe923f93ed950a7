"""Lets any number of runs of a session go at once, or one change by itself."""

from __future__ import annotations

import _thread
import time
from _weakref import ref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sporeling.errors import RunError
from sporeling.runtime.context import Context
from sporeling.runtime.forking import Turn, abandon, survivors

_FIRST_WAIT, _LONGEST_WAIT = 5e-5, 2e-3  # seconds


class Gate:
    """A run takes a context from `idle`, sets its `thread`, and undoes both at its end. That needs no lock.

    If the list is empty, it calls `admit`. A change puts an empty list in its place, and waits for every context.
    """

    def __init__(self, new_context: Callable[[], Context]) -> None:
        self.idle: list[Context] = []
        # Weakly: Ctrl-C can make a run drop its context, and none may wait for that.
        self._known: list[ref[Context]] = []
        self._new_context = new_context
        self._turn = Turn("the session")
        self._returns = self.idle  # where the contexts go back to
        self._is_closed = False
        self.repair: Callable[[], None] | None = None  # a forked child calls it before it lets anything in
        self._needs_repair = False
        survivors.add(self)

    @property
    def contexts(self) -> list[Context]:
        return [context for known in self._known if (context := known()) is not None]

    def admit(self) -> tuple[list[Context], Context]:
        """A context, and the list to give it back to."""
        if self._is_inside():  # from a callback: a change may be waiting for the run around it
            return [], self._new_context()
        with self._turn:
            self._prepare()
            try:
                return self.idle, self.idle.pop()
            except IndexError:
                self._known.append(ref(context := self._new_context()))
                return self.idle, context

    @contextmanager
    def alone(self, *, closing: bool = False) -> Iterator[None]:
        """Waits for the runs that are under way, and holds back new ones."""
        self.check_outside()
        with self._turn:
            if not closing:
                self._prepare()
            home, self.idle = self._returns, []
            gathered: list[Context] = []
            try:
                self._gather(home, gathered)
                if closing and not self._is_closed:
                    self._is_closed, self._known = True, []
                    del self._new_context  # it may hold an arena
                yield
            finally:
                home += gathered if self._known else []
                self.idle = home

    def forget(self) -> None:
        """Inside `alone`: free the memory that runs have kept for the next."""
        self._known = []

    def check_open(self) -> None:
        if self._is_closed:
            raise RunError("the session is closed")

    def check_outside(self) -> None:
        if self._is_inside():
            raise RunError("a session cannot be changed or closed from inside one of its runs")

    def after_fork(self) -> None:
        me, self.idle = _thread.get_ident(), self._returns
        if self.repair is not None:
            self._needs_repair = True
            self.idle.clear()
        kept = [context for context in self.contexts if context in self.idle or context.thread == me]
        abandon([context for context in self.contexts if context not in kept])
        self._known = list(map(ref, kept))

    def _prepare(self) -> None:
        self.check_open()
        if self._needs_repair and self.repair is not None:
            self.repair()
            self._needs_repair = False

    def _is_inside(self) -> bool:
        me = _thread.get_ident()
        return any(context.thread == me for context in self.contexts)

    def _gather(self, home: list[Context], gathered: list[Context]) -> None:
        wait = _FIRST_WAIT
        while len(gathered) < len(self.contexts):
            try:
                gathered.append(home.pop())
            except IndexError:
                time.sleep(wait)
                wait = min(2 * wait, _LONGEST_WAIT)
