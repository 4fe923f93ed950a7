"""One caller's inputs, and the future of its outputs."""

from __future__ import annotations

import time
from collections.abc import Generator, Hashable
from concurrent.futures import Future
from typing import Any

from sporeling.errors import RunError

Outputs = dict[str, Any]


class Request(Future[Outputs]):
    """A future that can be awaited too."""

    def __init__(self, arguments: list[Any], timeout: float | None, kind: Hashable, rows: int) -> None:
        super().__init__()
        self.arguments, self.timeout = arguments, timeout
        self.deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self.kind, self.rows = kind, rows  # requests of one kind, other than None, may run as one batch
        self.is_abandoned = False
        self.stop_run: Any = None  # called once nobody wants the answer, should the request be running

    def begin(self) -> bool:
        """Whether the request is still wanted. From now on `cancel` is refused."""
        if not self.set_running_or_notify_cancel():
            self.arguments = []
        return self.running()

    def time_left(self) -> float | None:
        return None if self.timeout is None else max(0.0, self.deadline - time.monotonic())

    def overdue(self) -> RunError:
        return RunError(f"the request took longer than its timeout of {self.timeout:g} s")

    def abandon(self) -> None:
        """As `cancel`, but it also stops a run that is under way."""
        self.is_abandoned = True
        if not self.cancel() and (stop_run := self.stop_run):
            stop_run()

    def __await__(self) -> Generator[Any, None, Outputs]:
        import asyncio

        try:
            return (yield from asyncio.wrap_future(self).__await__())
        except asyncio.CancelledError:
            self.abandon()
            raise
