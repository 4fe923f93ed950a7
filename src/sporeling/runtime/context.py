"""What a program is told about the run that it is part of, and how a run is stopped."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sporeling.errors import RunError
from sporeling.runtime import native_layout as layout

if TYPE_CHECKING:
    from sporeling.runtime.arena import Arena
    from sporeling.runtime.cores import Cores

_Poll = ctypes.CFUNCTYPE(ctypes.c_int64)
_MOST_PLANS = 9


class Context:
    """Serves one run at a time, and is used again for later ones.

    `words`, at `address`, are four int64 for generated code:

    0. Attention. Between kernels and in each turn of a loop or call, the calling thread makes a volatile load of it.
    1. The address of `int64 poll()`, to call when attention is not zero. Unless it gives zero, the run must end.
    2. The number of threads that the run may use.
    3. When branches run side by side: 0 where that is quicker, 1 never, 2 always.

    Polling passes through the interpreter, which is what lets Python's signal handlers run, Ctrl-C's among them.
    """

    def __init__(
        self,
        threads: int = 1,
        parallel_branches: bool | None = None,
        cores: Cores | None = None,
        arena: Arena | None = None,
    ) -> None:
        self.threads, self.parallel_branches, self.cores = threads, parallel_branches, cores
        self.scratch: dict[Any, Any] = {}  # what programs keep from run to run, such as arenas, each under its own key
        self.arena = arena  # where native programs take their memory from, if they share it
        self.watcher: Any = None  # is shown each step of a plan for callbacks
        self.thread = 0  # of the run that holds this context
        self.has_timeout = False
        self.plan: object = None  # of the latest run
        self._plans: set[object] = set()  # those that `scratch` may hold memory for
        self._alarm = _Alarm()
        self.words = self._alarm.words
        polls = self._alarm.polls()
        next(polls)
        self._poll = _Poll(polls.__next__)
        branches = {None: layout.WHERE_QUICKER, False: layout.NEVER, True: layout.ALWAYS}[parallel_branches]
        self.words[1:] = [ctypes.cast(self._poll, ctypes.c_void_p).value or 0, threads, branches]
        self.address = ctypes.addressof(self.words)

    def turn_to(self, plan: object) -> None:
        """A session drops old plans, and this keeps their memory from piling up here."""
        if plan not in self._plans and len(self._plans) == _MOST_PLANS:
            self.scratch.clear()
            self._plans.clear()
        self.plan = plan
        self._plans.add(plan)

    def check(self) -> None:
        """What a program in Python calls between its steps."""
        if self.words[0] and self._alarm.must_stop():
            raise self.stop_error()

    def stop_error(self) -> BaseException:
        """Why the run has to end."""
        return self._alarm.error or RunError("the run was stopped")

    def stop(self, error: BaseException) -> None:
        """End the run with `error`, from any thread."""
        self._alarm.error = error
        self.ask_to_poll()

    def ask_to_poll(self) -> None:
        self.words[0] = 1

    def set_timeout(self, seconds: float) -> None:
        self.has_timeout = True
        self._alarm.timeout, self._alarm.deadline = seconds, time.monotonic() + seconds

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._alarm.deadline

    def reset(self) -> None:
        """Forget the timeout, and any order to stop."""
        self.words[0], self.has_timeout = 0, False
        self._alarm.error, self._alarm.deadline = None, float("inf")


class _Alarm:
    """Apart from its `Context`, so that the callback makes no cycle that would keep the arenas alive."""

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * 4)()
        self.error: BaseException | None = None
        self.timeout = self.deadline = float("inf")

    def must_stop(self) -> bool:
        self.words[0] = 0
        if self.error is None and time.monotonic() >= self.deadline:
            self.error = RunError(f"the run took longer than its timeout of {self.timeout:g} s")
        if self.error is not None:
            self.words[0] = 1
        return self.error is not None

    def polls(self) -> Iterator[int]:
        # A signal handler raises as soon as Python runs again. A function would lose that exception before its `try`
        # began; a generator resumes inside it.
        while True:
            try:
                while True:
                    yield self.must_stop()
            except GeneratorExit:
                return
            except BaseException as error:
                self.error = error
                self.words[0] = 1
