"""The queue of requests, and the workers that empty it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sporeling.errors import QueueFull, RunError
from sporeling.serving.request import Request

# A thread ends after so many seconds without work. So none is left to keep a forgotten runner or the interpreter
# alive, while either waits for the requests that were taken on.
_LINGER = 0.1


class Dispatcher:
    """A worker is a right to run: one of our threads uses it, or a caller that would only have waited."""

    def __init__(self, workers: int, queue_size: int, most_rows: int) -> None:
        self._workers, self._queue_size, self._most_rows = workers, queue_size, most_rows
        self._lock = threading.RLock()  # a signal's handler may call `close`
        self._work, self._change = threading.Condition(self._lock), threading.Condition(self._lock)
        self._queue: deque[Request] = deque()
        self._outside: dict[Request, None] = {}  # callers that wait for room, in order
        self._running: dict[int, list[Request]] = {}  # by thread
        self._threads = 0
        self.is_closed = False

    def add(self, request: Request, block: bool, serve: Callable[[list[Request]], None]) -> None:
        with self._lock:
            self._check_open()
            if not block and self._count() >= self._workers + self._queue_size:
                raise QueueFull(f"the runner is busy: its queue of {self._queue_size} is full")
            if self._threads < min(self._workers, self._count() + 1):
                self._start_thread(serve)
            self._outside[request] = None
            self._admit()
        request.add_done_callback(self._forget)  # type: ignore[arg-type]

    def wait_for_room(self, request: Request) -> None:
        with self._lock:
            if self._is_worker():  # in a future's callback; to wait would be to wait for itself
                return
            if not self._change.wait_for(lambda: request not in self._outside, request.time_left()):
                raise QueueFull(f"the runner is busy: its queue had no room for {request.timeout:g} s")

    @contextmanager
    def lend_worker(self, request: Request) -> Iterator[bool]:
        """Whether the calling thread may run `request` itself, at once."""
        thread = threading.get_ident()
        with self._lock:
            self._check_open()
            is_worker = self._is_worker()
            is_free = not is_worker and not self._queue and len(self._running) < self._workers
            if is_free:
                self._running[thread] = [request]
                request.begin()
        try:
            yield is_worker or is_free
        finally:
            if is_free:
                self._finish(thread)

    def close(self, cancel: bool) -> bool:
        """Take no more requests. Gives whether those that were taken are over, which a worker cannot wait for."""
        with self._lock:
            self.is_closed = True
            self._work.notify_all()
            pending = [*self._outside, *self._queue, *(r for batch in self._running.values() for r in batch)]
        for request in pending if cancel else ():
            request.abandon()
        with self._lock:
            return not self._is_worker() and self._change.wait_for(lambda: not self._count())

    def count_waiting(self) -> int:
        return len(self._queue) + len(self._outside)

    def _check_open(self) -> None:
        if self.is_closed:
            raise RunError("the runner is closed")

    def _is_worker(self) -> bool:
        return threading.get_ident() in self._running

    def _count(self) -> int:
        return len(self._running) + self.count_waiting()

    def _start_thread(self, serve: Callable[[list[Request]], None]) -> None:
        try:
            threading.Thread(target=self._live, args=(serve,), name="sporeling-worker", daemon=False).start()
            self._threads += 1
        except RuntimeError as error:
            if not self._threads:
                raise RunError(f"cannot start a worker: {error}") from None

    def _admit(self) -> None:
        while self._outside and len(self._running) + len(self._queue) < self._workers + self._queue_size:
            request = next(iter(self._outside))
            del self._outside[request]
            self._queue.append(request)
        self._work.notify(min(len(self._queue), self._workers - len(self._running)))
        self._change.notify_all()

    def _forget(self, request: Request) -> None:
        """A cancelled request gives up its place at once."""
        if request.cancelled():
            with self._lock:
                if self._outside.pop(request, True):
                    try:
                        self._queue.remove(request)
                    except ValueError:
                        return  # a worker has it
                self._admit()
            request.begin()

    def _live(self, serve: Callable[[list[Request]], None]) -> None:
        thread = threading.get_ident()
        while self._take(thread):
            try:
                serve(self._running[thread])
            finally:
                self._finish(thread)

    def _take(self, thread: int) -> bool:
        with self._lock:
            while not self._queue or len(self._running) >= self._workers:
                is_idle = (self.is_closed and not self.count_waiting()) or not self._work.wait(_LINGER)
                if is_idle and not self.count_waiting():
                    self._threads -= 1
                    return False
            self._running[thread] = self._next_batch()
            self._admit()
            return True

    def _next_batch(self) -> list[Request]:
        """The oldest request, and others of its kind. Workers that are free are left their share."""
        batch = [first := self._queue.popleft()]
        if first.kind is not None:
            rows, most = first.rows, 1 + len(self._queue) // (self._workers - len(self._running))
            for request in self._queue:
                if len(batch) < most and request.kind == first.kind and rows + request.rows <= self._most_rows:
                    batch.append(request)
                    rows += request.rows
            for request in batch[1:]:
                self._queue.remove(request)
        return batch

    def _finish(self, thread: int) -> None:
        with self._lock:
            del self._running[thread]
            self._admit()
