"""A runtime in a process of its own, which is frozen between its turns so that its idle threads cannot spin."""

from __future__ import annotations

import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil

from benchmarks.cases import Case
from benchmarks.runtimes import RUNTIMES, Loaded

Loader = Callable[[Case, int], Loaded]

_WARM_UP = 0.2  # of each turn; it wakes the threads and refills the caches


class Failed(Exception):
    """The runtime raised an error, or its process died."""


class _Bench:
    """What a contestant's process can be asked to do."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._loaded: Loaded | None = None

    def load(self, case: Case, threads: int) -> tuple[list[np.ndarray], dict[str, int]]:
        self._loaded = None
        gc.collect()
        loaded = self._loaded = self._loader(case, threads)
        loaded.run()  # the outputs to check are those of a steady run
        return [np.array(output) for output in loaded.in_order(loaded.run())], loaded.devices()

    def turn(self, seconds: float) -> float:
        self._run_for(seconds * _WARM_UP)
        return statistics.median(self._run_for(seconds * (1 - _WARM_UP)))

    def _run_for(self, seconds: float) -> list[float]:
        if self._loaded.run_for:
            return self._loaded.run_for(seconds)
        run, clock = self._loaded.run, time.perf_counter
        times: list[float] = []
        end = clock() + seconds
        while (start := clock()) < end or not times:
            run()
            times.append(clock() - start)
        return times


def _serve(runtime: str, loader: Loader | None, pipe: Connection) -> None:
    bench = _Bench(loader or RUNTIMES[runtime])
    while True:
        request, arguments = pipe.recv()
        try:
            pipe.send(getattr(bench, request)(*arguments))
        except Exception as error:
            pipe.send(Failed(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))


class Contestant:
    def __init__(self, runtime: str, loader: Loader | None = None) -> None:
        self.runtime, self._loader = runtime, loader
        self._start()

    def _start(self) -> None:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's own threads have no part in the race
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self.runtime, self._loader, theirs))
        self._process.start()
        theirs.close()
        self._control = psutil.Process(self._process.pid)

    def send(self, request: str, *arguments: Any) -> None:
        """Thaw the process, and have it call a method of `_Bench`."""
        self._control.resume()
        self._pipe.send((request, arguments))

    def receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            self._process.join()
            status = self._process.exitcode
            self._start()
            raise Failed(f"the process died with status {status}") from None
        self._control.suspend()
        if isinstance(answer, Failed):
            raise answer
        return answer

    def ask(self, request: str, *arguments: Any) -> Any:
        self.send(request, *arguments)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


@contextmanager
def lineup() -> Iterator[Callable[[str], Contestant]]:
    """Gives each runtime's, which starts when it is first asked for."""
    with ExitStack() as processes:
        yield cache(lambda runtime: processes.enter_context(closing(Contestant(runtime))))
