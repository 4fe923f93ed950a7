"""A model that serves many callers at once."""

from __future__ import annotations

import operator
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from sporeling.errors import InputError
from sporeling.runtime.feeds import to_arguments
from sporeling.runtime.signature import Port
from sporeling.serving.dispatch import Dispatcher
from sporeling.serving.execution import Executor
from sporeling.serving.lending import Shares
from sporeling.serving.request import Outputs, Request, cancelled
from sporeling.session import Feeds, Session
from sporeling.session.options import checked_config, checked_cores, checked_threads, checked_timeout

_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


class Runner:
    """Runs up to `workers` requests at once, each on `threads` threads, over one copy of the model's weights.

    Whichever of the two is left out fills the cores; without both, each core has a worker. With `lend`, busy workers
    also use the cores of idle ones. Up to `queue_size` more requests wait. Waiting requests of up to `max_batch` rows
    in all run as one, if the model is proven to keep its rows apart. The other options are those of `Session`.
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
        if isinstance(options.get("cores"), Iterator):
            options["cores"] = list(options["cores"])  # it is read twice
        self._shares = _shares(workers, threads, lend, checked_threads(None, checked_cores(options.get("cores"))))
        if config := checked_config(options.get("config")):
            options["config"] = config._replace(pool=None)
            if pool := config.pool:
                most = pool.most_of(self._shares.own, self._shares.most)
                self._shares = self._shares._replace(most=most, kept=pool.kept_threads)
        self._queue_size = checked_count("queue_size", queue_size, 0)
        self._max_batch = checked_count("max_batch", max_batch, 1)
        self._session = Session(model, threads=self._shares.own, **options)
        self._start_afresh()
        self._prove_batching()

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
                return self._executor.run_alone(request)
        try:
            self._dispatcher.add(request, block, self._executor.serve)
            return request.result(request.time_left())
        except TimeoutError:
            raise request.overdue() from None
        except CancelledError:
            raise cancelled() from None
        finally:
            request.abandon()

    def submit(self, feeds: Feeds, *, timeout: float | None = None, block: bool = True) -> Future[Outputs]:
        """Queue a copy of the inputs, and give a future of the outputs, which can be awaited too.

        While the queue is full this waits; without `block`, or after `timeout` seconds, it raises `QueueFull`.
        """
        request = self._request(feeds, timeout)
        request.arguments = list(map(_copied, request.arguments))
        try:
            self._dispatcher.add(request, block, self._executor.serve)
            self._dispatcher.wait_for_room(request)
        except BaseException:
            request.abandon()
            raise
        return request

    async def run_async(self, feeds: Feeds, *, timeout: float | None = None, block: bool = True) -> Outputs:
        """As `run`, without ever blocking the event loop. Cancelling the task ends the request, even in mid-run."""
        import asyncio

        request = self._request(feeds, timeout)
        self._dispatcher.add(request, block, self._executor.serve)
        try:
            async with asyncio.timeout(request.time_left()):
                return await request
        except TimeoutError:
            raise request.overdue() from None

    def resize(self, shapes: Mapping[str, Sequence[int]] | Sequence[Sequence[int]]) -> None:
        """As `Session.resize`. It waits for the runs under way, and holds for the requests that are still waiting."""
        with self._changing():
            self._session.resize(shapes)

    def update_weights(self, weights: Mapping[str, Any]) -> None:
        """As `Session.update_weights`. Each request sees all of the change or none of it."""
        with self._changing():
            self._session.update_weights(weights)

    def close(self, *, cancel: bool = False) -> None:
        """Refuse new requests, wait for the others or else `cancel` them, and release the model."""
        if self._dispatcher.close(cancel):
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(cancel=kind is not None)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._session, self._shares, self._queue_size, self._max_batch

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._session, self._shares, self._queue_size, self._max_batch = state
        self._start_afresh()
        self._prove_batching()

    def __repr__(self) -> str:
        return f"<sporeling.Runner workers={self._shares.workers} threads={self._shares.own} of {self._session!r}>"

    def _start_afresh(self) -> None:
        in_turn = self._session._turn is not None  # variables must see the requests in order
        self._dispatcher = Dispatcher(1 if in_turn else self._shares.workers, self._queue_size, self._max_batch)
        count_waiting = (lambda: 0) if in_turn else self._dispatcher.count_waiting  # in turn, they keep no cores
        self._executor = Executor(self._session, self._shares, count_waiting)
        self._change = threading.RLock()
        _runners.add(self)

    def _leave_the_parents_requests(self) -> None:
        was_closed, batcher = self._dispatcher.is_closed, self._executor.batcher
        self._start_afresh()
        self._dispatcher.is_closed, self._executor.batcher = was_closed, batcher

    def _prove_batching(self) -> None:
        if self._max_batch > 1:
            from sporeling.serving.batching import Batcher
            from sporeling.serving.rows import MixesRows

            try:
                self._executor.batcher = Batcher(self._session)
            except MixesRows as reason:
                warnings.warn(f"max_batch has no effect, and requests run one by one: {reason}", stacklevel=3)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._change:
            batcher, self._executor.batcher = self._executor.batcher, None
            try:
                yield
            except BaseException:
                self._executor.batcher = batcher
                raise
            self._prove_batching()

    def _request(self, feeds: Feeds, timeout: float | None) -> Request:
        timeout = None if timeout is None else checked_timeout(timeout)
        with self._session._source.named_in_errors():
            arguments = to_arguments(self.inputs, feeds)
        batcher = self._executor.batcher
        return Request(arguments, timeout, *((None, 1) if batcher is None else batcher.sort(arguments)))


def checked_count(name: str, count: Any, least: int) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        raise InputError(f"{name} must be a whole number, at least {least}, got {count!r}")
    return operator.index(count)


def _shares(workers: Any, threads: Any, lend: bool, cores: int) -> Shares:
    own = None if threads is None else checked_threads(threads)
    count = max(1, cores // (own or 1)) if workers is None else checked_count("workers", workers, 1)
    own = own or max(1, cores // count)
    return Shares(count, own, cores, cores if lend else own)


def _copied(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_copied, argument))
    return argument.copy() if isinstance(argument, np.ndarray) else argument


def _after_fork() -> None:
    for runner in list(_runners):
        runner._leave_the_parents_requests()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
