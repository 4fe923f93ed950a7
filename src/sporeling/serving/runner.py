"""A model that serves many callers at once."""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sporeling.errors import Error, InputError, RunError
from sporeling.runtime.context import Context
from sporeling.runtime.feeds import to_arguments
from sporeling.runtime.host import usable_cores
from sporeling.runtime.signature import Port
from sporeling.serving.cores import Cores
from sporeling.serving.dispatch import Dispatcher
from sporeling.serving.request import Outputs, Request
from sporeling.session import Feeds, Session
from sporeling.session.options import checked_threads, checked_timeout

if TYPE_CHECKING:
    from sporeling.serving.batching import Batcher

_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


class Runner:
    """Runs up to `workers` requests at once, each on `threads` threads, over one copy of the model's weights.

    By default the workers have one thread each and fill the cores. With `lend`, busy workers also use the cores of idle
    ones. Up to `queue_size` more requests wait. With `max_batch`, waiting requests of up to so many rows in all run as
    one, if the model is proven to keep its rows apart. The other options are those of `Session`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | bytearray | memoryview,
        *,
        workers: int | None = None,
        threads: int | None = None,
        queue_size: int = 64,
        max_batch: int = 1,
        lend: bool = True,
        **options: Any,
    ) -> None:
        cores = usable_cores()
        self._threads = 1 if threads is None else checked_threads(threads)
        self._workers = max(1, cores // self._threads) if workers is None else _checked_count("workers", workers, 1)
        self._queue_size = _checked_count("queue_size", queue_size, 0)
        self._max_batch = _checked_count("max_batch", max_batch, 1)
        self._most_threads = min(self._workers * self._threads, cores) if lend else 0
        self._session = Session(model, threads=self._threads, **options)
        self._batcher: Batcher | None = None
        self._start_afresh()
        _runners.add(self)

    @property
    def inputs(self) -> list[Port]:
        """As those of a `Session`."""
        return self._session.inputs

    @property
    def outputs(self) -> list[Port]:
        """As those of a `Session`."""
        return self._session.outputs

    def run(self, feeds: Feeds, *, timeout: float | None = None, block: bool = True) -> Outputs:
        """Run the model when a worker is free, and wait for the outputs. `timeout` covers the wait and the run.

        If the queue is full and `block` is false, this raises `QueueFull`.
        """
        request = self._request(feeds, timeout)
        with self._dispatcher.lend_worker(request) as is_our_turn:
            if is_our_turn:
                return self._execute([request], request.arguments)
        try:
            self._dispatcher.add(request, block, self._serve)
            return request.result(request.time_left())
        except TimeoutError:
            raise request.overdue() from None
        finally:
            request.abandon()

    def submit(self, feeds: Feeds, *, timeout: float | None = None, block: bool = True) -> Request:
        """Queue a copy of the inputs, and give a `concurrent.futures.Future` of the outputs, which can be awaited too.

        While the queue is full this waits; without `block`, or after `timeout` seconds, it raises `QueueFull`.
        """
        request = self._request(feeds, timeout)
        request.arguments = list(map(_copied, request.arguments))
        try:
            self._dispatcher.add(request, block, self._serve)
            self._dispatcher.wait_for_room(request)
        except BaseException:
            request.abandon()
            raise
        return request

    async def run_async(self, feeds: Feeds, *, timeout: float | None = None, block: bool = True) -> Outputs:
        """As `run`, without ever blocking the event loop. Cancelling the task ends the request, even in mid-run."""
        import asyncio

        request = self._request(feeds, timeout)
        self._dispatcher.add(request, block, self._serve)
        try:
            async with asyncio.timeout(request.time_left()):
                return await request
        except TimeoutError:
            raise request.overdue() from None

    def resize(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """As `Session.resize`. It waits for the runs under way, and holds for the requests that are still waiting."""
        self._session.resize(shapes)

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """As `Session.update_weights`. Each request sees all of the change or none of it."""
        self._session.update_weights(weights)

    def close(self, *, cancel: bool = False) -> None:
        """Refuse new requests, wait for the others or else `cancel` them, and release the model."""
        if self._dispatcher.close(cancel) and hasattr(self._session, "close"):
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def __repr__(self) -> str:
        return f"<sporeling.Runner workers={self._workers} threads={self._threads} of {self._session!r}>"

    def _start_afresh(self) -> None:
        workers = 1 if self._session._state else self._workers  # variables see the requests in order
        self._dispatcher = Dispatcher(workers, self._queue_size, self._max_batch)
        self._cores = Cores(self._threads, self._most_threads)

    def _request(self, feeds: Feeds, timeout: float | None) -> Request:
        timeout = None if timeout is None else checked_timeout(timeout)
        try:
            arguments = to_arguments(self.inputs, feeds)
        except Error as error:
            self._session._source.name_in(error)
            raise
        return Request(arguments, timeout, None, 1)

    def _serve(self, requests: list[Request]) -> None:
        for request in filter(Request.begin, requests):
            try:
                outputs = self._execute([request], request.arguments)
            except BaseException as error:
                request.set_exception(error)
            else:
                request.set_result(outputs)

    def _execute(self, requests: list[Request], arguments: list[Any]) -> Outputs:
        run = requests[0]

        def stop_if_unwanted() -> None:
            if all(request.is_abandoned for request in requests):
                self._cores.stop(run, RunError("the request was cancelled"))

        def steer(context: Context | None) -> None:
            self._cores.steer(run, context)
            for request in requests:
                request.stop_run = context and stop_if_unwanted
            stop_if_unwanted()

        if (timeout := run.time_left()) == 0:
            raise run.overdue()
        return self._session._run(arguments, timeout, None, steer=steer)


def _checked_count(name: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        raise InputError(f"{name} must be a whole number, at least {least}, got {count!r}")
    return operator.index(count)


def _copied(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_copied, argument))
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _leave_the_parents_requests() -> None:
    for runner in _runners:
        if not runner._dispatcher.is_closed:
            runner._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_parents_requests)
