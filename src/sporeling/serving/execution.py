"""What a worker does with the requests that it has taken."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sporeling.errors import RunError
from sporeling.runtime.context import Context
from sporeling.serving.lending import Lender, Shares
from sporeling.serving.request import Outputs, Request, cancelled
from sporeling.session import Session

if TYPE_CHECKING:
    from sporeling.serving.batching import Batcher


class Executor:
    def __init__(self, session: Session, shares: Shares, count_waiting: Callable[[], int]) -> None:
        self.batcher: Batcher | None = None
        self._session, self._lender, self._count_waiting = session, Lender(shares), count_waiting

    def serve(self, requests: list[Request]) -> None:
        """A batch that fails is run again request by request, so that each gets its own answer or its own error."""
        requests = list(filter(Request.begin, requests))
        if len(requests) > 1 and (answers := self._run_together(requests)):
            for request, outputs in zip(requests, answers):
                request.finish(outputs)
            return
        for request in requests:
            try:
                outputs = self.run_alone(request)
            except BaseException as error:
                request.finish(error)
            else:
                request.finish(outputs)

    def run_alone(self, request: Request) -> Outputs:
        try:
            return self._run([request], request.arguments, None)
        except RunError:
            if request.time_left() == 0:
                raise request.overdue() from None
            raise

    def _run_together(self, requests: list[Request]) -> list[Outputs] | None:
        batcher = self.batcher
        if batcher is None or not batcher.made(requests[0].kind) or any(r.time_left() == 0 for r in requests):
            return None
        with suppress(Exception):
            outputs = self._run(requests, batcher.join([request.arguments for request in requests]), batcher)
            return batcher.split(outputs, [request.rows for request in requests])
        return None

    def _run(self, requests: list[Request], arguments: list[Any], batcher: Batcher | None) -> Outputs:
        last = max(requests, key=lambda request: request.deadline)

        def stop_if_unwanted() -> None:
            if all(request.is_abandoned for request in requests):
                self._lender.stop(last, cancelled())

        def steer(context: Context | None) -> None:
            self._lender.note(last, context, self._count_waiting())
            for request in requests:
                request.stop_run = None if context is None else stop_if_unwanted
            if context is not None:  # from here on the session cannot change
                if batcher is not None and batcher is not self.batcher:
                    raise RunError("the model has changed since these requests were joined")
                if all(request.is_abandoned for request in requests):
                    raise cancelled()

        if (timeout := last.time_left()) == 0:
            raise last.overdue()
        return self._session._run(arguments, timeout, None, steer=steer)
