"""Shares a runner's cores among the runs that are under way."""

from __future__ import annotations

import threading

from sporeling.runtime import native_layout as layout
from sporeling.runtime.context import Context


class Cores:
    """Generated code reads its number of threads before each step, so a loan is given and taken back in mid-run."""

    def __init__(self, each: int, total: int) -> None:
        self._each, self._total = each, total
        self._lock = threading.Lock()
        self._contexts: dict[object, Context] = {}  # the oldest run first

    def steer(self, run: object, context: Context | None) -> None:
        """Note that `run` begins in `context`, or with None that it is over."""
        with self._lock:
            if context is None:
                self._contexts.pop(run, None)
            else:
                self._contexts[run] = context
            share, extra = divmod(self._total, len(self._contexts) or 1)
            for place, busy in enumerate(self._contexts.values()):
                busy.threads = busy.words[layout.THREADS] = max(self._each, share + (place < extra))

    def stop(self, run: object, error: BaseException) -> None:
        with self._lock:
            if (context := self._contexts.get(run)) is not None:
                context.stop(error)
