"""Shares a runner's cores among the runs that are under way."""

from __future__ import annotations

import threading
from typing import NamedTuple

from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context


class Shares(NamedTuple):
    workers: int
    own: int  # the threads that each worker has
    cores: int  # that the runner may use
    most: int  # threads of one run
    kept: int = 0  # the threads that an idle worker does not lend

    def among(self, busy: int) -> list[int]:
        total = min(self.cores, self.workers * self.own - (self.workers - busy) * min(self.kept, self.own))
        return [max(self.own, min(self.most, total // busy + (place < total % busy))) for place in range(busy)]


class Lender:
    """Generated code reads its number of threads before each step, so a loan is given and taken back in mid-run."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._lock = threading.RLock()  # a signal's handler may call `stop`
        self._contexts: dict[object, Context] = {}  # the oldest run first

    def note(self, run: object, context: Context | None, waiting: int) -> None:
        """That `run` begins in `context`, or with None that it is over. `waiting` requests keep their cores."""
        with self._lock:
            if context is None:
                self._contexts.pop(run, None)
            else:
                self._contexts[run] = context
            if count := len(self._contexts):
                shares = self._shares.among(max(count, min(count + waiting, self._shares.workers)))
                for busy, threads in zip(self._contexts.values(), shares):
                    busy.threads = busy.words[layout.THREADS] = threads

    def stop(self, run: object, error: BaseException) -> None:
        with self._lock:
            if (context := self._contexts.get(run)) is not None:
                context.stop(error)
