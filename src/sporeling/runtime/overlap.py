"""Runs two independent programs at once, if timing both ways has shown that to be quicker."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from sporeling.errors import RunError
from sporeling.runtime.context import Context

Work = Callable[[Context], list[Any]]

_TRIALS = 3  # of each way. The two devices may well share cores or memory, so no model would be trusted.
_LEAST_SECONDS = 0.0003  # of the shorter side
_LEAST_GAIN = 0.05
_MOST_SHAPES = 256
_TICK = 0.01  # seconds


class Overlap:
    def __init__(self) -> None:
        self._times: dict[Hashable, list[float]] = {}  # for each set of shapes: in turn, and then at once

    def run(self, aside: Work, here: Work, shapes: Hashable, context: Context) -> tuple[list[Any], list[Any]]:
        if context.parallel_branches:
            return _at_once(aside, here, context)
        if context.parallel_branches is False or context.threads < 2:
            return aside(context), here(context)
        if len(self._times) >= _MOST_SHAPES:
            self._times.clear()
        times, start = self._times.setdefault(shapes, []), time.perf_counter()
        if len(times) >= 2 * _TRIALS and min(times[_TRIALS:]) < (1 - _LEAST_GAIN) * min(times[:_TRIALS]):
            return _at_once(aside, here, context)
        if _TRIALS <= len(times) < 2 * _TRIALS:
            results = _at_once(aside, here, context)
            times.append(time.perf_counter() - start)
            return results
        first, middle, second, end = aside(context), time.perf_counter(), here(context), time.perf_counter()
        if len(times) < _TRIALS:
            is_worth_trying = min(middle - start, end - middle) >= _LEAST_SECONDS
            times += [end - start] if is_worth_trying else [0.0] * 2 * _TRIALS
        return first, second


def _at_once(aside: Work, here: Work, context: Context) -> tuple[list[Any], list[Any]]:
    # Taken out while it is in use, so that a run which is interrupted as it waits leaves it to its thread.
    side = context.scratch.pop(Overlap, None) or Context(context.threads, context.parallel_branches, context.cores)
    outcome: list[Any] = []

    def work() -> None:
        try:
            outcome.append(aside(side))
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=work, name="sporeling-branch", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # no thread is to be had
        return aside(context), here(context)
    try:
        second = here(context)
        while thread.is_alive():
            context.check()
            thread.join(_TICK)
    except BaseException:
        side.stop(RunError("the run was stopped"))
        thread.join()  # it reads the caller's inputs
        raise
    if isinstance(outcome[0], BaseException):
        raise outcome.pop()
    context.scratch[Overlap] = side
    return outcome[0], second
