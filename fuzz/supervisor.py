"""Calls a function in another process, so that a crash or a hang is a finding and not the end of the search."""

from __future__ import annotations

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self


class Fault(NamedTuple):
    kind: str  # alike for faults that may have one cause: "crash", "hang", the class of an exception, ...
    detail: str

    @classmethod
    def of(cls, error: BaseException) -> Fault:
        return cls(type(error).__name__, "".join(traceback.format_exception(error, limit=-6)))


class Supervisor:
    """A call gives the function's result, or a `Fault` if it raised, crashed or took more than `patience` seconds.

    One process serves call after call, and is replaced when it is lost. Arguments and results must pickle.
    """

    def __init__(self, function: Callable[..., Any], patience: float = 120) -> None:
        self._function, self._patience = function, patience
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def __call__(self, *arguments: Any) -> Any:
        if self._process is None:
            self._start()
        try:
            self._pipe.send(arguments)
            if self._pipe.poll(self._patience):
                return self._pipe.recv()
            fault = Fault("hang", f"no answer in {self._patience:g} s")
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            fault = Fault("crash", signal.Signals(-code).name if code < 0 else f"exit status {code}")
        self._stop()
        return fault

    def search(self, seeds: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Each seed, with what the function made of it."""
        return ((seed, self(seed)) for seed in seeds)

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._function, theirs, self._pipe), daemon=True)
        self._process.start()
        theirs.close()

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(function: Callable[..., Any], pipe: Connection, other_end: Connection) -> None:
    other_end.close()  # or this process would outlive a supervisor that is killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        try:
            arguments = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*arguments)
        except Exception as error:
            result = Fault.of(error)
        pipe.send(result)
