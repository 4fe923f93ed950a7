"""Repeated runs, for the commands that measure."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

from sporeling.runtime.program import Timing
from sporeling.session import Session

_FEWEST_RUNS = 3


def turns(seconds: float, runs: int | None, fewest: int = _FEWEST_RUNS) -> Iterator[int]:
    """Counts to `runs`, or else until the time is over."""
    turn, end = 0, time.perf_counter() + seconds
    while turn < (runs or fewest) or (runs is None and time.perf_counter() < end):
        yield turn
        turn += 1


def median_timings(session: Session, feeds: dict[str, Any], turns: Iterable[int]) -> tuple[list[Timing], int]:
    """Of each step, and how many runs there were."""
    samples: list[list[Timing]] = []
    for _turn in turns:
        samples.append([])
        session._run(feeds, None, samples[-1])
    return [all_[0]._replace(seconds=median(t.seconds for t in all_)) for all_ in zip(*samples)], len(samples)
