"""One caller's inputs, and the future of its outputs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from sporeling.errors import RunError

Outputs = dict[str, Any]


class Request(Future[Outputs]):
    """A future that can be awaited too."""

    def __init__(self, arguments: list[Any], timeout: float | None, kind: Hashable, rows: int) -> None:
        super().__init__()
        self.arguments = arguments
        self.kind, self.rows = kind, rows  # requests of one kind, other than None, may run as one batch
        self.timeout = timeout
        self.deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self.is_abandoned = False
        self.stop_run: Callable[[], None] | None = None  # set while it runs

    def begin(self) -> bool:
        """Whether the request is still wanted. From now on `cancel` is refused."""
        if not self.set_running_or_notify_cancel():
            self.arguments = []
        return self.running()

    def finish(self, outcome: Outputs | BaseException) -> None:
        self.arguments = []
        with suppress(BaseException):  # a callback's SystemExit must not take the worker with it
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)

    def time_left(self) -> float | None:
        left = self.deadline - time.monotonic()
        return None if left > threading.TIMEOUT_MAX else max(0.0, left)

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
            if (task := asyncio.current_task()) is not None and not task.cancelling():
                raise cancelled() from None  # by somebody else; the task itself goes on
            raise


def cancelled() -> RunError:
    return RunError("the request was cancelled")
